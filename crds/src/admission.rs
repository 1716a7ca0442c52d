//! Admission: which role, group and rank a pod's process gets, by the pod's labels.

use std::collections::BTreeMap;

use crate::{Config, Group, Role};

/// Where Kubernetes' own controllers put a pod's index.
const INDEX_KEYS: [&str; 2] = ["apps.kubernetes.io/pod-index", "batch.kubernetes.io/job-completion-index"];

#[derive(Debug, PartialEq)]
pub struct Admission<'a> {
    pub role: &'a Role,
    pub group: Option<Group>,
    /// `None` if the pod has no index of its own, and takes the lowest free one.
    pub index: Option<u32>,
}

/// The error says what to change.
pub fn admit<'a>(
    config: &'a Config,
    labels: &BTreeMap<String, String>,
    local_rank: u32,
) -> Result<Admission<'a>, String> {
    let role = match config.roles.iter().filter(|role| role.matches(labels)).collect::<Vec<_>>()[..] {
        [role] => role,
        [] => {
            let selectors = config.roles.iter().map(|role| format!("{} ({})", role.name, role.selector));
            return Err(format!(
                "it matches no role; label it for one of: {}",
                selectors.collect::<Vec<_>>().join(", ")
            ));
        }
        [one, other, ..] => {
            return Err(format!("it matches both role {} and role {}; narrow their selectors", one.name, other.name));
        }
    };
    if local_rank >= role.processes_per_pod {
        return Err(format!(
            "its local rank is {local_rank}, and role {} has processesPerPod {}; raise that, or check LOCAL_RANK",
            role.name, role.processes_per_pod
        ));
    }
    let group = Group::of_pod(&config.group_by, labels);
    let group = group.map_err(|key| format!("it lacks the label {key}, which spec.groupBy names"))?;
    Ok(Admission { role, group, index: index(role, labels)? })
}

fn index(role: &Role, labels: &BTreeMap<String, String>) -> Result<Option<u32>, String> {
    let number = |key: &str| {
        let text =
            labels.get(key).ok_or_else(|| format!("it lacks the label {key}, which its role's indexLabels name"))?;
        text.parse::<u32>().map_err(|_| format!("its label {key} is {text:?}, which is not an index"))
    };
    if role.index_labels.is_empty() {
        return INDEX_KEYS.into_iter().find(|key| labels.contains_key(*key)).map(number).transpose();
    }
    let sum = role.index_labels.iter().try_fold(0_u32, |sum, part| {
        let term = number(&part.label)?.checked_mul(part.stride);
        term.and_then(|term| sum.checked_add(term)).ok_or_else(|| "its indexLabels add up to too much".to_owned())
    });
    sum.map(Some)
}

pub fn rank(role: &Role, index: u32, local_rank: u32) -> Result<u32, String> {
    let rank = index.checked_mul(role.processes_per_pod).and_then(|first| first.checked_add(local_rank));
    rank.filter(|&rank| i32::try_from(rank).is_ok()).ok_or_else(|| format!("its index {index} gives too large a rank"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn config() -> Config {
        let spec = json!({"roles": [
            {"name": "ps", "selector": {"matchLabels": {"app": "ps"}}},
            {"name": "trainer", "selector": {"matchLabels": {"train": "yes"}}, "processesPerPod": 8,
             "indexLabels": [{"label": "group", "stride": 4}, {"label": "worker", "stride": 1}],
             "connectsTo": [{"role": "ps"}]},
        ]});
        crate::resolve(&serde_json::from_value(spec).unwrap()).unwrap()
    }

    fn outcome(labels: &[(&str, &str)], local_rank: u32) -> Result<(String, Option<u32>), String> {
        let config = config();
        let labels = labels.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        let Admission { role, index, .. } = admit(&config, &labels, local_rank)?;
        Ok((role.name.clone(), index.map(|index| rank(role, index, local_rank)).transpose()?))
    }

    #[test]
    fn the_rank_comes_from_the_pods_own_index() {
        for key in INDEX_KEYS {
            assert_eq!(outcome(&[("app", "ps"), (key, "3")], 0), Ok(("ps".into(), Some(3))));
        }
        assert_eq!(outcome(&[("app", "ps")], 0), Ok(("ps".into(), None)));
    }

    #[test]
    fn index_labels_are_summed_and_outrank_the_pods_own_index() {
        let labels = [("train", "yes"), ("group", "2"), ("worker", "1"), (INDEX_KEYS[0], "7")];
        assert_eq!(outcome(&labels, 5), Ok(("trainer".into(), Some(9 * 8 + 5))));
    }

    #[test]
    fn a_refusal_says_what_to_change() {
        for (labels, local_rank, words) in [
            (&[("app", "web")][..], 0, "ps (app=ps), trainer (train=yes)"),
            (&[("app", "ps"), ("train", "yes")], 0, "both role ps and role trainer"),
            (&[("app", "ps")], 1, "processesPerPod 1"),
            (&[("train", "yes"), ("group", "1")], 0, "lacks the label worker"),
            (&[("train", "yes"), ("group", "-1"), ("worker", "0")], 0, "not an index"),
            (&[("train", "yes"), ("group", "4294967295"), ("worker", "0")], 0, "too much"),
            (&[("train", "yes"), ("group", "0"), ("worker", "4294967295")], 0, "too large a rank"),
        ] {
            let error = outcome(labels, local_rank).unwrap_err();
            assert!(error.contains(words), "{error}");
        }
    }
}
