//! The lowest layers together, which is how the higher ones borrow them.

use crate::agent::Agent;
use crate::memory::Pool;
use crate::ops::Ops;
use crate::roster::Roster;

pub struct Base {
    pub agent: Agent,
    pub pool: Pool,
    pub ops: Ops,
    pub roster: Roster,
}

impl Base {
    pub fn new(pool: Pool) -> Self {
        Self { agent: Agent::default(), pool, ops: Ops::default(), roster: Roster::default() }
    }
}
