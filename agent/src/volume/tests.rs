use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use rustix::net::{self, AddressFamily, SocketAddrUnix};
use tempfile::TempDir;

use super::*;

struct Agent {
    root: TempDir,
    volumes: Volumes,
    connections: mpsc::Receiver<PodConnection>,
}

impl Agent {
    fn new() -> Self {
        Self::open(tempfile::tempdir().unwrap())
    }

    fn open(root: TempDir) -> Self {
        let (volumes, connections) =
            Volumes::open(&root.path().join("plugin"), DescriptorQuota::for_this_process()).unwrap();
        Self { root, volumes, connections }
    }

    fn restart(self) -> Self {
        drop(self.volumes);
        Self::open(self.root)
    }

    /// Longer than a socket address can be, as the kubelet's are.
    fn target(&self, name: &str) -> PathBuf {
        self.root.path().join("p".repeat(120)).join(name)
    }

    async fn publish(&self, name: &str) -> PathBuf {
        self.volumes.publish(self.target(name), pod(name)).await.unwrap();
        self.target(name)
    }

    fn records(&self) -> Vec<PathBuf> {
        fs::read_dir(self.root.path().join("plugin/volumes")).unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    async fn call(&mut self, target: &Path) -> PodConnection {
        let dir = fs::File::open(target).unwrap();
        let address = SocketAddrUnix::new(format!("/proc/self/fd/{}/{SOCKET_NAME}", dir.as_raw_fd())).unwrap();
        let socket = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
        net::connect(&socket, &address).unwrap();
        tokio::time::timeout(Duration::from_secs(30), self.connections.recv()).await.unwrap().unwrap()
    }
}

fn pod(name: &str) -> PodRef {
    PodRef { namespace: "ads".into(), name: name.into(), uid: format!("uid-{name}") }
}

#[tokio::test]
async fn a_connection_is_attributed_to_the_pod_whose_socket_it_used() {
    let mut agent = Agent::new();
    let a = agent.publish("a").await;
    let b = agent.publish("b").await;
    assert_eq!(agent.call(&b).await.pod, pod("b"));
    assert_eq!(agent.call(&a).await.pod, pod("a"));
}

#[tokio::test]
async fn any_user_may_connect_and_the_accepted_socket_cannot_block_or_leak() {
    let mut agent = Agent::new();
    let target = agent.publish("a").await;
    assert_eq!(target.metadata().unwrap().mode() & 0o777, 0o755);
    assert_eq!(target.join(SOCKET_NAME).metadata().unwrap().mode() & 0o777, 0o666);

    let socket = agent.call(&target).await.socket;
    assert!(rustix::fs::fcntl_getfl(&socket).unwrap().contains(rustix::fs::OFlags::NONBLOCK));
    assert!(rustix::io::fcntl_getfd(&socket).unwrap().contains(rustix::io::FdFlags::CLOEXEC));
}

#[tokio::test]
async fn publishing_again_keeps_the_socket_and_mends_a_missing_one() {
    let mut agent = Agent::new();
    let target = agent.publish("a").await;
    let inode = || target.join(SOCKET_NAME).metadata().unwrap().ino();
    let first = inode();
    agent.publish("a").await;
    assert_eq!(inode(), first);

    fs::remove_file(target.join(SOCKET_NAME)).unwrap();
    agent.publish("a").await;
    assert_eq!(agent.call(&target).await.pod, pod("a"));
    assert_eq!(agent.records().len(), 1);
}

#[tokio::test]
async fn a_target_belongs_to_the_pod_that_it_was_last_published_for() {
    let mut agent = Agent::new();
    let target = agent.publish("a").await;
    agent.volumes.publish(target.clone(), pod("b")).await.unwrap();
    assert_eq!(agent.call(&target).await.pod, pod("b"));
    assert_eq!(agent.restart().call(&target).await.pod, pod("b"));
}

#[tokio::test]
async fn unpublishing_leaves_nothing_and_may_be_repeated() {
    let agent = Agent::new();
    let target = agent.publish("a").await;
    fs::write(target.join("left-by-the-pod"), "").unwrap();
    for _ in 0..2 {
        agent.volumes.unpublish(target.clone()).await.unwrap();
        assert!(!target.exists());
        assert!(agent.records().is_empty());
    }
}

#[tokio::test]
async fn unpublishing_spares_a_directory_that_never_was_a_volume() {
    let agent = Agent::new();
    let target = agent.target("other");
    fs::create_dir_all(target.join("data")).unwrap();
    assert!(agent.volumes.unpublish(target.clone()).await.is_err());
    assert!(target.join("data").exists());
}

#[tokio::test]
async fn sockets_come_back_after_a_restart() {
    let agent = Agent::new();
    let target = agent.publish("a").await;
    assert_eq!(agent.restart().call(&target).await.pod, pod("a"));
}

#[tokio::test]
async fn an_unreadable_record_costs_only_its_own_volume() {
    for content in [r#"{"version": 1, "vol"#, "", r#"{"version": 2, "volume": []}"#] {
        let agent = Agent::new();
        let damaged = agent.publish("a").await;
        fs::write(&agent.records()[0], content).unwrap();
        let sound = agent.publish("b").await;

        let mut agent = agent.restart();
        assert_eq!(agent.call(&sound).await.pod, pod("b"));
        agent.volumes.unpublish(damaged.clone()).await.unwrap();
        assert!(!damaged.exists());
        assert_eq!(agent.records().len(), 1);
    }
}

#[tokio::test]
async fn a_version_1_record_is_read_even_with_fields_added_later() {
    let agent = Agent::new();
    let target = agent.publish("a").await;
    let record = serde_json::json!({
        "version": 1,
        "volume": {"target": target, "pod": {"namespace": "ads", "name": "b", "uid": "uid-b"}, "later": true},
    });
    fs::write(&agent.records()[0], record.to_string()).unwrap();
    assert_eq!(agent.restart().call(&target).await.pod, pod("b"));
}

#[tokio::test]
async fn the_record_of_a_vanished_target_is_dropped() {
    let agent = Agent::new();
    fs::remove_dir_all(agent.publish("a").await).unwrap();
    let target = agent.publish("b").await;
    assert_eq!(agent.records().len(), 1);

    fs::remove_dir_all(&target).unwrap();
    assert!(agent.restart().records().is_empty());
}
