use super::*;

impl Cluster {
    fn join_group(&mut self, attempt: u32, role: &str, rank: u32, node: &str) {
        self.join(role, rank, node);
        let mut member = self.objects().members.remove(&member_name("t", role, rank)).unwrap();
        let labels = [("attempt".into(), attempt.to_string())].into();
        Group::of_pod(&["attempt".into()], &labels).unwrap().unwrap().add(&mut member.metadata);
        self.objects().members.insert(member.name_any(), member);
    }

    fn join_whole_group(&mut self, attempt: u32) {
        for (role, rank, node) in [("ps", 0, "n0"), ("trainer", 0, "n1"), ("trainer", 1, "n2")] {
            self.join_group(attempt, role, rank, node);
        }
    }

    fn groups(&mut self) -> [Option<u32>; 2] {
        [self.status().ready_groups, self.status().groups]
    }
}

fn grouped(fields: &str) -> Cluster {
    Cluster::new(&format!("{PS_AND_TRAINERS}, groupBy: [attempt], {fields}"))
}

#[test]
fn a_job_is_ready_when_it_has_a_group_and_each_is_complete() {
    let mut cluster = grouped("");
    cluster.settle();
    assert_eq!(cluster.groups(), [Some(0), Some(0)]);
    assert_says(&cluster.condition("Ready"), "False", "WaitingForMembers", &["0 of 1"]);

    cluster.join_whole_group(0);
    cluster.settle();
    assert_eq!(cluster.groups(), [Some(0), Some(1)], "its lanes are not up");
    cluster.connect_all();
    assert_says(&cluster.condition("Ready"), "True", "AllReady", &[]);

    cluster.join_group(1, "trainer", 0, "n1");
    cluster.settle();
    assert_eq!((cluster.groups(), cluster.pairs().len()), ([Some(1), Some(2)], 2));
    let words = ["1 of 2 groups", "(attempt=1)", "role ps has 0 of 1"];
    assert_says(&cluster.condition("Ready"), "False", "WaitingForMembers", &words);

    cluster.join_whole_group(1);
    cluster.settle();
    cluster.connect_all();
    assert_eq!((cluster.groups(), cluster.pairs().len()), ([Some(2), Some(2)], 4));
    for set in cluster.objects().lane_sets.values() {
        let group = Some(&*set.labels()[GROUP_LABEL]);
        assert_eq!([group_of(&set.spec.a.member), group_of(&set.spec.b.member)], [group; 2]);
    }
}

#[test]
fn members_of_older_agents_get_no_lane_set_and_ready_says_why() {
    for fields in ["", "laneRecords: Unhealthy"] {
        let mut cluster = grouped(fields);
        cluster.observed.nodes.get_mut("n0").unwrap().status.as_mut().unwrap().control_key_hash = None;
        cluster.join_group(0, "trainer", 0, "n1");
        cluster.join("ps", 0, "n0");
        cluster.join("trainer", 1, "n0");
        cluster.settle();
        assert_eq!(cluster.pairs(), [""; 0]);
        assert_says(&cluster.condition("Ready"), "False", "AgentTooOld", &["t.ps.0", "node n0", "pod ps-0"]);
    }
}

#[test]
fn under_a_limit_one_group_gets_all_its_lane_sets_first() {
    let mut cluster = grouped("");
    cluster.observed.policy = r#"{"default": {"laneSets": 2}}"#.parse().unwrap();
    cluster.join_whole_group(0);
    cluster.join_whole_group(1);
    cluster.settle();
    cluster.connect_all();
    assert_eq!(cluster.groups(), [Some(1), Some(2)]);

    cluster.edit(|spec| spec.lane_records = LaneRecords::Unhealthy);
    cluster.settle();
    assert_says(&cluster.condition("Accepted"), "False", "NotAllowed", &["groupBy", "laneSets"]);
}

#[test]
fn under_a_limit_groups_that_start_together_do_not_wait_for_each_others_half() {
    let mut cluster = grouped("");
    cluster.observed.policy = r#"{"default": {"laneSets": 2}}"#.parse().unwrap();
    for (role, rank, node) in [("ps", 0, "n0"), ("trainer", 0, "n1"), ("trainer", 1, "n2")] {
        for attempt in 0..2 {
            cluster.join_group(attempt, role, rank, node);
            cluster.settle();
        }
    }
    cluster.connect_all();
    assert_eq!(cluster.groups(), [Some(1), Some(2)]);
}
