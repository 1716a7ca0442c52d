//! `laneway-ps serve`: one shard, whose number is the member's rank.
//!
//! One thread owns the store and answers requests in turn, so each is atomic.

use anyhow::{Context, bail, ensure};
use laneway::{Member, Request};
use zerocopy::IntoBytes;

use crate::output::print_line;
use crate::protocol::{Batch, CREATE, Description, GET, OPEN, PUT, TableRequest, UPDATE, code};
use crate::route::shard_of;
use crate::signals::Signals;
use crate::source::Source;
use crate::store::{self, Found, Store};
use crate::tensor::Tensor;

/// No slot is larger. A short list of keys must not make a shard allocate without bound.
const MAX_REPLY: usize = 64 << 20;
/// How many values are read from a file at a time.
const READ_VALUES: usize = 1 << 18;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The Transport to join
    #[arg(long, value_name = "NAME")]
    transport: String,
    /// How many shards there are: keep only this one's rows of the tensor, and refuse clients that count otherwise
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    shards: Option<u32>,
    #[command(flatten)]
    source: Source,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut signals = Signals::catch()?;
    let source = args.source.open()?;
    // Lanes come up while the table loads, but clients do not find this shard yet.
    let member = tokio::select! {
        member = laneway::join(&args.transport).ready(false) => {
            member.with_context(|| format!("cannot join transport {}", args.transport))?
        }
        () = signals.next() => return Ok(()),
    };

    let serving = tokio::task::spawn_blocking({
        let member = member.clone();
        move || serve(&member, args.shards, source)
    });
    let result = tokio::select! {
        ended = serving => ended?,
        () = signals.next() => member.drain().await.context("cannot drain"),
    };
    member.close();
    result
}

/// Loads the table, then answers requests until the member drains or its membership ends.
fn serve(member: &Member, shards: Option<u32>, source: Option<(String, Tensor)>) -> anyhow::Result<()> {
    let role = member.role();
    let rank = member.rank();
    if let Some(shards) = shards {
        ensure!(rank < shards, "{role}-{rank} is not one of {shards} shards; raise --shards, or run fewer replicas");
    }
    let mut shard = Shard { store: Store::default(), shards };
    if let Some((table, tensor)) = source {
        let rows = shard.load(rank, &table, &tensor).with_context(|| format!("cannot load table {table:?}"))?;
        print_line(format_args!(
            "loaded {rows} of {} rows of {} values into table {table}",
            tensor.rows(),
            tensor.dim()
        ));
    }
    member.ready();
    print_line(format_args!("serving as {role}-{rank}"));

    for request in member.requests() {
        shard.answer(request);
    }
    match member.closed() {
        Some(cause) => bail!("{role}-{rank} is no longer a member: {cause}"),
        None => Ok(()),
    }
}

struct Shard {
    store: Store,
    shards: Option<u32>,
}

enum Outcome<'a> {
    Done,
    Table(Description),
    Rows(Found<'a>),
}

#[derive(Debug)]
struct Refusal {
    code: u32,
    text: String,
}

impl Shard {
    fn answer(&mut self, request: Request) {
        // A reply fails only for want of memory, and the library tells the client.
        let _ = match self.execute(request.op(), request.body()) {
            Ok(Outcome::Done) => request.reply(&[]),
            Ok(Outcome::Table(description)) => request.reply(description.as_bytes()),
            Ok(Outcome::Rows(found)) => request.reply_with(found.bytes(), |_, slot| found.gather(slot)),
            Err(Refusal { code, text }) => return request.fail(code, text),
        };
    }

    fn execute(&mut self, op: u32, body: &[u8]) -> Result<Outcome<'_>, Refusal> {
        match op {
            CREATE | OPEN => self.describe(op, body).map(Outcome::Table),
            GET | PUT | UPDATE => self.access(op, body),
            _ => Err(malformed(format!("there is no operation {op}"))),
        }
    }

    fn describe(&mut self, op: u32, body: &[u8]) -> Result<Description, Refusal> {
        let (table_request, name) =
            TableRequest::parse(body).ok_or_else(|| malformed("the request names no table in UTF-8"))?;
        if let Some(shards) = self.shards.filter(|&shards| shards != table_request.shards.get()) {
            let text =
                format!("this is one of {shards} shards, not of {}; give both the same --shards", table_request.shards);
            return Err(Refusal { code: code::MISMATCH, text });
        }
        let id =
            if op == CREATE { self.store.create(name, table_request.dim.get())? } else { self.store.open(name)? };
        let table = self.store.table(id)?;
        Ok(Description { table: id.0.into(), dim: table.dim().into(), rows: (table.rows() as u64).into() })
    }

    fn access(&mut self, op: u32, body: &[u8]) -> Result<Outcome<'_>, Refusal> {
        let (batch, keys, rows) = Batch::parse(body).ok_or_else(|| malformed("the request ends before its keys do"))?;
        let table = self.store.table_mut(store::TableId(batch.table.get()))?;
        let keys = keys.iter().map(|key| key.get());
        match op {
            PUT => table.put(keys, rows)?,
            UPDATE => table.update(keys, batch.rate.get(), rows)?,
            _ if !rows.is_empty() => return Err(malformed(format!("a get has {} bytes after its keys", rows.len()))),
            _ => {
                let found = table.get(keys)?;
                if found.bytes() > MAX_REPLY {
                    return Err(malformed(format!("a get may ask for {MAX_REPLY} bytes, not {}", found.bytes())));
                }
                return Ok(Outcome::Rows(found));
            }
        }
        Ok(Outcome::Done)
    }

    /// Makes a table of this shard's rows of `tensor`, and tells how many those are.
    fn load(&mut self, rank: u32, name: &str, tensor: &Tensor) -> anyhow::Result<usize> {
        let is_ours = |key: u64| self.shards.is_none_or(|shards| shard_of(key, shards) == rank);
        let id = self.store.create(name, tensor.dim())?;
        let table = self.store.table_mut(id)?;
        table.reserve((0..tensor.rows()).filter(|&key| is_ours(key)).count())?;
        let dim = tensor.dim() as usize;
        for keys in tensor.batches(READ_VALUES.div_ceil(dim)) {
            let values = tensor.read(keys.clone())?;
            for (key, row) in keys.zip(values.chunks_exact(dim)).filter(|&(key, _)| is_ours(key)) {
                table.put([key].into_iter(), row.as_bytes())?;
            }
        }
        Ok(table.rows())
    }
}

fn malformed(text: impl Into<String>) -> Refusal {
    Refusal { code: code::MALFORMED, text: text.into() }
}

impl From<store::Error> for Refusal {
    fn from(error: store::Error) -> Self {
        use store::Error::*;
        let code = match error {
            BadName(_) | BadDim(_) | BadLength { .. } => code::MALFORMED,
            UnknownName { .. } | UnknownId(_) => code::UNKNOWN_TABLE,
            MissingKey { .. } => code::MISSING_KEY,
            OtherDim { .. } => code::MISMATCH,
            Full { .. } => code::FULL,
        };
        Self { code, text: error.to_string() }
    }
}

#[cfg(test)]
mod tests {
    use safetensors::Dtype;

    use super::*;
    use crate::tensor::tests::file_with;

    fn table_request(shards: u32, dim: u32, name: &[u8]) -> Vec<u8> {
        [TableRequest { shards: shards.into(), dim: dim.into() }.as_bytes(), name].concat()
    }

    fn batch(table: u32, count: u64, keys: &[u64], rows: &[f32]) -> Vec<u8> {
        let header = Batch { table: table.into(), rate: 1f32.into(), keys: count.into() };
        [header.as_bytes(), keys.as_bytes(), rows.as_bytes()].concat()
    }

    fn get(shard: &mut Shard, keys: &[u64]) -> Vec<f32> {
        let Ok(Outcome::Rows(found)) = shard.execute(GET, &batch(0, keys.len() as u64, keys, &[])) else {
            panic!("{keys:?} are not all there");
        };
        let mut rows = vec![0f32; found.bytes() / 4];
        found.gather(rows.as_mut_bytes());
        rows
    }

    #[test]
    fn bad_requests_are_refused_and_change_nothing() {
        let mut shard = Shard { store: Store::default(), shards: Some(2) };
        shard.execute(CREATE, &table_request(2, 2, b"words")).unwrap();
        let put = batch(0, 1, &[7], &[1., 2.]);
        shard.execute(PUT, &put).unwrap();

        let mut cases = vec![
            (99, put.clone(), code::MALFORMED),
            (CREATE, vec![2], code::MALFORMED),
            (CREATE, table_request(2, 2, b"\xff"), code::MALFORMED),
            (CREATE, table_request(2, 3, b"words"), code::MISMATCH),
            (CREATE, table_request(3, 2, b"other"), code::MISMATCH),
            (OPEN, table_request(2, 0, b"other"), code::UNKNOWN_TABLE),
            (GET, put.clone(), code::MALFORMED),
            (GET, batch(0, u64::MAX, &[7], &[]), code::MALFORMED),
            (GET, batch(1, 1, &[7], &[]), code::UNKNOWN_TABLE),
            (GET, batch(0, 2, &[7, 8], &[]), code::MISSING_KEY),
            (UPDATE, batch(0, 2, &[7, 8], &[1.; 4]), code::MISSING_KEY),
        ];
        cases.extend((0..put.len()).map(|len| (UPDATE, put[..len].to_vec(), code::MALFORMED)));
        for (op, body, code) in cases {
            assert_eq!(shard.execute(op, &body).err().map(|refusal| refusal.code), Some(code), "{op}: {body:?}");
        }
        assert_eq!(get(&mut shard, &[7]), [1., 2.]);
    }

    #[test]
    fn a_get_larger_than_any_slot_is_refused() {
        let mut shard = Shard { store: Store::default(), shards: None };
        shard.execute(CREATE, &table_request(1, 1 << 16, b"wide")).unwrap();
        shard.execute(PUT, &batch(0, 1, &[7], &vec![0.; 1 << 16])).unwrap();
        let refusal = shard.execute(GET, &batch(0, 257, &[7; 257], &[])).err().unwrap();
        assert!(refusal.text.contains("may ask for"), "{refusal:?}");
    }

    #[test]
    fn each_shard_loads_only_its_rows() {
        let values: Vec<f32> = (0..200u8).map(f32::from).collect();
        let file = file_with(Dtype::F32, &[100, 2], values.as_bytes());
        let tensor = Tensor::open(file.path(), "weight").unwrap();
        for rank in 0..3 {
            let mut shard = Shard { store: Store::default(), shards: Some(3) };
            let ours = (0..).zip(values.chunks(2)).filter(|&(key, _)| shard_of(key, 3) == rank);
            assert_eq!(shard.load(rank, "words", &tensor).unwrap(), ours.clone().count());
            for (key, row) in ours {
                assert_eq!(get(&mut shard, &[key]), row);
            }
        }
    }
}
