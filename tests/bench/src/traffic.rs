//! A thread that calls without pause and notes when each reply comes, and a thread that echoes.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use laneway::{Member, Peer};
use laneway_tests::wait;

#[derive(Clone, Copy)]
pub struct Load {
    pub in_flight: usize,
    pub bytes: usize,
}

impl Load {
    /// With more calls in flight, replies over one lane would hide a pause on the other.
    pub const ONE_CALL: Self = Self { in_flight: 1, bytes: 64 };
}

#[derive(Default)]
struct Log {
    replies: Vec<Instant>,
    failure: Option<anyhow::Error>,
}

/// Its threads end when the members are closed.
#[derive(Clone)]
pub struct Traffic(Arc<Mutex<Log>>);

impl Traffic {
    /// `peer` is the caller's handle on `server`.
    pub fn start(peer: Peer, server: &Member, load: Load) -> Self {
        let requests = server.requests();
        std::thread::spawn(|| {
            for request in requests {
                let len = request.body().len();
                // If this fails, so does the call.
                let _ = request.reply_with(len, |body, reply| reply.copy_from_slice(body));
            }
        });
        let this = Self(Arc::default());
        let caller = this.clone();
        std::thread::spawn(move || {
            let failure = caller.call(&peer, load).err();
            caller.log().failure = failure;
        });
        this
    }

    fn call(&self, peer: &Peer, load: Load) -> anyhow::Result<()> {
        let (mut body, mut calls) = (vec![0; load.bytes], VecDeque::new());
        for number in 0_u64.. {
            body[..8].copy_from_slice(&number.to_le_bytes());
            calls.push_back((number, peer.call(0, &body)));
            if calls.len() == load.in_flight
                && let Some((number, call)) = calls.pop_front()
            {
                let reply = call.wait().context("a call failed")?;
                ensure!(reply.len() == load.bytes && reply.starts_with(&number.to_le_bytes()), "a reply is wrong");
                self.log().replies.push(Instant::now());
            }
        }
        Ok(())
    }

    fn log(&self) -> MutexGuard<'_, Log> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for the `nth` reply after `time`, counting from 0, and tells when it came.
    pub async fn reply_after(&self, time: Instant, nth: usize) -> anyhow::Result<Instant> {
        wait::until("a reply", async || {
            let mut log = self.log();
            match (log.failure.take(), log.replies.get(log.replies.partition_point(|reply| *reply <= time) + nth)) {
                (Some(failure), _) => Ok(Err(failure)),
                (None, Some(reply)) => Ok(Ok(*reply)),
                (None, None) => bail!("none has come"),
            }
        })
        .await
    }

    /// Begins a window, and forgets what came before the last reply.
    pub fn open_window(&self) -> Window {
        let mut log = self.log();
        let stale = log.replies.len().saturating_sub(1);
        log.replies.drain(..stale);
        Window { traffic: self.clone(), opened: Instant::now() }
    }
}

pub struct Window {
    traffic: Traffic,
    opened: Instant,
}

pub struct Seen {
    pub length: Duration,
    pub replies: usize,
    /// Between two replies. A gap that lies across either edge of the window counts in full.
    pub longest_gap: Duration,
}

impl Window {
    /// What the window has seen so far.
    pub async fn seen(&self) -> anyhow::Result<Seen> {
        self.seen_until(Instant::now()).await
    }

    /// Up to the reply to the first call that surely began after `time`.
    pub async fn seen_until(&self, time: Instant) -> anyhow::Result<Seen> {
        let last = self.traffic.reply_after(time, 1).await?;
        let replies: Vec<_> = self.traffic.log().replies.iter().copied().take_while(|reply| *reply <= last).collect();
        let longest_gap = replies.windows(2).map(|pair| pair[1] - pair[0]).max().context("there was only one reply")?;
        Ok(Seen { length: time - self.opened, replies: replies.len() - 1, longest_gap })
    }
}
