//! Each release together with today's build. `make test-compat` runs these; `make test` does not.
//!
//! A test that mixes builds checks which program each process really runs, since today's build may have the same version
//! number as a release.

mod golden;
mod mixed;
mod traffic;
mod upgrade;
mod verbs;
mod version;
