//! The slots of a member's lane sets. Taking them is where the namespace's limits on lanes are applied.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use laneway_crds::{Config, Limit, Policy, Provider, Transport, TransportMemberSpec};
use laneway_ipc::descriptor::LaneSetId;
use laneway_ipc::{Geometry, Region};

use crate::connect::Offload;
use crate::limits::{Cost, DescriptorPermit, DescriptorQuota, MemberQuota, QueuePairPermit, QueuePairQuota};

pub struct Regions {
    regions: BTreeMap<LaneSetId, (Offload<Arc<Region>>, QueuePairPermit, DescriptorPermit)>,
    descriptors: DescriptorQuota,
    queue_pairs: QueuePairQuota,
    lanes: u32,
    max_queue_pairs: Option<Limit<u64>>,
    /// With `laneRecords: All` the operator withholds what the policy forbids.
    is_recorded: bool,
    forbidden: Option<String>,
}

impl Regions {
    pub fn new(queue_pairs: QueuePairQuota, descriptors: DescriptorQuota) -> Self {
        let regions = BTreeMap::new();
        Self { regions, descriptors, queue_pairs, lanes: 0, max_queue_pairs: None, is_recorded: false, forbidden: None }
    }

    pub fn on_transport(&mut self, transport: &Transport, config: &Config, member: &TransportMemberSpec) {
        self.lanes = config.lanes;
        self.max_queue_pairs = transport.limit(Policy::queue_pairs);
        self.is_recorded = config.lane_records.is_all();
        let policy = transport.status.as_ref().and_then(|status| status.policy.as_ref());
        let policy = policy.zip(transport.metadata.namespace.as_deref());
        let settings = policy.and_then(|(policy, namespace)| policy.check(namespace, &config.fabric).err());
        let limit = transport.limit(Policy::lane_sets).filter(|_| config.is_beyond_replicas(&member.role, member.rank));
        let rank = limit
            .map(|limit| format!("it is beyond its role's replicas, and lane sets are limited ({})", limit.source));
        self.forbidden = settings.or(rank).filter(|_| !self.is_recorded);
    }

    pub async fn adopt(
        &mut self,
        lane_set: LaneSetId,
        fd: Offload<OwnedFd>,
        (geometry, provider): (Geometry, Provider),
        quota: &mut MemberQuota,
    ) -> Result<(), String> {
        let permit = match &self.forbidden {
            Some(why) => Err(why.clone()),
            None => self.queue_pairs.take(
                &quota.namespace,
                self.lanes.into(),
                self.is_recorded,
                self.max_queue_pairs.as_ref(),
            ),
        };
        let permit = permit.map_err(|why| quota.refuse_lanes(&why))?;
        let sockets = if provider == Provider::Tcp { self.lanes } else { 0 };
        let sockets =
            self.descriptors.take(&quota.namespace, sockets.into()).map_err(|why| quota.refuse_lanes(&why))?;
        let region =
            Region::adopt(fd.as_fd(), geometry).map_err(|error| format!("its slots cannot be mapped: {error}"))?;
        let region = Offload::new(Arc::new(region));
        // The mapping now holds the memory, so closing this is quick.
        drop(fd.into_inner());
        quota.admit(Arc::<Region>::clone(&region), self.cost(geometry, provider)).await?;
        self.regions.insert(lane_set, (region, permit, sockets));
        Ok(())
    }

    /// On `Verbs`, each lane has buffers for its frames beside the slots.
    fn cost(&self, geometry: Geometry, provider: Provider) -> Cost {
        let slots = geometry.region_size() as u64;
        match provider {
            #[cfg(feature = "verbs")]
            Provider::Verbs => Cost {
                mappings: 1 + self.lanes as usize,
                bytes: slots + u64::from(self.lanes) * laneway_dataplane::verbs::frame_bytes(geometry.slots),
            },
            _ => Cost::one_mapping(slots),
        }
    }

    pub fn get(&self, lane_set: LaneSetId) -> Option<Arc<Region>> {
        self.regions.get(&lane_set).map(|(region, ..)| Arc::clone(region))
    }

    /// Says whether there was a region.
    pub fn release(&mut self, lane_set: LaneSetId) -> bool {
        self.regions.remove(&lane_set).is_some()
    }
}
