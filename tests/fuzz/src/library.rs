//! A member's library, whose peer writes anything in its cells. The agents between them keep only the order of turns.

use std::os::fd::AsFd;
use std::time::Duration;

use laneway_ipc::bulk::Direction;
use laneway_ipc::descriptor::{Descriptor, LaneSetId, Turn, UpSeq};
use laneway_ipc::message::{Identity, Incarnation, MemberConfig, Phase, RankGrant, ToMember};
use laneway_ipc::{Cell, Region, SlotIndex};
use laneway_protocol::exports::Handle;
use laneway_protocol::memory::MAX_BODY;
use laneway_protocol::ops::OpParams;
use laneway_protocol::rma::Rights;
use laneway_protocol::rpc::{Answer, CallSpec, Payload, Purpose};
use laneway_protocol::tagged::Pattern;
use laneway_protocol::transfers::TransferSpec;
use laneway_protocol::{Endpoint, Limits, NEVER, testing};

use crate::input::{GEOMETRY, Input};

const LANE_SET: LaneSetId = LaneSetId(0);
const PARAMS: OpParams = OpParams { user_data: 0, timeout: None };
const SECOND: u64 = 1_000_000;

pub fn run(bytes: &[u8]) {
    let mut input = Input(bytes);
    let mut now = 0;
    let mut up_seq = UpSeq(1);
    let identity = Identity { role: "peer".into(), rank: 0, incarnation: Incarnation(1) };
    let mut endpoint = Endpoint::new(Incarnation(0), Phase::Ready, testing::pool(), testing::counted_tokens());
    let (region, memfd) = testing::region(GEOMETRY).unwrap();
    let cells = Region::adopt(memfd.as_fd(), GEOMETRY).unwrap();
    let grant = RankGrant { transport_uid: "uid".into(), role: "me".into(), rank: 0 };
    let config = MemberConfig { request_timeout: Duration::from_secs(1), roles: Vec::new(), dma_bufs: false };
    endpoint.on_agent_connected(1, grant, config);
    endpoint.on_message(ToMember::Present { peer: identity.clone(), phase: Phase::Ready, on_demand: false }, now);
    endpoint.attach(LANE_SET, &identity, Ok((region, memfd)), now);
    endpoint.on_descriptor(Descriptor::Up { lane_set: LANE_SET, up_seq }, now);
    let peer = endpoint.roster().ready_peers().next().unwrap();
    // Its token is 1, which the peer can guess. The peer is taken to have one like it.
    let rights = Rights { writable: true, to: None };
    let ours = endpoint.export(testing::Bytes::memory(vec![0; 100_000]), rights, NEVER).unwrap();
    let theirs = Handle { owner: identity.incarnation, ..ours };

    let mut started = Vec::new();
    let mut requests = Vec::new();
    let mut transfers = Vec::new();
    // Whether the member's, and the peer's, call on each slot is unanswered.
    let mut called = [[false; GEOMETRY.slots as usize]; 2];
    while !input.0.is_empty() {
        match input.byte() % 13 {
            0..=4 => {
                let (slot, turn) = (SlotIndex(input.u32() % GEOMETRY.slots), input.turn());
                let (ours, theirs) = (called[0][slot.index()], called[1][slot.index()]);
                let turn = match turn {
                    Turn::Request { len } if !theirs => {
                        Turn::Request { len: fill(&cells, Cell::Request(slot), len, &mut input) }
                    }
                    Turn::Response { len } if ours => {
                        Turn::Response { len: fill(&cells, Cell::Response(slot), len, &mut input) }
                    }
                    Turn::Resume { .. } if !theirs => turn,
                    Turn::Cancel { .. } if theirs => turn,
                    _ => continue,
                };
                let is_response = matches!(turn, Turn::Response { .. });
                called[usize::from(!is_response)][slot.index()] = !is_response;
                endpoint.on_descriptor(Descriptor::Turn { lane_set: LANE_SET, up_seq, slot, turn }, now);
            }
            5 | 6 => {
                let purpose = if input.flag() { Purpose::Message { tag: 0 } } else { Purpose::Request { op: 0 } };
                let body = &[0; 2048][..usize::from(input.byte()) * 8];
                let spec = CallSpec { purpose, payload: Payload::Parts(&[body]) };
                started.push(endpoint.call(PARAMS, &peer, spec, None, now));
            }
            7 => started.push(endpoint.receive(PARAMS, Pattern { tag: 0, mask: input.u64(), peer: None }, now)),
            8 => {
                if let Some(id) = requests.pop() {
                    let reply = endpoint.reserve(peer.key, id, usize::from(input.byte()) * 8);
                    endpoint.answer(peer.key, id, reply.map_or(Answer::Dropped, Answer::Reply), now);
                }
            }
            9 => {
                if let Some(id) = transfers.pop() {
                    endpoint.on_descriptor(
                        Descriptor::Ended { lane_set: LANE_SET, id, status: input.status(), touched: true },
                        now,
                    );
                }
            }
            10 => {
                up_seq.0 += 1;
                called = Default::default();
                endpoint.on_descriptor(Descriptor::Down { lane_set: LANE_SET }, now);
                endpoint.on_descriptor(Descriptor::Up { lane_set: LANE_SET, up_seq }, now);
            }
            11 => {
                let direction = if input.flag() { Direction::Read } else { Direction::Write };
                let memory = testing::Bytes::memory(vec![0; usize::from(input.byte()).pow(2)]);
                let ranges = [(0, 0, memory.size() as u64)];
                let spec = TransferSpec::new(Incarnation(0), &theirs, direction, &ranges, &memory, Limits::default());
                started.push(endpoint.transfer(PARAMS, spec.unwrap(), memory, now));
            }
            _ => now += u64::from(input.byte()) * SECOND / 100,
        }
        endpoint.tick(now);
        while let Some(job) = endpoint.next_copy() {
            endpoint.on_copied(job.run());
            endpoint.settle(now);
        }
        if let Some((_, request)) = endpoint.next_request(now) {
            requests.push(request.id);
        }
        for descriptor in endpoint.agent().descriptors.drain(..) {
            // A turn out of order would have the member's own agent cut it off.
            match descriptor {
                Descriptor::Transfer(transfer) => transfers.push(transfer.id),
                Descriptor::Turn { slot, turn: Turn::Response { .. }, .. } => {
                    assert!(std::mem::take(&mut called[1][slot.index()]))
                }
                Descriptor::Turn { slot, turn: Turn::Request { .. } | Turn::Resume { .. }, .. } => {
                    assert!(!std::mem::replace(&mut called[0][slot.index()], true));
                }
                _ => {}
            }
        }
    }
    endpoint.tick(now + 10 * SECOND);
    endpoint.tick(now + 20 * SECOND);
    let ended = std::iter::from_fn(|| endpoint.poll_completion()).count();
    assert_eq!(ended, started.len(), "an operation outlived its deadline, or ended twice");
}

/// Writes a header and the start of a body, and gives a length that fits the cell.
fn fill(region: &Region, cell: Cell, len: u32, input: &mut Input) -> u32 {
    let place = GEOMETRY.received(cell).unwrap();
    let mut words: [u64; 13] = std::array::from_fn(|_| input.u64());
    // The kind and the code.
    words[1] = (words[1] % 22) | (input.u64() << 32);
    // The length of a body to fetch: large ones would only use up the machine's memory.
    words[7] = if input.flag() || (1 << 16..=MAX_BODY as u64).contains(&words[7]) { 0 } else { words[7] };
    // As a call about a staged piece: its verb, its number of ranges and its token.
    if input.flag() {
        words[8] = (words[8] % 8) | (words[9] % 3) << 32;
        words[9] = 1;
    }
    // As an entry of a pack: its length.
    if input.flag() {
        words[10] %= 17 << 32;
    }
    region.memory.write(place.start, words.map(u64::to_le_bytes).as_flattened());
    len.saturating_add(60).min(u32::try_from(place.len()).unwrap())
}
