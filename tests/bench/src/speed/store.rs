//! Gets from one shard of laneway-ps, and from the same store behind gRPC.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::ensure;
use futures::future::try_join_all;
use laneway_ps::client::Client;
use zerocopy::IntoBytes;

use super::job::{Job, NAME};
use super::rows::{self, DIM, ROWS, row_of};
use super::{Comparison, ROUNDS, Target, Unit, grpc};
use crate::report::Row;

const KEYS: usize = 500;
const IN_FLIGHT: usize = 4;

/// Keys a second. `get` fills the rows of some keys.
async fn load(get: impl AsyncFn(&[u64], &mut [f32]) -> anyhow::Result<()>) -> anyhow::Result<f64> {
    let start = Instant::now();
    let one = async || {
        let (mut keys, mut rows, mut done) = ([0; KEYS], vec![0.0; KEYS * DIM], 0);
        while start.elapsed() < Duration::from_secs(1) {
            keys.fill_with(|| fastrand::u64(..ROWS));
            get(&keys, &mut rows).await?;
            let is_right = |(row, &key): (&[f32], &u64)| [row[0], row[DIM - 1]] == [key as f32; 2];
            ensure!(rows.chunks(DIM).zip(&keys).all(is_right), "a row is wrong");
            done += KEYS;
        }
        Ok(done)
    };
    let done: usize = try_join_all((0..IN_FLIGHT).map(|_| one())).await?.into_iter().sum();
    Ok(done as f64 / start.elapsed().as_secs_f64())
}

pub async fn gets() -> anyhow::Result<Vec<Row>> {
    let ((mut server, client), mut rows) = (grpc::start("grpc-store").await?, Vec::new());
    let by_grpc = async |keys: &[u64], rows: &mut [f32]| {
        let reply = client.clone().get(grpc::Body { bytes: keys.as_bytes().to_vec().into() }).await?;
        ensure!(reply.get_ref().bytes.len() == size_of_val(rows), "a reply is cut short");
        rows.as_mut_bytes().copy_from_slice(&reply.get_ref().bytes);
        Ok(())
    };
    let settings = |of: &str| format!("{of}; {IN_FLIGHT} gets in flight");
    let theirs = async || Ok((load(&by_grpc).await?, settings(grpc::SETTINGS)));
    for (provider, target) in [("Tcp", 2.0), ("Local", 3.0)] {
        let job = Job::start(provider, "").await;
        let _shard = job.dev.ps("server-0", &["serve", "--transport", NAME]).stdout(Stdio::null()).spawn()?;
        let me = laneway::join(NAME).socket(job.dev.socket("client-0")).local_rank(0).await?;
        let table = Client::connect(&me, "server", 1).await?.create("bench", DIM.try_into()?).await?;
        for keys in Vec::from_iter(0..ROWS).chunks(10_000) {
            table.put(keys, &Vec::from_iter(keys.iter().flat_map(|&key| row_of(key)))).await?;
        }

        let what = &format!("`laneway-ps` get of 500 keys × 512 B from 1M rows, on `{provider}`");
        let comparison = Comparison {
            what,
            against: "the same store behind gRPC",
            unit: Unit::MillionsASecond,
            target: Target::AtLeast(target),
        };
        let ours =
            async || Ok((load(async |keys, rows| Ok(table.get(keys, rows).await?)).await?, settings(&job.settings)));
        rows.push(comparison.run(ROUNDS, ours, &theirs).await?);
    }

    let (store, id) = rows::store(ROWS)?;
    let in_place = async |keys: &[u64], rows: &mut [f32]| {
        store.table(id)?.get(keys.iter().copied())?.gather(rows.as_mut_bytes());
        Ok(())
    };
    let (what, against) = ("The same gets with no transport, which is the limit", "the same store behind gRPC");
    let limit = Comparison { what, against, unit: Unit::MillionsASecond, target: Target::AtLeast(3.0) };
    rows.push(limit.run(ROUNDS, async || Ok((load(&in_place).await?, "one thread".into())), &theirs).await?);
    server.kill().await?;
    Ok(rows)
}
