//! Two members on one Soft-RoCE device, driven as a worker drives them.

use std::net::Ipv6Addr;
use std::os::fd::OwnedFd;
use std::process::Command;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use laneway_engine::provider::{Completion, Outcome, Provider as _};
use laneway_engine::{ConnectionId, Fault, LaneId};
use laneway_ipc::descriptor::LaneSetId;
use laneway_ipc::{Geometry, Region, SlotSizes};
use rustix::event::{Timespec, epoll};

use super::super::context::Context;
use super::super::{Connection, Devices, Event, MemberDevices, VerbsProvider};
use crate::poller::{Poller, Source};
use crate::route::{Mode, Route, Usage};

pub const PATIENCE: Duration = Duration::from_secs(60);

const SIZES: SlotSizes = SlotSizes { request: 70_000, response: 4096 };
pub const GEOMETRY: Geometry = Geometry { slots: 16, outgoing: SIZES, incoming: SIZES };

pub fn shell(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub fn lane(lane: u8) -> ConnectionId {
    ConnectionId { lane_set: LaneSetId(1), lane: LaneId(lane) }
}

pub fn route() -> Route {
    route_on("rxe0", "::ffff:10.77.0.1")
}

pub fn route_on(device: &str, gid: &str) -> Route {
    let (context, gid, deadline) = (Context::open(device).unwrap(), gid.parse().unwrap(), Instant::now() + PATIENCE);
    // The kernel fills the table a moment after the address appears.
    let gid_index = (0..16).cycle().find(|index| {
        assert!(Instant::now() < deadline, "{device} never got {gid}");
        context.gid(1, *index).ok() == Some(gid)
    });
    Route { device: device.into(), gid_index: gid_index.unwrap(), gid, ..plain_route() }
}

/// One that no device was asked about.
pub fn plain_route() -> Route {
    Route {
        device: "rxe0".into(),
        port: 1,
        mode: Mode::RoCEv2,
        gid_index: 0,
        gid: Ipv6Addr::UNSPECIFIED,
        pkey_index: 0,
        mtu: None,
        traffic_class: 0,
        service_level: 0,
        hop_limit: 64,
        flow_label: 0,
        ack_timeout: 17,
        retry_count: 6,
        relaxed_ordering: Usage::Auto,
        memory_windows: Usage::Auto,
    }
}

pub struct Member {
    pub provider: VerbsProvider,
    pub domain: MemberDevices,
    pub region: Arc<Region>,
    pub seen: Vec<Completion>,
    /// What the last key that it was granted said.
    pub peer_needs_flush: bool,
    to_drop: mpsc::Receiver<(ConnectionId, Connection)>,
    errands: mpsc::Receiver<Box<dyn FnOnce() + Send>>,
}

impl Member {
    pub fn outcomes(&self, id: ConnectionId) -> Vec<Outcome> {
        self.seen.iter().filter(|seen| seen.connection == id).map(|seen| seen.outcome.clone()).collect()
    }

    pub fn fault(&self, id: ConnectionId) -> Option<Fault> {
        self.outcomes(id).into_iter().find_map(|it| if let Outcome::Failed(fault) = it { Some(fault) } else { None })
    }

    pub fn fence(&mut self, id: ConnectionId) {
        self.provider.fence(id);
        let (id, connection) = self.to_drop.try_recv().unwrap();
        let rest = connection.sever();
        self.provider.fenced(id);
        self.run_errands();
        drop(rest);
    }

    /// Errands wait for this, so that a test can see what happens without them. Says if there were any.
    pub fn run_errands(&self) -> bool {
        self.errands.try_iter().map(|job| job()).count() > 0
    }
}

pub struct Bench {
    pub a: Member,
    pub b: Member,
    pub events: mpsc::Receiver<Event>,
    epoll: Arc<OwnedFd>,
}

impl Bench {
    pub fn new() -> Self {
        let (tell, events) = mpsc::channel();
        let devices = Devices::new(move |event| drop(tell.send(event)));
        let epoll = Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC).unwrap());
        let [a, b] = [0, 1].map(|seat| {
            let (fence, to_drop) = mpsc::channel();
            let poller = Poller { epoll: Arc::clone(&epoll), seat };
            let (errand, errands) = mpsc::channel();
            let fence = Box::new(move |id, connection| fence.send((id, connection)).unwrap());
            let provider = VerbsProvider::new(poller, fence, Box::new(move |job| errand.send(job).unwrap()));
            let region = Arc::new(Region::create(GEOMETRY).unwrap().0);
            Member {
                provider,
                domain: MemberDevices::new(devices.clone()),
                region,
                seen: Vec::new(),
                peer_needs_flush: false,
                to_drop,
                errands,
            }
        });
        Self { a, b, events, epoll }
    }

    pub fn pair(&self, route: &Route) -> (Connection, Connection) {
        let [a, b] = [&self.a, &self.b].map(|member| member.domain.open(&member.region, route).unwrap());
        let (to_a, to_b) = (a.address(), b.address());
        (a.connect(&to_b).unwrap(), b.connect(&to_a).unwrap())
    }

    pub fn add(&mut self, id: ConnectionId, (a, b): (Connection, Connection)) {
        let (key_a, key_b) = (self.a.provider.add(id, a), self.b.provider.add(id, b));
        self.a.provider.set_remote_inbox(id, key_b);
        self.b.provider.set_remote_inbox(id, key_a);
    }

    pub fn connect(&mut self, id: ConnectionId, route: &Route) {
        self.add(id, self.pair(route));
    }

    /// Arms, polls and says whether anything was reported, or an errand would have woken the worker.
    pub fn turn(&mut self) -> bool {
        let mut reported = false;
        for member in [&mut self.a, &mut self.b] {
            let before = member.seen.len();
            member.provider.flush();
            member.provider.arm();
            member.provider.poll(&mut member.seen);
            reported |= member.run_errands() || member.seen.len() > before;
        }
        reported
    }

    /// Says whether anything woke it.
    pub fn sleep(&mut self, most: Duration) -> bool {
        let (mut ready, most) = (Vec::with_capacity(8), Timespec::try_from(most).unwrap());
        rustix::io::retry_on_intr(|| epoll::wait(&self.epoll, rustix::buffer::spare_capacity(&mut ready), Some(&most)))
            .unwrap();
        for event in &ready {
            let Some((seat, Source::Verbs(number))) = Poller::source(event.data.u64()) else { panic!("a stray token") };
            if seat == 0 { &mut self.a } else { &mut self.b }.provider.readable(number);
        }
        !ready.is_empty()
    }

    /// Sleeps whenever a worker would, so that a lost wake-up fails any test.
    #[track_caller]
    pub fn until(&mut self, done: impl Fn(&Self) -> bool) {
        let deadline = Instant::now() + PATIENCE;
        while !done(self) {
            let alive = (self.turn() || done(self) || self.sleep(PATIENCE)) && Instant::now() < deadline;
            assert!(alive, "stuck; the last were {:?} and {:?}", self.a.seen.last(), self.b.seen.last());
        }
    }
}
