//! The `Local` provider: both members are this agent's, so the sending member's worker copies
//! from the one's memory to the other's.
//!
//! The two ends may have different workers. They share one lock, which is held for a batch of
//! copies, so taking it to cut the connection is the whole fence.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::sync::{Arc, Mutex};

use laneway_engine::frame::{Frame, RemoteKey};
use laneway_engine::provider::{Chunk, Completion, FlowLimits, Outcome, Provider, Registration, ResourceCounts, Write};
use laneway_engine::{ConnectionId, Fault};
use laneway_ipc::bulk::{Direction, RegistrationError};
use laneway_ipc::{Block, BlockId, Region};

use crate::key_table::KeyTable;
use crate::sync::lock;

/// A call can wait behind all the bytes in flight, which a core copies in about a tenth of a millisecond.
const FLOW_LIMITS: FlowLimits = FlowLimits {
    chunk_bytes: 1 << 20,
    bytes_in_flight: 2 << 20,
    bytes_in_flight_beside_calls: 1 << 20,
    chunks_in_flight: 256,
};

/// What has arrived for one member, on any of its connections.
struct Arrivals {
    /// With the serial number of the connection, since a lane may have a new one by the time that they are read.
    queue: Mutex<Vec<(ConnectionId, u64, Outcome)>>,
    any: AtomicBool,
    armed: AtomicBool,
    wake: Box<dyn Fn() + Send + Sync>,
}

struct Reader {
    arrivals: Arc<Arrivals>,
    id: ConnectionId,
    serial: u64,
}

struct End {
    region: Arc<Region>,
    keys: KeyTable,
    /// Set once a worker has this end. What comes before that waits in `early`.
    reader: Option<Reader>,
    early: Vec<Outcome>,
}

impl End {
    fn deliver(&mut self, outcomes: impl Iterator<Item = Outcome>) {
        let Some(Reader { arrivals, id, serial }) = &self.reader else {
            self.early.extend(outcomes);
            return;
        };
        lock(&arrivals.queue).extend(outcomes.map(|outcome| (*id, *serial, outcome)));
        arrivals.any.store(true, Ordering::SeqCst);
        if arrivals.armed.load(Ordering::SeqCst) && arrivals.armed.swap(false, Ordering::Relaxed) {
            (arrivals.wake)();
        }
    }
}

/// One end of a pair. Dropping it cuts the pair, and tells the other end.
pub struct Connection {
    /// An end that has been dropped is `None`.
    ends: Arc<Mutex<[Option<End>; 2]>>,
    side: usize,
}

impl Connection {
    pub fn pair(regions: [Arc<Region>; 2]) -> [Self; 2] {
        let end = |region| Some(End { region, keys: KeyTable::default(), reader: None, early: Vec::new() });
        let ends = Arc::new(Mutex::new(regions.map(end)));
        [0, 1].map(|side| Self { ends: ends.clone(), side })
    }

    fn with_own<T>(&self, step: impl FnOnce(&mut End) -> T) -> T {
        step(lock(&self.ends)[self.side].as_mut().expect("an end lasts as long as its connection"))
    }

    /// Does one batch of the work, in order, and tells how many chunks it held. Nothing moves once the other end
    /// has gone.
    fn run_batch(&self, work: &mut VecDeque<Work>, arrived: &mut Vec<Outcome>) -> Result<usize, Fault> {
        let mut ends = lock(&self.ends);
        let mut batch = work.drain(..batch_len(work));
        let Ok([Some(ours), Some(theirs)]) = ends.get_disjoint_mut([self.side, 1 - self.side]) else { return Ok(0) };
        let mut chunks = 0;
        let result = batch.try_for_each(|work| {
            match work {
                Work::Frame(frame) => arrived.push(Outcome::Frame(*frame)),
                Work::Write(Write { offset, len, immediate }) => {
                    let inbox = theirs.region.geometry.inbox();
                    let range = offset..offset + len as usize;
                    if range.end > inbox.len() {
                        return Err(Fault::permanent("a write lay outside the other end's inbox"));
                    }
                    theirs.region.memory.copy_from(inbox.start + offset, &ours.region.memory, range);
                    arrived.push(Outcome::Written { immediate, len });
                }
                Work::Chunk(block, chunk) => {
                    copy(&block, chunk, &theirs.keys).ok_or_else(|| Fault::transient("a key was refused"))?;
                    chunks += 1;
                }
            }
            Ok(())
        });
        if !arrived.is_empty() {
            theirs.deliver(arrived.drain(..));
        }
        result.map(|()| chunks)
    }
}

fn copy(block: &Block, Chunk { direction, offset, len, remote, .. }: Chunk, keys: &KeyTable) -> Option<()> {
    let exported = keys.check(remote.rkey, remote.address, len, direction == Direction::Write)?;
    let ours = (block.shared()?, offset);
    let theirs = (exported.shared()?, remote.address);
    let ((from, start), (to, at)) = if direction == Direction::Write { (ours, theirs) } else { (theirs, ours) };
    let start = usize::try_from(start).ok()?;
    to.copy_from(at.try_into().ok()?, from, start..start + len as usize);
    Some(())
}

impl Drop for Connection {
    fn drop(&mut self) {
        let mut ends = lock(&self.ends);
        ends[self.side] = None;
        if let Some(other) = &mut ends[1 - self.side] {
            other.deliver([Outcome::Failed(Fault::transient("the other end closed the connection"))].into_iter());
        }
    }
}

enum Work {
    Write(Write),
    Frame(Box<Frame>),
    Chunk(Arc<Block>, Chunk),
}

/// How much of the work to do at once, so that full slots keep neither worker from its other members.
fn batch_len(work: &VecDeque<Work>) -> usize {
    let mut bytes = 0;
    let ends_the_batch = |work: &Work| {
        if let Work::Write(Write { len, .. }) | Work::Chunk(_, Chunk { len, .. }) = work {
            bytes += u64::from(*len);
        }
        bytes >= FLOW_LIMITS.bytes_in_flight
    };
    work.iter().position(ends_the_batch).map_or(work.len(), |last| last + 1)
}

struct Entry {
    connection: Connection,
    serial: u64,
    posted: VecDeque<Work>,
}

pub(crate) struct LocalProvider {
    entries: BTreeMap<ConnectionId, Entry>,
    serials: u64,
    unflushed: Vec<ConnectionId>,
    arrivals: Arc<Arrivals>,
    pending: Vec<Completion>,
    /// These two are empty between calls, and are kept for their allocations.
    outgoing: Vec<Outcome>,
    incoming: Vec<(ConnectionId, u64, Outcome)>,
}

impl LocalProvider {
    /// `wake` must have the worker poll. It is called on other workers too.
    pub fn new(wake: Box<dyn Fn() + Send + Sync>) -> Self {
        let arrivals =
            Arrivals { queue: Mutex::default(), any: AtomicBool::new(false), armed: AtomicBool::new(false), wake };
        Self {
            entries: BTreeMap::new(),
            serials: 0,
            unflushed: Vec::new(),
            arrivals: Arc::new(arrivals),
            pending: Vec::new(),
            outgoing: Vec::new(),
            incoming: Vec::new(),
        }
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty() || !self.unflushed.is_empty()
    }

    pub fn has_unflushed(&self) -> bool {
        !self.unflushed.is_empty()
    }

    /// Whether a poll has anything to do.
    pub fn has_news(&self) -> bool {
        !self.pending.is_empty() || self.arrivals.any.load(Ordering::Relaxed)
    }

    /// Asks for the next arrival to wake the worker. A poll must follow.
    pub fn arm(&self) {
        if !self.entries.is_empty() {
            self.arrivals.armed.store(true, Ordering::SeqCst);
            fence(Ordering::SeqCst);
        }
    }

    fn post(&mut self, id: ConnectionId, work: Work) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        if entry.posted.is_empty() {
            self.unflushed.push(id);
        }
        entry.posted.push_back(work);
    }
}

impl Provider for LocalProvider {
    type Connection = Connection;

    fn add(&mut self, id: ConnectionId, connection: Connection) -> RemoteKey {
        self.serials += 1;
        connection.with_own(|end| {
            end.reader = Some(Reader { arrivals: self.arrivals.clone(), id, serial: self.serials });
            self.pending.extend(end.early.drain(..).map(|outcome| Completion { connection: id, outcome }));
        });
        self.entries.insert(id, Entry { connection, serial: self.serials, posted: VecDeque::new() });
        RemoteKey::default()
    }

    fn set_remote_inbox(&mut self, _: ConnectionId, _: RemoteKey) {}

    #[inline(never)]
    fn write(&mut self, id: ConnectionId, write: Write) {
        self.post(id, Work::Write(write));
    }

    fn send(&mut self, id: ConnectionId, frame: &Frame) {
        self.post(id, Work::Frame(Box::new(*frame)));
    }

    fn flow_limits(&self, _: ConnectionId) -> FlowLimits {
        FLOW_LIMITS
    }

    fn register(&mut self, _: ConnectionId, block: &Arc<Block>, _: u64) -> Registration {
        Registration::if_mapped(block)
    }

    fn deregister(&mut self, _: BlockId) {}

    fn transfer(&mut self, id: ConnectionId, block: &Arc<Block>, chunks: &[Chunk]) {
        for &chunk in chunks {
            self.post(id, Work::Chunk(block.clone(), chunk));
        }
    }

    fn grant_key(
        &mut self,
        id: ConnectionId,
        block: &Arc<Block>,
        range: Range<u64>,
        writable: bool,
    ) -> Result<Option<RemoteKey>, RegistrationError> {
        Ok(self.entries.get(&id).map(|entry| entry.connection.with_own(|end| end.keys.grant(block, range, writable))))
    }

    /// The other end gives its keys back as soon as its worker runs, so force is never worth a mechanism.
    fn invalidate_key(&mut self, _: ConnectionId, _: u32) -> bool {
        false
    }

    fn release_key(&mut self, id: ConnectionId, rkey: u32) {
        if let Some(entry) = self.entries.get(&id) {
            entry.connection.with_own(|end| end.keys.release(rkey));
        }
    }

    fn resource_counts(&self) -> ResourceCounts {
        ResourceCounts::default()
    }

    fn flush(&mut self) {
        self.unflushed.retain(|&connection| {
            let Some(entry) = self.entries.get_mut(&connection) else { return false };
            let outcome = match entry.connection.run_batch(&mut entry.posted, &mut self.outgoing) {
                Ok(0) => return !entry.posted.is_empty(),
                Ok(chunks) => Outcome::Transferred { chunks },
                Err(fault) => {
                    self.entries.remove(&connection);
                    Outcome::Failed(fault)
                }
            };
            self.pending.push(Completion { connection, outcome });
            self.entries.get(&connection).is_some_and(|entry| !entry.posted.is_empty())
        });
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) {
        if !self.pending.is_empty() {
            completions.append(&mut self.pending);
        }
        if self.arrivals.any.load(Ordering::Relaxed) && self.arrivals.any.swap(false, Ordering::Acquire) {
            std::mem::swap(&mut self.incoming, &mut lock(&self.arrivals.queue));
            for (connection, serial, outcome) in self.incoming.drain(..) {
                if self.entries.get(&connection).is_some_and(|entry| entry.serial == serial) {
                    completions.push(Completion { connection, outcome });
                }
            }
        }
    }

    fn fence(&mut self, id: ConnectionId) {
        self.entries.remove(&id);
        self.pending.push(Completion { connection: id, outcome: Outcome::Fenced });
    }
}

#[cfg(test)]
mod tests {
    use laneway_engine::LaneId;
    use laneway_ipc::descriptor::LaneSetId;
    use laneway_ipc::{Geometry, Memory, SharedMemory, SlotSizes};

    use super::*;

    const ID: ConnectionId = ConnectionId { lane_set: LaneSetId(0), lane: LaneId(0) };

    fn connected() -> [LocalProvider; 2] {
        let sizes = SlotSizes { request: 64, response: 64 };
        let region = || Arc::new(Region::create(Geometry { slots: 1, outgoing: sizes, incoming: sizes }).unwrap().0);
        Connection::pair([region(), region()]).map(|connection| {
            let mut provider = LocalProvider::new(Box::new(|| {}));
            provider.add(ID, connection);
            provider
        })
    }

    fn block(fill: u8) -> Arc<Block> {
        let memory = SharedMemory::create("test", 4096).unwrap().0;
        memory.write(0, &[fill; 4096]);
        Arc::new(Block { id: BlockId(0), len: 4096, memory: Memory::Shared(memory) })
    }

    fn outcomes(provider: &mut LocalProvider) -> Vec<Outcome> {
        let mut completions = Vec::new();
        provider.flush();
        provider.poll(&mut completions);
        completions.into_iter().map(|completion| completion.outcome).collect()
    }

    #[test]
    fn a_chunk_moves_only_within_its_keys_rights_and_never_after_the_owners_fence() {
        for (writable, len, fenced) in [(true, 8, false), (false, 8, false), (true, 9, false), (true, 8, true)] {
            let [mut user, mut owner] = connected();
            let theirs = block(2);
            let remote = owner.grant_key(ID, &theirs, 100..108, writable).unwrap().unwrap();
            user.transfer(
                ID,
                &block(1),
                &[Chunk { direction: Direction::Write, offset: 0, len, remote, needs_flush: false }],
            );
            if fenced {
                owner.fence(ID);
            }
            let outcomes = outcomes(&mut user);
            let allowed = (writable, len, fenced) == (true, 8, false);
            let written = theirs.shared().unwrap().view(0..4096).iter().filter(|&&byte| byte == 1).count();
            assert_eq!(written, if allowed { 8 } else { 0 });
            assert_eq!(matches!(outcomes[..], [Outcome::Failed(_)]), !allowed, "{outcomes:?}");
        }
    }

    #[test]
    fn what_an_old_connection_brought_is_not_taken_for_its_successors() {
        let [mut one, mut other] = connected();
        one.send(ID, &Frame::Ping);
        one.flush();
        let region = other.entries[&ID].connection.with_own(|end| end.region.clone());
        other.fence(ID);
        let [successor, _far] = Connection::pair([region.clone(), region]);
        other.add(ID, successor);
        assert_eq!(outcomes(&mut other), [Outcome::Fenced]);
    }

    #[test]
    fn a_dma_buf_is_refused() {
        let memory = Memory::DmaBuf(SharedMemory::create("test", 4096).unwrap().1);
        let gpu = Arc::new(Block { id: BlockId(0), len: 4096, memory });
        assert_eq!(connected()[0].register(ID, &gpu, 0), Registration::Refused(RegistrationError::DmaBuf));
    }
}
