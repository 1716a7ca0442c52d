//! What an API server does to an object before it stores it: prune and default.

use serde_json::Value;

/// Drops the fields that `schema` does not know and the nulls that it does not allow, then fills in defaults.
pub fn conform(value: &mut Value, schema: &Value) {
    if schema["x-kubernetes-preserve-unknown-fields"] == true {
        return;
    }
    match value {
        Value::Array(items) => {
            for item in items {
                conform(item, &schema["items"]);
            }
        }
        Value::Object(fields) => {
            let schema_of = |name: &str| schema["properties"].get(name).or(schema.get("additionalProperties"));
            fields.retain(|name, field| schema_of(name).is_some_and(|of| !field.is_null() || of["nullable"] == true));
            for (name, property) in schema["properties"].as_object().into_iter().flatten() {
                if let Some(default) = property.get("default") {
                    fields.entry(name).or_insert_with(|| default.clone());
                }
            }
            for (name, field) in fields {
                if let Some(schema) = schema_of(name) {
                    conform(field, schema);
                }
            }
        }
        _ => {}
    }
}
