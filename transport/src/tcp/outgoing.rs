//! What waits to go out on a connection. Large bodies go from member memory to the
//! socket directly; small things are gathered, to share a system call.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::net::{Shutdown, TcpStream};

use laneway_ipc::Region;
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};

use super::record::Bytes;

/// A shorter body is copied, which costs less than an entry in the vector.
const GATHER_BELOW: usize = 1024;
const MAX_SLICES: usize = 64;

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
    /// Why sending stopped. It is reported once all that had arrived has been read.
    pub error: Option<Errno>,
}

impl Outgoing {
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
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

    /// Makes one system call.
    pub fn flush(&mut self, stream: &TcpStream, region: &Region) {
        let mut slices = [IoSlice::new(&[]); MAX_SLICES];
        let mut copied = &self.copied[self.sent..];
        for (slice, piece) in slices.iter_mut().zip(&self.queue) {
            *slice = IoSlice::new(match piece {
                Piece::Copied(len) => copied.split_off(..*len).unwrap_or_default(),
                Piece::InPlace(bytes) => bytes.memory(region).view(bytes.range.clone()),
            });
        }
        let slices = &slices[..self.queue.len().min(MAX_SLICES)];
        match sendmsg(stream, slices, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL) {
            Ok(sent) => self.advance(sent),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(error) => {
                self.error.get_or_insert(error);
                self.advance(usize::MAX);
                let _ = stream.shutdown(Shutdown::Both);
            }
        }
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
