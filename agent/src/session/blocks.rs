//! Taking a member's blocks of memory, within its namespace's limit.
//!
//! Idle blocks count against that limit too. So a block that does not fit waits a moment, while the namespace's members
//! are asked to let their idle ones go. Whatever names it waits meanwhile.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use laneway_dataplane::Connection;
use laneway_engine::Command;
use laneway_ipc::bulk::RegistrationError;
use laneway_ipc::message::ToMember;
use laneway_ipc::{Block, BlockId, BlockKind};
use rustix::io::Errno;
use tracing::debug;

use super::socket::MemberSocket;
use crate::connect::Offload;
use crate::limits::{Cost, DescriptorPermit, DescriptorQuota, MemberQuota};

const WAIT_FOR_ROOM: Duration = Duration::from_millis(500);
/// A member drops all its idle blocks within this time of the first.
const DROPPING: Duration = Duration::from_millis(20);
/// These are mapped, and count against no limit.
const MOST_WAITING: usize = 16;

struct Waiting {
    id: BlockId,
    len: u64,
    block: Offload<Arc<Block>>,
    until: Instant,
}

pub struct Blocks {
    /// Oldest first.
    waiting: VecDeque<Waiting>,
    descriptors: DescriptorQuota,
    /// Each keeps its descriptor open.
    dma_bufs: BTreeMap<BlockId, DescriptorPermit>,
}

pub fn failed(id: BlockId, error: &io::Error) -> Command<Connection> {
    let errno = error.raw_os_error().unwrap_or(Errno::INVAL.raw_os_error());
    Command::AddBlock { id, block: Err(RegistrationError::Errno(errno)) }
}

impl Blocks {
    pub fn new(descriptors: DescriptorQuota) -> Self {
        Self { waiting: VecDeque::new(), descriptors, dma_bufs: BTreeMap::new() }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.waiting.front().map(|waiting| waiting.until)
    }

    /// Gives the command for the worker, unless the block waits.
    pub async fn add(
        &mut self,
        (id, len, kind, fd): (BlockId, u64, BlockKind, OwnedFd),
        quota: &mut MemberQuota,
        socket: &mut MemberSocket,
    ) -> Option<Command<Connection>> {
        // The agent's may be the last descriptor of a block that it refuses, and closing that frees every page.
        let adopt = move || Block::adopt_populated(id, len, kind, fd).map(|block| Offload::new(Arc::new(block)));
        let block = match tokio::task::spawn_blocking(adopt).await.unwrap_or_else(|error| Err(error.into())) {
            Ok(block) => block,
            Err(error) => {
                debug!(%error, len, "cannot take a block of memory");
                return Some(failed(id, &error));
            }
        };
        if kind == BlockKind::DmaBuf {
            match self.descriptors.take(&quota.namespace, 1) {
                Ok(permit) => drop(self.dma_bufs.insert(id, permit)),
                Err(why) => {
                    quota.refuse_memory(len, &why);
                    return Some(refuse(id, socket));
                }
            }
        }
        if quota.try_admit(Arc::<Block>::clone(&block), len) {
            return Some(Command::AddBlock { id, block: Ok(block.into_inner()) });
        }
        let waiting = Waiting { id, len, block, until: Instant::now() + WAIT_FOR_ROOM };
        if self.waiting.len() == MOST_WAITING || !quota.could_ever_fit(len) {
            return Some(decide(waiting, quota, socket).await);
        }
        quota.announce_shortage();
        socket.tell(ToMember::DropIdleBlocks, Vec::new());
        self.waiting.push_back(waiting);
        None
    }

    /// Takes or refuses the block that has waited longest, if its time is up.
    pub async fn decide_overdue(
        &mut self,
        quota: &mut MemberQuota,
        socket: &mut MemberSocket,
    ) -> Option<Command<Connection>> {
        let waiting = self.waiting.pop_front_if(|waiting| waiting.until <= Instant::now())?;
        Some(decide(waiting, quota, socket).await)
    }

    /// For when the member has dropped a block that counted.
    pub fn on_room(&mut self) {
        for waiting in &mut self.waiting {
            waiting.until = waiting.until.min(Instant::now() + DROPPING);
        }
    }

    /// For a block that the member has dropped. If it was waiting, the worker must first hear that it has failed.
    pub fn withdraw(&mut self, id: BlockId) -> Option<Command<Connection>> {
        self.dma_bufs.remove(&id);
        self.waiting.remove(self.waiting.iter().position(|waiting| waiting.id == id)?)?;
        Some(failed(id, &Errno::DQUOT.into()))
    }
}

async fn decide(waiting: Waiting, quota: &mut MemberQuota, socket: &mut MemberSocket) -> Command<Connection> {
    let Waiting { id, len, block, .. } = waiting;
    if quota.admit(Arc::<Block>::clone(&block), Cost::one_mapping(len)).await.is_ok() {
        return Command::AddBlock { id, block: Ok(block.into_inner()) };
    }
    refuse(id, socket)
}

fn refuse(id: BlockId, socket: &mut MemberSocket) -> Command<Connection> {
    // Before any operation fails for it, or the library might offer the block to the next agent, ahead of its slots.
    socket.tell(ToMember::BlockRefused { id }, Vec::new());
    socket.send_now();
    failed(id, &Errno::DQUOT.into())
}
