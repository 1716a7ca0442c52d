//! Whether a job has every member that it expects, group by group, and what to tell a user if not.

use std::collections::{BTreeMap, BTreeSet};

use kube::ResourceExt;
use laneway_crds::{Config, Group, Phase, Role, TransportMember, pairing};

use super::TransportObjects;

pub(super) struct Groups<'a> {
    config: &'a Config,
    /// By the group's hash. Without `groupBy`, the whole job is the one under `None`.
    members: BTreeMap<Option<&'a str>, Vec<&'a TransportMember>>,
    /// A member that is in no group, though it should be.
    ungrouped: Option<&'a TransportMember>,
}

impl<'a> Groups<'a> {
    pub fn new(objects: &'a TransportObjects, config: &'a Config) -> Self {
        let mut this = Self { config, members: BTreeMap::new(), ungrouped: None };
        for (name, member) in objects.present() {
            if pairing::can_pair(config, name) {
                this.members.entry(member.group()).or_default().push(member);
            } else {
                this.ungrouped.get_or_insert(member);
            }
        }
        this
    }

    pub fn count(&self) -> usize {
        self.members.len()
    }

    /// The groups in which every expected member is Ready.
    pub fn complete(&self) -> impl Iterator<Item = Option<&'a str>> {
        self.members.iter().filter(|(_, members)| self.short_roles(members).is_none()).map(|(group, _)| *group)
    }

    pub fn why_ungrouped(&self) -> Option<String> {
        let member = self.ungrouped?;
        Some(format!(
            "{} gets no lane set, since its agent did not know spec.groupBy when it joined: upgrade Laneway on node \
             {}, and then restart pod {}",
            member.name_any(),
            member.spec.node,
            member.spec.pod
        ))
    }

    pub fn what_is_missing(&self) -> Option<String> {
        if self.members.is_empty() {
            let none = || Some(format!("no member has joined: {}", how_to_join(self.config.roles.first()?)));
            return self.short_roles(&[]).or_else(none);
        }
        let (members, short) = self.members.values().find_map(|members| Some((members, self.short_roles(members)?)))?;
        let Some(Group { hash, selector }) = Group::of_member(&members[0].metadata) else { return Some(short) };
        let complete = self.complete().count();
        Some(format!("{complete} of {} groups are complete; in group {hash} ({selector}), {short}", self.count()))
    }

    /// The first few roles that lack members.
    fn short_roles(&self, members: &[&TransportMember]) -> Option<String> {
        let short = Vec::from_iter(self.config.roles.iter().filter_map(|role| shortfall(role, members)).take(3));
        (!short.is_empty()).then(|| short.join("; "))
    }
}

fn shortfall(role: &Role, members: &[&TransportMember]) -> Option<String> {
    let expected = role.expected_members()?;
    // Labels give a pod its place, so one beyond the replicas is a surge, and stands in for no other.
    let has_places = !role.index_labels.is_empty();
    let all = || members.iter().filter(|member| member.spec.role == role.name);
    let counted = || all().filter(|member| !has_places || u64::from(member.spec.rank) < expected);
    let ready = counted().filter(|member| member.spec.phase == Phase::Ready).count() as u64;
    let advice = || match counted().find(|member| member.spec.phase != Phase::Ready) {
        Some(member) if counted().count() as u64 >= expected => {
            format!("{} is {}; see the log of pod {}", member.name_any(), member.spec.phase, member.spec.pod)
        }
        _ if counted().count() < all().count() => {
            let ranks = BTreeSet::from_iter(counted().map(|member| member.spec.rank));
            let missing = (0..).find(|rank| !ranks.contains(rank)).unwrap_or_default();
            format!(
                "rank {missing} is missing, and ranks from {expected} on do not count: check indexLabels if it stays so"
            )
        }
        _ => how_to_join(role),
    };
    (ready < expected).then(|| format!("role {} has {ready} of {expected} members Ready: {}", role.name, advice()))
}

fn how_to_join(role: &Role) -> String {
    let pods = match role.selector.to_string() {
        selector if selector.is_empty() => "pods of this namespace".to_owned(),
        selector => format!("pods matching {selector}"),
    };
    format!("start {pods} that mount a csi volume with driver laneway.dev and join")
}
