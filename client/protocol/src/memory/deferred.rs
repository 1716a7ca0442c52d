//! Keeping slow destructors off the thread that happens to let go of a value last.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

/// Drops what it is given, on some other thread.
pub type Disposer = Arc<dyn Fn(Box<dyn Send>) + Send + Sync>;

/// A value that goes to a [`Disposer`] when this is dropped. Unmapping and freeing shared memory can take seconds,
/// and the last handle to it is often dropped under the member's lock, which deadlines need.
pub struct Deferred<T: Send + 'static> {
    value: Option<T>,
    disposer: Option<Disposer>,
}

impl<T: Send> Deferred<T> {
    /// With no disposer, the value is dropped in place.
    pub fn new(value: T, disposer: Option<Disposer>) -> Self {
        Self { value: Some(value), disposer }
    }

    pub fn into_inner(mut self) -> T {
        self.disposer = None;
        self.value.take().expect("it is taken only once")
    }
}

impl<T: Send> DerefMut for Deferred<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_mut().expect("it is taken only by drop")
    }
}

impl<T: Send> Deref for Deferred<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.value.as_ref().expect("it is taken only by drop")
    }
}

impl<T: Send> Drop for Deferred<T> {
    fn drop(&mut self) {
        if let Some(dispose) = &self.disposer {
            dispose(Box::new(self.value.take()));
        }
    }
}

impl<T: Send + fmt::Debug> fmt::Debug for Deferred<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}

impl<T: Send + AsFd> AsFd for Deferred<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        T::as_fd(self)
    }
}
