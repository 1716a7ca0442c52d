//! One-sided reads and writes of a peer's exports.

use laneway_ipc::bulk::Direction;

use crate::bulk::handle::Handle;
use crate::bulk::transfers::Target;
use crate::calls::Body;
use crate::state::{Local, Motion};
use crate::{Error, ErrorKind, Member, Memory, Operation};

/// A tag and a body, to send to the export's owner.
type Notify<'a> = Option<(u64, &'a [u8])>;

/// Each of these takes its memory and hands it back: as its result, or in
/// [`Error::into_memory`]. The owner's program takes no part. A transfer that is
/// refused, for its handle, its ranges or its rights, has touched no memory.
impl Member {
    /// Fills `memory` from the export, starting at `offset` in the export.
    pub fn read<M: Memory>(&self, handle: &[u8], memory: M, offset: u64) -> Operation<M> {
        let memory = memory.into_local();
        self.transfer(Direction::Read, handle, &[(offset, 0, memory.size() as u64)], memory, None)
    }

    /// Writes all of `memory` to the export, at `offset` in the export.
    ///
    /// `notify` is sent to the owner as a tagged message, once, after all the data is in
    /// place. A write that fails may have landed in part, and more of it may land until
    /// the export is revoked.
    pub fn write<M: Memory>(&self, handle: &[u8], memory: M, offset: u64, notify: Notify<'_>) -> Operation<M> {
        let memory = memory.into_local();
        self.transfer(Direction::Write, handle, &[(offset, 0, memory.size() as u64)], memory, notify)
    }

    /// Like [`read`](Self::read), for ranges of (remote offset, local offset, length). They move in no particular order.
    pub fn read_many<M: Memory>(&self, handle: &[u8], memory: M, ranges: &[(u64, u64, u64)]) -> Operation<M> {
        self.transfer(Direction::Read, handle, ranges, memory.into_local(), None)
    }

    /// Like [`write`](Self::write), for ranges of (remote offset, local offset, length). They move in no particular order.
    pub fn write_many<M: Memory>(
        &self,
        handle: &[u8],
        memory: M,
        ranges: &[(u64, u64, u64)],
        notify: Notify<'_>,
    ) -> Operation<M> {
        self.transfer(Direction::Write, handle, ranges, memory.into_local(), notify)
    }

    fn transfer<M: Memory>(
        &self,
        direction: Direction,
        handle: &[u8],
        ranges: &[(u64, u64, u64)],
        memory: Local,
        notify: Notify<'_>,
    ) -> Operation<M> {
        let shared = self.shared();
        let plan = || {
            let (peer, token) = Handle::parse(handle, &self.grant.transport_uid)?;
            if peer == self.id().0 {
                return Err(Error::new(
                    ErrorKind::Unsupported,
                    "that export is this member's own: use its memory directly",
                ));
            }
            shared.check_owner(&memory)?;
            let mut motion = Motion::new(Target { peer, token, direction, overflow: false }, ranges, memory.size())?;
            if let Some((tag, body)) = notify {
                let body =
                    if body.len() <= 4096 { Body::Owned(body.into()) } else { Body::pooled(&shared.pool, &[body])? };
                motion.notify = Some((tag, body));
            }
            Ok(motion)
        };
        let motion = plan();
        let ticket = shared.with(|state, now| match motion {
            Ok(motion) => state.transfer(motion, memory, self.timeout, now),
            Err(error) => state.refuse(error, Some(memory), now),
        });
        Operation::of_memory(shared, ticket)
    }
}
