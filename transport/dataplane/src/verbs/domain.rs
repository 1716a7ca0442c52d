//! The control half: one member's resources on each device, and the making of a connection.
//!
//! Everything here may block. A domain itself keeps nothing alive: each resource
//! ends with the last connection that uses it.

use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};
use std::{fmt, io};

use laneway_engine::Fault;
use laneway_engine::frame::MAX_FRAME;
use laneway_ipc::{Region, SharedMemory};
use rustix::rand::{GetRandomFlags, getrandom};

use super::attributes::{self, Attributes, MAX_24_BITS, Transition};
use super::cache::Cache;
use super::connection::{Connection, Resources};
use super::context::{Context, Port};
use super::devices::{Device, Devices};
use super::memory::{Access, Backing, Mr};
use super::objects::{Pd, Qp};
use super::policy::{self, Policy, Refusal};
use super::queue::{Queue, Share};
use super::{depths, faults, lock};
use crate::route::{Mode, QpAddress, Route, Usage};

/// Entries in a member's first completion queue on a device. Each later one has twice as many.
const FIRST_QUEUE: u32 = 1024;
/// Doubling stops here, where a queue pins 16 MiB.
const LARGEST_QUEUE: u32 = 1 << 18;

/// One member's protection domains, completion queues and registrations.
/// Its connections share those queues, so they must all go to the same worker's `VerbsProvider`.
#[derive(Clone)]
pub struct MemberDevices {
    devices: Devices,
    attachments: Arc<Cache<String, Attachment>>,
}

impl MemberDevices {
    /// It holds nothing until a lane is opened.
    pub fn new(devices: Devices) -> Self {
        Self { devices, attachments: Arc::new(Cache::new()) }
    }

    /// Makes one end of a lane, with all its receives posted.
    pub fn open(&self, region: &Arc<Region>, route: &Route) -> Result<UnconnectedQp, Fault> {
        attributes::check_route(route)?;
        let device = self.devices.get(&route.device)?;
        let port = check_port(&device.context, route)?;
        let policy = Policy::new(route, device.context.limits)?;
        let reads = attributes::read_depth(&route.device, device.context.limits)?;
        let largest = region.geometry.largest_message() as u64;
        if largest > port.largest_message.into() {
            let (name, need, most) = (&route.device, faults::size(largest), faults::size(port.largest_message.into()));
            return Err(Fault::permanent(format!(
                "a slot takes {need}, but {name} carries at most {most} in one message: use smaller slots"
            )));
        }

        let current = |attachment: &Attachment| Arc::ptr_eq(&attachment.device, &device);
        let attachment = self.attachments.get_or_make(route.device.clone(), current, || Attachment::new(&device))?;
        let resources = attachment.resources(region, policy, port)?;
        let failed =
            |step, error| Fault::transient(format!("cannot {step} on {}/{}: {error}", route.device, route.port));
        resources.qp.modify(Transition::to_init(route)).map_err(|error| failed("set up a queue pair", error))?;
        let address = QpAddress {
            lid: port.lid,
            gid: route.gid,
            mtu: route.mtu.map_or(port.mtu, |ceiling| ceiling.min(port.mtu)),
            qpn: resources.qp.number,
            psn: random_psn().map_err(|error| failed("draw a PSN", error))?,
        };
        Ok(UnconnectedQp { connection: Connection::new(resources)?, device, route: route.clone(), address, reads })
    }
}

impl fmt::Debug for MemberDevices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemberDevices").finish_non_exhaustive()
    }
}

/// A queue pair that waits for the other end's address. Dropping it may block.
pub struct UnconnectedQp {
    connection: Connection,
    device: Arc<Device>,
    route: Route,
    address: QpAddress,
    reads: u8,
}

impl UnconnectedQp {
    pub fn address(&self) -> QpAddress {
        self.address
    }

    pub fn connect(self, peer: &QpAddress) -> Result<Connection, Fault> {
        let Self { connection, device, route, address, reads } = self;
        // The kernel binds the GID index only now, and it may have moved during the wait for the peer.
        let port = check_port(&device.context, &route)?;
        let attributes = Attributes::plan(&route, &address, peer, port.needs_grh)?;
        for transition in [attributes.ready_to_receive(peer.psn), attributes.ready_to_send(address.psn, reads)] {
            connection.qp().modify(transition).map_err(|error| faults::connecting(&route, peer, &error))?;
        }
        Ok(connection)
    }
}

impl fmt::Debug for UnconnectedQp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UnconnectedQp")
            .field("route", &self.route)
            .field("address", &self.address)
            .finish_non_exhaustive()
    }
}

/// Checks that the port is still as it was when the route was chosen.
fn check_port(context: &Context, route: &Route) -> Result<Port, Fault> {
    let Route { device, port: number, mode, gid_index, gid, .. } = route;
    let port = context
        .port(*number)
        .map_err(|error| Fault::transient(format!("cannot read the state of port {device}/{number}: {error}")))?;
    if port.ethernet == (*mode == Mode::InfiniBand) {
        return Err(Fault::permanent(format!("port {device}/{number} cannot carry {mode:?}: change fabric.mode")));
    }
    if !port.active {
        let suspect = if port.ethernet { "its network interface" } else { "the subnet manager" };
        return Err(Fault::transient(format!("port {device}/{number} is not active: check its cable and {suspect}")));
    }
    // One address has an entry for each RoCE version, so the address alone proves too little.
    let other_version = port.ethernet && context.roce_version(*number, *gid_index).is_some_and(|found| found != *mode);
    if other_version || context.gid(*number, *gid_index).ok() != Some(*gid) {
        return Err(Fault::transient(format!(
            "GID index {gid_index} of {device}/{number} no longer holds {} for {mode:?}: the port's addresses changed",
            gid.to_canonical()
        )));
    }
    Ok(port)
}

/// Random, so that a packet of an older connection between the same QP numbers is out of sequence.
fn random_psn() -> io::Result<u32> {
    let mut bytes = [0; 4];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(u32::from_ne_bytes(bytes) & MAX_24_BITS)
}

/// A region as one device knows it, shared by its lanes there.
pub(super) struct RegionMrs {
    pub outbox: Mr,
    pub inbox: Mr,
}

/// What one member has on one device.
pub(super) struct Attachment {
    pub pd: Arc<Pd>,
    /// By the region's address, which no other can have while a registration
    /// holds it, and by whether relaxed ordering is tried and whether it is required.
    registrations: Cache<(usize, [bool; 2]), RegionMrs>,
    queues: Mutex<Vec<Weak<Queue>>>,
    device: Arc<Device>,
}

impl Attachment {
    fn new(device: &Arc<Device>) -> Result<Self, Fault> {
        let pd = Pd::new(&device.context).map_err(|error| {
            Fault::transient(format!("cannot make a protection domain on {}: {error}", device.context.name))
        })?;
        Ok(Self { pd: Arc::new(pd), registrations: Cache::new(), queues: Mutex::default(), device: Arc::clone(device) })
    }

    pub fn context(&self) -> &Context {
        &self.device.context
    }

    pub fn register(
        &self,
        backing: &Arc<impl Backing + 'static>,
        range: Range<usize>,
        access: Access,
        relaxed_ordering: Usage,
    ) -> Result<Mr, Refusal> {
        policy::register(relaxed_ordering, |relaxed| {
            Mr::new(&self.pd, Arc::clone(backing) as _, range.clone(), access.with(Access::RELAXED_ORDERING, relaxed))
        })
    }

    fn cannot(&self, action: &str, error: &io::Error) -> Fault {
        faults::pinning(action, &self.device.context.name, error, faults::memlock_limit())
    }

    fn resources(self: Arc<Self>, region: &Arc<Region>, policy: Policy, port: Port) -> Result<Resources, Fault> {
        let ordering = policy.relaxed_ordering;
        let name = (Arc::as_ptr(region).addr(), [ordering != Usage::Disabled, ordering == Usage::Required]);
        let region_mrs = self.registrations.get_or_make(name, |_| true, || self.register_region(region, ordering))?;
        let depths = depths::depths(region.geometry.slots, self.device.context.limits);
        let requests = u32::from(depths.sends) + u32::from(depths.receives);

        let len = requests as usize * MAX_FRAME;
        let cannot_pin = |error| self.cannot(&format!("pin {} of frame buffers", faults::size(len as u64)), &error);
        let frames = Arc::new(SharedMemory::create("laneway-frames", len).map_err(cannot_pin)?.0);
        let frames_mr = Mr::new(&self.pd, Arc::<SharedMemory>::clone(&frames), 0..len, Access::DEVICE_WRITES);
        let frames_mr = frames_mr.map_err(cannot_pin)?;

        let share = self.rent(requests)?;
        let qp = Qp::new(&self.pd, &share.queue.cq, depths, share.tag.label())
            .map_err(|error| self.cannot(&format!("make a queue pair for {requests} requests"), &error))?;
        Ok(Resources {
            qp,
            depths,
            share,
            frames,
            frames_mr,
            region_mrs,
            attachment: self,
            policy,
            largest_message: port.largest_message,
        })
    }

    fn register_region(&self, region: &Arc<Region>, relaxed_ordering: Usage) -> Result<RegionMrs, Fault> {
        let (outbox, inbox) = (region.geometry.outbox(), region.geometry.inbox());
        let need = faults::size(region.geometry.region_size() as u64);
        let context = &self.device.context;
        if outbox.len().max(inbox.len()) as u64 > context.limits.registration_bytes {
            let (name, most) = (&context.name, faults::size(context.limits.registration_bytes));
            return Err(Fault::permanent(format!(
                "cannot pin {need} of slots on {name}, which registers at most {most}: use fewer or smaller slots"
            )));
        }
        let register = |range, access| {
            self.register(region, range, access, relaxed_ordering)
                .map_err(|refusal| faults::registering(&format!("pin {need} of slots"), &context.name, &refusal))
        };
        Ok(RegionMrs { outbox: register(outbox, Access::NONE)?, inbox: register(inbox, Access::PEER_WRITES)? })
    }

    /// Finds room in a completion queue. The largest is tried first, so that smaller ones empty and close.
    fn rent(&self, entries: u32) -> Result<Share, Fault> {
        let mut queues = lock(&self.queues);
        queues.retain(|queue| queue.strong_count() > 0);
        let mut largest = 0;
        for queue in queues.iter().rev().filter_map(Weak::upgrade) {
            if let Some(share) = queue.rent(entries) {
                return Ok(share);
            }
            largest = largest.max(queue.entries);
        }
        let size = largest.saturating_mul(2).max(4 * entries).clamp(FIRST_QUEUE, LARGEST_QUEUE);
        // Drivers add one entry, then round up to a power of two.
        let size = (size.next_power_of_two() - 1).min(self.device.context.limits.completions_per_queue);
        let queue = Queue::new(&self.device, size)
            .map_err(|error| self.cannot(&format!("make a completion queue of {size} entries"), &error))?;
        let queue = Arc::new(queue);
        queues.push(Arc::downgrade(&queue));
        queue.rent(entries).ok_or_else(|| {
            Fault::transient(format!("{} failed while a lane was being opened on it", self.device.context.name))
        })
    }
}
