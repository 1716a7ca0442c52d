//! Reads bytes as choices. One byte gives a small number or an extreme one, since those are where faults are.

use laneway_ipc::bulk::{RegistrationError, Status};
use laneway_ipc::descriptor::Turn;
use laneway_ipc::{Geometry, SlotSizes};

const SIZES: SlotSizes = SlotSizes { request: 1500, response: 1500 };
pub const GEOMETRY: Geometry = Geometry { slots: 4, outgoing: SIZES, incoming: SIZES };

pub struct Input<'a>(pub &'a [u8]);

impl Input<'_> {
    /// Zero once the bytes have run out.
    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn flag(&mut self) -> bool {
        self.byte() & 1 != 0
    }

    pub fn u64(&mut self) -> u64 {
        match self.byte() {
            small @ ..128 => small.into(),
            power @ 128..192 => 1 << (power - 128),
            below => u64::MAX - u64::from(255 - below),
        }
    }

    pub fn u32(&mut self) -> u32 {
        self.u64().try_into().unwrap_or(u32::MAX)
    }

    pub fn turn(&mut self) -> Turn {
        match self.byte() % 4 {
            0 => Turn::Request { len: self.u32() },
            1 => Turn::Response { len: self.u32() },
            2 => Turn::Resume { call: self.u64() },
            _ => Turn::Cancel { call: self.u64() },
        }
    }

    pub fn status(&mut self) -> Status {
        use Status::*;
        let all = [Done, Stopped, Revoked, OutOfRange, ReadOnly, NotForUs, RemoteMemory(RegistrationError::Errno(-1))];
        all[usize::from(self.byte()) % all.len()]
    }
}
