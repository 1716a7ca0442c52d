//! The planner against a cluster in memory that applies its writes as an API server would.

mod epochs;
mod groups;
mod lane_sets;
mod limits;
mod rebuilds;
mod records;
mod status;

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, ObjectMeta};
use kube::ResourceExt;
use laneway_crds::*;

use super::{Kind, Usage, *};

const PS_AND_TRAINERS: &str = "roles: [{name: ps, selector: {matchLabels: {app: ps}}, replicas: 1},
    {name: trainer, selector: {matchLabels: {app: trainer}}, replicas: 2, connectsTo: [{role: ps}]}]";

struct Cluster {
    observed: Observed,
    key: TransportKey,
    now: Timestamp,
    events: Vec<Event>,
    joins: u64,
}

impl Cluster {
    /// A Transport with these spec fields, and nodes n0 to n2 that each have one RoCE port and Tcp.
    fn new(fields: &str) -> Self {
        let text =
            format!("{{apiVersion: laneway.dev/v1alpha1, kind: Transport, metadata: {{name: t}}, spec: {{{fields}}}}}");
        let mut transport = manifest::transports(text.as_bytes()).unwrap().remove(0);
        transport.metadata = ObjectMeta { uid: Some("uid".into()), generation: Some(1), ..metadata("t") };
        let key = TransportKey::new(&transport.metadata, "t");
        let observed = Observed::new([transport], [], [], (0..3).map(node));
        Self { observed, key, now: Timestamp::UNIX_EPOCH, events: Vec::new(), joins: 0 }
    }

    /// One ps on n0 and a trainer on each of n1 and n2, with every lane Ready.
    fn running(fields: &str) -> Self {
        let mut cluster = Self::new(&format!("{PS_AND_TRAINERS}, {fields}"));
        for (role, rank, node) in [("ps", 0, "n0"), ("trainer", 0, "n1"), ("trainer", 1, "n2")] {
            cluster.join(role, rank, node);
        }
        cluster.settle();
        cluster.connect_all();
        cluster
    }

    fn objects(&mut self) -> &mut TransportObjects {
        self.observed.transports.get_mut(&self.key).unwrap()
    }

    fn transport(&mut self) -> &mut Transport {
        self.objects().transport.as_mut().unwrap()
    }

    fn status(&mut self) -> TransportStatus {
        self.transport().status.clone().unwrap()
    }

    fn condition(&mut self, type_: &str) -> Condition {
        self.transport().condition(type_).unwrap().clone()
    }

    fn edit(&mut self, change: impl FnOnce(&mut TransportSpec)) {
        change(&mut self.transport().spec);
        *self.transport().metadata.generation.as_mut().unwrap() += 1;
    }

    fn annotate(&mut self, annotation: &str, value: &str) {
        self.transport().annotations_mut().insert(annotation.into(), value.into());
    }

    fn ports(&mut self, node: &str) -> &mut Vec<PortStatus> {
        &mut self.observed.nodes.get_mut(node).unwrap().status.as_mut().unwrap().ports
    }

    fn join(&mut self, role: &str, rank: u32, node: &str) {
        self.joins += 1;
        let name = member_name("t", role, rank);
        let spec = TransportMemberSpec {
            transport: "t".into(),
            transport_uid: self.transport().uid().unwrap(),
            pod: format!("{role}-{rank}"),
            node: node.into(),
            role: role.into(),
            rank,
            incarnation: format!("{:016x}", self.joins),
            phase: Phase::Ready,
            ..Default::default()
        };
        self.objects().members.insert(name.clone(), TransportMember { metadata: metadata(&name), spec });
    }

    fn member(&mut self, role: &str, rank: u32) -> &mut TransportMemberSpec {
        &mut self.objects().members.get_mut(&member_name("t", role, rank)).unwrap().spec
    }

    /// The lane set whose end a has this rank.
    fn set(&mut self, rank: u32) -> &mut LaneSet {
        self.objects().lane_sets.values_mut().find(|set| set.spec.a.rank == rank).unwrap()
    }

    fn generations(&mut self, rank: u32) -> Vec<u32> {
        self.set(rank).spec.lanes.iter().map(|lane| lane.generation.0).collect()
    }

    /// Each lane set as "A B", sorted.
    fn pairs(&mut self) -> Vec<String> {
        let show = |LaneSetSpec { a, b, .. }: &LaneSetSpec| format!("{}{} {}{}", a.role, a.rank, b.role, b.rank);
        let mut pairs: Vec<_> = self.objects().lane_sets.values().map(|set| show(&set.spec)).collect();
        pairs.sort();
        pairs
    }

    /// Both agents of every lane set report every lane Ready.
    fn connect_all(&mut self) {
        for set in self.objects().lane_sets.values_mut() {
            let ready = |lane: &LaneSpec| LaneStatus {
                generation: lane.generation,
                state: LaneState::Ready,
                qpn: Some(7),
                ..Default::default()
            };
            let half = Some(Half::new(set.spec.epoch, set.spec.lanes.iter().map(ready).collect()));
            set.status = Some(LaneSetStatus { a: half.clone(), b: half });
        }
        self.settle();
    }

    /// One end reports a lane's current generation Dirty.
    fn break_lane(&mut self, rank: u32, side: Side, index: usize) -> &mut LaneStatus {
        let set = self.set(rank);
        let generation = set.spec.lanes[index].generation;
        let half = set.status.as_mut().unwrap().half_mut(side).as_mut().unwrap();
        half.state = LaneState::Dirty;
        half.lanes[index] = LaneStatus {
            generation,
            state: LaneState::Dirty,
            last_error: Some("retries exceeded".into()),
            ..Default::default()
        };
        &mut half.lanes[index]
    }

    fn plan(&self) -> Plan {
        all(&self.observed, self.now, &mut Rng::with_seed(1))
    }

    /// Plans and writes until there is nothing to write, and gives the writes that were not to the Transport.
    fn settle(&mut self) -> Vec<Write> {
        let mut made = Vec::new();
        for _ in 0..8 {
            let writes = self.plan().writes;
            if writes.is_empty() {
                return made;
            }
            let targets: std::collections::HashSet<_> =
                writes.iter().map(Write::target).map(|(kind, meta)| (kind, &meta.name)).collect();
            assert_eq!(targets.len(), writes.len(), "two writes to one object");
            made.extend(writes.iter().filter(|write| write.target().0 != Kind::Transport).cloned());
            for write in writes {
                self.apply(write);
            }
        }
        panic!("the plan does not settle: {:#?}", self.plan());
    }

    fn apply(&mut self, write: Write) {
        let name = write.target().1.name.clone().unwrap();
        match write {
            Write::TransportStatus { transport, events, .. } => {
                self.transport().status = transport.status;
                self.events.extend(events);
            }
            Write::Create(set) => assert!(self.objects().lane_sets.insert(name, *set).is_none()),
            Write::Rebuild(set) | Write::Update(set) => {
                let old = &mut self.objects().lane_sets.get_mut(&name).unwrap().spec;
                assert!(set.spec.epoch >= old.epoch);
                assert!(set.spec.lanes.iter().zip(&old.lanes).all(|(new, old)| new.generation >= old.generation));
                *old = set.spec;
            }
            Write::LaneSetStatus(set) => self.objects().lane_sets.get_mut(&name).unwrap().status = set.status,
            Write::ResolveContest(_) => self.objects().members.get_mut(&name).unwrap().spec.phase = Phase::Gone,
            Write::Delete(deletion) if deletion.kind == Kind::Member => {
                self.objects().members.remove(&name).unwrap();
            }
            Write::Delete(deletion) if deletion.kind == Kind::Summary => {
                self.objects().summaries.remove(&name).unwrap();
            }
            Write::Delete(_) => {
                self.objects().lane_sets.remove(&name).unwrap();
            }
        }
    }

    fn count_events(&self, reason: &str) -> usize {
        self.events.iter().filter(|event| event.reason == reason).count()
    }
}

fn metadata(name: &str) -> ObjectMeta {
    ObjectMeta { namespace: Some("ns".into()), name: Some(name.into()), ..ObjectMeta::default() }
}

fn node(index: u8) -> FabricNode {
    let address = format!("192.0.2.{}", index + 1);
    let gids = vec![Gid { index: 3, address: address.clone(), kind: GidKind::RoCEv2, ..Gid::default() }];
    let port = PortStatus { device: "mlx5_0".into(), port: 1, state: "ACTIVE".into(), gids, ..Default::default() };
    let status = FabricNodeStatus {
        ports: vec![port],
        tcp_address: Some(address),
        control_key_hash: Some("key".into()),
        ..Default::default()
    };
    FabricNode { status: Some(status), ..FabricNode::new(&format!("n{index}"), FabricNodeSpec::default()) }
}

#[track_caller]
fn assert_says(condition: &Condition, status: &str, reason: &str, words: &[&str]) {
    assert_eq!((condition.status.as_str(), condition.reason.as_str()), (status, reason), "{}", condition.message);
    assert!(words.iter().all(|word| condition.message.contains(word)), "{}", condition.message);
}
