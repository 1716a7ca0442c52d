//! Awaiting a condition. Limits are generous, since they are reached only when a test fails.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

pub const PATIENCE: Duration = Duration::from_secs(120);

/// Calls `probe` until it succeeds. Panics after [`PATIENCE`], with `what` and the probe's last error.
///
/// ```text
/// wait::until("the agent to restart", async || {
///     ensure!(dev.agent_pid(0) != old, "its process id is still {old}");
///     Ok(())
/// })
/// ```
pub async fn until<T>(what: &str, probe: impl AsyncFnMut() -> anyhow::Result<T>) -> T {
    within(PATIENCE, what, probe).await
}

/// As [`until`], with another limit.
pub async fn within<T>(limit: Duration, what: &str, mut probe: impl AsyncFnMut() -> anyhow::Result<T>) -> T {
    let deadline = Instant::now() + limit;
    let mut pause = Duration::from_millis(5);
    let mut last = anyhow::anyhow!("the probe never returned");
    while Instant::now() < deadline {
        match timeout_at(deadline, probe()).await {
            Ok(Ok(value)) => return value,
            Ok(Err(error)) => last = error,
            Err(_) => break,
        }
        sleep(pause).await;
        pause = (pause * 2).min(Duration::from_millis(200));
    }
    panic!("waited {limit:?} for {what}: {last:#}");
}

/// Awaits `future`. Panics after [`PATIENCE`], with `what`.
pub async fn done<T>(what: &str, future: impl IntoFuture<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("waited {PATIENCE:?} for {what}"))
}
