//! A group: the members whose pods had the same values of the labels in `spec.groupBy` when they joined.
//!
//! It is part of a member's name, so that each group has ranks of its own, and so that it can never change.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::{GROUP_LABEL, GROUP_SELECTOR_ANNOTATION, hash::short_hash};

const HASH_DIGITS: usize = 12;

#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub hash: String,
    /// Of its pods, as `kubectl get pods -l` takes it.
    pub selector: String,
}

/// The hash of the group in a member's name. Without one, the name ends in a rank.
pub fn group_of(member_name: &str) -> Option<&str> {
    member_name.rsplit_once('.')?.1.strip_prefix('g')
}

impl Group {
    /// `None` without `groupBy`. The error is the key of a label that the pod lacks.
    pub fn of_pod<'a>(group_by: &'a [String], labels: &BTreeMap<String, String>) -> Result<Option<Self>, &'a str> {
        let term = |key: &'a String| labels.get(key).map(|value| format!("{key}={value}")).ok_or(key.as_str());
        let selector = group_by.iter().map(term).collect::<Result<Vec<_>, _>>()?.join(",");
        Ok((!group_by.is_empty()).then(|| Self { hash: short_hash(&selector)[..HASH_DIGITS].into(), selector }))
    }

    pub fn of_member(member: &ObjectMeta) -> Option<Self> {
        let selector = member.annotations.as_ref().and_then(|all| all.get(GROUP_SELECTOR_ANNOTATION));
        Some(Self { hash: group_of(member.name.as_deref()?)?.into(), selector: selector.cloned().unwrap_or_default() })
    }

    /// Puts a member that is in no group into this one.
    pub fn add(&self, member: &mut ObjectMeta) {
        member.name.get_or_insert_default().push_str(&format!(".g{}", self.hash));
        member.labels.get_or_insert_default().insert(GROUP_LABEL.into(), self.hash.clone());
        member.annotations.get_or_insert_default().insert(GROUP_SELECTOR_ANNOTATION.into(), self.selector.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::member_name;

    #[test]
    fn a_group_is_known_by_its_values_and_shows_in_the_members_name() {
        let keys = ["set".to_owned(), "attempt".to_owned()];
        let of = |labels: &[(&str, &str)]| {
            Group::of_pod(&keys, &labels.iter().map(|&(key, value)| (key.into(), value.into())).collect())
        };
        let group = of(&[("set", "a"), ("attempt", "1")]).unwrap().unwrap();
        assert_eq!(of(&[("set", "a"), ("attempt", "1"), ("other", "x")]), Ok(Some(group.clone())));
        assert_ne!(of(&[("set", "1"), ("attempt", "a")]).unwrap().unwrap().hash, group.hash);
        assert_eq!(of(&[("set", "a")]), Err("attempt"));

        let mut member = ObjectMeta { name: Some(member_name("t.gpu", "gpu", 3)), ..ObjectMeta::default() };
        assert_eq!(Group::of_member(&member), None);
        group.add(&mut member);
        // Members that run have it in their names, so the hash must not change.
        assert_eq!(member.name.as_deref(), Some("t.gpu.gpu.3.gaef6150ff43b"));
        assert_eq!(Group::of_member(&member), Some(group));
    }
}
