//! Where the model device and Soft-RoCE are declared to differ, and what only the model can show.

use std::env;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use laneway_engine::frame::{Frame, RemoteKey};
use laneway_engine::provider::{Outcome, Provider as _, Registration, ResourceCounts};
use laneway_ipc::bulk::{Direction, RegistrationError};
use laneway_ipc::{Block, BlockId, Memory, SharedMemory};
use laneway_model::client::DMA_BUF_NAME;
use laneway_model::control::{Fault, Ports};

use super::super::context::Context;
use super::super::memory_registration::Sge;
use super::super::work_request::{Operation, SendRequest, post_sends};
use super::bench::{Bench, PATIENCE, lane, route};
use super::bulk::{block, bytes, connected};
use super::device::{self, Behaviour, Device, MODEL_DEVICE};
use crate::route::Usage;

#[test]
#[ignore = "needs a device"]
fn a_write_beyond_a_window_and_within_its_mr() {
    let mut bench = connected(Usage::Required);
    let export = block(1, b"openshut");
    let key = bench.grant(&export, 0..4, true);
    bench.a.transfer(&block(1, b"past"), Direction::Write, 0, 4, RemoteKey { address: key.address + 4, ..key });
    if Device::in_use().has(Behaviour::EnforcesWindowBounds) {
        bench.await_refusal();
        assert_eq!(bytes(&export), b"openshut");
    } else {
        bench.await_chunks(1);
        assert_eq!(bytes(&export), b"openpast");
    }
}

#[test]
#[ignore = "needs a device"]
fn a_dma_buf_shows_a_write_only_after_a_flush_or_is_refused_without_harm() {
    let mut bench = connected(Usage::Required);
    // Soft-RoCE refuses before anybody looks at the descriptor.
    let fd = SharedMemory::create(&format!("{DMA_BUF_NAME}0"), 4096).unwrap().1;
    let file = File::from(fd.try_clone().unwrap());
    let gpu = Arc::new(Block { id: BlockId(2), len: 4096, memory: Memory::DmaBuf(fd) });
    if !Device::in_use().has(Behaviour::RegistersDmaBufs) {
        assert_eq!(bench.b.register(lane(0), &gpu, 0), Registration::Refused(RegistrationError::DmaBuf));
        assert_eq!(bench.b.provider.resource_counts(), ResourceCounts::default());
        bench.grant(&block(1, b"host"), 0..4, true);
        return;
    }
    let seen = || {
        let mut bytes = [0; 4];
        file.read_exact_at(&mut bytes, 0).unwrap();
        bytes
    };
    let key = bench.grant(&gpu, 0..4096, true);
    assert!(std::mem::take(&mut bench.a.peer_needs_flush));
    bench.a.transfer(&block(1, b"data"), Direction::Write, 0, 4, key);
    bench.await_chunks(1);
    assert_eq!(seen(), [0; 4]);
    bench.a.provider.flush_writes(lane(0), key);
    bench.await_chunks(1);
    assert_eq!(&seen(), b"data");
}

#[test]
#[ignore = "needs a device"]
fn only_soft_roce_gets_a_second_read_behind_a_read() {
    let is_sound = Device::in_use().has(Behaviour::NeedsNoWorkarounds);
    let limits = Context::open(&route().device).unwrap().limits;
    assert_eq!([limits.cuts_reads_short, limits.repeats_binds], [!is_sound; 2]);

    let mut bench = connected(Usage::Auto);
    let local = block(1, &[0; 4]);
    let key = bench.grant(&block(1, b"data"), 0..4, false);
    bench.a.transfer(&local, Direction::Read, 0, 4, key);
    assert_eq!(bench.a.provider.resource_counts().send_entries, if is_sound { 1 } else { 2 });
    bench.await_chunks(1);
    assert_eq!(bytes(&local), b"data");
}

#[test]
#[ignore = "needs a device"]
fn a_port_that_fails_and_a_device_that_is_reset_are_told_and_the_device_is_opened_afresh() {
    let mut bench = Bench::new();
    let route = route();
    bench.connect(lane(0), &route);
    // That is when the agent reads what changed while the device was closed.
    assert!(bench.events.recv_timeout(PATIENCE).unwrap().what.contains("opened"));
    let inject = |fault, port, words: &str| {
        device::model().inject(Ports { node: None, device: Some(MODEL_DEVICE.into()) }, fault).unwrap();
        let event = bench.events.recv_timeout(PATIENCE).expect(words);
        assert!(event.port == port && event.what.contains(words), "{event:?}");
    };
    inject(Fault::Down, Some(1), "went down");
    assert!(bench.a.devices.open(&bench.a.region, &route).unwrap_err().reason.contains("not active"));
    inject(Fault::Up, Some(1), "came up");
    inject(Fault::Reset, None, "failed");
    bench.until(|bench| bench.a.fault(lane(0)).is_some() && bench.b.fault(lane(0)).is_some());
    bench.a.fence(lane(0));
    bench.b.fence(lane(0));

    bench.connect(lane(1), &route);
    bench.a.provider.send(lane(1), &Frame::Ping);
    bench.until(|bench| bench.b.outcomes(lane(1)) == [Outcome::Frame(Frame::Ping)]);
}

#[test]
#[ignore = "needs a device"]
fn a_misuse_of_the_api_aborts_the_program_and_fails_the_fabrics_run() {
    if env::var_os("OVERFILL").is_some() {
        let (connection, _peer) = Bench::new().pair(&route());
        let mut requests = Vec::from_iter((0..1000).map(|_| SendRequest::new(Operation::Send, Sge::EMPTY)));
        // SAFETY: the requests name no memory.
        let _ = unsafe { post_sends(connection.qp(), &mut requests) };
        return;
    }
    let this = env::current_exe().unwrap().into_os_string().into_string().unwrap();
    let output =
        device::on_a_model(&["env", "OVERFILL=1", &this, "--ignored", "a_misuse_of_the_api"].map(String::from));
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(
        !output.status.success()
            && errors.contains("misused the device")
            && errors.contains("in a queue of that depth"),
        "{errors}"
    );
}
