//! Another member, and calling it.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use laneway_ipc::message::Identity;
use laneway_ipc::{SlotIndex, SlotSizes};

use crate::calls::body::total_len;
use crate::calls::{Body, Purpose, Source};
use crate::shared::Shared;
use crate::state::{Local, PeerKey, Ticket, Value};
use crate::{Buffer, MemberId, Operation};

/// One incarnation of another member. Once that is gone, every call fails with
/// [`PeerGone`](crate::ErrorKind::PeerGone), even if a new one has taken its rank.
#[derive(Clone)]
pub struct Peer {
    pub(crate) shared: Arc<Shared>,
    pub(crate) key: PeerKey,
    identity: Arc<Identity>,
    timeout: Option<Duration>,
}

impl Peer {
    pub(crate) fn new(shared: Arc<Shared>, key: PeerKey, identity: Arc<Identity>) -> Self {
        Self { shared, key, identity, timeout: None }
    }

    /// This incarnation's id.
    pub fn id(&self) -> MemberId {
        MemberId(self.identity.incarnation)
    }

    /// Its role.
    pub fn role(&self) -> &str {
        &self.identity.role
    }

    /// Its rank within the role.
    pub fn rank(&self) -> u32 {
        self.identity.rank
    }

    /// A handle whose calls take this timeout in place of the transport's
    /// `requestTimeout`. [`Duration::MAX`] means none.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self.clone() }
    }

    fn slot_sizes(&self) -> SlotSizes {
        self.shared.with(|state, _| {
            let role = state.config.roles.iter().find(|role| role.name == self.identity.role);
            role.map_or(SlotSizes { request: 0, response: 0 }, |role| role.slot_sizes)
        })
    }

    /// The largest request that fits a slot, by the transport's present settings.
    pub fn request_slot_size(&self) -> usize {
        self.slot_sizes().request as usize
    }

    /// The largest reply that fits a slot, by the transport's present settings.
    pub fn response_slot_size(&self) -> usize {
        self.slot_sizes().response as usize
    }

    /// Starts a call. `op` is yours to define, and `body` is copied before this returns.
    /// A body that does not fit a slot takes longer; the limit is [`MAX_BODY`](crate::MAX_BODY).
    ///
    /// Calls are unordered. Any number may be in flight; those beyond the lane
    /// set's slots wait their turn. A call that succeeds ran exactly once.
    pub fn call(&self, op: u32, body: &[u8]) -> Operation<Reply> {
        self.call_parts(op, &[body])
    }

    /// Like [`call`](Self::call), for a body given in parts.
    pub fn call_parts(&self, op: u32, parts: &[&[u8]]) -> Operation<Reply> {
        Operation::new(&self.shared, self.start(Purpose::Request { op }, parts, None), |shared, value| match value {
            Value::Reply(body, loan) => Some(Reply { body, loan: loan.map(|loan| (shared.clone(), loan)) }),
            _ => None,
        })
    }

    /// Like [`call_parts`](Self::call_parts), with the reply put at the start of `into`: with no copy, if it
    /// does not fit a slot. The result is that part of `into`. A longer reply gives [`OutOfRange`](crate::ErrorKind::OutOfRange).
    pub fn call_into(&self, op: u32, parts: &[&[u8]], into: Buffer) -> Operation<Buffer> {
        Operation::of_memory(&self.shared, self.start(Purpose::Request { op }, parts, Some(into)))
    }

    /// Sends a tagged message, for [`Member::recv`](crate::Member::recv). `body` is copied before this returns.
    ///
    /// Messages to one peer arrive once and in order. The operation ends when the peer's library
    /// has the message, which waits while that holds too many that nobody has asked for.
    pub fn send(&self, tag: u64, body: &[u8]) -> Operation<()> {
        Operation::new(&self.shared, self.start(Purpose::Message { tag }, &[body], None), |_, _| Some(()))
    }

    fn start(&self, purpose: Purpose, parts: &[&[u8]], into: Option<Buffer>) -> Ticket {
        let (len, into) = (total_len(parts), into.map(|into| into.0));
        let prepare = || {
            into.iter().try_for_each(|into| self.shared.check_owner(&Local::Pooled(into.clone())))?;
            // A large body is copied here, and not under the lock.
            let large = len > 4096 && len > self.request_slot_size();
            if large { Body::pooled(&self.shared.pool, parts).map(Source::Whole) } else { Ok(Source::Parts(parts)) }
        };
        let body = prepare();
        self.shared.with(|state, now| match body {
            Ok(body) => state.call((self.key, &self.identity), (purpose, body), into, self.timeout, now),
            Err(error) => state.refuse(error, into.map(Local::Pooled), now),
        })
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.identity.fmt(f)
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Peer({self}, {})", self.id())
    }
}

/// The body of a reply, as a `[u8]` of no particular alignment.
///
/// A large one is read in place, from the slot that it arrived in. Keep as many
/// as you like: before half the slots are lent, further replies are copied out.
pub struct Reply {
    body: Body,
    loan: Option<(Arc<Shared>, (PeerKey, SlotIndex))>,
}

impl Deref for Reply {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.body
    }
}

impl AsRef<[u8]> for Reply {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        if let Some((shared, loan)) = &self.loan {
            shared.with(|state, now| state.release(&self.body, *loan, now));
        }
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Reply({} bytes)", self.len())
    }
}
