use laneway_crds::{crds, manifest};

use crate::{fixtures, repository};

const DIRECTORY: &str = "charts/laneway/crd-files";
const REGENERATE: &str = "UPDATE_CRDS=1 cargo test --release -p laneway-crds generated";

#[test]
fn the_charts_crd_files_are_current() {
    for crd in crds() {
        let path = repository(DIRECTORY).join(format!("{}.yaml", crd.spec.names.plural));
        let wanted = format!("# Generated from crds/src by: {REGENERATE}\n{}", manifest::to_yaml(&crd).unwrap());
        if std::env::var_os("UPDATE_CRDS").is_some() {
            std::fs::write(&path, &wanted).unwrap();
        }
        let found = std::fs::read_to_string(&path).unwrap_or_default();
        assert!(found == wanted, "{} is out of date. Run: {REGENERATE}", path.display());
    }
    assert_eq!(fixtures(DIRECTORY).len(), crds().len(), "{DIRECTORY} holds a file that is not generated");
}

#[test]
fn every_field_is_described_and_every_list_and_string_is_bounded() {
    fn walk(path: &str, schema: &serde_json::Value) {
        match schema["type"].as_str() {
            Some("array") => assert!(schema["maxItems"].is_u64(), "{path} has no maxItems"),
            Some("string") => {
                assert!(
                    ["maxLength", "enum", "format"].iter().any(|key| schema.get(key).is_some()),
                    "{path} is unbounded"
                );
            }
            _ => {}
        }
        // A Condition's schema is Kubernetes's own.
        if let Some(items) = schema.get("items").filter(|_| !path.ends_with(".conditions")) {
            walk(path, items);
        }
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            assert!(field["description"].is_string(), "{path}.{name} has no description");
            walk(&format!("{path}.{name}"), field);
        }
    }
    for crd in crds() {
        walk(&crd.spec.names.kind, &serde_json::json!(crd)["spec"]["versions"][0]["schema"]["openAPIV3Schema"]);
    }
}
