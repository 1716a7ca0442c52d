//! The measurements of `laneway bench`. Each warms up, so that memory is registered before the clock starts, and
//! then moves other data than the warm-up did, so that its check speaks for the operations that were timed.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use hdrhistogram::Histogram;
use laneway::{Buffer, MAX_BODY, Member, Operation, Peer, Reply};
use serde::Serialize;

use super::protocol::{COMMAND, Command, ECHO, LAST, PEER_TIMEOUT, Pattern};

/// As perftest's default `--tx-depth`.
const MAX_IN_FLIGHT: usize = 128;
/// Large operations fill a link with fewer.
const BYTES_IN_FLIGHT: usize = 64 << 20;

/// One `write_many` or `read_many` has this many pages, or as many as fit in these bytes.
const MAX_PAGES: usize = 8192;
const PAGED_BYTES: usize = 128 << 20;

#[derive(Clone, Copy, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Test {
    Call,
    Send,
    Read,
    Write,
    WriteMany,
    ReadMany,
}

impl Test {
    pub fn name(self) -> &'static str {
        ["call", "send", "read", "write", "write_many", "read_many"][self as usize]
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    pub test: &'static str,
    pub bytes: usize,
    pub in_flight: usize,
    pub iterations: u64,
    pub seconds: f64,
    pub bytes_per_second: f64,
    pub operations_per_second: f64,
    pub round_trip_microseconds: Option<Times>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Times {
    pub min: f64,
    pub p50: f64,
    pub p99: f64,
    pub max: f64,
}

pub struct Run {
    pub iterations: u64,
    pub time: Duration,
    round_trips: Option<Times>,
}

pub struct Bench {
    me: Member,
    peer: Peer,
    duration: Duration,
    /// The most ranges of memory that a measurement's transfers take turns on.
    buffers: usize,
}

impl Bench {
    /// Returns once a lane is up and the peer answers.
    pub fn start(me: Member, peer: Peer, duration: Duration, buffers: usize) -> anyhow::Result<Self> {
        let hint = || format!("{peer} does not answer as `laneway bench --serve` does");
        ensure!(*peer.call(ECHO, b"bench").wait().with_context(hint)? == *b"bench", hint());
        Ok(Self { me, peer, duration, buffers })
    }

    pub fn measure(&self, test: Test, size: usize, in_flight: Option<usize>) -> anyhow::Result<Row> {
        let pages =
            if let Test::WriteMany | Test::ReadMany = test { (PAGED_BYTES / size).clamp(1, MAX_PAGES) } else { 1 };
        let filling = (BYTES_IN_FLIGHT / size / pages).clamp(2, MAX_IN_FLIGHT);
        let in_flight = in_flight.unwrap_or(if let Test::Call = test { 1 } else { filling });
        ensure!(in_flight * pages * size <= 2 * MAX_BODY, "that is over 2 GiB in flight: lower --in-flight");
        let warmed_up =
            |run: &dyn Fn(Duration) -> anyhow::Result<Run>| run(self.warm_up()).and_then(|_| run(self.duration));
        let mut offsets: Vec<_> = (0..pages).map(|page| (page * size) as u64).collect();
        fastrand::shuffle(&mut offsets);
        let ranges = |at: u64| Vec::from_iter(offsets.iter().map(|&offset| (at + offset, offset, size as u64)));
        let run = match test {
            Test::Call if in_flight == 1 => warmed_up(&|duration| self.calls(size, duration))?,
            Test::Call => warmed_up(&|duration| self.pipelined_calls(size, in_flight, duration))?,
            Test::Send => warmed_up(&|duration| self.sends(size, in_flight, duration))?,
            Test::Read => self.reads(size, in_flight, |handle, part, at| self.me.read(handle, part, at))?,
            Test::Write => self.writes(size, in_flight, |handle, part, at| self.me.write(handle, part, at, None))?,
            Test::WriteMany => self.writes(size * pages, in_flight, |handle, part, at| {
                self.me.write_many(handle, part, &ranges(at), None)
            })?,
            Test::ReadMany => {
                self.reads(size * pages, in_flight, |handle, part, at| self.me.read_many(handle, part, &ranges(at)))?
            }
        };
        let seconds = run.time.as_secs_f64();
        let iterations = run.iterations * pages as u64;
        let operations_per_second = iterations as f64 / seconds;
        Ok(Row {
            test: test.name(),
            bytes: size,
            in_flight,
            iterations,
            seconds,
            bytes_per_second: operations_per_second * size as f64,
            operations_per_second,
            round_trip_microseconds: run.round_trips,
        })
    }

    fn warm_up(&self) -> Duration {
        self.duration / 10
    }

    fn command(&self, command: &Command) -> anyhow::Result<Operation<Reply>> {
        // `Receive` is answered only when its measurement is over.
        Ok(self.peer.with_timeout(self.duration + PEER_TIMEOUT).call(COMMAND, &serde_json::to_vec(command)?))
    }

    fn calls(&self, size: usize, duration: Duration) -> anyhow::Result<Run> {
        let mut nanoseconds = Histogram::<u64>::new(3)?;
        let mut body = Pattern::random(size).to_vec();
        let started = Instant::now();
        while nanoseconds.is_empty() || started.elapsed() < duration {
            // The reply to an earlier call must not pass.
            for (byte, stamp) in body.iter_mut().zip(nanoseconds.len().to_le_bytes()) {
                *byte = stamp;
            }
            let sent = Instant::now();
            let reply = self.peer.call(ECHO, &body).wait()?;
            nanoseconds.record(sent.elapsed().as_nanos().try_into()?)?;
            ensure!(*reply == *body, "the data is wrong: a reply differs from its request");
        }
        let time = started.elapsed();
        let [min, p50, p99, max] = [0.0, 0.5, 0.99, 1.0].map(|share| nanoseconds.value_at_quantile(share) as f64 / 1e3);
        Ok(Run { iterations: nanoseconds.len(), time, round_trips: Some(Times { min, p50, p99, max }) })
    }

    fn pipelined_calls(&self, size: usize, depth: usize, duration: Duration) -> anyhow::Result<Run> {
        let pattern = Pattern::random(size).to_vec();
        let stamp = size.min(8);
        let start = |number: u64, _| self.peer.call_parts(ECHO, &[&number.to_le_bytes()[..stamp], &pattern[stamp..]]);
        pipeline(depth, duration, start, |number, reply| {
            reply.split_at_checked(stamp) == Some((&number.to_le_bytes()[..stamp], &pattern[stamp..]))
        })
    }

    /// The clock stops when the peer's program has taken the last message.
    fn sends(&self, size: usize, depth: usize, duration: Duration) -> anyhow::Result<Run> {
        let pattern = Pattern::random(size);
        let receiving = self.command(&Command::Receive(pattern))?;
        let body = pattern.to_vec();
        let run = pipeline(depth, duration, |number, _| self.peer.send(number, &body), |_, ()| true)?;
        let ending = Instant::now();
        self.peer.send(LAST, &[]).wait()?;
        let received = receiving.wait()?;
        ensure!(*received == run.iterations.to_le_bytes(), "the data is wrong: not every message arrived once");
        Ok(Run { time: run.time + ending.elapsed(), ..run })
    }

    fn reads(
        &self,
        size: usize,
        depth: usize,
        read: impl Fn(&[u8], Buffer, u64) -> Operation<Buffer>,
    ) -> anyhow::Result<Run> {
        let [theirs, ours] = self.patterns(size, depth);
        let (run, buffer) = self.transfers(size, depth, [theirs, ours], read)?;
        self.command(&Command::Check(theirs))?.wait()?;
        theirs.check(&buffer).map(|()| run)
    }

    fn writes(
        &self,
        size: usize,
        depth: usize,
        write: impl Fn(&[u8], Buffer, u64) -> Operation<Buffer>,
    ) -> anyhow::Result<Run> {
        let [theirs, ours] = self.patterns(size, depth);
        let (run, _) = self.transfers(size, depth, [theirs, ours], write)?;
        self.command(&Command::Check(ours))?.wait()?;
        Ok(run)
    }

    fn patterns(&self, size: usize, depth: usize) -> [Pattern; 2] {
        [(); 2].map(|()| Pattern::random(size * depth.min(self.buffers)))
    }

    /// Moves data between an export of `theirs` and a buffer of `ours`, a part of `size` bytes at a time.
    fn transfers(
        &self,
        size: usize,
        depth: usize,
        [theirs, ours]: [Pattern; 2],
        transfer: impl Fn(&[u8], Buffer, u64) -> Operation<Buffer>,
    ) -> anyhow::Result<(Run, Buffer)> {
        let handle = self.command(&Command::Export(theirs))?.wait()?.to_vec();
        let buffer = self.me.alloc(ours.len)?;
        let parts = ours.len / size;
        let start = |_: u64, position: usize| {
            let offset = position % parts * size;
            transfer(&handle, buffer.slice(offset..offset + size), offset as u64)
        };
        pipeline(depth, self.warm_up(), start, |_, _| true)?;
        ours.fill(&buffer);
        Ok((pipeline(depth, self.duration, start, |_, _| true)?, buffer))
    }
}

/// Keeps `depth` operations in flight for `duration`, and waits for the last. `start` gets an operation's number,
/// and a position below `depth` that no other in flight has. Every position is used.
pub fn pipeline<T>(
    depth: usize,
    duration: Duration,
    start: impl Fn(u64, usize) -> Operation<T>,
    is_right: impl Fn(u64, T) -> bool,
) -> anyhow::Result<Run> {
    let started = Instant::now();
    let mut in_flight: VecDeque<_> = (0..depth).map(|position| (position, start(position as u64, position))).collect();
    let mut iterations = 0;
    let mut going = true;
    while let Some((position, operation)) = in_flight.pop_front() {
        ensure!(is_right(iterations, operation.wait()?), "the data is wrong: a reply differs from its request");
        going = going && (position > 0 || started.elapsed() < duration);
        if going {
            in_flight.push_back((position, start(iterations + depth as u64, position)));
        }
        iterations += 1;
    }
    Ok(Run { iterations, time: started.elapsed(), round_trips: None })
}
