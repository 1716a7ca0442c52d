//! Internal to Laneway: how the operator and the agent talk to the Kubernetes API server.
//!
//! Every request has a deadline, and a watch never ends. An object that does not parse, such as one that a later
//! release has written, fails no list and no watch.

#![forbid(unsafe_code)]

use std::fmt::Debug;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use kube::api::{ListParams, ObjectList};
pub use kube::core::DeserializeGuard;
use kube::core::Request;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Config, Resource, ResourceExt};
use serde::de::DeserializeOwned;

/// A connection to a lost API server can stay silent for minutes. This deadline leaves a Lease time for more tries.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(8);

/// How long one watch request lasts. A watch on a server that has gone silent ends only by this, and rebuilds wait
/// on watches. The next request resumes it without a list.
const WATCH_SECONDS: u32 = 15;

/// Bounds what has no deadline of its own: each page of a watch's list, and the start of each watch request.
const READ_TIMEOUT: Duration = Duration::from_secs(2 * WATCH_SECONDS as u64);

/// A kind that can be listed and watched.
pub trait Watched: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static {}

impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static> Watched for K {}

/// A daemon's client, by `KUBECONFIG` or else by its pod's service account.
pub async fn client() -> kube::Result<Client> {
    client_with(Config::infer().await.map_err(kube::Error::InferConfig)?, READ_TIMEOUT)
}

fn client_with(mut config: Config, read_timeout: Duration) -> kube::Result<Client> {
    config.read_timeout = Some(read_timeout);
    config.reset_reader_on_write = true;
    config.try_into()
}

/// Lists objects, each of which parses or fails by itself. It has no deadline.
pub async fn list<K: Watched>(api: &Api<K>, params: &ListParams) -> kube::Result<Vec<DeserializeGuard<K>>> {
    let request = Request::new(api.resource_url()).list(params).map_err(kube::Error::BuildRequest)?;
    Ok(api.clone().into_client().request::<ObjectList<_>>(request).await?.items)
}

/// Lists the objects that parse, within [`REQUEST_TIMEOUT`].
pub async fn list_readable<K: Watched>(api: &Api<K>, params: &ListParams) -> kube::Result<Vec<K>> {
    Ok(with_timeout(list(api, params)).await?.into_iter().filter_map(|object| object.0.ok()).collect())
}

/// What to tell a user of an object that does not parse. `None` if it does.
pub fn why_unreadable<K: Watched>(object: &DeserializeGuard<K>) -> Option<String> {
    let error = object.0.as_ref().err()?;
    let namespace = object.namespace().map(|namespace| namespace + "/").unwrap_or_default();
    Some(format!(
        "cannot read {} {namespace}{}, which a later release may have written: {error}",
        K::kind(&()),
        object.name_any()
    ))
}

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
    api: Api<DeserializeGuard<K>>,
    config: watcher::Config,
    delay: fn(u32) -> Duration,
) -> BoxStream<'static, Event<DeserializeGuard<K>>> {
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
    let report = |event: &Event<_>| {
        if let Event::Apply(object) | Event::InitApply(object) = event
            && let Some(why) = why_unreadable(object)
        {
            tracing::warn!("{why}; it is left alone");
        }
    };
    events.inspect(report).boxed()
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn a_list_that_is_never_answered_is_asked_for_again() {
        let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let config = Config::new(format!("http://{}", server.local_addr().unwrap()).parse().unwrap());
        let client = client_with(config, Duration::from_millis(20)).unwrap();
        let watching = watch::<Pod>(Api::all(client), watcher::Config::default(), |_| Duration::ZERO).count();
        let two_tries = async { [server.accept().await.unwrap(), server.accept().await.unwrap()] };
        let ended = async {
            tokio::select! {
                _ = watching => true,
                _ = two_tries => false,
            }
        };
        assert_eq!(tokio::time::timeout(Duration::from_secs(60), ended).await, Ok(false));
    }
}
