//! Which shard holds a key. Clients and shards must agree on it, so the hash never changes.

/// SplitMix64's output function: each bit of the input affects every bit of the result.
pub(crate) fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

/// The rank of the shard that holds `key`.
pub fn shard_of(key: u64, shards: u32) -> u32 {
    (((mix(key) >> 32) * u64::from(shards)) >> 32) as u32
}

/// For each of at least one shard, the positions in `keys` of the keys that it holds.
pub fn by_shard(keys: &[u64], shards: u32) -> Vec<Vec<usize>> {
    let expected = keys.len() / shards as usize;
    let mut positions: Vec<_> = (0..shards).map(|_| Vec::with_capacity(expected + expected / 4)).collect();
    for (position, &key) in keys.iter().enumerate() {
        positions[shard_of(key, shards) as usize].push(position);
    }
    positions
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hash_is_splitmix64() {
        assert_eq!(mix(0), 0xe220_a839_7b1d_cdaf);
        assert_eq!(shard_of(0, 256), 0xe2);
    }

    #[test]
    fn keys_with_a_common_stride_spread_evenly() {
        for (stride, shards) in [(1, 2), (2, 2), (3, 3), (1 << 32, 7)] {
            let keys: Vec<u64> = (0..21_000).map(|index| index * stride).collect();
            let fair = keys.len() / shards as usize;
            for positions in by_shard(&keys, shards) {
                assert!(positions.len().abs_diff(fair) < fair / 10, "stride {stride}: {}", positions.len());
            }
        }
    }

    #[test]
    fn every_position_goes_to_the_shard_of_its_key_once() {
        let keys = [7, u64::MAX, 7, 0, 12, 99];
        let routes = by_shard(&keys, 3);
        for (shard, positions) in (0..).zip(&routes) {
            assert!(positions.iter().all(|&position| shard_of(keys[position], 3) == shard));
        }
        let mut all = routes.concat();
        all.sort_unstable();
        assert_eq!(all, [0, 1, 2, 3, 4, 5]);
    }
}
