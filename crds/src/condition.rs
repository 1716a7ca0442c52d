//! The types and reasons of conditions. Scripts wait on these words, so they do not change.

/// Every expected member and every lane is Ready.
pub const READY: &str = "Ready";
/// The spec is the one that runs.
pub const ACCEPTED: &str = "Accepted";
/// Some lane sets use a provider other than the first listed.
pub const FALLBACK: &str = "Fallback";
/// Nothing has been withheld for the sake of a limit.
pub const WITHIN_LIMITS: &str = "WithinLimits";
/// Present, and False, only while an entry of `fabric.devices` matches no port of the members' nodes.
pub const DEVICES_MATCHED: &str = "DevicesMatched";

/// Of a FabricNode: a port is usable.
pub const RDMA_READY: &str = "RdmaReady";
/// Of a FabricNode: every network namespace sees every RDMA device.
pub const DEVICES_SHARED: &str = "DevicesShared";
/// Of a FabricNode: present, and False, only while the agent lacks a control connection that it should have.
pub const PEERS_CONNECTED: &str = "PeersConnected";

/// Why a condition has its status.
pub mod reason {
    pub const ADOPTED: &str = "Adopted";
    pub const INVALID_SPEC: &str = "InvalidSpec";
    pub const NOT_ALLOWED: &str = "NotAllowed";
    pub const NO_USABLE_PROVIDER: &str = "NoUsableProvider";

    pub const ALL_READY: &str = "AllReady";
    pub const AGENT_LOST: &str = "AgentLost";
    pub const AGENT_TOO_OLD: &str = "AgentTooOld";
    pub const LANES_FAILED: &str = "LanesFailed";
    pub const WAITING_FOR_MEMBERS: &str = "WaitingForMembers";
    pub const WAITING_FOR_LANES: &str = "WaitingForLanes";

    pub const FIRST_PROVIDER: &str = "FirstProvider";
    pub const PROVIDER_FALLBACK: &str = "ProviderFallback";

    pub const NOTHING_REFUSED: &str = "NothingRefused";
    pub const LIMIT_EXCEEDED: &str = "LimitExceeded";

    pub const NO_SUCH_DEVICE: &str = "NoSuchDevice";

    pub const PORTS_USABLE: &str = "PortsUsable";
    pub const NO_USABLE_PORT: &str = "NoUsablePort";
    pub const WAITING_FOR_DEVICE: &str = "WaitingForDevice";
    pub const SHARED_MODE: &str = "SharedMode";
    pub const EXCLUSIVE_MODE: &str = "ExclusiveMode";
    pub const NO_CONTROL_CONNECTION: &str = "NoControlConnection";
}
