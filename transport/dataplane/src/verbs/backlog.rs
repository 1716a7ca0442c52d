//! A connection's send requests in order: those that wait for room in the send queue, and what is due when each
//! completes.
//!
//! Requests complete in order, so counting them tells which have. Bulk requests
//! ask for a completion at the end of each run, and within a long one.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use laneway_engine::frame::{Frame, RemoteKey};
use laneway_engine::provider::Chunk;
use laneway_ipc::bulk::Direction;

use super::block_mr::BlockMr;
use super::memory_registration::Sge;
use super::memory_window::Binding;
use super::work_request::{Operation, SendRequest};

/// The most bytes of a run that go without a completion, and without a flush.
/// Both are well under the limit on bytes in flight, so that the lane is refilled before it empties.
const UNSIGNALLED_BYTES: u32 = 256 << 10;
const UNFLUSHED_BYTES: u32 = 1 << 20;

#[derive(Clone, Copy)]
enum Kind {
    Message,
    Frame,
    Chunk,
    /// A chunk that the flush behind it answers for.
    Unflushed,
    /// Reads the last byte of a run of chunks. That brings writes to memory, and shows that reads were whole.
    Flush {
        rkey: u32,
        chunks: u32,
        bytes: u32,
    },
    /// An empty read, for a fenced bind to wait on.
    Barrier,
    Bind,
    Invalidate,
}

/// Whether a request asks for a completion.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Signal {
    No,
    /// Unless one of its kind is pushed behind it.
    AtEndOfRun,
    Yes,
}

struct Waiting {
    request: SendRequest,
    kind: Kind,
    signal: Signal,
}

/// What a request needs of the buffer that it gets with its entry in the send queue.
pub(super) enum BufferUse<'a> {
    Frame(&'a Frame),
    OneByte,
}

/// What is due when a request has completed.
pub(super) enum OnCompletion {
    /// This request, and those behind it, are so many chunks, of which the first has this number. Each is reported.
    Chunks {
        count: u64,
        number: u64,
    },
    /// Report this many chunks. The request is for the chunk with this number.
    Flushed {
        chunks: u64,
        number: u64,
    },
    Acknowledged,
    Bound,
    Invalidated {
        rkey: u32,
    },
}

#[derive(Default)]
pub(super) struct Backlog {
    /// The first `posted` of these have been posted, which are fewer than half.
    waiting: Vec<Waiting>,
    posted: usize,
    /// For those that are frames.
    frames: VecDeque<Frame>,
    frames_posted: usize,
    /// Each with the count of requests up to and including its own.
    on_completion: VecDeque<(u64, OnCompletion)>,
    /// The MRs of the chunks, each with the count of requests up to the last that uses it.
    held: VecDeque<(u64, Arc<BlockMr>)>,
    pushed: u64,
    completed: u64,
    chunks_pushed: u64,
    chunks_reported: u64,
    unsignalled_bytes: u32,
    stopped: bool,
}

impl Backlog {
    /// Once the connection has stopped, nothing is kept.
    #[inline(always)]
    fn push(&mut self, kind: Kind, signal: Signal, operation: Operation, bytes: Sge) {
        self.pushed += 1;
        if !self.stopped {
            self.waiting.push_mut(Waiting { request: SendRequest::BLANK, kind, signal }).request.set(operation, bytes);
        }
    }

    /// For a request that ends the run of its kind, in place of the one before.
    fn push_to_run(&mut self, kind: Kind, operation: Operation) {
        self.continue_run(kind);
        self.push(kind, Signal::AtEndOfRun, operation, Sge::EMPTY);
    }

    fn continue_run(&mut self, kind: Kind) {
        let is_alike = |last: &&mut Waiting| mem::discriminant(&last.kind) == mem::discriminant(&kind);
        if let Some(Waiting { signal: signal @ Signal::AtEndOfRun, .. }) = self.waiting.last_mut().filter(is_alike) {
            *signal = Signal::No;
        }
    }

    fn last_kind(&self) -> Option<Kind> {
        self.waiting.last().map(|last| last.kind)
    }

    /// For the request that was just pushed.
    fn then(&mut self, action: OnCompletion) {
        self.on_completion.push_back((self.pushed, action));
    }

    #[inline]
    pub fn push_message(&mut self, bytes: Sge, to: RemoteKey, immediate: u32) {
        self.push(Kind::Message, Signal::No, Operation::WriteWithImmediate { to, immediate }, bytes);
    }

    pub fn push_frame(&mut self, frame: &Frame) {
        self.push(Kind::Frame, Signal::No, Operation::Send, Sge::EMPTY);
        self.frames.extend((!self.stopped).then_some(frame));
    }

    /// With `flush_reads`, a read is reported only when a flush has completed. False if a chunk leaves `block_mr`.
    #[must_use]
    pub fn push_chunks(&mut self, mut chunks: &[Chunk], block_mr: &Arc<BlockMr>, flush_reads: bool) -> bool {
        let needs_flush =
            |chunk: &Chunk| if chunk.direction == Direction::Read { flush_reads } else { chunk.needs_flush };
        let mut all_fit = true;
        while all_fit && let Some((first, rest)) = chunks.split_first() {
            (all_fit, chunks) = match chunks.iter().position(needs_flush).unwrap_or(chunks.len()) {
                0 => (self.push_with_flush(first, block_mr), rest),
                run => (self.push_run(&chunks[..run], block_mr), &chunks[run..]),
            };
        }
        match self.held.back_mut() {
            Some((last_use, held)) if Arc::ptr_eq(held, block_mr) => *last_use = self.pushed,
            _ => self.held.push_back((self.pushed, Arc::clone(block_mr))),
        }
        all_fit
    }

    /// For chunks that need no flush.
    fn push_run(&mut self, chunks: &[Chunk], block_mr: &BlockMr) -> bool {
        let count = chunks.len() as u64;
        self.on_completion.push_back((self.pushed + 1, OnCompletion::Chunks { count, number: self.chunks_pushed }));
        self.chunks_pushed += count;
        if !matches!(self.last_kind(), Some(Kind::Chunk)) {
            self.unsignalled_bytes = 0;
        }
        self.continue_run(Kind::Chunk);
        let mapped = block_mr.mr.is_mapped();
        for chunk in chunks {
            let Some(local) = block_mr.sge(chunk.offset, chunk.len.into()) else { return false };
            let unsignalled = self.unsignalled_bytes.saturating_add(chunk.len);
            let signal;
            (signal, self.unsignalled_bytes) =
                if unsignalled < UNSIGNALLED_BYTES { (Signal::No, unsignalled) } else { (Signal::Yes, 0) };
            self.push(Kind::Chunk, signal, operation(chunk, mapped), local);
        }
        if let Some(Waiting { signal: signal @ Signal::No, .. }) = self.waiting.last_mut() {
            *signal = Signal::AtEndOfRun;
        }
        true
    }

    fn push_with_flush(&mut self, chunk: &Chunk, block_mr: &BlockMr) -> bool {
        let Chunk { offset, len, remote, .. } = *chunk;
        let Some(local) = block_mr.sge(offset, len.into()) else { return false };
        let (chunks, bytes) = match self.last_kind() {
            Some(Kind::Flush { rkey, chunks, bytes }) if rkey == remote.rkey && bytes < UNFLUSHED_BYTES => {
                self.waiting.pop();
                self.on_completion.pop_back();
                self.pushed -= 1;
                (chunks + 1, bytes.saturating_add(len))
            }
            _ => (1, len),
        };
        self.push(Kind::Unflushed, Signal::No, operation(chunk, block_mr.mr.is_mapped()), local);
        self.then(OnCompletion::Flushed { chunks: 0, number: self.chunks_pushed });
        let last = RemoteKey { address: remote.address.wrapping_add(u64::from(len) - 1), ..remote };
        self.push_flush_of(chunks, bytes, last);
        true
    }

    /// A flush of earlier writes, which counts as a chunk.
    pub fn push_flush(&mut self, last: RemoteKey) {
        // No later chunk may take it for its own, since that chunk's transfer would then hold this one's up.
        self.push_flush_of(1, UNFLUSHED_BYTES, last);
    }

    fn push_flush_of(&mut self, chunks: u32, bytes: u32, last: RemoteKey) {
        self.push(Kind::Flush { rkey: last.rkey, chunks, bytes }, Signal::Yes, Operation::Read(last), Sge::EMPTY);
        self.then(OnCompletion::Flushed { chunks: chunks.into(), number: self.chunks_pushed });
        self.chunks_pushed += 1;
    }

    /// Has the completion of the frame that was just pushed reported.
    pub fn await_last_frame(&mut self) {
        if let Some(Waiting { kind: Kind::Frame, signal, .. }) = self.waiting.last_mut() {
            *signal = Signal::Yes;
            self.then(OnCompletion::Acknowledged);
        }
    }

    /// If the request that has `older` ones in flight ahead of it is a chunk's, how many unreported chunks precede that.
    pub fn chunks_ahead(&self, older: u16) -> Option<usize> {
        let request = self.completed + u64::from(older) + 1;
        let number = self.on_completion.iter().find_map(|(first, action)| match *action {
            OnCompletion::Chunks { count, number } => {
                request.checked_sub(*first).filter(|&behind| behind < count).map(|behind| number + behind)
            }
            OnCompletion::Flushed { number, .. } => (*first == request).then_some(number),
            _ => None,
        })?;
        (number - self.chunks_reported).try_into().ok()
    }

    /// A `fenced` bind starts only when nothing ahead of it can be sent again.
    pub fn push_bind(&mut self, binding: Binding, fenced: bool) {
        if fenced && !matches!(self.last_kind(), Some(Kind::Bind)) {
            self.push(Kind::Barrier, Signal::No, Operation::Read(RemoteKey::default()), Sge::EMPTY);
        }
        self.push_to_run(Kind::Bind, Operation::Bind { binding, fenced });
        self.then(OnCompletion::Bound);
    }

    pub fn push_invalidation(&mut self, rkey: u32) {
        self.push_to_run(Kind::Invalidate, Operation::Invalidate { rkey });
        self.then(OnCompletion::Invalidated { rkey });
    }

    #[inline]
    pub fn waiting(&self) -> usize {
        self.waiting.len() - self.posted
    }

    /// The first `count` requests. Each goes through `label` first, with whether somebody waits for its completion.
    /// [`Self::forget`] must follow.
    #[inline(always)]
    pub fn first(
        &mut self,
        count: usize,
        mut label: impl FnMut(&mut SendRequest, bool, Option<BufferUse>),
    ) -> impl Iterator<Item = &mut SendRequest> {
        let Self { waiting, posted, frames, frames_posted, .. } = self;
        let first = &mut waiting[*posted..][..count];
        for Waiting { request, kind, signal } in &mut *first {
            let buffer_use = match kind {
                Kind::Frame => {
                    *frames_posted += 1;
                    Some(BufferUse::Frame(&frames[*frames_posted - 1]))
                }
                Kind::Flush { .. } => Some(BufferUse::OneByte),
                _ => None,
            };
            label(request, *signal != Signal::No, buffer_use);
        }
        first.iter_mut().map(|waiting| &mut waiting.request)
    }

    /// For the requests that have been posted.
    #[inline]
    pub fn forget(&mut self, count: usize) {
        self.posted += count;
        if self.posted == self.waiting.len() {
            self.clear();
        } else {
            self.forget_some();
        }
    }

    #[inline(never)]
    fn forget_some(&mut self) {
        self.frames.drain(..mem::take(&mut self.frames_posted));
        if 2 * self.posted >= self.waiting.len() {
            self.waiting.drain(..mem::take(&mut self.posted));
        }
    }

    #[inline]
    fn clear(&mut self) {
        self.waiting.clear();
        self.frames.clear();
        (self.posted, self.frames_posted) = (0, 0);
    }

    pub fn complete(&mut self, requests: u16) {
        self.completed += u64::from(requests);
    }

    pub fn next_action(&mut self) -> Option<OnCompletion> {
        let (first, action) = self.on_completion.front_mut().filter(|(first, _)| *first <= self.completed)?;
        let completed = self.completed - *first + 1;
        let action = match action {
            _ if self.stopped => return None,
            OnCompletion::Chunks { count, number } if completed < *count => {
                let front = OnCompletion::Chunks { count: completed, number: *number };
                *first += completed;
                *count -= completed;
                *number += completed;
                front
            }
            _ => self.on_completion.pop_front()?.1,
        };
        if let OnCompletion::Chunks { count: chunks, .. } | OnCompletion::Flushed { chunks, .. } = action {
            self.chunks_reported += chunks;
        }
        Some(action)
    }

    /// An MR that no request uses any more.
    pub fn next_unused_mr(&mut self) -> Option<Arc<BlockMr>> {
        self.held.pop_front_if(|(count, _)| *count <= self.completed && !self.stopped).map(|(_, block_mr)| block_mr)
    }

    /// Bulk requests that have not completed.
    pub fn outstanding(&self) -> u64 {
        let requests = |(_, action): &(u64, OnCompletion)| match action {
            OnCompletion::Chunks { count, .. } => *count,
            OnCompletion::Acknowledged => 0,
            _ => 1,
        };
        self.on_completion.iter().map(requests).sum()
    }

    /// Nothing more is posted or due. The MRs stay held, since the device may still be using them.
    pub fn stop(&mut self) {
        self.stopped = true;
        self.clear();
    }
}

#[inline]
fn operation(chunk: &Chunk, mapped: bool) -> Operation {
    match chunk.direction {
        Direction::Read => Operation::Read(chunk.remote),
        Direction::Write => Operation::Write { to: chunk.remote, mapped },
    }
}
