//! The half of each provider that may block: from an [`Opening`] to a connection.

mod rendezvous;

use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpStream};
use std::sync::Arc;

use laneway_crds::{LaneStatus, Provider};
use laneway_dataplane::{Connection, tcp};
use laneway_engine::Fault;
use laneway_ipc::Region;
use tokio::sync::oneshot;

pub use self::rendezvous::Rendezvous;
use crate::lanes::Opening;
use crate::offload::Offload;

pub fn parse_gid(text: &str) -> Option<Ipv6Addr> {
    Some(match text.parse().ok()? {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    })
}

/// What one member's lanes are made with.
#[derive(Clone)]
pub struct Opener {
    pub listener: Option<tcp::Listener>,
    pub rendezvous: Rendezvous,
    #[cfg(feature = "verbs")]
    pub devices: laneway_dataplane::verbs::MemberDevices,
}

/// What passes between an attempt and its end while it runs.
pub struct Exchange<F> {
    /// Takes what to publish.
    pub opened: F,
    /// Gives end b's address to end a.
    pub answer: oneshot::Receiver<LaneStatus>,
}

fn incomplete(field: &str) -> Fault {
    Fault::transient(format!("the other end published no valid {field}"))
}

impl Opener {
    pub async fn open(
        &self,
        opening: Opening,
        region: Arc<Region>,
        exchange: Exchange<impl FnOnce(LaneStatus)>,
    ) -> Result<Offload<Connection>, Fault> {
        match opening.provider {
            Provider::Verbs => self.open_verbs(opening, region, exchange).await,
            Provider::Local => {
                Ok(Offload::new(Connection::Local(self.rendezvous.meet(region, opening.peer, exchange).await?)))
            }
            Provider::Tcp => {
                let stream = self.open_tcp(opening.peer, exchange).await?;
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
        _: Opening,
        _: Arc<Region>,
        _: Exchange<impl FnOnce(LaneStatus)>,
    ) -> Result<Offload<Connection>, Fault> {
        Err(Fault::permanent("this agent was built without the verbs feature"))
    }

    #[cfg(feature = "verbs")]
    async fn open_verbs(
        &self,
        opening: Opening,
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
                let gid = parse_gid(&peer.gid?)?;
                Some(QpAddress { lid: peer.lid.unwrap_or(0), gid, mtu: peer.mtu?, qpn: peer.qpn?, psn: peer.psn? })
            });
            let address = address.ok_or_else(|| incomplete("queue pair"))?;
            blocking(move || {
                opened.into_inner().connect(&address).map(|connection| Connection::Verbs(Box::new(connection)))
            })
            .await
        };

        let route = opening.route.ok_or_else(|| Fault::transient("no port was chosen"))?;
        let (devices, device, port) = (self.devices.clone(), route.device.clone(), route.port);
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
        if opening.peer.is_some() {
            let connection = connect(opened, opening.peer).await?;
            (exchange.opened)(address);
            Ok(connection)
        } else {
            (exchange.opened)(address);
            connect(opened, exchange.answer.await.ok()).await
        }
    }
}
