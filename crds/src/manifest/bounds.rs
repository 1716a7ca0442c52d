//! Measures YAML before it is built, since aliases can make a small text stand for a huge one.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, EnumAccess, MapAccess, SeqAccess, VariantAccess, Visitor};

/// Far more than any manifest, and little enough that naming the wrong file does no harm.
pub const MAX_BYTES: usize = 16 << 20;
pub(super) const MAX_DEPTH: usize = 100;
/// About what a value takes in memory besides its text.
const VALUE_BYTES: usize = 64;
/// What a whole file may come to with its aliases spelled out.
pub(super) const MAX_EXPANDED: usize = 128 << 20;

/// Whether brackets nest so deeply that the parser, whose time grows with the square of that, must not start.
/// Brackets in strings count too, so this leaves a wide margin.
pub(super) fn has_runaway_brackets(text: &str) -> bool {
    let step = |depth: usize, byte| match byte {
        b'[' | b'{' => Some(depth + 1).filter(|depth| *depth <= 10 * MAX_DEPTH),
        b']' | b'}' => Some(depth.saturating_sub(1)),
        _ => Some(depth),
    };
    text.bytes().try_fold(0, step).is_none()
}

/// Walks a value, and takes its size from `left`.
pub(super) struct SizeCheck<'a> {
    pub left: &'a mut usize,
    pub depth: usize,
}

impl SizeCheck<'_> {
    fn spend<E: de::Error>(&mut self, bytes: usize) -> Result<(), E> {
        let too_large =
            || E::custom(format!("with its aliases spelled out, the file is over {} MiB", MAX_EXPANDED >> 20));
        *self.left = self.left.checked_sub(bytes).ok_or_else(too_large)?;
        Ok(())
    }

    fn inner(&mut self) -> SizeCheck<'_> {
        SizeCheck { left: self.left, depth: self.depth + 1 }
    }
}

impl<'de> DeserializeSeed<'de> for SizeCheck<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(mut self, value: D) -> Result<(), D::Error> {
        if self.depth > MAX_DEPTH {
            return Err(de::Error::custom(format!("it nests more than {MAX_DEPTH} levels deep")));
        }
        self.spend(VALUE_BYTES)?;
        value.deserialize_any(self)
    }
}

macro_rules! scalars {
    ($($visit:ident($($type:ty)?)),*) => {$(
        fn $visit<E>(self $(, _: $type)?) -> Result<(), E> {
            Ok(())
        }
    )*};
}

impl<'de> Visitor<'de> for SizeCheck<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a YAML value")
    }

    scalars!(visit_unit(), visit_none(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));

    fn visit_str<E: de::Error>(mut self, text: &str) -> Result<(), E> {
        self.spend(text.len())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(self.inner())?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<(), A::Error> {
        while fields.next_key_seed(self.inner())?.is_some() {
            fields.next_value_seed(self.inner())?;
        }
        Ok(())
    }

    fn visit_enum<A: EnumAccess<'de>>(mut self, tagged: A) -> Result<(), A::Error> {
        tagged.variant_seed(self.inner())?.1.newtype_variant_seed(self.inner())
    }
}
