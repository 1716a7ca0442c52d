//! The start of every cell, which one library writes and the other reads.

use laneway_ipc::HEADER_SIZE;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub(super) struct Header {
    pub call: U64,
    /// A [`Kind`].
    pub kind: U32,
    /// A request's operation, or a failure's code.
    pub code: U32,
    /// In a request: the caller has seen the end of every call below this id.
    pub floor: U64,
    /// In a request: the caller's clock when it was sent, and at its deadline.
    pub sent_at: U64,
    pub deadline: U64,
    /// Zero when written, and ignored when read.
    pub reserved: [u8; 24],
}

const _: () = assert!(size_of::<Header>() == HEADER_SIZE);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Request = 1,
    Reply = 2,
    /// The handler failed it. The body is text.
    Failed = 3,
    /// The handler dropped it.
    Dropped = 4,
    /// It ran, but its reply does not fit.
    TooLarge = 5,
    /// The caller cancelled it while it ran.
    Abandoned = 6,
    /// The answer to a resumed call that never arrived.
    Missing = 7,
    /// Its deadline passed, or it was cancelled, before it ran.
    Expired = 8,
    /// It did not run, because the callee takes no new calls.
    Draining = 9,
    /// It did not run, because the callee could not read it.
    Unreadable = 10,
}

impl Header {
    pub fn new(call: super::CallId, kind: Kind, code: u32) -> Self {
        Self { call: call.0.into(), kind: (kind as u32).into(), code: code.into(), ..Self::default() }
    }

    /// `None` for a kind that a later library added.
    pub fn kind(&self) -> Option<Kind> {
        use Kind::*;
        [Request, Reply, Failed, Dropped, TooLarge, Abandoned, Missing, Expired, Draining, Unreadable]
            .into_iter()
            .find(|&kind| kind as u32 == self.kind.get())
    }
}
