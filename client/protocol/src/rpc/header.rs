//! The start of every cell, which one library writes and the other reads.

use laneway_ipc::HEADER_SIZE;
use laneway_ipc::bulk::Token;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::types::RemoteBody;
use crate::CallId;

#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub(super) struct Header {
    pub call: U64,
    /// A [`Kind`].
    pub kind: U32,
    /// A request's operation, a failure's code, the low bits of a message's number, the cause of backpressure, or how
    /// many of a pack's calls were started.
    pub code: U32,
    /// In a request: the caller has seen the end of every call below this id.
    pub floor: U64,
    /// In a request: the caller's clock when it was sent, and at its deadline.
    pub sent_at: U64,
    pub deadline: U64,
    /// A message's tag, or the call that a receipt is for.
    pub word: U64,
    /// If the length is not zero, the body is this export.
    pub remote_token: U64,
    pub remote_len: U64,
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
    /// It ran, but its reply is over the limit, or there was no memory for it.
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
    /// It did not run, because its body could not be fetched.
    Unfetched = 11,
    Message = 12,
    /// Takes the number of a message that was given up.
    Skip = 13,
    /// The reply to a call has been fetched, and need not be kept.
    Receipt = 14,
    /// Several messages, under one number.
    Batch = 15,
    /// From a receiver: why it takes no more messages, or that it takes them again. It only explains a timeout, so
    /// it needs no protocol version: a library that does not know it answers [`Self::Unreadable`], which is ignored.
    Backpressure = 16,
    /// A call to the library itself, about a piece of a staged export. Only a library that knows it gives such handles.
    Staged = 17,
    /// Several small requests. A library that does not know it answers [`Self::Unreadable`], and is sent no more.
    Pack = 18,
    /// The answers to a pack.
    Answers = 19,
    /// From a callee that is leaving: the answer to a call that outlasted its pack, and has not been resumed.
    LateAnswer = 20,
}

impl Kind {
    /// `None` for a kind that a later library added.
    #[inline]
    pub fn from_code(code: u32) -> Option<Self> {
        use Kind::*;
        const ALL: [Kind; 20] = [
            Request,
            Reply,
            Failed,
            Dropped,
            TooLarge,
            Abandoned,
            Missing,
            Expired,
            Draining,
            Unreadable,
            Unfetched,
            Message,
            Skip,
            Receipt,
            Batch,
            Backpressure,
            Staged,
            Pack,
            Answers,
            LateAnswer,
        ];
        ALL.get(code.wrapping_sub(1) as usize).copied()
    }
}

impl Header {
    pub fn new(call: CallId, kind: Kind, code: u32) -> Self {
        Self { call: call.0.into(), kind: (kind as u32).into(), code: code.into(), ..Self::default() }
    }

    pub fn remote_body(&self) -> Option<RemoteBody> {
        let len = usize::try_from(self.remote_len.get()).unwrap_or(usize::MAX);
        (len > 0).then_some(RemoteBody { token: Token(self.remote_token.get()), len })
    }

    #[inline]
    pub fn kind(&self) -> Option<Kind> {
        Kind::from_code(self.kind.get())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rpc::batch;

    #[test]
    fn headers_and_batches_keep_their_bytes() {
        let words = [1_u64, 3 << 32 | 2, 4, 5, 6, 7, 8, 9].map(u64::to_le_bytes);
        let it = Header::read_from_bytes(words.as_flattened()).unwrap();
        assert_eq!((it.call.get(), it.kind(), it.code.get()), (1, Some(Kind::Reply), 3));
        let rest = [it.floor, it.sent_at, it.deadline, it.word, it.remote_token, it.remote_len];
        assert_eq!(rest.map(U64::get), [4, 5, 6, 7, 8, 9]);

        let kinds = (1..=20_u32).map(|kind| format!("{:?}", Header { kind: kind.into(), ..it }.kind().unwrap()));
        let known = "Request Reply Failed Dropped TooLarge Abandoned Missing Expired Draining Unreadable Unfetched \
                     Message Skip Receipt Batch Backpressure Staged Pack Answers LateAnswer";
        assert_eq!(kinds.collect::<Vec<_>>().join(" "), known);

        let mut packed = Vec::new();
        batch::push(&mut packed, 7, &[b"a", b"b"]);
        assert_eq!(packed, b"\x07\0\0\0\0\0\0\0\x02\0\0\0ab");
    }
}
