//! The exchange of addresses between the two ends of a lane, as one attempt to connect sees it.

use laneway_crds::LaneStatus;
use tokio::sync::oneshot;

/// What passes between an attempt and its end while it runs.
pub struct Exchange<F> {
    /// Takes what to publish.
    pub opened: F,
    /// Gives end b's address to end a.
    pub answer: oneshot::Receiver<LaneStatus>,
}
