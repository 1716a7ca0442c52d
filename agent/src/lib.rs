//! Internal to Laneway: the node agent.
