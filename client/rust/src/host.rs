//! Ordinary memory, which the program gives with its owner and gets back.

use std::any::Any;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use laneway_protocol::memory::{CopiedMemory, Deferred, Disposer, LocalMemory};
use laneway_protocol::{Error, ErrorKind, copy};

use crate::memory::{Memory, sealed};

/// A `Vec` of this size takes long to free.
const SLOW_TO_FREE: usize = 4 << 20;

/// Any owner of contiguous bytes, such as a `Box<[u8]>` or a mapped file. It must always give the same number of them.
#[derive(Clone, Debug)]
pub struct Host<T>(pub T);

/// Like [`Host`], for bytes that cannot be changed, such as an `Arc<[u8]>`. It can be the source of a write, and an
/// export that is not writable.
#[derive(Clone, Debug)]
pub struct ReadOnly<T>(pub T);

trait Owner: Any + Send {
    fn bytes(&mut self) -> &[u8];
    fn bytes_mut(&mut self) -> Option<&mut [u8]>;
}

impl<T: AsMut<[u8]> + Send + 'static> Owner for Host<T> {
    fn bytes(&mut self) -> &[u8] {
        self.0.as_mut()
    }

    fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        Some(self.0.as_mut())
    }
}

impl<T: AsRef<[u8]> + Send + 'static> Owner for ReadOnly<T> {
    fn bytes(&mut self) -> &[u8] {
        self.0.as_ref()
    }

    fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        None
    }
}

struct Owned {
    owner: Mutex<Deferred<Box<dyn Owner>>>,
    size: usize,
    is_plain: bool,
    is_read_only: bool,
}

impl Owned {
    /// `is_plain` says that the owner's code is not the program's.
    fn lend(mut owner: impl Owner, is_plain: bool, disposer: &Disposer) -> LocalMemory {
        let size = owner.bytes().len();
        let is_read_only = owner.bytes_mut().is_none();
        let disposer = (!is_plain || size >= SLOW_TO_FREE).then(|| disposer.clone());
        let owner = Mutex::new(Deferred::new(Box::new(owner) as Box<dyn Owner>, disposer));
        LocalMemory::Copied(Arc::new(Self { owner, size, is_plain, is_read_only }))
    }

    fn take_back<T: Owner>(local: LocalMemory) -> Option<T> {
        let LocalMemory::Copied(memory) = local else { return None };
        let this = Arc::into_inner((memory as Arc<dyn Any + Send + Sync>).downcast::<Self>().ok()?)?;
        let owner = this.owner.into_inner().unwrap_or_else(PoisonError::into_inner).into_inner();
        (owner as Box<dyn Any>).downcast().ok().map(|owner| *owner)
    }

    fn lock(&self) -> MutexGuard<'_, Deferred<Box<dyn Owner>>> {
        self.owner.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl CopiedMemory for Owned {
    fn size(&self) -> usize {
        self.size
    }

    fn gather(&self, ranges: &[Range<usize>], into: &mut [u8]) -> Result<(), Error> {
        copy::gather(self.lock().bytes(), ranges, into);
        Ok(())
    }

    fn scatter(&self, ranges: &[Range<usize>], from: &[u8]) -> Result<(), Error> {
        let mut owner = self.lock();
        let bytes = owner.bytes_mut().ok_or_else(|| Error::new(ErrorKind::Denied, "the memory is read-only"))?;
        copy::scatter(bytes, ranges, from);
        Ok(())
    }

    fn is_plain(&self) -> bool {
        self.is_plain
    }

    fn is_read_only(&self) -> bool {
        self.is_read_only
    }
}

/// Runs `access` on the bytes of a part that is [`sealed::Ordinary`], while no copy touches them.
pub(crate) fn with<R>(part: &LocalMemory, access: impl FnOnce(&mut [u8]) -> R) -> R {
    let owned = if let LocalMemory::Copied(memory) = part { (&**memory as &dyn Any).downcast_ref() } else { None };
    access(Owned::lock(owned.expect("it is ordinary")).bytes_mut().expect("it is not read-only"))
}

impl Memory for Vec<u8> {}
impl sealed::Part for Vec<u8> {}
impl sealed::Ordinary for Vec<u8> {}

impl sealed::Sealed for Vec<u8> {
    fn into_local(self, disposer: &Disposer) -> LocalMemory {
        Owned::lend(Host(self), true, disposer)
    }

    fn from_local(local: LocalMemory) -> Option<Self> {
        Owned::take_back(local).map(|Host(bytes)| bytes)
    }
}

impl<T: AsMut<[u8]> + Send + 'static> Memory for Host<T> {}
impl<T> sealed::Part for Host<T> {}
impl<T> sealed::Ordinary for Host<T> {}

impl<T: AsMut<[u8]> + Send + 'static> sealed::Sealed for Host<T> {
    fn into_local(self, disposer: &Disposer) -> LocalMemory {
        Owned::lend(self, false, disposer)
    }

    fn from_local(local: LocalMemory) -> Option<Self> {
        Owned::take_back(local)
    }
}

impl<T: AsRef<[u8]> + Send + 'static> Memory for ReadOnly<T> {}
impl<T> sealed::Part for ReadOnly<T> {}

impl<T: AsRef<[u8]> + Send + 'static> sealed::Sealed for ReadOnly<T> {
    fn into_local(self, disposer: &Disposer) -> LocalMemory {
        Owned::lend(self, false, disposer)
    }

    fn from_local(local: LocalMemory) -> Option<Self> {
        Owned::take_back(local)
    }
}
