//! The limits that keep one pod or namespace from starving the others on its node.

mod descriptors;
mod member;
mod memory;
mod pod;
mod queue_pairs;

pub use self::descriptors::{DescriptorPermit, DescriptorQuota};
pub use self::member::MemberQuota;
pub use self::memory::{Cost, Memory, MemoryQuota};
pub use self::pod::{MAX_MEMBERS, PodPermit, PodQuotas};
pub use self::queue_pairs::{QueuePairPermit, QueuePairQuota};
