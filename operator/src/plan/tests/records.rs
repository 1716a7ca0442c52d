use super::*;

impl Cluster {
    /// As [`Self::running`], with every node's summary saying that all is Ready.
    fn summarized() -> Self {
        let mut cluster = Self::running("laneRecords: Unhealthy");
        for (node, lane_sets) in [("n0", 0), ("n1", 1), ("n2", 1)] {
            let spec = LaneSummarySpec {
                transport: "t".into(),
                transport_uid: "uid".into(),
                node: node.into(),
                epoch: Epoch::FIRST,
                lane_sets,
                lanes: 2 * lane_sets,
                ready_lanes: 2 * lane_sets,
                ..Default::default()
            };
            cluster.objects().summaries.insert(node.into(), LaneSummary { metadata: metadata(node), spec });
        }
        cluster.settle();
        cluster
    }

    fn summary(&mut self, node: &str) -> &mut LaneSummarySpec {
        &mut self.objects().summaries.get_mut(node).unwrap().spec
    }

    fn lanes(&mut self) -> (u32, u32) {
        self.settle();
        (self.status().ready_lanes, self.status().lanes)
    }
}

#[test]
fn lanes_are_counted_from_the_summaries_that_are_current() {
    let mut cluster = Cluster::summarized();
    assert_eq!((cluster.lanes(), cluster.pairs().len()), ((4, 4), 0));
    assert_says(&cluster.condition("Ready"), "True", "AllReady", &[]);
    cluster.observed.lost.insert("n1".into());
    assert_eq!(cluster.lanes(), (2, 4));
    cluster.annotate(RESTART_ANNOTATION, "now");
    assert_eq!(cluster.lanes(), (0, 4));
}

#[test]
fn a_pair_has_an_object_while_one_of_its_own_nodes_says_that_it_is_unhealthy() {
    let mut cluster = Cluster::summarized();
    let pair = UnhealthyPair { a: "t.trainer.0".into(), b: "t.ps.0".into(), provider: Some(Provider::Verbs) };
    cluster.summary("n2").unhealthy.push(pair.clone());
    assert_eq!(cluster.settle(), []);
    cluster.summary("n0").unhealthy.push(pair);
    assert_eq!(cluster.lanes(), (4, 4));
    let spec = cluster.set(0).spec.clone();
    assert_eq!(spec.pair_id, Some(pair_id("uid", &spec.a, &spec.b)));
    cluster.summary("n0").unhealthy.clear();
    cluster.settle();
    assert_eq!(cluster.pairs(), [""; 0]);
}

#[test]
fn pairs_that_need_the_api_server_have_objects_and_those_of_an_older_agent_are_ordinary() {
    let mut cluster = Cluster::summarized();
    cluster.summary("n0").unreachable_nodes.insert("n1".into());
    cluster.observed.nodes.get_mut("n2").unwrap().status.as_mut().unwrap().control_key_hash = None;
    assert_eq!(cluster.lanes(), (2, 4));
    assert_eq!([0, 1].map(|rank| cluster.set(rank).spec.pair_id.is_some()), [true, false]);
    cluster.connect_all();
    assert_eq!(cluster.lanes(), (4, 4));
}

#[test]
fn a_summary_goes_with_its_nodes_last_member_and_all_go_when_lane_records_changes() {
    let mut cluster = Cluster::summarized();
    cluster.objects().members.remove("t.trainer.1");
    assert_eq!((cluster.lanes(), cluster.objects().summaries.len()), ((2, 2), 2));
    cluster.edit(|spec| spec.lane_records = LaneRecords::All);
    cluster.settle();
    assert_eq!((cluster.status().epoch, cluster.objects().summaries.len()), (Some(Epoch(2)), 0));
    assert_eq!(cluster.pairs(), ["trainer0 ps0"]);
}

#[test]
fn a_job_without_objects_holds_all_its_lane_sets_against_the_others() {
    let mut cluster = Cluster::summarized();
    let mut other = cluster.transport().clone();
    other.metadata.name = Some("other".into());
    let config = resolve(&other.spec).unwrap();
    for (limit, fits) in [(3, false), (4, true)] {
        cluster.limit(&format!(r#"{{"laneSets": {limit}}}"#));
        assert_eq!(
            NamespaceQuota::of(&cluster.observed, &Usage::of(&cluster.observed), "ns")
                .check_reservation(&other, &config)
                .is_ok(),
            fits
        );
    }
    cluster.limit(r#"{"laneSets": 2}"#);
    assert!(
        NamespaceQuota::of(&cluster.observed, &Usage::of(&cluster.observed), "ns")
            .take(&LaneSetSpec::default())
            .is_err()
    );
}

#[test]
fn of_two_jobs_that_wait_for_the_same_room_only_the_older_gets_it() {
    let mut cluster = Cluster::new(&format!("{PS_AND_TRAINERS}, laneRecords: Unhealthy"));
    cluster.limit(r#"{"laneSets": 1}"#);
    cluster.settle();
    let mut younger = cluster.transport().clone();
    younger.metadata.name = Some("younger".into());
    let config = resolve(&younger.spec).unwrap();
    cluster.limit(r#"{"laneSets": 2}"#);
    assert!(
        NamespaceQuota::of(&cluster.observed, &Usage::of(&cluster.observed), "ns")
            .check_reservation(&younger, &config)
            .is_err()
    );
    cluster.settle();
    assert_says(&cluster.condition("Accepted"), "True", "Adopted", &[]);
}

#[test]
fn under_a_limit_replicas_may_not_be_fewer_than_the_members() {
    let mut cluster = Cluster::summarized();
    cluster.limit(r#"{"laneSets": 2}"#);
    cluster.edit(|spec| spec.roles[1].replicas = Some(1));
    cluster.settle();
    assert_says(&cluster.condition("Accepted"), "False", "NotAllowed", &["t.trainer.1 is beyond"]);
    cluster.objects().members.remove("t.trainer.1");
    cluster.settle();
    assert_says(&cluster.condition("Accepted"), "True", "Adopted", &[]);
}
