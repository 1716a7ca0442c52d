//! What every request to the API server has in common.

use std::time::Duration;

/// A connection to a lost API server can stay silent for minutes.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(8);
/// How long one watch request lasts. A watch on a server that has gone silent ends only by this, and rebuilds wait
/// on watches. The next request resumes it without a list.
pub const WATCH_SECONDS: u32 = 15;

pub async fn in_time<T>(request: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    tokio::time::timeout(REQUEST_TIMEOUT, request).await.map_err(|elapsed| kube::Error::Service(elapsed.into()))?
}

/// The HTTP status with which the API server refused a request.
pub fn refusal(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}

/// The pause after the given number of failures in a row. It is random, so that
/// agents do not return to the API server all at once, and short, since rebuilds wait on it.
pub fn backoff(failures: u32) -> Duration {
    let ceiling = (Duration::from_millis(50) * 2_u32.pow(failures.min(8))).min(Duration::from_secs(3));
    ceiling.mul_f64(0.5 + fastrand::f64() / 2.0)
}
