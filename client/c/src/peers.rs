//! Finding peers, and hearing of them.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use crate::args::{self, required};
use crate::completion::PeerInfo;
use crate::handles::{self, MemberHandle, OpHandle};
use crate::member::Member;
use crate::operations::{self, OpOptions, timed};
use crate::sources::Outcome;
use crate::status::{Failure, Status, guard};

/// Waits until the member of that role and rank is ready. The completion has the peer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_find_peer(
    member: MemberHandle,
    role: *const c_char,
    rank: u32,
    options: Option<&OpOptions>,
    op: Option<&mut MaybeUninit<OpHandle>>,
) -> Status {
    guard(|| {
        let member = handles::get::<Member>(member.id)?;
        // SAFETY: it is a C string or null.
        let role = unsafe { args::text(role, "role") }?;
        operations::start(&member, timed(&member, options).peer(role, rank), Outcome::Peer, options, op)
    })
}

/// Lists the peers of a role that are ready now, in order of rank. `count` is how many there are, even beyond `capacity`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_peers(
    member: MemberHandle,
    role: *const c_char,
    peers: *mut PeerInfo,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> Status {
    guard(|| {
        let member = handles::get::<Member>(member.id)?;
        let count = required(count, "count")?;
        if peers.is_null() && capacity > 0 {
            return Err(Failure::argument("peers is null"));
        }
        // SAFETY: it is a C string or null.
        let ready = member.inner.peers(unsafe { args::text(role, "role") }?);
        for (index, peer) in ready.iter().take(capacity).enumerate() {
            // SAFETY: the array has room for `capacity` of them.
            unsafe { peers.add(index).write(member.introduce(peer)) };
        }
        count.write(ready.len());
        Ok(())
    })
}

/// Gives a completion for each event of any peer from now on, after LANEWAY_EVENT_READY for each that is ready. Each has
/// an op of its own. This operation itself ends when it is cancelled, or with the reason why the membership has ended.
#[unsafe(no_mangle)]
pub extern "C" fn laneway_watch_peers(
    member: MemberHandle,
    user_data: u64,
    op: Option<&mut MaybeUninit<OpHandle>>,
) -> Status {
    guard(|| {
        let member = handles::get::<Member>(member.id)?;
        operations::start_stream(&member, member.inner.events(), user_data, op)
    })
}
