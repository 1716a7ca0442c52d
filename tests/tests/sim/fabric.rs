//! Reliable-connected queue pairs, at their least convenient.
//!
//! A write's bytes are read some time after it is posted, and land in pieces, in
//! any order, even ahead of earlier writes: only completions keep their order. What
//! has been sent still lands after its sender has fenced, and a receiver that is
//! being fenced still takes it until the fence is confirmed.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use laneway_agent::node::Inventory;
use laneway_crds::{Gid, GidKind, LinkLayer, PortStatus};
use laneway_ipc::Region;
use laneway_transport::frame::{Frame, MAX_FRAME};
use laneway_transport::provider::{Completion, Fault, InboxKey, Outcome, WireId, Wires, Write};

use crate::world::{MS, Time, World};

pub type Qpn = u32;
/// A node and one of its two ports.
pub type Port = (usize, usize);

/// A lane set's UID, its epoch, a lane and its generation.
pub type LaneIdentity = (String, u32, u8, u32);

pub struct QueuePair {
    pub owner: usize,
    pub port: Port,
    pub identity: LaneIdentity,
    /// `None` once it is destroyed.
    pub region: Option<Arc<Region>>,
    pub peer: Option<Qpn>,
    /// Nothing that it sends arrives any more.
    pub cut: bool,
    /// Added to the journey of what it sends.
    pub slowness: Time,
    /// When the last thing that it posted is read from memory, and completes at the peer.
    last_read: Time,
    last_arrival: Time,
    /// The number of its newest write, and of the newest that has begun to land.
    posted: u64,
    landed: u64,
}

#[derive(Default)]
pub struct Fabric {
    pub pairs: Vec<QueuePair>,
    pub down_until: BTreeMap<Port, Time>,
}

impl Fabric {
    pub fn open(&mut self, owner: usize, port: Port, identity: LaneIdentity, region: Arc<Region>) -> Qpn {
        let (region, peer, cut, slowness) = (Some(region), None, false, 0);
        let (last_read, last_arrival, posted, landed) = (0, 0, 0, 0);
        self.pairs.push(QueuePair {
            owner,
            port,
            identity,
            region,
            peer,
            cut,
            slowness,
            last_read,
            last_arrival,
            posted,
            landed,
        });
        (self.pairs.len() - 1).try_into().unwrap()
    }

    pub fn pair(&mut self, qpn: Qpn) -> &mut QueuePair {
        &mut self.pairs[qpn as usize]
    }

    pub fn connect(&mut self, qpn: Qpn, peer: Qpn) {
        let theirs = self.pair(peer).identity.clone();
        assert_eq!(self.pair(qpn).identity, theirs, "no stale traffic: an end connected to another generation");
        self.pair(qpn).peer = Some(peer);
    }

    pub fn live_queue_pairs(&self) -> usize {
        self.pairs.iter().filter(|pair| pair.region.is_some()).count()
    }

    fn is_down(&self, port: Port, now: Time) -> bool {
        self.down_until.get(&port).is_some_and(|&until| now < until)
    }

    pub fn inventory(&self, node: usize, now: Time) -> Inventory {
        let port = |rail: usize| PortStatus {
            device: format!("nic{rail}"),
            port: 1,
            state: if self.is_down((node, rail), now) { "DOWN" } else { "ACTIVE" }.into(),
            link_layer: LinkLayer::Ethernet,
            gids: vec![Gid {
                index: 3,
                address: format!("10.0.{rail}.{}", node + 1),
                kind: GidKind::RoCEv2,
                interface: None,
            }],
            ..PortStatus::default()
        };
        Inventory { ports: vec![port(0), port(1)], ..Inventory::default() }
    }
}

pub enum Work {
    Write(Write),
    Send(Vec<u8>),
    Fence(WireId),
}

/// An engine's view of the fabric. The world collects `posted` after each step.
#[derive(Default)]
pub struct Device {
    pub wires: BTreeMap<WireId, Qpn>,
    pub posted: Vec<(Qpn, Work)>,
    pub completions: VecDeque<Completion>,
}

impl Wires for Device {
    type Wire = Qpn;

    fn add(&mut self, id: WireId, qpn: Qpn) -> InboxKey {
        assert_eq!(self.wires.insert(id, qpn), None, "a lane got a second wire");
        InboxKey::default()
    }

    fn aim(&mut self, _: WireId, _: InboxKey) {}

    fn write(&mut self, id: WireId, write: Write) {
        self.posted.push((self.wires[&id], Work::Write(write)));
    }

    fn send(&mut self, id: WireId, frame: &Frame) {
        self.posted.push((self.wires[&id], Work::Send(frame.encode(&mut [0; MAX_FRAME]).to_vec())));
    }

    fn flush(&mut self) {}

    fn poll(&mut self, completions: &mut Vec<Completion>) {
        completions.extend(self.completions.drain(..));
    }

    fn fence(&mut self, id: WireId) {
        self.posted.push((self.wires.remove(&id).expect("a wire to fence"), Work::Fence(id)));
    }
}

impl World {
    pub fn post(&mut self, qpn: Qpn, work: Work) {
        if let Work::Fence(wire) = work {
            let (owner, delay) = (self.fabric.pair(qpn).owner, self.delay(300));
            return self.in_agent(owner, delay, move |world| {
                world.fabric.pair(qpn).region = None;
                world.complete(owner, Completion { wire, outcome: Outcome::Fenced });
            });
        }
        let time = self.now + self.rng.u64(..20);
        let pair = self.fabric.pair(qpn);
        pair.last_read = pair.last_read.max(time);
        let delay = pair.last_read - self.now;
        self.after(delay, move |world| world.transmit(qpn, work));
    }

    fn transmit(&mut self, from: Qpn, work: Work) {
        let (now, journey) = (self.now, self.delay(100));
        let pair = self.fabric.pair(from);
        let (Some(region), Some(to)) = (pair.region.clone(), pair.peer) else { return };
        pair.last_arrival = pair.last_arrival.max(now + journey + pair.slowness);
        pair.posted += 1;
        let (journey, number, ports) = (pair.last_arrival - now, pair.posted, [pair.port, self.fabric.pair(to).port]);
        if ports.into_iter().any(|port| self.fabric.is_down(port, now)) {
            self.cut(from);
        }
        let outcome = match work {
            Work::Write(Write { offset, len, immediate }) => {
                let middle = offset + self.rng.usize(..=len as usize);
                for piece in [offset..middle, middle..offset + len as usize] {
                    let (bytes, delay) = (region.memory.view(piece.clone()).to_vec(), self.rng.u64(..=journey));
                    self.after(delay, move |world| world.land(from, to, number, piece.start, &bytes));
                }
                Outcome::Written { immediate, len }
            }
            Work::Send(bytes) => Outcome::Frame(Frame::decode(&bytes).unwrap()),
            Work::Fence(_) => unreachable!("a fence is not transmitted"),
        };
        self.after(journey, move |world| match world.receiver(from, to) {
            Some(_) => world.deliver(to, outcome),
            None => world.cut(from),
        });
    }

    fn receiver(&mut self, from: Qpn, to: Qpn) -> Option<Arc<Region>> {
        let listening = !self.fabric.pair(from).cut && self.fabric.pair(to).peer == Some(from);
        self.fabric.pair(to).region.clone().filter(|_| listening)
    }

    fn land(&mut self, from: Qpn, to: Qpn, number: u64, offset: usize, bytes: &[u8]) {
        let Some(region) = self.receiver(from, to) else { return self.cut(from) };
        let place = region.geometry.inbox().start + offset;
        self.ledger.check_untouched(&region, place..place + bytes.len());
        region.memory.write(place, bytes);

        let pair = self.fabric.pair(from);
        let (overtaken, fenced) = (number < pair.landed, pair.region.is_none());
        pair.landed = pair.landed.max(number);
        if overtaken {
            self.count("bytes landed out of order");
        }
        if fenced {
            self.count("bytes landed after the sender fenced");
        }
    }

    /// The sender's device may run out of retries, or may try for ever.
    pub fn cut(&mut self, qpn: Qpn) {
        if !std::mem::replace(&mut self.fabric.pair(qpn).cut, true) && !self.one_in(3) {
            let delay = self.delay(100 * MS);
            self.after(delay, move |world| world.deliver(qpn, Outcome::Failed(Fault::passing("retries exceeded"))));
        }
    }
}
