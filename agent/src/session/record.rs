//! A member's record on disk, from which the next agent serves it until the API server answers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kube::api::ObjectMeta;
use laneway_crds::{LaneSet, LaneSetSpec, Transport, TransportMember, TransportSpec, TransportStatus};
use laneway_ipc::message::{Incarnation, Join, Phase};
use serde::{Deserialize, Serialize};

use crate::cm::RecordedPeer;
use crate::records::Records;
use crate::volume::PodRef;

const PREFIX: &str = "member-";
/// The least time between two writes, and what each peer adds to it.
const INTERVAL: Duration = Duration::from_millis(100);
const INTERVAL_PER_PEER: Duration = Duration::from_millis(1);

#[derive(Serialize, Deserialize)]
pub struct MemberRecord {
    /// As it was created.
    pub member: TransportMember,
    pub transport: Transport,
    peers: Vec<PeerRecord>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct PeerRecord {
    phase: Phase,
    lane_set: Option<String>,
    uid: Option<String>,
    spec: LaneSetSpec,
}

fn name(member: Incarnation) -> String {
    format!("{PREFIX}{member}")
}

pub fn recorded_members(records: &Records) -> impl Iterator<Item = Incarnation> {
    records.names(PREFIX).into_iter().filter_map(|name| name.parse().ok())
}

pub fn forget(records: &Records, member: Incarnation) {
    records.remove(&name(member));
}

impl MemberRecord {
    /// Whether the incarnation is that of a member of another pod, which may be about to attach again.
    pub fn is_of_another_pod(records: &Records, pod: &PodRef, join: &Join) -> bool {
        records.load(&name(join.incarnation)).is_some_and(|record: Self| record.member.spec.pod_uid != pod.uid)
    }

    /// The record of a member that attaches again, if it is of the same pod and rank.
    pub fn load(records: &Records, pod: &PodRef, join: &Join) -> Option<Self> {
        let grant = join.granted.as_ref()?;
        records.load(&name(join.incarnation)).filter(|record: &Self| {
            let spec = &record.member.spec;
            (&spec.pod_uid, &spec.transport) == (&pod.uid, &join.transport)
                && (&spec.transport_uid, &spec.role, spec.rank) == (&grant.transport_uid, &grant.role, grant.rank)
        })
    }

    pub fn take_peers(&mut self) -> Vec<RecordedPeer> {
        let peer = |PeerRecord { phase, lane_set, uid, spec }| {
            let metadata = ObjectMeta { name: lane_set, uid, ..ObjectMeta::default() };
            RecordedPeer { phase, lane_set: Arc::new(LaneSet { metadata, spec, status: None }) }
        };
        std::mem::take(&mut self.peers).into_iter().map(peer).collect()
    }
}

/// Keeps the record up to date.
pub struct Recorder {
    records: Records,
    incarnation: Incarnation,
    member: TransportMember,
    transport: Transport,
    is_stale: bool,
    not_before: Instant,
}

impl Recorder {
    pub fn new(records: Records, incarnation: Incarnation, member: TransportMember, transport: &Transport) -> Self {
        let transport = what_agents_act_on(transport);
        Self { records, incarnation, member, transport, is_stale: true, not_before: Instant::now() }
    }

    /// Says whether anything that agents act on has changed. The counts change every second while a job starts.
    pub fn on_transport(&mut self, transport: &Transport) -> bool {
        let old = std::mem::replace(&mut self.transport, what_agents_act_on(transport));
        let has_changed = old != self.transport;
        self.is_stale |= has_changed;
        has_changed
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.is_stale.then_some(self.not_before)
    }

    pub fn update(&mut self, peers_changed: bool, peers: impl FnOnce() -> Vec<RecordedPeer>) {
        self.is_stale |= peers_changed;
        if self.deadline().is_none_or(|due| due > Instant::now()) {
            return;
        }
        let peer = |RecordedPeer { phase, lane_set: set }| PeerRecord {
            phase,
            lane_set: set.metadata.name.clone(),
            uid: set.metadata.uid.clone(),
            spec: set.spec.clone(),
        };
        let peers: Vec<_> = peers().into_iter().map(peer).collect();
        self.is_stale = false;
        self.not_before = Instant::now() + INTERVAL + INTERVAL_PER_PEER * peers.len().try_into().unwrap_or(u32::MAX);
        let record = MemberRecord { member: self.member.clone(), transport: self.transport.clone(), peers };
        self.records.save(&name(self.incarnation), record);
    }
}

fn what_agents_act_on(transport: &Transport) -> Transport {
    let ObjectMeta { name, namespace, uid, .. } = &transport.metadata;
    let status = transport.status.as_ref().map(|status| TransportStatus {
        epoch: status.epoch,
        active: status.active.clone(),
        policy: status.policy.clone(),
        in_band: status.in_band,
        rebuilds: status.rebuilds.clone(),
        ..TransportStatus::default()
    });
    let metadata =
        ObjectMeta { name: name.clone(), namespace: namespace.clone(), uid: uid.clone(), ..ObjectMeta::default() };
    Transport { metadata, spec: TransportSpec::default(), status }
}
