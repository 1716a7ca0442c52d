use std::collections::BTreeMap;

use laneway_crds::{Config, Connect};

use crate::{transport, validate};

fn roles(roles: &str) -> Config {
    validate(transport(&format!("roles: [{roles}]"))).unwrap()
}

const PS_AND_TRAINERS: &str = "{name: ps, selector: {}, replicas: 2},
    {name: trainer, selector: {}, replicas: 3, processesPerPod: 2, connectsTo: [{role: ps}]}";

#[test]
fn the_way_back_gets_small_slots() {
    let config = roles(PS_AND_TRAINERS);
    assert_eq!(config.slot_sizes("trainer", "ps"), (16 << 10, 64 << 10));
    assert_eq!(config.slot_sizes("ps", "trainer"), (4 << 10, 4 << 10));
    assert_eq!(config.slot_memory("trainer"), Some(2 * 16 * (88 << 10)));
    assert_eq!(config.slot_memory("ps"), Some(6 * 16 * (88 << 10)));
}

#[test]
fn roles_that_name_each_other_both_get_what_they_asked_for() {
    let config = roles(
        "{name: a, selector: {}, processesPerPod: 2, connectsTo: [{role: b, connect: OnDemand}]},
         {name: b, selector: {}, processesPerPod: 2, connectsTo: [{role: a, pairing: SameLocalRank}]}",
    );
    assert_eq!(config.pairs("a", 0, "b", 1), Some(Connect::Eager));
    assert_eq!(config.pairs("b", 1, "a", 0), Some(Connect::Eager));
    assert_eq!(config.pairs("a", 0, "a", 1), None);
}

#[test]
fn expected_lane_sets_are_the_pairs_that_get_one() {
    for text in [
        PS_AND_TRAINERS,
        "{name: a, selector: {}, replicas: 3, processesPerPod: 2, connectsTo: [{role: a}]}",
        "{name: a, selector: {}, replicas: 3, processesPerPod: 4, connectsTo: [{role: a, pairing: SameLocalRank}]}",
        "{name: a, selector: {}, replicas: 3, processesPerPod: 4, connectsTo: [{role: b, pairing: SameLocalRank}]},
         {name: b, selector: {}, replicas: 2, processesPerPod: 3, connectsTo: [{role: a, pairing: SameLocalRank}]}",
        "{name: a, selector: {}, replicas: 0, connectsTo: [{role: a}]}",
    ] {
        let config = roles(text);
        let ranks = |role: &laneway_crds::Role| 0..role.replicas.unwrap() * role.processes_per_pod;
        let members: Vec<_> = config.roles.iter().flat_map(|role| ranks(role).map(|rank| (&role.name, rank))).collect();
        let peers = |a: &(&String, u32)| members.iter().filter(|b| config.pairs(a.0, a.1, b.0, b.1).is_some()).count();
        assert_eq!(config.expected_lane_sets(), Some(members.iter().map(peers).sum::<usize>() as u64 / 2), "{text}");
    }
}

#[test]
fn counts_are_unknown_without_replicas() {
    let config = roles("{name: ps, selector: {}, replicas: 2}, {name: t, selector: {}, connectsTo: [{role: ps}]}");
    assert_eq!((config.expected_lane_sets(), config.slot_memory("ps")), (None, None));
    assert!(config.slot_memory("t").is_some());
}

#[test]
fn a_selector_needs_all_its_labels_and_expressions() {
    let config = roles(
        "{name: a, selector: {matchLabels: {app: x}, matchExpressions: [{key: tier, operator: In, values: [hot, warm]},
          {key: zone, operator: NotIn, values: [z]}, {key: job, operator: Exists}, {key: debug, operator: DoesNotExist}]}}",
    );
    let role = &config.roles[0];
    let labels: BTreeMap<_, _> = [("app", "x"), ("tier", "hot"), ("job", "")].map(|(k, v)| (k.into(), v.into())).into();
    assert!(role.matches(&labels));
    for (key, value) in [("app", Some("y")), ("tier", None), ("zone", Some("z")), ("job", None), ("debug", Some(""))] {
        let mut labels = labels.clone();
        labels.remove(key);
        labels.extend(value.map(|value| (key.to_owned(), value.to_owned())));
        assert!(!role.matches(&labels), "{key}");
    }
    assert_eq!(role.selector.to_string(), "app=x,tier in (hot,warm),zone notin (z),job,!debug");
}
