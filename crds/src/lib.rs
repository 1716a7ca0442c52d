//! Internal to Laneway: the custom resources and what is computed from them.
