//! Another member, and calling it.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use laneway_ipc::SlotSizes;
use laneway_ipc::message::Identity;

use crate::calls::Delivery;
use crate::shared::Shared;
use crate::state::{PeerKey, Value};
use crate::{MemberId, Operation};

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
            let role = state.terms.roles.iter().find(|role| role.name == self.identity.role);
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
    ///
    /// Calls are unordered. Any number may be in flight; those beyond the lane
    /// set's slots wait their turn. A call that succeeds ran exactly once.
    pub fn call(&self, op: u32, body: &[u8]) -> Operation<Reply> {
        self.call_parts(op, &[body])
    }

    /// Like [`call`](Self::call), for a body given in parts.
    pub fn call_parts(&self, op: u32, parts: &[&[u8]]) -> Operation<Reply> {
        let ticket =
            self.shared.with(|state, now| state.call((self.key, &self.identity), op, parts, self.timeout, now));
        Operation::new(&self.shared, ticket, |shared, value| match value {
            Value::Reply(key, delivery) => {
                Some(Reply { lender: delivery.is_lent().then(|| (shared.clone(), key)), delivery })
            }
            _ => None,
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
    delivery: Delivery,
    lender: Option<(Arc<Shared>, PeerKey)>,
}

impl Deref for Reply {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.delivery.body
    }
}

impl AsRef<[u8]> for Reply {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        if let Some((shared, key)) = &self.lender {
            shared.with(|state, now| state.release(*key, &self.delivery, now));
        }
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Reply({} bytes)", self.len())
    }
}
