//! The `TransportMember` objects that one session hears of: its own, and those of its group in the roles that
//! it may connect to.
//!
//! So a node's members do not each keep a record of all the others.

use std::collections::BTreeSet;
use std::sync::Arc;

use laneway_crds::{Config, TransportMember, group_of};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::agent::TransportWatches;
use crate::watch::Change;

pub struct Members {
    watches: Arc<TransportWatches>,
    own_role: String,
    group: Option<String>,
    /// A role stays after an edit has parted it from ours, since its members must still be seen to go.
    roles: BTreeSet<String>,
    sender: UnboundedSender<Change<TransportMember>>,
    pub changes: UnboundedReceiver<Change<TransportMember>>,
}

impl Members {
    pub fn new(watches: Arc<TransportWatches>, own_name: String, own_role: String, config: &Config) -> Self {
        let (sender, changes) = unbounded_channel();
        let group = group_of(&own_name).map(String::from);
        let mut this = Self { watches, own_role, group: group.clone(), roles: BTreeSet::new(), sender, changes };
        let roles = this.add_roles(config);
        let is_wanted = move |member: &TransportMember| {
            is_peer(member, &roles, &group) || member.metadata.name.as_ref() == Some(&own_name)
        };
        this.watches.members.feed(&this.sender, is_wanted);
        this
    }

    pub fn on_config(&mut self, config: &Config) {
        let roles = self.add_roles(config);
        if !roles.is_empty() {
            let group = self.group.clone();
            self.watches.members.feed(&self.sender, move |member| is_peer(member, &roles, &group));
        }
    }

    /// Gives those that are new.
    fn add_roles(&mut self, config: &Config) -> Vec<String> {
        let connected = config.roles.iter().filter(|role| config.connection(&self.own_role, &role.name).is_some());
        connected.map(|role| role.name.clone()).filter(|role| self.roles.insert(role.clone())).collect()
    }
}

fn is_peer(member: &TransportMember, roles: &[String], group: &Option<String>) -> bool {
    member.group() == group.as_deref() && roles.contains(&member.spec.role)
}
