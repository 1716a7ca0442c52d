//! What the operator has seen of the cluster, grouped by the Transport that each object names.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::ResourceExt;
use laneway_crds::{End, FabricNode, LaneSet, LaneSummary, Phase, Policy, Transport, TransportMember};

use super::{Guard, Kind, Write};

/// The planner's whole input, but for the time.
#[derive(Clone, Debug, Default)]
pub struct Observed {
    pub transports: BTreeMap<TransportKey, TransportObjects>,
    /// By name.
    pub nodes: BTreeMap<String, FabricNode>,
    /// The nodes whose agent has let its Lease expire.
    pub lost: BTreeSet<String>,
    pub policy: Policy,
}

/// A Transport's namespace and name.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TransportKey {
    pub namespace: String,
    pub name: String,
}

/// A Transport, and the objects that name it or an earlier one of its name. The maps are by name.
#[derive(Clone, Debug, Default)]
pub struct TransportObjects {
    pub transport: Option<Transport>,
    pub members: BTreeMap<String, TransportMember>,
    pub lane_sets: BTreeMap<String, LaneSet>,
    pub summaries: BTreeMap<String, LaneSummary>,
    /// The objects that exist and do not parse. They are in none of the above.
    pub unreadable: BTreeSet<(Kind, String)>,
}

impl Observed {
    /// A view of these objects, in which no node is lost.
    pub fn new(
        transports: impl IntoIterator<Item = Transport>,
        members: impl IntoIterator<Item = TransportMember>,
        lane_sets: impl IntoIterator<Item = LaneSet>,
        nodes: impl IntoIterator<Item = FabricNode>,
    ) -> Self {
        let mut by_key = BTreeMap::<_, TransportObjects>::new();
        for transport in transports {
            let key = TransportKey::new(&transport.metadata, &transport.name_any());
            by_key.entry(key).or_default().transport = Some(transport);
        }
        for member in members {
            let key = TransportKey::new(&member.metadata, &member.spec.transport);
            by_key.entry(key).or_default().members.insert(member.name_any(), member);
        }
        for set in lane_sets {
            let key = TransportKey::new(&set.metadata, &set.spec.transport);
            by_key.entry(key).or_default().lane_sets.insert(set.name_any(), set);
        }
        Self {
            transports: by_key,
            nodes: nodes.into_iter().map(|node| (node.name_any(), node)).collect(),
            ..Self::default()
        }
    }

    /// Whether a namespace has a limit on its lane sets or its queue pairs.
    pub fn limits_lanes(&self, namespace: &str) -> bool {
        self.policy.lane_sets(namespace).or_else(|| self.policy.queue_pairs(namespace)).is_some()
    }

    pub fn transports_in<'a>(
        &'a self,
        namespace: &'a str,
    ) -> impl Iterator<Item = (&'a TransportKey, &'a TransportObjects)> {
        let first = TransportKey { namespace: namespace.into(), name: String::new() };
        self.transports.range(first..).take_while(move |(key, _)| key.namespace == namespace)
    }
}

impl TransportKey {
    /// The key of the Transport called `transport` in an object's namespace.
    pub fn new(object: &ObjectMeta, transport: &str) -> Self {
        Self { namespace: object.namespace.clone().unwrap_or_default(), name: transport.to_owned() }
    }
}

impl fmt::Display for TransportKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

impl TransportObjects {
    pub fn is_empty(&self) -> bool {
        self.transport.is_none()
            && self.members.is_empty()
            && self.lane_sets.is_empty()
            && self.summaries.is_empty()
            && self.unreadable.is_empty()
    }

    /// Whether a write is to an object that does not parse, or was planned because such an object seems absent.
    pub(super) fn concerns_unreadable(&self, write: &Write) -> bool {
        if self.unreadable.is_empty() {
            return false;
        }
        let (kind, metadata) = write.target();
        let absent = match write {
            Write::Delete(deletion) => deletion.unless.clone().map(|guard| match guard {
                Guard::Transport { name, .. } => (Kind::Transport, name),
                Guard::Member { name, .. } => (Kind::Member, name),
            }),
            _ => None,
        };
        absent
            .into_iter()
            .chain([(kind, metadata.name.clone().unwrap_or_default())])
            .any(|it| self.unreadable.contains(&it))
    }

    pub(super) fn owns(&self, transport_uid: &str) -> bool {
        self.transport.as_ref().is_some_and(|transport| transport.metadata.uid.as_deref() == Some(transport_uid))
    }

    fn counts(&self, member: &TransportMember) -> bool {
        member.spec.phase != Phase::Gone && self.owns(&member.spec.transport_uid)
    }

    /// The members that get lane sets, with their names.
    pub(super) fn present(&self) -> impl Iterator<Item = (&str, &TransportMember)> {
        self.members.iter().filter(|(_, member)| self.counts(member)).map(|(name, member)| (name.as_str(), member))
    }

    /// The member of this name, if it is present.
    pub(super) fn member(&self, name: &str) -> Option<&TransportMember> {
        self.members.get(name).filter(|member| self.counts(member))
    }

    /// An end of this lane set whose incarnation is not present.
    pub(super) fn departed<'a>(&self, set: &'a LaneSet) -> Option<&'a End> {
        let present = |end: &End| self.member(&end.member).is_some_and(|m| m.spec.incarnation == end.incarnation);
        [&set.spec.a, &set.spec.b].into_iter().find(|end| !present(end))
    }
}
