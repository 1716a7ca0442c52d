use std::collections::HashMap;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tonic::Code;
use tonic::transport::{Channel, Endpoint};

use super::proto::identity_client::IdentityClient;
use super::proto::node_client::NodeClient;
use super::proto::registration::InfoRequest;
use super::proto::registration::registration_client::RegistrationClient;
use super::*;

const PATIENCE: Duration = Duration::from_secs(30);

struct Kubelet {
    _root: TempDir,
    /// Longer than a socket address can be.
    dir: PathBuf,
}

impl Kubelet {
    async fn with_agent() -> Self {
        let root = tempfile::tempdir().unwrap();
        let kubelet = Self { dir: root.path().join("k".repeat(120)), _root: root };
        let dir = kubelet.dir.clone();
        let (volumes, _) =
            Volumes::open(&plugin_dir(&dir), crate::limits::DescriptorQuota::for_this_process()).unwrap();
        tokio::spawn(async move { serve(&dir, "node-7", volumes).await.unwrap() });
        appears(&kubelet.registration_socket()).await;
        kubelet
    }

    fn registration_socket(&self) -> PathBuf {
        self.dir.join(REGISTRY_DIR).join(REGISTRATION_SOCKET_NAME)
    }

    /// Finds the driver the way the kubelet does.
    async fn register(&self) -> Channel {
        let mut registration = RegistrationClient::new(dial(&self.registration_socket()).await);
        let info = registration.get_info(InfoRequest {}).await.unwrap().into_inner();
        assert_eq!((info.r#type.as_str(), info.name.as_str()), ("CSIPlugin", "laneway.dev"));
        dial(Path::new(&info.endpoint)).await
    }

    fn publish_request(&self) -> proto::NodePublishVolumeRequest {
        let context = [(POD_NAMESPACE_KEY, "ads"), (POD_NAME_KEY, "ps-0"), (POD_UID_KEY, "1234")];
        proto::NodePublishVolumeRequest {
            volume_id: "csi-1".into(),
            target_path: self.dir.join("pods/1234/mount").display().to_string(),
            volume_context: HashMap::from(context.map(|(key, value)| (key.into(), value.into()))),
        }
    }
}

async fn appears(path: &Path) {
    let mut ticks = tokio::time::interval(Duration::from_millis(5));
    let wait = async {
        while !path.exists() {
            ticks.tick().await;
        }
    };
    tokio::time::timeout(PATIENCE, wait).await.unwrap();
}

/// A short name for `path`, good while the file is open.
fn shorten(path: &Path) -> (File, String) {
    let dir = File::open(path.parent().unwrap()).unwrap();
    let short = format!("/proc/self/fd/{}/{}", dir.as_raw_fd(), path.file_name().unwrap().display());
    (dir, short)
}

async fn dial(path: &Path) -> Channel {
    let (_dir, short) = shorten(path);
    Endpoint::from_shared(format!("unix:{short}")).unwrap().connect().await.unwrap()
}

#[tokio::test]
async fn registration_leads_to_a_driver_that_names_itself_and_its_node() {
    let kubelet = Kubelet::with_agent().await;
    let channel = kubelet.register().await;
    let plugin = IdentityClient::new(channel.clone()).get_plugin_info(proto::GetPluginInfoRequest {}).await.unwrap();
    assert_eq!(plugin.into_inner().name, "laneway.dev");
    let node = NodeClient::new(channel).node_get_info(proto::NodeGetInfoRequest {}).await.unwrap();
    assert_eq!(node.into_inner().node_id, "node-7");
    assert_eq!(plugin_dir(&kubelet.dir).join(SOCKET_NAME).metadata().unwrap().mode() & 0o777, 0o600);
}

#[tokio::test]
async fn a_request_whose_authority_is_the_sockets_path_is_answered() {
    fn frame(kind: u8, flags: u8, stream: u8, payload: &[u8]) -> Vec<u8> {
        [&[0, 0, u8::try_from(payload.len()).unwrap(), kind, flags, 0, 0, 0, stream], payload].concat()
    }
    fn literal(name_index: u8, value: &str) -> Vec<u8> {
        [&[0x40 | name_index, u8::try_from(value.len()).unwrap()], value.as_bytes()].concat()
    }
    let data = 0;
    let headers = 1;
    let reset = 3;
    let settings = 4;
    let block = [
        vec![0x83, 0x86], // POST, http
        literal(4, "/pluginregistration.Registration/GetInfo"),
        literal(1, "%2Fvar%2Flib%2Fkubelet%2Fplugins_registry%2Flaneway.dev-reg.sock"),
        literal(31, "application/grpc"),
    ];
    let request = [
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec(),
        frame(settings, 0, 0, &[]),
        frame(headers, 0x04, 1, &block.concat()),
        frame(data, 0x01, 1, &[0; 5]),
    ];

    let kubelet = Kubelet::with_agent().await;
    let (_dir, short) = shorten(&kubelet.registration_socket());
    let mut socket = UnixStream::connect(short).await.unwrap();
    socket.write_all(&request.concat()).await.unwrap();
    let answer = async {
        loop {
            let mut header = [0; 9];
            socket.read_exact(&mut header).await.unwrap();
            let mut payload = vec![0; usize::from(u16::from_be_bytes([header[1], header[2]]))];
            socket.read_exact(&mut payload).await.unwrap();
            assert_ne!(header[3], reset, "the server refused the request");
            if header[3] == data {
                return payload;
            }
        }
    };
    let answer = tokio::time::timeout(PATIENCE, answer).await.unwrap();
    assert!(String::from_utf8_lossy(&answer).contains("CSIPlugin"));
}

#[tokio::test]
async fn sockets_that_are_removed_come_back() {
    let kubelet = Kubelet::with_agent().await;
    let driver_socket = plugin_dir(&kubelet.dir).join(SOCKET_NAME);
    std::fs::remove_dir_all(kubelet.dir.join(REGISTRY_DIR)).unwrap();
    std::fs::remove_file(&driver_socket).unwrap();
    appears(&kubelet.registration_socket()).await;
    appears(&driver_socket).await;
    assert!(IdentityClient::new(kubelet.register().await).probe(proto::ProbeRequest {}).await.is_ok());
}

#[tokio::test]
async fn publish_and_unpublish_may_each_be_repeated() {
    let kubelet = Kubelet::with_agent().await;
    let mut node = NodeClient::new(kubelet.register().await);
    let publish = kubelet.publish_request();
    let target = PathBuf::from(&publish.target_path);
    for _ in 0..2 {
        node.node_publish_volume(publish.clone()).await.unwrap();
        assert!(target.join("agent.sock").exists());
    }
    let unpublish =
        proto::NodeUnpublishVolumeRequest { volume_id: publish.volume_id, target_path: publish.target_path };
    for _ in 0..2 {
        node.node_unpublish_volume(unpublish.clone()).await.unwrap();
        assert!(!target.exists());
    }
}

#[tokio::test]
async fn an_incomplete_request_is_refused_by_the_name_of_what_it_lacks() {
    let kubelet = Kubelet::with_agent().await;
    let mut node = NodeClient::new(kubelet.register().await);
    let good = || kubelet.publish_request();
    for (request, word) in [
        (proto::NodePublishVolumeRequest { volume_id: String::new(), ..good() }, "volume_id"),
        (proto::NodePublishVolumeRequest { target_path: "mount".into(), ..good() }, "target_path"),
        (proto::NodePublishVolumeRequest { volume_context: HashMap::new(), ..good() }, "podInfoOnMount"),
    ] {
        let refusal = node.node_publish_volume(request).await.unwrap_err();
        assert_eq!(refusal.code(), Code::InvalidArgument);
        assert!(refusal.message().contains(word), "{refusal}");
    }
}
