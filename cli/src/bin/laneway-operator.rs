//! The operator.

use clap::Parser;

fn main() -> std::process::ExitCode {
    laneway_cli::daemon(laneway_operator::run(laneway_operator::Args::parse()))
}
