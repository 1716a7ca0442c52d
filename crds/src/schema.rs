//! The OpenAPI schemas of the CRDs: generating them, and checking a value against one.

mod check;
mod definitions;
pub(crate) mod extensions;

pub(crate) use self::check::unknown_field;
pub use self::definitions::crds;
pub(crate) use self::definitions::{MAX_TRANSPORT_NAME, check_spec};
