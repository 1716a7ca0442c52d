//! Tests against a real device.
