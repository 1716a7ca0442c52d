//! What a `laneway_member` stands for: the member, its completion queue, and the peers whose ids it has given out.

use std::collections::{BTreeMap, HashMap};
use std::ffi::CString;
use std::sync::{Arc, Mutex};

use laneway::Peer;

use crate::completion::PeerInfo;
use crate::handles::{self, Object};
use crate::queue::{Queue, lock};
use crate::status::{Failure, Status, c_string};

pub(crate) struct Member {
    pub handle: u64,
    pub inner: laneway::Member,
    pub queue: Arc<Queue>,
    peers: Mutex<HashMap<u64, Peer>>,
    /// None is ever removed, since the program has pointers to them.
    roles: Mutex<BTreeMap<String, CString>>,
}

impl Object for Member {
    const NAME: &str = "laneway_member";
}

impl Member {
    pub fn new(inner: laneway::Member) -> Result<Self, Failure> {
        let queue = Queue::new()
            .map_err(|error| Failure(Status::LanewayLimitExceeded, format!("cannot make an eventfd: {error}")))?;
        Ok(Self { handle: handles::new_id(), inner, queue, peers: Mutex::default(), roles: Mutex::default() })
    }

    /// Gives the program a handle to something of this member's.
    pub fn adopt<T: Object>(&self, object: T) -> Result<u64, Failure> {
        handles::insert(handles::new_id(), self.handle, Arc::new(object))
    }

    /// From now on the program can name the peer by its id.
    pub fn introduce(&self, peer: &Peer) -> PeerInfo {
        let id = peer.id().into();
        lock(&self.peers).entry(id).or_insert_with(|| peer.clone());
        let mut roles = lock(&self.roles);
        if !roles.contains_key(peer.role()) {
            roles.insert(peer.role().into(), c_string(peer.role()));
        }
        PeerInfo { id, role: roles[peer.role()].as_ptr(), rank: peer.rank() }
    }

    pub fn peer(&self, id: u64) -> Result<Peer, Failure> {
        lock(&self.peers).get(&id).cloned().ok_or_else(|| {
            Failure::handle(format!(
                "this member has given out no peer {id:#x}: take the id from a completion, or from laneway_peers()"
            ))
        })
    }

    /// For where zero stands for any peer.
    pub fn optional_peer(&self, id: u64) -> Result<Option<Peer>, Failure> {
        (id != 0).then(|| self.peer(id)).transpose()
    }
}
