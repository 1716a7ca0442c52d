//! Calls, serving them, and tagged messages.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use laneway::{Peer, Request};

use crate::args;
use crate::handles::{self, MemberHandle, OpHandle};
use crate::member::Member;
use crate::operations::{self, Op, OpOptions, State, timed};
use crate::queue::lock;
use crate::sources::Outcome;
use crate::status::{Failure, Status, guard};

fn timed_peer(member: &Member, id: u64, options: Option<&OpOptions>) -> Result<Peer, Failure> {
    let peer = member.peer(id)?;
    Ok(match operations::timeout(options) {
        Some(timeout) => peer.with_timeout(timeout),
        None => peer,
    })
}

/// Calls a peer. `opcode` is yours to define, and a body may have up to 1 GiB. The completion has the reply.
/// A call that succeeds ran exactly once. Calls are unordered, and any number may be in flight.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_call(
    member: MemberHandle,
    peer: u64,
    opcode: u32,
    body: *const c_void,
    body_len: usize,
    options: Option<&OpOptions>,
    op: Option<&mut MaybeUninit<OpHandle>>,
) -> Status {
    guard(|| {
        let member = handles::get::<Member>(member.id)?;
        // SAFETY: it has that many bytes, or is null.
        let body = unsafe { args::bytes(body, body_len, "body") }?;
        let call = timed_peer(&member, peer, options)?.call(opcode, body);
        operations::start(&member, call, |reply| Outcome::Reply(reply.into()), options, op)
    })
}

/// Gives a LANEWAY_REQUEST completion for each call of any peer from now on. Each has an op of its own. This operation
/// itself ends when it is cancelled, when the member has drained, or with the reason why the membership has ended.
#[unsafe(no_mangle)]
pub extern "C" fn laneway_serve(
    member: MemberHandle,
    user_data: u64,
    op: Option<&mut MaybeUninit<OpHandle>>,
) -> Status {
    guard(|| {
        let member = handles::get::<Member>(member.id)?;
        operations::start_stream(&member, member.inner.requests(), user_data, op)
    })
}

fn take_request(handle: OpHandle) -> Result<Box<Request>, Failure> {
    let op = handles::get::<Op>(handle.id)?;
    let mut state = lock(&op.state);
    match std::mem::replace(&mut *state, State::Polled(Outcome::Nothing)) {
        State::Polled(Outcome::Request(request)) => handles::remove::<Op>(handle.id).map(|_| request),
        other => {
            *state = other;
            Err(Failure::handle("that laneway_op is not of a LANEWAY_REQUEST completion"))
        }
    }
}

/// Answers a request, and frees its op. `body` may lie in the request's own. It never blocks.
/// With LANEWAY_LIMIT_EXCEEDED the op is freed too, and the call has failed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_reply(request: OpHandle, body: *const c_void, body_len: usize) -> Status {
    guard(|| {
        // SAFETY: it has that many bytes, or is null.
        let body = unsafe { args::bytes(body, body_len, "body") }?;
        let request = take_request(request)?;
        // The request's own body may move with it.
        let own = request.body().as_ptr_range();
        if own.start <= body.as_ptr() && body.as_ptr_range().end <= own.end {
            let start = body.as_ptr().addr() - own.start.addr();
            return Ok(request.reply_with(body_len, |own, reply| reply.copy_from_slice(&own[start..][..body_len]))?);
        }
        Ok(request.reply(body)?)
    })
}

/// Fails a request with LANEWAY_REMOTE, and frees its op.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_fail(request: OpHandle, code: u32, text: *const c_char) -> Status {
    guard(|| {
        // SAFETY: it is a C string or null.
        let text = String::from(unsafe { args::text(text, "text") }?);
        take_request(request).map(|request| request.fail(code, text))
    })
}

/// Sends a tagged message. Those to one peer arrive once and in order. It ends when the peer's library has the message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn laneway_send(
    member: MemberHandle,
    peer: u64,
    tag: u64,
    body: *const c_void,
    body_len: usize,
    options: Option<&OpOptions>,
    op: Option<&mut MaybeUninit<OpHandle>>,
) -> Status {
    guard(|| {
        let member = handles::get::<Member>(member.id)?;
        // SAFETY: it has that many bytes, or is null.
        let body = unsafe { args::bytes(body, body_len, "body") }?;
        let send = timed_peer(&member, peer, options)?.send(tag, body);
        operations::start(&member, send, |()| Outcome::Nothing, options, op)
    })
}

/// Waits for a message whose tag agrees with `tag` in the bits of `mask`, from `peer`, or from any if that is zero.
/// The completion has the body, the whole tag and the sender.
#[unsafe(no_mangle)]
pub extern "C" fn laneway_recv(
    member: MemberHandle,
    peer: u64,
    tag: u64,
    mask: u64,
    options: Option<&OpOptions>,
    op: Option<&mut MaybeUninit<OpHandle>>,
) -> Status {
    guard(|| {
        let member = handles::get::<Member>(member.id)?;
        let receive = timed(&member, options).recv_matching(tag, mask, member.optional_peer(peer)?.as_ref());
        operations::start(&member, receive, |message| Outcome::Message(message.into()), options, op)
    })
}
