//! The reads and writes that a member makes of one peer's exports.
//!
//! Transfers are cut into chunks in order of arrival. Each lane takes the next chunk whenever it has room, or as many
//! short ones as would make up one, so a faster lane takes more, and little is ever queued ahead of a call. A transfer
//! ends only when none of its chunks is in flight: each has completed, or its lane has been fenced.
//!
//! The chunks of a fenced lane go again, but only once the lane set is Up. By then the peer has fenced that lane too,
//! so no part of a write can land after the write has been reported. A chunk that was the first error on two lanes
//! would be so on every other, and fails its transfer.

mod key_cache;
mod lane_choice;
mod lane_flow;
mod segments;
mod state;
mod unflushed;

use std::collections::BTreeMap;
use std::time::Duration;

use laneway_ipc::bulk::{Direction, MAX_TRANSFERS, RegistrationError, Segment, Status, Token, Transfer, TransferId};
use laneway_ipc::descriptor::{Descriptor, LaneSetId};

use self::lane_choice::{LaneChoice, Verdict};
use self::lane_flow::{Flush, LaneFlow, Posted, total_len};
use self::segments::{Bounds, Next, SegmentCursor};
use self::state::{FIRST_NORMAL, FIRST_URGENT, Priority, QueuePosition, TransferState};
use self::unflushed::Unflushed;
use crate::blocks::Blocks;
use crate::env::{Env, GRACE, Reclaim};
use crate::frame::{Frame, KeyGrant, RemoteKey};
use crate::ids::{ConnectionId, LaneId, Lanes};
use crate::provider::{Chunk, Provider, Registration};

/// A lane looks past this many transfers that must wait. This also bounds the Resolves in flight on a lane.
const LOOKAHEAD: usize = 32;
/// The body of a call is urgent up to this size.
const URGENT_BODY: u64 = 4 << 20;
/// One step in this many goes to a transfer that is not urgent, if there is one.
const FAIR_SHARE: u64 = 4;
/// How long a transfer that no open lane can carry waits for another. A fault may have moved every lane to a far port,
/// from which they go back one at a time.
const WAIT_FOR_A_LANE: Duration = Duration::from_secs(15);

/// The most that one step may post to a lane.
#[derive(Clone, Copy)]
struct Room {
    /// This bounds one chunk too.
    bytes: u32,
    chunks: usize,
}

/// What came of an attempt to post a transfer's next chunk, unless the transfer ends.
enum Posting {
    /// It was posted, or the lane was found to be of no use to the transfer.
    Stepped,
    /// It waits for a block, a key, a registration or another lane.
    Waiting,
}

#[derive(Debug)]
pub(crate) struct Transfers {
    lane_set: LaneSetId,
    all: BTreeMap<TransferId, TransferState>,
    /// The transfers that have chunks left to cut.
    queue: BTreeMap<QueuePosition, TransferId>,
    arrivals: u64,
    /// By [`LaneId::index`].
    flows: Vec<LaneFlow>,
    /// As of the last [`Self::post_chunks`].
    open_lanes: Lanes,
    working_lanes: Lanes,
    awaits_a_lane: bool,
    /// Which of the working lanes was offered a chunk last.
    round_robin: usize,
    steps: u64,
}

impl Transfers {
    pub fn new(lane_set: LaneSetId, lanes: usize) -> Self {
        let flows = (0..lanes).map(|_| LaneFlow::default()).collect();
        Self {
            lane_set,
            all: BTreeMap::new(),
            queue: BTreeMap::new(),
            arrivals: 0,
            flows,
            open_lanes: Lanes::default(),
            working_lanes: Lanes::default(),
            awaits_a_lane: false,
            round_robin: 0,
            steps: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    #[inline]
    pub fn has_queued(&self) -> bool {
        !self.queue.is_empty()
    }

    #[inline]
    pub fn has_chunks_on(&self, lane: LaneId) -> bool {
        !self.flows[lane.index()].chunks.is_empty()
    }

    /// The length of the chunk that the lane will complete next.
    pub fn oldest_chunk_on(&self, lane: LaneId) -> u64 {
        self.flows[lane.index()].chunks.front().map_or(0, |posted| posted.segment.len)
    }

    /// Whether a call waits for a chunk on the lane, which is part of its body.
    pub fn has_body_on(&self, lane: LaneId) -> bool {
        let is_body = |posted: &Posted| self.all.get(&posted.id).is_some_and(|state| state.transfer.overflow);
        self.flows[lane.index()].chunks.iter().any(is_body)
    }

    /// Whether a transfer waits for a lane that may never come, and so must be looked at from time to time.
    pub fn awaits_a_lane(&self) -> bool {
        self.awaits_a_lane
    }

    #[inline]
    fn connection(&self, lane: LaneId) -> ConnectionId {
        ConnectionId { lane_set: self.lane_set, lane }
    }

    /// Fails if the member has broken the rules.
    pub fn add(&mut self, transfer: Transfer) -> Result<(), String> {
        if self.all.len() >= MAX_TRANSFERS || self.all.contains_key(&transfer.id) {
            return Err("it gave one peer too many transfers, or one transfer twice".into());
        }
        let segments = SegmentCursor::new(transfer.segments);
        let is_urgent = transfer.overflow && segments.reach() <= URGENT_BODY;
        let priority = if is_urgent { Priority::Urgent } else { Priority::Normal };
        self.arrivals += 1;
        let position = QueuePosition { priority, arrival: self.arrivals };
        self.queue.insert(position, transfer.id);
        let state = TransferState {
            transfer,
            position,
            segments,
            chunks_in_flight: 0,
            unflushed: Unflushed::default(),
            lanes: LaneChoice::default(),
            suspects: Vec::new(),
            touched: false,
            awaited_block: None,
            ending: None,
            reclaim_at: None,
        };
        self.all.insert(transfer.id, state);
        Ok(())
    }

    /// Ends a transfer for the member. Its chunks in flight get [`GRACE`] to complete.
    pub fn stop<P: Provider>(&mut self, id: TransferId, env: &mut Env<P>) {
        self.end(id, Status::Stopped, env);
        if let Some(state) = self.all.get_mut(&id)
            && state.reclaim_at.is_none()
        {
            let deadline = env.now + GRACE;
            state.reclaim_at = Some(deadline);
            env.reclaims.insert((deadline, Reclaim::Transfer(self.lane_set, id)));
        }
    }

    /// The lanes that must be fenced to end a stopped transfer.
    pub fn lanes_holding(&self, id: TransferId) -> Vec<LaneId> {
        if self.all.get(&id).is_none_or(|state| state.reclaim_at.is_none()) {
            return Vec::new();
        }
        let holds = |flow: &LaneFlow| flow.chunks.iter().any(|posted| posted.id == id);
        (0..).map(LaneId).zip(&self.flows).filter(|(_, flow)| holds(flow)).map(|(lane, _)| lane).collect()
    }

    /// A lane set that is being detached posts nothing more, and will be dropped with its transfers.
    pub fn stop_waiting_for_blocks(&mut self, blocks: &mut Blocks) {
        for state in self.all.values_mut() {
            state.stop_waiting_for_block(blocks);
        }
    }

    /// Cuts no more chunks, and reports the transfer if none is in flight. The first status that it is given stands.
    fn end<P: Provider>(&mut self, id: TransferId, status: Status, env: &mut Env<P>) {
        self.flush_all_lanes(id, env);
        let Some(state) = self.all.get_mut(&id) else { return };
        let status = *state.ending.get_or_insert(status);
        self.queue.remove(&state.position);
        state.stop_waiting_for_block(&mut env.blocks);
        if state.chunks_in_flight == 0 {
            if let Some(deadline) = state.reclaim_at {
                env.reclaims.remove(&(deadline, Reclaim::Transfer(self.lane_set, id)));
            }
            env.traffic.slot_overflows += u64::from(state.transfer.overflow && status == Status::Done);
            env.to_member.push(Descriptor::Ended { lane_set: self.lane_set, id, status, touched: state.touched });
            self.all.remove(&id);
        }
    }

    /// Gives chunks to the working lanes in turn, until none of them can take one.
    pub fn post_chunks<P: Provider>(&mut self, working: &[LaneId], open: Lanes, beside_calls: bool, env: &mut Env<P>) {
        self.open_lanes = open;
        self.working_lanes = working.iter().copied().collect();
        self.awaits_a_lane = false;
        let mut stalled = 0;
        while stalled < working.len() && !self.queue.is_empty() {
            self.round_robin = (self.round_robin + 1) % working.len();
            let stepped = self.offer(working[self.round_robin], beside_calls, env);
            stalled = if stepped { 0 } else { stalled + 1 };
        }
    }

    /// Lets one transfer take a step on this lane if the lane has room, and says whether one did.
    fn offer<P: Provider>(&mut self, lane: LaneId, beside_calls: bool, env: &mut Env<P>) -> bool {
        let limits = env.provider.flow_limits(self.connection(lane));
        let max_bytes = if beside_calls { limits.bytes_in_flight_beside_calls } else { limits.bytes_in_flight };
        let flow = &self.flows[lane.index()];
        if flow.bytes >= max_bytes || flow.chunks.len() >= limits.chunks_in_flight {
            return false;
        }
        // With room for two chunks, a lane does not stand still while one is acknowledged.
        let bytes = limits.chunk_bytes.min((max_bytes / 2).try_into().unwrap_or(u32::MAX));
        let room = Room { bytes, chunks: limits.chunks_in_flight - flow.chunks.len() };
        let stepped = (self.steps.is_multiple_of(FAIR_SHARE) && self.step(FIRST_NORMAL, lane, room, env))
            || self.step(FIRST_URGENT, lane, room, env);
        self.steps += u64::from(stepped);
        stepped
    }

    /// Posts chunks of the first transfer at or after `from` that need not wait, or ends that transfer.
    fn step<P: Provider>(&mut self, mut from: QueuePosition, lane: LaneId, room: Room, env: &mut Env<P>) -> bool {
        for _ in 0..LOOKAHEAD {
            let Some((&position, &id)) = self.queue.range(from..).next() else { break };
            match self.post_step(id, lane, room, env) {
                Ok(Posting::Waiting) => from = QueuePosition { arrival: position.arrival + 1, ..position },
                Ok(Posting::Stepped) => return true,
                Err(status) => {
                    self.end(id, status, env);
                    return true;
                }
            }
        }
        false
    }

    /// Checks a transfer's next bytes against both memories, and posts them. An error is the status that it ends with.
    fn post_step<P: Provider>(
        &mut self,
        id: TransferId,
        lane: LaneId,
        room: Room,
        env: &mut Env<P>,
    ) -> Result<Posting, Status> {
        let connection = self.connection(lane);
        let Some(state) = self.all.get_mut(&id) else { return Ok(Posting::Waiting) };
        let Transfer { token, direction, .. } = state.transfer;
        let Some(block) = env.blocks.get(state.transfer.block).map_err(Status::LocalMemory)? else {
            state.wait_for_block(state.transfer.block, &mut env.blocks);
            return Ok(Posting::Waiting);
        };
        let segment = match state.segments.peek(&env.blocks)? {
            Next::Segment(segment) => segment,
            Next::AwaitsBlock(table) => {
                state.wait_for_block(table, &mut env.blocks);
                return Ok(Posting::Waiting);
            }
            Next::Exhausted => return Ok(Posting::Waiting),
        };
        let reach = state.segments.reach();
        let fits = |start: u64, limit| start.checked_add(segment.len).is_some_and(|end| end <= limit);
        if !fits(segment.local, block.len) || !fits(segment.remote, reach) {
            return Err(Status::OutOfRange);
        }

        let distances = |lane: LaneId| {
            let ours = env.provider.distance(ConnectionId { lane, ..connection }, block);
            [ours, self.flows[lane.index()].keys.distance(token)]
        };
        match state.lanes.judge(lane, self.open_lanes, distances) {
            Verdict::Take => {}
            Verdict::Leave => return Ok(Posting::Waiting),
            Verdict::Unreachable { status, since } => {
                if env.now >= since + WAIT_FOR_A_LANE {
                    return Err(status);
                }
                self.awaits_a_lane = true;
                return Ok(Posting::Waiting);
            }
        }
        let Some(grant) = self.flows[lane.index()].keys.find(token, direction, reach, segment)? else {
            // A transfer of one chunk needs a key on one lane only.
            let is_one_chunk = reach - segment.remote <= room.bytes.into();
            let is_resolving = |lane: LaneId| self.flows[lane.index()].keys.is_resolving(token);
            if !is_one_chunk || !self.working_lanes.iter().any(is_resolving) {
                self.request_key(lane, token, segment.remote, env);
            }
            return Ok(Posting::Waiting);
        };
        if segment.len == 0 {
            return Err(Status::Done);
        }
        let registered = match env.provider.register(connection, block, segment.local) {
            Registration::Ready { range, .. } => range,
            Registration::Pending => return Ok(Posting::Waiting),
            Registration::Refused(RegistrationError::NO_PATH) => {
                state.lanes.on_refused(lane, Status::LocalMemory(RegistrationError::NO_PATH), env.now);
                return Ok(Posting::Stepped);
            }
            Registration::Refused(why) => return Err(Status::LocalMemory(why)),
        };

        // The segments that follow need none of those lookups, as long as the same key and registration hold them.
        let bounds = Bounds {
            local: registered.start..registered.end.min(block.len),
            remote: grant.start..grant.end.min(reach),
            bytes: room.bytes.into(),
            segments: room.chunks,
        };
        state.segments.take(&bounds, &env.blocks, &mut env.segments);
        let is_last = state.segments.is_exhausted();
        let base = grant.key.address.wrapping_sub(grant.start);
        env.chunks.extend(env.segments.iter().map(|&Segment { remote, local, len }| Chunk {
            direction,
            offset: local,
            len: u32::try_from(len).unwrap_or(room.bytes),
            remote: RemoteKey { address: base.wrapping_add(remote), ..grant.key },
            needs_flush: false,
        }));
        let flush = if direction == Direction::Write && grant.needs_flush { Flush::Later } else { Flush::Needless };
        let flow = &mut self.flows[lane.index()];
        flow.push(state, &env.segments, flush);
        if flush == Flush::Later
            && state.unflushed.on_writes(lane, &env.chunks, is_last)
            && let (Some(chunk), Some(posted)) = (env.chunks.last_mut(), flow.chunks.back_mut())
        {
            chunk.needs_flush = true;
            posted.flush = Flush::Included;
        }
        env.provider.transfer(connection, block, &env.chunks);
        env.segments.clear();
        env.chunks.clear();
        state.touched = true;
        if is_last {
            self.queue.remove(&state.position);
            if !state.unflushed.is_empty() {
                self.flush_all_lanes(id, env);
            }
        }
        Ok(Posting::Stepped)
    }

    fn flush_all_lanes<P: Provider>(&mut self, id: TransferId, env: &mut Env<P>) {
        let Some(state) = self.all.get_mut(&id).filter(|state| !state.unflushed.is_empty()) else { return };
        for (lane, flow) in (0..).map(LaneId).zip(&mut self.flows) {
            flow.flush(ConnectionId { lane_set: self.lane_set, lane }, state, env);
        }
    }

    fn request_key<P: Provider>(&mut self, lane: LaneId, token: Token, offset: u64, env: &mut Env<P>) {
        let keys = &mut self.flows[lane.index()].keys;
        if keys.resolves_in_flight() < LOOKAHEAD && !keys.is_resolving(token) {
            keys.on_resolve_sent(token);
            let frame = if keys.distance(token) > 0 {
                Frame::ResolveFar { token, offset }
            } else {
                Frame::Resolve { token, offset }
            };
            env.provider.send(self.connection(lane), &frame);
        }
    }

    pub fn on_transferred<P: Provider>(&mut self, lane: LaneId, chunks: usize, env: &mut Env<P>) {
        let connection = self.connection(lane);
        let mut left = chunks;
        while left > 0 {
            let flow = &mut self.flows[lane.index()];
            let Some(&Posted { id, flush, .. }) = flow.chunks.front() else { return };
            // Chunks that are alike are done with together, but each flush by itself.
            let most = if flush == Flush::Included { 1 } else { left };
            let mut count = flow.chunks.iter().take(most).take_while(|it| it.id == id && it.flush == flush).count();
            left -= count;
            let mut bytes: u64 = flow.chunks.range(..count).map(|posted| posted.segment.len).sum();
            flow.bytes -= bytes;
            let segments = flow.chunks.drain(..count).map(|posted| posted.segment);
            let Some(state) = self.all.get_mut(&id) else { continue };
            match flush {
                Flush::Needless => {}
                Flush::Later => {
                    state.unflushed.acknowledged(lane, &mut flow.spare).extend(segments);
                    continue;
                }
                Flush::Included => {
                    let mut flushed = state.unflushed.take_acknowledged(lane);
                    count += flushed.len();
                    bytes += total_len(&flushed);
                    if flushed.capacity() > flow.spare.capacity() {
                        flushed.clear();
                        flow.spare = flushed;
                    }
                }
            }
            drop(segments);
            let Transfer { token, direction, .. } = state.transfer;
            match direction {
                Direction::Read => env.traffic.bytes_read += bytes,
                Direction::Write => env.traffic.bytes_written += bytes,
            }
            state.chunks_in_flight -= count;
            if flow.keys.on_chunks_completed(token, count) {
                env.provider.send(connection, &Frame::Released { token });
            }
            if state.chunks_in_flight == 0 && (state.ending.is_some() || state.segments.is_exhausted()) {
                self.end(id, Status::Done, env);
            }
        }
    }

    /// The transfer ends with `status`, when the lane is fenced, if this chunk has failed a lane before.
    pub fn on_chunk_failed(&mut self, lane: LaneId, older: usize, status: Status) {
        let Some(&posted) = self.flows[lane.index()].chunks.get(older) else { return };
        let Some(state) = self.all.get_mut(&posted.id) else { return };
        if state.suspects.contains(&posted.identity()) {
            state.ending.get_or_insert(status);
            self.queue.remove(&state.position);
        } else {
            state.suspects.push(posted.identity());
        }
    }

    /// Nothing more may be posted to the lane.
    pub fn on_fencing(&mut self, lane: LaneId) {
        for state in self.all.values_mut() {
            state.unflushed.take_flush(lane);
        }
    }

    /// Forgets the lane's keys, and queues its chunks again. So it does the writes that no flush has answered for,
    /// since a device that fails can lose what it has acknowledged.
    pub fn on_fenced<P: Provider>(&mut self, lane: LaneId, env: &mut Env<P>) {
        let mut lost = Vec::new();
        for (&id, state) in &mut self.all {
            lost.extend(state.unflushed.take_acknowledged(lane).into_iter().map(|segment| (id, segment)));
        }
        let flow = std::mem::take(&mut self.flows[lane.index()]);
        // The oldest chunk in flight goes again first, so that a chunk which breaks lanes is soon known.
        lost.extend(flow.chunks.into_iter().rev().map(|posted| (posted.id, posted.segment)));
        for (id, segment) in lost {
            let Some(state) = self.all.get_mut(&id) else { continue };
            state.chunks_in_flight -= 1;
            if segment.len > 0 {
                state.segments.put_back(segment);
            }
            if let Some(status) = state.ending {
                self.end(id, status, env);
            } else {
                self.queue.insert(state.position, id);
            }
        }
    }

    /// The lanes may be on other ports now.
    pub fn on_up(&mut self) {
        for state in self.all.values_mut() {
            state.lanes = LaneChoice::default();
        }
    }

    pub fn on_grant(&mut self, lane: LaneId, grant: KeyGrant) {
        self.flows[lane.index()].keys.on_grant(grant);
    }

    /// Ends the transfers that can have asked for the key. Those further back in the queue will ask for themselves.
    pub fn on_refuse<P: Provider>(&mut self, lane: LaneId, token: Token, status: Status, env: &mut Env<P>) {
        self.flows[lane.index()].keys.on_refuse(token);
        let ahead = [FIRST_URGENT, FIRST_NORMAL].into_iter().flat_map(|from| self.queue.range(from..).take(LOOKAHEAD));
        let needs_key = |id: &TransferId| self.all.get(id).is_some_and(|state| state.transfer.token == token);
        let refused: Vec<_> = ahead.map(|(_, &id)| id).filter(needs_key).collect();
        for id in refused {
            match status {
                Status::RemoteMemory(RegistrationError::NO_PATH) => {
                    self.all.entry(id).and_modify(|state| state.lanes.on_refused(lane, status, env.now));
                }
                // Only the peer's agent speaks here, but a refusal must never pass for success.
                Status::Done => self.end(id, Status::Revoked, env),
                _ => self.end(id, status, env),
            }
        }
    }

    pub fn on_far(&mut self, lane: LaneId, token: Token, distance: u8) {
        self.flows[lane.index()].keys.on_far(token, distance);
    }

    pub fn on_revoke<P: Provider>(&mut self, lane: LaneId, token: Token, env: &mut Env<P>) {
        let connection = self.connection(lane);
        let flow = &mut self.flows[lane.index()];
        if flow.keys.is_in_use(token) {
            for state in self.all.values_mut().filter(|state| state.transfer.token == token) {
                flow.flush(connection, state, env);
            }
        }
        if self.flows[lane.index()].keys.on_revoke(token) {
            env.provider.send(self.connection(lane), &Frame::Released { token });
        }
    }
}
