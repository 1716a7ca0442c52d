use laneway_crds::{TransportSpec, manifest, resolve};
use serde_json::json;

use crate::{config, fixtures, transport, validate};

const ROLES: &str = "roles: [{name: a, selector: {}}]";

#[test]
fn each_bad_manifest_is_refused_with_the_word_in_its_first_line() {
    for (name, text) in fixtures("tests/manifests/bad") {
        let word = text.lines().next().unwrap().strip_prefix("# The refusal names: ").unwrap();
        let refusal = validate(&text).expect_err(&name);
        assert!(refusal.contains(word), "{name}: {refusal}");
    }
}

#[test]
fn a_refusal_gives_the_fields_path_and_what_would_do() {
    let settings = [
        ("slotPerLane: 4", "spec.slotPerLane: unknown field; did you mean slotsPerLane?"),
        ("fabric: {MTU: 1024}", "spec.fabric.MTU: unknown field; did you mean mtu?"),
        ("fabric: {devices: {vendor: x}}", "vendor: unknown field; the fields here are "),
        ("lanes: -1", "spec.lanes: -1 must be from 1 to 16"),
        ("lanes: 1.5", "spec.lanes: 1.5 must be a whole number"),
        ("lanes: '2'", "spec.lanes: \"2\" must be a whole number"),
        ("lanes: 16, slotsPerLane: 257", "spec.slotsPerLane: lanes x slotsPerLane is 4112"),
        ("responseSlotSize: 63", "spec.responseSlotSize: \"63\" must be a size from 64"),
        ("responseSlotSize: 65Mi", "spec.responseSlotSize"),
        ("requestTimeout: 30", "spec.requestTimeout: 30 must be a string"),
        ("requestTimeout: 0s", "spec.requestTimeout: \"0s\" must be a duration"),
        ("fabric: {providers: []}", "spec.fabric.providers: must not be empty"),
        ("fabric: {providers: [TCP]}", "spec.fabric.providers[0]: \"TCP\" must be one of Verbs, Tcp"),
        ("fabric: {providers: [Tcp, Tcp]}", "spec.fabric.providers[1]: duplicate value \"Tcp\""),
        ("fabric: {mtu: 1500}", "spec.fabric.mtu: 1500 must be one of 256, 512, 1024, 2048, 4096"),
        ("fabric: {trafficClass: 256}", "spec.fabric.trafficClass: 256 must be from 0 to 255"),
        ("fabric: {pkey: 0x8000}", "spec.fabric.pkey"),
        ("fabric: {devices: {subnets: [192.0.2.1]}}", "spec.fabric.devices.subnets[0]"),
    ];
    let roles = [
        ("", "spec.roles: is required"),
        ("roles: []", "spec.roles: must not be empty"),
        ("roles: [{name: a}]", "spec.roles[0].selector: is required"),
        ("roles: [{name: A.b, selector: {}}]", "spec.roles[0].name"),
        ("roles: [{name: a, selector: {}}, {name: a, selector: {}}]", "spec.roles[1]: duplicate name \"a\""),
        ("roles: [{name: a, selector: {matchLabels: {v: 1}}}]", "matchLabels.v: 1 must be a string: put it in quotes"),
        ("roles: [{name: a, selector: {matchExpressions: [{key: k, operator: In}]}}]", "matchExpressions[0].values"),
        ("roles: [{name: a, selector: {}, connectsTo: [a]}]", "spec.roles[0].connectsTo[0]: \"a\" must be a map"),
    ];
    let settings = settings.map(|(fields, refusal)| (format!("{ROLES}, {fields}"), refusal));
    for (fields, wanted) in settings.into_iter().chain(roles.map(|(fields, refusal)| (fields.into(), refusal))) {
        let refusal = validate(transport(&fields)).expect_err(&fields);
        assert!(refusal.contains(wanted), "{fields}: {refusal}");
    }
}

#[test]
fn a_slip_outside_the_spec_is_refused_and_not_skipped() {
    for (right, wrong, wanted) in [
        ("v1alpha1", "v1", "apiVersion"),
        ("laneway.dev", "laneway.io", "apiVersion"),
        ("Transport", "Transprot", "kind"),
        ("spec:", "specs:", "did you mean spec?"),
        ("name: t", "name: t, namspace: n", "did you mean namespace?"),
        ("name: t", "name: T_1", "metadata.name"),
        ("name: t", &format!("name: {}", "t".repeat(64)), "at most 63"),
        ("kind: Transport\n", "", "needs apiVersion and kind"),
        ("{name: t}", "{name: t", "not valid YAML"),
        ("name: t", "name: t, name: u", "duplicate"),
    ] {
        let refusal = validate(transport(ROLES).replace(right, wrong)).expect_err(wrong);
        assert!(refusal.contains(wanted), "{wrong}: {refusal}");
    }
    assert!(matches!(manifest::transports(b"\x80\x81"), Err(manifest::Error::Encoding)));
}

#[test]
fn resolve_enforces_the_limits_on_a_spec_that_came_from_no_manifest() {
    let spec = TransportSpec { roles: config("").roles, lanes: u32::MAX, ..TransportSpec::default() };
    assert_eq!(resolve(&spec).unwrap_err().field, "spec.lanes");
}

#[test]
fn every_form_that_kubectl_takes_or_prints_is_read() {
    let yaml = transport(ROLES);
    let object = json!(manifest::transports(yaml.as_bytes()).unwrap()[0]);
    let mut served = object.clone();
    served["metadata"] = json!({"name": "t", "uid": "u", "generation": 2, "creationTimestamp": "2026-01-02T03:04:05Z"});
    served["status"] = json!({"epoch": 3, "fromALaterVersion": true});
    let other = json!({"apiVersion": "example.com/v1", "kind": "Transport", "spec": 1});
    let list = json!({"apiVersion": "v1", "kind": "List", "items": [other, served], "metadata": {}});
    let utf16 = format!("\u{feff}{yaml}").encode_utf16().flat_map(u16::to_le_bytes).collect();

    let forms: [Vec<u8>; 7] = [
        format!("\u{feff}---\r\n{}", yaml.replace('\n', "\r\n")).into(),
        utf16,
        format!("{object:#}").replace("  ", "\t").into(),
        format!("{other}\n{object}").into(),
        list.to_string().into(),
        manifest::to_yaml(&list).unwrap().into(),
        transport(&format!("{ROLES}, lanes: 2.0, fabric: null")).into(),
    ];
    for form in forms {
        assert_eq!(validate(&form), Ok(config("")), "{}", String::from_utf8_lossy(&form));
    }
}

#[test]
fn anchors_and_chained_merges_are_applied() {
    let roles = "roles: [&a {name: a, selector: {}, replicas: 3}, &b {<<: *a, name: b}, {<<: *b, name: c}]";
    let config = validate(transport(roles)).unwrap();
    assert_eq!(config.role("c").unwrap().replicas, Some(3));
}

#[test]
fn a_manifest_without_transports_gives_none() {
    for text in ["", "# nothing\n", "---\n---\n", "apiVersion: laneway.dev/v1alpha1\nkind: FabricNode\n"] {
        assert_eq!(manifest::transports(text.as_bytes()).unwrap(), []);
    }
}

#[test]
fn a_slip_in_the_head_of_a_document_names_the_right_field() {
    for (right, wrong) in [("kind", "Kind"), ("apiVersion", "apiversion"), ("apiVersion", "apiVerison")] {
        let refusal = validate(transport(ROLES).replace(right, wrong)).unwrap_err();
        assert!(refusal.contains(&format!("{wrong}: unknown field; did you mean {right}?")), "{refusal}");
    }
}

#[test]
fn each_limit_has_its_own_refusal() {
    let roles: Vec<_> = (0..17).map(|index| format!("{{name: r{index}, selector: {{}}}}")).collect();
    let mesh = |connect| {
        transport(&format!(
            "roles: [{{name: a, selector: {{}}, replicas: 257, connectsTo: [{{role: a, connect: {connect}}}]}}]"
        ))
    };
    let aliases = format!("a: &a {}\nb: [{}]", "x".repeat(1 << 20), "*a,".repeat(200));
    for (text, words) in [
        (" ".repeat(manifest::MAX_BYTES + 1), "over 16 MiB"),
        ("[".repeat(1 << 20), "more than 100 levels"),
        ("- ".repeat(200), "more than 100 levels"),
        ("a: &a [*a]".into(), "more than 100 levels"),
        (aliases, "aliases spelled out"),
        (transport(&format!("roles: [{}]", roles.join(", "))), "has 17 entries and may have 16"),
        (mesh("Eager"), "32896 lane sets, and a Transport may have 32768"),
    ] {
        let refusal = validate(text).expect_err(words);
        assert!(refusal.contains(words), "{refusal}");
    }
    assert_eq!(validate(mesh("OnDemand")).unwrap().expected_lane_sets(), Some(32_896));
}
