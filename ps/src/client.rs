//! The store as its users see it: tables that span all the shards.
//!
//! A batch is split by shard, then into parts that fit a slot, and all the parts
//! are in flight together. Each part is atomic; a batch is not. Any number of
//! batches may be in flight, in no order.

use std::collections::VecDeque;
use std::time::Duration;

use futures::future::try_join_all;
use laneway::{Member, Operation, Peer, Reply};
use zerocopy::{FromBytes, IntoBytes};

use crate::protocol::{Batch, CREATE, Description, GET, OPEN, PUT, TableRequest, UPDATE};
use crate::route;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// `may_have_run` is for the whole batch: it is false only if no part of it ran.
    #[error("{error} ({:?}, may_have_run: {may_have_run})", error.kind())]
    Call { error: laneway::Error, may_have_run: bool },
    #[error("{0} does not answer as a shard of this table does; is it `laneway-ps serve`, started like the others?")]
    BadReply(String),
    #[error("{keys} keys need {dim} values each, but there are {values}")]
    BadLength { keys: usize, dim: usize, values: usize },
    #[error("a store has at least one shard")]
    NoShards,
}

impl From<laneway::Error> for Error {
    fn from(error: laneway::Error) -> Self {
        Self::Call { may_have_run: error.may_have_run(), error }
    }
}

/// The shards of one store. It is bound to their incarnations, since a restarted shard has lost its rows.
#[derive(Clone, Debug)]
pub struct Client {
    peers: Vec<Peer>,
    shards: u32,
}

impl Client {
    /// Waits, for as long as `member`'s timeout, until ranks `0..shards` of `role` are ready.
    pub async fn connect(member: &Member, role: &str, shards: u32) -> Result<Self, Error> {
        if shards == 0 {
            return Err(Error::NoShards);
        }
        Ok(Self { peers: try_join_all((0..shards).map(|rank| member.peer(role, rank))).await?, shards })
    }

    /// A client whose calls take this timeout in place of the transport's.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { peers: self.peers.iter().map(|peer| peer.with_timeout(timeout)).collect(), shards: self.shards }
    }

    /// Makes a table with rows of `dim` values, unless just such a table exists.
    pub async fn create(&self, name: &str, dim: u32) -> Result<Table, Error> {
        self.describe(CREATE, name, dim).await
    }

    pub async fn open(&self, name: &str) -> Result<Table, Error> {
        self.describe(OPEN, name, 0).await
    }

    async fn describe(&self, op: u32, name: &str, dim: u32) -> Result<Table, Error> {
        let table_request = TableRequest { shards: self.shards.into(), dim: dim.into() };
        let calls = self.peers.iter().map(|peer| peer.call_parts(op, &[table_request.as_bytes(), name.as_bytes()]));
        let mut table = Table { client: self.clone(), ids: Vec::new(), dim: 0, rows: 0 };
        for (peer, reply) in self.peers.iter().zip(try_join_all(calls).await?) {
            let agrees = |dim: u32| dim > 0 && (table.ids.is_empty() || dim as usize == table.dim);
            let description = Description::ref_from_bytes(&reply).ok().filter(|found| agrees(found.dim.get()));
            let description = description.ok_or_else(|| Error::BadReply(peer.to_string()))?;
            table.ids.push(description.table.get());
            table.dim = description.dim.get() as usize;
            table.rows = table.rows.saturating_add(description.rows.get());
        }
        Ok(table)
    }
}

/// One table. Its methods take rows end to end, in the order of their keys.
#[derive(Clone, Debug)]
pub struct Table {
    client: Client,
    /// Each shard's number for it.
    ids: Vec<u32>,
    dim: usize,
    rows: u64,
}

/// What a batch asks for.
struct Work<'a> {
    op: u32,
    rate: f32,
    keys: &'a [u64],
    /// Empty for a get.
    rows: &'a [f32],
}

/// One call, for the keys at some positions of a batch.
struct Part<'a> {
    shard: usize,
    positions: &'a [usize],
    call: Operation<Reply>,
}

impl Table {
    /// The values in a row.
    pub fn dim(&self) -> usize {
        self.dim
    }

    /// How many rows the shards held when the table was opened.
    pub fn rows(&self) -> u64 {
        self.rows
    }

    /// Reads the row of each key into `rows`.
    pub async fn get(&self, keys: &[u64], rows: &mut [f32]) -> Result<(), Error> {
        self.check_length(keys, rows)?;
        self.run(Work { op: GET, rate: 0.0, keys, rows: &[] }, rows).await
    }

    /// Adds or replaces rows. A key that is named twice gets either row.
    pub async fn put(&self, keys: &[u64], rows: &[f32]) -> Result<(), Error> {
        self.check_length(keys, rows)?;
        self.run(Work { op: PUT, rate: 0.0, keys, rows }, &mut []).await
    }

    /// `row -= rate * gradient`. If this succeeds, each gradient was applied exactly once.
    pub async fn update(&self, keys: &[u64], rate: f32, gradients: &[f32]) -> Result<(), Error> {
        self.check_length(keys, gradients)?;
        self.run(Work { op: UPDATE, rate, keys, rows: gradients }, &mut []).await
    }

    fn check_length(&self, keys: &[u64], rows: &[f32]) -> Result<(), Error> {
        if keys.len().checked_mul(self.dim) == Some(rows.len()) {
            return Ok(());
        }
        Err(Error::BadLength { keys: keys.len(), dim: self.dim, values: rows.len() })
    }

    async fn run(&self, work: Work<'_>, out: &mut [f32]) -> Result<(), Error> {
        let routes = route::by_shard(work.keys, self.client.shards);
        let mut parts = VecDeque::new();
        for (shard, positions) in routes.iter().enumerate() {
            self.start(&work, shard, positions, &mut parts);
        }

        let mut any_ran = false;
        while let Some(Part { shard, positions, call }) = parts.pop_front() {
            match call.await {
                Ok(reply) => {
                    any_ran = true;
                    if work.op == GET && !scatter(&reply, positions, self.dim, out) {
                        return Err(Error::BadReply(self.client.peers[shard].to_string()));
                    }
                }
                Err(error) => {
                    let may_have_run = cancel(parts).await || any_ran || error.may_have_run();
                    return Err(Error::Call { error, may_have_run });
                }
            }
        }
        Ok(())
    }

    /// Starts the calls for those keys of one shard. Calls beyond the slots wait in the library.
    fn start<'a>(&self, work: &Work<'_>, shard: usize, positions: &'a [usize], parts: &mut VecDeque<Part<'a>>) {
        let peer = &self.client.peers[shard];
        let most = keys_per_call(work.op, self.dim, peer.request_slot_size(), peer.response_slot_size());
        for positions in positions.chunks(most) {
            let count = positions.len() as u64;
            let header = Batch { table: self.ids[shard].into(), rate: work.rate.into(), keys: count.into() };
            let keys: Vec<u64> = positions.iter().map(|&position| work.keys[position]).collect();
            let mut body = vec![header.as_bytes(), keys.as_bytes()];
            if work.op != GET {
                body.extend(positions.iter().map(|position| work.rows[position * self.dim..][..self.dim].as_bytes()));
            }
            parts.push_back(Part { shard, positions, call: peer.call_parts(work.op, &body) });
        }
    }
}

/// The most keys whose request and reply both fit their slots. It is at least
/// one: a row that fits no slot goes as a large body, which takes longer.
fn keys_per_call(op: u32, dim: usize, request_slot: usize, response_slot: usize) -> usize {
    let key = size_of::<u64>();
    let row = dim * size_of::<f32>();
    let room = request_slot.saturating_sub(size_of::<Batch>());
    if op == GET { (room / key).min(response_slot / row) } else { room / (key + row) }.max(1)
}

/// Copies a reply's rows to their positions in `out`. False if it does not hold one for each.
fn scatter(reply: &[u8], positions: &[usize], dim: usize, out: &mut [f32]) -> bool {
    let row_bytes = dim * size_of::<f32>();
    if reply.len() != positions.len() * row_bytes {
        return false;
    }
    for (position, row) in positions.iter().zip(reply.chunks_exact(row_bytes)) {
        out[position * dim..][..dim].as_mut_bytes().copy_from_slice(row);
    }
    true
}

/// Gives up on parts, and tells whether any of them may have run.
async fn cancel(parts: VecDeque<Part<'_>>) -> bool {
    for part in parts.iter() {
        part.call.cancel();
    }
    let mut may_have_run = false;
    for part in parts {
        may_have_run |= part.call.await.err().is_none_or(|error| error.may_have_run());
    }
    may_have_run
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_is_the_largest_that_fits_both_slots() {
        for (dim, request, response) in [(128, 16 << 10, 64 << 10), (1, 64, 64), (1, 64, 1 << 20), (384, 4096, 4096)] {
            let get_fits = |keys| 16 + keys * 8 <= request && keys * dim * 4 <= response;
            let keys = keys_per_call(GET, dim, request, response);
            assert!(get_fits(keys) && !get_fits(keys + 1), "{keys} keys of {dim}");

            let update_fits = |keys| 16 + keys * (8 + dim * 4) <= request;
            let keys = keys_per_call(UPDATE, dim, request, response);
            assert!(update_fits(keys) && !update_fits(keys + 1), "{keys} keys of {dim}");
        }
    }

    #[test]
    fn a_row_larger_than_a_slot_goes_alone() {
        assert_eq!(keys_per_call(GET, 128, 64, 64), 1);
        assert_eq!(keys_per_call(PUT, 128, 0, 0), 1);
    }

    #[test]
    fn replies_merge_into_the_order_of_the_keys() {
        let mut out = [0f32; 6];
        assert!(scatter([3f32, 4.].as_bytes(), &[1], 2, &mut out));
        assert!(scatter([1f32, 2., 5., 6.].as_bytes(), &[0, 2], 2, &mut out));
        assert!(!scatter([9f32, 9.].as_bytes(), &[0, 2], 2, &mut out));
        assert_eq!(out, [1., 2., 3., 4., 5., 6.]);
    }
}
