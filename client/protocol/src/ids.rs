//! The names by which one layer refers to what another owns.

use std::fmt;
use std::sync::Arc;

use laneway_ipc::message::{Identity, Incarnation};

slotmap::new_key_type! {
    /// An operation in progress. It names nothing once the operation has ended.
    pub struct OpId;
    /// A peer in the roster. It names nothing once the peer has gone.
    pub struct PeerKey;
    /// A piece of a read or write of this member's.
    pub struct PieceId;
}

/// Numbers the calls from one incarnation to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallId(pub u64);

/// A peer's key with its identity, which can still be shown after the peer has gone.
#[derive(Clone, Debug)]
pub struct PeerRef {
    pub key: PeerKey,
    pub identity: Arc<Identity>,
}

impl fmt::Display for PeerRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.identity.fmt(f)
    }
}

/// A peer that the program asks for, and that may not have joined yet.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PeerQuery {
    Rank { role: String, rank: u32 },
    Incarnation(Incarnation),
}
