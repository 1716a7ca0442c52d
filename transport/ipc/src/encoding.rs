//! A descriptor as the words of a ring entry. The first holds its kind, its flags and its lane set.

use crate::bulk::{Direction, Export, RegistrationError, Segment, Segments, Status, Token, Transfer, TransferId};
use crate::descriptor::{Descriptor, LaneSetId, Turn, UpSeq};
use crate::message::Incarnation;
use crate::{BlockId, SlotIndex};

pub(crate) type Words = [u64; 7];

fn pack(high: u32, low: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

#[expect(clippy::cast_possible_truncation, reason = "takes the halves of a word")]
fn unpack(word: u64) -> (u32, u32) {
    ((word >> 32) as u32, word as u32)
}

fn words<const N: usize>(kind: u32, flags: [bool; 2], lane_set: LaneSetId, rest: [u64; N]) -> Words {
    let mut words = Words::default();
    words[0] = pack(kind | u32::from(flags[0]) << 16 | u32::from(flags[1]) << 17, lane_set.0);
    words[1..=N].copy_from_slice(&rest);
    words
}

fn status_word(status: Status) -> u64 {
    let (code, errno) = match status {
        Status::Done => (0, 0),
        Status::Stopped => (1, 0),
        Status::Revoked => (2, 0),
        Status::OutOfRange => (3, 0),
        Status::ReadOnly => (4, 0),
        Status::NotForUs => (5, 0),
        Status::LocalMemory(RegistrationError::DmaBuf) => (6, 0),
        Status::LocalMemory(RegistrationError::Errno(errno)) => (7, errno),
        Status::RemoteMemory(RegistrationError::DmaBuf) => (8, 0),
        Status::RemoteMemory(RegistrationError::Errno(errno)) => (9, errno),
    };
    pack(code, errno.cast_unsigned())
}

fn status(word: u64) -> Option<Status> {
    let (code, errno) = unpack(word);
    Some(match code {
        0 => Status::Done,
        1 => Status::Stopped,
        2 => Status::Revoked,
        3 => Status::OutOfRange,
        4 => Status::ReadOnly,
        5 => Status::NotForUs,
        6 => Status::LocalMemory(RegistrationError::DmaBuf),
        7 => Status::LocalMemory(RegistrationError::Errno(errno.cast_signed())),
        8 => Status::RemoteMemory(RegistrationError::DmaBuf),
        9 => Status::RemoteMemory(RegistrationError::Errno(errno.cast_signed())),
        _ => return None,
    })
}

/// A turn has only these words. `None` for any other descriptor.
#[inline(always)]
pub(crate) fn encode_turn(descriptor: &Descriptor) -> Option<[u64; 3]> {
    let Descriptor::Turn { lane_set, up_seq, slot, turn } = *descriptor else { return None };
    Some(turn_words(lane_set, up_seq, slot, turn))
}

#[inline(always)]
fn turn_words(lane_set: LaneSetId, up_seq: UpSeq, slot: SlotIndex, turn: Turn) -> [u64; 3] {
    let (kind, value) = match turn {
        Turn::Request { len } => (1, len.into()),
        Turn::Response { len } => (2, len.into()),
        Turn::Resume { call } => (3, call),
        Turn::Cancel { call } => (4, call),
    };
    [pack(kind, lane_set.0), pack(up_seq.0, slot.0), value]
}

pub(crate) fn encode(descriptor: &Descriptor) -> Words {
    const PLAIN: [bool; 2] = [false; 2];
    const NONE: LaneSetId = LaneSetId(0);
    match *descriptor {
        Descriptor::Turn { lane_set, up_seq, slot, turn } => {
            let [head, place, value] = turn_words(lane_set, up_seq, slot, turn);
            [head, place, value, 0, 0, 0, 0]
        }
        Descriptor::Up { lane_set, up_seq } => words(5, PLAIN, lane_set, [pack(up_seq.0, 0)]),
        Descriptor::Down { lane_set } => words(6, PLAIN, lane_set, []),
        Descriptor::Left { lane_set } => words(7, PLAIN, lane_set, []),
        Descriptor::Transfer(Transfer { lane_set, up_seq, id, direction, overflow, token, block, segments }) => {
            let (kind, table, [one, two, three]) = match segments {
                Segments::One(Segment { remote, local, len }) => (8, 0, [remote, local, len]),
                Segments::Table { block, offset, count, reach } => (9, block.0, [offset, count, reach]),
            };
            let flags = [direction == Direction::Write, overflow];
            words(kind, flags, lane_set, [pack(up_seq.0, id.0), pack(block.0, table), token.0, one, two, three])
        }
        Descriptor::Stop { lane_set, id } => words(10, PLAIN, lane_set, [id.0.into()]),
        Descriptor::Ended { lane_set, id, status, touched } => {
            words(11, [touched, false], lane_set, [id.0.into(), status_word(status)])
        }
        Descriptor::Export(Export { token, block, offset, len, writable, to }) => {
            words(12, [writable, to.is_some()], NONE, [token.0, block.0.into(), offset, len, to.map_or(0, |to| to.0)])
        }
        Descriptor::Revoke(token) => words(13, PLAIN, NONE, [token.0]),
        Descriptor::Withdraw(token) => words(13, [true, false], NONE, [token.0]),
        Descriptor::Revoked(token) => words(14, PLAIN, NONE, [token.0]),
        Descriptor::Ask(token) => words(15, PLAIN, NONE, [token.0]),
        Descriptor::Background => words(16, PLAIN, NONE, []),
        Descriptor::Packed { served, answered, micros } => {
            words(17, PLAIN, NONE, [pack(served.into(), answered.into()), micros.into()])
        }
    }
}

pub(crate) fn decode(words: Words) -> Option<Descriptor> {
    decode_turn([words[0], words[1], words[2]]).or_else(|| decode_other(words))
}

#[inline(always)]
pub(crate) fn decode_turn(words: [u64; 3]) -> Option<Descriptor> {
    let (head, lane_set) = unpack(words[0]);
    let (up_seq, slot) = unpack(words[1]);
    let turn = match head & 0xffff {
        1 => Turn::Request { len: words[2].try_into().ok()? },
        2 => Turn::Response { len: words[2].try_into().ok()? },
        3 => Turn::Resume { call: words[2] },
        4 => Turn::Cancel { call: words[2] },
        _ => return None,
    };
    Some(Descriptor::Turn { lane_set: LaneSetId(lane_set), up_seq: UpSeq(up_seq), slot: SlotIndex(slot), turn })
}

fn decode_other(words: Words) -> Option<Descriptor> {
    let (head, lane_set) = unpack(words[0]);
    let (high, low) = unpack(words[1]);
    let kind = head & 0xffff;
    let flags = [head >> 16 & 1 != 0, head >> 17 & 1 != 0];
    let lane_set = LaneSetId(lane_set);
    let (block, table) = unpack(words[2]);
    let transfer = |segments| {
        Descriptor::Transfer(Transfer {
            lane_set,
            up_seq: UpSeq(high),
            id: TransferId(low),
            direction: if flags[0] { Direction::Write } else { Direction::Read },
            overflow: flags[1],
            token: Token(words[3]),
            block: BlockId(block),
            segments,
        })
    };
    Some(match kind {
        5 => Descriptor::Up { lane_set, up_seq: UpSeq(high) },
        6 => Descriptor::Down { lane_set },
        7 => Descriptor::Left { lane_set },
        8 => transfer(Segments::One(Segment { remote: words[4], local: words[5], len: words[6] })),
        9 => transfer(Segments::Table { block: BlockId(table), offset: words[4], count: words[5], reach: words[6] }),
        10 => Descriptor::Stop { lane_set, id: TransferId(low) },
        11 => Descriptor::Ended { lane_set, id: TransferId(low), status: status(words[2])?, touched: flags[0] },
        12 => Descriptor::Export(Export {
            token: Token(words[1]),
            block: BlockId(words[2].try_into().ok()?),
            offset: words[3],
            len: words[4],
            writable: flags[0],
            to: flags[1].then_some(Incarnation(words[5])),
        }),
        13 if flags[0] => Descriptor::Withdraw(Token(words[1])),
        13 => Descriptor::Revoke(Token(words[1])),
        14 => Descriptor::Revoked(Token(words[1])),
        15 => Descriptor::Ask(Token(words[1])),
        16 => Descriptor::Background,
        17 => Descriptor::Packed {
            served: high.try_into().ok()?,
            answered: low.try_into().ok()?,
            micros: words[2].try_into().ok()?,
        },
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_descriptor_reads_back() {
        let mut kinds = 0;
        for (kind, flags) in (0..20).flat_map(|kind| [[true, false], [false, true]].map(|flags| (kind, flags))) {
            for second in [0, 3, pack(7, 12), pack(9, 22)] {
                let Some(descriptor) = decode(words(kind, flags, LaneSetId(5), [pack(1, 2), second, 6, 7, 8, 9]))
                else {
                    continue;
                };
                assert_eq!(decode(encode(&descriptor)), Some(descriptor));
                kinds |= 1 << kind;
            }
        }
        assert_eq!(kinds, 0x3_fffe);
    }
}
