//! What reads, writes and exports take as their memory.

use std::sync::Arc;

use laneway_protocol::memory::{Disposer, LocalMemory};

/// What a read, a write or an export can use.
///
/// Lanes reach a [`Buffer`](crate::Buffer) or a [`DeviceBuffer`](crate::DeviceBuffer) with no copy. A `Vec<u8>`, a
/// [`Host`](crate::Host) or a [`ReadOnly`](crate::ReadOnly) is copied a piece at a time, which overlaps with the
/// transfer. A [`List`] stands for its parts in a row.
pub trait Memory: sealed::Sealed + Send + 'static {}

/// Memory of which there can be several handles: a [`Buffer`](crate::Buffer) or a [`DeviceBuffer`](crate::DeviceBuffer).
pub trait Registered: Memory + Clone {}

pub(crate) mod sealed {
    use laneway_protocol::memory::{Disposer, LocalMemory};

    pub trait Sealed: Sized {
        /// What must not be dropped under the member's lock goes to `disposer`, unless it is taken back.
        fn into_local(self, disposer: &Disposer) -> LocalMemory;

        fn from_local(local: LocalMemory) -> Option<Self>;

        /// Another handle to the same bytes, if there can be one.
        fn share(&self) -> Option<Self> {
            None
        }
    }

    /// Any memory but a list.
    pub trait Part {}

    /// Memory that the program owns, and can change.
    pub trait Ordinary: Part {}
}

/// Several buffers that stand for their bytes in a row, so that one transfer, one notify or one export covers them all.
#[derive(Clone, Debug)]
pub struct List<M>(pub Vec<M>);

impl<M: Memory + sealed::Part> Memory for List<M> {}

impl<M: Memory + sealed::Part> sealed::Sealed for List<M> {
    fn into_local(self, disposer: &Disposer) -> LocalMemory {
        LocalMemory::list(self.0.into_iter().map(|part| part.into_local(disposer)).collect())
    }

    fn from_local(local: LocalMemory) -> Option<Self> {
        let LocalMemory::List(list) = local else { return None };
        Arc::into_inner(list)?.into_parts().into_iter().map(M::from_local).collect::<Option<_>>().map(Self)
    }
}
