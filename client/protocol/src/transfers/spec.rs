//! Checking a read or write of the program's, and sorting its ranges by the way that each will take. None of this
//! needs the member's lock.

use std::collections::{BTreeMap, VecDeque};

use laneway_ipc::bulk::{Direction, Segment, Token};
use laneway_ipc::message::Incarnation;

use crate::exports::{Handle, Run};
use crate::memory::{Body, LocalMemory};
use crate::{Error, ErrorKind, Limits, copy};

/// A remote offset, a local offset and a length.
pub type RangeSpec = (u64, u64, u64);

/// The message that follows a write.
pub struct Notify {
    pub tag: u64,
    pub body: Body,
}

/// A run of an export that its owner's agent serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct DirectRun {
    pub start: u64,
    pub token: Token,
    pub can_be_staged: bool,
}

/// How bytes are reached at each end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Route {
    /// `None` if the owner's library stages them.
    pub run: Option<DirectRun>,
    /// The part of our memory that the lanes reach. `None` if they go through a bounce buffer.
    pub part: Option<usize>,
}

impl Route {
    pub fn is_staged(self) -> bool {
        self.run.is_none()
    }

    pub fn is_zero_copy(self) -> bool {
        self.run.is_some() && self.part.is_some()
    }
}

/// Segments that take one route. Their offsets are in the whole export and the whole memory, and none is empty.
/// A group with no segment only checks the handle.
pub(super) struct Group {
    pub route: Route,
    pub segments: VecDeque<Segment>,
}

impl Group {
    /// Takes the next piece off the front, and gives its length too.
    pub fn cut(&mut self, most_bytes: usize, most_segments: usize) -> (Vec<Segment>, usize) {
        let segments = self.segments.make_contiguous();
        let mut room = most_bytes as u64;
        let fits = |segment: &&Segment| room.checked_sub(segment.len).map(|left| room = left).is_some();
        let whole = segments[..most_segments.min(segments.len())].iter().take_while(fits).count();
        let mut piece = Vec::with_capacity(whole + 1);
        piece.extend_from_slice(&segments[..whole]);
        if let Some(next) = segments.get_mut(whole).filter(|_| room > 0 && whole < most_segments) {
            piece.push(next.split_off(std::mem::take(&mut room)));
        }
        self.segments.drain(..whole);
        (piece, most_bytes - in_memory(room))
    }
}

/// What all the pieces of a read or write have in common.
#[derive(Clone, Copy, Debug)]
pub(super) struct Subject {
    pub owner: Incarnation,
    pub export: Token,
    pub direction: Direction,
    pub is_own: bool,
}

/// A read or write to start.
pub struct TransferSpec {
    pub(super) subject: Subject,
    pub(super) groups: Vec<Group>,
    /// Checks the handle before the groups start.
    pub(super) probe: Option<Group>,
    /// Set if only the owner can tell whether the ranges fit: the one that ends last, and its index.
    pub(super) farthest: Option<(usize, RangeSpec)>,
    pub(super) bytes: u64,
    pub notify: Option<Notify>,
}

#[cold]
pub(super) fn out_of_range(index: usize, (remote, local, len): RangeSpec, what: &str) -> Error {
    Error::new(ErrorKind::OutOfRange, format!("range {index}, ({remote}, {local}, {len}), {what}"))
}

#[expect(clippy::cast_possible_truncation, reason = "it lies within memory that this process has")]
pub(super) fn in_memory(number: u64) -> usize {
    number as usize
}

impl TransferSpec {
    pub(crate) fn direction(&self) -> Direction {
        self.subject.direction
    }

    /// `me` is the member that starts it.
    pub fn new(
        me: Incarnation,
        handle: &Handle,
        direction: Direction,
        ranges: &[RangeSpec],
        memory: &LocalMemory,
        limits: Limits,
    ) -> Result<Self, Error> {
        let spec = Self::allowing_overlaps(me, handle, direction, ranges, memory, limits)?;
        // Version 0.1.0 took overlapping ranges, and so its kinds of memory and of handle still do.
        if matches!(memory, LocalMemory::List(_)) || !handle.runs.is_empty() || spec.subject.is_own {
            check_disjoint(ranges, direction)?;
        }
        Ok(spec)
    }

    /// Like [`Self::new`], but a byte that several ranges lead to gets the value of any one of them.
    pub fn allowing_overlaps(
        me: Incarnation,
        handle: &Handle,
        direction: Direction,
        ranges: &[RangeSpec],
        memory: &LocalMemory,
        limits: Limits,
    ) -> Result<Self, Error> {
        let subject = Subject { owner: handle.owner, export: handle.token, direction, is_own: handle.owner == me };
        let (bytes, last) = check_bounds(ranges, memory.size() as u64, handle.size())?;
        if direction == Direction::Read {
            memory.check_destination()?;
        }
        if subject.is_own && !memory.is_copyable() {
            return Err(copy::not_copyable());
        }

        let whole = [Run { start: 0, len: u64::MAX, direct: Some(handle.token), staged: false }];
        let runs = if handle.runs.is_empty() { &whole[..] } else { &handle.runs };
        let router = Router { runs, memory, is_own: subject.is_own, is_small: bytes <= limits.inline() as u64, limits };
        let farthest = ranges.get(last).map(|&range| (last, range)).filter(|_| handle.size().is_none());
        // A piece can name the end of the whole only in a table, which a transfer with no copy should not need.
        let needs_probe = farthest.is_some() && bytes > limits.zero_copy_piece() as u64;
        let groups = if bytes == 0 { vec![router.probe()] } else { router.sort(ranges) };
        Ok(Self { subject, groups, probe: needs_probe.then(|| router.probe()), farthest, bytes, notify: None })
    }
}

/// Gives the sum of the lengths, and the index of the range that ends last in the export.
fn check_bounds(ranges: &[RangeSpec], local_size: u64, remote_size: Option<u64>) -> Result<(u64, usize), Error> {
    let (mut bytes, mut reach, mut last) = (0_u64, 0, 0);
    for (index, &range @ (remote, local, len)) in ranges.iter().enumerate() {
        let fits = local.checked_add(len).is_some_and(|end| end <= local_size);
        let Some(end) = remote.checked_add(len).filter(|_| fits) else {
            return Err(out_of_range(index, range, &format!("overflows or leaves a buffer of {local_size} bytes")));
        };
        bytes = bytes.saturating_add(len);
        if end >= reach {
            if let Some(size) = remote_size.filter(|&size| end > size) {
                return Err(out_of_range(index, range, &format!("goes beyond the end of an export of {size} bytes")));
            }
            (reach, last) = (end, index);
        }
    }
    Ok((bytes, last))
}

fn check_disjoint(ranges: &[RangeSpec], direction: Direction) -> Result<(), Error> {
    let destination = |(index, &(remote, local, len)): (usize, &RangeSpec)| {
        (len > 0).then_some((if direction == Direction::Read { local } else { remote }, len, index))
    };
    let mut destinations: Vec<_> = ranges.iter().enumerate().filter_map(destination).collect();
    destinations.sort_unstable();
    for (&(start, len, first), &(next, _, second)) in destinations.iter().zip(destinations.iter().skip(1)) {
        if next < start + len {
            return Err(out_of_range(second, ranges[second], &format!("overlaps range {first} in the destination")));
        }
    }
    Ok(())
}

struct Router<'a> {
    runs: &'a [Run],
    memory: &'a LocalMemory,
    is_own: bool,
    /// All of it can go inside one call.
    is_small: bool,
    limits: Limits,
}

impl Router<'_> {
    fn route(&self, run: &Run, index: usize) -> Route {
        let direct = run.direct.filter(|_| !self.is_own);
        let run = direct.map(|token| DirectRun { start: run.start, token, can_be_staged: run.staged });
        let is_reached = |part: &LocalMemory| {
            let is_better_copied = self.is_own || self.is_small || part.size() < self.limits.small_part();
            part.extent().is_some() && !(run.is_none() && is_better_copied && part.is_copyable())
        };
        Route { run, part: self.memory.parts().get(index).is_some_and(is_reached).then_some(index) }
    }

    fn probe(&self) -> Group {
        let route = self.route(&self.runs[0], 0);
        Group { route: Route { part: route.part.filter(|_| !route.is_staged()), ..route }, segments: VecDeque::new() }
    }

    fn sort(&self, ranges: &[RangeSpec]) -> Vec<Group> {
        let segments =
            ranges.iter().filter(|range| range.2 > 0).map(|&(remote, local, len)| Segment { remote, local, len });
        if let ([run], [_]) = (self.runs, self.memory.parts()) {
            let mut all = Vec::with_capacity(ranges.len());
            segments.for_each(|segment| push_or_merge(&mut all, segment));
            return vec![Group { route: self.route(run, 0), segments: all.into() }];
        }
        let mut groups = BTreeMap::<Route, Vec<Segment>>::new();
        for mut segment in segments {
            while segment.len > 0 {
                let run = &self.runs[self.runs.partition_point(|run| run.start <= segment.remote) - 1];
                let part = self.memory.part_at(in_memory(segment.local));
                let left_in_run = run.start + run.len - segment.remote;
                let left_in_part = self.memory.part_range(part).end as u64 - segment.local;
                let front = segment.split_off(left_in_run.min(left_in_part));
                push_or_merge(groups.entry(self.route(run, part)).or_default(), front);
            }
        }
        groups.into_iter().map(|(route, segments)| Group { route, segments: segments.into() }).collect()
    }
}

/// Segments that are neighbours at both ends become one.
#[inline]
pub(super) fn push_or_merge(segments: &mut Vec<Segment>, next: Segment) {
    match segments.last_mut() {
        Some(last) if last.remote + last.len == next.remote && last.local + last.len == next.local => {
            last.len += next.len;
        }
        _ => segments.push(next),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{self, Bytes};

    const LIMITS: Limits = Limits { piece: 256 };

    fn spec(
        runs: &[Run],
        direction: Direction,
        ranges: &[RangeSpec],
        memory: &LocalMemory,
    ) -> Result<TransferSpec, Error> {
        let handle = Handle { owner: Incarnation(1), token: Token(1), runs: runs.into() };
        TransferSpec::new(Incarnation(0), &handle, direction, ranges, memory, LIMITS)
    }

    fn mixed_runs() -> [Run; 2] {
        [
            Run { start: 0, len: 30, direct: None, staged: true },
            Run { start: 30, len: 30, direct: Some(Token(2)), staged: false },
        ]
    }

    #[test]
    fn a_range_is_cut_where_either_end_changes_its_kind() {
        let pooled = LocalMemory::Pooled(testing::pool().alloc(20).unwrap());
        let copied = |len| Bytes::memory(vec![0; len]);
        let memory = LocalMemory::list(vec![copied(5), copied(15), pooled, copied(20)]);
        let groups = spec(&mixed_runs(), Direction::Read, &[(0, 0, 60)], &memory).unwrap().groups;
        let outline = |group: &Group| {
            assert_eq!(group.segments.len(), 1);
            (group.route.is_staged(), group.route.part, group.segments[0].remote, group.segments[0].len)
        };
        let expected = [(true, None, 0, 20), (true, Some(2), 20, 10), (false, None, 40, 20), (false, Some(2), 30, 10)];
        assert_eq!(Vec::from_iter(groups.iter().map(outline)), expected);
    }

    #[test]
    fn ranges_are_merged_only_where_they_are_neighbours_at_both_ends() {
        let memory = LocalMemory::Pooled(testing::pool().alloc(100).unwrap());
        let ranges = [(10, 0, 5), (15, 5, 5), (0, 0, 0), (20, 10, 1), (21, 12, 1), (23, 13, 1)];
        let groups = spec(&[], Direction::Write, &ranges, &memory).unwrap().groups;
        let segments = groups[0].segments.iter().map(|segment| (segment.remote, segment.local, segment.len));
        assert_eq!(Vec::from_iter(segments), [(10, 0, 11), (21, 12, 1), (23, 13, 1)]);
    }

    #[test]
    fn a_range_that_does_not_fit_or_that_overlaps_another_in_the_destination_is_named() {
        let memory = Bytes::memory(vec![0; 100]);
        let error =
            |direction, ranges| spec(&mixed_runs(), direction, ranges, &memory).err().map(|error| error.message);
        let beyond = error(Direction::Read, &[(0, 0, 1), (59, 1, 2)]);
        assert_eq!(beyond.unwrap(), "range 1, (59, 1, 2), goes beyond the end of an export of 60 bytes");
        let twice = &[(0, 0, 10), (9, 20, 10)];
        assert_eq!(
            error(Direction::Write, twice).unwrap(),
            "range 1, (9, 20, 10), overlaps range 0 in the destination"
        );
        assert_eq!(error(Direction::Read, twice), None);
    }
}
