use super::*;
use crate::rpc::pack::HOLD;

const NAMES: [&str; 4] = ["a", "b", "c", "d"];

impl Pair {
    fn serve(&mut self) -> Vec<String> {
        let mut served = Vec::new();
        while let Some(request) = self.request() {
            served.push(String::from_utf8(request.body.to_vec()).unwrap());
            self.echo(request);
        }
        served
    }

    fn names(&mut self) -> Vec<&'static str> {
        let checked = |(name, body): (&'static str, Vec<u8>)| (body == name.as_bytes()).then_some(name).unwrap();
        self.replies().into_iter().map(checked).collect()
    }

    fn pass(&mut self, time: Micros) {
        self.now += time;
        self.ends[CALLEE]
            .step(|channel, effects| channel.callee.close_packs(channel.slots.as_ref(), self.now, effects));
    }

    /// One slot to a callee that has proved quick. A call holds it, and [`NAMES`] wait in one pack.
    fn with_a_pack() -> (Self, [(CallId, OpId); 4]) {
        let mut pair = Self::new(1);
        for calls in [1, 3] {
            (0..calls).for_each(|_| _ = pair.call("", b""));
            pair.serve();
            pair.finished();
        }
        pair.call("first", b"first");
        let calls = NAMES.map(|name| pair.call(name, name.as_bytes()));
        (pair, calls)
    }

    /// As [`Self::with_a_pack`], once the pack has taken the slot.
    fn with_a_pack_sent() -> (Self, [(CallId, OpId); 4]) {
        let (mut pair, calls) = Self::with_a_pack();
        let first = pair.request().unwrap();
        pair.echo(first);
        pair.turns = 0;
        assert_eq!((pair.names(), pair.turns), (vec!["first"], 1));
        (pair, calls)
    }
}

#[test]
fn calls_that_wait_share_a_turn_run_one_at_a_time_and_each_gets_its_own_answer() {
    let (mut pair, _) = Pair::with_a_pack_sent();
    for name in NAMES {
        let request = pair.request().unwrap();
        assert!(*request.body == *name.as_bytes() && pair.request().is_none());
        assert!(pair.ends[CALLEE].channel.callee.awaits_bodies(), "a drain would end the requests");
        match name {
            "b" => pair.answer(request.id, Answer::Failed { code: 9, text: "no".into() }),
            _ => pair.echo(request),
        }
    }
    let outcomes = pair
        .finished()
        .into_iter()
        .map(|(name, result)| (name, result.map(|body| body[0]).map_err(|error| error.code)));
    assert_eq!(Vec::from_iter(outcomes), [("a", Ok(b'a')), ("b", Err(Some(9))), ("c", Ok(b'c')), ("d", Ok(b'd'))]);
    assert_eq!(pair.turns, 1);
}

#[test]
fn a_peer_that_takes_its_time_is_sent_no_packs() {
    let mut pair = Pair::new(1);
    for _ in 0..3 {
        NAMES.into_iter().for_each(|name| _ = pair.call(name, name.as_bytes()));
        while let Some(request) = pair.request() {
            pair.pass(HOLD / 2);
            pair.echo(request);
        }
    }
    assert_eq!((pair.names().len(), pair.turns), (12, 12));
}

#[test]
fn a_slow_handler_holds_back_no_earlier_answer_for_long_and_keeps_the_slot() {
    let (mut pair, _) = Pair::with_a_pack_sent();
    let quick = pair.request().unwrap();
    pair.echo(quick);
    let slow = pair.request().unwrap();
    pair.pass(HOLD);
    assert_eq!(pair.names(), ["a"]);
    assert!(pair.request().is_none());
    pair.echo(slow);
    assert_eq!(pair.serve(), ["c", "d"]);
    assert_eq!(pair.names(), ["b", "c", "d"]);
}

#[test]
fn an_answer_that_is_too_long_for_a_pack_goes_by_itself() {
    let (mut pair, _) = Pair::with_a_pack_sent();
    let request = pair.request().unwrap();
    pair.answer(request.id, Answer::Reply(Body::Owned(vec![1; 2000])));
    assert_eq!(pair.replies(), [("a", vec![1; 2000])]);
    assert_eq!(pair.serve(), ["b", "c", "d"]);
}

#[test]
fn no_call_of_a_pack_is_lost_or_runs_twice_whenever_the_lanes_break_or_the_slots_shrink() {
    for (served_before, is_running, shrinks) in (0..20).map(|case| (case / 4, case & 1 == 0, case & 2 == 0)) {
        let (mut pair, _) = Pair::with_a_pack_sent();
        for _ in 0..served_before {
            let request = pair.request().unwrap();
            pair.echo(request);
        }
        let running = (is_running && served_before < 4).then(|| pair.request().unwrap());
        if shrinks {
            [CALLER, CALLEE].into_iter().for_each(|end| pair.attach_with(end, 1, 32));
        }
        pair.recover();
        let started = served_before + usize::from(running.is_some());
        running.into_iter().for_each(|request| pair.echo(request));
        assert_eq!(pair.serve(), NAMES[started..]);
        let mut names = pair.names();
        names.sort_unstable();
        assert_eq!(names, NAMES);
        let callee = &pair.ends[CALLEE].channel.callee;
        assert!(!callee.is_serving() && !callee.awaits_resumes() && !pair.ends[CALLER].channel.caller.is_calling());
    }
}

#[test]
fn a_pack_that_is_lost_or_no_longer_fits_goes_as_single_calls() {
    for shrinks in [false, true] {
        let (mut pair, _) = Pair::with_a_pack();
        let first = pair.request().unwrap();
        pair.echo(first);
        if shrinks {
            [CALLER, CALLEE].into_iter().for_each(|end| pair.attach_with(end, 1, 64));
        } else {
            pair.deliver_from(CALLEE);
        }
        pair.recover();
        assert_eq!(pair.serve(), NAMES);
        assert_eq!(pair.names()[1..], NAMES);
    }
}

#[test]
fn a_call_that_is_given_up_leaves_its_pack_and_does_not_run() {
    let (mut pair, calls) = Pair::with_a_pack();
    assert!(!pair.abort(calls[1]));
    assert_eq!(pair.serve(), ["first", "a", "c", "d"]);

    let (mut pair, calls) = Pair::with_a_pack();
    assert_eq!(calls.map(|call| pair.abort(call)), [false; 4]);
    assert_eq!(pair.serve(), ["first"]);
    assert!(!pair.ends[CALLER].channel.caller.is_calling());

    let (mut pair, calls) = Pair::with_a_pack_sent();
    assert!(pair.abort(calls[1]));
    assert_eq!(pair.serve(), ["a", "c", "d"]);
    assert_eq!(pair.names(), ["a", "c", "d"]);
}

#[test]
fn a_call_that_expires_in_its_pack_is_not_dispatched() {
    let (mut pair, _) = Pair::with_a_pack();
    pair.call_by("late", b"late", 10);
    pair.call("last", b"last");
    for _ in 0..5 {
        let request = pair.request().unwrap();
        pair.echo(request);
    }
    pair.deliver();
    pair.pass(20);
    assert_eq!(pair.serve(), ["last"]);
    let failed = pair.finished().into_iter().filter_map(|(name, result)| Some((name, result.err()?)));
    let failed = failed.map(|(name, error)| (name, error.kind, error.may_have_run));
    assert_eq!(Vec::from_iter(failed), [("late", ErrorKind::Timeout, false)]);
}

#[test]
fn a_library_that_cannot_read_a_pack_is_sent_only_one() {
    let (mut pair, _) = Pair::with_a_pack();
    (pair.callee_is_old, pair.turns) = (true, 0);
    pair.serve();
    NAMES.into_iter().for_each(|name| _ = pair.call(name, name.as_bytes()));
    pair.serve();
    assert_eq!((pair.names().len(), pair.turns), (9, 10));
}

#[test]
fn when_the_peer_goes_a_packed_call_may_have_run_only_if_it_had_left() {
    for ((pair, _), has_left) in [(Pair::with_a_pack(), false), (Pair::with_a_pack_sent(), true)] {
        let [mut end, _] = pair.ends;
        end.step(|channel, effects| std::mem::take(&mut channel.caller).end(&[], &Error::peer_gone("ps"), effects));
        let packed = end.finished.into_iter().filter(|(op, _)| pair.names[*op] != "first");
        assert_eq!(Vec::from_iter(packed.map(|(_, result)| result.unwrap_err().may_have_run)), [has_left; 4]);
    }
}
