//! Where completions come from, and what their pointers lead into.

use std::ffi::CString;
use std::pin::{Pin, pin};
use std::ptr;
use std::task::{Context, Poll, ready};

use laneway::{Error, Event, Events, Message, Operation, Peer, Reply, Request, Requests};

use crate::completion::{Completion, Kind, PeerInfo};
use crate::handles::OpHandle;
use crate::member::Member;
use crate::status::{Status, c_string};

/// A short body lies within its owner, so those are boxed: the body then stays where it is when its outcome moves.
pub(crate) enum Outcome {
    Nothing,
    Moved(u64),
    Peer(Peer),
    Reply(Box<Reply>),
    Message(Box<Message>),
    Request(Box<Request>),
    Event(Kind, Peer),
    Failed(Error, CString),
}

impl Outcome {
    fn failed(error: Error) -> Self {
        let text = c_string(&error.to_string());
        Self::Failed(error, text)
    }

    pub fn describe(&self, member: &Member, op: u64, user_data: u64) -> Completion {
        let plain = Completion {
            op: OpHandle { id: op },
            user_data,
            kind: Kind::LanewayEnded,
            status: Status::LanewayOk,
            error: c"".as_ptr(),
            body: ptr::null(),
            body_len: 0,
            peer: PeerInfo { id: 0, role: ptr::null(), rank: 0 },
            tag: 0,
            bytes_moved: 0,
            code: 0,
            may_have_run: false,
        };
        let with = |body: &[u8]| Completion { body: body.as_ptr().cast(), body_len: body.len(), ..plain };
        match self {
            Self::Nothing => plain,
            Self::Moved(bytes) => Completion { bytes_moved: *bytes, ..plain },
            Self::Peer(peer) => Completion { peer: member.introduce(peer), ..plain },
            Self::Reply(reply) => with(reply),
            Self::Message(message) => {
                Completion { peer: member.introduce(message.peer()), tag: message.tag(), ..with(message.body()) }
            }
            Self::Request(request) => Completion {
                kind: Kind::LanewayRequest,
                peer: member.introduce(request.peer()),
                tag: request.op().into(),
                ..with(request.body())
            },
            Self::Event(kind, peer) => Completion { kind: *kind, peer: member.introduce(peer), ..plain },
            Self::Failed(error, text) => Completion {
                status: error.kind().into(),
                error: text.as_ptr(),
                bytes_moved: error.bytes_moved(),
                code: error.code().unwrap_or(0),
                may_have_run: error.may_have_run(),
                ..plain
            },
        }
    }
}

/// Requests and events go on, and the others end with their first.
pub(crate) trait Source: Send {
    fn poll(&mut self, member: &Member, context: &mut Context<'_>) -> Poll<Outcome>;

    /// Gives the outcome if that ends it at once.
    fn cancel(&self) -> Option<Outcome> {
        Some(Outcome::Nothing)
    }
}

pub(crate) struct Single<T, F>(pub Operation<T>, pub F);

impl<T, F: Fn(T) -> Outcome + Send> Source for Single<T, F> {
    fn poll(&mut self, _: &Member, context: &mut Context<'_>) -> Poll<Outcome> {
        Pin::new(&mut self.0).poll(context).map(|result| result.map_or_else(Outcome::failed, &self.1))
    }

    fn cancel(&self) -> Option<Outcome> {
        self.0.cancel();
        None
    }
}

fn end_of_stream(member: &Member) -> Outcome {
    member.inner.closed().map_or(Outcome::Nothing, Outcome::failed)
}

impl Source for Requests {
    fn poll(&mut self, member: &Member, context: &mut Context<'_>) -> Poll<Outcome> {
        pin!(self.recv())
            .poll(context)
            .map(|next| next.map_or_else(|| end_of_stream(member), |it| Outcome::Request(it.into())))
    }
}

impl Source for Events {
    fn poll(&mut self, member: &Member, context: &mut Context<'_>) -> Poll<Outcome> {
        loop {
            return Poll::Ready(match ready!(pin!(self.recv()).poll(context)) {
                Some(Event::Ready(peer)) => Outcome::Event(Kind::LanewayEventReady, peer),
                Some(Event::Draining(peer)) => Outcome::Event(Kind::LanewayEventDraining, peer),
                Some(Event::Gone(peer)) => Outcome::Event(Kind::LanewayEventGone, peer),
                Some(Event::Down(peer)) => Outcome::Event(Kind::LanewayEventDown, peer),
                Some(Event::Up(peer)) => Outcome::Event(Kind::LanewayEventUp, peer),
                Some(_) => continue,
                None => end_of_stream(member),
            });
        }
    }
}
