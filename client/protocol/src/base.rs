//! The lowest layers together, which is how the higher ones borrow them.

use crate::Limits;
use crate::agent::Agent;
use crate::copy::CopyQueue;
use crate::memory::Pool;
use crate::ops::Ops;
use crate::roster::Roster;

pub struct Base {
    pub agent: Agent,
    pub pool: Pool,
    pub ops: Ops,
    pub copies: CopyQueue,
    pub roster: Roster,
    pub limits: Limits,
}

impl Base {
    pub fn new(pool: Pool) -> Self {
        Self {
            agent: Agent::default(),
            pool,
            ops: Ops::default(),
            copies: CopyQueue::default(),
            roster: Roster::default(),
            limits: Limits::default(),
        }
    }
}
