//! Tests that run Laneway's own programs on this machine, and need no cluster.

mod bench;
mod bodies;
mod bulk;
mod calls;
mod cli;
mod compatibility;
mod demo;
mod dev;
mod doctor;
mod gpu;
mod groups;
mod growth;
mod hostile;
mod in_band;
mod inspect;
mod lane_records;
mod limits;
mod local;
mod members;
mod messages;
mod ports;
mod ps;
mod reclaim;
mod recovery;
mod rig;
mod staged;
mod surface;
mod traffic;
mod weights;

/// The transport `job`, over Tcp: `trainers` pods that call one shard. `extra` is further fields of its spec.
fn job(trainers: u32, extra: &str) -> String {
    format!(
        "apiVersion: laneway.dev/v1alpha1
kind: Transport
metadata: {{name: job}}
spec:
  roles:
    - {{name: ps, selector: {{matchLabels: {{app: ps}}}}, replicas: 1}}
    - {{name: trainer, selector: {{matchLabels: {{app: trainer}}}}, replicas: {trainers}, connectsTo: [{{role: ps}}]}}
  fabric: {{providers: [Tcp]}}
  {extra}
"
    )
}
