//! Reads back every row of a table, and compares it bit for bit with the tensor that it was loaded from.

use std::time::Instant;

use anyhow::{Context, bail, ensure};
use futures::{TryStreamExt, stream};

use super::Args;
use super::ledger::first_difference;
use super::meter::Meter;
use crate::client::Client;
use crate::output::print_line;
use crate::tensor::Tensor;

pub async fn run(args: &Args, client: &Client, name: &str, tensor: &Tensor) -> anyhow::Result<()> {
    let table = client.open(name).await.with_context(|| format!("cannot open table {name:?}"))?;
    let rows = tensor.rows();
    let dim = tensor.dim() as usize;
    ensure!(table.dim() == dim, "table {name:?} has rows of {} values, but the tensor's have {dim}", table.dim());

    let gets = Meter::new()?;
    let start = Instant::now();
    let batches = stream::iter(tensor.batches(args.keys as usize).map(Ok));
    let compared = batches.try_for_each_concurrent(args.depth as usize, async |batch| {
        let keys: Vec<u64> = batch.clone().collect();
        let wanted = tensor.read(batch)?;
        let mut found = vec![0.0; wanted.len()];
        gets.time(keys.len(), table.get(&keys, &mut found)).await.context("a get failed")?;
        for (key, (found, wanted)) in keys.iter().zip(found.chunks_exact(dim).zip(wanted.chunks_exact(dim))) {
            if let Some(difference) = first_difference(found, wanted.iter().copied()) {
                bail!("row {key} of table {name:?} differs from the file: {difference}");
            }
        }
        Ok(())
    });
    compared.await?;

    print_line(format_args!("gets: {}", gets.summary(start.elapsed())));
    let held = table.rows();
    print_line(format_args!(
        "checked {rows} rows of {dim} values against the file: all equal; the shards hold {held} rows"
    ));
    Ok(())
}
