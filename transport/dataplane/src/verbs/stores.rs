//! What a member keeps for bulk data: a store for each device and policy that it has a connection of.

use std::sync::Arc;

use laneway_engine::ConnectionId;
use laneway_engine::provider::{Completion, ResourceCounts};
use laneway_ipc::BlockId;

use super::connection::Connection;
use super::errands::{Errands, Tally};
use super::pieces::{LARGEST_PIECE, Pieces};
use super::pool::{MOST_WINDOWS, Pool};

pub(super) struct Store {
    pub pieces: Pieces,
    pub pool: Pool,
    connections: usize,
}

/// They hold for stores made from now on. Only tests lower them.
#[derive(Clone, Copy)]
pub(super) struct Bounds {
    pub piece_bytes: u64,
    pub windows: u64,
}

pub(super) struct Stores {
    stores: Vec<Option<Store>>,
    errands: Errands,
    pub bounds: Bounds,
    registrations: Tally,
    windows: Tally,
}

impl Stores {
    pub fn new(errands: Errands) -> Self {
        let bounds = Bounds { piece_bytes: LARGEST_PIECE, windows: MOST_WINDOWS };
        Self { stores: Vec::new(), errands, bounds, registrations: Tally::default(), windows: Tally::default() }
    }

    /// Gives the number of the connection's store, which lasts until [`Self::leave`].
    pub fn join(&mut self, connection: &Connection) -> usize {
        let (attachment, policy) = (connection.attachment(), connection.policy());
        let fits = |store: &Option<Store>| store.as_ref().is_some_and(|it| it.pieces.serves(attachment, policy));
        let number = self.stores.iter().position(fits).or_else(|| self.stores.iter().position(Option::is_none));
        let number = number.unwrap_or_else(|| {
            self.stores.push(None);
            self.stores.len() - 1
        });
        let store = self.stores[number].get_or_insert_with(|| Store {
            pieces: Pieces::new(Arc::clone(attachment), policy, self.bounds.piece_bytes, self.registrations.clone()),
            pool: Pool::new(Arc::clone(attachment), self.bounds.windows, self.windows.clone()),
            connections: 0,
        });
        store.connections += 1;
        number
    }

    pub fn leave(&mut self, number: usize, connection: ConnectionId) {
        let emptied = self.stores[number].take_if(|store| {
            store.pieces.forget(connection);
            store.pool.forget(connection);
            store.connections -= 1;
            store.connections == 0
        });
        if let Some(store) = emptied {
            self.errands.discard(store);
        }
    }

    pub fn get(&mut self, number: usize) -> (&mut Store, &Errands) {
        (self.stores[number].as_mut().expect("a store lasts as long as its connections"), &self.errands)
    }

    pub fn deregister(&mut self, block: BlockId, completions: &mut Vec<Completion>) {
        self.stores.iter_mut().flatten().for_each(|store| store.pieces.deregister(block, &self.errands, completions));
    }

    /// Takes in what errands have brought.
    pub fn collect(&mut self, completions: &mut Vec<Completion>) {
        for store in self.stores.iter_mut().flatten() {
            store.pieces.collect(&self.errands, completions);
            store.pool.collect(&self.errands, completions);
        }
    }

    /// Counts also what errands and fences are still making or destroying.
    pub fn resource_counts(&self, send_entries: u64) -> ResourceCounts {
        let (windows, idle) =
            (self.windows.count(), self.stores.iter().flatten().map(|it| it.pool.idle()).sum::<u64>());
        ResourceCounts {
            registrations: self.registrations.count(),
            windows,
            windows_in_use: windows - idle,
            send_entries,
        }
    }
}
