//! Which pairs of members get a lane set, and which member of a pair is end a.
//!
//! Every answer depends only on the Transport's settings and on the members, so all who ask get the same one.

use std::{collections::BTreeMap, ops::ControlFlow};

use crate::{Config, Connect, End, Pairing, TransportMember};

/// The members that are present, by name.
pub type Members<'a> = BTreeMap<&'a str, &'a TransportMember>;

/// The names of two members, the lesser first.
pub type Pair<'a> = (&'a str, &'a str);

pub fn pair<'a>(one: &'a str, other: &'a str) -> Pair<'a> {
    (one.min(other), one.max(other))
}

/// Whether both members are present and should have a lane set now.
pub fn is_wanted(config: &Config, members: &Members<'_>, (one, other): Pair<'_>) -> bool {
    let (Some(x), Some(y)) = (members.get(one), members.get(other)) else { return false };
    let wants = |member: &TransportMember, peer: &str| member.spec.wants.iter().any(|wanted| wanted == peer);
    match config.pairs(&x.spec.role, x.spec.rank, &y.spec.role, y.spec.rank) {
        Some(Connect::Eager) => true,
        Some(Connect::OnDemand) => wants(x, other) || wants(y, one),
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

fn visit_on_demand<'a>(
    config: &Config,
    members: &Members<'a>,
    visit: &mut impl FnMut(Pair<'a>) -> ControlFlow<()>,
) -> ControlFlow<()> {
    for (&name, &member) in members {
        let spec = &member.spec;
        for peer_name in &spec.wants {
            if let Some(peer) = members.get(peer_name.as_str())
                && config.pairs(&spec.role, spec.rank, &peer.spec.role, peer.spec.rank).is_some()
            {
                visit(pair(name, peer_name))?;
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
    // The members' names, by role and then by local rank.
    let mut by_role = BTreeMap::<&str, BTreeMap<u32, Vec<&str>>>::new();
    for (&name, member) in members {
        let spec = &member.spec;
        if let Some(role) = config.role(&spec.role) {
            by_role.entry(&spec.role).or_default().entry(role.local_rank(spec.rank)).or_default().push(name);
        }
    }
    for (role, ours) in &by_role {
        for (peer_role, theirs) in by_role.range(*role..) {
            let Some(connection) = config.connection(role, peer_role).filter(|it| it.connect == Connect::Eager) else {
                continue;
            };
            for (&local_rank, names) in ours {
                let local_ranks = match connection.pairing {
                    Pairing::All => 0..=u32::MAX,
                    Pairing::SameLocalRank => local_rank..=local_rank,
                };
                for peer in theirs.range(local_ranks).flat_map(|(_, peers)| peers) {
                    for name in names.iter().filter(|name| *name != peer) {
                        visit(pair(name, peer))?;
                    }
                }
            }
        }
    }
    ControlFlow::Continue(())
}

/// Ends a and b of a pair's lane set. End a is the member whose role names the other's under `connectsTo`. If both do,
/// it is the one with the lesser role and rank.
pub fn ends(config: &Config, one: &TransportMember, other: &TransportMember) -> (End, End) {
    let precedence = |end: &End, peer: &End| (!config.names(&end.role, &peer.role), end.role.clone(), end.rank);
    let one = one.end();
    let other = other.end();
    if precedence(&one, &other) <= precedence(&other, &one) { (one, other) } else { (other, one) }
}
