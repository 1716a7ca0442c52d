//! One member exports a safetensors file, and others pull it by one-sided reads.
//!
//! A puller makes one call, which gives it the file's length, its checksum and the export's handle. From then on
//! the server's program takes no part. Nothing here retries: reads outlast broken lanes and restarted agents.
#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use laneway::{Access, Buffer, Member};
use safetensors::SafeTensors;
use sha2::{Digest, Sha256};

/// The one call. Its reply is the length (8 bytes, little-endian), the SHA-256 (32 bytes) and the handle.
const DESCRIBE: u32 = 1;
/// How long a puller waits for the server to load its file, and for each read.
const PATIENCE: Duration = Duration::from_secs(600);

/// Serves a safetensors file over Laneway, or pulls one.
///
/// Both find the agent at LANEWAY_SOCKET, else at /run/laneway/agent.sock.
#[derive(Parser)]
#[command(name = "laneway-weights", version)]
enum Command {
    /// Export a file, until this process is ended
    Serve {
        /// The transport to join
        #[arg(long, value_name = "NAME")]
        transport: String,
        /// The safetensors file
        file: PathBuf,
    },
    /// Pull the file, and check its SHA-256
    Pull {
        /// The transport to join
        #[arg(long, value_name = "NAME")]
        transport: String,
        /// The role whose rank 0 serves
        #[arg(long, default_value = "server")]
        role: String,
        /// Save the file here, once it has been checked
        #[arg(long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Serve { transport, file } => serve(&transport, &file),
        Command::Pull { transport, role, output } => pull(&transport, &role, output.as_deref()),
    }
}

fn serve(transport: &str, path: &Path) -> Result<()> {
    // Pullers wait until `ready`, while the lanes come up.
    let me = laneway::join(transport).ready(false).wait()?;
    let weights = load(&me, path).with_context(|| format!("cannot read {}", path.display()))?;
    let tensors = count_tensors(&weights).with_context(|| format!("cannot serve {}", path.display()))?;
    let len = weights.len() as u64;
    let checksum = Sha256::digest(&weights);

    let export = me.export(weights, Access::READ)?;
    me.ready();
    println!("serving {tensors} tensors, {len} bytes, sha256 {}", hex(&checksum));

    for request in me.requests() {
        match request.op() {
            DESCRIBE => request.reply_parts(&[&len.to_le_bytes(), &checksum, export.handle()])?,
            op => request.fail(1, format!("laneway-weights has no operation {op}")),
        }
    }
    me.closed().map_or(Ok(()), |why| Err(why.into()))
}

/// Reads a file straight into memory that lanes can reach.
fn load(me: &Member, path: &Path) -> Result<Buffer> {
    let mut file = File::open(path)?;
    let mut buffer = me.alloc(file.metadata()?.len().try_into()?)?;
    file.read_exact(buffer.get_mut().expect("a new buffer has one handle"))?;
    Ok(buffer)
}

fn pull(transport: &str, role: &str, output: Option<&Path>) -> Result<()> {
    let me = laneway::join(transport).wait()?.with_timeout(PATIENCE);
    let server = me.peer(role, 0).wait()?.with_timeout(PATIENCE);
    let reply = server.call(DESCRIBE, &[]).wait()?;
    let (len, expected, handle) = parse(&reply).with_context(|| format!("{server} does not serve weights"))?;

    let weights = me.alloc(len)?;
    let started = Instant::now();
    fetch(&me, handle, &weights).with_context(|| format!("cannot pull from {server}"))?;
    let seconds = started.elapsed().as_secs_f64();

    let checksum = hex(&Sha256::digest(&weights));
    let expected = hex(expected);
    ensure!(checksum == expected, "what arrived has the SHA-256 {checksum}, but the file of {server} has {expected}");
    let tensors = count_tensors(&weights)?;
    if let Some(path) = output {
        std::fs::write(path, &weights).with_context(|| format!("cannot write {}", path.display()))?;
    }
    let rate = len as f64 / seconds / 1e6;
    println!("pulled {tensors} tensors, {len} bytes in {seconds:.2} s ({rate:.1} MB/s), sha256 {checksum}");
    Ok(())
}

fn parse(reply: &[u8]) -> Option<(usize, &[u8; 32], &[u8])> {
    let (len, rest) = reply.split_first_chunk()?;
    let (checksum, handle) = rest.split_first_chunk()?;
    Some((u64::from_le_bytes(*len).try_into().ok()?, checksum, handle))
}

/// Fills `weights` from the export. One `read` could do it all: the pieces are for the progress bar.
fn fetch(me: &Member, handle: &[u8], weights: &Buffer) -> Result<()> {
    const PIECE: usize = 8 << 20;
    const IN_FLIGHT: usize = 8;

    // It is drawn only on a terminal.
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {decimal_bytes_per_sec}")?;
    let bar = ProgressBar::new(weights.len() as u64).with_style(style);

    // A read is under way from the moment that it is made.
    let mut reads = (0..weights.len()).step_by(PIECE).map(|start| {
        let piece = weights.slice(start..weights.len().min(start + PIECE));
        me.read(handle, piece, start as u64)
    });
    let mut in_flight: VecDeque<_> = reads.by_ref().take(IN_FLIGHT).collect();
    while let Some(read) = in_flight.pop_front() {
        bar.inc(read.wait()?.len() as u64);
        in_flight.extend(reads.next());
    }
    bar.finish_and_clear();
    Ok(())
}

fn count_tensors(bytes: &[u8]) -> Result<usize> {
    Ok(SafeTensors::deserialize(bytes).context("it is not a safetensors file")?.len())
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
