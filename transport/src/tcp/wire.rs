//! One connection: records out of the outbox, and into the inbox.
//!
//! A record is a [`Record`] header and its bytes. Large bodies go between the
//! socket and member memory directly; small ones are gathered, to share a system call.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::TcpStream;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use laneway_ipc::Region;
use rustix::io::Errno;
use rustix::net::{self, SendAncillaryBuffer, SendFlags};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::frame::{Frame, MAX_FRAME};
use crate::provider::{Fault, Outcome, Write};

/// A shorter write is copied, which costs less than an entry in the vector.
const GATHER_BELOW: usize = 1024;
const MAX_SLICES: usize = 64;
/// In place of an offset, it marks a frame.
const FRAME: u64 = u64::MAX;

#[derive(FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
struct Record {
    offset: U64,
    len: U32,
    immediate: U32,
}

#[derive(Debug)]
enum Piece {
    /// This many bytes of [`Wire::staged`].
    Staged(usize),
    Outbox(Range<usize>),
}

/// A write whose header has arrived.
#[derive(Debug)]
struct Landing {
    rest: Range<usize>,
    immediate: u32,
    len: u32,
}

#[derive(Debug)]
pub struct Wire {
    stream: TcpStream,
    region: Arc<Region>,
    queue: VecDeque<Piece>,
    staged: Vec<u8>,
    /// How much of `staged` has gone.
    staged_sent: usize,
    /// Why sending stopped. It is reported once all that had arrived has been read.
    send_error: Option<Errno>,
    landing: Option<Landing>,
    /// The start of a header or frame that the last read cut.
    carried: Vec<u8>,
}

impl Wire {
    pub fn new(stream: TcpStream, region: Arc<Region>) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        // A fence resets the connection: the other end hears at once, and nothing lingers.
        net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?;
        let (queue, staged, carried) = Default::default();
        Ok(Self { stream, region, queue, staged, staged_sent: 0, send_error: None, landing: None, carried })
    }

    fn stage(queue: &mut VecDeque<Piece>, staged: &mut Vec<u8>, bytes: &[u8]) {
        staged.extend_from_slice(bytes);
        match queue.back_mut() {
            Some(Piece::Staged(len)) => *len += bytes.len(),
            _ => queue.push_back(Piece::Staged(bytes.len())),
        }
    }

    pub(super) fn write(&mut self, Write { offset, len, immediate }: Write) {
        let record = Record { offset: (offset as u64).into(), len: len.into(), immediate: immediate.into() };
        Self::stage(&mut self.queue, &mut self.staged, record.as_bytes());
        let range = offset..offset + len as usize;
        if range.len() < GATHER_BELOW {
            Self::stage(&mut self.queue, &mut self.staged, self.region.memory.view(range));
        } else {
            self.queue.push_back(Piece::Outbox(range));
        }
    }

    #[expect(clippy::cast_possible_truncation, reason = "a frame is short")]
    pub(super) fn send(&mut self, frame: &Frame) {
        let mut buffer = [0; MAX_FRAME];
        let bytes = frame.encode(&mut buffer);
        let record = Record { offset: FRAME.into(), len: (bytes.len() as u32).into(), immediate: 0.into() };
        Self::stage(&mut self.queue, &mut self.staged, record.as_bytes());
        Self::stage(&mut self.queue, &mut self.staged, bytes);
    }

    /// Makes one system call. False if more is left to send.
    pub(super) fn flush(&mut self) -> bool {
        let mut slices = [IoSlice::new(&[]); MAX_SLICES];
        let mut staged = &self.staged[self.staged_sent..];
        for (slice, piece) in slices.iter_mut().zip(&self.queue) {
            *slice = IoSlice::new(match piece {
                Piece::Staged(len) => staged.split_off(..*len).unwrap_or_default(),
                Piece::Outbox(range) => self.region.memory.view(range.clone()),
            });
        }
        let slices = &slices[..self.queue.len().min(MAX_SLICES)];
        match net::sendmsg(&self.stream, slices, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL) {
            Ok(sent) => self.advance(sent),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(error) => {
                self.send_error.get_or_insert(error);
                self.advance(usize::MAX);
                let _ = self.stream.shutdown(std::net::Shutdown::Both);
            }
        }
        self.queue.is_empty()
    }

    fn advance(&mut self, mut sent: usize) {
        while let Some(piece) = self.queue.front_mut() {
            let (taken, left) = match piece {
                Piece::Staged(len) => {
                    let taken = sent.min(*len);
                    *len -= taken;
                    self.staged_sent += taken;
                    (taken, *len)
                }
                Piece::Outbox(range) => {
                    let taken = sent.min(range.len());
                    range.start += taken;
                    (taken, range.len())
                }
            };
            if left > 0 {
                break;
            }
            sent -= taken;
            self.queue.pop_front();
        }
        if self.staged_sent * 2 >= self.staged.len() {
            self.staged.drain(..std::mem::take(&mut self.staged_sent));
        }
    }

    /// Makes one system call, and reports every record that it completes.
    pub(super) fn read(&mut self, buffer: &mut [u8], mut report: impl FnMut(Outcome)) -> Result<(), Fault> {
        let carried = self.carried.len();
        buffer[..carried].copy_from_slice(&self.carried);
        let direct = self.landing.as_ref().map_or(0..0, |landing| landing.rest.clone());
        let read = self.region.memory.fill(direct.clone(), |inbox| {
            rustix::io::readv(&self.stream, &mut [IoSliceMut::new(inbox), IoSliceMut::new(&mut buffer[carried..])])
        });
        let read = match (read, self.send_error) {
            (Err(Errno::AGAIN | Errno::INTR), _) => return Ok(()),
            (Err(error), _) | (Ok(0), Some(error)) => {
                return Err(Fault::passing(format!("the connection broke: {error}")));
            }
            (Ok(0), None) => return Err(Fault::passing("the other end closed the connection")),
            (Ok(read), _) => read,
        };
        let placed = read.min(direct.len());
        if let Some(landing) = &mut self.landing {
            landing.rest.start += placed;
        }
        let rest = self.parse(&buffer[..carried + read - placed], &mut report)?;
        self.carried.clear();
        self.carried.extend_from_slice(rest);
        Ok(())
    }

    /// Gives back the bytes that make no whole header or frame.
    fn parse<'a>(&mut self, mut bytes: &'a [u8], report: &mut impl FnMut(Outcome)) -> Result<&'a [u8], Fault> {
        loop {
            if let Some(Landing { rest, immediate, len }) = &mut self.landing {
                let (body, after) = bytes.split_at(rest.len().min(bytes.len()));
                self.region.memory.write(rest.start, body);
                (rest.start, bytes) = (rest.start + body.len(), after);
                if rest.start < rest.end {
                    return Ok(bytes);
                }
                report(Outcome::Written { immediate: *immediate, len: *len });
                self.landing = None;
            }
            let Ok((record, after)) = Record::read_from_prefix(bytes) else { return Ok(bytes) };
            let len = record.len.get();
            if record.offset == FRAME && len as usize <= MAX_FRAME {
                let Some((frame, after)) = after.split_at_checked(len as usize) else { return Ok(bytes) };
                report(Outcome::Frame(Frame::decode(frame)?));
                bytes = after;
            } else {
                let rest =
                    self.place(&record).ok_or_else(|| Fault::passing("the other end wrote outside the inbox"))?;
                self.landing = Some(Landing { rest, immediate: record.immediate.get(), len });
                bytes = after;
            }
        }
    }

    fn place(&self, record: &Record) -> Option<Range<usize>> {
        let inbox = self.region.geometry.inbox();
        let start = inbox.start.checked_add(record.offset.get().try_into().ok()?)?;
        let end = start.checked_add(record.len.get() as usize)?;
        (end <= inbox.end).then_some(start..end)
    }
}

impl AsFd for Wire {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use laneway_ipc::{Cell, Geometry, SlotIndex, SlotSizes};

    use super::*;

    const SIZES: SlotSizes = SlotSizes { request: 3 << 20, response: 64 };
    const GEOMETRY: Geometry = Geometry { slots: 6, outgoing: SIZES, incoming: SIZES };

    fn pair() -> (Wire, Wire) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let wire = |stream| Wire::new(stream, Arc::new(Region::create(GEOMETRY).unwrap().0)).unwrap();
        (wire(TcpStream::connect(listener.local_addr().unwrap()).unwrap()), wire(listener.accept().unwrap().0))
    }

    #[test]
    fn writes_and_frames_arrive_whole_and_in_order_however_reads_cut_them() {
        for buffer in [size_of::<Record>() + MAX_FRAME + 1, 1000, 32 << 10] {
            let (mut from, mut to) = pair();
            let (mut expected, mut bodies) = (Vec::new(), Vec::new());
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
            let (mut buffer, mut seen) = (vec![0; buffer], Vec::new());
            while seen.len() < expected.len() {
                from.flush();
                to.read(&mut buffer, |outcome| seen.push(outcome)).unwrap();
            }
            assert_eq!(seen, expected);
            assert!(bodies.iter().all(|(start, body)| to.region.memory.view(*start..start + body.len()) == body));
        }
    }

    #[test]
    fn a_write_outside_the_inbox_fails_the_wire() {
        for offset in [GEOMETRY.inbox().len() as u64 - 7, u64::MAX - 1] {
            let record = Record { offset: offset.into(), len: 8.into(), immediate: 0.into() };
            let fault = pair().0.parse(record.as_bytes(), &mut |_| panic!("nothing may complete")).unwrap_err();
            assert!(fault.reason.contains("outside the inbox"));
        }
    }
}
