//! Which pairs of members get a lane set, and which member of a pair is end a.
//!
//! Every answer depends only on the Transport's settings and on the members, so all who ask get the same one.

use std::{collections::BTreeMap, ops::ControlFlow};

use crate::{Config, Connect, End, Pairing, TransportMember, group_of};

/// The members that are present, by name.
pub type Members<'a> = BTreeMap<&'a str, &'a TransportMember>;

/// The names of two members, the lesser first.
pub type Pair<'a> = (&'a str, &'a str);

pub fn pair<'a>(one: &'a str, other: &'a str) -> Pair<'a> {
    (one.min(other), one.max(other))
}

/// Whether a member can have peers. With `groupBy`, one that joined through an older agent is in no group.
pub fn can_pair(config: &Config, name: &str) -> bool {
    group_of(name).is_none() == config.group_by.is_empty()
}

/// When two members get a lane set. `None` if they never do, or if either is not present.
pub fn connect(config: &Config, members: &Members<'_>, (one, other): Pair<'_>) -> Option<Connect> {
    let (x, y) = (&members.get(one)?.spec, &members.get(other)?.spec);
    config.pairs(&x.role, x.rank, &y.role, y.rank).filter(|_| can_pair(config, one) && group_of(one) == group_of(other))
}

/// Whether both members are present and should have a lane set now.
pub fn is_wanted(config: &Config, members: &Members<'_>, (one, other): Pair<'_>) -> bool {
    let wants = |name: &str, peer: &str| members[name].spec.wants.iter().any(|wanted| wanted == peer);
    match connect(config, members, (one, other)) {
        Some(Connect::Eager) => true,
        Some(Connect::OnDemand) => wants(one, other) || wants(other, one),
        None => false,
    }
}

/// Visits every pair that should have a lane set now, until `visit` breaks. A pair may be visited twice.
///
/// Pairs that get no lane set are never enumerated, so a large and sparse job costs little.
pub fn visit_wanted<'a>(
    config: &Config,
    members: &Members<'a>,
    mut visit: impl FnMut(Pair<'a>) -> ControlFlow<()>,
) -> ControlFlow<()> {
    visit_on_demand(config, members, &mut visit)?;
    visit_eager(config, members, &mut visit)
}

/// Visits the pairs that a member lists under `wants`.
pub fn visit_on_demand<'a>(
    config: &Config,
    members: &Members<'a>,
    visit: &mut impl FnMut(Pair<'a>) -> ControlFlow<()>,
) -> ControlFlow<()> {
    for (&name, &member) in members {
        let pairs = member.spec.wants.iter().map(|peer| pair(name, peer));
        pairs.filter(|&pair| connect(config, members, pair).is_some()).try_for_each(&mut *visit)?;
    }
    ControlFlow::Continue(())
}

/// A group and a role.
type RoleInGroup<'a> = (Option<&'a str>, &'a str);

/// The members' names, by group and role and then by local rank.
fn by_role<'a>(config: &Config, members: &Members<'a>) -> BTreeMap<RoleInGroup<'a>, BTreeMap<u32, Vec<&'a str>>> {
    let mut by_role = BTreeMap::<_, BTreeMap<u32, Vec<&str>>>::new();
    for (&name, &member) in members.iter().filter(|(name, _)| can_pair(config, name)) {
        let spec = &member.spec;
        if let Some(role) = config.role(&spec.role) {
            let of_role = by_role.entry((group_of(name), spec.role.as_str())).or_default();
            of_role.entry(role.local_rank(spec.rank)).or_default().push(name);
        }
    }
    by_role
}

/// Visits two lists of members at a time, such that each member of the first has an `Eager` connection to each other
/// member of the second. `visit` is also told whether the two are of one role, in which case each pair comes up twice.
fn visit_eager_lists<'a>(
    config: &Config,
    members: &Members<'a>,
    mut visit: impl FnMut(&[&'a str], &[&'a str], bool) -> ControlFlow<()>,
) -> ControlFlow<()> {
    let by_role = by_role(config, members);
    for (&(group, role), ours) in &by_role {
        for (&(_, peer_role), theirs) in by_role.range((group, role)..).take_while(|((other, _), _)| *other == group) {
            let Some(connection) = config.connection(role, peer_role).filter(|it| it.connect == Connect::Eager) else {
                continue;
            };
            for (&local_rank, names) in ours {
                let local_ranks = match connection.pairing {
                    Pairing::All => 0..=u32::MAX,
                    Pairing::SameLocalRank => local_rank..=local_rank,
                };
                for (_, peers) in theirs.range(local_ranks) {
                    visit(names, peers, role == peer_role)?;
                }
            }
        }
    }
    ControlFlow::Continue(())
}

fn visit_eager<'a>(
    config: &Config,
    members: &Members<'a>,
    visit: &mut impl FnMut(Pair<'a>) -> ControlFlow<()>,
) -> ControlFlow<()> {
    visit_eager_lists(config, members, |names, peers, _| {
        let pairs = peers.iter().flat_map(|peer| names.iter().map(move |name| pair(name, peer)));
        pairs.filter(|(one, other)| one != other).try_for_each(&mut *visit)
    })
}

/// How many pairs of these members have an `Eager` connection. It does not enumerate them.
pub fn count_eager(config: &Config, members: &Members<'_>) -> u64 {
    let mut ends = 0;
    let _ = visit_eager_lists(config, members, |names, peers, is_one_role| {
        let others = peers.len() - usize::from(names.first() == peers.first());
        ends += (names.len() * others) as u64 * if is_one_role { 1 } else { 2 };
        ControlFlow::Continue(())
    });
    ends / 2
}

/// Ends a and b of a pair's lane set. End a is the member whose role names the other's under `connectsTo`. If both do,
/// it is the one with the lesser role and rank.
pub fn ends(config: &Config, one: End, other: End) -> (End, End) {
    let precedence = |end: &End, peer: &End| (!config.names(&end.role, &peer.role), end.role.clone(), end.rank);
    if precedence(&one, &other) <= precedence(&other, &one) { (one, other) } else { (other, one) }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use serde_json::json;

    use super::*;
    use crate::{TransportMemberSpec, member_name, resolve};

    #[test]
    fn the_eager_pairs_that_are_counted_are_those_that_are_visited() {
        let member = |(role, rank): (&str, u32)| {
            let spec = TransportMemberSpec { role: role.into(), rank, ..TransportMemberSpec::default() };
            (member_name("t", role, rank), TransportMember::new("", spec))
        };
        let present = [("x", 0), ("x", 1), ("x", 2), ("x", 5), ("y", 0), ("y", 1), ("y", 3), ("z", 0)].map(member);
        let members: Members = present.iter().map(|(name, member)| (name.as_str(), member)).collect();
        for pairing in ["All", "SameLocalRank"] {
            let to = json!([{"role": "x", "pairing": pairing}, {"role": "y", "pairing": pairing}, {"role": "z", "connect": "OnDemand"}]);
            let spec = json!({"roles": [
                {"name": "x", "selector": {}, "processesPerPod": 2, "connectsTo": to},
                {"name": "y", "selector": {}, "processesPerPod": 3},
                {"name": "z", "selector": {}},
            ]});
            let config = resolve(&serde_json::from_value(spec).unwrap()).unwrap();
            let mut visited = BTreeSet::new();
            let _ = visit_wanted(&config, &members, |pair| {
                visited.insert(pair);
                ControlFlow::Continue(())
            });
            assert_eq!(count_eager(&config, &members), visited.len() as u64, "{pairing}");
        }
    }
}
