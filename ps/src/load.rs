//! `laneway-ps load`: its flags, and finding the shards. Any failed call or wrong value ends it with an error.

mod compare;
mod ledger;
mod meter;
mod train;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};
use clap::value_parser;
use laneway::Member;

use crate::client::Client;
use crate::signals::Signals;
use crate::store::MAX_DIM;
use crate::{Source, say};

/// A shard may have an image to pull and a table to load.
const SHARD_PATIENCE: Duration = Duration::from_secs(600);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The Transport to join
    #[arg(long, value_name = "NAME")]
    transport: String,
    /// How many shards there are
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=65_536))]
    shards: u32,
    /// The shards' role
    #[arg(long, default_value = "ps")]
    role: String,
    /// Stop after this many rounds, each of one get and one update
    #[arg(long, value_name = "N", conflicts_with_all = ["duration", "until_file", "table"])]
    rounds: Option<u64>,
    /// Stop after this long
    #[arg(long, default_value = "10s", value_parser = duration, conflicts_with_all = ["until_file", "table"])]
    duration: Duration,
    /// Stop once this file exists
    #[arg(long, value_name = "PATH", conflicts_with = "table")]
    until_file: Option<PathBuf>,
    /// Keys in a batch
    #[arg(long, value_name = "N", default_value_t = 500, value_parser = value_parser!(u32).range(1..=1 << 20))]
    keys: u32,
    /// Bytes in a row: a multiple of 4
    #[arg(long = "row-bytes", value_name = "N", default_value = "512", value_parser = dim, conflicts_with = "table")]
    dim: u32,
    /// Batches in flight
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u32).range(1..=256))]
    depth: u32,
    /// How long a call may take [default: the Transport's requestTimeout]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    source: Source,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut signals = Signals::catch()?;
    let source = args.source.open()?;
    if source.is_none() {
        train::check_size(&args)?;
    }
    let (member, client) = tokio::select! {
        connected = connect(&args) => connected?,
        () = signals.next() => bail!("stopped before the shards were found, so nothing was checked"),
    };
    match source {
        None => train::run(&args, &member, &client, &mut signals).await,
        Some((table, tensor)) => tokio::select! {
            result = compare::run(&args, &client, &table, &tensor) => result,
            () = signals.next() => bail!("stopped before every row was compared"),
        },
    }
}

async fn connect(args: &Args) -> anyhow::Result<(Member, Client)> {
    let Args { transport, role, shards, .. } = args;
    let member = laneway::join(transport).await.with_context(|| format!("cannot join transport {transport}"))?;
    say(format_args!("joined as {}-{}; waiting for {shards} shards of role {role}", member.role(), member.rank()));
    let client = Client::connect(&member.with_timeout(SHARD_PATIENCE), role, *shards).await;
    let client = client.context("cannot find the shards")?;
    Ok((member, args.timeout.map(|timeout| client.with_timeout(timeout)).unwrap_or(client)))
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
