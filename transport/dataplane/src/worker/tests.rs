use std::os::fd::AsFd;
use std::time::Duration;

use laneway_ipc::bulk::Token;
use laneway_ipc::descriptor::Descriptor;

use super::*;

#[test]
fn a_member_that_floods_gets_one_batch_a_turn_and_its_neighbour_is_served_in_each() {
    let (timing, spin) =
        (Timing { lane_timeout: Duration::from_secs(1) }, Spin { limit: Duration::from_secs(600), yields: false });
    let (worker, mut turns) = Worker::new("test", Settings { timing, spin, profile: false }).unwrap();
    let [(_flood_seat, mut flood, _flood_bell), (_seat, mut modest, _bell)] = [(); 2].map(|()| {
        let ((rings, memory), (doorbell, theirs)) = (Rings::create().unwrap(), Doorbell::pair().unwrap());
        (worker.attach(Rings::adopt(memory.as_fd()).unwrap(), doorbell).unwrap(), rings, theirs)
    });
    // The revocation of an unknown export is answered at once.
    (0..100_000).for_each(|token| flood.push(Descriptor::Revoke(Token(token))));
    for token in (0..100).map(Token) {
        modest.push(Descriptor::Revoke(token));
        flood.flush().unwrap();
        turns.run_once();
        assert_eq!(modest.pop(), Ok(Some(Descriptor::Revoked(token))));
        assert_eq!(std::iter::from_fn(|| flood.pop().unwrap()).count(), member::BATCH);
    }
}
