//! The node agent.

use clap::Parser;

fn main() -> std::process::ExitCode {
    laneway_cli::daemon(laneway_agent::run(laneway_agent::Args::parse()))
}
