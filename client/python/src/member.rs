//! This process, as one member of a transport.

use std::borrow::Cow;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Context;

use laneway::{Access, Operation};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::buffer::Part;
use crate::cuda::GpuTensor;
use crate::device_buffer::DeviceBuffer;
use crate::errors::OrRaise;
use crate::events::Events;
use crate::export::Export;
use crate::future::{Future, Outcome};
use crate::memory::{Bytes, bulk_memory, with_joined_body};
use crate::message::Message;
use crate::peer::Peer;
use crate::requests::Requests;
use crate::session::Session;
use crate::{args, blocking, gil, stats};

type Any<'a, 'py> = &'a Bound<'py, PyAny>;

#[pyfunction]
pub fn join(
    py: Python<'_>,
    transport: String,
    socket: Option<PathBuf>,
    local_rank: Option<Any>,
    near: Option<String>,
    ready: bool,
    timeout: Option<Any>,
) -> PyResult<Member> {
    let mut join = laneway::join(transport).ready(ready);
    if let Some(socket) = socket {
        join = join.socket(socket);
    }
    if let Some(local_rank) = local_rank {
        join = match local_rank.extract::<String>() {
            Ok(word) if word == "any" => join.any_local_rank(),
            Ok(_) => return Err(args::wrong_type(local_rank, &"local_rank", "an integer or \"any\"")),
            Err(_) => join.local_rank(args::unsigned(local_rank, "local_rank")?),
        };
    }
    if let Some(near) = near {
        join = join.near(near);
    }
    if let Some(timeout) = args::seconds(timeout, "timeout")? {
        join = join.timeout(timeout);
    }
    Ok(Member { session: Session::new(complete(py, join.into_future())?) })
}

/// Blocks, where Python has no use for a future. Ctrl-C cancels it.
fn complete<T: Send>(
    py: Python<'_>,
    mut future: impl std::future::Future<Output = Result<T, laneway::Error>> + Unpin + Send,
) -> PyResult<T> {
    blocking::wait(py, |thread| Pin::new(&mut future).poll(&mut Context::from_waker(thread)))?.or_raise(py)
}

/// A process that has joined a transport, from laneway.join. A `with` block closes it at its end.
#[pyclass(frozen, weakref, module = "laneway")]
pub struct Member {
    session: Arc<Session>,
}

enum Extent<'a, 'py> {
    Offset(Option<Any<'a, 'py>>),
    Ranges(Any<'a, 'py>),
}

impl Member {
    fn begin(&self, py: Python<'_>, timeout: Option<Any>) -> PyResult<Cow<'_, laneway::Member>> {
        self.session.begin(py)?;
        let member = &self.session.member;
        let timeout = args::seconds(timeout, "timeout")?;
        Ok(timeout.map_or(Cow::Borrowed(member), |timeout| Cow::Owned(member.with_timeout(timeout))))
    }

    fn future<T: Into<Outcome> + 'static>(&self, operation: Operation<T>) -> Future {
        Future::new(&self.session, operation)
    }

    fn own<'a>(&self, peer: Option<&'a Peer>) -> PyResult<Option<&'a laneway::Peer>> {
        match peer {
            Some(peer) if !Arc::ptr_eq(&peer.session, &self.session) => {
                Err(PyValueError::new_err("that Peer came from another member: ask this one for it"))
            }
            _ => Ok(peer.map(|peer| &peer.peer)),
        }
    }

    /// `write` is `None` for a read, and else holds the `notify`.
    fn transfer(
        &self,
        (handle, buffer): (Any, Any),
        extent: Extent,
        write: Option<Option<Any>>,
        timeout: Option<Any>,
    ) -> PyResult<Future> {
        let py = handle.py();
        let member = self.begin(py, timeout)?;
        let handle = Bytes::of(handle, &"the handle")?;
        let memory = bulk_memory(buffer, write.is_none(), &self.session)?;
        let ranges = match extent {
            Extent::Offset(offset) => vec![(args::unsigned_or(offset, "offset", 0)?, 0, memory.0.size() as u64)],
            Extent::Ranges(ranges) => args::ranges(ranges)?,
        };
        let notify = write.flatten().map(notify).transpose()?;
        let notify = notify.as_ref().map(|(tag, body)| (*tag, &body[..]));
        let operation = match write {
            None => member.read_many(&handle, memory, &ranges),
            Some(_) => member.write_many(&handle, memory, &ranges, notify),
        };
        Ok(self.future(operation).transferring())
    }
}

fn notify(notify: Any) -> PyResult<(u64, Vec<u8>)> {
    let pair = notify.extract::<(Bound<'_, PyAny>, Bound<'_, PyAny>)>();
    let (tag, body) = pair.map_err(|_| args::wrong_type(notify, &"notify", "a tuple of a tag and a body"))?;
    Ok((args::unsigned(&tag, "the tag of notify")?, with_joined_body(&body, <[u8]>::to_vec)?))
}

#[pymethods]
impl Member {
    /// This incarnation's id, a 64-bit number.
    #[getter]
    fn id(&self) -> u64 {
        self.session.member.id().into()
    }

    /// The role whose selector matched this pod.
    #[getter]
    fn role(&self) -> &str {
        self.session.member.role()
    }

    /// The pod's index times the role's processesPerPod, plus the local rank.
    #[getter]
    fn rank(&self) -> u32 {
        self.session.member.rank()
    }

    /// Waits until the member of that role and rank is ready, and returns that incarnation of it.
    ///
    /// This member's own rank gives a Peer that calls itself.
    #[pyo3(signature = (role, rank, *, timeout=None))]
    fn peer(&self, py: Python<'_>, role: &str, rank: Any, timeout: Option<Any>) -> PyResult<Peer> {
        let operation = self.begin(py, timeout)?.peer(role, args::unsigned(rank, "rank")?);
        Ok(Peer::new(&self.session, complete(py, operation)?))
    }

    /// Like peer(), but returns a Future, which a coroutine can await.
    #[pyo3(signature = (role, rank, *, timeout=None))]
    fn find_peer(&self, py: Python<'_>, role: &str, rank: Any, timeout: Option<Any>) -> PyResult<Future> {
        Ok(self.future(self.begin(py, timeout)?.peer(role, args::unsigned(rank, "rank")?)).finding(Peer::object))
    }

    /// Waits until that incarnation is ready.
    #[pyo3(signature = (id, *, timeout=None))]
    fn peer_by_id(&self, py: Python<'_>, id: Any, timeout: Option<Any>) -> PyResult<Peer> {
        let operation = self.begin(py, timeout)?.peer_by_id(args::unsigned::<u64>(id, "id")?.into());
        Ok(Peer::new(&self.session, complete(py, operation)?))
    }

    /// The peers of a role that are ready now, in order of rank. This member is not among them.
    fn peers(&self, py: Python<'_>, role: &str) -> PyResult<Vec<Peer>> {
        let peers = self.begin(py, None)?.peers(role).into_iter().map(|peer| Peer::new(&self.session, peer)).collect();
        // For the warning about an unknown role.
        self.session.enter(py).map(|()| peers)
    }

    /// How many members a role has when it is complete, or None if the Transport gives it no replicas.
    fn role_size(&self, py: Python<'_>, role: &str) -> PyResult<Option<u32>> {
        self.begin(py, None)?.role_size(role).or_raise(py)
    }

    /// What this member has done since it joined, and what it holds now.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.session.enter(py).and_then(|()| stats::stats(py, &self.session))
    }

    /// The operations in progress, oldest first, with what each is waiting for.
    fn pending<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.session.enter(py).and_then(|()| stats::pending(py, &self.session))
    }

    /// The requests that peers make, for `for` or `async for`.
    fn requests(&self, py: Python<'_>) -> PyResult<Requests> {
        self.session.enter(py).map(|()| Requests::new(&self.session, None))
    }

    /// What happens to peers from now on, after a "ready" for each that is ready.
    fn events(&self, py: Python<'_>) -> PyResult<Events> {
        self.session.enter(py).map(|()| Events::new(&self.session))
    }

    /// Lets peers find a member that joined with ready=False.
    fn ready(&self, py: Python<'_>) -> PyResult<()> {
        self.begin(py, None).map(|member| member.ready())
    }

    /// Refuses new calls with Draining, for good. The future ends when those that had arrived are answered.
    #[pyo3(signature = (*, timeout=None))]
    fn drain(&self, py: Python<'_>, timeout: Option<Any>) -> PyResult<Future> {
        Ok(self.future(self.begin(py, timeout)?.drain()))
    }

    /// Receives the oldest message whose tag agrees with `tag` in the bits of `mask`, from `peer` if one is given.
    ///
    /// Cancelling or dropping the future loses no message.
    #[pyo3(signature = (tag, *, mask=None, peer=None, timeout=None))]
    fn recv(&self, tag: Any, mask: Option<Any>, peer: Option<&Peer>, timeout: Option<Any>) -> PyResult<Future> {
        let member = self.begin(tag.py(), timeout)?;
        let tag = args::unsigned(tag, "tag")?;
        let mask = args::unsigned_or(mask, "mask", u64::MAX)?;
        Ok(self.future(member.recv_matching(tag, mask, self.own(peer)?)).receiving(Message::object))
    }

    /// Drops the messages that nobody has received from peers that have gone, and returns how many there were.
    ///
    /// They are kept until this is called. Once there are 16,384 of them, or 256 MiB, the sends of live peers wait.
    fn discard_gone_messages(&self, py: Python<'_>) -> PyResult<usize> {
        let member = self.begin(py, None)?;
        Ok(gil::without_gil(py, || member.discard_gone_messages()))
    }

    /// Takes `size` bytes that lanes reach with no copy from this member's pool. They hold whatever it last had there.
    fn alloc<'py>(&self, size: Any<'_, 'py>) -> PyResult<Bound<'py, PyAny>> {
        let py = size.py();
        let memory = self.begin(py, None)?.alloc(args::unsigned(size, "size")?).or_raise(py)?;
        Part::whole(&self.session, memory).into_buffer(py)
    }

    /// Takes a contiguous CUDA tensor, by dma-buf, after waiting for the work that produces it.
    ///
    /// That needs the Verbs provider. With `staging`, it is copied through pinned host memory wherever lanes cannot
    /// reach a dma-buf, as on Tcp and Local. Without, it is never copied.
    #[pyo3(signature = (tensor, *, staging=false))]
    fn register(&self, tensor: Any, staging: bool) -> PyResult<DeviceBuffer> {
        let py = tensor.py();
        let member = self.begin(py, None)?;
        let described = GpuTensor::of(tensor)?;
        let read_only = described.is_read_only;
        let memory = described.into_memory(py, self.session.hold(tensor.clone().unbind()));
        let buffer =
            memory.and_then(|memory| gil::without_gil(py, || member.register_cuda(memory, staging)).or_raise(py));
        self.session.enter(py)?;
        Ok(DeviceBuffer::new(&self.session, buffer?, read_only))
    }

    /// Lets peers read `buffer`: any contiguous memory or tensor, or a list of such, which stands for its parts in a row.
    ///
    /// Memory from alloc() or register() is reached with no copy. This process copies any other for its peers.
    /// With `to`, only that peer may. It ends when it is revoked, after `ttl` seconds, or when this member leaves.
    #[pyo3(signature = (buffer, *, writable=false, to=None, ttl=None))]
    fn export(&self, buffer: Any, writable: bool, to: Option<&Peer>, ttl: Option<Any>) -> PyResult<Export> {
        let py = buffer.py();
        let member = self.begin(py, None)?;
        let ttl = args::seconds(ttl, "ttl")?;
        let access = if writable { Access::READ_WRITE } else { Access::READ };
        let access = to.map_or(access, |to| access.to(&to.peer));
        let access = ttl.map_or(access, |ttl| access.ttl(ttl));
        let export = member.export(bulk_memory(buffer, writable, &self.session)?, access).or_raise(py);
        self.session.enter(py)?;
        Ok(Export::new(py, &self.session, export?, ttl.is_some_and(|ttl| ttl != std::time::Duration::MAX)))
    }

    /// Fills `buffer`, or a list of buffers in a row, from an export, starting at `offset` in the export.
    ///
    /// Memory from alloc() or register() is not copied, and any other once. Leave it alone until the future has ended.
    #[pyo3(signature = (handle, buffer, offset=None, *, timeout=None), text_signature = "($self, handle, buffer, offset=0, *, timeout=None)")]
    fn read(&self, handle: Any, buffer: Any, offset: Option<Any>, timeout: Option<Any>) -> PyResult<Future> {
        self.transfer((handle, buffer), Extent::Offset(offset), None, timeout)
    }

    /// Writes all of `buffer`, or of a list of buffers in a row, to an export, at `offset` in the export.
    ///
    /// `notify`, a tag and a body, reaches the owner's recv() once, after all the data. A write that fails may have
    /// landed in part, and more of it may land until the export is revoked.
    #[pyo3(
        signature = (handle, buffer, offset=None, *, notify=None, timeout=None),
        text_signature = "($self, handle, buffer, offset=0, *, notify=None, timeout=None)"
    )]
    fn write(
        &self,
        handle: Any,
        buffer: Any,
        offset: Option<Any>,
        notify: Option<Any>,
        timeout: Option<Any>,
    ) -> PyResult<Future> {
        self.transfer((handle, buffer), Extent::Offset(offset), Some(notify), timeout)
    }

    /// Like read(), for rows of (remote offset, local offset, length): a sequence, or an integer array of shape (n, 3).
    #[pyo3(signature = (handle, buffer, ranges, *, timeout=None))]
    fn read_many(&self, handle: Any, buffer: Any, ranges: Any, timeout: Option<Any>) -> PyResult<Future> {
        self.transfer((handle, buffer), Extent::Ranges(ranges), None, timeout)
    }

    /// Like write(), for rows of (remote offset, local offset, length): a sequence, or an integer array of shape (n, 3).
    #[pyo3(signature = (handle, buffer, ranges, *, notify=None, timeout=None))]
    fn write_many(
        &self,
        handle: Any,
        buffer: Any,
        ranges: Any,
        notify: Option<Any>,
        timeout: Option<Any>,
    ) -> PyResult<Future> {
        self.transfer((handle, buffer), Extent::Ranges(ranges), Some(notify), timeout)
    }

    /// Leaves the transport. Replies already given are still delivered; operations in progress end with Cancelled.
    fn close(&self, py: Python<'_>) {
        self.session.close(py);
    }

    /// Whether the membership has ended, for any reason.
    #[getter]
    fn closed(&self) -> bool {
        self.session.member.closed().is_some()
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) {
        self.close(py);
    }

    fn __repr__(&self) -> String {
        format!("<Member {}-{}, {}>", self.role(), self.rank(), self.session.member.id())
    }
}
