//! Tries a port: one queue pair sends to another on the same port, and the bytes are compared.
//!
//! That shows that the device has a provider and opens, registers memory, connects with this GID and moves data. It
//! shows nothing of the cable, since a device loops such packets back itself. A probe has a context of its own, so it
//! shares nothing with lanes.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use laneway_engine::Fault;
use laneway_ipc::SharedMemory;
use rdma_sys::ibv_wc_status::IBV_WC_SUCCESS;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::attributes::{self, Attributes, Transition};
use super::completion_queue::{Cq, WcBuffer};
use super::connect::check_port;
use super::context::Context;
use super::faults;
use super::memory_registration::{Access, Mr};
use super::protection_domain::Pd;
use super::queue_pair::{Depths, Qp};
use super::work_request::{Operation, ReceiveBatch, SendRequest, post_sends};
use crate::route::{QpAddress, Route};

/// Several packets at any MTU.
const LEN: usize = 3 * 4096;
/// Longer than the device's own retries, for those that never give up.
const TIMEOUT: Duration = Duration::from_secs(3);

/// It blocks. The port is one that sysfs shows.
pub fn probe(route: &Route) -> Result<(), Fault> {
    let context = Arc::new(Context::open(&route.device).map_err(|error| opening(&route.device, &error))?);
    let port = check_port(&context, route)?;
    let reads = attributes::read_depth(&route.device, context.limits)?;
    let cannot = |step: &'static str| move |error: io::Error| Fault::transient(format!("cannot {step}: {error}"));

    let memory = Arc::new(SharedMemory::create("laneway-probe", 2 * LEN).map_err(cannot("allocate a buffer"))?.0);
    let sent: Vec<_> = (1..=u8::MAX).cycle().take(LEN).collect();
    memory.write(0, &sent);
    let pd = Arc::new(Pd::new(&context).map_err(cannot("allocate a protection domain"))?);
    let mr = Mr::new(&pd, Arc::<SharedMemory>::clone(&memory), 0..2 * LEN, Access::DEVICE_WRITES)
        .map_err(|error| faults::pinning("register a buffer", &route.device, &error, faults::memlock_limit()))?;
    let cq = Arc::new(Cq::new(&context, 4, 0).map_err(cannot("make a completion queue"))?);
    let new_qp = || Qp::new(&pd, &cq, Depths { sends: 1, receives: 1 }, 0).map_err(cannot("make a queue pair"));
    let sender = new_qp()?;
    let receiver = new_qp()?;

    let address = |qp: &Qp| QpAddress { lid: port.lid, gid: route.gid, mtu: port.mtu, qpn: qp.number, psn: 0 };
    for (qp, other) in [(&sender, &receiver), (&receiver, &sender)] {
        let attributes = Attributes::plan(route, &address(qp), &address(other), port.needs_grh)?;
        for transition in
            [Transition::to_init(route), attributes.ready_to_receive(0), attributes.ready_to_send(0, reads)]
        {
            qp.modify(transition).map_err(|error| faults::connecting(route, &address(other), &error))?;
        }
    }

    let (from, to) = mr.sge(0, LEN).zip(mr.sge(LEN, LEN)).ok_or_else(|| Fault::transient("the buffer is too short"))?;
    let mut batch = ReceiveBatch::default();
    batch.receive(0, to);
    let mut send = SendRequest::new(Operation::Send, from);
    // SAFETY: `mr` was made before both QPs, so it is dropped after them, and the receive's bytes are read only once
    // it has completed.
    unsafe { batch.post_receives(&receiver).and_then(|()| post_sends(&sender, [send.label(1, true)])) }
        .map_err(cannot("post work"))?;
    await_completions(&cq, 2)?;
    if memory.view(LEN..2 * LEN).to_vec() != sent {
        return Err(Fault::transient(
            "the bytes that arrived are not those that were sent: check the IOMMU's settings",
        ));
    }
    Ok(())
}

/// libibverbs lists only the devices for which it has a provider and a device file.
fn opening(device: &str, error: &io::Error) -> Fault {
    if Errno::from_io_error(error) != Some(Errno::NODEV) {
        return faults::opening(device, error);
    }
    Fault::transient(format!(
        "the kernel has {device}, but libibverbs does not list it: its rdma-core has no userspace provider for this \
         device and must be newer, or its file in /dev/infiniband is missing"
    ))
}

fn await_completions(cq: &Cq, mut left: usize) -> Result<(), Fault> {
    let broken = |error: io::Error| Fault::transient(format!("cannot wait for a completion: {error}"));
    let deadline = Instant::now() + TIMEOUT;
    let mut buffer = WcBuffer::new();
    loop {
        cq.arm().map_err(broken)?;
        for completion in cq.poll(&mut buffer).map_err(broken)? {
            if completion.status != IBV_WC_SUCCESS {
                return Err(faults::completion(&completion));
            }
            left = left.saturating_sub(1);
        }
        if left == 0 {
            return Ok(());
        }
        let wait = deadline.checked_duration_since(Instant::now()).and_then(|wait| Timespec::try_from(wait).ok());
        let wait = wait.ok_or_else(|| Fault::path(format!("nothing completed in {} s", TIMEOUT.as_secs())))?;
        let channel = cq.channel();
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&channel, PollFlags::IN)], Some(&wait)))
            .map_err(|error| broken(error.into()))?;
        cq.take_notification().map_err(broken)?;
    }
}
