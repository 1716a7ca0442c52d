//! A transfer whose length does not fit 32 bits. It needs 11 GiB of memory.

use laneway::Access;
use laneway_tests::dev::Dev;

const LEN: usize = (5 << 30) + 4;
const MANIFEST: &str = "apiVersion: laneway.dev/v1alpha1
kind: Transport
metadata: {name: huge}
spec:
  roles: [{name: w, selector: {matchLabels: {app: w}}, replicas: 2, connectsTo: [{role: w}]}]
  requestTimeout: 10m
  fabric: {providers: [Tcp]}
";

#[tokio::test]
async fn five_gibibytes_and_four_bytes_cross_tcp_in_one_operation() {
    let dev = Dev::start(MANIFEST).await;
    let join = async |pod| laneway::join("huge").socket(dev.socket(pod)).local_rank(0).await.unwrap();
    let (owner, reader) = tokio::join!(join("w-0"), join("w-1"));
    reader.peer("w", 0).await.unwrap();

    // Each stretch starts with its own number, and their length divides no power of two.
    let (mut source, mut stretch) = (owner.alloc(LEN).unwrap(), vec![0; 65_521]);
    fastrand::fill(&mut stretch);
    for (number, place) in source.get_mut().unwrap().chunks_mut(stretch.len()).enumerate() {
        stretch[..8].copy_from_slice(&(number as u64).to_le_bytes());
        place.copy_from_slice(&stretch[..place.len()]);
    }
    let export = owner.export(source, Access::READ).unwrap();
    let copy = reader.read(export.handle(), reader.alloc(LEN).unwrap(), 0).await.unwrap();
    assert!(copy.len() == LEN && *copy == **export.memory());

    for node in 0..2 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", dev.agent_pid(node).as_raw_pid())).unwrap();
        let heap = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.strip_suffix("kB"));
        assert!(heap.unwrap().trim().parse::<u64>().unwrap() < 64 << 10, "the agent's own memory has grown: {status}");
    }
}
