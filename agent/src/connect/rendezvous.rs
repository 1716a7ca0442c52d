//! Where the two ends of a `Local` lane meet. Both are sessions of this agent.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use laneway_crds::LaneStatus;
use laneway_dataplane::local::Connection;
use laneway_engine::Fault;
use laneway_ipc::Region;
use tokio::sync::oneshot;

use super::exchange::Exchange;

/// End a's region and where its connection goes, by the address that it has published.
type Waiting = HashMap<String, (Arc<Region>, oneshot::Sender<Connection>)>;

#[derive(Clone, Default)]
pub struct Rendezvous(Arc<Mutex<Waiting>>);

/// Withdraws the offer of an attempt that is aborted.
struct Offer<'a>(&'a Rendezvous, &'a str);

impl Drop for Offer<'_> {
    fn drop(&mut self) {
        self.0.waiting().remove(self.1);
    }
}

impl Rendezvous {
    fn waiting(&self) -> MutexGuard<'_, Waiting> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub async fn meet(
        &self,
        region: Arc<Region>,
        peer: Option<LaneStatus>,
        Exchange { opened, answer }: Exchange<impl FnOnce(LaneStatus)>,
    ) -> Result<Connection, Fault> {
        let missed = || Fault::transient("the other end is not waiting at this agent");
        let publish = |address: &str| opened(LaneStatus { address: Some(address.into()), ..LaneStatus::default() });
        let Some(peer) = peer else {
            let address = format!("local:{:016x}", fastrand::u64(..));
            let (sender, connection) = oneshot::channel();
            self.waiting().insert(address.clone(), (region, sender));
            let _offer = Offer(self, &address);
            publish(&address);
            answer.await.map_err(|_| missed())?;
            return connection.await.map_err(|_| missed());
        };
        let address = peer.address.unwrap_or_default();
        let (their_region, sender) = self.waiting().remove(&address).ok_or_else(missed)?;
        let [theirs, ours] = Connection::pair([their_region, region]);
        sender.send(theirs).map_err(|_| missed())?;
        publish(&address);
        Ok(ours)
    }
}
