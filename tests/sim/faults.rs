//! What goes wrong, and when.

use kube::ResourceExt;
use laneway_crds::{LaneState, REBUILD_ANNOTATION, RESTART_ANNOTATION, Side, Transport};
use laneway_engine::Fault;
use laneway_engine::provider::Outcome;

use crate::api::random_spec;
use crate::device::RETRANSMISSION;
use crate::fabric::{Port, Qpn};
use crate::trace;
use crate::world::{MS, Process, SECOND, Time, World};

type Injection = fn(&mut World) -> Option<()>;

/// Each with its weight.
const FAULTS: [(&str, u32, Injection); 22] = [
    ("fault: completion error", 8, World::fail_queue_pair),
    ("fault: silent loss", 4, World::cut_queue_pair),
    ("fault: slow lane", 8, World::slow_queue_pair),
    ("fault: fabric paused", 2, World::pause_fabric),
    ("fault: memory unreachable", 2, World::block_export),
    ("fault: port down", 2, World::flap_port),
    ("fault: silent port", 1, World::silence_some_port),
    ("fault: agent killed", 3, World::crash_agent),
    ("fault: process stopped", 3, World::stop_process),
    ("fault: member restarted", 1, World::restart_member),
    ("fault: operator restarted", 1, World::restart_operator),
    ("fault: API server away", 2, World::take_api_away),
    ("fault: operator's version changed", 1, World::change_operator),
    ("fault: control connection cut", 3, World::cut_some_control_connection),
    ("fault: disk fell behind", 2, World::stall_some_disk),
    ("fault: spec edited", 2, World::edit_spec),
    ("fault: restart asked", 1, |world| world.annotate(RESTART_ANNOTATION)),
    ("fault: rebuild asked", 1, |world| world.annotate(REBUILD_ANNOTATION)),
    ("fault: LaneSet deleted", 1, World::delete_some_lane_set),
    ("fault: LaneSummary deleted", 1, World::delete_some_summary),
    ("fault: half marked Unknown", 1, World::mark_unknown),
    ("fault: half erased", 1, World::erase_half),
];

impl World {
    /// Operations come in bursts, and faults fall in the thick of them. Gives the time of the last.
    pub fn schedule_storm(&mut self) -> Time {
        let mut start = 0;
        for _ in 0..self.rng.u32(2..8) {
            start += self.rng.u64(..150 * MS);
            let length = self.rng.u64(MS..10 * MS);
            for _ in 0..self.rng.u32(5..50) {
                let delay = start + self.rng.u64(..length);
                self.after(delay, Self::act_in_some_member);
            }
            for _ in 0..self.rng.u32(..5) {
                // Some come later, into the recovery from the others.
                let reach = if self.one_in(3) { 50 * MS } else { length };
                let delay = start + self.rng.u64(..reach);
                self.after(delay, Self::inject);
            }
        }
        start + 50 * MS
    }

    fn inject(&mut self) {
        let weighted = FAULTS.iter().flat_map(|fault| std::iter::repeat_n(fault, fault.1 as usize));
        let &(name, _, inject) = self.rng.choice(weighted.collect::<Vec<_>>()).unwrap();
        trace!(self, "{name}");
        if inject(self).is_some() {
            self.count(name);
        }
    }

    fn some_member(&mut self) -> Option<usize> {
        self.rng.choice((0..self.members.len()).filter(|&index| self.members[index].alive).collect::<Vec<_>>())
    }

    fn some_queue_pair(&mut self) -> Option<Qpn> {
        let live = (0..).zip(&self.fabric.pairs).filter(|(_, pair)| pair.region.is_some());
        self.rng.choice(live.map(|(qpn, _)| qpn).collect::<Vec<_>>())
    }

    /// Mostly brief, but sometimes longer than any timeout.
    fn outage(&mut self) -> Time {
        if self.one_in(6) { self.rng.u64(..8 * SECOND) } else { self.rng.u64(..60 * MS) }
    }

    /// What it had sent is still on its way.
    pub fn fail_queue_pair(&mut self) -> Option<()> {
        let qpn = self.some_queue_pair()?;
        self.deliver(qpn, Outcome::Failed(Fault::transient("flushed")));
        Some(())
    }

    /// One direction only, so that data can arrive while its acknowledgement is lost.
    fn cut_queue_pair(&mut self) -> Option<()> {
        self.some_queue_pair().map(|qpn| self.cut(qpn))
    }

    fn slow_queue_pair(&mut self) -> Option<()> {
        let qpn = self.some_queue_pair()?;
        self.fabric.pair(qpn).slowness = self.rng.u64(..10 * MS);
        Some(())
    }

    /// Each queue pair comes back at its next retransmission.
    fn pause_fabric(&mut self) -> Option<()> {
        let end = self.now + self.rng.u64(25 * MS..=200 * MS);
        let stagger: Time = RETRANSMISSION.as_micros().try_into().unwrap();
        for pair in &mut self.fabric.pairs {
            pair.paused_until = end + self.rng.u64(..stagger);
        }
        Some(())
    }

    /// With no other fault, and calls and bulk data under way, a pause must cost no lane.
    pub fn outlast_a_pause(&mut self) -> Time {
        const BUSY: Time = 30 * MS;
        for time in (0..BUSY).step_by(500) {
            self.after(time, Self::act_in_some_member);
        }
        self.after(BUSY / 2, |world| _ = world.pause_fabric());
        self.now + BUSY + 300 * MS
    }

    fn block_export(&mut self) -> Option<()> {
        self.ledger.exports.last_mut().map(|export| export.is_unreachable = true)
    }

    fn act_in_some_member(&mut self) {
        if let Some(index) = self.some_member() {
            self.within(Process::Library(index), 0, move |world| world.act_at_random(index));
        }
    }

    fn some_port(&mut self) -> Option<Port> {
        let index = self.some_member()?;
        Some((self.members[index].node, self.rng.usize(..self.fabric.rails.count)))
    }

    fn flap_port(&mut self) -> Option<()> {
        let outage = self.outage();
        self.some_port().map(|port| self.take_port_down(port, outage))
    }

    fn silence_some_port(&mut self) -> Option<()> {
        let outage = self.outage();
        self.some_port().map(|port| self.silence_port(port, outage))
    }

    fn crash_agent(&mut self) -> Option<()> {
        let index = self.some_member().filter(|index| self.agents.contains_key(index))?;
        let downtime = self.outage();
        let dying = self.kill_agent(index);
        self.lose_agent(index, dying, downtime);
        Some(())
    }

    fn stop_process(&mut self) -> Option<()> {
        let index = self.some_member()?;
        let duration = self.outage();
        let process = self.rng.choice([Process::Agent(index), Process::Library(index), Process::Operator(0)])?;
        trace!(self, "{process:?} is stopped for {duration}");
        self.stop(process, duration);
        Some(())
    }

    fn restart_member(&mut self) -> Option<()> {
        let index = self.some_member()?;
        let downtime = self.rng.u64(..20 * MS);
        let node = self.members[index].node;
        self.kill_member(index);
        self.after(downtime, move |world| world.start_member(node));
        Some(())
    }

    fn restart_operator(&mut self) -> Option<()> {
        self.kill(Process::Operator(0));
        self.start_operator(0);
        Some(())
    }

    fn take_api_away(&mut self) -> Option<()> {
        let end = self.now + self.outage();
        self.take_api_away_until(end);
        Some(())
    }

    /// An upgrade, or a rollback.
    fn change_operator(&mut self) -> Option<()> {
        self.control.is_operator_old ^= true;
        for index in 0..self.operators.len() {
            self.kill(Process::Operator(index));
            self.start_operator(index);
        }
        Some(())
    }

    fn cut_some_control_connection(&mut self) -> Option<()> {
        let outage = self.outage();
        let ends = (self.some_member()?, self.some_member()?);
        self.cut_control_connection(ends, outage)
    }

    fn stall_some_disk(&mut self) -> Option<()> {
        let index = self.some_member()?;
        let end = self.now + self.outage();
        self.stall_disk(index, end);
        Some(())
    }

    /// Kills some agents, perhaps all, or else fails a queue pair.
    pub fn break_for_a_repair(&mut self) {
        let agents = Vec::from_iter(self.agents.keys().copied());
        let victims: Vec<_> = agents.into_iter().filter(|_| self.rng.bool()).collect();
        if victims.is_empty() {
            self.fail_queue_pair();
        }
        for index in victims {
            let dying = self.kill_agent(index);
            self.lose_agent(index, dying, MS);
        }
    }

    fn edit_spec(&mut self) -> Option<()> {
        let mut transport = Transport { spec: random_spec(&mut self.rng), ..(*self.api.transport).clone() };
        *transport.metadata.generation.as_mut()? += 1;
        self.store_transport(transport);
        Some(())
    }

    fn annotate(&mut self, key: &str) -> Option<()> {
        let mut transport = (*self.api.transport).clone();
        transport.annotations_mut().insert(key.into(), self.now.to_string());
        self.store_transport(transport);
        Some(())
    }

    fn delete_some_lane_set(&mut self) -> Option<()> {
        let name = self.rng.choice(self.api.lane_sets.keys())?.clone();
        self.delete_lane_set(&name);
        Some(())
    }

    fn delete_some_summary(&mut self) -> Option<()> {
        let name = self.rng.choice(self.api.summaries.keys())?.clone();
        self.store_summary(&name, None);
        Some(())
    }

    /// As the operator does when a Lease expires.
    fn mark_unknown(&mut self) -> Option<()> {
        let mut set = (**self.rng.choice(self.api.lane_sets.values())?).clone();
        let half = set.status.as_mut()?.half_mut(self.rng.choice(Side::BOTH)?).as_mut()?;
        half.state = LaneState::Unknown;
        for lane in &mut half.lanes {
            lane.state = LaneState::Unknown;
        }
        self.store_lane_set(set);
        Some(())
    }

    fn erase_half(&mut self) -> Option<()> {
        let mut set = (**self.rng.choice(self.api.lane_sets.values())?).clone();
        set.status.as_mut()?.half_mut(self.rng.choice(Side::BOTH)?).take()?;
        self.store_lane_set(set);
        Some(())
    }
}
