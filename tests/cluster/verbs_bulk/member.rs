//! A member in a guest. It has one buffer and one peer, and does as the host says.
//!
//! Orders come by a named pipe, and answers go to its log. It serves its peer's calls all the while.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, ensure};
use laneway::{Access, Buffer, ErrorKind, Export, Member, Operation, Peer, Reply};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub const TEST: &str = "verbs_bulk::member_for_guests";
pub const ANSWER: &str = "answer: ";
/// The call that is answered with its own body.
pub const ECHO: u32 = 1;
/// The call whose body is noted, and that is answered with [`LARGE`] bytes of [`OLD`].
const NOTE: u32 = 2;
const POLL: Duration = Duration::from_millis(10);

/// Several chunks, and more packets than a queue pair sends without an acknowledgement.
pub const LARGE: usize = 2 << 20;
/// What a buffer holds before anything has come, what is sent, and what a buffer is refilled with.
pub const BLANK: u8 = 1;
pub const OLD: u8 = 2;
pub const NEW: u8 = 3;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    /// Takes a new buffer of this size, full of this byte.
    Alloc(usize, u8),
    /// Takes a new buffer that holds a file.
    Load(PathBuf),
    /// Fills the buffer, which nothing else may hold.
    Fill(u8),
    /// Answers with the values of the buffer's bytes.
    Look,
    /// Answers with the values of the bytes of the requests that were noted.
    Noted,
    Checksum,
    /// Answers with the handle.
    Export,
    /// Starts something with the buffer, with or without a timeout.
    Start(Work, Option<Duration>),
    IsDone,
    /// Starts something, and cancels it once the first byte of [`OLD`] is in the buffer.
    Interrupt(Work),
    /// Waits for what was started, and for the buffer to be free. Answers with "Done" or the kind of error.
    Finish,
    StartEchoes,
    FinishEchoes,
    /// See [`super::cancel::storm`].
    Storm {
        handle: Vec<u8>,
        count: u32,
        seed: u64,
    },
    /// Answers with the metrics at this address.
    Metrics(String),
    Close,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Work {
    Read(Vec<u8>),
    Write(Vec<u8>),
    Revoke,
    /// A call with this many bytes of [`OLD`], whose large reply goes to the buffer.
    Call(usize),
}

struct State {
    me: Member,
    peer: Peer,
    buffer: Buffer,
    export: Option<Export>,
    started: Option<Operation<Buffer>>,
    echoes: Vec<(Vec<u8>, Operation<Reply>)>,
    noted: Arc<Mutex<BTreeSet<u8>>>,
}

/// Does nothing outside a guest.
pub fn obey() -> anyhow::Result<()> {
    let Ok(pipe) = std::env::var("ORDERS") else { return Ok(()) };
    // Held open for writing too, so that it does not end with each order.
    let orders = BufReader::new(File::options().read(true).write(true).open(pipe)?);
    let me = laneway::join(std::env::var("TRANSPORT")?).timeout(laneway_tests::wait::PATIENCE).wait()?;
    let noted = Arc::<Mutex<BTreeSet<u8>>>::default();
    let (requests, notes) = (me.requests(), noted.clone());
    std::thread::spawn(move || {
        for request in requests {
            if request.op() == NOTE {
                notes.lock().unwrap().extend(values(request.body()));
                request.reply_with(LARGE, |_, reply| reply.fill(OLD)).unwrap();
            } else {
                let len = request.body().len();
                request.reply_with(len, |body, reply| reply.copy_from_slice(body)).unwrap();
            }
        }
    });
    let peer = me.peer(if me.role() == "owner" { "user" } else { "owner" }, 0).wait()?;
    let mut state = State { buffer: me.alloc(1)?, me, peer, export: None, started: None, echoes: Vec::new(), noted };
    println!("{ANSWER}{}", json!(Ok::<(), String>(())));
    for line in orders.lines() {
        let answer = state.follow(serde_json::from_str(&line?)?).map_err(|error| format!("{error:#}"));
        println!("{ANSWER}{}", json!(answer));
        if state.me.closed().is_some() {
            break;
        }
    }
    Ok(())
}

impl State {
    fn follow(&mut self, order: Order) -> anyhow::Result<Value> {
        match order {
            Order::Alloc(len, byte) => self.alloc(len)?.fill(byte),
            Order::Load(path) => {
                let mut file = File::open(path)?;
                file.read_exact(self.alloc(file.metadata()?.len().try_into()?)?)?;
            }
            Order::Fill(byte) => self.buffer.get_mut().context("the buffer is still lent")?.fill(byte),
            Order::Look => return Ok(json!(values(&self.buffer))),
            Order::Noted => return Ok(json!(*self.noted.lock().unwrap())),
            Order::Checksum => return Ok(json!(checksum(&self.buffer)?)),
            Order::Export => {
                let export = self.me.export(self.buffer.clone(), Access::READ_WRITE)?;
                return Ok(json!(self.export.insert(export).handle()));
            }
            Order::Start(work, timeout) => self.started = Some(self.start(work, timeout.unwrap_or(Duration::MAX))?),
            Order::IsDone => return Ok(json!(self.started.as_ref().context("nothing was started")?.is_done())),
            Order::Interrupt(work) => {
                let operation = self.start(work, Duration::MAX)?;
                while self.buffer[0] != OLD && !operation.is_done() {
                    std::thread::sleep(POLL);
                }
                self.started.insert(operation).cancel();
            }
            Order::Finish => return Ok(json!(self.finish()?)),
            Order::StartEchoes => {
                let bodies = [1, 64, 4000, 50_000].map(|len| (0..len).map(|_| fastrand::u8(..)).collect::<Vec<_>>());
                self.echoes.extend(bodies.map(|body| (body.clone(), self.peer.call(ECHO, &body))));
            }
            Order::FinishEchoes => {
                for (body, call) in self.echoes.drain(..) {
                    ensure!(*call.wait()? == *body, "the echo of {} bytes is wrong", body.len());
                }
            }
            Order::Storm { handle, count, seed } => {
                return Ok(json!(super::cancel::storm(&self.me, &self.peer, &handle, count, seed)?));
            }
            Order::Metrics(address) => return Ok(json!(metrics(&address)?)),
            Order::Close => self.me.close(),
        }
        Ok(Value::Null)
    }

    fn alloc(&mut self, len: usize) -> anyhow::Result<&mut [u8]> {
        self.buffer = self.me.alloc(len)?;
        self.buffer.get_mut().context("a new buffer is shared")
    }

    fn start(&mut self, work: Work, timeout: Duration) -> anyhow::Result<Operation<Buffer>> {
        let (me, buffer) = (self.me.with_timeout(timeout), self.buffer.clone());
        Ok(match work {
            Work::Read(handle) => me.read(&handle, buffer, 0),
            Work::Write(handle) => me.write(&handle, buffer, 0, None),
            Work::Revoke => self.export.take().context("nothing is exported")?.revoke(),
            Work::Call(len) => self.peer.with_timeout(timeout).call_into(NOTE, &[&vec![OLD; len]], buffer),
        })
    }

    fn finish(&mut self) -> anyhow::Result<String> {
        let outcome = self.started.take().context("nothing was started")?.wait().map(drop).map_err(|it| it.kind());
        while self.buffer.get_mut().is_none() {
            ensure!(outcome == Err(ErrorKind::Unfenced), "it ended with {outcome:?}, but still holds the buffer");
            std::thread::sleep(POLL);
        }
        Ok(outcome.map_or_else(|kind| format!("{kind:?}"), |()| "Done".into()))
    }
}

fn values(bytes: &[u8]) -> BTreeSet<u8> {
    bytes.chunk_by(|one, next| one == next).map(|run| run[0]).collect()
}

/// SHA-256, as `sha256sum` prints it.
pub fn checksum(bytes: &[u8]) -> anyhow::Result<String> {
    let mut child = Command::new("/usr/bin/sha256sum").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    child.stdin.take().context("no pipe")?.write_all(bytes)?;
    let output = String::from_utf8(child.wait_with_output()?.stdout)?;
    Ok(output.split_once(' ').context("sha256sum gave no sum")?.0.into())
}

/// Each metric of whole numbers, summed over its labels.
fn metrics(address: &str) -> anyhow::Result<BTreeMap<String, u64>> {
    let (mut stream, mut text) = (TcpStream::connect(address)?, String::new());
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
    stream.read_to_string(&mut text)?;
    let mut sums = BTreeMap::new();
    let samples = text.lines().filter(|line| line.starts_with("laneway_")).filter_map(|line| line.rsplit_once(' '));
    for (series, value) in samples.filter_map(|(series, value)| Some((series, value.parse::<u64>().ok()?))) {
        *sums.entry(series.split_once('{').map_or(series, |(name, _)| name).into()).or_default() += value;
    }
    Ok(sums)
}
