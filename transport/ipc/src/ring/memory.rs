//! What the rings lie in. It is a trait so that loom can check the very code that ships, over its own atomics.

use std::sync::atomic::{AtomicU64, Ordering, fence};

use crate::SharedMemory;

pub trait RingMemory {
    type Word: Word;
    /// In each ring.
    const ENTRIES: usize;
    /// The consumer publishes its position this rarely, to leave that cache line alone.
    const PUBLISH_EVERY: u64;

    fn words(&self) -> &[Self::Word];
    fn fence(order: Ordering);
}

/// An atomic `u64`.
pub trait Word {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, value: u64, order: Ordering);
    fn swap(&self, value: u64, order: Ordering) -> u64;
}

impl RingMemory for SharedMemory {
    type Word = AtomicU64;
    const ENTRIES: usize = 1024;
    const PUBLISH_EVERY: u64 = 64;

    #[inline]
    fn words(&self) -> &[AtomicU64] {
        SharedMemory::words(self)
    }

    #[inline]
    fn fence(order: Ordering) {
        fence(order);
    }
}

macro_rules! word {
    ($atomic:ty) => {
        impl Word for $atomic {
            #[inline]
            fn load(&self, order: Ordering) -> u64 {
                <$atomic>::load(self, order)
            }

            #[inline]
            fn store(&self, value: u64, order: Ordering) {
                <$atomic>::store(self, value, order);
            }

            #[inline]
            fn swap(&self, value: u64, order: Ordering) -> u64 {
                <$atomic>::swap(self, value, order)
            }
        }
    };
}

word!(AtomicU64);
#[cfg(test)]
word!(loom::sync::atomic::AtomicU64);
