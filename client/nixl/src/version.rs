//! Refusing a NIXL that `cpp/nixl_abi.h` is not known to fit.
//!
//! NIXL's plugin API keeps the version 1 when its vtable changes, and a mismatch would call the wrong function. It has
//! no function that tells its release either, but `libnixl_common.so` holds that as a string, however it was installed.

/// The plugin's tests have passed on each of these.
const KNOWN: &[&str] = &["1.4.0", "1.4.1", "1.5.0", "1.5.1", "1.5.2"];
const OVERRIDE: &str = "LANEWAY_NIXL_ACCEPT";

pub fn check() -> Result<(), String> {
    let unknown = |why: String| format!("cannot tell which NIXL has loaded the plugin: {why}");
    let maps = std::fs::read("/proc/self/maps").map_err(|error| unknown(format!("/proc/self/maps: {error}")))?;
    let maps = String::from_utf8_lossy(&maps);
    let mut paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    let path = paths
        .find(|path| path.rsplit('/').next().is_some_and(|name| name.starts_with("libnixl_common")))
        .ok_or_else(|| unknown("the process has no libnixl_common.so".into()))?;
    let library = std::fs::read(path).map_err(|error| unknown(format!("{path}: {error}")))?;
    let version = version_in(&library).unwrap_or("unknown");
    if KNOWN.contains(&version) || std::env::var(OVERRIDE).is_ok_and(|accepted| accepted == version) {
        return Ok(());
    }
    Err(format!(
        "this plugin does not know that it fits NIXL {version} ({path}), only {}. Install one of those, or a later Laneway. \
         If you have checked that its backend interface is the same, set {OVERRIDE}={version}",
        KNOWN.join(", ")
    ))
}

/// The only string of three numbers.
fn version_in(library: &[u8]) -> Option<&str> {
    let is_number = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    let strings = library.split(|&byte| byte == 0).filter_map(|bytes| str::from_utf8(bytes).ok());
    let mut versions = strings.filter(|text| text.split('.').count() == 3 && text.split('.').all(is_number));
    versions.next().filter(|first| versions.all(|other| other == *first))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_is_taken_only_if_it_is_a_whole_string_and_has_no_rival() {
        assert_eq!(version_in(b"\xff\0GCC 14.2.1\x001.5.2\x001.2.3.4\0..\0"), Some("1.5.2"));
        assert_eq!(version_in(b"1.5.2\x001.6.0\0"), None);
        assert_eq!(version_in(b"1.5\0"), None);
    }
}
