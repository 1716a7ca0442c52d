//! Joining, getting ready, draining and leaving.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;

use crate::args::{self, check_flags, required};
use crate::completion::PeerInfo;
use crate::handles::{self, MemberHandle, OpHandle};
use crate::member::Member;
use crate::operations::{self, OpOptions, timed};
use crate::sources::Outcome;
use crate::status::{Failure, Status, guard};

/// A flag of laneway_join(): take local_rank. The default is LANEWAY_LOCAL_RANK, else LOCAL_RANK, else 0.
pub const LANEWAY_JOIN_LOCAL_RANK: u32 = 1;
/// A flag of laneway_join(): take the lowest local rank that is free.
pub const LANEWAY_JOIN_ANY_LOCAL_RANK: u32 = 2;
/// A flag of laneway_join(): peers keep waiting for this member until laneway_ready().
pub const LANEWAY_JOIN_NOT_READY: u32 = 4;

/// Null means all zeros, which are the defaults.
#[repr(C)]
pub struct JoinOptions {
    /// The default is LANEWAY_SOCKET, else /run/laneway/agent.sock.
    pub socket: *const c_char,
    /// What the lanes should be close to: "cuda:3", a PCI address or "numa:1".
    pub near: *const c_char,
    /// How long to wait for the agent, and for the transport to exist. The default is a minute.
    pub timeout_ms: u64,
    /// Which of its pod's processes this is. It needs LANEWAY_JOIN_LOCAL_RANK.
    pub local_rank: u32,
    pub flags: u32,
}

/// # Safety
/// Its pointers must be null or C strings.
unsafe fn apply(options: &JoinOptions, mut join: laneway::Join) -> Result<laneway::Join, Failure> {
    const RANK_FLAGS: u32 = LANEWAY_JOIN_LOCAL_RANK | LANEWAY_JOIN_ANY_LOCAL_RANK;
    check_flags(options.flags, RANK_FLAGS | LANEWAY_JOIN_NOT_READY)?;
    // SAFETY: the caller vouches for it.
    if let Some(socket) = unsafe { args::optional_text(options.socket, "socket") }? {
        join = join.socket(socket);
    }
    // SAFETY: as above.
    if let Some(near) = unsafe { args::optional_text(options.near, "near") }? {
        join = join.near(near);
    }
    if let Some(timeout) = args::duration(options.timeout_ms) {
        join = join.timeout(timeout);
    }
    join = join.ready(options.flags & LANEWAY_JOIN_NOT_READY == 0);
    match (options.flags & RANK_FLAGS, options.local_rank) {
        (0, 0) => Ok(join),
        (LANEWAY_JOIN_ANY_LOCAL_RANK, 0) => Ok(join.any_local_rank()),
        (LANEWAY_JOIN_LOCAL_RANK, local_rank) => Ok(join.local_rank(local_rank)),
        _ => Err(Failure::argument("local_rank needs LANEWAY_JOIN_LOCAL_RANK, without LANEWAY_JOIN_ANY_LOCAL_RANK")),
    }
}

/// Joins the transport of that name in the pod's namespace. It blocks until the agent has admitted the process.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_join(
    transport: *const c_char,
    options: Option<&JoinOptions>,
    member: Option<&mut MaybeUninit<MemberHandle>>,
) -> Status {
    guard(|| {
        let handle = required(member, "member")?;
        let defaults = JoinOptions { socket: ptr::null(), near: ptr::null(), timeout_ms: 0, local_rank: 0, flags: 0 };
        // SAFETY: these are C strings or null.
        let join = unsafe { apply(options.unwrap_or(&defaults), laneway::join(args::text(transport, "transport")?)) }?;
        laneway_ffi::log_to_stderr();
        let member = Member::new(join.wait()?)?;
        handle.write(MemberHandle { id: handles::insert(member.handle, member.handle, Arc::new(member))? });
        Ok(())
    })
}

/// Tells this member's own id, role and rank. It can call itself by that id.
#[unsafe(no_mangle)]
pub extern "C" fn laneway_self(member: MemberHandle, peer: Option<&mut MaybeUninit<PeerInfo>>) -> Status {
    guard(|| {
        let member = handles::get::<Member>(member.id)?;
        required(peer, "peer")?.write(member.introduce(&member.inner.peer_by_id(member.inner.id()).wait()?));
        Ok(())
    })
}

/// Lets peers find a member that joined with LANEWAY_JOIN_NOT_READY.
#[unsafe(no_mangle)]
pub extern "C" fn laneway_ready(member: MemberHandle) -> Status {
    guard(|| handles::get::<Member>(member.id).map(|member| member.inner.ready()))
}

/// Refuses new calls with LANEWAY_DRAINING, for good. The operation ends when every request that had arrived is answered.
/// Here and everywhere, `op` may be null: it is needed only to cancel.
#[unsafe(no_mangle)]
pub extern "C" fn laneway_drain(
    member: MemberHandle,
    options: Option<&OpOptions>,
    op: Option<&mut MaybeUninit<OpHandle>>,
) -> Status {
    guard(|| {
        let member = handles::get::<Member>(member.id)?;
        operations::start(&member, timed(&member, options).drain(), |()| Outcome::Nothing, options, op)
    })
}

/// Leaves the transport, and frees the member with all its handles and all that they own. Operations in progress are
/// cancelled and give no completion. It blocks, for 5 s at most, until the agent has given back all memory; to be sure
/// of that for memory of a GPU, poll the completions of its operations and revokes first.
#[unsafe(no_mangle)]
pub extern "C" fn laneway_leave(member: MemberHandle) -> Status {
    guard(|| {
        let member = handles::remove::<Member>(member.id)?;
        member.queue.push(member.handle);
        member.inner.close();
        laneway::internal::wait_for_last_copy(&member.inner);
        handles::remove_all_of(member.handle);
        Ok(())
    })
}
