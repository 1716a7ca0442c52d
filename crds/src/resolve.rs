//! From a Transport's spec to its `Config`: the checks that the API server makes, made offline.
//!
//! The limits of single fields are read from the CRD's schema, so they are stated once. What the CRD says
//! in CEL is said again here.

use std::time::Duration;

use ipnet::IpNet;
use serde_json::json;

use crate::{
    Config, Epoch, Fabric, Invalid, LaneRecords, MAX_LANE_SETS, MAX_SLOTS, MAX_UNRECORDED_LANE_SETS, Quantity, Role,
    SelectorOperator, Transport, TransportSpec,
    fabric::PARTITION_MASK,
    metadata::{is_dns_label, is_label_key},
    schema,
    units::parse_duration,
};

/// What can be asked of a Transport only by resolving one of its specs.
pub trait TransportExt {
    /// The running epoch and its settings. `None` until the operator has adopted a spec.
    fn active_config(&self) -> Option<(Epoch, Config)>;
}

impl TransportExt for Transport {
    fn active_config(&self) -> Option<(Epoch, Config)> {
        let status = self.status.as_ref()?;
        let mut config = resolve(status.active.as_ref()?).ok()?;
        if let Some((policy, namespace)) = status.policy.as_ref().zip(self.metadata.namespace.as_deref()) {
            policy.apply(namespace, &mut config.fabric);
        }
        Some((status.epoch?, config))
    }
}

/// Checks a spec and works out its sizes.
pub fn resolve(spec: &TransportSpec) -> Result<Config, Invalid> {
    schema::check_spec(&json!(spec))?;
    for (index, role) in spec.roles.iter().enumerate() {
        check_role(&format!("spec.roles[{index}]"), role, &spec.roles)?;
    }
    if let Some((index, key)) = spec.group_by.iter().enumerate().find(|(_, key)| !is_label_key(key)) {
        return Err(Invalid::new(format!("spec.groupBy[{index}]"), format!("{key:?} cannot be the key of a label")));
    }
    check_fabric(&spec.fabric)?;
    let slots = spec.lanes * spec.slots_per_lane;
    if slots > MAX_SLOTS {
        let problem = format!("lanes x slotsPerLane is {slots} and must be at most {MAX_SLOTS}");
        return Err(Invalid::new("spec.slotsPerLane", problem));
    }
    let config = Config {
        roles: spec.roles.clone(),
        group_by: spec.group_by.clone(),
        lanes: spec.lanes,
        slots_per_lane: spec.slots_per_lane,
        request_slot_size: slot_size("spec.requestSlotSize", &spec.request_slot_size)?,
        response_slot_size: slot_size("spec.responseSlotSize", &spec.response_slot_size)?,
        request_timeout: timeout(&spec.request_timeout)?,
        fabric: spec.fabric.clone(),
        lane_records: spec.lane_records,
    };
    check_size(&config).map(|()| config)
}

fn check_size(config: &Config) -> Result<(), Invalid> {
    let (limit, advice) = match config.lane_records {
        LaneRecords::All => (MAX_LANE_SETS, "laneRecords Unhealthy, pairing SameLocalRank or connect OnDemand"),
        LaneRecords::Unhealthy if config.expected_lane_sets().is_none() => {
            return Err(Invalid::new("spec.laneRecords", "Unhealthy needs replicas on every role that is connected"));
        }
        LaneRecords::Unhealthy => (MAX_UNRECORDED_LANE_SETS, "pairing SameLocalRank or connect OnDemand"),
    };
    match config.eager_lane_sets() {
        count if count > limit => Err(Invalid::new(
            "spec.roles",
            format!("they come to {count} lane sets, and a Transport may have {limit}: use {advice}"),
        )),
        _ => Ok(()),
    }
}

fn check_role(path: &str, role: &Role, roles: &[Role]) -> Result<(), Invalid> {
    if !is_dns_label(&role.name) {
        let problem = format!("{:?} must be lower-case letters and digits, with dashes only between them", role.name);
        return Err(Invalid::new(format!("{path}.name"), problem));
    }
    for (index, requirement) in role.selector.match_expressions.iter().enumerate() {
        if matches!(requirement.operator, SelectorOperator::In | SelectorOperator::NotIn)
            == requirement.values.is_empty()
        {
            return Err(Invalid::new(
                format!("{path}.selector.matchExpressions[{index}].values"),
                "In and NotIn need values; Exists and DoesNotExist take none",
            ));
        }
    }
    for (index, to) in role.connects_to.iter().enumerate() {
        if !roles.iter().any(|role| role.name == to.role) {
            let known: Vec<_> = roles.iter().map(|role| role.name.as_str()).collect();
            let problem = format!("unknown role {:?}; the roles are {}", to.role, known.join(", "));
            return Err(Invalid::new(format!("{path}.connectsTo[{index}].role"), problem));
        }
    }
    Ok(())
}

fn check_fabric(fabric: &Fabric) -> Result<(), Invalid> {
    for (index, subnet) in fabric.devices.subnets.iter().enumerate() {
        if subnet.parse::<IpNet>().is_err() {
            let problem = format!("{subnet:?} must be a subnet, such as 192.0.2.0/24");
            return Err(Invalid::new(format!("spec.fabric.devices.subnets[{index}]"), problem));
        }
    }
    if fabric.pkey.is_some_and(|key| key & PARTITION_MASK == 0) {
        return Err(Invalid::new("spec.fabric.pkey", "0x8000 is the membership bit alone, and names no partition"));
    }
    Ok(())
}

fn slot_size(field: &str, size: &Quantity) -> Result<u32, Invalid> {
    // The CRD takes no suffix above Gi here.
    size.bytes()
        .filter(|_| !size.to_string().contains('T'))
        .and_then(|bytes| u32::try_from(bytes).ok())
        .filter(|bytes| (64..=64 << 20).contains(bytes))
        .ok_or_else(|| {
            Invalid::new(field, format!("\"{size}\" must be a size from 64 to 64Mi, such as 4096, 16Ki or 1Mi"))
        })
}

fn timeout(text: &str) -> Result<Duration, Invalid> {
    let allowed = Duration::from_millis(1)..=Duration::from_hours(24);
    parse_duration(text).filter(|timeout| allowed.contains(timeout)).ok_or_else(|| {
        Invalid::new(
            "spec.requestTimeout",
            format!("{text:?} must be a duration from 1ms to 24h, such as 30s or 1m30s"),
        )
    })
}
