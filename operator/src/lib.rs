//! Internal to Laneway: the operator.
