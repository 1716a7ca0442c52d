//! `laneway bench`: measures calls, messages, reads and writes between two members, and checks the data.
//!
//! It uses the public library alone, so it measures what a user's program would get.

pub mod measure;
pub mod protocol;
mod server;

use std::time::Duration;

use anyhow::Context;
use indicatif::{ProgressBar, ProgressStyle};
use laneway::MAX_BODY;
use laneway_crds::Quantity;

use self::measure::{Bench, Row, Test};
use self::protocol::PEER_TIMEOUT;
use crate::flags::duration;
use crate::output::{self, Format};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("side").args(["serve", "peer"]).required(true))]
pub struct Args {
    /// The transport to join, through the agent at LANEWAY_SOCKET, else at /run/laneway/agent.sock
    #[arg(long, value_name = "NAME")]
    transport: String,
    /// Serve one run after another, until this process is ended
    #[arg(long, conflicts_with_all = ["tests", "sizes", "in_flight", "buffers", "duration", "output"])]
    serve: bool,
    /// Measure against rank 0 of this role, which runs with --serve
    #[arg(long, value_name = "ROLE")]
    peer: Option<String>,
    /// What to measure
    #[arg(long, value_delimiter = ',', default_value = "call,send,read,write")]
    tests: Vec<Test>,
    /// Operations in flight [default: 1 for call; else 128, or as many as fit in 64Mi]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=65536))]
    in_flight: Option<u32>,
    /// Ranges of memory that reads and writes take turns on; perftest has 1 [default: one for each in flight]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=65536))]
    buffers: Option<u32>,
    /// The sizes to measure, up to 1Gi
    #[arg(long, value_delimiter = ',', default_value = "64,1Ki,4Ki,64Ki,1Mi,8Mi", value_parser = size)]
    sizes: Vec<usize>,
    /// How long to measure each row
    #[arg(long, default_value = "1s", value_parser = duration)]
    duration: Duration,
    /// Print JSON instead of text
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

fn size(text: &str) -> Result<usize, &'static str> {
    let bytes = Quantity::from(text).bytes().and_then(|bytes| usize::try_from(bytes).ok());
    bytes.filter(|bytes| (1..=MAX_BODY).contains(bytes)).ok_or("give a size from 1 to 1Gi, such as 512 or 64Ki")
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let me = laneway::join(&args.transport).wait()?.with_timeout(PEER_TIMEOUT);
    let Some(role) = &args.peer else { return server::serve(&me) };
    let peer = me.peer(role, 0).wait()?.with_timeout(PEER_TIMEOUT);
    let bench = Bench::start(me, peer, args.duration, args.buffers.map_or(usize::MAX, |count| count as usize))?;

    // It is drawn only on a terminal, and only between measurements.
    let style = ProgressStyle::with_template("{msg:20} {wide_bar} {pos}/{len}")?;
    let bar = ProgressBar::new((args.tests.len() * args.sizes.len()) as u64).with_style(style);
    let mut rows = Vec::new();
    for &test in &args.tests {
        for &size in &args.sizes {
            bar.set_message(format!("{} {size} B", test.name()));
            let row = bench.measure(test, size, args.in_flight.map(|count| count as usize));
            rows.push(row.with_context(|| format!("cannot measure a {} of {size} bytes", test.name()))?);
            bar.inc(1);
        }
    }
    bar.finish_and_clear();

    match args.output {
        Some(Format::Json) => output::print(serde_json::to_string_pretty(&rows)?),
        None => output::print(format_args!("{}\n\nThe data was checked.", table(&rows))),
    }
}

fn table(rows: &[Row]) -> String {
    let header = ["TEST", "BYTES", "IN FLIGHT", "ITERATIONS", "GBIT/S", "OPS/S", "MIN µs", "P50 µs", "P99 µs"];
    let cells = |row: &Row| {
        let mut cells = vec![
            row.test.to_owned(),
            row.bytes.to_string(),
            row.in_flight.to_string(),
            row.iterations.to_string(),
            format!("{:.3}", row.bytes_per_second * 8.0 / 1e9),
            format!("{:.0}", row.operations_per_second),
        ];
        let times = row.round_trip_microseconds.map_or([None; 3], |times| [times.min, times.p50, times.p99].map(Some));
        cells.extend(times.map(|time| output::or_dash(time.map(|time| format!("{time:.1}")))));
        cells
    };
    output::table(&header, rows.iter().map(cells))
}
