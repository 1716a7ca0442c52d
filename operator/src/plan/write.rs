//! A plan and the writes that it is made of, as plain values.

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::ObjectMeta, jiff::Timestamp};
use laneway_crds::{Config, LaneSet, Phase, Transport, TransportMember};

/// One request to the API server. But for `Create`, it must fail unless the object still has the
/// `resourceVersion` in the write's metadata.
#[derive(Clone, Debug, PartialEq)]
pub enum Write {
    /// Replace a Transport's status, and if that succeeds record the events.
    /// `adopts` if lane sets wait for it; otherwise it only sums up, and may be put off.
    TransportStatus { transport: Box<Transport>, adopts: bool, events: Vec<Event> },
    /// Create a lane set.
    Create(Box<LaneSet>),
    /// Replace a lane set's spec with one that rebuilds a lane. Its ends are waiting for this.
    Rebuild(Box<LaneSet>),
    /// Replace a lane set's spec for any other reason.
    Update(Box<LaneSet>),
    /// Replace a lane set's status with one in which a silent agent's half is Unknown.
    LaneSetStatus(Box<LaneSet>),
    /// Settle a contested rank: mark the member Gone if its pod has ended, and else dismiss the claim.
    ResolveContest(Box<(TransportMember, Config)>),
    /// Delete a member, a lane set or a summary.
    Delete(Box<Deletion>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Transport,
    Member,
    LaneSet,
    Summary,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Deletion {
    pub kind: Kind,
    /// The namespace, name, UID and resourceVersion of what to delete.
    pub metadata: ObjectMeta,
    /// Do nothing if a fresh read finds this.
    pub unless: Option<Guard>,
}

/// An object of the same namespace whose absence is the reason for a deletion. A watch that lags makes a new
/// object look absent too, and no precondition on another object can catch that.
#[derive(Clone, Debug, PartialEq)]
pub enum Guard {
    Transport { name: String, uid: String },
    Member { name: String, incarnation: String },
}

impl Guard {
    /// Whether this freshly read Transport forbids the deletion.
    pub fn is_transport(&self, transport: &Transport) -> bool {
        matches!(self, Self::Transport { uid, .. } if transport.metadata.uid.as_ref() == Some(uid))
    }

    /// Whether this freshly read member forbids the deletion.
    pub fn is_member(&self, member: &TransportMember) -> bool {
        matches!(self, Self::Member { incarnation, .. } if member.spec.incarnation == *incarnation)
            && member.spec.phase != Phase::Gone
    }
}

/// An event on a Transport.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub warning: bool,
    pub reason: &'static str,
    pub note: String,
}

impl Write {
    pub(super) fn delete(kind: Kind, object: &ObjectMeta, unless: Option<Guard>) -> Self {
        let metadata = ObjectMeta {
            namespace: object.namespace.clone(),
            name: object.name.clone(),
            uid: object.uid.clone(),
            resource_version: object.resource_version.clone(),
            ..ObjectMeta::default()
        };
        Self::Delete(Box::new(Deletion { kind, metadata, unless }))
    }

    /// The object that is written.
    pub fn target(&self) -> (Kind, &ObjectMeta) {
        match self {
            Self::TransportStatus { transport, .. } => (Kind::Transport, &transport.metadata),
            Self::Create(set) | Self::Rebuild(set) | Self::Update(set) | Self::LaneSetStatus(set) => {
                (Kind::LaneSet, &set.metadata)
            }
            Self::ResolveContest(contest) => (Kind::Member, &contest.0.metadata),
            Self::Delete(deletion) => (deletion.kind, &deletion.metadata),
        }
    }
}

/// What to write now, and when to plan again even if nothing changes. No two writes are to one object.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    pub writes: Vec<Write>,
    pub wake: Option<Timestamp>,
}

impl Plan {
    pub(super) fn wake_by(&mut self, time: Timestamp) {
        self.wake = Some(self.wake.map_or(time, |wake| wake.min(time)));
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.writes.extend(other.writes);
        if let Some(time) = other.wake {
            self.wake_by(time);
        }
    }
}
