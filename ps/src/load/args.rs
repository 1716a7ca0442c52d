//! The flags of `laneway-ps load`.

use std::path::PathBuf;
use std::time::Duration;

use clap::value_parser;

use crate::source::Source;
use crate::store::MAX_DIM;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The Transport to join
    #[arg(long, value_name = "NAME")]
    pub transport: String,
    /// How many shards there are
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=65_536))]
    pub shards: u32,
    /// The shards' role
    #[arg(long, default_value = "ps")]
    pub role: String,
    /// Stop after this many rounds, each of one get and one update
    #[arg(long, value_name = "N", conflicts_with_all = ["duration", "until_file", "table"])]
    pub rounds: Option<u64>,
    /// Stop after this long
    #[arg(long, default_value = "10s", value_parser = duration, conflicts_with_all = ["until_file", "table"])]
    pub duration: Duration,
    /// Stop once this file exists
    #[arg(long, value_name = "PATH", conflicts_with = "table")]
    pub until_file: Option<PathBuf>,
    /// Keys in a batch
    #[arg(long, value_name = "N", default_value_t = 500, value_parser = value_parser!(u32).range(1..=1 << 20))]
    pub keys: u32,
    /// Bytes in a row: a multiple of 4
    #[arg(long = "row-bytes", value_name = "N", default_value = "512", value_parser = dim, conflicts_with = "table")]
    pub dim: u32,
    /// Batches in flight
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u32).range(1..=256))]
    pub depth: u32,
    /// How long a call may take [default: the Transport's requestTimeout]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub timeout: Option<Duration>,
    #[command(flatten)]
    pub source: Source,
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let mut units = [("ms", 0.001), ("s", 1.0), ("m", 60.0), ("h", 3600.0)].into_iter();
    let seconds = units.find_map(|(unit, scale)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * scale));
    let duration = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or("give a time above zero, such as 500ms, 10s, 5m or 2h")
}

/// The values in a row of that many bytes.
fn dim(text: &str) -> Result<u32, String> {
    let dim = text.parse::<u32>().ok().filter(|bytes| bytes % 4 == 0).map(|bytes| bytes / 4);
    dim.filter(|dim| (1..=MAX_DIM).contains(dim)).ok_or_else(|| format!("give a multiple of 4, to {}", MAX_DIM * 4))
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[test]
    fn durations_need_a_unit() {
        assert_eq!(duration("250ms"), Ok(Duration::from_millis(250)));
        assert_eq!(duration("1.5m"), Ok(Duration::from_secs(90)));
        for bad in ["10", "s", "0s", "-1s", "infs", "1d"] {
            assert!(duration(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn flags_that_contradict_each_other_are_refused() {
        let parses = |flags: &str| {
            let line = format!("laneway-ps load --transport t --shards 2 {flags}");
            crate::Args::try_parse_from(line.split_whitespace()).is_ok()
        };
        for good in ["", "--rounds 3", "--until-file stop", "--table t --safetensors f --tensor w --keys 9"] {
            assert!(parses(good), "{good}");
        }
        for bad in [
            "--rounds 3 --duration 1s",
            "--row-bytes 6",
            "--table t --tensor w",
            "--safetensors f",
            "--table t --safetensors f --tensor w --rounds 3",
        ] {
            assert!(!parses(bad), "{bad}");
        }
    }
}
