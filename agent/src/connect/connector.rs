//! The half of each provider that may block: from an [`OpenRequest`] to a connection.

use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;

use laneway_crds::{LaneStatus, Provider};
use laneway_dataplane::{Connection, tcp};
use laneway_engine::Fault;
use laneway_ipc::Region;

use super::exchange::Exchange;
use super::offload::Offload;
use super::rendezvous::Rendezvous;
use crate::cm::OpenRequest;

/// What one member's lanes are made with.
#[derive(Clone)]
pub struct Connector {
    pub listener: Option<tcp::Listener>,
    pub rendezvous: Rendezvous,
    #[cfg(feature = "verbs")]
    pub devices: laneway_dataplane::verbs::MemberDevices,
}

fn incomplete(field: &str) -> Fault {
    Fault::transient(format!("the other end published no valid {field}"))
}

impl Connector {
    pub async fn open(
        &self,
        request: OpenRequest,
        region: Arc<Region>,
        exchange: Exchange<impl FnOnce(LaneStatus)>,
    ) -> Result<Offload<Connection>, Fault> {
        match request.provider {
            Provider::Verbs => self.open_verbs(request, region, exchange).await,
            Provider::Local => {
                Ok(Offload::new(Connection::Local(self.rendezvous.meet(region, request.peer, exchange).await?)))
            }
            Provider::Tcp => {
                let stream = self.open_tcp(request.peer, exchange).await?;
                let connection = tcp::Connection::new(stream, region);
                let connection =
                    connection.map_err(|error| Fault::transient(format!("the connection broke: {error}")))?;
                Ok(Offload::new(Connection::Tcp(Box::new(connection))))
            }
        }
    }

    async fn open_tcp(
        &self,
        peer: Option<LaneStatus>,
        exchange: Exchange<impl FnOnce(LaneStatus)>,
    ) -> Result<TcpStream, Fault> {
        let Some(peer) = peer else {
            let secret =
                tcp::Secret::new().map_err(|error| Fault::transient(format!("cannot make a secret: {error}")))?;
            (exchange.opened)(LaneStatus { secret_hash: Some(secret.hash()), ..LaneStatus::default() });
            let address = exchange.answer.await.ok().and_then(|peer| peer.address?.parse::<SocketAddr>().ok());
            return tcp::dial(address.ok_or_else(|| incomplete("address"))?, secret).await;
        };
        let listener =
            self.listener.as_ref().ok_or_else(|| Fault::permanent("this agent was started without --tcp-address"))?;
        let stream = listener.expect(peer.secret_hash.ok_or_else(|| incomplete("secretHash"))?);
        (exchange.opened)(LaneStatus { address: Some(listener.address().to_string()), ..LaneStatus::default() });
        stream.await
    }

    #[cfg(not(feature = "verbs"))]
    async fn open_verbs(
        &self,
        _: OpenRequest,
        _: Arc<Region>,
        _: Exchange<impl FnOnce(LaneStatus)>,
    ) -> Result<Offload<Connection>, Fault> {
        Err(Fault::permanent("this agent was built without the verbs feature"))
    }

    #[cfg(feature = "verbs")]
    async fn open_verbs(
        &self,
        request: OpenRequest,
        region: Arc<Region>,
        exchange: Exchange<impl FnOnce(LaneStatus)>,
    ) -> Result<Offload<Connection>, Fault> {
        use laneway_dataplane::route::QpAddress;
        use laneway_dataplane::verbs::UnconnectedQp;

        async fn blocking<T: Send + 'static>(
            work: impl FnOnce() -> Result<T, Fault> + Send + 'static,
        ) -> Result<Offload<T>, Fault> {
            tokio::task::spawn_blocking(|| work().map(Offload::new))
                .await
                .map_err(|error| Fault::transient(error.to_string()))?
        }
        let connect = async |opened: Offload<UnconnectedQp>, peer: Option<LaneStatus>| {
            let address = peer.and_then(|peer| {
                let gid = laneway_crds::select::parse_gid(&peer.gid?)?;
                Some(QpAddress { lid: peer.lid.unwrap_or(0), gid, mtu: peer.mtu?, qpn: peer.qpn?, psn: peer.psn? })
            });
            let address = address.ok_or_else(|| incomplete("queue pair"))?;
            blocking(move || {
                opened.into_inner().connect(&address).map(|connection| Connection::Verbs(Box::new(connection)))
            })
            .await
        };

        let route = request.route.ok_or_else(|| Fault::transient("no port was chosen"))?;
        let devices = self.devices.clone();
        let device = route.device.clone();
        let port = route.port;
        let opened = blocking(move || devices.open(&region, &route)).await?;
        let QpAddress { lid, gid, mtu, qpn, psn } = opened.address();
        let address = LaneStatus {
            device: Some(device),
            port: Some(port),
            lid: Some(lid).filter(|&lid| lid != 0),
            gid: Some(gid.to_string()),
            mtu: Some(mtu),
            qpn: Some(qpn),
            psn: Some(psn),
            ..LaneStatus::default()
        };
        if request.peer.is_some() {
            let connection = connect(opened, request.peer).await?;
            (exchange.opened)(address);
            Ok(connection)
        } else {
            (exchange.opened)(address);
            connect(opened, exchange.answer.await.ok()).await
        }
    }
}
