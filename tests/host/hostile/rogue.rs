//! A member of the transport `den` with no library: it speaks the protocol by hand.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::Context;
use laneway_ipc::descriptor::{Descriptor, LaneSetId, Turn, UpSeq};
use laneway_ipc::message::{Incarnation, Join, Phase, ToAgent, ToMember, VERSIONS, Versions};
use laneway_ipc::ring::{Doorbell, Rings};
use laneway_ipc::{Region, SlotIndex, socket};
use laneway_tests::dev::Dev;
use laneway_tests::wait;

pub struct Socket(pub OwnedFd);

impl Socket {
    /// Asks to join, with `rings` for its rings.
    pub async fn joining(dev: &Dev, rings: &OwnedFd) -> Self {
        Self::joining_as(dev, "den", Incarnation(fastrand::u64(..)), rings).await
    }

    pub async fn joining_as(dev: &Dev, transport: &str, incarnation: Incarnation, rings: &OwnedFd) -> Self {
        let this = Self(wait::until("a connection", async || Ok(socket::connect(&dev.socket("rogue-0"))?)).await);
        wait::until("the agent's versions", async || Ok(socket::receive::<Versions>(this.0.as_fd())?)).await;
        socket::send(this.0.as_fd(), &VERSIONS, &[]).unwrap();
        let transport = transport.into();
        let join = Join { transport, incarnation, local_rank: 0, near: None, phase: Phase::Ready, granted: None };
        this.send(&ToAgent::Join(join), Some(rings)).await;
        this
    }

    pub async fn send(&self, message: &ToAgent, fd: Option<&OwnedFd>) {
        let fds = Vec::from_iter(fd.map(AsFd::as_fd));
        wait::until("room in the socket", async || Ok(socket::send(self.0.as_fd(), message, &fds)?)).await;
    }

    /// Skips messages until `pick` takes one.
    pub async fn next<T>(&mut self, pick: impl Fn(ToMember) -> Option<T>) -> (T, Vec<OwnedFd>) {
        loop {
            let (message, fds) =
                wait::until("a message", async || Ok(socket::receive::<ToMember>(self.0.as_fd())?)).await;
            match pick(message.clone()) {
                Some(picked) => return (picked, fds),
                None => assert!(!matches!(message, ToMember::Refused { .. }), "{message:?}"),
            }
        }
    }

    pub async fn refusal(&mut self) -> String {
        self.next(|it| if let ToMember::Refused { reason, .. } = it { Some(reason) } else { None }).await.0
    }
}

pub struct Rogue {
    pub socket: Socket,
    pub rings: Rings,
    pub rings_fd: OwnedFd,
    pub doorbell: Doorbell,
    pub region: Region,
    pub region_fd: OwnedFd,
    lane_set: LaneSetId,
    up_seq: UpSeq,
}

impl Rogue {
    /// Behaves until its lanes to the victim are Up.
    pub async fn connected(dev: &Dev) -> Self {
        let (mut rings, rings_fd) = Rings::create().unwrap();
        let mut socket = Socket::joining(dev, &rings_fd).await;
        let doorbell = socket.next(|it| matches!(it, ToMember::Joined { .. }).then_some(())).await.1.remove(0).into();
        let attach =
            |it| if let ToMember::Attach { lane_set, geometry, .. } = it { Some((lane_set, geometry)) } else { None };
        let (lane_set, geometry) = socket.next(attach).await.0;
        let (region, region_fd) = Region::create(geometry).unwrap();
        socket.send(&ToAgent::Region { lane_set }, Some(&region_fd)).await;
        let up = |it| if let Descriptor::Up { up_seq, .. } = it { Some(up_seq) } else { None };
        let up_seq = wait::until("its lanes", async || rings.pop()?.and_then(up).context("they are down")).await;
        Self { socket, rings, rings_fd, doorbell, region, region_fd, lane_set, up_seq }
    }

    /// On slot 0.
    pub fn turn(&mut self, turn: Turn) {
        self.rings.push(Descriptor::Turn { lane_set: self.lane_set, up_seq: self.up_seq, slot: SlotIndex(0), turn });
        self.rings.flush().unwrap();
        self.doorbell.ring();
    }

    /// Sends whatever slot 0 holds, and waits for the victim's response.
    pub async fn call(&mut self, len: u32) {
        self.turn(Turn::Request { len });
        let response = wait::until("a response", async || self.rings.pop()?.context("there is none")).await;
        assert!(matches!(response, Descriptor::Turn { turn: Turn::Response { .. }, .. }), "{response:?}");
    }
}
