//! `laneway-ps` as real processes, on real agents.

use std::path::Path;
use std::process::Stdio;

use anyhow::ensure;
use kube::Api;
use kube::api::{DeleteParams, ListParams};
use laneway_crds::{Epoch, LaneSet, LaneState, Transport};
use laneway_ps::client::{Client, Error};
use laneway_ps::protocol::{GET, code};
use laneway_tests::dev::Dev;
use laneway_tests::{Outcome, wait};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

/// For a loader that runs until it is told to stop.
const ENDLESS: [&str; 2] = ["--duration", "1h"];

/// Two shards and two trainers.
fn manifest(extra: &str) -> String {
    crate::job(2, extra).replace("replicas: 1", "replicas: 2")
}

fn ps(dev: &Dev, pod: &str, verb: &str, flags: &[&str]) -> Command {
    dev.ps(pod, &[&[verb, "--transport", "job", "--shards", "2"], flags].concat())
}

fn shards(dev: &Dev, flags: &[&str]) -> [Process; 2] {
    ["ps-0", "ps-1"].map(|pod| Process::start(ps(dev, pod, "serve", flags)))
}

/// This process as trainer-1.
async fn join(dev: &Dev) -> (laneway::Member, Client) {
    let member = laneway::join("job").socket(dev.socket("trainer-1")).local_rank(0).await.unwrap();
    let client = Client::connect(&member.with_timeout(wait::PATIENCE), "ps", 2).await.unwrap();
    (member, client)
}

struct Process {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
    rounds: u64,
}

impl Process {
    fn start(mut command: Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        Self { lines: BufReader::new(child.stdout.take().unwrap()).lines(), child, rounds: 0 }
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.child.id().unwrap().cast_signed()).unwrap(), signal).unwrap();
    }

    /// The rest of the next line that starts with `prefix`.
    async fn line(&mut self, prefix: &str) -> String {
        while let Some(line) = wait::done(prefix, self.lines.next_line()).await.unwrap() {
            if let Some(rest) = line.strip_prefix(prefix) {
                return rest.into();
            }
        }
        panic!("it ended without saying {prefix:?}: {:?}", self.end().await);
    }

    /// Waits until a loader reports more rounds than it last did.
    async fn progress(&mut self) {
        let before = self.rounds;
        wait::until("more rounds", async || {
            self.rounds = self.line("progress: ").await.split(' ').next().unwrap_or_default().parse()?;
            ensure!(self.rounds > before, "there are still {before}");
            Ok(())
        })
        .await;
    }

    /// Its exit code, and its standard error.
    async fn end(&mut self) -> (Option<i32>, String) {
        let mut stderr = String::new();
        wait::done("laneway-ps to end", self.child.stderr.take().unwrap().read_to_string(&mut stderr)).await.unwrap();
        (self.child.wait().await.unwrap().code(), stderr)
    }

    /// Waits for a loader to pass, and gives its counts.
    async fn checked(mut self) -> String {
        let counts = self.line("checked ").await;
        assert_eq!(self.end().await, (Some(0), String::new()));
        assert_eq!(self.lines.next_line().await.unwrap(), None);
        counts
    }

    async fn fails_with(mut self, words: &[&str]) {
        let (code, stderr) = self.end().await;
        assert!(code == Some(1) && words.iter().all(|word| stderr.contains(word)), "{code:?}: {stderr}");
    }
}

/// Writes a safetensors file with the F32 tensor "weight".
fn write_tensor(path: &Path, dim: usize, values: &[f32]) {
    let tensor = json!({"dtype": "F32", "shape": [values.len() / dim, dim], "data_offsets": [0, values.len() * 4]});
    let header = json!({"weight": tensor}).to_string();
    let mut bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
    bytes.extend(values.iter().flat_map(|value| value.to_le_bytes()));
    std::fs::write(path, bytes).unwrap();
}

#[tokio::test]
async fn loaders_wait_for_late_shards_and_check_every_value_side_by_side() {
    let dev = Dev::start(&manifest("")).await;
    let stop = dev.dir().join("stop");
    let mut first = Process::start(ps(&dev, "trainer-0", "load", &["--until-file", stop.to_str().unwrap()]));
    first.line("joined").await;
    let shards = shards(&dev, &[]);
    first.progress().await;

    let second = Outcome::of(&mut ps(&dev, "trainer-1", "load", &["--rounds", "50"])).await.success();
    let counts = "checked 50 rounds: 33000 rows read, all 4224000 values right; 25000 row updates, each applied once";
    assert_eq!(second.lines().last(), Some(counts));
    for kind in ["gets: ", "updates: "] {
        assert!(second.lines().any(|line| line.starts_with(kind) && line.contains("keys/s, p50")), "{second}");
    }
    std::fs::write(stop, "").unwrap();
    first.checked().await;

    for (mut shard, signal) in shards.into_iter().zip([Signal::TERM, Signal::INT]) {
        shard.signal(signal);
        assert_eq!(shard.end().await, (Some(0), String::new()));
    }
}

#[tokio::test]
async fn a_restarted_loader_takes_over_the_rows_of_its_predecessor() {
    let dev = Dev::start(&manifest("")).await;
    let _shards = shards(&dev, &[]);
    for signal in [Signal::KILL, Signal::TERM] {
        let mut loader = Process::start(ps(&dev, "trainer-0", "load", &ENDLESS));
        loader.progress().await;
        loader.signal(signal);
        assert_eq!(loader.end().await.0, (signal == Signal::TERM).then_some(0));
    }
    let (_member, client) = join(&dev).await;
    assert_eq!(client.open("load-trainer-128").await.unwrap().rows(), 4 * 4 * 500);
}

#[tokio::test]
async fn one_update_too_many_fails_the_loader() {
    let dev = Dev::start(&manifest("")).await;
    let _shards = shards(&dev, &[]);
    let mut loader = Process::start(ps(&dev, "trainer-0", "load", &ENDLESS));
    loader.progress().await;
    let (_member, client) = join(&dev).await;
    client.open("load-trainer-128").await.unwrap().update(&[7], 1.0, &[1.0; 128]).await.unwrap();
    loader.fails_with(&["key 0x7 is wrong"]).await;
}

#[tokio::test]
async fn editing_the_slot_sizes_under_load_fails_no_batch() {
    let dev = Dev::start(&manifest("")).await;
    let _shards = shards(&dev, &[]);
    let mut loader = Process::start(ps(&dev, "trainer-0", "load", &ENDLESS));
    loader.progress().await;
    for (epoch, size) in [(2, "2Ki"), (3, "128Ki")] {
        dev.edit(&manifest(&format!("requestSlotSize: {size}\n  responseSlotSize: {size}")));
        wait::until("lanes of the new epoch", async || {
            let sets = Api::<LaneSet>::all(dev.client()).list(&ListParams::default()).await?.items;
            let moved = |set: &LaneSet| set.spec.epoch == Epoch(epoch) && set.lane_state(0) == LaneState::Ready;
            ensure!(sets.len() == 2 && sets.iter().all(moved), "{sets:?}");
            Ok(())
        })
        .await;
        // The first report may count rounds from before the edit.
        loader.progress().await;
        loader.progress().await;
    }
    loader.signal(Signal::TERM);
    loader.checked().await;
}

#[tokio::test]
async fn a_table_loaded_from_a_file_reads_back_equal_to_that_file_alone() {
    let dev = Dev::start(&manifest("")).await;
    let file = dev.dir().join("model.safetensors");
    let mut values: Vec<f32> = std::iter::repeat_with(fastrand::f32).take(1234 * 96).collect();
    write_tensor(&file, 96, &values);
    let flags = |table, tensor| ["--table", table, "--safetensors", file.to_str().unwrap(), "--tensor", tensor];
    let load = async |table| Outcome::of(&mut ps(&dev, "trainer-0", "load", &flags(table, "weight"))).await;

    Outcome::of(&mut ps(&dev, "ps-0", "serve", &flags("words", "bias"))).await.refused("weight  F32 [1234, 96]");
    let _shards = shards(&dev, &flags("words", "weight"));
    let counts = "checked 1234 rows of 96 values against the file: all equal; the shards hold 1234 rows";
    assert_eq!(load("words").await.success().lines().last(), Some(counts));
    load("letters").await.refused(r#"the tables are ["words"]"#);

    values[1234 * 96 - 1] += 1.0;
    write_tensor(&file, 96, &values);
    load("words").await.refused(r#"row 1233 of table "words" differs from the file: column 95"#);
}

#[tokio::test]
async fn bad_requests_fail_with_a_reason_and_the_shards_go_on() {
    let dev = Dev::start(&manifest("")).await;
    let _shards = shards(&dev, &[]);
    let (member, client) = join(&dev).await;
    let table = client.create("words", 1).await.unwrap();
    table.put(&[1, 2, 3], &[1.0, 2.0, 3.0]).await.unwrap();

    let code_of = |error| match error {
        Error::Call { error, .. } => error.code(),
        other => panic!("{other}"),
    };
    assert_eq!(code_of(client.create("words", 2).await.unwrap_err()), Some(code::MISMATCH));
    assert_eq!(code_of(table.update(&[4], 1.0, &[1.0]).await.unwrap_err()), Some(code::MISSING_KEY));
    let cut_short = member.peer("ps", 0).await.unwrap().call(GET, b"?").await.unwrap_err();
    assert_eq!(cut_short.code(), Some(code::MALFORMED));

    let mut rows = [0.0; 4];
    table.get(&[3, 1, 2, 3], &mut rows).await.unwrap();
    assert_eq!(rows, [3.0, 1.0, 2.0, 3.0]);
}

#[tokio::test]
async fn rows_wider_than_a_slot_are_put_and_read_back() {
    let dev = Dev::start(&manifest("")).await;
    let _shards = shards(&dev, &[]);
    let (_member, client) = join(&dev).await;
    let table = client.create("wide", 20_000).await.unwrap();
    let (rows, mut read) = ((0..60_000_u16).map(f32::from).collect::<Vec<_>>(), vec![0.0; 60_000]);
    table.put(&[1, 2, 3], &rows).await.unwrap();
    table.get(&[1, 2, 3], &mut read).await.unwrap();
    assert!(read == rows);
}

#[tokio::test]
async fn a_shard_that_hangs_or_dies_fails_its_loaders() {
    let dev = Dev::start(&manifest("")).await;
    let [shard, _other] = shards(&dev, &[]);
    let mut hasty = Process::start(ps(&dev, "trainer-0", "load", &["--duration", "1h", "--timeout", "5s"]));
    let mut patient = Process::start(ps(&dev, "trainer-1", "load", &["--duration", "1h", "--timeout", "1h"]));
    hasty.progress().await;
    patient.progress().await;

    shard.signal(Signal::STOP);
    hasty.fails_with(&["Timeout", "may_have_run: true"]).await;
    shard.signal(Signal::KILL);
    patient.fails_with(&["ps-0", "PeerGone", "may_have_run: true"]).await;
}

#[tokio::test]
async fn a_shard_whose_transport_is_deleted_exits_with_the_cause() {
    let dev = Dev::start(&manifest("")).await;
    let mut shard = Process::start(ps(&dev, "ps-0", "serve", &[]));
    shard.line("serving").await;
    Api::<Transport>::default_namespaced(dev.client()).delete("job", &DeleteParams::default()).await.unwrap();
    shard.fails_with(&["ps-0 is no longer a member", "deleted"]).await;
}
