//! Internal to Laneway: how the operator and the agent talk to the Kubernetes API server.
//!
//! Every request has a deadline, and a watch never ends.

#![forbid(unsafe_code)]

use std::fmt::Debug;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;

/// A connection to a lost API server can stay silent for minutes. This deadline leaves a Lease time for more tries.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(8);

/// How long one watch request lasts. A watch on a server that has gone silent ends only by this, and rebuilds wait
/// on watches. The next request resumes it without a list.
const WATCH_SECONDS: u32 = 15;

/// A kind that can be listed and watched.
pub trait Watched: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static {}

impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static> Watched for K {}

/// Fails a request that takes longer than [`REQUEST_TIMEOUT`].
pub async fn with_timeout<T>(request: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    tokio::time::timeout(REQUEST_TIMEOUT, request).await.map_err(|elapsed| kube::Error::Service(elapsed.into()))?
}

/// The HTTP status with which the API server refused a request.
pub fn status_code(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}

/// The pause after the given number of failures in a row. It is random, so that agents do not return to the API server
/// all at once, and short, since rebuilds wait on it.
pub fn retry_delay(failures: u32) -> Duration {
    let ceiling = (Duration::from_millis(50) * 2_u32.pow(failures.min(8))).min(Duration::from_secs(3));
    ceiling.mul_f64(0.5 + fastrand::f64() / 2.0)
}

/// A watch that never ends. After a failure it pauses for `delay` of the number of earlier failures in a row, and tries
/// again.
pub fn watch<K: Watched>(
    api: Api<K>,
    config: watcher::Config,
    delay: fn(u32) -> Duration,
) -> BoxStream<'static, Event<K>> {
    let events = watcher::watcher(api, config.timeout(WATCH_SECONDS)).boxed();
    let events = stream::unfold((events, 0_u32), move |(mut events, mut failures)| async move {
        loop {
            match events.next().await? {
                // This event comes before the list is asked for, so it is no sign of success.
                Ok(Event::Init) => return Some((Event::Init, (events, failures))),
                Ok(event) => return Some((event, (events, 0))),
                Err(error) => {
                    if failures % 20 == 0 {
                        tracing::warn!(%error, "cannot watch {}; ready lanes are not affected", K::plural(&()));
                    }
                    tokio::time::sleep(delay(failures)).await;
                    failures = failures.saturating_add(1);
                }
            }
        }
    });
    events.boxed()
}
