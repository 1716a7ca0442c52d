//! The reads and writes that a member makes of one peer's exports.
//!
//! Transfers are cut into chunks in order of arrival. Each lane takes the next chunk
//! whenever it has room, so a faster lane takes more, and little is ever queued ahead
//! of a call. A transfer ends only when none of its chunks is in flight: each has
//! completed, or its lane has been fenced.
//!
//! The chunks of a fenced lane go again, but only once the link is Up. By then the peer
//! has fenced that lane too, so no part of a write can land after it has been reported.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use laneway_ipc::bulk::{Direction, MAX_TRANSFERS, Segment, Segments, Status, Token, Transfer, TransferId};
use laneway_ipc::descriptor::{Descriptor, LaneSetId};
use zerocopy::FromBytes;

use crate::engine::{Context, Force};
use crate::exports::GRACE;
use crate::frame::{Frame, KeyGrant, RemoteKey};
use crate::ids::{ConnectionId, LaneId};
use crate::provider::{Chunk, Provider, Registration};

/// How many transfers that wait for a key are looked past. It also bounds the Resolves in flight on a lane.
const LOOKAHEAD: usize = 32;
/// The body of a call up to this size goes ahead of other transfers, which keep one step in this many.
const URGENT_BODY: u64 = 4 << 20;
const FAIR_SHARE: u64 = 4;

/// A place in the queue: urgent bodies first, then by arrival.
type Place = (bool, u64);
const FRONT: Place = (false, 0);
const BEHIND_BODIES: Place = (true, 0);

#[derive(Debug)]
struct Progress {
    transfer: Transfer,
    place: Place,
    /// How far into the export it reaches.
    reach: u64,
    /// What is left of the rows taken so far. The last goes first.
    segments: Vec<Segment>,
    next_row: u64,
    flying: usize,
    touched: bool,
    /// Set once no more chunks will be cut.
    ending: Option<Status>,
    force_at: Option<Instant>,
}

/// One lane's keys to one export.
#[derive(Debug, Default)]
struct Borrowed {
    grants: Vec<KeyGrant>,
    asking: bool,
    flying: usize,
    revoked: bool,
}

#[derive(Debug, Default)]
struct Flow {
    /// Oldest first.
    flying: VecDeque<(TransferId, Segment)>,
    bytes: u64,
    borrowed: BTreeMap<Token, Borrowed>,
    asking: usize,
}

#[derive(Debug)]
pub(crate) struct Transfers {
    lane_set: LaneSetId,
    all: BTreeMap<TransferId, Progress>,
    /// Those with chunks left to cut.
    queue: BTreeMap<Place, TransferId>,
    arrivals: u64,
    /// By lane.
    flows: Vec<Flow>,
    turn: usize,
    steps: u64,
}

impl Transfers {
    pub fn new(lane_set: LaneSetId, lanes: usize) -> Self {
        let flows = (0..lanes).map(|_| Flow::default()).collect();
        Self { lane_set, all: BTreeMap::new(), queue: BTreeMap::new(), arrivals: 0, flows, turn: 0, steps: 0 }
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn is_flying(&self, lane: LaneId) -> bool {
        !self.flows[lane.index()].flying.is_empty()
    }

    /// Fails if the member has broken the rules.
    pub fn add(&mut self, transfer: Transfer) -> Result<(), String> {
        if self.all.len() >= MAX_TRANSFERS || self.all.contains_key(&transfer.id) {
            return Err("it gave one peer too many transfers, or one transfer twice".into());
        }
        let (reach, segments) = match transfer.segments {
            Segments::One(segment) => (segment.remote.saturating_add(segment.len), vec![segment]),
            Segments::Table { reach, .. } => (reach, Vec::new()),
        };
        self.arrivals += 1;
        let place = (!(transfer.overflow && reach <= URGENT_BODY), self.arrivals);
        self.queue.insert(place, transfer.id);
        let (next_row, flying, touched, ending, force_at) = Default::default();
        self.all.insert(
            transfer.id,
            Progress { transfer, place, reach, segments, next_row, flying, touched, ending, force_at },
        );
        Ok(())
    }

    pub fn stop<W>(&mut self, id: TransferId, cx: &mut Context<W>) {
        self.end(id, Status::Stopped, cx);
        if let Some(Progress { force_at: force_at @ None, .. }) = self.all.get_mut(&id) {
            cx.forces.insert((*force_at.insert(cx.now + GRACE), Force::Transfer(self.lane_set, id)));
        }
    }

    /// The lanes that must be fenced to end a stopped transfer.
    pub fn lanes_of(&self, id: TransferId) -> Vec<LaneId> {
        let stopped = self.all.get(&id).is_some_and(|progress| progress.force_at.is_some());
        let carries = |flow: &Flow| stopped && flow.flying.iter().any(|(flying, _)| *flying == id);
        (0..).map(LaneId).zip(&self.flows).filter(|(_, flow)| carries(flow)).map(|(lane, _)| lane).collect()
    }

    /// Cuts no more chunks, and reports the transfer if none is in flight.
    fn end<W>(&mut self, id: TransferId, status: Status, cx: &mut Context<W>) {
        let Some(progress) = self.all.get_mut(&id) else { return };
        let status = *progress.ending.get_or_insert(status);
        self.queue.remove(&progress.place);
        if progress.flying == 0 {
            if let Some(time) = progress.force_at {
                cx.forces.remove(&(time, Force::Transfer(self.lane_set, id)));
            }
            cx.traffic.slot_overflows += u64::from(progress.transfer.overflow && status == Status::Done);
            cx.to_member.push(Descriptor::Ended { lane_set: self.lane_set, id, status, touched: progress.touched });
            self.all.remove(&id);
        }
    }

    /// Gives chunks to the ready lanes, in turn, until they are full. True if there was any to give.
    pub fn pump<W: Provider>(&mut self, carriers: &[LaneId], beside_calls: bool, cx: &mut Context<W>) -> bool {
        let (mut idle, any) = (0, !self.queue.is_empty());
        while idle < carriers.len() && !self.queue.is_empty() {
            self.turn = (self.turn + 1) % carriers.len();
            idle = if self.feed(carriers[self.turn], beside_calls, cx) { 0 } else { idle + 1 };
        }
        any
    }

    /// Takes one step for the first transfer that can take one on this lane.
    fn feed<W: Provider>(&mut self, lane: LaneId, beside_calls: bool, cx: &mut Context<W>) -> bool {
        let connection = ConnectionId { lane_set: self.lane_set, lane };
        let (flow_limits, flow) = (cx.provider.flow_limits(connection), &self.flows[lane.index()]);
        let window = if beside_calls { flow_limits.bytes_in_flight_beside_calls } else { flow_limits.bytes_in_flight };
        // With room for two, a lane does not stand still while a chunk is acknowledged.
        let most = flow_limits.chunk_bytes.min((window / 2).try_into().unwrap_or(u32::MAX));
        if flow.bytes >= window || flow.flying.len() >= flow_limits.chunks_in_flight {
            return false;
        }
        let stepped = (self.steps.is_multiple_of(FAIR_SHARE) && self.step(BEHIND_BODIES, connection, most, cx))
            || self.step(FRONT, connection, most, cx);
        self.steps += u64::from(stepped);
        stepped
    }

    fn step<W: Provider>(&mut self, mut from: Place, connection: ConnectionId, most: u32, cx: &mut Context<W>) -> bool {
        for _ in 0..LOOKAHEAD {
            let Some((&place, &id)) = self.queue.range(from..).next() else { break };
            match self.cut(id, connection, most, cx) {
                Ok(false) => from = (place.0, place.1 + 1),
                Ok(true) => return true,
                Err(status) => {
                    self.end(id, status, cx);
                    return true;
                }
            }
        }
        false
    }

    /// Posts a transfer's next chunk, or tells that it must wait, or how it ends.
    fn cut<W: Provider>(
        &mut self,
        id: TransferId,
        connection: ConnectionId,
        most: u32,
        cx: &mut Context<W>,
    ) -> Result<bool, Status> {
        let Some(progress) = self.all.get_mut(&id) else { return Ok(false) };
        let Transfer { token, direction, .. } = progress.transfer;
        let Some(block) = cx.blocks.get(&progress.transfer.block) else { return Ok(false) };
        let block = block.as_ref().map_err(|&why| Status::LocalMemory(why))?;
        let Some(segment) = progress.next_row(cx)? else { return Ok(false) };
        let within = |start: u64, limit| start.checked_add(segment.len).is_some_and(|end| end <= limit);
        if !within(segment.local, block.len) || !within(segment.remote, progress.reach) {
            return Err(Status::OutOfRange);
        }

        // A transfer of one chunk needs a key on one lane only.
        let is_asked = |flow: &Flow| flow.borrowed.get(&token).is_some_and(|borrowed| borrowed.asking);
        let may_ask = progress.reach - segment.remote > most.into() || !self.flows.iter().any(is_asked);
        let flow = &mut self.flows[connection.lane.index()];
        let Some(grant) = flow.key_for(token, progress, segment)? else {
            if may_ask && flow.asking < LOOKAHEAD && !is_asked(flow) {
                flow.borrowed.entry(token).or_default().asking = true;
                flow.asking += 1;
                cx.provider.send(connection, &Frame::Resolve { token, offset: segment.remote });
            }
            return Ok(false);
        };
        if segment.len == 0 {
            return Err(Status::Done);
        }
        let piece = match cx.provider.register(connection, block, segment.local) {
            Registration::Ready { range: piece, .. } => piece,
            Registration::Pending => return Ok(false),
            Registration::Refused(why) => return Err(Status::LocalMemory(why)),
        };

        let len = (piece.end - segment.local).min(grant.end - segment.remote).min(segment.len);
        let len = u32::try_from(len).unwrap_or(u32::MAX).min(most);
        let remote = RemoteKey { address: grant.key.address.wrapping_add(segment.remote - grant.start), ..grant.key };
        cx.provider.transfer(
            connection,
            block,
            Chunk { direction, offset: segment.local, len, remote, needs_flush: grant.needs_flush },
        );
        flow.flying.push_back((id, progress.take(len.into())));
        flow.bytes += u64::from(len);
        flow.borrowed.entry(token).or_default().flying += 1;
        if progress.is_all_cut() {
            self.queue.remove(&progress.place);
        }
        Ok(true)
    }

    pub fn on_transferred<W: Provider>(&mut self, lane: LaneId, chunks: usize, cx: &mut Context<W>) {
        for _ in 0..chunks {
            let flow = &mut self.flows[lane.index()];
            let Some((id, segment)) = flow.flying.pop_front() else { return };
            flow.bytes -= segment.len;
            let Some(progress) = self.all.get_mut(&id) else { continue };
            let Transfer { token, direction, .. } = progress.transfer;
            *match direction {
                Direction::Read => &mut cx.traffic.bytes_read,
                Direction::Write => &mut cx.traffic.bytes_written,
            } += segment.len;
            progress.flying -= 1;
            flow.borrowed.entry(token).and_modify(|borrowed| borrowed.flying -= 1);
            flow.release(token, ConnectionId { lane_set: self.lane_set, lane }, cx);
            if progress.flying == 0 && (progress.ending.is_some() || progress.is_all_cut()) {
                self.end(id, Status::Done, cx);
            }
        }
    }

    pub fn on_fenced<W>(&mut self, lane: LaneId, cx: &mut Context<W>) {
        for (id, segment) in std::mem::take(&mut self.flows[lane.index()]).flying.into_iter().rev() {
            let Some(progress) = self.all.get_mut(&id) else { continue };
            progress.flying -= 1;
            progress.segments.push(segment);
            match progress.ending {
                Some(status) => self.end(id, status, cx),
                None => drop(self.queue.insert(progress.place, id)),
            }
        }
    }

    pub fn on_grant(&mut self, lane: LaneId, grant: KeyGrant) {
        self.flows[lane.index()].answered(grant.token).grants.push(grant);
    }

    pub fn on_refuse<W>(&mut self, lane: LaneId, token: Token, status: Status, cx: &mut Context<W>) {
        let flow = &mut self.flows[lane.index()];
        let borrowed = flow.answered(token);
        if borrowed.grants.is_empty() && !borrowed.revoked {
            flow.borrowed.remove(&token);
        }
        let ahead = [FRONT, BEHIND_BODIES].map(|from| self.queue.range(from..).take(LOOKAHEAD).map(|(_, &id)| id));
        let ahead = ahead.into_iter().flatten();
        let refused = ahead.filter(|id| self.all.get(id).is_some_and(|progress| progress.transfer.token == token));
        // Only the peer's agent speaks here, but a refusal must never pass for success.
        let status = if status == Status::Done { Status::Revoked } else { status };
        refused.collect::<Vec<_>>().into_iter().for_each(|id| self.end(id, status, cx));
    }

    pub fn on_revoke<W: Provider>(&mut self, lane: LaneId, token: Token, cx: &mut Context<W>) {
        let flow = &mut self.flows[lane.index()];
        flow.borrowed.entry(token).or_default().revoked = true;
        flow.release(token, ConnectionId { lane_set: self.lane_set, lane }, cx);
    }
}

impl Flow {
    /// The key for the start of `segment`, if this lane has it and the whole transfer is allowed.
    fn key_for(&self, token: Token, progress: &Progress, segment: Segment) -> Result<Option<KeyGrant>, Status> {
        let Some(borrowed) = self.borrowed.get(&token) else { return Ok(None) };
        match borrowed.grants.first() {
            _ if borrowed.revoked => Err(Status::Revoked),
            Some(grant) if progress.reach > grant.len => Err(Status::OutOfRange),
            Some(grant) if progress.transfer.direction == Direction::Write && !grant.writable => Err(Status::ReadOnly),
            _ => Ok(borrowed
                .grants
                .iter()
                .find(|it| segment.len == 0 || (it.start..it.end).contains(&segment.remote))
                .copied()),
        }
    }

    fn answered(&mut self, token: Token) -> &mut Borrowed {
        self.asking = self.asking.saturating_sub(1);
        let borrowed = self.borrowed.entry(token).or_default();
        borrowed.asking = false;
        borrowed
    }

    /// Gives a revoked export's keys back, once no chunk uses them.
    fn release<W: Provider>(&mut self, token: Token, connection: ConnectionId, cx: &mut Context<W>) {
        if self.borrowed.get(&token).is_some_and(|borrowed| borrowed.revoked && borrowed.flying == 0) {
            self.borrowed.remove(&token);
            cx.provider.send(connection, &Frame::Released { token });
        }
    }
}

impl Progress {
    fn is_all_cut(&self) -> bool {
        self.segments.is_empty()
            && !matches!(self.transfer.segments, Segments::Table { count, .. } if self.next_row < count)
    }

    /// `None` while the table's block has not arrived. A row is copied out before it is checked.
    fn next_row<W>(&mut self, cx: &Context<W>) -> Result<Option<Segment>, Status> {
        if let (true, Segments::Table { block, offset, count, .. }) = (self.segments.is_empty(), self.transfer.segments)
        {
            let Some(table) = cx.blocks.get(&block) else { return Ok(None) };
            let table = table.as_ref().map_err(|&why| Status::LocalMemory(why))?;
            let size = size_of::<Segment>() as u64;
            let segment = (|| {
                let start = offset.checked_add(self.next_row.checked_mul(size)?)?;
                let end = start.checked_add(size).filter(|&end| end <= table.len && self.next_row < count)?;
                Segment::read_from_bytes(table.shared()?.view(start.try_into().ok()?..end.try_into().ok()?)).ok()
            })();
            self.segments.push(segment.filter(|segment| segment.len > 0).ok_or(Status::OutOfRange)?);
            self.next_row += 1;
        }
        Ok(self.segments.last().copied())
    }

    fn take(&mut self, len: u64) -> Segment {
        let front = self.segments.last_mut().map(|segment| segment.split_off(len)).unwrap_or_default();
        self.segments.pop_if(|segment| segment.len == 0);
        (self.flying, self.touched) = (self.flying + 1, true);
        front
    }
}
