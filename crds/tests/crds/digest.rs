use crate::{config, fixtures, validate};

fn digests(fields: &str) -> (String, String) {
    let config = config(fields);
    (config.config_digest(), config.fabric_digest())
}

/// Agents of different versions compare digests. These values come from sha256sum over the documented form.
#[test]
fn digests_never_change() {
    let (config, fabric) = digests("");
    assert_eq!(config, "8f72c49f31ad9873d26d46741715af2b3709e5f10630b8986a1605f72ffe40d7");
    assert_eq!(fabric, "5dfd433bf0c22da9ef5d9bf8c719eb6212dbb9e876eec1aa51816bf60534c15d");

    let (config, fabric) = digests(
        "lanes: 4, slotsPerLane: 16, requestSlotSize: 1Ki, responseSlotSize: 1Mi,
         fabric: {providers: [Verbs, Tcp], mode: RoCEv2, devices: {subnets: ['2001:db8::/32', 192.0.2.0/24]}, mtu: 1024,
         trafficClass: 106, serviceLevel: 3, hopLimit: 8, flowLabel: 9, pkey: 0x8002, ackTimeout: 12, retryCount: 5}",
    );
    assert_eq!(config, "fbd5ecbc545572556e02ceaf9d756aa56401e47e17c06eb8dd8121bec8f18485");
    assert_eq!(fabric, "0679abb5452548363e0df597c7ed96694b07b96765ec4f3a26ec05edd8121a6e");
}

#[test]
fn the_good_manifests_share_their_digests() {
    for (name, text) in fixtures("tests/manifests/good") {
        let config = validate(text).unwrap();
        assert_eq!((config.config_digest(), config.fabric_digest()), digests("fabric: {providers: [Tcp]}"), "{name}");
    }
}

#[test]
fn defaults_timeouts_and_a_nodes_own_facts_change_no_digest() {
    for fields in [
        "requestTimeout: 5m",
        "requestSlotSize: '16384', fabric: {hopLimit: 64, rails: Nearest, devices: {}}",
        "fabric: {devices: {names: [mlx5_0], interfaces: [eth2], pciAddresses: ['0000:01:00.0']}}",
    ] {
        assert_eq!(digests(fields), digests(""), "{fields}");
    }
}

#[test]
fn the_order_of_providers_counts_and_the_spelling_of_subnets_does_not() {
    assert_ne!(digests("fabric: {providers: [Tcp, Verbs]}"), digests("fabric: {providers: [Verbs, Tcp]}"));
    assert_eq!(
        digests("fabric: {devices: {subnets: [192.0.2.7/24, 10.0.0.0/8]}}"),
        digests("fabric: {devices: {subnets: [10.0.0.0/8, 192.0.2.0/24, 10.0.0.0/8]}}")
    );
}
