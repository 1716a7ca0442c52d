//! What waits to go out on a connection. Large bodies go from member memory to the socket,
//! by way of a [`Stage`] in a long run of them. Small things are gathered, to share a system call.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::net::{Shutdown, TcpStream};

use laneway_ipc::Region;
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};

use super::record::Bytes;
use super::stage::Stage;

/// A shorter body is copied, which costs less than an entry in the vector.
const GATHER_BELOW: usize = 1024;
const MAX_SLICES: usize = 64;
/// A connection gets a stage after this many bytes in large sends, and loses it after this many frames without one.
const LARGE: usize = 64 << 10;
const STAGED_RUN: usize = 16 << 20;
const QUIET_FRAMES: u32 = 16;
/// Of one flush: enough to fill and drain a stage with a whole window.
const STEPS: usize = 12;

#[derive(Debug)]
enum Piece {
    /// This many bytes of [`Outgoing::copied`].
    Copied(usize),
    InPlace(Bytes),
}

#[derive(Debug, Default)]
pub struct Outgoing {
    queue: VecDeque<Piece>,
    copied: Vec<u8>,
    /// How much of `copied` has gone.
    sent: usize,
    /// How many bytes have left the queue, and how many the peer has read.
    position: u64,
    taken: u64,
    stage: Option<Stage>,
    run: usize,
    frames: u32,
    /// Why sending stopped. It is reported once all that had arrived has been read.
    pub error: Option<Errno>,
}

impl Outgoing {
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.stage.as_ref().is_none_or(Stage::is_empty)
    }

    #[cfg(test)]
    pub fn is_staged(&self) -> bool {
        self.stage.is_some()
    }

    pub fn copy(&mut self, bytes: &[u8]) {
        self.copied.extend_from_slice(bytes);
        match self.queue.back_mut() {
            Some(Piece::Copied(len)) => *len += bytes.len(),
            _ => self.queue.push_back(Piece::Copied(bytes.len())),
        }
    }

    pub fn push(&mut self, bytes: Bytes, region: &Region) {
        if bytes.range.len() < GATHER_BELOW {
            self.copy(bytes.memory(region).view(bytes.range.clone()));
        } else {
            self.queue.push_back(Piece::InPlace(bytes));
        }
    }

    /// The peer has read the stream up to here.
    pub fn on_taken(&mut self, position: u64) {
        self.taken = position.min(self.position);
    }

    /// Call it for each frame. Heartbeats never stop, so their count tells when a run of large sends is over.
    pub fn on_frame(&mut self) {
        self.frames += 1;
        if self.frames >= QUIET_FRAMES && self.is_empty() {
            (self.stage, self.run, self.frames) = (None, 0, 0);
        }
    }

    /// Sends until the socket is full, or for a bounded time.
    pub fn flush(&mut self, stream: &TcpStream, region: &Region) {
        let mut result = Ok(true);
        for _ in 0..STEPS {
            if result != Ok(true) || self.is_empty() {
                break;
            }
            result = match self.stage.as_mut().filter(|stage| !stage.is_empty()) {
                Some(stage) => stage.drain(stream).map(|()| stage.is_empty()),
                None => self.send(stream, region),
            };
        }
        if let Err(error) = result
            && !matches!(error, Errno::AGAIN | Errno::INTR)
        {
            self.error.get_or_insert(error);
            self.stage = None;
            self.advance(usize::MAX);
            let _ = stream.shutdown(Shutdown::Both);
        }
    }

    /// Gives the front of the queue to the stage, and says so, or else to the socket.
    fn send(&mut self, stream: &TcpStream, region: &Region) -> Result<bool, Errno> {
        let mut slices = [IoSlice::new(&[]); MAX_SLICES];
        let (mut copied, mut len) = (&self.copied[self.sent..], 0);
        for (slice, piece) in slices.iter_mut().zip(&self.queue) {
            *slice = IoSlice::new(match piece {
                Piece::Copied(len) => copied.split_off(..*len).unwrap_or_default(),
                Piece::InPlace(bytes) => bytes.memory(region).view(bytes.range.clone()),
            });
            len += slice.len();
        }
        let slices = &slices[..self.queue.len().min(MAX_SLICES)];
        let staged = match self.stage.as_mut().filter(|_| len >= LARGE) {
            Some(stage) => stage.fill(slices, self.position, self.position - self.taken),
            None => Ok(0),
        };
        let sent = match staged {
            Ok(staged @ 1..) => staged,
            _ => sendmsg(stream, slices, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL)?,
        };
        self.advance(sent);
        self.position += sent as u64;
        // Some seccomp profiles forbid what a stage does.
        self.stage.take_if(|_| staged.is_err());
        if len >= LARGE {
            (self.run, self.frames) = (self.run + sent, 0);
            if self.run >= STAGED_RUN {
                (self.stage, self.run) = (self.stage.take().or_else(Stage::new), 0);
            }
        }
        Ok(matches!(staged, Ok(1..)))
    }

    fn advance(&mut self, mut sent: usize) {
        while let Some(piece) = self.queue.front_mut() {
            let (taken, left) = match piece {
                Piece::Copied(len) => {
                    let taken = sent.min(*len);
                    *len -= taken;
                    self.sent += taken;
                    (taken, *len)
                }
                Piece::InPlace(bytes) => (bytes.advance(sent), bytes.range.len()),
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
