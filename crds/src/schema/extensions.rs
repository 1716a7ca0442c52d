//! The `x-kubernetes-*` extensions that the types put into their schemas.

use schemars::{Schema, SchemaGenerator, json_schema};
use serde_json::json;

/// Marks a list as one in which no two entries share `key`.
pub(crate) fn keyed_by(key: &'static str) -> impl FnMut(&mut Schema) {
    move |schema| {
        schema.insert("x-kubernetes-list-type".into(), json!("map"));
        schema.insert("x-kubernetes-list-map-keys".into(), json!([key]));
    }
}

pub(crate) fn immutable(schema: &mut Schema) {
    schema.insert(
        "x-kubernetes-validations".into(),
        json!([{"rule": "self == oldSelf", "message": "cannot be changed"}]),
    );
}

pub(crate) fn any_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}
