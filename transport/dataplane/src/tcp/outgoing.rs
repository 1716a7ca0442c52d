//! What waits to go out on a connection. Large bodies go from member memory to the socket,
//! by way of a [`SpliceRing`] in a long run of them. Small things are gathered, to share a system call.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::net::{Shutdown, TcpStream};

use laneway_ipc::Region;
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};
use zerocopy::IntoBytes;

use super::record::{Kind, LONGEST_TABLE, MemoryRange, Record};
use super::splice_ring::SpliceRing;

/// A shorter body is copied, which costs less than an entry in the vector.
const GATHER_BELOW: usize = 1024;
const MAX_SLICES: usize = 2 * LONGEST_TABLE;
/// A connection gets a splice ring after this many bytes in large sends, and loses it after this many frames without
/// one.
const LARGE: usize = 64 << 10;
const SPLICE_AFTER: usize = 16 << 20;
const QUIET_FRAMES: u32 = 16;
/// The steps of one flush. They are enough to pass all the bytes in flight through a splice ring.
const STEPS: usize = 12;

#[derive(Debug)]
enum Part {
    /// This many bytes of [`Outgoing::copied`].
    Copied(usize),
    InPlace(MemoryRange),
}

#[derive(Debug, Default)]
pub struct Outgoing {
    queue: VecDeque<Part>,
    /// Whether the peer reads tables, and the bodies of the one that is being written.
    pub uses_tables: bool,
    table: Vec<MemoryRange>,
    copied: Vec<u8>,
    /// How much of `copied` has gone.
    sent: usize,
    /// How many bytes have left the queue, and how many the peer has read.
    position: u64,
    consumed: u64,
    ring: Option<SpliceRing>,
    /// The bytes of large sends in this run, and the frames since the last of them.
    run: usize,
    frames: u32,
    /// Why sending stopped. It is reported once all that had arrived has been read.
    pub error: Option<Errno>,
}

impl Outgoing {
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.table.is_empty() && self.ring.as_ref().is_none_or(SpliceRing::is_empty)
    }

    #[cfg(test)]
    pub fn is_splicing(&self) -> bool {
        self.ring.is_some()
    }

    pub fn copy(&mut self, bytes: &[u8]) {
        self.end_table();
        self.gather(bytes);
    }

    fn gather(&mut self, bytes: &[u8]) {
        self.copied.extend_from_slice(bytes);
        match self.queue.back_mut() {
            Some(Part::Copied(len)) => *len += bytes.len(),
            _ => self.queue.push_back(Part::Copied(bytes.len())),
        }
    }

    pub fn push(&mut self, record: Record, body: MemoryRange, region: &Region) {
        if body.range.len() < GATHER_BELOW {
            self.copy(record.as_bytes());
            self.gather(body.memory(region).view(body.range.clone()));
        } else if self.uses_tables {
            self.gather(record.for_table().as_bytes());
            self.table.push(body);
            if self.table.len() == LONGEST_TABLE {
                self.end_table();
            }
        } else {
            self.gather(record.as_bytes());
            self.queue.push_back(Part::InPlace(body));
        }
    }

    /// Those that will be read from member memory.
    pub fn bodies(&self) -> impl Iterator<Item = &MemoryRange> {
        let queued =
            self.queue.iter().filter_map(|part| if let Part::InPlace(body) = part { Some(body) } else { None });
        queued.chain(&self.table)
    }

    fn end_table(&mut self) {
        if !self.table.is_empty() {
            self.gather(Record::new(Kind::Bodies, 0, 0, 0).as_bytes());
            self.queue.extend(self.table.drain(..).map(Part::InPlace));
        }
    }

    /// The peer has read the stream up to here.
    pub fn on_consumed(&mut self, position: u64) {
        self.consumed = position.min(self.position);
    }

    /// Call it for each frame. Heartbeats never stop, so their count tells when a run of large sends is over.
    pub fn on_frame(&mut self) {
        self.frames += 1;
        if self.frames >= QUIET_FRAMES && self.is_empty() {
            self.ring = None;
            self.run = 0;
            self.frames = 0;
        }
    }

    /// Sends until the socket is full, or for a bounded time.
    pub fn flush(&mut self, stream: &TcpStream, region: &Region) {
        self.end_table();
        let mut result = Ok(true);
        for _ in 0..STEPS {
            if result != Ok(true) || self.is_empty() {
                break;
            }
            result = match self.ring.as_mut().filter(|ring| !ring.is_empty()) {
                Some(ring) => ring.drain(stream).map(|()| ring.is_empty()),
                None => self.send(stream, region),
            };
        }
        if let Err(error) = result
            && !matches!(error, Errno::AGAIN | Errno::INTR)
        {
            self.error.get_or_insert(error);
            self.ring = None;
            self.advance(usize::MAX);
            let _ = stream.shutdown(Shutdown::Both);
        }
    }

    /// Gives the front of the queue to the splice ring, and says so, or else to the socket.
    fn send(&mut self, stream: &TcpStream, region: &Region) -> Result<bool, Errno> {
        let mut slices = [IoSlice::new(&[]); MAX_SLICES];
        let mut copied = &self.copied[self.sent..];
        let mut len = 0;
        for (slice, part) in slices.iter_mut().zip(&self.queue) {
            *slice = IoSlice::new(match part {
                Part::Copied(len) => copied.split_off(..*len).unwrap_or_default(),
                Part::InPlace(bytes) => bytes.memory(region).view(bytes.range.clone()),
            });
            len += slice.len();
        }
        let slices = &slices[..self.queue.len().min(MAX_SLICES)];
        let spliced = match self.ring.as_mut().filter(|_| len >= LARGE) {
            Some(ring) => ring.fill(slices, self.position, self.position - self.consumed),
            None => Ok(0),
        };
        let sent = match spliced {
            Ok(spliced @ 1..) => spliced,
            _ => sendmsg(stream, slices, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL)?,
        };
        self.advance(sent);
        self.position += sent as u64;
        // Some seccomp profiles forbid splicing.
        if spliced.is_err() {
            self.ring = None;
        }
        if len >= LARGE {
            self.run += sent;
            self.frames = 0;
            if self.run >= SPLICE_AFTER {
                self.ring = self.ring.take().or_else(SpliceRing::new);
                self.run = 0;
            }
        }
        Ok(matches!(spliced, Ok(1..)))
    }

    fn advance(&mut self, mut sent: usize) {
        while let Some(part) = self.queue.front_mut() {
            let (taken, left) = match part {
                Part::Copied(len) => {
                    let taken = sent.min(*len);
                    *len -= taken;
                    self.sent += taken;
                    (taken, *len)
                }
                Part::InPlace(bytes) => (bytes.advance(sent), bytes.range.len()),
            };
            if left > 0 {
                break;
            }
            sent -= taken;
            self.queue.pop_front();
        }
        if self.sent * 2 >= self.copied.len() {
            self.copied.drain(..std::mem::take(&mut self.sent));
        }
    }
}
