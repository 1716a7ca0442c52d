//! What the chart's values come to, as a real API server stores it.

use laneway_tests::Outcome;
use laneway_tests::api::ApiServer;
use serde_json::{Value, json};

const AGENT: &str = "daemonset/laneway-agent";
const OPERATOR: &str = "deployment/laneway-operator";

/// An upgrade forgets the values of the release before it.
async fn try_apply(server: &ApiServer, values: &Value) -> Outcome {
    let file = server.dir().join("values.json");
    std::fs::write(&file, values.to_string()).unwrap();
    let upgrade = ["upgrade", "laneway", "charts/laneway", "--install", "--create-namespace", "--reset-values", "-f"];
    Outcome::of(&mut server.helm("helm", &[&upgrade[..], &[file.to_str().unwrap()]].concat())).await
}

async fn apply(server: &ApiServer, values: Value) {
    try_apply(server, &values).await.success();
}

async fn get(server: &ApiServer, object: &str) -> Value {
    Outcome::of(&mut server.kubectl(&["-n=laneway", "get", object, "-o=json"])).await.json()
}

async fn pod_spec(server: &ApiServer, workload: &str) -> Value {
    get(server, workload).await["spec"]["template"]["spec"].take()
}

async fn health_address(server: &ApiServer, workload: &str) -> String {
    let spec = pod_spec(server, workload).await;
    let mut args = spec["containers"][0]["args"].as_array().unwrap().iter();
    args.find_map(|arg| arg.as_str()?.strip_prefix("--health-address=")).unwrap().into()
}

#[tokio::test]
async fn the_charts_values_reach_their_objects_and_an_upgrade_keeps_its_port() {
    let server = &ApiServer::with_flags("--service-cluster-ip-range=fd00:96::/112").await;
    a_new_install_on_ipv6_binds_a_free_port_there(server).await;
    an_upgrade_keeps_the_port_that_it_has(server).await;
    the_usual_values_reach_both_daemons(server).await;
    values_that_contradict_each_other_are_refused(server).await;
    on_openshift_no_user_is_fixed_and_the_agent_may_be_privileged(server).await;
}

async fn a_new_install_on_ipv6_binds_a_free_port_there(server: &ApiServer) {
    apply(server, json!({})).await;
    assert_eq!(health_address(server, AGENT).await, "[::]:7469");
    assert_eq!(health_address(server, OPERATOR).await, "[::]:8080");
    assert_eq!(get(server, "pdb/laneway-operator").await["spec"]["maxUnavailable"], 1);
    assert_eq!(pod_spec(server, AGENT).await["containers"][0]["resources"]["requests"]["cpu"], "500m");
}

async fn an_upgrade_keeps_the_port_that_it_has(server: &ApiServer) {
    apply(
        server,
        json!({"agent": {"healthPort": 7472, "bindAddress": "0.0.0.0", "resources": {"requests": {"cpu": "100m"}}}}),
    )
    .await;
    assert_eq!(health_address(server, AGENT).await, "0.0.0.0:7472");
    apply(server, json!({"agent": {"surge": false}})).await;
    assert_eq!(health_address(server, AGENT).await, "[::]:7472");
    let container = pod_spec(server, AGENT).await["containers"][0].take();
    assert_eq!([&container["ports"][1]["containerPort"], &container["readinessProbe"]["httpGet"]["port"]], [7472; 2]);
    assert_eq!(container["resources"]["requests"]["cpu"], "100m");
}

async fn the_usual_values_reach_both_daemons(server: &ApiServer) {
    // It would end a template's quotes or start another key, if it were not kept as text.
    let text = "a: \"b\"\n{{ c }}";
    let digest = format!("sha256:{}", "ab".repeat(32));
    let term = json!({"matchExpressions": [{"key": "gpu", "operator": "Exists"}]});
    let common = json!({
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}},
        "annotations": {"of": text},
        "podAnnotations": {"of-pod": text},
        "serviceAccountAnnotations": {"of-account": text},
        "podLabels": {"tier": "1", "app.kubernetes.io/component": "other"},
        "podSecurityContext": {"fsGroup": 7},
        "securityContext": {"readOnlyRootFilesystem": false},
        "revisionHistoryLimit": 0,
        "extraArgs": ["--further"],
        "extraEnv": [{"name": "FURTHER", "value": text}],
        "extraVolumes": [{"name": "further", "emptyDir": {}}],
        "extraVolumeMounts": [{"name": "further", "mountPath": "/further"}],
    });
    let mut values =
        json!({"image": {"digest": digest}, "commonLabels": {"team": "true"}, "agent": common, "operator": common});
    let rolling = json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 3, "maxUnavailable": 0}});
    let spread = json!([{"maxSkew": 2, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}]);
    values["agent"]["updateStrategy"] = rolling.clone();
    values["operator"]["updateStrategy"] = rolling.clone();
    values["operator"]["topologySpreadConstraints"] = spread.clone();
    values["operator"]["podDisruptionBudget"] = json!({"minAvailable": "50%"});
    apply(server, values).await;

    for (name, workload, strategy) in [("agent", AGENT, "updateStrategy"), ("operator", OPERATOR, "strategy")] {
        let object = get(server, workload).await;
        let Value::Object(template) = &object["spec"]["template"] else { panic!("{object}") };
        let (metadata, pod) = (&template["metadata"], &template["spec"]);
        let container = &pod["containers"][0];
        let account = get(server, &format!("serviceaccount/laneway-{name}")).await;
        let last = |list: &Value| list.as_array().unwrap().last().unwrap().clone();
        let labels = json!({"app.kubernetes.io/name": "laneway", "app.kubernetes.io/component": name, "team": "true", "tier": "1"});
        for (stored, wanted) in [
            (&object["metadata"]["labels"]["team"], json!("true")),
            (&object["metadata"]["annotations"]["of"], json!(text)),
            (&account["metadata"]["annotations"]["of-account"], json!(text)),
            (&object["spec"][strategy], rolling.clone()),
            (&object["spec"]["revisionHistoryLimit"], json!(0)),
            (&metadata["annotations"]["of-pod"], json!(text)),
            (&metadata["labels"], labels),
            (&pod["affinity"], common["affinity"].clone()),
            (&pod["securityContext"]["fsGroup"], json!(7)),
            (&container["image"], json!(format!("localhost/laneway@{digest}"))),
            (&container["securityContext"]["readOnlyRootFilesystem"], json!(false)),
            (&last(&container["args"]), json!("--further")),
            (&last(&container["env"]), last(&common["extraEnv"])),
            (&last(&container["volumeMounts"]), last(&common["extraVolumeMounts"])),
            (&last(&pod["volumes"]), last(&common["extraVolumes"])),
        ] {
            assert_eq!(*stored, wanted, "{object}");
        }
    }
    // What was not named stays.
    assert_eq!(pod_spec(server, AGENT).await["containers"][0]["securityContext"]["privileged"], true);
    let operator = pod_spec(server, OPERATOR).await;
    assert_eq!(operator["securityContext"]["runAsUser"], 65532);
    assert_eq!(operator["topologySpreadConstraints"], spread);
    assert_eq!(get(server, "pdb/laneway-operator").await["spec"]["minAvailable"], "50%");
}

async fn values_that_contradict_each_other_are_refused(server: &ApiServer) {
    for (values, word) in [
        (json!({"agent": {"surge": false, "updateStrategy": {"rollingUpdate": {"maxSurge": 1}}}}), "agent.surge"),
        (json!({"operator": {"podDisruptionBudget": {"minAvailable": 1, "maxUnavailable": 1}}}), "podDisruptionBudget"),
        (json!({"agent": {"healthPort": "any"}}), "healthPort"),
        (json!({"image": {"digest": "latest"}}), "digest"),
    ] {
        try_apply(server, &values).await.refused(word);
    }
}

async fn on_openshift_no_user_is_fixed_and_the_agent_may_be_privileged(server: &ApiServer) {
    for (flags, is_openshift) in [
        (&["--api-versions=security.openshift.io/v1"][..], true),
        (&["--api-versions=security.openshift.io/v1", "--set=openshift=false"], false),
        (&["--set=openshift=true"], true),
        (&[], false),
    ] {
        let text = Outcome::of(&mut server.helm("helm", &[&["template", "charts/laneway"], flags].concat())).await;
        let text = text.success();
        let has = ["securitycontextconstraints", "spc_t", "65532"].map(|word| text.contains(word));
        assert_eq!(has, [is_openshift, is_openshift, !is_openshift], "{flags:?}");
    }
    apply(server, json!({"openshift": true})).await;
    let labels = get(server, "csidriver/laneway.dev").await["metadata"]["labels"].take();
    assert_eq!(labels["security.openshift.io/csi-ephemeral-volume-profile"], "restricted");
}
