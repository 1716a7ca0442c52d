//! One body of assertions, which both the API of `laneway dev` and a real API server must pass.

use std::fmt::Debug;
use std::path::Path;

use anyhow::ensure;
use futures::stream::{BoxStream, StreamExt};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::events::v1::Event;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions, WatchEvent, WatchParams};
use kube::{Api, Client, Resource, ResourceExt};
use laneway_crds::{Epoch, FabricNode, LaneSet, LaneSetStatus, Transport, TransportMember, TransportStatus};
use laneway_tests::api::ApiServer;
use laneway_tests::{Outcome, command, wait};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

#[tokio::test]
async fn the_api_of_dev_conforms() {
    let server = laneway_cli::dev::api::Server::start().await.unwrap();
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("kubeconfig"), server.kubeconfig().to_string()).unwrap();
    conforms(&dir.path().join("kubeconfig")).await;
}

#[tokio::test]
async fn a_real_api_server_conforms() {
    conforms(&ApiServer::start().await.kubeconfig()).await;
}

async fn conforms(kubeconfig: &Path) {
    let client = &laneway_tests::client(kubeconfig).await;
    objects_are_created_once_with_defaults(client).await;
    spec_and_status_are_written_apart(client).await;
    stale_writes_and_deletions_conflict(client).await;
    each_end_patches_its_own_half(client).await;
    lists_follow_their_selectors(client).await;
    a_watch_resumes_and_sees_objects_enter_and_leave(client).await;
    leases_events_and_cluster_scoped_kinds_are_served(client).await;
    kubectl_prints_the_columns_of_the_crds(kubeconfig).await;
    a_wrong_token_is_refused(kubeconfig).await;
    dependents_go_with_their_last_owner(client).await;
}

async fn objects_are_created_once_with_defaults(client: &Client) {
    let api = Api::<Transport>::default_namespaced(client.clone());
    let created = create(&api, transport("once")).await.unwrap();
    assert_eq!((created.namespace().as_deref(), created.metadata.generation), (Some("default"), Some(1)));
    assert!(created.uid().is_some() && created.creation_timestamp().is_some());
    assert_eq!(api.get("once").await.unwrap(), created);

    assert_eq!(refusal(create(&api, transport("once")).await), "409 AlreadyExists");
    assert_eq!(refusal(api.get("never").await), "404 NotFound");
    assert_eq!(refusal(merge(&api, "never", json!({})).await), "404 NotFound");
    assert_eq!(refusal(create(&api, transport("Not_A_Name")).await), "422 Invalid");
    assert_eq!(
        refusal(merge(&api, "once", json!({"metadata": {"labels": {"k": "v".repeat(64)}}})).await),
        "422 Invalid"
    );
    assert_eq!(refusal(merge(&api, "once", json!({"spec": {"lanes": "many"}})).await), "422 Invalid");

    let unchanged = merge(&api, "once", json!({"spec": {"lanes": null, "unknown": 1}})).await.unwrap();
    assert_eq!(unchanged, created, "a default is put back and an unknown field dropped, so nothing is written");

    let mut nameless = transport("");
    nameless["metadata"] = json!({"generateName": "made-"});
    let names =
        [create(&api, nameless.clone()).await, create(&api, nameless).await].map(|made| made.unwrap().name_any());
    assert!(names[0].starts_with("made-") && names[0] != names[1], "{names:?}");
}

async fn spec_and_status_are_written_apart(client: &Client) {
    let api = Api::<Transport>::default_namespaced(client.clone());
    let both = |lanes, epoch| json!({"spec": {"lanes": lanes}, "status": {"epoch": epoch}});
    let seen = |t: &Transport| (t.spec.lanes, t.status.as_ref().and_then(|s| s.epoch), t.metadata.generation.unwrap());

    let mut object = transport("apart");
    object["status"] = json!({"epoch": 9});
    assert_eq!(seen(&create(&api, object).await.unwrap()), (2, None, 1));
    assert_eq!(seen(&merge(&api, "apart", both(3, 9)).await.unwrap()), (3, None, 2));
    let patched = api.patch_status("apart", &PatchParams::default(), &Patch::Merge(both(4, 1))).await.unwrap();
    assert_eq!(seen(&patched), (3, Some(Epoch(1)), 2));

    let labelled = merge(&api, "apart", json!({"metadata": {"labels": {"k": "v"}}})).await.unwrap();
    assert_eq!(seen(&labelled), seen(&patched));
    assert_ne!(labelled.resource_version(), patched.resource_version());
    assert_eq!(api.replace("apart", &PostParams::default(), &labelled).await.unwrap(), labelled);

    let mut edited = labelled;
    edited.spec.lanes = 5;
    edited.labels_mut().clear();
    edited.status = Some(TransportStatus { epoch: Some(Epoch(2)), ..TransportStatus::default() });
    let replaced = api.replace_status("apart", &PostParams::default(), &edited).await.unwrap();
    assert_eq!((seen(&replaced), replaced.labels().len()), ((3, Some(Epoch(2)), 2), 1));

    let members = Api::<TransportMember>::default_namespaced(client.clone());
    create(&members, member("plain", json!({}))).await.unwrap();
    assert_eq!(refusal(members.get_status("plain").await), "404 NotFound");
    let ready = merge(&members, "plain", json!({"spec": {"phase": "Ready"}})).await.unwrap();
    assert_eq!(ready.metadata.generation, Some(2));
}

async fn stale_writes_and_deletions_conflict(client: &Client) {
    let api = Api::<Transport>::default_namespaced(client.clone());
    let post = PostParams::default();
    let stale = create(&api, transport("stale")).await.unwrap();
    let fresh = merge(&api, "stale", json!({"spec": {"lanes": 3}})).await.unwrap();
    let with_metadata = |metadata: Value| json!({"metadata": metadata, "spec": {"lanes": 4}});

    assert_eq!(refusal(api.replace("stale", &post, &stale).await), "409 Conflict");
    assert_eq!(refusal(api.replace_status("stale", &post, &stale).await), "409 Conflict");
    let old_version = with_metadata(json!({"resourceVersion": stale.resource_version()}));
    assert_eq!(refusal(merge(&api, "stale", old_version).await), "409 Conflict");
    assert_eq!(refusal(merge(&api, "stale", with_metadata(json!({"uid": "other"}))).await), "422 Invalid");

    let mut other = fresh.clone();
    other.metadata.uid = Some("other".into());
    assert_eq!(refusal(api.replace("stale", &post, &other).await), "409 Conflict");
    let mut unversioned = fresh.clone();
    unversioned.metadata.resource_version = None;
    assert_eq!(refusal(api.replace("stale", &post, &unversioned).await), "422 Invalid");

    let delete = async |object: &Transport| {
        let preconditions = Preconditions { uid: object.uid(), resource_version: object.resource_version() };
        api.delete("stale", &DeleteParams::default().preconditions(preconditions)).await
    };
    assert_eq!(refusal(delete(&stale).await), "409 Conflict");
    assert_eq!(refusal(delete(&other).await), "409 Conflict");
    delete(&fresh).await.unwrap();
    assert_eq!(refusal(delete(&fresh).await), "404 NotFound");
    assert_ne!(create(&api, transport("stale")).await.unwrap().uid(), fresh.uid());
}

async fn each_end_patches_its_own_half(client: &Client) {
    let api = Api::<LaneSet>::default_namespaced(client.clone());
    let created = create(&api, lane_set("halves")).await.unwrap();
    assert_eq!(created.status, Some(LaneSetStatus::default()));

    let publish = async |uid: Option<String>, side: &str| {
        let half = json!({"epoch": 1, "state": "Ready", "lanes": [{"generation": 1, "state": "Ready"}]});
        let operations = json!([
            {"op": "test", "path": "/metadata/uid", "value": uid},
            {"op": "add", "path": format!("/status/{side}"), "value": half},
        ]);
        let patch = Patch::Json::<()>(serde_json::from_value(operations).unwrap());
        api.patch_status("halves", &PatchParams::default(), &patch).await
    };
    assert_eq!(refusal(publish(Some("other".into()), "a").await), "422 Invalid");
    publish(created.uid(), "a").await.unwrap();
    let both = publish(created.uid(), "b").await.unwrap();
    assert!(both.status.as_ref().is_some_and(|status| status.a.is_some() && status.b.is_some()));
    assert_eq!(both.metadata.generation, Some(1));
    assert_eq!(publish(created.uid(), "b").await.unwrap().resource_version(), both.resource_version());
}

async fn lists_follow_their_selectors(client: &Client) {
    let api = Api::<TransportMember>::default_namespaced(client.clone());
    for (name, labels) in [
        ("one", json!({"list": "x", "node.laneway.dev/n": ""})),
        ("two", json!({"list": "y", "node.laneway.dev/n": ""})),
        ("zed", json!({"list": "z"})),
    ] {
        create(&api, member(name, json!({"labels": labels}))).await.unwrap();
    }
    let names = async |api: &Api<TransportMember>, labels: &str, fields: &str| {
        let list = api.list(&ListParams::default().labels(labels).fields(fields)).await.unwrap();
        list.iter().map(ResourceExt::name_any).collect::<Vec<_>>().join(" ")
    };
    for (labels, fields, expected) in [
        ("list", "", "one two zed"),
        ("list=x", "", "one"),
        ("list,list!=x", "", "two zed"),
        ("node.laneway.dev/n", "", "one two"),
        ("list,!node.laneway.dev/n", "", "zed"),
        ("list in (x, z),list notin (z)", "", "one"),
        ("", "metadata.name=two", "two"),
        ("list=x", "metadata.name=two", ""),
    ] {
        assert_eq!(names(&api, labels, fields).await, expected, "{labels} {fields}");
    }
    assert_eq!(names(&Api::all(client.clone()), "list=y", "").await, "two");
    assert_eq!(names(&Api::namespaced(client.clone(), "kube-system"), "list=y", "").await, "");
    assert_eq!(refusal(api.list(&ListParams::default().labels("a b")).await), "400 BadRequest");
}

async fn a_watch_resumes_and_sees_objects_enter_and_leave(client: &Client) {
    type Events = BoxStream<'static, kube::Result<WatchEvent<TransportMember>>>;
    async fn next(events: &mut Events) -> (&'static str, String) {
        match wait::done("a watch event", events.next()).await.unwrap().unwrap() {
            WatchEvent::Added(object) => ("added", object.resource_version().unwrap()),
            WatchEvent::Modified(object) => ("modified", object.resource_version().unwrap()),
            WatchEvent::Deleted(object) => ("deleted", object.resource_version().unwrap()),
            WatchEvent::Error(status) => ("error", status.code.to_string()),
            WatchEvent::Bookmark(_) => panic!("a bookmark that was not asked for"),
        }
    }
    let api = Api::<TransportMember>::default_namespaced(client.clone());
    let params = WatchParams::default().labels("watched").disable_bookmarks();
    let watch = async |version: &str| api.watch(&params, version).await.unwrap().boxed();
    let change = async |patch| merge(&api, "moving", patch).await.unwrap().resource_version().unwrap();
    let label = |value: Value| json!({"metadata": {"labels": {"watched": value}}});

    let start = api.list(&ListParams::default()).await.unwrap().metadata.resource_version.unwrap();
    let mut live = watch(&start).await;
    create(&api, member("moving", json!({}))).await.unwrap();
    let expected = [
        ("added", change(label(json!("a"))).await),
        ("modified", change(json!({"spec": {"phase": "Ready"}})).await),
        ("deleted", change(label(Value::Null)).await),
        ("added", change(label(json!("b"))).await),
    ];
    let mut resumed = watch(&expected[0].1).await;
    for (index, event) in expected.iter().enumerate() {
        assert_eq!(next(&mut live).await, *event);
        if index > 0 {
            assert_eq!(next(&mut resumed).await, *event);
        }
    }
    assert_eq!(next(&mut watch("0").await).await, expected[3], "a watch from 0 begins with what there is");
    assert_eq!(next(&mut watch("1").await).await, ("error", "410".into()));

    change(label(json!("b"))).await;
    api.delete("moving", &DeleteParams::default()).await.unwrap();
    assert_eq!(next(&mut live).await.0, "deleted", "a write that changes nothing is no event");

    let brief = api.watch(&params.clone().timeout(1), "0").await.unwrap();
    assert_eq!(wait::done("the watch to time out", brief.count()).await, 0);
}

async fn leases_events_and_cluster_scoped_kinds_are_served(client: &Client) {
    let leases = Api::<Lease>::default_namespaced(client.clone());
    let mut lease = create(&leases, json!({"metadata": {"name": "l"}, "spec": {"holderIdentity": "a"}})).await.unwrap();
    lease.spec.as_mut().unwrap().holder_identity = Some("b".into());
    assert_eq!(leases.replace("l", &PostParams::default(), &lease).await.unwrap().spec, lease.spec);
    assert_eq!(refusal(leases.replace("l", &PostParams::default(), &lease).await), "409 Conflict");

    let events = Api::<Event>::default_namespaced(client.clone());
    let event = json!({
        "metadata": {"generateName": "e-"},
        "eventTime": "2026-01-01T00:00:00.000000Z",
        "type": "Normal", "reason": "Rebuilt", "action": "Rebuild",
        "reportingController": "laneway.dev/test", "reportingInstance": "test",
        "regarding": {"kind": "Transport", "namespace": "default", "name": "once"},
    });
    let name = create(&events, event).await.unwrap().name_any();
    assert_eq!(events.get(&name).await.unwrap().reason.as_deref(), Some("Rebuilt"));

    let nodes = Api::<FabricNode>::all(client.clone());
    let node = create(&nodes, json!({"metadata": {"name": "n"}, "spec": {}})).await.unwrap();
    assert_eq!(node.namespace(), None);
    assert_eq!(nodes.list(&ListParams::default().fields("metadata.name=n")).await.unwrap().items, [node]);
}

async fn kubectl_prints_the_columns_of_the_crds(kubeconfig: &Path) {
    let kubectl = async |args: &str| {
        let mut kubectl = command("kubectl");
        kubectl.env("KUBECONFIG", kubeconfig).env("KUBECACHEDIR", kubeconfig.with_file_name("cache"));
        let table = Outcome::of(kubectl.args(args.split(' '))).await.success();
        table.split_whitespace().collect::<Vec<_>>().join(" ")
    };
    let lanes = kubectl("get lanes").await;
    assert!(lanes.starts_with("NAME ") && lanes.contains("halves Tcp 1 m Ready m Ready"), "{lanes}");

    let condition = json!({"type": "Ready", "status": "False", "reason": "Why", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"});
    let patch = json!({"status": {"conditions": [condition]}});
    kubectl(&format!("patch transport once --subresource status --type merge -p {patch}")).await;
    let transport = kubectl("get transport once").await;
    assert!(transport.contains("once False Why"), "{transport}");
}

async fn a_wrong_token_is_refused(kubeconfig: &Path) {
    let kubeconfig = kube::config::Kubeconfig::read_from(kubeconfig).unwrap();
    let mut config = kube::Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await.unwrap();
    config.auth_info = serde_json::from_value(json!({"token": "wrong"})).unwrap();
    config.proxy_url = None;
    let api = Api::<Transport>::default_namespaced(config.try_into().unwrap());
    assert_eq!(refusal(api.get("once").await), "401 Unauthorized");
}

async fn dependents_go_with_their_last_owner(client: &Client) {
    let transports = Api::<Transport>::default_namespaced(client.clone());
    let members = Api::<TransportMember>::default_namespaced(client.clone());
    let pods = Api::<Pod>::default_namespaced(client.clone());
    let pod = json!({"metadata": {"name": "p"}, "spec": {"containers": [{"name": "c", "image": "none"}]}});
    let pod = create(&pods, pod).await.unwrap().owner_ref(&());
    let owner = create(&transports, transport("owner")).await.unwrap().owner_ref(&());

    let child = create(&members, member("child", json!({"ownerReferences": [pod]}))).await.unwrap().owner_ref(&());
    create(&members, member("grandchild", json!({"ownerReferences": [child]}))).await.unwrap();
    create(&members, member("shared", json!({"ownerReferences": [pod, owner]}))).await.unwrap();
    let gone = async |name: &str| {
        wait::until("a dependent to be collected", async || {
            ensure!(members.get_opt(name).await?.is_none(), "{name} is still there");
            Ok(())
        })
        .await;
    };

    pods.delete("p", &DeleteParams::default()).await.unwrap();
    gone("child").await;
    gone("grandchild").await;
    members.get("shared").await.unwrap();
    transports.delete("owner", &DeleteParams::default()).await.unwrap();
    gone("shared").await;

    create(&members, member("late", json!({"ownerReferences": [owner]}))).await.unwrap();
    gone("late").await;
}

fn transport(name: &str) -> Value {
    json!({"metadata": {"name": name}, "spec": {"roles": [{"name": "ps", "selector": {}}]}})
}

fn member(name: &str, mut metadata: Value) -> Value {
    metadata["name"] = name.into();
    let spec = json!({
        "transport": "t", "transportUid": "u", "pod": "p", "podUid": "u", "node": "n",
        "role": "ps", "rank": 0, "incarnation": "0".repeat(16),
    });
    json!({"metadata": metadata, "spec": spec})
}

fn lane_set(name: &str) -> Value {
    let end = |rank| json!({"member": "m", "role": "ps", "rank": rank, "incarnation": "0".repeat(16), "node": "n"});
    let spec = json!({
        "transport": "t", "transportUid": "u", "epoch": 1, "configDigest": "0".repeat(64), "fabricDigest": "0".repeat(64),
        "provider": "Tcp", "a": end(0), "b": end(1), "lanes": [{"generation": 1}],
    });
    json!({"metadata": {"name": name}, "spec": spec})
}

async fn create<K: Clone + Debug + Serialize + DeserializeOwned>(api: &Api<K>, object: Value) -> kube::Result<K> {
    api.create(&PostParams::default(), &serde_json::from_value(object).unwrap()).await
}

async fn merge<K: Clone + Debug + DeserializeOwned>(api: &Api<K>, name: &str, patch: Value) -> kube::Result<K> {
    api.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await
}

/// The code and reason of a request that must have been refused.
#[track_caller]
fn refusal(result: kube::Result<impl Debug>) -> String {
    match result {
        // The answer to an unknown path is plain text, which the client gives a reason of its own.
        Err(kube::Error::Api(status)) if status.code == 404 => "404 NotFound".into(),
        Err(kube::Error::Api(status)) => format!("{} {}", status.code, status.reason),
        other => panic!("expected a refusal, got {other:?}"),
    }
}
