//! A request's descriptors, checked once and sorted by their regions, so that it can be posted many times.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use laneway_ipc::bulk::Direction;
use laneway_protocol::transfers::RangeSpec;

use crate::region::{RegionId, RemoteRegion};
use crate::remote::RemoteAgent;
use crate::status::Status;

/// NIXL's `nixlMetaDesc`.
#[repr(C)]
pub struct Descriptor {
    pub address: usize,
    pub len: usize,
    _device: u64,
    pub region: RegionId,
}

/// What moves between two regions, in one transfer.
pub struct Part {
    pub local: RegionId,
    local_addresses: Range<usize>,
    pub remote: Arc<RemoteRegion>,
    pub ranges: Vec<RangeSpec>,
}

pub struct Plan {
    pub direction: Direction,
    pub agent: Arc<RemoteAgent>,
    pub parts: Vec<Part>,
}

fn offset(descriptor: &Descriptor, region: &Range<usize>) -> Option<u64> {
    let offset = descriptor.address.checked_sub(region.start)?;
    (descriptor.len <= region.len().checked_sub(offset)?).then_some(offset as u64)
}

/// `regions` gives those of a pair of descriptors, if both are still registered.
pub fn sort(
    local: &[Descriptor],
    remote: &[Descriptor],
    regions: impl Fn(RegionId, RegionId) -> Option<(Range<usize>, Arc<RemoteRegion>)>,
) -> Result<Vec<Part>, Status> {
    if local.len() != remote.len() {
        let counts = format!("{} local and {} remote descriptors", local.len(), remote.len());
        return Err(Status::InvalidParam.logged(format!("a request has {counts}: give as many of each")));
    }
    let mut parts = Vec::<Part>::new();
    let mut indexes = HashMap::new();
    let mut last = None;
    for (index, (ours, theirs)) in local.iter().zip(remote).enumerate() {
        let unregistered = || {
            Status::NotFound.logged(format!(
                "descriptor {index}, {} bytes at {:#x} here and {:#x} there, is not in registered memory: register it, \
                 and prepare the list anew",
                ours.len, ours.address, theirs.address
            ))
        };
        if ours.len != theirs.len {
            let lens = format!("{} bytes here and {} there", ours.len, theirs.len);
            return Err(Status::InvalidParam.logged(format!("descriptor {index} has {lens}: make them equal")));
        }
        let pair = (ours.region, theirs.region);
        // Most descriptors have the regions of the one before.
        let part_index = match last.filter(|&(known, _)| known == pair) {
            Some((_, part_index)) => part_index,
            None => *indexes.entry(pair).or_insert(parts.len()),
        };
        last = Some((pair, part_index));
        if part_index == parts.len() {
            let (local_addresses, remote) = regions(ours.region, theirs.region).ok_or_else(unregistered)?;
            parts.push(Part { local: ours.region, local_addresses, remote, ranges: Vec::new() });
        }
        let part = &mut parts[part_index];
        let local_offset = offset(ours, &part.local_addresses).ok_or_else(unregistered)?;
        let remote_offset = offset(theirs, &part.remote.addresses).ok_or_else(unregistered)?;
        part.ranges.push((remote_offset, local_offset, ours.len as u64));
    }
    Ok(parts)
}

#[cfg(test)]
mod tests {
    use laneway_ipc::bulk::Token;
    use laneway_ipc::message::Incarnation;
    use laneway_protocol::exports::Handle;

    use super::*;

    /// Region N has the addresses from 100 N to 100 (N + 1), and only those below 5 are registered.
    fn ranges(pairs: &[(usize, usize, usize)]) -> Result<Vec<Vec<RangeSpec>>, Status> {
        let descriptor = |address, len| Descriptor { address, len, _device: 0, region: RegionId(address / 100) };
        let (local, remote): (Vec<_>, Vec<_>) =
            pairs.iter().map(|&(ours, theirs, len)| (descriptor(ours, len), descriptor(theirs, len))).unzip();
        let addresses = |RegionId(id)| (id < 5).then(|| 100 * id..100 * (id + 1));
        let handle = || Handle { owner: Incarnation(1), token: Token(1), runs: Vec::new() };
        let regions = |ours, theirs| {
            Some((addresses(ours)?, Arc::new(RemoteRegion { addresses: addresses(theirs)?, handle: handle() })))
        };
        Ok(sort(&local, &remote, regions)?.into_iter().map(|part| part.ranges).collect())
    }

    #[test]
    fn each_pair_of_regions_gets_one_part_wherever_its_descriptors_are() {
        let sorted = ranges(&[(101, 202, 3), (104, 305, 6), (190, 207, 10)]);
        assert_eq!(sorted, Ok(vec![vec![(2, 1, 3), (7, 90, 10)], vec![(5, 4, 6)]]));
    }

    #[test]
    fn a_descriptor_that_leaves_its_region_or_has_none_is_not_found() {
        for pair in [(191, 200, 10), (100, 291, 10), (100, 200, usize::MAX), (500, 200, 1), (100, 500, 1)] {
            assert_eq!(ranges(&[pair]), Err(Status::NotFound));
        }
    }
}
