//! Every public item of the crate `laneway` 0.1.0 with its signature and its traits, as rustdoc lists them.
//!
//! Nothing here runs. The file stops compiling when an item goes or changes.

use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::ops::{Deref, Range};
use std::os::fd::AsFd;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::PathBuf;
use std::pin::Pin;
use std::time::{Duration, Instant};

use laneway::{
    Access, Buffer, DeviceBuffer, Error, ErrorKind, Event, Events, Export, Join, Member, MemberId, Memory, Message,
    Operation, Peer, Registered, Reply, Request, Requests,
};

pub fn access_traits() {
    fn has<T>()
    where
        T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe,
        T: Clone + Copy + Debug,
    {
    }
    has::<Access>();
}

pub const ACCESS_READ: Access = Access::READ;

pub const ACCESS_READ_WRITE: Access = Access::READ_WRITE;

pub fn access_to(this: Access, peer: &Peer) -> Access {
    Access::to(this, peer)
}

pub fn access_ttl(this: Access, ttl: Duration) -> Access {
    Access::ttl(this, ttl)
}

pub fn buffer_traits() {
    fn has<T>()
    where
        T: Send + Sync + Unpin + Clone + Deref<Target = [u8]>,
        T: AsRef<[u8]> + Debug + Memory + Registered,
    {
    }
    has::<Buffer>();
}

pub fn buffer_slice(this: &Buffer, range: Range<usize>) -> Buffer {
    Buffer::slice(this, range)
}

pub fn buffer_get_mut(this: &mut Buffer) -> Option<&mut [u8]> {
    Buffer::get_mut(this)
}

pub fn buffer_write_at(this: &Buffer, offset: usize, bytes: &[u8]) {
    Buffer::write_at(this, offset, bytes)
}

pub fn device_buffer_traits() {
    fn has<T>()
    where
        T: Send + Sync + Unpin + Clone + Debug,
        T: Memory + Registered,
    {
    }
    has::<DeviceBuffer>();
}

pub fn device_buffer_len(this: &DeviceBuffer) -> usize {
    DeviceBuffer::len(this)
}

pub fn device_buffer_is_empty(this: &DeviceBuffer) -> bool {
    DeviceBuffer::is_empty(this)
}

pub fn device_buffer_slice(this: &DeviceBuffer, range: Range<usize>) -> DeviceBuffer {
    DeviceBuffer::slice(this, range)
}

pub fn error_traits() {
    fn has<T>()
    where
        T: Send + Sync + Unpin + Clone + Debug,
        T: std::error::Error + Display,
    {
    }
    has::<Error>();
}

pub fn error_into_memory<M: Memory>(this: Error) -> Option<M> {
    Error::into_memory(this)
}

pub fn error_kind(this: &Error) -> ErrorKind {
    Error::kind(this)
}

pub fn error_may_have_run(this: &Error) -> bool {
    Error::may_have_run(this)
}

pub fn error_code(this: &Error) -> Option<u32> {
    Error::code(this)
}

pub fn error_kind_traits() {
    fn has<T>()
    where
        T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe,
        T: Clone + Copy + Debug + PartialEq + Eq,
        T: Hash,
    {
    }
    has::<ErrorKind>();
}

pub const ERROR_KINDS: [ErrorKind; 13] = [
    ErrorKind::Timeout,
    ErrorKind::Cancelled,
    ErrorKind::PeerGone,
    ErrorKind::Unfenced,
    ErrorKind::Revoked,
    ErrorKind::OutOfRange,
    ErrorKind::Draining,
    ErrorKind::Denied,
    ErrorKind::RankTaken,
    ErrorKind::LimitExceeded,
    ErrorKind::Unsupported,
    ErrorKind::Forked,
    ErrorKind::Remote,
];

pub fn event_traits() {
    fn has<T>()
    where
        T: Send + Sync + Unpin + Clone + Debug,
    {
    }
    has::<Event>();
}

pub const EVENTS: [fn(Peer) -> Event; 5] = [Event::Ready, Event::Draining, Event::Gone, Event::Down, Event::Up];

pub fn events_traits() {
    fn has<T>()
    where
        T: Send + Sync + Unpin + Iterator<Item = Event> + Debug,
    {
    }
    has::<Events>();
}

pub fn events_recv(this: &mut Events) -> impl Future<Output = Option<Event>> + Send {
    Events::recv(this)
}

pub fn export_traits() {
    fn has<T>()
    where
        T: Send + Sync + Unpin + Debug,
    {
    }
    has::<Export<Buffer>>();
    has::<Export>();
    has::<Export<DeviceBuffer>>();
}

pub fn export_handle<M: Registered>(this: &Export<M>) -> &[u8] {
    Export::handle(this)
}

pub fn export_memory<M: Registered>(this: &Export<M>) -> &M {
    Export::memory(this)
}

pub fn export_revoke<M: Registered>(this: Export<M>) -> Operation<M> {
    Export::revoke(this)
}

pub fn join_traits() {
    fn has<T>()
    where
        T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe,
        T: Clone
            + Debug
            + IntoFuture<
                Output = Result<Member, Error>,
                IntoFuture = Pin<Box<dyn Future<Output = Result<Member, Error>> + Send>>,
            >,
    {
    }
    has::<Join>();
}

pub fn join_socket(this: Join, path: impl Into<PathBuf>) -> Join {
    Join::socket(this, path)
}

pub fn join_local_rank(this: Join, local_rank: u32) -> Join {
    Join::local_rank(this, local_rank)
}

pub fn join_near(this: Join, place: impl Into<String>) -> Join {
    Join::near(this, place)
}

pub fn join_ready(this: Join, ready: bool) -> Join {
    Join::ready(this, ready)
}

pub fn join_timeout(this: Join, timeout: Duration) -> Join {
    Join::timeout(this, timeout)
}

pub fn join_wait(this: Join) -> Result<Member, Error> {
    Join::wait(this)
}

pub const MAX_BODY: usize = laneway::MAX_BODY;

pub fn member_traits() {
    fn has<T>()
    where
        T: Send + Sync + Unpin + Clone + Debug,
    {
    }
    has::<Member>();
}

pub fn member_alloc(this: &Member, len: usize) -> Result<Buffer, Error> {
    Member::alloc(this, len)
}

pub fn member_register(this: &Member, dma_buf: impl AsFd, range: Range<usize>) -> Result<DeviceBuffer, Error> {
    Member::register(this, dma_buf, range)
}

pub fn member_export<M: Registered>(this: &Member, memory: M, access: Access) -> Result<Export<M>, Error> {
    Member::export(this, memory, access)
}

pub fn member_id(this: &Member) -> MemberId {
    Member::id(this)
}

pub fn member_role(this: &Member) -> &str {
    Member::role(this)
}

pub fn member_rank(this: &Member) -> u32 {
    Member::rank(this)
}

pub fn member_with_timeout(this: &Member, timeout: Duration) -> Member {
    Member::with_timeout(this, timeout)
}

pub fn member_peer(this: &Member, role: &str, rank: u32) -> Operation<Peer> {
    Member::peer(this, role, rank)
}

pub fn member_peer_by_id(this: &Member, id: MemberId) -> Operation<Peer> {
    Member::peer_by_id(this, id)
}

pub fn member_peers(this: &Member, role: &str) -> Vec<Peer> {
    Member::peers(this, role)
}

pub fn member_requests(this: &Member) -> Requests {
    Member::requests(this)
}

pub fn member_events(this: &Member) -> Events {
    Member::events(this)
}

pub fn member_ready(this: &Member) {
    Member::ready(this)
}

pub fn member_drain(this: &Member) -> Operation<()> {
    Member::drain(this)
}

pub fn member_close(this: &Member) {
    Member::close(this)
}

pub fn member_closed(this: &Member) -> Option<Error> {
    Member::closed(this)
}

pub fn member_recv(this: &Member, tag: u64) -> Operation<Message> {
    Member::recv(this, tag)
}

pub fn member_recv_matching(this: &Member, tag: u64, mask: u64, peer: Option<&Peer>) -> Operation<Message> {
    Member::recv_matching(this, tag, mask, peer)
}

pub fn member_read<M: Memory>(this: &Member, handle: &[u8], memory: M, offset: u64) -> Operation<M> {
    Member::read(this, handle, memory, offset)
}

pub fn member_write<M: Memory>(
    this: &Member,
    handle: &[u8],
    memory: M,
    offset: u64,
    notify: Option<(u64, &[u8])>,
) -> Operation<M> {
    Member::write(this, handle, memory, offset, notify)
}

pub fn member_read_many<M: Memory>(
    this: &Member,
    handle: &[u8],
    memory: M,
    ranges: &[(u64, u64, u64)],
) -> Operation<M> {
    Member::read_many(this, handle, memory, ranges)
}

pub fn member_write_many<M: Memory>(
    this: &Member,
    handle: &[u8],
    memory: M,
    ranges: &[(u64, u64, u64)],
    notify: Option<(u64, &[u8])>,
) -> Operation<M> {
    Member::write_many(this, handle, memory, ranges, notify)
}

pub fn member_id_traits() {
    fn has<T>()
    where
        T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe,
        T: Clone + Copy + Debug + PartialEq + Eq,
        T: PartialOrd + Ord + Hash + From<u64> + Into<u64>,
        T: Display,
    {
    }
    has::<MemberId>();
}

pub fn memory_implies<M: Memory>() {
    fn has<M: Send + 'static>() {}
    has::<M>();
}

pub fn memory_types() {
    fn is<M: Memory>() {}
    is::<Buffer>();
    is::<DeviceBuffer>();
    is::<Vec<u8>>();
}

pub fn message_traits() {
    fn has<T>()
    where
        T: Send + Sync + Unpin + Debug,
    {
    }
    has::<Message>();
}

pub fn message_tag(this: &Message) -> u64 {
    Message::tag(this)
}

pub fn message_body(this: &Message) -> &[u8] {
    Message::body(this)
}

pub fn message_peer(this: &Message) -> &Peer {
    Message::peer(this)
}

pub fn operation_traits() {
    fn has<T>()
    where
        T: Send + Sync + Unpin + Future<Output = Result<Buffer, Error>> + Debug,
    {
    }
    has::<Operation<Buffer>>();
}

pub fn operation_wait<T>(this: Operation<T>) -> Result<T, Error> {
    Operation::wait(this)
}

pub fn operation_is_done<T>(this: &Operation<T>) -> bool {
    Operation::is_done(this)
}

pub fn operation_cancel<T>(this: &Operation<T>) {
    Operation::cancel(this)
}

pub fn peer_traits() {
    fn has<T>()
    where
        T: Send + Sync + Unpin + Clone + Display,
        T: Debug,
    {
    }
    has::<Peer>();
}

pub fn peer_id(this: &Peer) -> MemberId {
    Peer::id(this)
}

pub fn peer_role(this: &Peer) -> &str {
    Peer::role(this)
}

pub fn peer_rank(this: &Peer) -> u32 {
    Peer::rank(this)
}

pub fn peer_with_timeout(this: &Peer, timeout: Duration) -> Peer {
    Peer::with_timeout(this, timeout)
}

pub fn peer_request_slot_size(this: &Peer) -> usize {
    Peer::request_slot_size(this)
}

pub fn peer_response_slot_size(this: &Peer) -> usize {
    Peer::response_slot_size(this)
}

pub fn peer_call(this: &Peer, op: u32, body: &[u8]) -> Operation<Reply> {
    Peer::call(this, op, body)
}

pub fn peer_call_parts(this: &Peer, op: u32, parts: &[&[u8]]) -> Operation<Reply> {
    Peer::call_parts(this, op, parts)
}

pub fn peer_call_into(this: &Peer, op: u32, parts: &[&[u8]], into: Buffer) -> Operation<Buffer> {
    Peer::call_into(this, op, parts, into)
}

pub fn peer_send(this: &Peer, tag: u64, body: &[u8]) -> Operation<()> {
    Peer::send(this, tag, body)
}

pub fn registered_implies<M: Registered>() {
    fn has<M: Memory + Clone>() {}
    has::<M>();
}

pub fn registered_types() {
    fn is<M: Registered>() {}
    is::<Buffer>();
    is::<DeviceBuffer>();
}

pub fn reply_traits() {
    fn has<T>()
    where
        T: Send + Sync + Unpin + Deref<Target = [u8]> + AsRef<[u8]>,
        T: Debug,
    {
    }
    has::<Reply>();
}

pub fn request_traits() {
    fn has<T>()
    where
        T: Send + Sync + Unpin + Debug,
    {
    }
    has::<Request>();
}

pub fn request_op(this: &Request) -> u32 {
    Request::op(this)
}

pub fn request_body(this: &Request) -> &[u8] {
    Request::body(this)
}

pub fn request_peer(this: &Request) -> &Peer {
    Request::peer(this)
}

pub fn request_deadline(this: &Request) -> Option<Instant> {
    Request::deadline(this)
}

pub fn request_reply(this: Request, body: &[u8]) -> Result<(), Error> {
    Request::reply(this, body)
}

pub fn request_reply_parts(this: Request, parts: &[&[u8]]) -> Result<(), Error> {
    Request::reply_parts(this, parts)
}

pub fn request_reply_with(this: Request, len: usize, write: impl FnOnce(&[u8], &mut [u8])) -> Result<(), Error> {
    Request::reply_with(this, len, write)
}

pub fn request_fail(this: Request, code: u32, text: impl Into<String>) {
    Request::fail(this, code, text)
}

pub fn requests_traits() {
    fn has<T>()
    where
        T: Send + Sync + Unpin + Clone + Iterator<Item = Request>,
        T: Debug,
    {
    }
    has::<Requests>();
}

pub fn requests_recv(this: &Requests) -> impl Future<Output = Option<Request>> + Send {
    Requests::recv(this)
}

pub fn free_join(transport: impl Into<String>) -> Join {
    laneway::join(transport)
}
