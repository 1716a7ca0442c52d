//! The program's reads and writes.
//!
//! Each is cut into pieces. A piece that lanes reach at both ends is one transfer of the agent's. Memory of ours that
//! they cannot reach goes through a bounce buffer, and an export that they cannot reach is staged by its owner's
//! library. Several pieces are in progress at once, so that the copies overlap with the wire.
//!
//! An operation that is aborted waits only for what can touch its memory: the agent's transfers, and the copy under
//! way. Its other pieces go on without it, until the owner has their staging buffers back.

mod flows;
mod op;
mod piece;
mod spec;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use laneway_ipc::bulk::Status;
use laneway_ipc::message::Incarnation;
use slotmap::SlotMap;

use self::flows::{FlowKey, Flows};
use self::op::TransferOp;
use self::piece::{Piece, Step};
use self::spec::{Group, Route, out_of_range};
pub use self::spec::{Notify, RangeSpec, TransferSpec};
use crate::copy::{Copied, Holder};
use crate::memory::{Body, LocalMemory};
use crate::ops::{Completion, OpKind, Output, Verb};
use crate::rma::{EndedTransfer, status};
use crate::rpc::{Below, CallSpec, Payload, Purpose, Rpc};
use crate::staged::wire::{self, MOST_RANGES, Refusal};
use crate::{Error, ErrorKind, Micros, NEVER, OpId, PieceId};

/// A handle can arrive before the news of its owner, but not by this long.
const UNKNOWN_OWNER: Micros = 5_000_000;
/// So that the table of a bounced piece's segments stays small beside its bytes.
const MOST_BOUNCED_SEGMENTS: usize = 4096;

/// A call of the library's own.
enum OwnCall {
    Stage(PieceId),
    /// The release of a write, which ends the piece.
    Commit(PieceId),
    /// A release that nothing waits for.
    Release,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum End {
    Ours,
    Owners,
}

#[derive(Default)]
pub(crate) struct Transfers {
    ops: BTreeMap<OpId, TransferOp>,
    pieces: SlotMap<PieceId, Piece>,
    flows: Flows,
    /// By `user_data`.
    calls: BTreeMap<u64, OwnCall>,
    last_call: u64,
    /// Where the present lanes to an owner have been seen not to reach a dma-buf.
    no_dma_buf: BTreeSet<(Incarnation, End)>,
}

fn owner_gone() -> Error {
    Error::peer_gone("the owner of that export")
}

impl Transfers {
    pub fn bounce_bytes(&self) -> usize {
        self.flows.bounce_bytes()
    }

    /// For when an owner has become known, has new lanes, or has gone.
    pub fn on_peer_changed(&mut self, owner: Incarnation) {
        self.flows.wake(owner);
        for end in [End::Ours, End::Owners] {
            self.no_dma_buf.remove(&(owner, end));
        }
    }

    /// Starts a read or write of the memory that `op` holds.
    pub fn start(&mut self, op: OpId, spec: TransferSpec, rpc: &mut Rpc, below: &mut Below) {
        let TransferSpec { subject, groups, probe, farthest, bytes, notify } = spec;
        let base = &mut *below.base;
        if let Some(state) = base.ops.get_mut(op) {
            state.kind = OpKind::Transfer { owner: subject.owner };
            state.bytes_total = bytes;
        }
        match base.roster.key_of(subject.owner) {
            Some(key) => base.roster.note_use(key, below.now, &mut base.agent),
            None => base.ops.check_at(op, below.now + UNKNOWN_OWNER),
        }
        let (first, after_probe) = match probe {
            Some(probe) => (vec![probe], groups),
            None => (groups, Vec::new()),
        };
        let state =
            TransferOp { subject, queues: Default::default(), after_probe, pieces: BTreeSet::new(), farthest, notify };
        self.ops.insert(op, state);
        self.enqueue(op, first, rpc, below);
    }

    /// Starts the groups that need no copy, and has the others wait for their turn.
    fn enqueue(&mut self, op: OpId, groups: Vec<Group>, rpc: &mut Rpc, below: &mut Below) {
        for mut group in groups {
            let (Some(state), Some(memory)) = (self.ops.get_mut(&op), below.base.ops.usable_memory(op)) else { return };
            group.route = usable_route(group.route, state.subject.owner, memory, &self.no_dma_buf);
            if group.route.is_zero_copy() {
                loop {
                    self.start_piece(op, &mut group, below.base.limits.zero_copy_piece(), rpc, below);
                    if group.segments.is_empty() {
                        break;
                    }
                }
                continue;
            }
            if group.route.is_staged() && !state.subject.is_own {
                rpc.reserve_a_slot();
            }
            state.queues[usize::from(group.route.is_staged())].groups.push_back(group);
            state.join_flows(op, &mut self.flows);
        }
    }

    #[inline]
    pub fn can_pump(&self) -> bool {
        self.flows.has_changed()
    }

    /// Lets one flow go on as far as it may. False if none can.
    #[inline]
    pub fn pump(&mut self, rpc: &mut Rpc, below: &mut Below) -> bool {
        let Some(key) = self.flows.pop_changed() else { return false };
        while let Some((op, size)) = self.flows.next_turn(key, below.base.limits) {
            self.take_turn(op, key, size, rpc, below);
        }
        let roster = &below.base.roster;
        if roster.key_of(key.owner).is_some() || roster.is_gone(key.owner) {
            while let Some(piece) = self.flows.next_to_open(key) {
                self.stage(piece, rpc, below);
            }
        }
        self.flows.remove_if_idle(key);
        true
    }

    fn take_turn(&mut self, op: OpId, key: FlowKey, size: usize, rpc: &mut Rpc, below: &mut Below) {
        let (Some(state), Some(memory)) = (self.ops.get_mut(&op), below.base.ops.usable_memory(op)) else { return };
        let queue = &mut state.queues[usize::from(key.staged)];
        queue.place = None;
        let Some(mut group) = queue.groups.pop_front() else { return };
        if group.route != usable_route(group.route, key.owner, memory, &self.no_dma_buf) {
            state.join_flows(op, &mut self.flows);
            return self.enqueue(op, vec![group], rpc, below);
        }
        self.start_piece(op, &mut group, size, rpc, below);
        if let Some(state) = self.ops.get_mut(&op).filter(|_| below.base.ops.usable_memory(op).is_some()) {
            if !group.segments.is_empty() {
                state.queues[usize::from(key.staged)].groups.push_front(group);
            }
            state.join_flows(op, &mut self.flows);
        }
    }

    /// Cuts a piece of at most `size` bytes off a group, and takes its first step.
    fn start_piece(&mut self, op: OpId, group: &mut Group, size: usize, rpc: &mut Rpc, below: &mut Below) {
        let route = group.route;
        let most_segments = match route {
            Route { run: None, .. } => MOST_RANGES,
            Route { part: None, .. } => MOST_BOUNCED_SEGMENTS,
            _ => usize::MAX,
        };
        let (segments, len) = group.cut(size, most_segments);
        let Some(state) = self.ops.get_mut(&op).filter(|_| below.base.ops.usable_memory(op).is_some()) else { return };
        let piece = Piece {
            op,
            subject: state.subject,
            route,
            len,
            segments,
            reach: state.reach(),
            step: Step::CopyIn,
            bounce: None,
            staging: None,
        };
        if !route.is_zero_copy() {
            self.flows.add_piece(piece.flow(), piece.bounce_bytes());
        }
        let id = self.pieces.insert(piece);
        state.pieces.insert(id);
        self.begin(id, rpc, below);
    }

    /// Forgets a piece, and gives back its staging buffer if it still has one.
    fn remove_piece(&mut self, id: PieceId, rpc: &mut Rpc, below: &mut Below) -> Option<Piece> {
        self.release(id, false, rpc, below);
        let piece = self.pieces.remove(id)?;
        if !piece.route.is_zero_copy() {
            self.flows.remove_piece(piece.flow(), id, piece.bounce_bytes());
        }
        if let Some(state) = self.ops.get_mut(&piece.op) {
            state.pieces.remove(&id);
        }
        Some(piece)
    }

    fn end_piece(&mut self, id: PieceId, result: Result<(), Error>, rpc: &mut Rpc, below: &mut Below) {
        let Some(piece) = self.remove_piece(id, rpc, below) else { return };
        if let Some(state) = below.base.ops.get_mut(piece.op).filter(|state| state.pending_error.is_none()) {
            if let Err(error) = result {
                return self.abort(piece.op, error, rpc, below);
            }
            state.completion.bytes_moved += piece.len as u64;
            state.may_have_run |= piece.len > 0;
        }
        self.finish(piece.op, rpc, below);
    }

    /// Ends an operation if it has nothing left to do or to wait for.
    fn finish(&mut self, op: OpId, rpc: &mut Rpc, below: &mut Below) {
        let Some(transfer) = self.ops.get_mut(&op) else { return };
        if !transfer.pieces.is_empty() || transfer.has_queued() || is_being_copied(op, below) {
            return;
        }
        if !transfer.after_probe.is_empty() {
            transfer.farthest = None;
            let groups = std::mem::take(&mut transfer.after_probe);
            return self.enqueue(op, groups, rpc, below);
        }
        // With no state it has ended as Unfenced.
        let (Some(transfer), Some(state)) = (self.ops.remove(&op), below.base.ops.get_mut(op)) else { return };
        if let Some(error) = state.pending_error.take() {
            return below.base.ops.complete(op, Err(*error));
        }
        state.may_have_run = true;
        let Some(Notify { tag, body }) = transfer.notify else {
            return below.base.ops.complete(op, Ok(Output::Nothing));
        };
        // The operation goes on as the message to the export's owner.
        let spec = CallSpec { purpose: Purpose::Message { tag }, payload: Payload::Whole(body) };
        let owner = below.base.roster.key_of(transfer.subject.owner);
        if !owner.is_some_and(|owner| rpc.call(op, owner, spec, below)) {
            below.base.ops.complete(op, Err(owner_gone()));
        }
    }

    /// Stops an operation. It ends when nothing can touch its memory.
    pub fn abort(&mut self, op: OpId, mut error: Error, rpc: &mut Rpc, below: &mut Below) {
        let Some(transfer) = self.ops.get_mut(&op) else { return };
        transfer.leave_flows(&mut self.flows);
        let mut with_the_agent = BTreeSet::new();
        for id in std::mem::take(&mut transfer.pieces) {
            let piece = &self.pieces[id];
            match piece.step {
                Step::WaitToStage => _ = self.remove_piece(id, rpc, below),
                Step::Transfer(transfer) => {
                    below.rma.queue.stop(transfer, &mut below.base.agent);
                    with_the_agent.insert(id);
                }
                Step::Stage => error.may_have_run |= piece.is_write() && piece.is_inline(below.base.limits),
                Step::Release | Step::CopyOut => error.may_have_run = true,
                Step::CopyIn => {}
            }
        }
        let lent = !with_the_agent.is_empty() || is_being_copied(op, below);
        match self.ops.get_mut(&op) {
            Some(transfer) if lent => transfer.pieces = with_the_agent,
            _ => _ = self.ops.remove(&op),
        }
        below.base.ops.abort(op, error, lent, below.now);
    }

    /// For an operation that started before its export's owner was known.
    pub fn check_owner(&mut self, op: OpId, owner: Incarnation, rpc: &mut Rpc, below: &mut Below) {
        if below.base.roster.key_of(owner).is_some() {
            below.base.ops.check_at(op, NEVER);
        } else if !below.base.agent.is_connected() {
            below.base.ops.check_at(op, below.now + UNKNOWN_OWNER);
        } else {
            let message = format!(
                "the handle's owner, member {owner}, is no peer of ours: it has gone, or its role is not connected to ours"
            );
            self.abort(op, Error::new(ErrorKind::Revoked, message), rpc, below);
        }
    }
}

fn is_being_copied(op: OpId, below: &Below) -> bool {
    below.base.copies.under_way() == Some(Holder::Op(op))
}

/// Copies at each end that allows it, and whose dma-bufs the lanes are known not to reach.
fn usable_route(
    route: Route,
    owner: Incarnation,
    memory: &LocalMemory,
    no_dma_buf: &BTreeSet<(Incarnation, End)>,
) -> Route {
    let is_copied = |end, allowed| allowed && no_dma_buf.contains(&(owner, end));
    Route {
        run: route.run.filter(|run| !is_copied(End::Owners, run.can_be_staged)),
        part: route.part.filter(|&part| !is_copied(End::Ours, matches!(memory.parts()[part], LocalMemory::Either(..)))),
    }
}

/// Taking a piece from one [`Step`] to the next.
impl Transfers {
    fn begin(&mut self, id: PieceId, rpc: &mut Rpc, below: &mut Below) {
        let piece = &self.pieces[id];
        let base = &mut *below.base;
        if !piece.is_write() || piece.route.part.is_some() {
            return self.send(id, rpc, below);
        }
        match (piece.copy_in(id, &base.pool, base.limits), base.ops.usable_memory(piece.op)) {
            (Ok(copy), Some(memory)) => base.copies.push_or_run(copy, memory),
            (result, _) => self.end_piece(id, result.map(drop), rpc, below),
        }
    }

    pub fn on_copied(&mut self, id: PieceId, copied: Copied, rpc: &mut Rpc, below: &mut Below) {
        let Some(piece) = self.pieces.get_mut(id) else { return };
        if piece.step == Step::CopyIn && copied.result.is_ok() && is_wanted(piece, below) {
            piece.bounce = Some(copied.buffer);
            self.send(id, rpc, below);
        } else {
            self.end_piece(id, copied.result, rpc, below);
        }
    }

    /// For a piece whose bytes are ready at our end.
    fn send(&mut self, id: PieceId, rpc: &mut Rpc, below: &mut Below) {
        let piece = &mut self.pieces[id];
        if piece.route.is_staged() {
            piece.step = Step::WaitToStage;
            self.flows.wait_to_open(piece.flow(), id);
        } else {
            self.transfer(id, rpc, below);
        }
    }

    fn stage(&mut self, id: PieceId, rpc: &mut Rpc, below: &mut Below) {
        let piece = &mut self.pieces[id];
        let limits = below.base.limits;
        piece.step = Step::Stage;
        let with_data = if piece.is_inline(limits) { piece.bounce.take() } else { None };
        let body = with_data.unwrap_or_else(|| Body::Owned(piece.stage_request(limits)));
        self.call(OwnCall::Stage(id), id, body, rpc, below);
    }

    /// Gives the owner its staging buffer back, if the piece has one. `complete` says that its transfer has succeeded.
    fn release(&mut self, id: PieceId, complete: bool, rpc: &mut Rpc, below: &mut Below) {
        let Some(piece) = self.pieces.get_mut(id) else { return };
        let Some(buffer) = piece.staging.take() else { return };
        let call = if complete && piece.is_write() {
            OwnCall::Commit(id)
        } else {
            // The next `Stage` need not wait for the answer, since a release goes first.
            self.flows.on_closed(piece.flow());
            OwnCall::Release
        };
        self.call(call, id, wire::release(buffer, complete), rpc, below);
    }

    /// Such a call has no deadline and is never given up, since the owner holds a buffer until it has heard from us.
    fn call(&mut self, call: OwnCall, piece: PieceId, body: Body, rpc: &mut Rpc, below: &mut Below) {
        let purpose = if matches!(call, OwnCall::Stage(_)) { Purpose::Stage } else { Purpose::Release };
        self.last_call += 1;
        self.calls.insert(self.last_call, call);
        let op = below.base.ops.start(Verb::Stage, self.last_call, Duration::MAX, None, below.now);
        let owner = below.base.roster.key_of(self.pieces[piece].subject.owner);
        if !owner.is_some_and(|owner| rpc.call(op, owner, CallSpec { purpose, payload: Payload::Whole(body) }, below)) {
            below.base.ops.complete(op, Err(owner_gone()));
        }
    }

    pub fn on_answered(&mut self, completion: Completion, rpc: &mut Rpc, below: &mut Below) {
        let reply =
            completion.result.map(|output| if let Output::Reply(body, _) = output { body } else { Body::default() });
        match self.calls.remove(&completion.user_data) {
            Some(OwnCall::Stage(id)) => self.on_staged(id, reply, rpc, below),
            Some(OwnCall::Commit(id)) => {
                self.flows.on_closed(self.pieces[id].flow());
                let answer =
                    reply.and_then(|body| wire::parse_reply(&body).map_err(|why| self.refused(id, why, below)));
                self.end_piece(id, answer.map(drop), rpc, below);
            }
            Some(OwnCall::Release) | None => {}
        }
    }

    fn on_staged(&mut self, id: PieceId, reply: Result<Body, Error>, rpc: &mut Rpc, below: &mut Below) {
        let piece = &mut self.pieces[id];
        let is_inline = piece.is_inline(below.base.limits);
        let result = match reply.map(|body| (wire::parse_reply(&body), body)) {
            Ok((Ok(buffer), _)) if !is_inline => {
                piece.staging = Some(buffer);
                return self.transfer(id, rpc, below);
            }
            Ok((Err(Refusal::Busy), _)) if !is_inline && is_wanted(piece, below) => {
                self.flows.on_busy(piece.flow());
                return self.send(id, rpc, below);
            }
            Ok((Ok(_), _)) if piece.is_write() => Ok(None),
            Ok((Ok(_), body)) if body.len() == wire::REPLY_HEADER + piece.len => Ok(Some(body)),
            Ok((answer, _)) => Err(self.refused(id, answer.err().unwrap_or(Refusal::Unreadable), below)),
            Err(error) => Err(error),
        };
        self.flows.on_closed(self.pieces[id].flow());
        match result {
            Ok(Some(body)) => self.copy_out(id, body, wire::REPLY_HEADER, rpc, below),
            result => self.end_piece(id, result.map(drop), rpc, below),
        }
    }

    fn transfer(&mut self, id: PieceId, rpc: &mut Rpc, below: &mut Below) {
        let piece = &mut self.pieces[id];
        let base = &mut *below.base;
        let transfer = match base.ops.usable_memory(piece.op) {
            None => Err(Error::cancelled()),
            Some(_) if base.roster.is_gone(piece.subject.owner) => Err(owner_gone()),
            Some(memory) => piece.transfer(memory, &base.pool),
        };
        match transfer {
            Ok((target, buffers)) => {
                piece.step = Step::Transfer(below.rma.queue.start(Some(id), target, buffers, &mut base.agent));
            }
            Err(error) => self.end_piece(id, Err(error), rpc, below),
        }
    }

    pub fn on_transferred(&mut self, id: PieceId, ended: EndedTransfer, rpc: &mut Rpc, below: &mut Below) {
        let EndedTransfer { status, touched, memory, .. } = ended;
        let Some(piece) = self.pieces.get_mut(id) else { return };
        if let Some(state) = below.base.ops.get_mut(piece.op) {
            state.may_have_run |= touched;
        }
        if status != Status::Done || !is_wanted(piece, below) {
            drop(memory);
            if !self.reroute(id, status, rpc, below) {
                let result = self.to_result(id, status, below);
                self.end_piece(id, result, rpc, below);
            }
            return;
        }
        let ends_with_release = piece.is_write() && piece.staging.is_some();
        let needs_copy = !piece.is_write() && piece.route.part.is_none();
        piece.step = Step::Release;
        self.release(id, true, rpc, below);
        if needs_copy {
            self.copy_out(id, Body::Pooled(memory), 0, rpc, below);
        } else if !ends_with_release {
            drop(memory);
            self.end_piece(id, Ok(()), rpc, below);
        }
    }

    /// Starts a piece anew with a copy, if it has failed on a dma-buf that allows one.
    fn reroute(&mut self, id: PieceId, status: Status, rpc: &mut Rpc, below: &mut Below) -> bool {
        let end = match status {
            Status::LocalMemory(why) if why.is_out_of_reach() => End::Ours,
            Status::RemoteMemory(why) if why.is_out_of_reach() => End::Owners,
            _ => return false,
        };
        let Piece { op, route, subject, .. } = self.pieces[id];
        let Some(memory) = below.base.ops.usable_memory(op) else { return false };
        if route == usable_route(route, subject.owner, memory, &[(subject.owner, end)].into()) {
            return false;
        }
        self.no_dma_buf.insert((subject.owner, end));
        let segments = self.remove_piece(id, rpc, below).map(|piece| piece.segments).unwrap_or_default();
        self.enqueue(op, vec![Group { route, segments: segments.into() }], rpc, below);
        true
    }

    fn copy_out(&mut self, id: PieceId, buffer: Body, start: usize, rpc: &mut Rpc, below: &mut Below) {
        let piece = &mut self.pieces[id];
        piece.step = Step::CopyOut;
        match below.base.ops.usable_memory(piece.op).filter(|_| piece.len > 0) {
            Some(memory) => below.base.copies.push_or_run(piece.copy(id, buffer, start), memory),
            None => self.end_piece(id, Ok(()), rpc, below),
        }
    }

    fn to_result(&self, id: PieceId, status: Status, below: &Below) -> Result<(), Error> {
        let piece = &self.pieces[id];
        let owner = piece.subject.owner;
        match self.ops.get(&piece.op).and_then(|op| op.farthest) {
            Some((index, range)) if status == Status::OutOfRange => {
                let owner = status::name_of(owner, &below.base.roster);
                Err(out_of_range(index, range, &format!("goes beyond the end of {owner}'s export")))
            }
            _ => status::to_result(status, owner, &below.base.roster),
        }
    }

    fn refused(&self, id: PieceId, refusal: Refusal, below: &Below) -> Error {
        let owner = status::name_of(self.pieces[id].subject.owner, &below.base.roster);
        let unreadable =
            || Error::new(ErrorKind::Unsupported, format!("{owner} and this library disagree about a staged piece"));
        let status = match refusal {
            Refusal::Revoked => Status::Revoked,
            Refusal::OutOfRange => Status::OutOfRange,
            Refusal::ReadOnly => Status::ReadOnly,
            Refusal::NotForUs => Status::NotForUs,
            // A copy that has failed may have been done in part.
            Refusal::Failed(error) => {
                return Error::new(error.kind, format!("{owner} cannot stage its export: {error}")).ran(true);
            }
            Refusal::Busy | Refusal::Unreadable => return unreadable(),
        };
        self.to_result(id, status, below).err().unwrap_or_else(unreadable)
    }
}

fn is_wanted(piece: &Piece, below: &Below) -> bool {
    below.base.ops.usable_memory(piece.op).is_some()
}
