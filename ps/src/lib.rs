//! Internal to Laneway: a sharded embedding store, the reference workload.
