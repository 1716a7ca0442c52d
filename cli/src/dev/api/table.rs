//! The `Table` that `kubectl get` asks for, made from a CRD's printer columns.

use jsonpath_rust::JsonPath;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceColumnDefinition as Column;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::kind::Kind;

pub fn table<'a>(kind: &Kind, objects: impl IntoIterator<Item = &'a Value>, resource_version: &Value) -> Value {
    let mut columns = vec![json!({"name": "Name", "type": "string", "format": "name"})];
    columns.extend(kind.columns.iter().map(|column| json!(column)));
    let row = |object: &Value| {
        let mut cells = vec![object["metadata"]["name"].clone()];
        cells.extend(kind.columns.iter().map(|column| cell(column, object).unwrap_or_default()));
        json!({"cells": cells, "object": object})
    };
    json!({
        "apiVersion": "meta.k8s.io/v1",
        "kind": "Table",
        "metadata": {"resourceVersion": resource_version},
        "columnDefinitions": columns,
        "rows": objects.into_iter().map(row).collect::<Vec<_>>(),
    })
}

fn cell(column: &Column, object: &Value) -> Option<Value> {
    let value = *object.query(&format!("${}", column.json_path)).ok()?.first()?;
    Some(match column.type_.as_str() {
        "date" => age(value.as_str()?.parse().ok()?).into(),
        "string" if !value.is_string() => value.to_string().into(),
        _ => value.clone(),
    })
}

/// The time since `then`, in its largest fitting unit.
fn age(then: Timestamp) -> String {
    match (Timestamp::now().as_second() - then.as_second()).max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7_200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3_600),
        seconds => format!("{}d", seconds / 86_400),
    }
}
