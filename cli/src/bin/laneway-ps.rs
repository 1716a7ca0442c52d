//! The reference workload.

use clap::Parser;

fn main() -> std::process::ExitCode {
    laneway_cli::exit(laneway_ps::run(laneway_ps::Args::parse()))
}
