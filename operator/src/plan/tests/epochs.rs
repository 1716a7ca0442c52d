use super::*;

#[test]
fn lane_sets_wait_until_their_epoch_is_stored() {
    let mut cluster = Cluster::running("");
    cluster.edit(|spec| spec.lanes = 3);
    assert!(matches!(cluster.plan().writes[..], [Write::TransportStatus { adopts: true, .. }]));
}

#[test]
fn a_change_of_geometry_updates_each_lane_set_in_place_in_a_new_epoch() {
    let mut cluster = Cluster::running("");
    cluster.break_lane(0, Side::A, 1);
    cluster.settle();
    cluster.edit(|spec| spec.lanes = 3);
    assert!(matches!(cluster.settle()[..], [Write::Update(_), Write::Update(_)]));

    let status = cluster.status();
    assert_eq!((status.epoch, status.lanes, status.ready_lanes), (Some(Epoch(2)), 6, 0));
    assert_eq!(Some(&cluster.set(0).spec.config_digest), status.config_digest.as_ref());
    assert_eq!(cluster.generations(0), [2, 3, 3]);
    assert_eq!(cluster.count_events("EpochStarted"), 2);
}

#[test]
fn a_lane_set_that_contradicts_its_epoch_is_replaced() {
    let edits: [fn(&mut LaneSet); 4] = [
        |set| set.spec.config_digest = "0".repeat(64),
        |set| set.spec.fabric_digest = "0".repeat(64),
        |set| set.spec.lanes.truncate(1),
        |set| set.spec.provider = laneway_crds::Provider::Tcp,
    ];
    for edit in edits {
        let mut cluster = Cluster::running("");
        let before = cluster.set(0).spec.clone();
        edit(cluster.set(0));
        assert!(matches!(cluster.settle()[..], [Write::Delete(_), Write::Create(_)]));
        assert_eq!(cluster.set(0).spec, before);
    }
}

#[test]
fn an_edit_outside_the_digests_is_adopted_within_the_epoch() {
    let mut cluster = Cluster::running("");
    cluster.edit(|spec| (spec.request_timeout, spec.roles[1].replicas) = ("5s".into(), Some(9)));
    assert_eq!(cluster.settle(), []);
    let (epoch, config) = cluster.transport().active_config().unwrap();
    assert_eq!((epoch, config.request_timeout), (Epoch(1), Duration::from_secs(5)));
}

#[test]
fn naming_the_way_back_takes_an_epoch_because_it_resizes_slots() {
    let mut cluster = Cluster::running("");
    cluster.edit(|spec| spec.roles[0].connects_to = vec![ConnectsTo { role: "trainer".into(), ..Default::default() }]);
    assert!(matches!(cluster.settle()[..], [Write::Update(_), Write::Update(_)]));
    assert_eq!(cluster.set(0).spec.epoch, Epoch(2));
}

#[test]
fn each_new_value_of_the_restart_annotation_raises_the_epoch_once() {
    let mut cluster = Cluster::running("");
    for (value, epoch) in [("x", 2), ("x", 2), ("y", 3)] {
        cluster.annotate(RESTART_ANNOTATION, value);
        cluster.settle();
        cluster.transport().annotations_mut().clear();
        cluster.settle();
        assert_eq!((cluster.status().epoch, cluster.set(0).spec.epoch), (Some(Epoch(epoch)), Epoch(epoch)));
    }
}

#[test]
fn an_invalid_edit_leaves_the_running_epoch_alone() {
    let mut cluster = Cluster::running("");
    let before = cluster.status();
    cluster.edit(|spec| spec.lanes = 0);
    assert_eq!(cluster.settle(), []);
    assert_eq!((cluster.status().epoch, cluster.status().active), (before.epoch, before.active));
    assert_says(&cluster.condition("Accepted"), "False", "InvalidSpec", &["spec.lanes", "Epoch 1 runs on"]);
    assert_eq!((cluster.condition("Ready").status.as_str(), cluster.count_events("InvalidSpec")), ("True", 1));

    cluster.join("trainer", 2, "n2");
    cluster.settle();
    assert_eq!(cluster.generations(2), [1, 1], "a newcomer joins the running epoch");
}

#[test]
fn an_invalid_first_spec_starts_no_epoch() {
    let mut cluster = Cluster::new(&format!("{PS_AND_TRAINERS}, requestSlotSize: 16KB"));
    cluster.settle();
    assert_eq!(cluster.status().epoch, None);
    assert_says(&cluster.condition("Ready"), "False", "InvalidSpec", &["requestSlotSize"]);
}

#[test]
fn an_edit_that_would_strand_a_node_is_refused_until_the_node_can_follow_it() {
    let mut cluster = Cluster::running("");
    cluster.edit(|spec| spec.fabric.devices.subnets = vec!["192.0.2.0/31".into(), "192.0.2.2/32".into()]);
    assert_eq!(cluster.settle(), []);
    assert_says(&cluster.condition("Accepted"), "False", "NoUsableProvider", &["node n2", "fabric.devices.subnets"]);

    cluster.ports("n2")[0].state = "DOWN".into();
    assert_eq!(cluster.settle(), [], "the edit must not slip in while the port is down");

    cluster.ports("n2")[0].state = "ACTIVE".into();
    cluster.ports("n2")[0].gids[0].address = "192.0.2.0".into();
    cluster.settle();
    assert_eq!(cluster.status().epoch, Some(Epoch(2)));
}

#[test]
fn a_node_that_is_stranded_already_blocks_neither_the_first_epoch_nor_an_edit() {
    let mut cluster = Cluster::new(PS_AND_TRAINERS);
    cluster.ports("n0").clear();
    cluster.join("ps", 0, "n0");
    cluster.settle();
    cluster.edit(|spec| spec.fabric.mtu = Some(1024));
    cluster.settle();
    assert_eq!(cluster.status().epoch, Some(Epoch(2)));
}

#[test]
fn a_stale_view_of_the_transport_undoes_nothing() {
    let mut cluster = Cluster::running("");
    let stale = cluster.transport().clone();
    cluster.annotate(REBUILD_ANNOTATION, "x");
    cluster.edit(|spec| spec.lanes = 1);
    cluster.settle();
    *cluster.transport() = stale;
    assert!(cluster.plan().writes.iter().all(|write| write.target().0 == Kind::Transport));
}
