//! `Display` for the API's enums, which shows each variant as it is spelt in a manifest.

use std::fmt;

use crate::{GidKind, LaneState, LinkLayer, Mode, Phase, Provider, Rails, Usage};

macro_rules! display_as_debug {
    ($($name:ty),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&format!("{self:?}"))
            }
        }
    )*};
}

display_as_debug!(Provider, Mode, Rails, Usage, LaneState, Phase, GidKind, LinkLayer);
