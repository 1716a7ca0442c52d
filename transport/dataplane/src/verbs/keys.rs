//! The keys that a connection has given its peer, and the pieces that they hold.
//!
//! A window is free for another bind only when its invalidation has completed
//! and the peer has given its key back. So no key is issued again while a peer
//! has it, though a window has only 256.

use std::collections::HashMap;
use std::sync::Arc;

use super::pieces::Piece;

enum Grant {
    /// The key of the piece itself, given this many times.
    Whole { piece: Arc<Piece>, times: usize },
    /// Bound. Its invalidation is under way if it was `forced` or `closed`.
    Window { piece: Arc<Piece>, forced: bool, closed: bool },
    /// An invalidated window, whose key the peer still has.
    Dead,
}

/// What follows from a change to a key.
#[derive(Default)]
pub(super) struct Steps {
    pub invalidate: bool,
    pub report: bool,
    pub free_window: bool,
    pub release: Option<Arc<Piece>>,
}

#[derive(Default)]
pub(super) struct Keys(HashMap<u32, Grant>);

impl Keys {
    pub fn give_whole(&mut self, piece: &Arc<Piece>) -> u32 {
        let key = piece.mr.remote_key;
        let grant = self.0.entry(key).or_insert_with(|| Grant::Whole { piece: Arc::clone(piece), times: 0 });
        if let Grant::Whole { times, .. } = grant {
            *times += 1;
        }
        key
    }

    pub fn give_window(&mut self, key: u32, piece: &Arc<Piece>) {
        self.0.insert(key, Grant::Window { piece: Arc::clone(piece), forced: false, closed: false });
    }

    /// `None` if it is not the key of a window.
    pub fn force(&mut self, key: u32) -> Option<Steps> {
        match self.0.get_mut(&key)? {
            Grant::Whole { .. } => None,
            Grant::Window { forced, closed, .. } => {
                Some(Steps { invalidate: !std::mem::replace(forced, true) && !*closed, ..Steps::default() })
            }
            Grant::Dead => Some(Steps { report: true, ..Steps::default() }),
        }
    }

    pub fn close(&mut self, key: u32) -> Steps {
        match self.0.get_mut(&key) {
            Some(Grant::Whole { times: times @ 2.., .. }) => {
                *times -= 1;
                Steps::default()
            }
            Some(Grant::Window { forced, closed, .. }) => {
                Steps { invalidate: !std::mem::replace(closed, true) && !*forced, ..Steps::default() }
            }
            _ => match self.0.remove(&key) {
                Some(Grant::Whole { piece, .. }) => Steps { release: Some(piece), ..Steps::default() },
                grant => Steps { free_window: grant.is_some(), ..Steps::default() },
            },
        }
    }

    /// The invalidation that an earlier step asked for has completed.
    pub fn invalidated(&mut self, key: u32) -> Steps {
        let Some(Grant::Window { piece, forced, closed }) = self.0.remove(&key) else { return Steps::default() };
        if !closed {
            self.0.insert(key, Grant::Dead);
        }
        Steps { invalidate: false, report: forced, free_window: closed, release: Some(piece) }
    }
}
