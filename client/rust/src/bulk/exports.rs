//! The member's exports. This is their one true record: each agent is told of them anew.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc;

use laneway_ipc::bulk::{Export, MAX_EXPORTS, Token};
use laneway_ipc::descriptor::Descriptor;
use laneway_ipc::message::Incarnation;

use super::Contact;
use super::pool::Extent;
use crate::calls::{Micros, NEVER};
use crate::{Error, ErrorKind};

#[derive(Clone, Copy, Debug)]
pub struct Rights {
    pub writable: bool,
    pub to: Option<Incarnation>,
    pub expires: Micros,
}

/// Revokes an export when it is dropped, at the next [`Exports::collect`].
#[derive(Debug)]
pub struct Guard {
    pub token: Token,
    dropped: Option<mpsc::Sender<Token>>,
}

impl Guard {
    /// Tells whether it was armed.
    pub fn disarm(&mut self) -> bool {
        self.dropped.take().is_some()
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let _ = self.dropped.as_ref().map(|dropped| dropped.send(self.token));
    }
}

struct Entry<T> {
    export: Export,
    memory: Extent,
    expires: Micros,
    /// It holds a body of the library's, and not memory of the program's.
    internal: bool,
    /// Set while it is being revoked: who waits for that.
    revoking: Option<Vec<T>>,
}

/// `T` is the owner's name for a wait.
pub struct Exports<T> {
    entries: BTreeMap<Token, Entry<T>>,
    expiries: BTreeSet<(Micros, Token)>,
    contact: Contact,
    random: Box<dyn FnMut() -> u64 + Send>,
    dropped: (mpsc::Sender<Token>, mpsc::Receiver<Token>),
    /// The waits that have ended.
    pub revoked: Vec<T>,
}

impl<T> Exports<T> {
    pub fn new(random: Box<dyn FnMut() -> u64 + Send>) -> Self {
        let (entries, expiries, contact, revoked) = Default::default();
        Self { entries, expiries, contact, random, dropped: mpsc::channel(), revoked }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn memory(&self) -> impl Iterator<Item = &Extent> {
        self.entries.values().map(|entry| &entry.memory)
    }

    pub fn add(
        &mut self,
        memory: Extent,
        rights: Rights,
        internal: bool,
        out: &mut Vec<Descriptor>,
    ) -> Result<Guard, Error> {
        if self.entries.len() >= MAX_EXPORTS {
            return Err(Error::new(
                ErrorKind::LimitExceeded,
                format!("a member may have {MAX_EXPORTS} exports at once"),
            ));
        }
        let (token, Rights { writable, to, expires }) = (Token((self.random)()), rights);
        let (offset, len) = (memory.range.start as u64, memory.size() as u64);
        let export = Export { token, block: memory.block(), offset, len, writable, to };
        self.entries.insert(token, Entry { export, memory, expires, internal, revoking: None });
        self.expiries.extend(Some((expires, token)).filter(|_| expires != NEVER));
        out.push(Descriptor::Export(export));
        Ok(Guard { token, dropped: Some(self.dropped.0.clone()) })
    }

    pub fn revoke(&mut self, token: Token, waiter: Option<T>, out: &mut Vec<Descriptor>) {
        let Some(entry) = self.entries.get_mut(&token) else { return self.revoked.extend(waiter) };
        if entry.revoking.is_none() {
            self.expiries.remove(&(entry.expires, token));
            out.push(Descriptor::Revoke(token));
        }
        entry.revoking.get_or_insert_default().extend(waiter);
        if self.contact == Contact::None {
            self.on_revoked(token);
        }
    }

    pub fn revoke_the_programs(&mut self, out: &mut Vec<Descriptor>) {
        let tokens = self.entries.iter().filter(|(_, entry)| !entry.internal).map(|(&token, _)| token);
        tokens.collect::<Vec<_>>().into_iter().for_each(|token| self.revoke(token, None, out));
    }

    /// Revokes the exports whose guards have been dropped, or whose time is up.
    pub fn collect(&mut self, now: Micros, out: &mut Vec<Descriptor>) {
        while !self.entries.is_empty()
            && let Some(token) =
                self.dropped.1.try_recv().ok().or(self.expiries.first().filter(|it| it.0 <= now).map(|it| it.1))
        {
            self.revoke(token, None, out);
        }
    }

    pub fn next_expiry(&self) -> Micros {
        self.expiries.first().map_or(NEVER, |&(time, _)| time)
    }

    pub fn on_revoked(&mut self, token: Token) {
        if let Some(waiters) = self.entries.get_mut(&token).and_then(|entry| entry.revoking.take()) {
            self.entries.remove(&token);
            self.revoked.extend(waiters);
        }
    }

    /// An export that we have is on its way to the agent already.
    pub fn on_ask(&self, token: Token, out: &mut Vec<Descriptor>) {
        if !self.entries.contains_key(&token) {
            out.push(Descriptor::Revoke(token));
        }
    }

    pub fn on_contact(&mut self, contact: Contact, out: &mut Vec<Descriptor>) {
        self.contact = contact;
        match contact {
            Contact::Connected => out.extend(self.entries.values().map(|entry| Descriptor::Export(entry.export))),
            Contact::None => {
                self.entries.keys().copied().collect::<Vec<_>>().into_iter().for_each(|it| self.on_revoked(it))
            }
            Contact::Lost => {}
        }
    }
}
