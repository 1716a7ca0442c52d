//! What the tests of the library share: members in this process, and ways to look at their transport, `job`.

use std::fmt::Debug;

use anyhow::{Context, ensure};
use kube::Api;
use kube::api::{ListParams, Patch, PatchParams};
use laneway::{Error, ErrorKind, Join, Member, Peer, Request};
use laneway_crds::{Generation, LaneSet, Transport};
use laneway_tests::dev::Dev;
use laneway_tests::wait::{self, PATIENCE};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

/// The transport `job` over Tcp, with these roles. Each gets the selector `app: NAME`.
pub fn job_of(roles: &[(&str, &str)]) -> String {
    let role = |(name, rest): &(_, _)| format!("{{name: {name}, selector: {{matchLabels: {{app: {name}}}}}, {rest}}}");
    let roles = roles.iter().map(role).collect::<Vec<_>>().join(", ");
    let head = "apiVersion: laneway.dev/v1alpha1\nkind: Transport\nmetadata: {name: job}";
    format!("{head}\nspec: {{roles: [{roles}], fabric: {{providers: [Tcp]}}}}\n")
}

pub fn joining(dev: &Dev, pod: &str) -> Join {
    laneway::join("job").socket(dev.socket(pod)).local_rank(0).timeout(PATIENCE)
}

pub async fn join(dev: &Dev, pod: &str) -> Member {
    joining(dev, pod).await.unwrap()
}

pub async fn peer(me: &Member, role: &str, rank: u32) -> Peer {
    me.with_timeout(PATIENCE).peer(role, rank).await.unwrap().with_timeout(PATIENCE)
}

/// One shard and one trainer, connected.
pub struct Pair {
    pub ps: Member,
    pub trainer: Member,
    pub to_ps: Peer,
    pub to_trainer: Peer,
    pub dev: Dev,
}

impl Pair {
    /// `extra` is further fields of the Transport's spec.
    pub async fn start(extra: &str) -> Self {
        let dev = Dev::start(&crate::job(1, extra)).await;
        let (ps, trainer) = tokio::join!(join(&dev, "ps-0"), join(&dev, "trainer-0"));
        let (to_ps, to_trainer) = (peer(&trainer, "ps", 0).await, peer(&ps, "trainer", 0).await);
        Self { ps, trainer, to_ps, to_trainer, dev }
    }
}

/// Answers each request with its own body, until the member is closed.
pub fn echo(me: &Member) {
    let requests = me.requests();
    std::thread::spawn(move || {
        for request in requests {
            let _ = reply_in_kind(request);
        }
    });
}

pub fn reply_in_kind(request: Request) -> Result<(), Error> {
    let len = request.body().len();
    request.reply_with(len, |body, reply| reply.copy_from_slice(body))
}

pub async fn assert_echoes(peer: &Peer) {
    let body = fastrand::u64(..).to_le_bytes();
    assert_eq!(*peer.call(0, &body).await.unwrap(), body);
}

pub async fn next_request(me: &Member) -> Request {
    wait::done("a request", me.requests().recv()).await.expect("the member is closed")
}

/// Asserts an error of this kind and `may_have_run`, with `words` in its message.
#[track_caller]
pub fn fails<T: Debug>(result: Result<T, Error>, kind: ErrorKind, may_have_run: bool, words: &str) -> Error {
    let error = result.unwrap_err();
    assert_eq!((error.kind(), error.may_have_run()), (kind, may_have_run), "{error}");
    assert!(error.to_string().contains(words), "{words:?} is not in: {error}");
    error
}

/// Waits for a membership to end, and gives the reason.
pub async fn ended(me: &Member) -> Result<(), Error> {
    Err(wait::until("the membership to end", async || me.closed().context("it goes on")).await)
}

/// The objects of one kind in the job's namespace.
pub fn api<K>(dev: &Dev) -> Api<K>
where
    K: kube::Resource<DynamicType = (), Scope = kube::core::NamespaceResourceScope>,
{
    Api::namespaced(dev.client(), "default")
}

pub async fn list<K: Clone + Debug + serde::de::DeserializeOwned>(api: &Api<K>) -> Vec<K> {
    api.list(&ListParams::default()).await.unwrap().items
}

pub async fn merge<K: Clone + Debug + serde::de::DeserializeOwned>(api: &Api<K>, name: &str, patch: Value) {
    api.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await.unwrap();
}

/// Waits until the Transport's condition has this reason, and gives its message.
pub async fn condition(dev: &Dev, type_: &str, reason: &str) -> String {
    wait::until(&format!("{type_} to have the reason {reason}"), async || {
        let transport = api::<Transport>(dev).get("job").await?;
        let condition = transport.condition(type_).context("there is no such condition")?;
        ensure!(condition.reason == reason, "{condition:?}");
        Ok(condition.message.clone())
    })
    .await
}

/// What changes when a lane set is replaced or any of its lanes is rebuilt.
pub fn lineage(set: &LaneSet) -> (Option<String>, Vec<Generation>) {
    (set.metadata.uid.clone(), set.spec.lanes.iter().map(|lane| lane.generation).collect())
}

/// A process that is stopped until this is dropped.
pub struct Stopped(Pid);

impl Stopped {
    pub async fn new(pid: Pid) -> Self {
        kill_process(pid, Signal::STOP).unwrap();
        let stopped = Self(pid);
        wait::until("every thread to stop", async || {
            for task in std::fs::read_dir(format!("/proc/{}/task", pid.as_raw_pid()))? {
                ensure!(std::fs::read_to_string(task?.path().join("status"))?.contains("(stopped)"), "one runs");
            }
            Ok(())
        })
        .await;
        stopped
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        let _ = kill_process(self.0, Signal::CONT);
    }
}

pub fn pid_of(child: &tokio::process::Child) -> Pid {
    child.id().and_then(|id| Pid::from_raw(id.cast_signed())).expect("a running process")
}
