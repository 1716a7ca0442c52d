use super::*;

#[test]
fn one_dirty_end_raises_that_lane_once_and_no_other() {
    for side in Side::BOTH {
        let mut cluster = Cluster::running("");
        cluster.break_lane(0, side, 1);
        let set = cluster.set(0).clone();
        let now = cluster.now;
        let alone = lane_set(cluster.objects(), &set, now, &mut Rng::with_seed(1));
        assert!(matches!(alone.writes[..], [Write::Rebuild(_)]));
        assert!(matches!(cluster.settle()[..], [Write::Rebuild(_)]));

        cluster.now += Duration::from_secs(3600);
        assert_eq!(cluster.settle(), [], "the report is about the old generation");
        assert_eq!((cluster.generations(0), cluster.generations(1)), (vec![1, 2], vec![1, 1]));
    }
}

#[test]
fn lanes_that_break_together_are_raised_and_retried_together() {
    let mut cluster = Cluster::running("");
    for generation in 2..6 {
        cluster.break_lane(0, Side::A, 0);
        cluster.break_lane(0, Side::B, 1);
        cluster.now = cluster.plan().wake.unwrap_or(cluster.now);
        assert_eq!(cluster.settle().len(), 1);
        assert_eq!(cluster.generations(0), [generation; 2]);
    }
}

#[test]
fn a_lane_that_keeps_failing_shows_failed_with_its_cause_and_returns_by_itself() {
    let mut cluster = Cluster::running("");
    for _ in 0..40 {
        cluster.break_lane(0, Side::A, 0);
        cluster.settle();
        cluster.now = cluster.plan().wake.unwrap_or(cluster.now);
        cluster.settle();
    }
    assert_eq!((cluster.generations(0), cluster.set(0).lane_state(0)), (vec![41, 1], LaneState::Failed));
    assert_says(
        &cluster.condition("Ready"),
        "False",
        "LanesFailed",
        &["1 of 4", "retries exceeded", "laneway lanes t -n ns"],
    );
    assert_eq!(cluster.count_events("LanesFailed"), 1);

    cluster.connect_all();
    assert!(!cluster.set(0).spec.lanes[0].exhausted);
    assert_says(&cluster.condition("Ready"), "True", "AllReady", &[]);
    cluster.now += Duration::from_secs(1);
    cluster.break_lane(0, Side::A, 0);
    assert!(matches!(cluster.settle()[..], [Write::Rebuild(_)]));
}

#[test]
fn a_requested_rebuild_does_not_wait_out_a_permanent_error() {
    let mut cluster = Cluster::running("");
    for _ in 0..2 {
        cluster.break_lane(0, Side::B, 0).permanent = true;
        cluster.settle();
    }
    assert!(cluster.plan().wake.unwrap() > cluster.now + Duration::from_secs(30));
    assert_eq!((cluster.generations(0), cluster.set(0).lane_state(0)), (vec![2, 1], LaneState::Failed));
    cluster.annotate(REBUILD_ANNOTATION, "x");
    cluster.settle();
    assert_eq!(cluster.generations(0)[0], 3);
}

#[test]
fn a_requested_rebuild_takes_one_lane_of_a_set_at_a_time_and_each_once() {
    let mut cluster = Cluster::running("lanes: 3");
    cluster.annotate(REBUILD_ANNOTATION, "x");
    cluster.settle();
    for expected in [[2, 1, 1], [2, 2, 1], [2, 2, 2], [2, 2, 2]] {
        assert_eq!((cluster.generations(0), cluster.generations(1)), (expected.into(), expected.into()));
        cluster.connect_all();
    }
    cluster.join("trainer", 2, "n2");
    cluster.settle();
    cluster.connect_all();
    assert_eq!(cluster.generations(2), [1, 1, 1], "a later lane set owes nothing");
    assert_eq!(cluster.count_events("RebuildRequested"), 1);
}

#[test]
fn a_requested_rebuild_spares_the_last_ready_lane_while_another_is_being_retried() {
    let mut cluster = Cluster::running("");
    cluster.annotate(REBUILD_ANNOTATION, "x");
    for _ in 0..3 {
        cluster.settle();
        cluster.break_lane(0, Side::A, 0);
    }
    assert_eq!(cluster.generations(0)[1], 1);
    cluster.connect_all();
    assert_eq!(cluster.generations(0)[1], 2);
}

#[test]
fn a_requested_rebuild_of_a_single_lane_goes_ahead() {
    let mut cluster = Cluster::running("lanes: 1");
    cluster.annotate(REBUILD_ANNOTATION, "x");
    cluster.settle();
    assert_eq!(cluster.generations(0), [2]);
}

#[test]
fn a_request_for_one_node_or_lane_rebuilds_no_other_and_outlasts_the_next_request() {
    let mut cluster = Cluster::running("");
    let name = cluster.set(1).name_any();
    for value in ["1 node=n1".into(), format!("2 laneSet={name} lane=1")] {
        cluster.annotate(REBUILD_ANNOTATION, &value);
        cluster.settle();
    }
    for _ in 0..3 {
        cluster.connect_all();
    }
    assert_eq!([cluster.generations(0), cluster.generations(1)], [[2, 2], [1, 2]]);
}
