//! Whether a Transport's spec becomes the one that runs, and whether that takes a new epoch.
//!
//! A spec that is refused leaves the epoch, the digests and `active` as they are.

use kube::ResourceExt;
use laneway_crds::{
    Config, Epoch, MAX_REBUILD_REQUESTS, REBUILD_ANNOTATION, RESTART_ANNOTATION, RebuildRequest, Transport,
    TransportExt, TransportStatus,
    condition::{self, reason},
    resolve,
};

use super::{Event, NamespaceQuota, Observed, TransportObjects, nodes::MemberNodes};

pub(super) struct Adoption {
    /// The Transport's status with what was adopted, and the old counts and conditions.
    pub status: TransportStatus,
    /// Whether `status` differs from what is stored.
    pub changed: bool,
    /// The settings of `status.active`.
    pub config: Option<Config>,
    /// The reason and message for not adopting the spec.
    pub refusal: Option<(&'static str, String)>,
    pub events: Vec<Event>,
}

pub(super) fn adopt(
    transport: &Transport,
    objects: &TransportObjects,
    observed: &Observed,
    quota: NamespaceQuota,
) -> Adoption {
    let stored = transport.status.clone().unwrap_or_default();
    let mut status = stored.clone();
    let namespace = transport.namespace().unwrap_or_default();
    status.policy = observed.policy.of(&namespace);
    let mut running = transport.active_config().map(|(_, config)| config);
    if let Some(config) = &mut running {
        observed.policy.apply(&namespace, &mut config.fabric);
    }
    let (config, refusal) = match check_spec(transport, running.as_ref(), objects, observed, quota) {
        Ok(config) => {
            status.active = Some(transport.spec.clone());
            (Some(config), None)
        }
        Err(refusal) => (running.clone(), Some(refusal)),
    };

    let mut events = Vec::new();
    if let Some(config) = &config {
        status.config_digest = Some(config.config_digest());
        status.fabric_digest = Some(config.fabric_digest());
        // Taking an annotation away asks for nothing.
        status.restart_request = transport.request(RESTART_ANNOTATION).or(status.restart_request);
        status.rebuild_request = transport.request(REBUILD_ANNOTATION).or(status.rebuild_request);

        let causes = [
            (stored.epoch.is_none(), "the Transport is new"),
            (status.config_digest != stored.config_digest, "lanes or slots changed"),
            (status.fabric_digest != stored.fabric_digest, "fabric settings changed"),
            (
                running.as_ref().is_some_and(|running| running.lane_records != config.lane_records),
                "laneRecords changed",
            ),
            (running.is_none_or(|running| resizes_slots(&running, config)), "the direction of calls changed"),
            (status.restart_request != stored.restart_request, "a restart was asked for"),
        ];
        if let Some((_, cause)) = causes.into_iter().find(|(holds, _)| *holds) {
            let epoch = stored.epoch.map_or(Epoch::FIRST, Epoch::next);
            status.epoch = Some(epoch);
            events.push(Event { warning: false, reason: "EpochStarted", note: format!("epoch {epoch}: {cause}") });
        }
        if status.rebuild_request != stored.rebuild_request {
            status.requested_rebuilds = status.requested_rebuilds.saturating_add(1);
            let value = transport.annotations().get(REBUILD_ANNOTATION).map_or("", String::as_str);
            let request = RebuildRequest::parse(status.requested_rebuilds, value);
            let note = format!("rebuilding every lane{request}, one of each lane set at a time");
            status.rebuilds.drain(..status.rebuilds.len().saturating_sub(MAX_REBUILD_REQUESTS - 1));
            status.rebuilds.push(request);
            events.push(Event { warning: false, reason: "RebuildRequested", note });
        }
    }
    Adoption { changed: status != stored, status, config, refusal, events }
}

/// The settings of the Transport's spec, or the reason and the message with which it is refused.
fn check_spec(
    transport: &Transport,
    running: Option<&Config>,
    objects: &TransportObjects,
    observed: &Observed,
    mut quota: NamespaceQuota,
) -> Result<Config, (&'static str, String)> {
    let namespace = transport.namespace().unwrap_or_default();
    let mut config = resolve(&transport.spec).map_err(|invalid| (reason::INVALID_SPEC, invalid.to_string()))?;
    observed.policy.apply(&namespace, &mut config.fabric);
    observed.policy.check(&namespace, &config.fabric).map_err(|why| (reason::NOT_ALLOWED, why))?;
    if !config.lane_records.is_all() {
        if let Some(limit) = observed.policy.lane_sets(&namespace).filter(|_| !config.group_by.is_empty()) {
            let why = "with laneRecords Unhealthy and groupBy, nothing bounds the lane sets, and they are limited";
            return Err((reason::NOT_ALLOWED, format!("{why} ({}): use laneRecords All", limit.source)));
        }
        let beyond =
            objects.present().find(|(_, member)| config.is_beyond_replicas(&member.spec.role, member.spec.rank));
        if let Some(((name, _), limit)) = beyond.zip(observed.policy.lane_sets(&namespace)) {
            let why =
                format!("{name} is beyond its role's replicas, which a limit on lane sets forbids ({})", limit.source);
            return Err((reason::NOT_ALLOWED, format!("with laneRecords Unhealthy, {why}")));
        }
        let held = running.filter(|running| !running.lane_records.is_all()).and_then(Config::expected_lane_sets);
        if held < config.expected_lane_sets() {
            quota.check_reservation(transport, &config).map_err(|why| (reason::NOT_ALLOWED, why))?;
        }
    } else if running.is_none_or(|running| running.eager_lane_sets() < config.eager_lane_sets()) {
        quota.check_total(&config).map_err(|why| (reason::NOT_ALLOWED, why))?;
    }
    if let Some(running) = running.filter(|running| running.lanes < config.lanes) {
        let more = (config.lanes - running.lanes).into();
        quota.reserve_for_edits(transport);
        let fits = objects.lane_sets.values().try_for_each(|set| quota.take_lanes(&set.spec, more));
        fits.map_err(|why| (reason::NOT_ALLOWED, format!("spec.lanes is too high: {why}")))?;
    }
    let Some(running) = running.filter(|running| running.fabric != config.fabric) else { return Ok(config) };

    // Once refused, an edit must work to be adopted. Otherwise it would slip in while a port flaps.
    let refused = transport.condition(condition::ACCEPTED).is_some_and(|accepted| {
        accepted.reason == reason::NO_USABLE_PROVIDER && accepted.observed_generation == transport.metadata.generation
    });
    let before = MemberNodes::new(observed, objects, &running.fabric);
    let after = MemberNodes::new(observed, objects, &config.fabric);
    let unusable = after.unusable().find(|node| refused || before.is_usable(node));
    match unusable {
        Some(node) => Err((reason::NO_USABLE_PROVIDER, format!("with this spec.fabric, {}", after.explain(node)))),
        None => Ok(config),
    }
}

/// Which role names which decides the slot sizes of a direction, yet no digest covers names. Without a new epoch,
/// the two ends of a lane set could lay out their slots differently.
fn resizes_slots(old: &Config, new: &Config) -> bool {
    let mut pairs = new.roles.iter().flat_map(|a| new.roles.iter().map(|b| (&a.name, &b.name)));
    pairs.any(|(a, b)| {
        old.connection(a, b).is_some() && new.connection(a, b).is_some() && old.slot_sizes(a, b) != new.slot_sizes(a, b)
    })
}
