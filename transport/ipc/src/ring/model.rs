//! The rings under loom, which tries the orders in which two threads' loads and stores may be seen.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use loom::sync::atomic::{AtomicU64, fence};
use loom::thread;

use super::memory::RingMemory;
use crate::bulk::Token;
use crate::descriptor::Descriptor;

type Rings = super::Rings<Memory>;

#[derive(Clone, Debug)]
struct Memory(Arc<[AtomicU64]>);

impl RingMemory for Memory {
    type Word = AtomicU64;
    /// So that the second entry takes the place of the first.
    const ENTRIES: usize = 1;
    const PUBLISH_EVERY: u64 = 1;

    fn fence(order: Ordering) {
        fence(order);
    }

    fn words(&self) -> &[AtomicU64] {
        &self.0
    }
}

fn model(check: fn(Rings, Rings)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let memory = Memory((0..2 * Rings::RING_WORDS).map(|_| AtomicU64::new(0)).collect());
        check(Rings::new(memory.clone(), true), Rings::new(memory, false));
    });
}

fn entry(number: u64) -> Descriptor {
    Descriptor::Revoke(Token(number))
}

#[test]
fn a_consumer_that_goes_to_sleep_is_woken() {
    model(|mut member, agent| {
        let sleeps = thread::spawn(move || agent.arm());
        member.push(entry(1));
        let wakes = member.flush().unwrap();
        assert!(!sleeps.join().unwrap() || wakes);
    });
}

#[test]
fn an_entry_is_seen_whole_and_is_not_overwritten_until_it_has_been_read() {
    model(|mut member, mut agent| {
        let producer = thread::spawn(move || {
            member.push(entry(1));
            member.push(entry(2));
            member.flush().unwrap();
            member
        });
        let mut seen: Vec<_> = (0..2).filter_map(|_| agent.pop().unwrap()).collect();
        let mut member = producer.join().unwrap();
        for _ in 0..2 {
            member.flush().unwrap();
            seen.extend(agent.pop().unwrap());
        }
        assert_eq!(seen, [entry(1), entry(2)]);
    });
}
