//! A member that exchanges checked traffic with every other member of its role, until a file appears.
//!
//! Usage: compat-member MEMBERS STOP_FILE
//!
//! It is built with each release's library, so it uses only what the first release has, and no other crate. member.py
//! does the same in Python, and the two must agree on every constant.
//!
//! A round towards one peer is three messages, two calls, a write with a notify, a read of what was written, and a burst of
//! small calls. Both ends work out every byte from the round's number, so whatever is lost, doubled, out of order or early ends the process.

use std::collections::HashSet;
use std::path::Path;
use std::sync::LazyLock;
use std::thread;

use laneway::{Access, Export, Member, Peer};

/// More than two of the chunks in which a transfer moves.
const EXPORT_SIZE: usize = 1100 << 10;
/// Each list has a body that is larger than any slot. The last message is the write's notify.
const MESSAGE_SIZES: [usize; 4] = [100_000, 0, 3000, 40];
const REQUEST_SIZES: [usize; 2] = [70_000, 24];
const REPLY_SIZES: [usize; 2] = [900, 150_000];
/// The noise repeats after this many bytes. It is a prime, so no chunk size divides it.
const PERIOD: usize = 65_521;

/// The tag of what an export's owner sends to its user: first the handle, then the number of each round that it has checked.
const FROM_OWNER: u64 = 1 << 63;
/// The tag of the last message, which holds the number of rounds.
const LAST: u64 = 1 << 62;

/// The operation of a small call that is answered with its body. More are made at once than there are slots.
const ECHO: u32 = u32::MAX;
const BURST: u32 = 100;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut state = 1_u32;
    let mut next = |_| {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        state.to_be_bytes()[0]
    };
    (0..PERIOD).map(&mut next).collect::<Vec<_>>().repeat(EXPORT_SIZE / PERIOD + 2)
});

/// The bytes of one round from one member.
struct Round {
    sender: u32,
    number: u32,
}

impl Round {
    fn bytes(&self, part: usize, len: usize) -> &'static [u8] {
        let start = self.sender as usize * 7919 + self.number as usize * 16 + part;
        &NOISE[start % PERIOD..][..len]
    }

    fn data(&self) -> &'static [u8] {
        self.bytes(0, EXPORT_SIZE >> (self.number % 5))
    }

    fn message(&self, index: usize) -> (u64, &'static [u8]) {
        (u64::from(self.number) << 8 | index as u64, self.bytes(1 + index, MESSAGE_SIZES[index]))
    }

    fn request(&self, index: u32) -> &'static [u8] {
        self.bytes(5 + index as usize, REQUEST_SIZES[index as usize])
    }

    fn reply(&self, index: u32) -> &'static [u8] {
        self.bytes(7 + index as usize, REPLY_SIZES[index as usize])
    }
}

fn main() {
    std::panic::set_hook(Box::new(|panic| {
        println!("failed: {panic}");
        std::process::exit(1);
    }));
    let args: Vec<_> = std::env::args().collect();
    let members: u32 = args[1].parse().expect("the number of members");
    let stop_file = Path::new(&args[2]);

    let me = &laneway::join("compat").wait().expect("a membership");
    let server = me.clone();
    let server = thread::spawn(move || serve(&server));
    thread::scope(|scope| {
        for rank in (0..members).filter(|rank| *rank != me.rank()) {
            let peer = me.peer(me.role(), rank).wait().expect("a peer");
            let memory = me.alloc(EXPORT_SIZE).expect("memory");
            let export = me.export(memory, Access::READ_WRITE.to(&peer)).expect("an export");
            let sender = peer.clone();
            scope.spawn(move || receive(me, &sender, &export));
            scope.spawn(move || send(me, &peer, stop_file));
        }
    });
    println!("finished");
    // Its peers may still need it, so it stays until it is killed.
    server.join().expect("the server");
}

fn send(me: &Member, peer: &Peer, stop_file: &Path) {
    let from_owner = || me.recv_matching(FROM_OWNER, FROM_OWNER, Some(peer)).wait().expect("the owner's message");
    let handle = from_owner().body().to_vec();
    let mut round = Round { sender: me.rank(), number: 0 };
    while !stop_file.exists() {
        let sends = [0, 1, 2].map(|index| round.message(index)).map(|(tag, body)| peer.send(tag, body));
        let calls = [0, 1].map(|index| (index, peer.call(2 * round.number + index, round.request(index))));
        write_and_read_back(me, &handle, &round);
        for send in sends {
            send.wait().expect("a send");
        }
        for (index, call) in calls {
            assert!(*call.wait().expect("a call") == *round.reply(index), "a reply of {peer} is wrong");
        }
        for wave in 0..2 {
            let body = |index: u32| [round.number, wave, index].map(u32::to_le_bytes).concat();
            for (index, call) in Vec::from_iter((0..BURST).map(|index| (index, peer.call(ECHO, &body(index))))) {
                assert!(*call.wait().expect("a small call") == *body(index), "a small reply of {peer} is wrong");
            }
        }
        // The next write must wait until the owner has looked at this one.
        assert_eq!(from_owner().body(), round.number.to_le_bytes());
        println!("checked a round with rank {}", peer.rank());
        round.number += 1;
    }
    peer.send(LAST, &round.number.to_le_bytes()).wait().expect("the last send");
}

/// Registered and ordinary memory take turns, and so do the plain and the scattered forms.
fn write_and_read_back(me: &Member, handle: &[u8], round: &Round) {
    let data = round.data();
    let notify = Some(round.message(3));
    let buffer = me.alloc(data.len()).expect("memory");
    let is_intact = if round.number.is_multiple_of(2) {
        buffer.write_at(0, data);
        me.write(handle, buffer, 0, notify).wait().expect("a write");
        me.read(handle, vec![0; data.len()], 0).wait().expect("a read") == data
    } else {
        let ranges = [(1000, 1000, data.len() as u64 - 1000), (0, 0, 1000)];
        me.write_many(handle, data.to_vec(), &ranges, notify).wait().expect("a write");
        *me.read_many(handle, buffer, &ranges).wait().expect("a read") == *data
    };
    assert!(is_intact, "round {} read back other bytes than it wrote", round.number);
}

fn receive(me: &Member, peer: &Peer, export: &Export) {
    peer.send(FROM_OWNER, export.handle()).wait().expect("the handle's delivery");
    for number in 0.. {
        let round = Round { sender: peer.rank(), number };
        for index in 0..MESSAGE_SIZES.len() {
            let message = me.recv_matching(0, FROM_OWNER, Some(peer)).wait().expect("a message");
            if message.tag() == LAST {
                assert_eq!((index, message.body()), (0, &number.to_le_bytes()[..]));
                return;
            }
            assert!((message.tag(), message.body()) == round.message(index), "{message:?} came in round {number}");
        }
        assert!(export.memory().starts_with(round.data()), "{peer} notified round {number} before its data");
        peer.send(FROM_OWNER, &number.to_le_bytes()).wait().expect("a send");
    }
}

fn serve(me: &Member) {
    let mut ran = HashSet::new();
    let mut echoed = HashSet::new();
    for request in me.requests() {
        if request.op() == ECHO {
            let body = request.body().to_vec();
            assert!(echoed.insert((request.peer().rank(), body.clone())), "{request:?} ran twice");
            request.reply(&body).expect("a reply");
            continue;
        }
        let round = Round { sender: request.peer().rank(), number: request.op() / 2 };
        let index = request.op() % 2;
        assert!(ran.insert((round.sender, request.op())), "{request:?} ran twice");
        assert!(request.body() == round.request(index), "{request:?} is wrong");
        request.reply(round.reply(index)).expect("a reply");
    }
    panic!("the membership has ended: {:?}", me.closed());
}
