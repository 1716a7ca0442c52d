//! Internal to Laneway: a sharded embedding store, the reference workload.
//!
//! It uses the public `laneway` crate alone. To see how, read `server.rs`, which
//! answers requests, and [`client`], which makes them.
#![forbid(unsafe_code)]

pub mod client;
mod load;
pub mod protocol;
pub mod route;
mod server;
mod signals;
pub mod store;
mod tensor;

use std::fmt::Display;
use std::io::Write;
use std::path::PathBuf;

use anyhow::Context;

use crate::tensor::Tensor;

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

/// A table, and the tensor that it holds.
#[derive(Debug, clap::Args)]
struct Source {
    /// The table that holds the tensor, with row numbers as keys
    #[arg(long, value_name = "NAME", requires_all = ["safetensors", "tensor"])]
    table: Option<String>,
    /// The file that the tensor is in
    #[arg(long, value_name = "FILE", requires = "table")]
    safetensors: Option<PathBuf>,
    /// The tensor: two dimensions, of F32, F16 or BF16
    #[arg(long, value_name = "NAME", requires = "table")]
    tensor: Option<String>,
}

impl Source {
    fn open(&self) -> anyhow::Result<Option<(String, Tensor)>> {
        let Self { table: Some(table), safetensors: Some(path), tensor: Some(tensor) } = self else { return Ok(None) };
        Ok(Some((table.clone(), Tensor::open(path, tensor)?)))
    }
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

/// Prints a line at once. The work goes on if nobody reads it.
fn say(line: impl Display) {
    let mut stdout = std::io::stdout().lock();
    let _ = writeln!(stdout, "{line}").and_then(|()| stdout.flush());
}
