//! The discovery documents from which kubectl learns kinds and short names.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::kind::Kind;

pub fn core_versions() -> Value {
    json!({"kind": "APIVersions", "versions": ["v1"], "serverAddressByClientCIDRs": []})
}

pub fn groups(kinds: &[Kind]) -> Value {
    let named: BTreeSet<_> = kinds.iter().map(|kind| (&kind.group, &kind.version)).collect();
    let groups = named.into_iter().filter(|(group, _)| !group.is_empty()).map(|(group, version)| {
        let version = json!({"groupVersion": format!("{group}/{version}"), "version": version});
        json!({"name": group, "versions": [version], "preferredVersion": version})
    });
    json!({"apiVersion": "v1", "kind": "APIGroupList", "groups": groups.collect::<Vec<_>>()})
}

pub fn resources(kinds: &[Kind], api_version: &str) -> Option<Value> {
    let describe = |kind: &Kind| {
        json!({
            "name": kind.plural,
            "singularName": kind.name.to_lowercase(),
            "kind": kind.name,
            "namespaced": kind.namespaced,
            "shortNames": kind.short_names,
            "categories": kind.categories,
            "verbs": ["create", "delete", "get", "list", "patch", "update", "watch"],
        })
    };
    let resources: Vec<_> = kinds.iter().filter(|kind| kind.api_version() == api_version).map(describe).collect();
    let list =
        json!({"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": api_version, "resources": resources});
    (!resources.is_empty()).then_some(list)
}
