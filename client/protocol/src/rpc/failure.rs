//! The error that a call ends with when its response is not a reply.

use super::header::Kind;
use crate::{Error, ErrorKind};

/// `kind` is `None` if the response could not be read.
pub(super) fn to_error(peer: &str, kind: Option<Kind>, code: u32, body: &[u8]) -> Error {
    let error = |kind, text: &str| Error::new(kind, format!("{peer} {text}"));
    match kind {
        Some(Kind::Failed) => {
            let text = format!("failed the call with code {code}: {}", String::from_utf8_lossy(body));
            Error { code: Some(code), ..error(ErrorKind::Remote, &text).ran(true) }
        }
        Some(Kind::Dropped) => error(ErrorKind::Remote, "dropped the request without answering it").ran(true),
        Some(Kind::TooLarge) => {
            error(ErrorKind::LimitExceeded, "ran the call, but its reply is over 1 GiB or it has no memory for it")
                .ran(true)
        }
        Some(Kind::Abandoned) => error(ErrorKind::Cancelled, "gave the call up").ran(true),
        Some(Kind::Expired | Kind::Missing) => error(ErrorKind::Timeout, "did not get to the call by its deadline"),
        Some(Kind::Draining) => error(ErrorKind::Draining, "is draining and takes no new calls"),
        Some(Kind::Unfetched) => error(ErrorKind::LimitExceeded, "could not allocate or pin memory for the body"),
        Some(Kind::Unreadable) => error(ErrorKind::Unsupported, "could not read the request: upgrade its library"),
        Some(
            Kind::Request
            | Kind::Reply
            | Kind::Message
            | Kind::Batch
            | Kind::Skip
            | Kind::Receipt
            | Kind::Backpressure
            | Kind::Staged
            | Kind::Pack
            | Kind::Answers
            | Kind::LateAnswer,
        )
        | None => error(ErrorKind::Unsupported, "sent a response that this library cannot read").ran(true),
    }
}
