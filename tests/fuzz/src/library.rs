//! A member's library, whose peer writes anything in its cells. The agents between them keep only the order of turns.

use std::os::fd::AsFd;
use std::task::{Poll, Waker};
use std::time::Duration;

use laneway::MAX_BODY;
use laneway::internal::{Answer, Pattern, Pool, Purpose, Source, State};
use laneway_ipc::descriptor::{Descriptor, LaneSetId, Turn, UpSeq};
use laneway_ipc::message::{Identity, Incarnation, Phase};
use laneway_ipc::{Cell, Region, SlotIndex};

use crate::input::{GEOMETRY, Input};

const LANE_SET: LaneSetId = LaneSetId(0);
const TIMEOUT: Option<Duration> = Some(Duration::from_secs(1));
const SECOND: u64 = 1_000_000;

pub fn run(bytes: &[u8]) {
    let (mut input, mut now, mut up_seq, mut tokens) = (Input(bytes), 0, UpSeq(1), 0..);
    let peer = Identity { role: "peer".into(), rank: 0, incarnation: Incarnation(1) };
    let mut state = State::new(Phase::Ready, Pool::new(None), Box::new(move || tokens.next().unwrap()));
    let (region, fd) = Region::create(GEOMETRY).unwrap();
    let cells = Region::adopt(fd.as_fd(), GEOMETRY).unwrap();
    state.on_agent_found();
    state.on_present(peer.clone(), Phase::Ready, false, now);
    state.on_attach(LANE_SET, &peer, Ok((region, fd)));
    state.on_descriptor(Descriptor::Up { lane_set: LANE_SET, up_seq }, now);
    let key = state.ready_peers().next().unwrap().0;

    let (mut tickets, mut requests, mut transfers) = (Vec::new(), Vec::new(), Vec::new());
    // Whether the member's, and the peer's, call on each slot is unanswered.
    let mut called = [[false; GEOMETRY.slots as usize]; 2];
    while !input.0.is_empty() {
        match input.byte() % 12 {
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
                state.on_descriptor(Descriptor::Turn { lane_set: LANE_SET, up_seq, slot, turn }, now);
            }
            5 | 6 => {
                let purpose = if input.flag() { Purpose::Message { tag: 0 } } else { Purpose::Request { op: 0 } };
                let body = &[0; 2048][..usize::from(input.byte()) * 8];
                tickets.push(state.call((key, &peer), (purpose, Source::Parts(&[body])), None, TIMEOUT, now));
            }
            7 => tickets.push(state.receive(Pattern { tag: 0, mask: input.u64(), peer: None }, TIMEOUT, now)),
            8 => {
                if let Some(id) = requests.pop() {
                    let reply = state.reserve(key, id, usize::from(input.byte()) * 8);
                    state.answer(key, id, reply.map_or(Answer::Dropped, Answer::Reply));
                }
            }
            9 => {
                if let Some(id) = transfers.pop() {
                    state.on_descriptor(
                        Descriptor::Ended { lane_set: LANE_SET, id, status: input.status(), touched: true },
                        now,
                    );
                }
            }
            10 => {
                (up_seq, called) = (UpSeq(up_seq.0 + 1), Default::default());
                state.on_descriptor(Descriptor::Down { lane_set: LANE_SET }, now);
                state.on_descriptor(Descriptor::Up { lane_set: LANE_SET, up_seq }, now);
            }
            _ => now += u64::from(input.byte()) * SECOND / 100,
        }
        state.tick(now);
        if let Poll::Ready(Some((_, _, request))) = state.poll_request(Waker::noop(), now) {
            requests.push(request.id);
        }
        for descriptor in state.descriptors() {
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
    [10, 20].into_iter().for_each(|seconds| state.tick(now + seconds * SECOND));
    assert!(
        tickets.into_iter().all(|ticket| state.poll(ticket, Waker::noop()).is_ready()),
        "an operation outlived its deadline"
    );
}

/// Writes a header and the start of a body, and gives a length that fits the cell.
fn fill(region: &Region, cell: Cell, len: u32, input: &mut Input) -> u32 {
    let place = GEOMETRY.received(cell).unwrap();
    let mut words: [u64; 11] = std::array::from_fn(|_| input.u64());
    // The kind and the code.
    words[1] = (words[1] % 16) | (input.u64() << 32);
    // The length of a body to fetch: large ones would only use up the machine's memory.
    words[7] = if input.flag() || (1 << 16..=MAX_BODY as u64).contains(&words[7]) { 0 } else { words[7] };
    region.memory.write(place.start, words.map(u64::to_le_bytes).as_flattened());
    len.saturating_add(60).min(u32::try_from(place.len()).unwrap())
}
