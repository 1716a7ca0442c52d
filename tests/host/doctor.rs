//! `laneway doctor` on the recorded nodes of crds/tests/ports, each laid out as sysfs.

use std::net::IpAddr;
use std::path::Path;

use laneway_tests::{Outcome, binary, command, repository};
use serde_json::{Value, json};

fn lay_out(sysfs: &Path, port: &Value) {
    let text = |field: &str, default: &str| port[field].as_str().unwrap_or(default).to_owned();
    let dir =
        sysfs.join(format!("class/infiniband/{}/ports/{}", text("device", ""), port["port"].as_u64().unwrap_or(1)));
    let put = |name: &str, text: &str| {
        std::fs::create_dir_all(dir.join(name).parent().unwrap()).unwrap();
        std::fs::write(dir.join(name), text).unwrap();
    };
    put("state", &format!("0: {}", text("state", "ACTIVE")));
    put("link_layer", &text("link", "Ethernet"));
    put("lid", "0x1c");
    for (index, gid) in port["gids"].as_object().unwrap() {
        let address = match gid[0].as_str().unwrap().parse().unwrap() {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        put(&format!("gids/{index}"), &address.to_string());
        put(&format!("gid_attrs/types/{index}"), if gid[1] == "v2" { "RoCE v2" } else { "IB/RoCE v1" });
        put(&format!("gid_attrs/ndevs/{index}"), gid[2].as_str().unwrap_or_default());
    }
}

#[tokio::test]
async fn each_recorded_node_gets_the_expected_gids() {
    for entry in std::fs::read_dir(repository("crds/tests/ports")).unwrap() {
        let case: Value = serde_json::from_slice(&std::fs::read(entry.unwrap().path()).unwrap()).unwrap();
        let (sysfs, ports) = (tempfile::tempdir().unwrap(), case["ports"].as_array().unwrap());
        ports.iter().for_each(|port| lay_out(sysfs.path(), port));
        let (manifest, fabric) = (sysfs.path().join("job.yaml"), case.get("fabric").cloned().unwrap_or(json!({})));
        std::fs::write(&manifest, crate::job(1, "").replace("{providers: [Tcp]}", &fabric.to_string())).unwrap();

        let mut doctor = command(binary("laneway"));
        let found = Outcome::of(doctor.args(["doctor", "-ojson", "-f"]).arg(manifest).arg("--sysfs").arg(sysfs.path()))
            .await
            .json();
        for port in ports {
            let is_it =
                |it: &&Value| it["device"] == port["device"] && it["port"] == port["port"].as_u64().unwrap_or(1);
            let chosen = found["ports"].as_array().unwrap().iter().find(is_it).unwrap();
            assert_eq!(
                (&chosen["gidIndex"], &chosen["usable"]),
                (&port["expect"], &json!(!port["expect"].is_null())),
                "{chosen}"
            );
        }
    }
}

#[tokio::test]
async fn a_node_without_a_usable_port_fails_with_the_cause_and_names_a_low_memlock_limit() {
    let sysfs = tempfile::tempdir().unwrap();
    let doctor = async || {
        let mut doctor = command("prlimit");
        doctor.arg("--memlock=65536:65536");
        if rustix::process::geteuid().is_root() {
            doctor.args(["setpriv", "--bounding-set=-ipc_lock"]);
        }
        Outcome::of(doctor.arg(binary("laneway")).args(["doctor", "--sysfs"]).arg(sysfs.path())).await
    };
    doctor().await.refused("load its driver");
    lay_out(sysfs.path(), &json!({"device": "mlx5_0", "state": "DOWN", "gids": {}}));
    doctor().await.refused("mlx5_0/1: the port is DOWN");
    doctor().await.refused("may lock 64 KiB");
}
