//! The traffic of a training job: get some rows, check them, update them, and again.
//!
//! Calls are unordered, so each batch in flight has a stripe of keys to itself
//! and knows exactly what they hold. Keys follow from the rank: loaders never
//! meet, and a restarted one overwrites the rows of its predecessor.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use futures::future::try_join_all;
use laneway::Member;
use tokio::time::MissedTickBehavior;

use super::Args;
use super::ledger::{Ledger, RATE};
use super::meter::Meter;
use crate::client::{Client, Table};
use crate::output::print_line;
use crate::signals::Signals;

/// A stripe has rows for this many batches, so that no two batches name the same keys.
const SPREAD: usize = 4;
const MAX_BYTES_IN_FLIGHT: u64 = 1 << 30;
/// How often `--until-file` is looked for.
const TICK: Duration = Duration::from_millis(50);
const PROGRESS: Duration = Duration::from_secs(1);

pub fn check_size(args: &Args) -> anyhow::Result<()> {
    let bytes = u64::from(args.depth) * u64::from(args.keys) * u64::from(args.dim) * 4;
    ensure!(bytes <= MAX_BYTES_IN_FLIGHT, "--depth x --keys x --row-bytes is {bytes} bytes; keep it within 1 GiB");
    Ok(())
}

pub async fn run(args: &Args, member: &Member, client: &Client, signals: &mut Signals) -> anyhow::Result<()> {
    let gets = Meter::new()?;
    let updates = Meter::new()?;
    let trainer = Trainer { args, gets, updates, started: Cell::new(0), stopping: Cell::new(false) };
    tokio::select! {
        result = trainer.run(member, client) => result,
        error = trainer.watch(signals) => Err(error),
    }
}

struct Trainer<'a> {
    args: &'a Args,
    gets: Meter,
    updates: Meter,
    /// Rounds that have begun.
    started: Cell<u64>,
    stopping: Cell<bool>,
}

impl Trainer<'_> {
    async fn run(&self, member: &Member, client: &Client) -> anyhow::Result<()> {
        let Args { keys, dim, depth, .. } = *self.args;
        // Ranks are unique only within a role, and rows of another size need another table.
        let name = format!("load-{}-{dim}", member.role());
        let table = client.create(&name, dim).await.with_context(|| format!("cannot create table {name:?}"))?;
        let batch = keys as usize;
        let rows = keys as usize * SPREAD;
        let stripe = |index| {
            let first_key = (u64::from(member.rank()) << 32) + u64::from(index) * rows as u64;
            let ledger = Ledger::new(member.id().into(), first_key, rows, dim);
            Stripe { table: &table, keys: ledger.keys(), ledger, batch, rows: vec![0.0; batch * table.dim()] }
        };
        let mut stripes: Vec<_> = (0..depth).map(stripe).collect();

        try_join_all(stripes.iter_mut().map(Stripe::put_all)).await?;
        let start = Instant::now();
        try_join_all(stripes.iter_mut().map(|stripe| self.train(stripe, start))).await?;
        let elapsed = start.elapsed();
        try_join_all(stripes.iter_mut().map(Stripe::check_all)).await.context("in the final sweep")?;

        print_line(format_args!("gets: {}", self.gets.summary(elapsed)));
        print_line(format_args!("updates: {}", self.updates.summary(elapsed)));
        let rounds = self.updates.batches();
        let applied = self.updates.keys();
        let read = self.gets.keys() + (rows * stripes.len()) as u64;
        print_line(format_args!(
            "checked {rounds} rounds: {read} rows read, all {} values right; {applied} row updates, each applied once",
            read * u64::from(dim)
        ));
        Ok(())
    }

    async fn train(&self, stripe: &mut Stripe<'_>, start: Instant) -> anyhow::Result<()> {
        while !self.is_over(start) {
            self.started.set(self.started.get() + 1);
            stripe.round(&self.gets, &self.updates).await?;
        }
        Ok(())
    }

    fn is_over(&self, start: Instant) -> bool {
        self.stopping.get()
            || match self.args.rounds {
                Some(rounds) => self.started.get() >= rounds,
                None => self.args.until_file.is_none() && start.elapsed() >= self.args.duration,
            }
    }

    /// Reports progress, and notices when to stop. It ends only if a second signal says not to wait.
    async fn watch(&self, signals: &mut Signals) -> anyhow::Error {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let mut signalled = false;
        let mut reported = Instant::now();
        let mut keys_before = 0;
        loop {
            tokio::select! {
                _ = ticks.tick() => {}
                () = signals.next() => if std::mem::replace(&mut signalled, true) {
                    return anyhow!("stopped by a second signal, before the final check");
                },
            }
            if signalled || self.args.until_file.as_ref().is_some_and(|path| path.exists()) {
                self.stopping.set(true);
            }
            if reported.elapsed() >= PROGRESS {
                let rate = (self.gets.keys() - keys_before) as f64 / reported.elapsed().as_secs_f64();
                print_line(format_args!("progress: {} rounds, now {rate:.0} keys/s", self.updates.batches()));
                reported = Instant::now();
                keys_before = self.gets.keys();
            }
        }
    }
}

/// Keys that one batch at a time works on.
struct Stripe<'a> {
    table: &'a Table,
    ledger: Ledger,
    keys: Vec<u64>,
    /// Keys in a batch, and room for their rows.
    batch: usize,
    rows: Vec<f32>,
}

impl Stripe<'_> {
    async fn put_all(&mut self) -> anyhow::Result<()> {
        for keys in self.keys.chunks_exact(self.batch) {
            self.ledger.fill(keys, &mut self.rows);
            self.table.put(keys, &self.rows).await.context("a put failed")?;
        }
        Ok(())
    }

    async fn round(&mut self, gets: &Meter, updates: &Meter) -> anyhow::Result<()> {
        for chosen in 0..self.batch {
            let other = fastrand::usize(chosen..self.keys.len());
            self.keys.swap(chosen, other);
        }
        let keys = &self.keys[..self.batch];
        gets.time(keys.len(), self.table.get(keys, &mut self.rows)).await.context("a get failed")?;
        self.ledger.check(keys, &self.rows)?;
        self.ledger.advance(keys, &mut self.rows);
        updates.time(keys.len(), self.table.update(keys, RATE, &self.rows)).await.context("an update failed")
    }

    async fn check_all(&mut self) -> anyhow::Result<()> {
        for keys in self.keys.chunks_exact(self.batch) {
            self.table.get(keys, &mut self.rows).await.context("a get failed")?;
            self.ledger.check(keys, &self.rows)?;
        }
        Ok(())
    }
}
