//! The fields of the CRDs and the values of the chart, as their schemas give them.

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::builds::Build;

pub fn list_crds(build: &Build) -> Vec<String> {
    let mut lines = Vec::new();
    for entry in fs::read_dir(build.source.join("charts/laneway/crd-files")).expect("the CRDs") {
        let crd = read(&entry.expect("a CRD").path());
        let spec = &crd["spec"];
        let kind = text(&spec["names"]["kind"]);
        lines.push(format!("{kind} is {} and {}", text(&crd["metadata"]["name"]), text(&spec["scope"])));
        lines.extend(each(&spec["names"]["shortNames"]).map(|name| format!("{kind} is also {}", text(name))));
        for version in each(&spec["versions"]).filter(|version| version["served"] == true) {
            let path = format!("{kind}/{}", text(&version["name"]));
            let columns = each(&version["additionalPrinterColumns"]);
            lines.extend(columns.map(|column| format!("{path} has the column {}", text(&column["name"]))));
            describe(&path, &version["schema"]["openAPIV3Schema"], &crd, &mut lines);
        }
    }
    lines
}

pub fn list_chart_values(build: &Build) -> Vec<String> {
    let schema = read(&build.source.join("charts/laneway/values.schema.json"));
    let mut lines = Vec::new();
    describe("values", &schema, &schema, &mut lines);
    list_defaults("values", &read(&build.source.join("charts/laneway/values.yaml")), &mut lines);
    lines
}

/// `document` is what a `$ref` points into.
fn describe(path: &str, schema: &Value, document: &Value, lines: &mut Vec<String>) {
    if let Some(reference) = schema["$ref"].as_str() {
        let target = document.pointer(reference.trim_start_matches('#')).expect("a definition");
        return describe(path, target, document, lines);
    }
    lines.push(path.into());
    lines.extend(each(&schema["type"]).map(|kind| format!("{path} may be of type {}", text(kind))));
    lines.extend(each(&schema["enum"]).map(|choice| format!("{path} may be {choice}")));
    // An object's default may gain fields, and those that it has are described below.
    if let Some(default) = schema.get("default").filter(|default| !default.is_object()) {
        lines.push(format!("{path} defaults to {default}"));
    }
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let path = format!("{path}.{name}");
        if !each(&schema["required"]).any(|required| required == name) {
            lines.push(format!("{path} is optional"));
        }
        describe(&path, field, document, lines);
    }
    for (keyword, suffix) in [("items", "[]"), ("additionalProperties", ".*")] {
        if schema[keyword].is_object() {
            describe(&format!("{path}{suffix}"), &schema[keyword], document, lines);
        }
    }
}

fn list_defaults(path: &str, values: &Value, lines: &mut Vec<String>) {
    for (name, value) in values.as_object().into_iter().flatten() {
        lines.push(format!("{path}.{name} has a default"));
        list_defaults(&format!("{path}.{name}"), value, lines);
    }
}

fn read(path: &Path) -> Value {
    serde_yaml::from_str(&fs::read_to_string(path).expect("a file of the chart")).expect("YAML or JSON")
}

/// The items of a list, or else the value itself if there is one.
fn each(value: &Value) -> impl Iterator<Item = &Value> {
    let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    items.iter().filter(|item| !item.is_null())
}

fn text(value: &Value) -> &str {
    value.as_str().expect("a string")
}
