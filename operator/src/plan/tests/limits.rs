use super::*;

impl Cluster {
    pub(super) fn limit(&mut self, limits: &str) {
        self.observed.policy = format!(r#"{{"namespaces": {{"ns": {limits}}}}}"#).parse().unwrap();
    }
}

#[test]
fn lane_sets_over_a_limit_are_withheld_until_there_is_room_and_none_is_taken_down() {
    for (limits, words) in [(r#"{"laneSets": 1}"#, "1 lane sets"), (r#"{"queuePairs": 5}"#, "5 queue pairs on node n0")]
    {
        let mut cluster = Cluster::running("");
        cluster.limit(limits);
        cluster.join("trainer", 2, "n1");
        assert_eq!(cluster.settle(), []);
        for condition in ["Ready", "WithinLimits"] {
            assert_says(&cluster.condition(condition), "False", "LimitExceeded", &[words, "policy.namespaces.ns."]);
        }
        assert_eq!(cluster.count_events("LimitExceeded"), 1);

        cluster.objects().members.retain(|name, _| name == "t.ps.0" || name == "t.trainer.2");
        cluster.settle();
        assert_eq!(cluster.pairs(), ["trainer2 ps0"]);
        assert_says(&cluster.condition("WithinLimits"), "True", "NothingRefused", &[]);
    }
}

#[test]
fn a_limit_counts_every_job_of_the_namespace_and_no_other() {
    let mut cluster = Cluster::running("");
    cluster.limit(r#"{"laneSets": 4}"#);
    let objects = cluster.objects().clone();
    let spec = cluster.set(0).spec.clone();
    for (namespace, fits) in [("nt", true), ("ns", false)] {
        cluster
            .observed
            .transports
            .insert(TransportKey { namespace: namespace.into(), name: "other".into() }, objects.clone());
        assert_eq!(
            NamespaceQuota::of(&cluster.observed, &Usage::of(&cluster.observed), "ns").take(&spec).is_ok(),
            fits
        );
    }
}

#[test]
fn an_edit_cannot_widen_lane_sets_past_the_limit() {
    let mut cluster = Cluster::running("");
    cluster.limit(r#"{"queuePairs": 6}"#);
    cluster.edit(|spec| spec.lanes = 4);
    assert_eq!(cluster.settle(), []);
    assert_says(&cluster.condition("Accepted"), "False", "NotAllowed", &["spec.lanes", "6 queue pairs", "Epoch 1"]);
    cluster.edit(|spec| spec.lanes = 3);
    cluster.settle();
    assert_eq!(cluster.generations(0).len(), 3);
}

#[test]
fn settings_that_are_not_allowed_start_no_epoch_and_get_no_new_lane_set() {
    let mut new = Cluster::new(PS_AND_TRAINERS);
    new.limit(r#"{"trafficClasses": [104]}"#);
    new.settle();
    assert_says(&new.condition("Ready"), "False", "NotAllowed", &["trafficClass is 0", "[104]"]);
    assert_eq!(new.status().epoch, None);

    let mut running = Cluster::running("");
    running.limit(r#"{"partitionKeys": [2]}"#);
    running.join("trainer", 2, "n1");
    assert_eq!(running.settle(), []);
    assert_says(&running.condition("WithinLimits"), "False", "NotAllowed", &["pkey is unset"]);
}

#[test]
fn a_device_that_is_not_allowed_is_withdrawn_from_the_agents_too() {
    let mut cluster = Cluster::running("");
    cluster.limit(r#"{"devices": {"names": ["mlx5_1"]}}"#);
    cluster.settle();
    assert_says(&cluster.condition("Ready"), "False", "NoUsableProvider", &["policy.namespaces.ns.devices.names"]);
    let (epoch, config) = cluster.transport().active_config().unwrap();
    let verdicts = select::ports(cluster.ports("n0"), &FabricNodeSpec::default(), &config.fabric);
    assert_eq!((epoch, verdicts[0].choice), (Epoch::FIRST, None));
}

#[test]
fn a_default_traffic_class_reaches_the_agents_and_starts_no_epoch() {
    let mut cluster = Cluster::running("");
    let before = cluster.status().clone();
    cluster.limit(r#"{"defaultTrafficClass": 104, "trafficClasses": [104], "defaultServiceLevel": 3}"#);
    cluster.settle();
    assert_says(&cluster.condition("Accepted"), "True", "Adopted", &[]);
    let (epoch, config) = cluster.transport().active_config().unwrap();
    assert_eq!((config.fabric.effective_traffic_class(), config.fabric.effective_service_level()), (104, 3));
    assert_eq!((Some(epoch), Some(config.fabric_digest())), (before.epoch, before.fabric_digest));
}

#[test]
fn memory_that_an_agent_refused_shows_as_a_condition() {
    let mut cluster = Cluster::running("");
    cluster.member("trainer", 1).refused = Some("cannot pin 2 GiB".into());
    cluster.settle();
    assert_says(&cluster.condition("WithinLimits"), "False", "LimitExceeded", &["cannot pin 2 GiB"]);
    assert_says(&cluster.condition("Ready"), "True", "AllReady", &[]);
}

#[test]
fn a_mesh_without_replicas_stops_at_the_most_lane_sets_of_a_transport() {
    let mut cluster = Cluster::new("roles: [{name: a, selector: {}, connectsTo: [{role: a}]}]");
    cluster.settle();
    for rank in 0..1000 {
        cluster.join("a", rank, "n0");
    }
    let (creations, others): (Vec<_>, _) =
        cluster.plan().writes.into_iter().partition(|it| matches!(it, Write::Create(_)));
    assert_eq!(creations.len() as u64, MAX_LANE_SETS);
    for write in others {
        cluster.apply(write);
    }
    assert_says(&cluster.condition("Ready"), "False", "LimitExceeded", &["32768 lane sets"]);
}

#[test]
fn a_job_that_could_never_fit_is_refused_at_once() {
    let mut cluster = Cluster::new(PS_AND_TRAINERS);
    cluster.limit(r#"{"laneSets": 1}"#);
    cluster.settle();
    assert_says(&cluster.condition("Accepted"), "False", "NotAllowed", &["come to 2 lane sets", "may have 1"]);
}

#[test]
fn room_is_kept_for_the_rest_of_an_older_job_and_for_the_edits_of_any_other() {
    let mut cluster = Cluster::running("");
    cluster.limit(r#"{"laneSets": 2, "queuePairs": 4}"#);
    let spec = cluster.set(0).spec.clone();
    cluster.objects().lane_sets.pop_last();
    let [older, newer] = ["a", "z"].map(|name| {
        let mut transport = cluster.transport().clone();
        transport.metadata.name = Some(name.into());
        transport
    });
    for (transport, fits) in [(&older, true), (&newer, false)] {
        let usage = Usage::of(&cluster.observed);
        let mut quota = NamespaceQuota::of(&cluster.observed, &usage, "ns");
        quota.reserve_for_older(transport);
        assert_eq!(quota.take(&spec).is_ok(), fits);
    }

    for (lanes, fits) in [(2, true), (4, false)] {
        cluster.edit(|spec| spec.lanes = lanes);
        let usage = Usage::of(&cluster.observed);
        let mut quota = NamespaceQuota::of(&cluster.observed, &usage, "ns");
        quota.reserve_for_edits(&older);
        assert_eq!(quota.take_lanes(&spec, 1).is_ok(), fits);
    }
}
