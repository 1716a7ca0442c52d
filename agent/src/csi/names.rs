//! The names by which pods and the kubelet know the driver.

pub use laneway_crds::DRIVER_NAME;

/// The key in a volume's context for its pod's namespace.
pub const POD_NAMESPACE_KEY: &str = "csi.storage.k8s.io/pod.namespace";

/// The key in a volume's context for its pod's name.
pub const POD_NAME_KEY: &str = "csi.storage.k8s.io/pod.name";

/// The key in a volume's context for its pod's UID.
pub const POD_UID_KEY: &str = "csi.storage.k8s.io/pod.uid";
