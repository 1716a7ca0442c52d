//! Another member, and calling it.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use laneway_ipc::SlotSizes;
use laneway_protocol::memory::{Body, Extent, LocalMemory, total_len};
use laneway_protocol::ops::{LentSlot, Output, Verb};
use laneway_protocol::rpc::{CallSpec, Payload, Purpose};
use laneway_protocol::{Error, PeerKey, PeerRef};

use crate::operation::{self, Convert};
use crate::shared::Shared;
use crate::{Buffer, MemberId, Operation};

/// A body of up to this size is copied under the lock, whether or not it fits a slot.
const ALWAYS_COPIED: usize = 4096;

/// One incarnation of another member. Once that is gone, every call fails with
/// [`PeerGone`](crate::ErrorKind::PeerGone), even if a new one has taken its rank.
#[derive(Clone)]
pub struct Peer {
    pub(crate) shared: Arc<Shared>,
    peer: PeerRef,
    timeout: Option<Duration>,
}

impl Peer {
    pub(crate) fn new(shared: Arc<Shared>, peer: PeerRef) -> Self {
        Self { shared, peer, timeout: None }
    }

    pub(crate) fn key(&self) -> PeerKey {
        self.peer.key
    }

    /// This incarnation's id.
    pub fn id(&self) -> MemberId {
        MemberId(self.peer.identity.incarnation)
    }

    /// Its role.
    pub fn role(&self) -> &str {
        &self.peer.identity.role
    }

    /// Its rank within the role.
    pub fn rank(&self) -> u32 {
        self.peer.identity.rank
    }

    /// What carries the lanes to it: `"Verbs"`, `"Tcp"` or `"Local"`. `None` before it has lanes, once it is gone, for
    /// this member itself, and under an agent of version 0.1.0.
    pub fn provider(&self) -> Option<String> {
        self.shared.with(|endpoint, _| endpoint.roster().get(self.key())?.provider.clone())
    }

    /// A handle whose calls take this timeout in place of the transport's
    /// `requestTimeout`. [`Duration::MAX`] means none.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self.clone() }
    }

    fn slot_sizes(&self) -> SlotSizes {
        self.shared.with(|endpoint, _| {
            let role = endpoint.membership().config.roles.iter().find(|role| role.name == self.peer.identity.role);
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
        self.start(Purpose::Request { op }, parts, None, |shared, output, _| match output {
            Output::Reply(body, slot) => Some(Reply { body, lent: slot.map(|slot| (shared.clone(), slot)) }),
            _ => None,
        })
    }

    /// Like [`call_parts`](Self::call_parts), with the reply put at the start of `into`: with no copy, if it
    /// does not fit a slot. The result is that part of `into`. A longer reply gives [`OutOfRange`](crate::ErrorKind::OutOfRange).
    pub fn call_into(&self, op: u32, parts: &[&[u8]], into: Buffer) -> Operation<Buffer> {
        self.start(Purpose::Request { op }, parts, Some(into.0), operation::memory)
    }

    /// Sends a tagged message, for [`Member::recv`](crate::Member::recv). `body` is copied before this returns.
    ///
    /// Messages to one peer arrive once and in order. The operation ends when the peer's library
    /// has the message, which waits while that holds too many that nobody has asked for.
    pub fn send(&self, tag: u64, body: &[u8]) -> Operation<()> {
        self.start(Purpose::Message { tag }, &[body], None, operation::NOTHING)
    }

    fn start<T>(&self, purpose: Purpose, parts: &[&[u8]], into: Option<Extent>, convert: Convert<T>) -> Operation<T> {
        if into.is_none() && total_len(parts) <= ALWAYS_COPIED {
            return Operation::start(&self.shared, self.timeout, convert, |endpoint, params, now| {
                endpoint.call(params, &self.peer, CallSpec { purpose, payload: Payload::Parts(parts) }, None, now)
            });
        }
        let verb = if matches!(purpose, Purpose::Message { .. }) { Verb::Send } else { Verb::Call };
        let payload = self.payload(parts, into.as_ref());
        Operation::start(&self.shared, self.timeout, convert, |endpoint, params, now| match payload {
            Ok(payload) => endpoint.call(params, &self.peer, CallSpec { purpose, payload }, into, now),
            Err(error) => endpoint.refuse(verb, params, error, into.map(LocalMemory::Pooled), now),
        })
    }

    /// Does what needs no lock: the checks, and the copy of a body that is too large for its slot.
    #[inline]
    fn payload<'a>(&self, parts: &'a [&'a [u8]], into: Option<&Extent>) -> Result<Payload<'a>, Error> {
        if let Some(into) = into {
            self.shared.check_owner(into)?;
        }
        let len = total_len(parts);
        if len > ALWAYS_COPIED && len > self.request_slot_size() {
            return Body::pooled(&self.shared.pool, parts).map(Payload::Whole);
        }
        Ok(Payload::Parts(parts))
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.peer.fmt(f)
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
    lent: Option<(Arc<Shared>, LentSlot)>,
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
        if let Some((shared, slot)) = &self.lent {
            shared.with(|endpoint, now| endpoint.release(&self.body, *slot, now));
        }
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Reply({} bytes)", self.len())
    }
}
