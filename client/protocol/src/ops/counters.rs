//! How many of the program's operations have ended, by kind.

use laneway_ipc::bulk::Direction;

use crate::{Error, ErrorKind};

#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub calls: u64,
    pub sends: u64,
    pub reads: u64,
    pub writes: u64,
    /// Those of failed transfers too.
    pub bytes_read: u64,
    pub bytes_written: u64,
    pub failures: u64,
    pub timeouts: u64,
}

/// What the program asked for. Unlike an operation's kind, it stays the same from layer to layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Call,
    Send,
    Receive,
    Transfer(Direction),
    Revoke,
    FindPeer,
    Wait,
    /// A call of the library's own, which the program never sees.
    Stage,
}

impl Verb {
    pub fn name(self) -> &'static str {
        match self {
            Self::Call => "call",
            Self::Send => "send",
            Self::Receive => "recv",
            Self::Transfer(Direction::Read) => "read",
            Self::Transfer(Direction::Write) => "write",
            Self::Revoke => "revoke",
            Self::FindPeer => "peer",
            Self::Wait => "wait",
            Self::Stage => "stage",
        }
    }
}

impl Counters {
    #[inline]
    pub(super) fn count(&mut self, verb: Verb, bytes: u64, error: Option<&Error>) {
        let succeeded = match verb {
            Verb::Call => &mut self.calls,
            Verb::Send => &mut self.sends,
            Verb::Transfer(Direction::Read) => {
                self.bytes_read += bytes;
                &mut self.reads
            }
            Verb::Transfer(Direction::Write) => {
                self.bytes_written += bytes;
                &mut self.writes
            }
            _ => return,
        };
        match error {
            None => *succeeded += 1,
            Some(error) => {
                self.failures += 1;
                self.timeouts += u64::from(error.kind == ErrorKind::Timeout);
            }
        }
    }
}
