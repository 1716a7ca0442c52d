//! What a member keeps for bulk data: a store for each device and policy that it has a wire of.

use std::sync::Arc;

use laneway_ipc::BlockId;

use super::errands::{Errands, Tally};
use super::pieces::{LARGEST_PIECE, Pieces};
use super::pool::{MOST_WINDOWS, Pool};
use super::wire::Wire;
use crate::provider::{Completion, Holdings, WireId};

pub(super) struct Store {
    pub pieces: Pieces,
    pub pool: Pool,
    wires: usize,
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

    /// Gives the number of the wire's store, which lasts until [`Self::leave`].
    pub fn join(&mut self, wire: &Wire) -> usize {
        let (attachment, policy) = (wire.attachment(), wire.policy());
        let fits = |store: &Option<Store>| store.as_ref().is_some_and(|it| it.pieces.serves(attachment, policy));
        let number = self.stores.iter().position(fits).or_else(|| self.stores.iter().position(Option::is_none));
        let number = number.unwrap_or_else(|| {
            self.stores.push(None);
            self.stores.len() - 1
        });
        let store = self.stores[number].get_or_insert_with(|| Store {
            pieces: Pieces::new(Arc::clone(attachment), policy, self.bounds.piece_bytes, self.registrations.clone()),
            pool: Pool::new(Arc::clone(attachment), self.bounds.windows, self.windows.clone()),
            wires: 0,
        });
        store.wires += 1;
        number
    }

    pub fn leave(&mut self, number: usize, wire: WireId) {
        let emptied = self.stores[number].take_if(|store| {
            store.pieces.forget(wire);
            store.pool.forget(wire);
            store.wires -= 1;
            store.wires == 0
        });
        if let Some(store) = emptied {
            self.errands.discard(store);
        }
    }

    pub fn get(&mut self, number: usize) -> (&mut Store, &Errands) {
        (self.stores[number].as_mut().expect("a store lasts as long as its wires"), &self.errands)
    }

    pub fn unpin(&mut self, block: BlockId, completions: &mut Vec<Completion>) {
        self.stores.iter_mut().flatten().for_each(|store| store.pieces.unpin(block, &self.errands, completions));
    }

    /// Takes in what errands have brought.
    pub fn collect(&mut self, completions: &mut Vec<Completion>) {
        for store in self.stores.iter_mut().flatten() {
            store.pieces.collect(&self.errands, completions);
            store.pool.collect(&self.errands, completions);
        }
    }

    /// Counts also what errands and fences are still making or destroying.
    pub fn holdings(&self, send_entries: u64) -> Holdings {
        let (windows, idle) =
            (self.windows.count(), self.stores.iter().flatten().map(|it| it.pool.idle()).sum::<u64>());
        Holdings { registrations: self.registrations.count(), windows, windows_in_use: windows - idle, send_entries }
    }
}
