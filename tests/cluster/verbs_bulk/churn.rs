//! Endless rounds of checked transfers, messages and large bodies, for the chaos run to break lanes under.
//!
//! In each round the owner exports its buffer anew. The user writes it, reads it back, makes a large call and sends a
//! large message. No two rounds have the same bytes, so whatever is lost, late or repeated shows.

use std::time::Duration;

use anyhow::ensure;
use laneway::{Access, Member};
use laneway_tests::guests::{Cluster, Process};
use laneway_tests::wait;
use rustix::process::Signal;
use serde_json::{Value, json};

const TEST: &str = "verbs_bulk::churn_for_guests";
/// By node.
const ROLES: [&str; 2] = ["owner", "user"];
const ROUND: &str = "checked round";
const RECOVERY: Duration = Duration::from_secs(180);

/// Two chunks, so that two lanes have a part.
const TRANSFER: usize = 520 << 10;
/// More than any slot of the chaos run.
const BODY: usize = 132 << 10;

/// The tags of messages.
const HANDLE: u64 = 1;
const WRITTEN: u64 = 2;
const LETTER: u64 = 3;

pub struct Churn(Vec<Process>);

/// For the transport that it is to join. They make one lane set.
pub fn roles() -> [Value; 2] {
    let selector = |app| json!({"matchLabels": {"app": app}});
    [
        json!({"name": "owner", "selector": selector("owner")}),
        json!({"name": "user", "selector": selector("user"), "connectsTo": [{"role": "owner"}]}),
    ]
}

impl Churn {
    /// The pods owner-0 and user-0 must exist: see [`add_pods`].
    pub async fn start(cluster: &Cluster, transport: &str) -> Self {
        let mut members = Vec::new();
        for (node, role) in ROLES.into_iter().enumerate() {
            members.push(
                cluster.guest(node).run_test(role, TEST, &format!("{role}-0"), &[("TRANSPORT", transport)]).await,
            );
        }
        Self(members)
    }

    fn rounds(&self) -> usize {
        let outputs: Vec<_> = self.0.iter().map(Process::output).collect();
        assert!(!outputs.iter().any(|output| output.contains("panicked")), "{outputs:?}");
        outputs[0].matches(ROUND).count()
    }

    /// Waits for the round in progress to end.
    pub async fn progress(&self) {
        let before = self.rounds();
        wait::within(RECOVERY, "a round of bulk data", async || {
            ensure!(self.rounds() > before, "there have been {before}");
            Ok(())
        })
        .await;
    }

    /// Kills both in mid-round, so the agents must clean up after them.
    pub async fn finish(self, cluster: &Cluster) {
        self.progress().await;
        println!("{} rounds of transfers, messages and large bodies were checked", self.rounds());
        // Either would fail on seeing the other go.
        for signal in [Signal::STOP, Signal::KILL] {
            for (node, member) in self.0.iter().enumerate() {
                cluster.guest(node).signal(member, signal).await;
            }
        }
    }
}

pub async fn add_pods(cluster: &Cluster) {
    tokio::join!(cluster.add_pod(0, ROLES[0], 0), cluster.add_pod(1, ROLES[1], 0));
}

/// Does nothing outside a guest.
pub fn run() -> anyhow::Result<()> {
    let (Ok(transport), Ok(_)) = (std::env::var("TRANSPORT"), std::env::var("LANEWAY_SOCKET")) else { return Ok(()) };
    // A guest has one processor, and the agent needs it most.
    rustix::process::nice(10)?;
    let me = laneway::join(transport).timeout(RECOVERY).wait()?;
    if me.role() == "owner" { own(&me) } else { employ(&me) }
}

fn own(me: &Member) -> anyhow::Result<()> {
    let (user, mut buffer) = (me.peer("user", 0).wait()?, me.alloc(TRANSFER)?);
    let requests = me.requests();
    std::thread::spawn(move || {
        for request in requests {
            let len = request.body().len();
            request.reply_with(len, |body, reply| reply.copy_from_slice(body)).unwrap();
        }
    });
    let next = |tag: u64| -> anyhow::Result<laneway::Message> {
        let message = me.recv_matching(0, 0, None).wait()?;
        ensure!(message.tag() == tag, "{message:?} came in place of tag {tag}");
        Ok(message)
    };
    for round in 0_u64.. {
        let (bytes, export) = (bytes_of(round), me.export(buffer, Access::READ_WRITE.to(&user))?);
        user.send(HANDLE, export.handle()).wait()?;
        ensure!(next(WRITTEN)?.body().eq(&round.to_le_bytes()), "round {round}: the notify is another round's");
        ensure!(export.memory().starts_with(&bytes), "round {round}: the notify came before the data");
        ensure!(next(LETTER)?.body().eq(&bytes[..BODY]), "round {round}: the message is wrong");
        buffer = export.revoke().wait()?;
        println!("{ROUND} {round}");
    }
    Ok(())
}

fn employ(me: &Member) -> anyhow::Result<()> {
    let (owner, mut buffer) = (me.peer("owner", 0).wait()?, me.alloc(TRANSFER)?);
    for round in 0_u64.. {
        let (bytes, handle) = (bytes_of(round), me.recv(HANDLE).wait()?);
        buffer.write_at(0, &bytes);
        buffer = me.write(handle.body(), buffer, 0, Some((WRITTEN, &round.to_le_bytes()[..]))).wait()?;
        let (read, call) = (me.read(handle.body(), vec![0_u8; TRANSFER], 0), owner.call(0, &bytes[..BODY]));
        let (read, reply) = (read.wait()?, call.wait()?);
        let intact = [read == bytes, reply[..] == bytes[..BODY]];
        ensure!(intact == [true; 2], "round {round}: of the read and the reply, these are right: {intact:?}");
        owner.send(LETTER, &bytes[..BODY]).wait()?;
    }
    Ok(())
}

fn bytes_of(round: u64) -> Vec<u8> {
    let mut bytes = vec![0; TRANSFER];
    fastrand::Rng::with_seed(round).fill(&mut bytes);
    bytes
}
