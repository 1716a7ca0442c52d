//! Two members of the shipped library, each with a worker that is run by hand, and two `Verbs` lanes between them. This
//! module is what is left of their agents: it speaks the socket's protocol, and connects the lanes.

use std::net::Ipv4Addr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use laneway::{Buffer, Member};
use laneway_dataplane::Connection;
use laneway_dataplane::route::{Mode, Route, Usage};
use laneway_dataplane::verbs::{Devices, MemberDevices};
use laneway_dataplane::worker::{EventLoop, MemberHandle, Settings, Worker};
use laneway_engine::frame::{Fingerprint, LaneSetIdentity};
use laneway_engine::{Command, Generation, LaneId, LaneSetParams, Timing};
use laneway_ipc::descriptor::LaneSetId;
use laneway_ipc::message::{Identity, MemberConfig, PeerRole, Phase, RankGrant, ToAgent, ToMember, VERSIONS, Versions};
use laneway_ipc::ring::{Doorbell, Rings};
use laneway_ipc::{Block, Geometry, Region, SlotSizes, Spin, socket};
use laneway_model::machine::rail_device;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType};

pub const ROLE: &str = "rank";
const LANE_SET: LaneSetId = LaneSetId(0);
/// A Transport's defaults.
const LANES: u8 = 2;
const SIZES: SlotSizes = SlotSizes { request: 16 << 10, response: 64 << 10 };
const GEOMETRY: Geometry = Geometry { slots: 16, outgoing: SIZES, incoming: SIZES };
const FOR_EVER: Duration = Duration::from_secs(3600);

pub struct End {
    pub member: Member,
    pub worker: EventLoop,
    handle: MemberHandle,
    identity: Identity,
    socket: OwnedFd,
    devices: MemberDevices,
}

impl End {
    pub fn pair() -> anyhow::Result<[Self; 2]> {
        let devices = Devices::new(drop);
        let ends = [Self::join(0, MemberDevices::new(devices.clone()))?, Self::join(1, MemberDevices::new(devices))?];
        let regions = [ends[0].attach(&ends[1].identity)?, ends[1].attach(&ends[0].identity)?];
        for lane in (0..LANES).map(LaneId) {
            let [one, other] = [0, 1].map(|side| ends[side].devices.open(&regions[side], &route()));
            let opened = [one?, other?];
            let addresses = [opened[1].address(), opened[0].address()];
            for ((opened, peer), end) in opened.into_iter().zip(addresses).zip(&ends) {
                let connection = Connection::Verbs(Box::new(opened.connect(&peer)?));
                end.handle.command(Command::AddLane {
                    lane_set: LANE_SET,
                    lane,
                    generation: Generation(1),
                    connection,
                });
            }
        }
        Ok(ends)
    }

    fn join(rank: u32, devices: MemberDevices) -> anyhow::Result<Self> {
        let dir = tempfile::tempdir()?;
        let path = dir.path().join("agent.sock");
        let listener = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None)?;
        net::bind(&listener, &SocketAddrUnix::new(&path)?)?;
        net::listen(&listener, 1)?;
        let joining = std::thread::spawn(|| laneway::join("bench").socket(path).local_rank(0).wait());

        let socket = net::accept(&listener)?;
        socket::receive::<Versions>(readable(&socket)?)?;
        socket::send(socket.as_fd(), &VERSIONS, &[])?;
        let (ToAgent::Join(join), fds) = socket::receive(readable(&socket)?)? else { bail!("it has not joined") };
        let timing = Timing { lane_timeout: Duration::from_millis(20) };
        let settings = Settings { timing, spin: Spin { limit: FOR_EVER, yields: false }, profile: false };
        let (worker, event_loop) = Worker::new("worker", settings)?;
        let (doorbell, theirs) = Doorbell::pair()?;
        let (handle, _) = worker.attach(Rings::adopt(fds[0].as_fd())?, doorbell).context("the worker is full")?;
        let grant = RankGrant { transport_uid: "bench".into(), role: ROLE.into(), rank };
        let roles = vec![PeerRole { name: ROLE.into(), slot_sizes: SIZES }];
        let config = MemberConfig { request_timeout: Duration::from_secs(30), roles, dma_bufs: true };
        socket::send(socket.as_fd(), &ToMember::Joined { agent: 1, grant, config }, &[theirs.as_fd()])?;

        let member = joining.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        let identity = Identity { role: ROLE.into(), rank, incarnation: join.incarnation };
        Ok(Self { member, worker: event_loop, handle, identity, socket, devices })
    }

    /// The member's next message that comes with a file.
    fn receive_file(&self) -> anyhow::Result<(ToAgent, OwnedFd)> {
        loop {
            let (message, mut fds) = socket::receive(readable(&self.socket)?)?;
            if let Some(fd) = fds.pop() {
                return Ok((message, fd));
            }
        }
    }

    fn attach(&self, peer: &Identity) -> anyhow::Result<Arc<Region>> {
        for message in [
            ToMember::Present { peer: peer.clone(), phase: Phase::Ready, on_demand: false },
            ToMember::Attach { lane_set: LANE_SET, peer: peer.clone(), geometry: GEOMETRY },
        ] {
            socket::send(self.socket.as_fd(), &message, &[])?;
        }
        let region = Region::adopt(self.receive_file()?.1.as_fd(), GEOMETRY)?;
        let same = Fingerprint::of("");
        let identity = LaneSetIdentity {
            transport_uid: same,
            lane_set_uid: same,
            epoch: 1,
            config_digest: same,
            fabric_digest: same,
            local: self.identity.incarnation,
            remote: peer.incarnation,
        };
        let rank = self.identity.rank;
        let params = LaneSetParams {
            identity,
            geometry: GEOMETRY,
            lanes: LANES,
            speaks_first: rank == 0,
            instance: rank.into(),
        };
        self.handle.command(Command::Attach { lane_set: LANE_SET, params });
        Ok(Arc::new(region))
    }

    /// It must take a new block.
    pub fn alloc(&self, len: usize) -> anyhow::Result<Buffer> {
        let buffer = self.member.alloc(len)?;
        let (ToAgent::AddBlock { id, len, kind }, fd) = self.receive_file()? else { bail!("no block has come") };
        self.handle.command(Command::AddBlock { id, block: Ok(Arc::new(Block::adopt(id, len, kind, fd)?)) });
        Ok(buffer)
    }
}

fn readable(socket: &OwnedFd) -> std::io::Result<BorrowedFd<'_>> {
    poll(&mut [PollFd::new(socket, PollFlags::IN)], None)?;
    Ok(socket.as_fd())
}

fn route() -> Route {
    Route {
        device: rail_device(0),
        port: 1,
        mode: Mode::RoCEv2,
        gid_index: 3,
        gid: Ipv4Addr::new(198, 18, 0, 10).to_ipv6_mapped(),
        pkey_index: 0,
        mtu: None,
        traffic_class: 0,
        service_level: 0,
        hop_limit: 64,
        flow_label: 0,
        ack_timeout: 14,
        retry_count: 6,
        relaxed_ordering: Usage::Auto,
        memory_windows: Usage::Auto,
    }
}
