//! The two indexes against a search from the front. The bounds are tested with whole endpoints.

use slotmap::SlotMap;

use super::*;

fn peers() -> Vec<PeerKey> {
    let mut keys = SlotMap::with_key();
    (0..3).map(|_| keys.insert(())).collect()
}

/// Of more masks than can be indexed.
fn any_pattern(random: &mut fastrand::Rng, peers: &[PeerKey]) -> Pattern {
    let mask = if random.bool() { u64::MAX } else { random.u64(40..64) };
    Pattern { tag: random.u64(..64), mask, peer: random.bool().then(|| peers[random.usize(..3)]) }
}

fn any_envelope(random: &mut fastrand::Rng, peers: &[PeerKey]) -> Envelope {
    Envelope { tag: random.u64(..64), sender: peers[random.usize(..3)] }
}

#[test]
fn a_message_goes_to_the_oldest_receive_that_matches() {
    let mut random = fastrand::Rng::with_seed(1);
    let peers = peers();
    let mut ops = SlotMap::<OpId, ()>::with_key();
    let mut posted = PostedReceives::default();
    let mut model = Vec::new();
    for _ in 0..20_000 {
        match random.u8(..100) {
            0 => {
                let theirs =
                    model.extract_if(.., |(_, pattern, _): &mut (_, Pattern, _)| pattern.peer == Some(peers[0]));
                assert_eq!(posted.take_for_peer(peers[0]), Vec::from_iter(theirs.map(|(.., op)| op)));
            }
            1..10 if !model.is_empty() => {
                let (seq, _, op) = model.remove(random.usize(..model.len()));
                assert_eq!(posted.remove(seq), Some(op));
            }
            10..50 => {
                let pattern = any_pattern(&mut random, &peers);
                let op = ops.insert(());
                model.push((posted.push(pattern, op), pattern, op));
            }
            _ => {
                let envelope = any_envelope(&mut random, &peers);
                let oldest = model.iter().position(|(_, pattern, _)| pattern.matches(envelope));
                assert_eq!(posted.take_match(envelope), oldest.map(|index| model.remove(index).2));
            }
        }
    }
}

#[test]
fn a_receive_takes_the_oldest_message_that_it_matches_even_one_that_was_put_back() {
    let mut random = fastrand::Rng::with_seed(2);
    let peers = peers();
    let mut unmatched = Unmatched::default();
    let mut model = std::collections::BTreeMap::new();
    let mut taken = Vec::new();
    for _ in 0..20_000 {
        if random.u8(..10) < 4 {
            let put_back = if random.u8(..4) == 0 { taken.pop() } else { None };
            let (seq, envelope) = put_back.unwrap_or_else(|| (unmatched.reserve(), any_envelope(&mut random, &peers)));
            unmatched.insert(seq, envelope, seq);
            model.insert(seq, envelope);
            continue;
        }
        let pattern = any_pattern(&mut random, &peers);
        let oldest = model.iter().find(|(_, envelope)| pattern.matches(**envelope)).map(|(&seq, _)| seq);
        assert_eq!(unmatched.find(pattern), oldest);
        if let Some(seq) = oldest {
            assert_eq!(unmatched.remove(seq), Some(seq));
            taken.extend(model.remove_entry(&seq));
        }
    }
}
