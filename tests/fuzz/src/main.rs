//! Runs the target that `LANEWAY_FUZZ_TARGET` names: under libFuzzer, or else once on each file given.
#![cfg_attr(feature = "libfuzzer", no_main)]

use std::sync::LazyLock;

use laneway_fuzz::{TARGETS, Target};

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let name = std::env::var("LANEWAY_FUZZ_TARGET").unwrap_or_default();
    let found = TARGETS.iter().find(|(known, _)| *known == name);
    found.unwrap_or_else(|| panic!("LANEWAY_FUZZ_TARGET must be one of {:?}", TARGETS.map(|(name, _)| name))).1
});

#[cfg(feature = "libfuzzer")]
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| TARGET(bytes));

#[cfg(not(feature = "libfuzzer"))]
fn main() -> std::io::Result<()> {
    std::env::args_os().skip(1).try_for_each(|path| std::fs::read(path).map(|bytes| TARGET(&bytes)))
}
