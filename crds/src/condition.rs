//! The types and reasons of a Transport's conditions. Scripts wait on these words, so they do not change.

/// Every expected member and every lane is Ready.
pub const READY: &str = "Ready";
/// The spec is the one that runs.
pub const ACCEPTED: &str = "Accepted";
/// Some lane sets use a provider other than the first listed.
pub const FALLBACK: &str = "Fallback";

/// Why a condition has its status.
pub mod reason {
    pub const ADOPTED: &str = "Adopted";
    pub const INVALID_SPEC: &str = "InvalidSpec";
    pub const NO_USABLE_PROVIDER: &str = "NoUsableProvider";

    pub const ALL_READY: &str = "AllReady";
    pub const AGENT_LOST: &str = "AgentLost";
    pub const LANES_FAILED: &str = "LanesFailed";
    pub const WAITING_FOR_MEMBERS: &str = "WaitingForMembers";
    pub const WAITING_FOR_LANES: &str = "WaitingForLanes";

    pub const FIRST_PROVIDER: &str = "FirstProvider";
    pub const PROVIDER_FALLBACK: &str = "ProviderFallback";
}
