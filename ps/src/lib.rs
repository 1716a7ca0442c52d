//! Internal to Laneway: a sharded embedding store, the reference workload.
//!
//! It uses the public `laneway` crate alone. To see how, read `server.rs`, which
//! answers requests, and [`client`], which makes them.

pub mod client;
mod load;
mod output;
pub mod protocol;
pub mod route;
mod server;
mod signals;
mod source;
pub mod store;
mod tensor;

use anyhow::Context;

// Rows travel as they lie in memory.
const _: () = assert!(cfg!(target_endian = "little"));

/// A sharded embedding store on Laneway, and a load generator that checks every value.
///
/// Both find the agent at LANEWAY_SOCKET, else at /run/laneway/agent.sock.
#[derive(Debug, clap::Parser)]
#[command(name = "laneway-ps", version)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Serve the shard of this member's rank, until SIGTERM or SIGINT
    Serve(server::Args),
    /// Send gets and updates, and check every value; or compare a table with its file
    Load(load::Args),
}

/// Runs the command, blocking this thread. It takes over SIGTERM and SIGINT.
pub fn run(args: Args) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().context("cannot start")?;
    let result = match args.command {
        Command::Serve(args) => runtime.block_on(server::run(args)),
        Command::Load(args) => runtime.block_on(load::run(args)),
    };
    // A shard that is told to stop does not finish reading its table first.
    runtime.shutdown_background();
    result
}
