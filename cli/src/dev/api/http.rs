//! The Kubernetes REST conventions: from a request to an operation on the store, and back.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::{Query, Request, State};
use axum::http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE};
use axum::http::request::Parts;
use axum::http::{HeaderName, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use futures::StreamExt;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{DeleteOptions, Preconditions};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::api_error::ApiError;
use super::discovery;
use super::kind::Kind;
use super::selector::Selector;
use super::store::{self, Key, KindId, Part, Store};
use super::table::table;
use super::watch::{Start, Watch};

const MAX_BODY: usize = 3 << 20;
const WATCH_SECONDS: u32 = 1800;

struct Service {
    store: Arc<Store>,
    /// The accepted values of the Authorization header.
    credentials: [String; 2],
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Params {
    label_selector: String,
    field_selector: String,
    resource_version: String,
    watch: String,
    send_initial_events: bool,
    timeout_seconds: Option<u32>,
    dry_run: Option<String>,
}

/// A request about one kind.
struct Call<'a> {
    store: &'a Arc<Store>,
    id: KindId,
    kind: &'a Kind,
    request: &'a Parts,
    params: Params,
    body: Bytes,
}

pub fn router(store: Arc<Store>, credentials: [String; 2]) -> Router {
    Router::new().fallback(serve).with_state(Arc::new(Service { store, credentials }))
}

async fn serve(State(service): State<Arc<Service>>, request: Request) -> Result<Response, ApiError> {
    let (request, body) = request.into_parts();
    if !service.credentials.iter().any(|accepted| same_secret(accepted, header(&request, AUTHORIZATION))) {
        return Err(ApiError::new(StatusCode::UNAUTHORIZED, "Unauthorized", "Unauthorized"));
    }
    let store = &service.store;
    let segments: Vec<_> = request.uri.path().split('/').filter(|segment| !segment.is_empty()).collect();
    let (api_version, path) = match segments.as_slice() {
        ["api"] => return Ok(reply(&discovery::core_versions())),
        ["apis"] => return Ok(reply(&discovery::groups(store.kinds()))),
        ["api", version, path @ ..] => ((*version).to_owned(), path),
        ["apis", group, version, path @ ..] => (format!("{group}/{version}"), path),
        _ => return Err(ApiError::no_such_path()),
    };
    let (namespace, plural, path) = match path {
        [] => return Ok(reply(&discovery::resources(store.kinds(), &api_version).ok_or_else(ApiError::no_such_path)?)),
        ["namespaces", namespace, plural, path @ ..] => (Some(*namespace), plural, path),
        [plural, path @ ..] => (None, plural, path),
    };
    let id = store.find(&api_version, plural).ok_or_else(ApiError::no_such_path)?;
    let Query(params) = Query::<Params>::try_from_uri(&request.uri).map_err(ApiError::bad_request)?;
    if params.dry_run.is_some() {
        return Err(ApiError::unsupported("dry runs"));
    }
    let body = axum::body::to_bytes(body, MAX_BODY).await.map_err(ApiError::bad_request)?;
    Call { store, id, kind: store.kind(id), request: &request, params, body }.route(namespace, path)
}

impl Call<'_> {
    fn route(&self, namespace: Option<&str>, path: &[&str]) -> Result<Response, ApiError> {
        let method = &self.request.method;
        let across_namespaces = namespace.is_none() && path.is_empty() && method == Method::GET;
        if self.kind.namespaced != namespace.is_some() && !across_namespaces {
            return Err(ApiError::no_such_path());
        }
        let key = |name: &str| (namespace.unwrap_or_default().to_owned(), name.to_owned());
        let object = match path {
            [] => None,
            [name] => Some((key(name), Part::Main)),
            [name, "status"] if self.kind.has_status => Some((key(name), Part::Status)),
            _ => return Err(ApiError::no_such_path()),
        };
        match (method, object) {
            (&Method::GET, None) => {
                let selector = Selector::parse(namespace, &self.params.label_selector, &self.params.field_selector)?;
                if matches!(&*self.params.watch, "true" | "1") {
                    self.watch(selector)
                } else {
                    Ok(self.list(&selector))
                }
            }
            (&Method::POST, None) => {
                let created = self.store.create(self.id, namespace.unwrap_or_default(), self.parse_body()?)?;
                Ok((StatusCode::CREATED, reply(&created)).into_response())
            }
            (&Method::GET, Some((key, _))) => {
                let object = self.store.get(self.id, &key)?;
                Ok(if self.wants_table() { reply(&one_row(self.kind, &object)) } else { reply(&object) })
            }
            (&Method::PUT, Some((key, part))) => self.replace(&key, part),
            (&Method::PATCH, Some((key, part))) => self.patch(&key, part),
            (&Method::DELETE, Some((key, Part::Main))) => self.delete(&key),
            _ => {
                let message = format!("laneway dev does not support {method} on this path");
                Err(ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "MethodNotAllowed", message))
            }
        }
    }

    /// Answers in one page whatever the limit, as a server may.
    fn list(&self, selector: &Selector) -> Response {
        let (objects, revision) = self.store.list(self.id, selector);
        let objects = objects.iter().map(Arc::as_ref);
        let version = json!(revision.to_string());
        if self.wants_table() {
            return reply(&table(self.kind, objects, &version));
        }
        reply(&json!({
            "apiVersion": self.kind.api_version(),
            "kind": format!("{}List", self.kind.name),
            "metadata": {"resourceVersion": version},
            "items": objects.collect::<Vec<_>>(),
        }))
    }

    fn watch(&self, selector: Selector) -> Result<Response, ApiError> {
        let start = match self.params.resource_version.as_str() {
            _ if self.params.send_initial_events => Start::Snapshot { marked: true },
            "" | "0" => Start::Snapshot { marked: false },
            version => Start::After(version.parse().map_err(|_| ApiError::bad_request("invalid resourceVersion"))?),
        };
        let seconds = self.params.timeout_seconds.filter(|seconds| *seconds > 0).unwrap_or(WATCH_SECONDS);
        let deadline = Instant::now() + Duration::from_secs(seconds.into());
        let store = self.store.clone();
        let id = self.id;
        let as_table = self.wants_table();
        let events = Watch { store: store.clone(), kind: id, selector, deadline }.events(start);
        let lines = events.map(move |batch| {
            let line = |(verb, object)| {
                let object = if as_table && verb != "ERROR" { one_row(store.kind(id), &object) } else { object };
                format!("{}\n", json!({"type": verb, "object": object}))
            };
            Ok::<String, Infallible>(batch.into_iter().map(line).collect())
        });
        Ok(([(CONTENT_TYPE, "application/json")], Body::from_stream(lines)).into_response())
    }

    fn replace(&self, key: &Key, part: Part) -> Result<Response, ApiError> {
        let object: Value = self.parse_body()?;
        let uid = object["metadata"]["uid"].as_str().map(str::to_owned);
        let preconditions = Preconditions { uid, resource_version: None };
        let edit = |stored: &Value| store::check_preconditions(self.kind, stored, &preconditions).map(|()| object);
        self.store.update(self.id, key, part, edit).map(|object| reply(&object))
    }

    fn patch(&self, key: &Key, part: Part) -> Result<Response, ApiError> {
        let edit = |stored: &Value| {
            let mut object = stored.clone();
            match header(self.request, CONTENT_TYPE).split(';').next().unwrap_or_default() {
                "application/merge-patch+json" => json_patch::merge(&mut object, &self.parse_body()?),
                "application/json-patch+json" => {
                    json_patch::patch(&mut object, &self.parse_body::<json_patch::Patch>()?)
                        .map_err(|why| ApiError::invalid(self.kind, &key.1, why))?;
                }
                other => {
                    let message = format!("laneway dev takes merge patches and JSON patches, not {other}");
                    return Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "UnsupportedMediaType", message));
                }
            }
            // A patch that removes the resourceVersion is unconditional.
            if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
                metadata.entry("resourceVersion").or_insert_with(|| stored["metadata"]["resourceVersion"].clone());
            }
            Ok(object)
        };
        self.store.update(self.id, key, part, edit).map(|object| reply(&object))
    }

    fn delete(&self, key: &Key) -> Result<Response, ApiError> {
        let options = if self.body.is_empty() { DeleteOptions::default() } else { self.parse_body()? };
        if options.dry_run.is_some_and(|stages| !stages.is_empty()) {
            return Err(ApiError::unsupported("dry runs"));
        }
        if options.propagation_policy.as_deref() == Some("Orphan") {
            return Err(ApiError::unsupported("orphaning"));
        }
        let deleted = self.store.delete(self.id, key, &options.preconditions.unwrap_or_default())?;
        let details = json!({"name": key.1, "group": self.kind.group, "kind": self.kind.plural, "uid": deleted["metadata"]["uid"]});
        Ok(reply(
            &json!({"apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Success", "details": details}),
        ))
    }

    fn parse_body<T: DeserializeOwned>(&self) -> Result<T, ApiError> {
        serde_json::from_slice(&self.body).map_err(|why| ApiError::bad_request(format!("cannot read the body: {why}")))
    }

    fn wants_table(&self) -> bool {
        header(self.request, ACCEPT).contains("as=Table")
    }
}

fn one_row(kind: &Kind, object: &Value) -> Value {
    table(kind, [object], &object["metadata"]["resourceVersion"])
}

fn reply(body: &Value) -> Response {
    Json(body).into_response()
}

fn header(request: &Parts, name: HeaderName) -> &str {
    request.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// Takes the same time wherever the first difference is.
fn same_secret(a: &str, b: &str) -> bool {
    a.len() == b.len() && a.bytes().zip(b.bytes()).fold(0, |difference, (a, b)| difference | (a ^ b)) == 0
}
