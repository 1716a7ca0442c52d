//! Why a session ends.

use std::io;

use laneway_ipc::message::Refusal;

#[derive(Debug)]
pub enum Ending {
    /// The member has closed its socket, or its process has ended.
    Left,
    /// The membership is over, and the member is told why.
    Refused(Refusal, String),
    /// The agent cannot go on with this socket. The member may attach again.
    Dropped(String),
}

impl From<io::Error> for Ending {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::*;
        match error.kind() {
            UnexpectedEof | BrokenPipe | ConnectionReset => Self::Left,
            InvalidData => Self::cut_off(error),
            _ => Self::Dropped(error.to_string()),
        }
    }
}

impl Ending {
    /// The member has broken the protocol.
    pub fn cut_off(why: impl std::fmt::Display) -> Self {
        Self::Refused(Refusal::Unsupported, format!("the agent cut this member off: {why}"))
    }
}
