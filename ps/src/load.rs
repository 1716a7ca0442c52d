//! `laneway-ps load`: finds the shards, and then trains or compares.
//!
//! Any failed call or wrong value ends it with an error.

mod args;
mod compare;
mod ledger;
mod meter;
mod train;

use std::time::Duration;

use anyhow::{Context, bail};
use laneway::Member;

pub use self::args::Args;
use crate::client::Client;
use crate::output::print_line;
use crate::signals::Signals;

/// A shard may have an image to pull and a table to load.
const SHARD_TIMEOUT: Duration = Duration::from_secs(600);

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut signals = Signals::catch()?;
    let source = args.source.open()?;
    if source.is_none() {
        train::check_size(&args)?;
    }
    let (member, client) = tokio::select! {
        connected = connect(&args) => connected?,
        () = signals.next() => bail!("stopped before the shards were found, so nothing was checked"),
    };
    match source {
        None => train::run(&args, &member, &client, &mut signals).await,
        Some((table, tensor)) => tokio::select! {
            result = compare::run(&args, &client, &table, &tensor) => result,
            () = signals.next() => bail!("stopped before every row was compared"),
        },
    }
}

async fn connect(args: &Args) -> anyhow::Result<(Member, Client)> {
    let Args { transport, role, shards, .. } = args;
    let member = laneway::join(transport).await.with_context(|| format!("cannot join transport {transport}"))?;
    print_line(format_args!(
        "joined as {}-{}; waiting for {shards} shards of role {role}",
        member.role(),
        member.rank()
    ));
    let client = Client::connect(&member.with_timeout(SHARD_TIMEOUT), role, *shards).await;
    let client = client.context("cannot find the shards")?;
    Ok((member, args.timeout.map(|timeout| client.with_timeout(timeout)).unwrap_or(client)))
}
