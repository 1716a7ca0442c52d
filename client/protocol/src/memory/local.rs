//! The memory that the program gives to an operation, and gets back with its result.

use std::any::Any;
use std::fmt;
use std::ops::DerefMut;

use super::pool::Extent;

/// Ordinary memory, which is only ever copied.
pub trait HeapMemory: DerefMut<Target = [u8]> + Any + Send + Sync {}

impl<T: DerefMut<Target = [u8]> + Any + Send + Sync> HeapMemory for T {}

pub enum LocalMemory {
    Pooled(Extent),
    Heap(Box<dyn HeapMemory>),
}

impl LocalMemory {
    pub fn size(&self) -> usize {
        match self {
            Self::Pooled(extent) => extent.size(),
            Self::Heap(bytes) => bytes.len(),
        }
    }
}

impl fmt::Debug for LocalMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.size())
    }
}
