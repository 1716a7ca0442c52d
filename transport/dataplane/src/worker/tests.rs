use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use laneway_engine::Timing;
use laneway_ipc::Spin;
use laneway_ipc::bulk::Token;
use laneway_ipc::descriptor::Descriptor;

use super::*;

/// Gives the member's ends of its rings and of its doorbell.
fn attach(worker: &Worker) -> (MemberHandle, Rings, OwnedFd) {
    let (rings, memory) = Rings::create().unwrap();
    let (doorbell, theirs) = Doorbell::pair().unwrap();
    let (handle, _) = worker.attach(Rings::adopt(memory.as_fd()).unwrap(), doorbell).unwrap();
    (handle, rings, theirs)
}

#[test]
fn a_member_that_floods_gets_one_batch_a_pass_and_its_neighbour_is_served_in_each() {
    let timing = Timing { lane_timeout: Duration::from_secs(1) };
    let spin = Spin { limit: Duration::from_secs(600), yields: false };
    let (worker, mut event_loop) = Worker::new("test", Settings { timing, spin, profile: false }).unwrap();
    let (_flood_handle, mut flood, _flood_doorbell) = attach(&worker);
    let (_handle, mut modest, _doorbell) = attach(&worker);
    // The revocation of an unknown export is answered at once.
    for token in (0..100_000).map(Token) {
        flood.push(Descriptor::Revoke(token));
    }
    for token in (0..100).map(Token) {
        modest.push(Descriptor::Revoke(token));
        flood.flush().unwrap();
        event_loop.run_once();
        assert_eq!(modest.pop(), Ok(Some(Descriptor::Revoked(token))));
        assert_eq!(std::iter::from_fn(|| flood.pop().unwrap()).count(), member::BATCH);
    }
}

#[test]
fn an_index_is_reused_only_when_nothing_can_be_sent_for_its_last_member() {
    let (mailbox, _messages) = Mailbox::new().unwrap();
    let first = mailbox.new_member().unwrap();
    let index = first.index();
    let task_in_progress = first.clone();
    drop(first);
    let second = mailbox.new_member().unwrap();
    assert_ne!(second.index(), index);
    assert_eq!(mailbox.members(), 2);
    drop(task_in_progress);
    assert_eq!(mailbox.members(), 1);
    assert_eq!(mailbox.new_member().unwrap().index(), index);
}

#[test]
fn a_worker_that_wakes_to_a_crowd_serves_all_of_it_in_its_next_pass() {
    let timing = Timing { lane_timeout: Duration::from_secs(1) };
    let spin = Spin { limit: Duration::ZERO, yields: false };
    let (worker, mut event_loop) = Worker::new("test", Settings { timing, spin, profile: false }).unwrap();
    let mut members: Vec<_> = (0..200).map(|_| attach(&worker)).collect();
    // A doorbell that has rung keeps the loop from sleeping for good.
    let ring = |doorbell: &OwnedFd| _ = rustix::io::write(doorbell, &[0]).unwrap();
    members.iter().for_each(|(_, _, doorbell)| ring(doorbell));
    event_loop.run_once();

    for (_, rings, _) in &mut members {
        rings.push(Descriptor::Revoke(Token(1)));
        rings.flush().unwrap();
    }
    ring(&members[0].2);
    event_loop.run_once();
    for (_, rings, _) in &mut members {
        assert_eq!(rings.pop(), Ok(Some(Descriptor::Revoked(Token(1)))));
    }
}

#[test]
fn a_flood_of_messages_is_handled_in_parts_and_members_are_served_between() {
    let timing = Timing { lane_timeout: Duration::from_secs(1) };
    let spin = Spin { limit: Duration::from_secs(600), yields: false };
    let (worker, mut event_loop) = Worker::new("test", Settings { timing, spin, profile: false }).unwrap();
    let (flood, _flood_rings, _flood_doorbell) = attach(&worker);
    let (_handle, mut modest, _doorbell) = attach(&worker);
    (0..10_000).map(laneway_ipc::BlockId).for_each(|id| flood.command(laneway_engine::Command::DropBlock { id }));
    let mut caught_up = std::pin::pin!(flood.catch_up());
    let mut passes = 0;
    while caught_up.as_mut().poll(&mut std::task::Context::from_waker(std::task::Waker::noop())).is_pending() {
        modest.push(Descriptor::Revoke(Token(passes)));
        event_loop.run_once();
        assert_eq!(modest.pop(), Ok(Some(Descriptor::Revoked(Token(passes)))));
        passes += 1;
    }
    assert_eq!(passes, 40);
}
