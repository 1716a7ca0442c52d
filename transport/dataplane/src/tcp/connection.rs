//! One connection, and what each record that arrives on it means.
//!
//! The peer answers reads and writes in order, so the oldest chunk is the one that an
//! answer is for. Large bodies go from the socket into member memory directly.

use std::collections::VecDeque;
use std::io::{self, IoSliceMut};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use laneway_engine::Fault;
use laneway_engine::frame::{Frame, MAX_FRAME};
use laneway_engine::provider::{Chunk, Outcome, Write};
use laneway_ipc::bulk::Direction;
use laneway_ipc::{Block, Region};
use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

use super::outgoing::Outgoing;
use super::record::{Kind, LONGEST_TABLE, MemoryRange, Record};
use crate::key_table::KeyTable;

/// The most reads of one socket, and the bytes after which they stop, before the next has its turn.
const READS: usize = 16;
const READ_BYTES: u64 = 1 << 20;
/// What one read takes from a socket besides the bodies that are arriving, and so copies twice.
const READ_AHEAD: usize = 32 << 10;
/// Behind a table's bodies there is mostly another table.
const READ_AHEAD_OF_TABLE: usize = 4 << 10;
/// Without tables only a header tells where the next body goes, so a run of short chunks would cost a read each.
const READ_AHEAD_OF_SHORT: usize = 128 << 10;
const SHORT_CHUNK: u32 = 64 << 10;
/// The peer is told how much has been read each time that has grown by this.
const REPORT_CONSUMED_EVERY: u64 = 512 << 10;

/// A record whose header has arrived.
#[derive(Debug)]
struct IncomingBody {
    rest: MemoryRange,
    /// What to report when it is all there. With none, it is a write to acknowledge.
    outcome: Option<Outcome>,
}

#[derive(Debug)]
pub struct Connection {
    stream: TcpStream,
    region: Arc<Region>,
    outgoing: Outgoing,
    /// In the order in which their bytes come.
    incoming: VecDeque<IncomingBody>,
    /// Those are of a table that has not ended, so more headers come first.
    is_in_table: bool,
    /// The start of a header or frame that the last read cut.
    carried: Vec<u8>,
    /// How many bytes have been read, and of how many the peer has been told.
    consumed: u64,
    reported: u64,
    /// What suits the last body whose header has come.
    read_ahead: usize,
    /// Our chunks, oldest first: where a read goes, or `None` for a write.
    chunks: VecDeque<Option<MemoryRange>>,
    pub(super) keys: KeyTable,
}

fn peer_fault(what: &str) -> Fault {
    Fault::transient(format!("the other end {what}"))
}

impl Connection {
    pub fn new(stream: TcpStream, region: Arc<Region>) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;

        // A fence resets the connection: the other end hears at once, and nothing lingers.
        rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?;
        Ok(Self {
            stream,
            region,
            outgoing: Outgoing::default(),
            incoming: VecDeque::new(),
            is_in_table: false,
            carried: Vec::new(),
            consumed: 0,
            reported: 0,
            read_ahead: READ_AHEAD,
            chunks: VecDeque::new(),
            keys: KeyTable::default(),
        })
    }

    pub(super) fn set_protocol_version(&mut self, version: u16) {
        self.outgoing.uses_tables = version >= 2;
    }

    pub(super) fn write(&mut self, Write { offset, len, immediate }: Write) {
        let body = MemoryRange::in_region(offset..offset + len as usize);
        self.outgoing.push(Record::new(Kind::Message, offset as u64, len, immediate), body, &self.region);
    }

    #[expect(clippy::cast_possible_truncation, reason = "a frame is short")]
    pub(super) fn send(&mut self, frame: &Frame) {
        self.outgoing.on_frame();
        let mut buffer = [0; MAX_FRAME];
        let bytes = frame.encode(&mut buffer);
        self.outgoing.copy(Record::new(Kind::Frame, 0, bytes.len() as u32, 0).as_bytes());
        self.outgoing.copy(bytes);
    }

    pub(super) fn transfer(&mut self, block: &Arc<Block>, Chunk { direction, offset, len, remote, .. }: Chunk) {
        let record = |kind| Record::new(kind, remote.address, len, remote.rkey);
        let bytes = MemoryRange::of(block, offset, len);
        match direction {
            Direction::Read => {
                self.outgoing.copy(record(Kind::Read).as_bytes());
                self.chunks.push_back(Some(bytes));
            }
            Direction::Write => {
                self.outgoing.push(record(Kind::Write), bytes, &self.region);
                self.chunks.push_back(None);
            }
        }
    }

    /// Fails if a body that was allowed by the key is still on its way. The connection must then be dropped at once.
    pub(super) fn release_key(&mut self, rkey: u32) -> Result<(), Fault> {
        self.keys.release(rkey);
        let mut bodies = self.incoming.iter().map(|body| &body.rest).chain(self.outgoing.bodies());
        match bodies.any(|body| body.rkey == Some(rkey)) {
            true => Err(peer_fault("gave back a key that it was using")),
            false => Ok(()),
        }
    }

    pub(super) fn chunks(&self) -> usize {
        self.chunks.len()
    }

    pub(super) fn has_output(&self) -> bool {
        !self.outgoing.is_empty()
    }

    /// False if more is left to send.
    pub(super) fn flush(&mut self) -> bool {
        self.outgoing.flush(&self.stream, &self.region);
        self.outgoing.is_empty()
    }

    /// The best size of buffer for the next [`Self::read`].
    pub(super) fn read_ahead(&self) -> usize {
        self.read_ahead.max(READ_AHEAD)
    }

    /// Reads a bounded amount, and reports every record that this completes. True if a body is still arriving, or
    /// there are reads or writes to answer.
    pub(super) fn read(&mut self, buffer: &mut [u8], mut report: impl FnMut(Outcome)) -> Result<bool, Fault> {
        let enough = self.consumed + READ_BYTES;
        for _ in 0..READS {
            let carried = self.carried.len();
            let ahead = if self.incoming.is_empty() { self.read_ahead() } else { self.read_ahead }.min(buffer.len());
            let buffer = &mut buffer[..ahead];
            buffer[..carried].copy_from_slice(&self.carried);
            let read = self.read_once(&mut buffer[carried..]);
            let read = match (read, self.outgoing.error) {
                (Err(Errno::AGAIN | Errno::INTR), _) => break,
                (Err(error), _) | (Ok(0), Some(error)) => {
                    return Err(Fault::transient(format!("the connection broke: {error}")));
                }
                (Ok(0), None) => return Err(peer_fault("closed the connection")),
                (Ok(read), _) => read,
            };
            self.consumed += read as u64;
            let mut unplaced = read;
            while let Some(body) = self.incoming.front_mut().filter(|_| !self.is_in_table && unplaced > 0) {
                unplaced -= body.rest.advance(unplaced);
                self.end_body_if_whole(&mut report);
            }
            let filled = carried + unplaced;
            let rest = self.parse(&buffer[..filled], &mut report)?;
            self.carried.clear();
            self.carried.extend_from_slice(rest);
            if filled < buffer.len() || self.consumed >= enough {
                break;
            }
        }
        let moving = !self.incoming.is_empty() || self.has_output();
        // Where it can, this shares a packet with an answer.
        let threshold = if self.has_output() { REPORT_CONSUMED_EVERY / 2 } else { REPORT_CONSUMED_EVERY };
        if self.consumed - self.reported >= threshold {
            self.reported = self.consumed;
            self.outgoing.copy(Record::new(Kind::Consumed, self.consumed, 0, 0).as_bytes());
        }
        Ok(moving)
    }

    /// Reads into the places of the bodies that are arriving, and then into `buffer`.
    fn read_once(&self, buffer: &mut [u8]) -> Result<usize, Errno> {
        if self.incoming.is_empty() || self.is_in_table {
            return rustix::io::read(&self.stream, buffer);
        }
        // Only the kernel touches these, so no harm comes of it if the peer has made them overlap.
        let places = self.incoming.iter().map(|body| body.rest.memory(&self.region).view_mut(body.rest.range.clone()));
        let mut slices = [(); LONGEST_TABLE + 1].map(|()| IoSliceMut::new(&mut []));
        for (slice, place) in slices.iter_mut().zip(places.chain([buffer])) {
            *slice = IoSliceMut::new(place);
        }
        rustix::io::readv(&self.stream, &mut slices[..=self.incoming.len()])
    }

    /// Says whether the first body was whole.
    fn end_body_if_whole(&mut self, report: &mut impl FnMut(Outcome)) -> bool {
        let Some(body) = self.incoming.pop_front_if(|body| body.rest.range.is_empty()) else { return false };
        match body.outcome {
            Some(outcome) => report(outcome),
            None => self.outgoing.copy(Record::new(Kind::Written, 0, 0, 0).as_bytes()),
        }
        true
    }

    /// Gives back the bytes that make no whole header or frame.
    fn parse<'a>(&mut self, mut bytes: &'a [u8], report: &mut impl FnMut(Outcome)) -> Result<&'a [u8], Fault> {
        loop {
            while let Some(IncomingBody { rest, .. }) = self.incoming.front_mut().filter(|_| !self.is_in_table) {
                let (body, after) = bytes.split_at(rest.range.len().min(bytes.len()));
                rest.memory(&self.region).write(rest.range.start, body);
                rest.advance(body.len());
                bytes = after;
                if !self.end_body_if_whole(report) {
                    return Ok(bytes);
                }
            }
            let Ok((record, after)) = Record::read_from_prefix(bytes) else { return Ok(bytes) };
            let may_come = match record.is_in_table() {
                true => self.incoming.len() < LONGEST_TABLE,
                false => self.is_in_table == (record.kind() == Some(Kind::Bodies)),
            };
            if !may_come {
                return Err(peer_fault("sent a malformed table"));
            }
            self.is_in_table = record.is_in_table();
            bytes = match record.kind() {
                Some(Kind::Frame) if record.len() as usize <= MAX_FRAME => {
                    let Some((frame, after)) = after.split_at_checked(record.len() as usize) else { return Ok(bytes) };
                    report(Outcome::Frame(Frame::decode(frame)?));
                    after
                }
                _ => {
                    self.begin(&record, report)?;
                    after
                }
            };
        }
    }

    fn begin(&mut self, record: &Record, report: &mut impl FnMut(Outcome)) -> Result<(), Fault> {
        let len = record.len();
        let transferred = Outcome::Transferred { chunks: 1 };
        let mut receive = |rest: MemoryRange, outcome| {
            self.read_ahead = match record.is_in_table() {
                true => READ_AHEAD_OF_TABLE,
                false if rest.block.is_some() && len <= SHORT_CHUNK => READ_AHEAD_OF_SHORT,
                false => READ_AHEAD,
            };
            self.incoming.push_back(IncomingBody { rest, outcome });
        };
        match record.kind() {
            Some(Kind::Message) => {
                let rest = in_inbox(&self.region, record).ok_or_else(|| peer_fault("wrote outside the inbox"))?;
                receive(rest, Some(Outcome::Written { immediate: record.word.get(), len }));
            }
            Some(Kind::Write) => receive(in_export(&self.keys, record, true)?, None),
            Some(Kind::Read) => {
                let bytes = in_export(&self.keys, record, false)?;
                self.outgoing.push(Record::new(Kind::Data, 0, len, 0), bytes, &self.region);
            }
            Some(kind @ (Kind::Data | Kind::Written)) => match (kind, self.chunks.pop_front()) {
                (Kind::Data, Some(Some(rest))) if rest.range.len() == len as usize => receive(rest, Some(transferred)),
                (Kind::Written, Some(None)) => report(transferred),
                _ => return Err(peer_fault("answered a chunk that was not asked for")),
            },
            Some(Kind::Consumed) => self.outgoing.on_consumed(record.address.get()),
            Some(Kind::Bodies) => {}
            Some(Kind::Frame) | None => return Err(peer_fault("sent a malformed record")),
        }
        Ok(())
    }
}

fn in_inbox(region: &Region, record: &Record) -> Option<MemoryRange> {
    let inbox = region.geometry.inbox();
    let start = inbox.start.checked_add(record.address.get().try_into().ok()?)?;
    let end = start.checked_add(record.len() as usize)?;
    (end <= inbox.end).then_some(MemoryRange::in_region(start..end))
}

fn in_export(keys: &KeyTable, record: &Record, write: bool) -> Result<MemoryRange, Fault> {
    let start = record.address.get();
    let len = record.len();
    let block = keys.check(record.word.get(), start, len, write);
    let block = block.ok_or_else(|| peer_fault("went beyond the rights of its key"))?;
    Ok(MemoryRange { rkey: Some(record.word.get()), ..MemoryRange::of(block, start, len) })
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use laneway_engine::frame::RemoteKey;
    use laneway_ipc::{BlockId, Cell, Geometry, Memory, SharedMemory, SlotIndex, SlotSizes};

    use super::*;

    const SIZES: SlotSizes = SlotSizes { request: 3 << 20, response: 64 };
    const GEOMETRY: Geometry = Geometry { slots: 6, outgoing: SIZES, incoming: SIZES };

    fn pair() -> (Connection, Connection) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let connection = |stream| Connection::new(stream, Arc::new(Region::create(GEOMETRY).unwrap().0)).unwrap();
        (
            connection(TcpStream::connect(listener.local_addr().unwrap()).unwrap()),
            connection(listener.accept().unwrap().0),
        )
    }

    #[test]
    fn writes_and_frames_arrive_whole_and_in_order_however_reads_cut_them() {
        let buffers = [size_of::<Record>() + MAX_FRAME + 1, 1000, 32 << 10];
        for (buffer, version) in buffers.into_iter().flat_map(|buffer| [(buffer, 1), (buffer, 2)]) {
            let (mut from, mut to) = pair();
            from.set_protocol_version(version);
            let mut expected = Vec::new();
            let mut bodies = Vec::new();
            for (slot, len) in (0..).map(SlotIndex).zip([0, 1, 1023, 1024, 3 << 20, 70_001]) {
                let body: Vec<u8> = (0..=250).cycle().skip(slot.index()).take(len as usize).collect();
                let offset = GEOMETRY.sent(Cell::Request(slot)).unwrap().start;
                from.region.memory.write(offset, &body);
                from.write(Write { offset, len, immediate: slot.0 });
                expected.push(Outcome::Written { immediate: slot.0, len });
                for call in 0..40 {
                    from.send(&Frame::Resume { slot, call });
                    expected.push(Outcome::Frame(Frame::Resume { slot, call }));
                }
                bodies.push((GEOMETRY.received(Cell::Request(slot)).unwrap().start, body));
            }
            let mut buffer = vec![0; buffer];
            let mut seen = Vec::new();
            while seen.len() < expected.len() {
                from.flush();
                to.read(&mut buffer, |outcome| seen.push(outcome)).unwrap();
            }
            assert_eq!(seen, expected);
            assert!(bodies.iter().all(|(start, body)| to.region.memory.view(*start..start + body.len()) == body));
        }
    }

    #[test]
    fn records_keep_their_bytes() {
        use Kind::*;
        for (kind, code) in [Message, Frame, Write, Written, Read, Data, Consumed, Bodies].into_iter().zip(1..) {
            assert_eq!(
                Record::new(kind, 7, 8, 9).as_bytes(),
                [code, 0, 0, 0, 8, 0, 0, 0, 7, 0, 0, 0, 0, 0, 0, 0, 9, 0, 0, 0]
            );
        }
    }

    #[test]
    fn a_write_outside_the_inbox_fails_the_connection() {
        for offset in [GEOMETRY.inbox().len() as u64 - 7, u64::MAX - 1] {
            let record = Record::new(Kind::Message, offset, 8, 0);
            let fault = pair().0.parse(record.as_bytes(), &mut |_| panic!("nothing may complete")).unwrap_err();
            assert!(fault.reason.contains("outside the inbox"));
        }
    }

    proptest::proptest! {
        #[test]
        fn any_records_are_placed_in_the_inbox_or_fail_the_connection(
            records in proptest::collection::vec((proptest::prop_oneof![0..10_u32, 256..266_u32], 0..80_u32, 0..65_u32, 0..4_u32, 0..100_usize), 1..8),
        ) {
            let sizes = SlotSizes { request: 64, response: 64 };
            let region = Arc::new(Region::create(Geometry { slots: 1, outgoing: sizes, incoming: sizes }).unwrap().0);
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let mut connection = Connection::new(TcpStream::connect(listener.local_addr().unwrap()).unwrap(), region.clone()).unwrap();
            let mut bytes = Vec::new();
            for (kind, len, bits, word, body) in records {
                let address = u64::MAX.checked_shr(bits).unwrap_or(0);
                bytes.extend([&kind.to_le_bytes()[..], &len.to_le_bytes(), &address.to_le_bytes(), &word.to_le_bytes()].concat());
                bytes.extend(vec![0xff; if body < 20 { body } else { len as usize }]);
            }
            let _ = connection.parse(&bytes, &mut |_| {});
            assert!(region.memory.view(region.geometry.outbox()).iter().all(|byte| *byte == 0));
        }
    }

    fn block(fill: u8) -> Arc<Block> {
        let memory = SharedMemory::create("test", 1 << 20).unwrap().0;
        memory.fill(0..1 << 20, |bytes| bytes.fill(fill));
        Arc::new(Block { id: BlockId(0), len: 1 << 20, memory: Memory::Shared(memory) })
    }

    /// Runs both connections until `from` has no chunk left, or `to` fails.
    fn exchange(from: &mut Connection, to: &mut Connection) -> Result<(), Fault> {
        let mut buffer = vec![0; 1000];
        while from.chunks() > 0 {
            from.flush();
            to.read(&mut buffer, |outcome| panic!("the owner saw {outcome:?}"))?;
            to.flush();
            from.read(&mut buffer, |outcome| assert_eq!(outcome, Outcome::Transferred { chunks: 1 })).unwrap();
        }
        Ok(())
    }

    #[test]
    fn chunks_move_exactly_their_ranges() {
        let (mut from, mut to) = pair();
        let mine = block(1);
        let theirs = block(2);
        let key = to.keys.grant(&theirs, 100..900_000, true);
        let at = |offset| RemoteKey { address: key.address + offset, ..key };
        from.transfer(
            &mine,
            Chunk { direction: Direction::Write, offset: 0, len: 300_000, remote: at(0), needs_flush: false },
        );
        from.transfer(
            &mine,
            Chunk { direction: Direction::Read, offset: 7, len: 5, remote: at(400_000), needs_flush: false },
        );
        exchange(&mut from, &mut to).unwrap();
        assert_eq!(mine.shared().unwrap().view(6..13), [1, 2, 2, 2, 2, 2, 1]);
        let theirs = theirs.shared().unwrap();
        assert_eq!((theirs.view(99..101), theirs.view(300_099..300_101)), (&[2, 1][..], &[1, 2][..]));
    }

    #[test]
    fn more_scattered_pages_than_a_table_holds_go_both_ways_at_once_with_or_without_tables() {
        const PAGES: u64 = 3 * LONGEST_TABLE as u64 + 5;
        const PAGE: u64 = 2048;
        for version in [1, 2] {
            let (mut from, mut to) = pair();
            from.set_protocol_version(version);
            to.set_protocol_version(version);
            let [mine, theirs] = [0, 1].map(|seed| {
                let block = block(0);
                block.shared().unwrap().fill(0..1 << 20, |bytes| fastrand::Rng::with_seed(seed).fill(bytes));
                block
            });
            let key = to.keys.grant(&theirs, 0..1 << 20, true);
            let pages = (0..2 * PAGES).map(|page| Chunk {
                direction: if page < PAGES { Direction::Write } else { Direction::Read },
                offset: page * PAGE,
                // Now and then one is too short for a table.
                len: if page % 90 == 89 { 100 } else { 2000 },
                remote: RemoteKey { address: page * 7 % (2 * PAGES) * PAGE, ..key },
                needs_flush: false,
            });
            pages.clone().for_each(|chunk| from.transfer(&mine, chunk));
            exchange(&mut from, &mut to).unwrap();
            for Chunk { offset, len, remote, .. } in pages {
                let [ours, others] = [(&mine, offset), (&theirs, remote.address)].map(|(block, at)| {
                    block.shared().unwrap().view(MemoryRange::of(block, at, len + 8).range).split_at(len as usize)
                });
                assert!(ours.0 == others.0 && ours.1 != others.1, "at {offset}");
            }
        }
    }

    #[test]
    fn a_table_that_is_too_long_or_has_another_record_in_it_fails_the_connection() {
        let entry = Record::new(Kind::Message, 0, 8, 0).for_table();
        let frame = Record::new(Kind::Frame, 0, 1, 0);
        let bodies = Record::new(Kind::Bodies, 0, 0, 0);
        for bytes in [
            entry.as_bytes().repeat(LONGEST_TABLE + 1),
            [entry.as_bytes(), frame.as_bytes()].concat(),
            bodies.as_bytes().into(),
        ] {
            let fault = pair().0.parse(&bytes, &mut |_| panic!("nothing may complete")).unwrap_err();
            assert!(fault.reason.contains("malformed table"), "{fault}");
        }
    }

    #[test]
    fn a_long_run_is_spliced_and_keeps_its_bytes_though_the_reader_lags_and_the_source_is_refilled() {
        let (mut from, mut to) = pair();
        let mine = block(0);
        let theirs = block(0);
        let key = to.keys.grant(&theirs, 0..1 << 20, true);
        let mut buffer = vec![0; 1000];
        let source = mine.shared().unwrap();
        let mut lens = (0..).map(|step| 100_000 + step * 7919 % 100_000);
        for round in 0..60_u8 {
            let chunks = [0, 1, 2, 3, 4].map(|index| (index * 200_000, lens.next().unwrap()));
            // Each goes several times, which is more than the splice ring holds. Only the last time has the right
            // bytes.
            for byte in [!round, !round, !round, round] {
                source.fill(0..1 << 20, |bytes| bytes.fill(byte));
                for (offset, len) in chunks {
                    let remote = RemoteKey { address: key.address + offset, ..key };
                    from.transfer(
                        &mine,
                        Chunk { direction: Direction::Write, offset, len, remote, needs_flush: false },
                    );
                }
                while !from.flush() {
                    to.read(&mut buffer, drop).unwrap();
                }
            }
            source.fill(0..1 << 20, |bytes| bytes.fill(!round));
            exchange(&mut from, &mut to).unwrap();
            for MemoryRange { range, .. } in chunks.map(|(offset, len)| MemoryRange::of(&theirs, offset, len)) {
                assert!(theirs.shared().unwrap().view(range).iter().all(|&byte| byte == round), "round {round}");
            }
        }
        assert!(from.outgoing.is_splicing());
        for _ in 0..100 {
            from.send(&Frame::Ping);
            from.flush();
        }
        assert!(!from.outgoing.is_splicing());
    }

    #[test]
    fn a_key_cannot_be_given_back_while_a_body_that_it_allowed_is_on_its_way() {
        for kind in [Kind::Write, Kind::Read] {
            let mut owner = pair().0;
            let [used, unused] = [(); 2].map(|()| owner.keys.grant(&block(2), 0..5000, true).rkey);
            owner.parse(Record::new(kind, 0, 5000, used).as_bytes(), &mut drop).unwrap();
            assert!(owner.release_key(unused).is_ok() && owner.release_key(used).is_err());
        }
    }

    #[test]
    fn a_chunk_beyond_its_keys_rights_fails_the_connection_and_touches_nothing() {
        for (writable, offset, closed) in
            [(false, 0, false), (true, 93, false), (true, u64::MAX, false), (true, 0, true)]
        {
            let (mut from, mut to) = pair();
            let theirs = block(2);
            let key = to.keys.grant(&theirs, 100..200, writable);
            if closed {
                to.keys.release(key.rkey);
            }
            let remote = RemoteKey { address: key.address.wrapping_add(offset), ..key };
            from.transfer(
                &block(1),
                Chunk { direction: Direction::Write, offset: 0, len: 8, remote, needs_flush: false },
            );
            assert!(exchange(&mut from, &mut to).is_err());
            assert_eq!(theirs.shared().unwrap().view(0..300), [2; 300]);
        }
    }
}
