//! Whether the agent takes one member's memory, and what it says when it does not.

use std::sync::Arc;
use std::time::{Duration, Instant};

use laneway_crds::Limit;
use laneway_ipc::format_size;

use super::memory::{Cost, Memory, MemoryQuota};

/// Memory that has been given back is unmapped on another thread, and counts until then.
const UNMAPPING: Duration = Duration::from_secs(1);
/// How long a refusal is shown. No other takes its place meanwhile, which bounds the writes that a member can cause.
const SHOWN: Duration = Duration::from_secs(60);
const MAX_SHOWN: usize = 512;

pub struct MemberQuota {
    node_quota: Arc<MemoryQuota>,
    node: String,
    pub namespace: String,
    member: String,
    pub limit: Option<Limit<u64>>,
    released_at: Option<Instant>,
    /// When it last announced a shortage, which wakes every session of the node.
    announced_at: Option<Instant>,
    /// With when it stops being shown.
    refusal: Option<(String, Instant)>,
}

impl MemberQuota {
    pub fn new(
        node_quota: Arc<MemoryQuota>,
        node: String,
        namespace: String,
        member: String,
        limit: Option<Limit<u64>>,
    ) -> Self {
        Self { node_quota, node, namespace, member, limit, released_at: None, announced_at: None, refusal: None }
    }

    pub fn note_release(&mut self) {
        self.released_at = Some(Instant::now());
    }

    /// Has all the namespace's members on this node asked to let their idle blocks go.
    pub fn announce_shortage(&mut self) {
        if self.announced_at.is_none_or(|time| time.elapsed() > UNMAPPING) {
            self.announced_at = Some(Instant::now());
            let _ = self.node_quota.shortages.send(self.namespace.clone());
        }
    }

    pub fn could_ever_fit(&self, bytes: u64) -> bool {
        self.limit.as_ref().is_some_and(|limit| bytes <= limit.value)
    }

    /// Like [`Self::admit`], but it neither waits nor records a refusal.
    pub fn try_admit(&self, memory: Arc<Memory>, bytes: u64) -> bool {
        self.node_quota.admit(&self.namespace, self.limit.as_ref(), &memory, Cost::one_mapping(bytes)).is_ok()
    }

    pub async fn admit(&mut self, memory: Arc<Memory>, cost: Cost) -> Result<(), String> {
        let why = loop {
            match self.node_quota.admit(&self.namespace, self.limit.as_ref(), &memory, cost) {
                Ok(()) => return Ok(()),
                Err(why) if self.released_at.is_none_or(|time| time.elapsed() > UNMAPPING) => break why,
                Err(_) => tokio::time::sleep(UNMAPPING / 100).await,
            }
        };
        self.announce_shortage();
        Err(self.refuse_memory(cost.bytes, &why))
    }

    /// Gives the reason for the member to be told.
    pub fn refuse_memory(&mut self, bytes: u64, why: &str) -> String {
        let bytes = format_size(bytes);
        self.refuse(format!("cannot pin {bytes} for member {} on node {}: {why}", self.member, self.node))
    }

    /// Gives the reason for the member to be told.
    pub fn refuse_lanes(&mut self, why: &str) -> String {
        self.refuse(format!("cannot make lanes for member {} on node {}: {why}", self.member, self.node))
    }

    fn refuse(&mut self, mut reason: String) -> String {
        reason.truncate(reason.floor_char_boundary(MAX_SHOWN));
        let shown = match self.refusal.take() {
            Some((earlier, _)) => earlier,
            None => {
                tracing::warn!("{reason}");
                reason.clone()
            }
        };
        self.refusal = Some((shown, Instant::now() + SHOWN));
        reason
    }

    /// What the member's object should show now.
    pub fn refusal(&mut self) -> Option<&String> {
        self.refusal.take_if(|(_, until)| *until <= Instant::now());
        self.refusal.as_ref().map(|(reason, _)| reason)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.refusal.as_ref().map(|(_, until)| *until)
    }
}
