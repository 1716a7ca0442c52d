//! Internal to Laneway: the simulator and the tests that run real processes.
