//! What an operation is held up by, and where to look.

use crate::base::Base;
use crate::copy::Holder;
use crate::ops::{Condition, OpKind};
use crate::rpc::{Backpressure, Rpc};
use crate::tagged::TagMatcher;
use crate::{PeerKey, PeerQuery};

const ADVICE: &str = "`laneway status` tells why";

/// The peer that an operation waits for, if it waits for one that is known.
pub(super) fn peer_of(kind: &OpKind, base: &Base) -> Option<PeerKey> {
    match kind {
        OpKind::Call(key, _) | OpKind::Send(key, _) | OpKind::FetchReply(key, _) => Some(*key),
        OpKind::Transfer { owner } => base.roster.key_of(*owner),
        OpKind::FindPeer(query) => base.roster.find(query),
        OpKind::New | OpKind::Wait(_) | OpKind::Revoke | OpKind::Receive(_) => None,
    }
}

pub(super) fn cause(kind: &OpKind, base: &Base, rpc: &Rpc, tagged: &TagMatcher) -> String {
    let key = match kind {
        _ if !base.agent.is_connected() => return base.agent.absence.clone(),
        OpKind::New | OpKind::Wait(Condition::Joined) => return base.agent.absence.clone(),
        OpKind::Wait(Condition::Drained) => {
            return "handlers still hold requests, or callers have yet to fetch their replies".into();
        }
        OpKind::Wait(Condition::Released) | OpKind::Revoke
            if matches!(base.copies.under_way(), Some(Holder::Export(_))) =>
        {
            return "an export is still being copied".into();
        }
        OpKind::Wait(Condition::Released) | OpKind::Revoke => return "the agent does not answer".into(),
        OpKind::Receive(_) => return no_message(tagged.peers_held_back()),
        _ => peer_of(kind, base),
    };
    let Some((key, peer)) = key.and_then(|key| Some((key, base.roster.get(key)?))) else {
        return match kind {
            OpKind::FindPeer(query) if let PeerQuery::Rank { role, rank } = &**query => {
                format!("{role}-{rank} has not joined, or is not paired with us; {ADVICE}")
            }
            _ => format!("the peer has not joined; {ADVICE}"),
        };
    };
    let name = &peer.identity;
    match kind {
        _ if !peer.is_up => format!("no lane to {name} is ready; {ADVICE}"),
        OpKind::Call(..) => format!("{name} did not answer"),
        OpKind::Send(..) => format!("{name} {}", not_taken(key, rpc)),
        OpKind::FetchReply(..) | OpKind::Transfer { .. } => format!("the transfer with {name} has not finished"),
        _ => format!("{name} is {:?}, not Ready", peer.phase),
    }
}

fn no_message(peers_held_back: usize) -> String {
    match peers_held_back {
        0 => "no matching message has come".into(),
        count => format!(
            "no matching message has come, but the sends of {count} peers are waiting behind messages that nobody has \
             received"
        ),
    }
}

fn not_taken(peer: PeerKey, rpc: &Rpc) -> &'static str {
    match rpc.backpressure_from(peer) {
        Some(Backpressure::SenderBacklog) => {
            "takes no more messages from this member until it receives some of those that it holds"
        }
        Some(Backpressure::GoneBacklog) => {
            "takes no more messages until it receives or discards some of those that it holds from peers that have gone"
        }
        None => "has not taken the message in: it may be stopped, or hold too many that it has not received",
    }
}
