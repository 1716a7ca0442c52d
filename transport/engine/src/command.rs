//! What the agent's control side tells an engine, and what it hears back.

use std::sync::Arc;

use laneway_ipc::bulk::RegistrationError;
use laneway_ipc::descriptor::LaneSetId;
use laneway_ipc::{Block, BlockId, Geometry};

use crate::fault::Fault;
use crate::frame::LaneSetIdentity;
use crate::ids::{Generation, LaneId};

/// What stays fixed for as long as a lane set is attached.
#[derive(Clone, Debug)]
pub struct LaneSetParams {
    pub identity: LaneSetIdentity,
    pub geometry: Geometry,
    pub lanes: u8,
    /// True at the end that connects last, which sends the first Hello.
    pub speaks_first: bool,
    /// A random number. The other end knows by a change of it that this agent has restarted.
    pub instance: u64,
}

#[derive(Debug)]
pub enum Command<Connection> {
    /// The id must be unused, or have been reported [`Report::Detached`].
    Attach {
        lane_set: LaneSetId,
        params: LaneSetParams,
    },
    /// The lane must have had no connection, or its last must have been reported [`Report::LaneDown`].
    AddLane {
        lane_set: LaneSetId,
        lane: LaneId,
        generation: Generation,
        connection: Connection,
    },
    FailLane {
        lane_set: LaneSetId,
        lane: LaneId,
        fault: Fault,
    },
    Detach {
        lane_set: LaneSetId,
    },
    /// Transfers and exports that name a block wait for this.
    AddBlock {
        id: BlockId,
        block: Result<Arc<Block>, RegistrationError>,
    },
    DropBlock {
        id: BlockId,
    },
    /// The member has left, and its peers are to be told.
    Leave,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Report {
    LaneReady {
        lane_set: LaneSetId,
        lane: LaneId,
        generation: Generation,
    },
    /// The lane has been fenced.
    LaneDown {
        lane_set: LaneSetId,
        lane: LaneId,
        generation: Generation,
        fault: Fault,
    },
    PeerLeft {
        lane_set: LaneSetId,
    },
    /// Nothing touches the lane set's region any more.
    Detached {
        lane_set: LaneSetId,
    },
    /// After [`Command::Leave`], every peer has heard of it or cannot be reached.
    Parted,
    /// The member broke the rules, and is no longer listened to.
    Expelled {
        reason: String,
    },
}
