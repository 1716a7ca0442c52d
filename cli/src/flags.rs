//! Values that the flags of several commands take.

use std::time::Duration;

use laneway_crds::parse_duration;

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_millis(1)..=Duration::from_secs(3600);
    parse_duration(text).filter(|time| allowed.contains(time)).ok_or("give a time from 1ms to 1h, such as 500ms or 5s")
}
