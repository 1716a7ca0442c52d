//! Internal to Laneway: lanes, their providers and the workers that drive them.
