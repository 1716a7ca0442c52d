//! Internal to Laneway: all that a member and its agent share.
