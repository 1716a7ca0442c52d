//! The notifications that have arrived, for each agent of the process.
//!
//! They are taken from the member as they come, so a target that makes no calls holds up no sender. Those for an agent
//! that has been destroyed are dropped.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use laneway::Member;

use crate::status::lock;

/// By tag.
#[derive(Default)]
pub struct Inboxes(Mutex<HashMap<u64, Vec<Vec<u8>>>>);

impl Inboxes {
    pub fn open(&self, tag: u64) {
        lock(&self.0).insert(tag, Vec::new());
    }

    pub fn close(&self, tag: u64) {
        lock(&self.0).remove(&tag);
    }

    /// Their bodies, in the order of arrival.
    pub fn take(&self, tag: u64) -> Vec<Vec<u8>> {
        lock(&self.0).get_mut(&tag).map(std::mem::take).unwrap_or_default()
    }

    /// Runs until the membership ends.
    pub async fn fill(self: Arc<Self>, member: Member) {
        let member = member.with_timeout(Duration::MAX);
        loop {
            match member.recv_matching(0, 0, None).await {
                Ok(message) => {
                    if let Some(inbox) = lock(&self.0).get_mut(&message.tag()) {
                        inbox.push(message.body().into());
                    }
                }
                Err(error) => {
                    let remedy = "its NIXL agents can move nothing more: restart it";
                    return tracing::error!(target: "laneway", "this process is no longer a member ({error}), and {remedy}");
                }
            }
        }
    }
}
