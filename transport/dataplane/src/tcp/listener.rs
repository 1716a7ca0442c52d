//! Makes a lane's TCP connection: one agent dials, and the other's [`Listener`] accepts.
//!
//! The dialling end publishes the hash of a one-time secret, and presents the
//! secret. So the port admits only the agent that the `LaneSet` names, and whoever
//! can read that object learns nothing that opens it.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use laneway_engine::Fault;
use rustix::rand::{GetRandomFlags, getrandom};
use sha2::{Digest, Sha256};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpSocket;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::sync::lock;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// Connections that have yet to present a secret. One more drops the oldest, so slow ones shut nobody out.
const MAX_UNAUTHENTICATED: usize = if cfg!(test) { 8 } else { 1024 };

pub struct Secret([u8; 32]);

impl Secret {
    pub fn new() -> io::Result<Self> {
        let mut bytes = [0; 32];
        rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
        Ok(Self(bytes))
    }

    pub fn hash(&self) -> String {
        Sha256::digest(self.0).iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

pub async fn dial(address: SocketAddr, secret: Secret) -> Result<TcpStream, Fault> {
    let connect = async {
        let mut stream = tokio::net::TcpStream::connect(address).await?;
        stream.write_all(&secret.0).await?;
        stream.into_std()
    };
    let result = timeout(HANDSHAKE_TIMEOUT, connect).await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
    result.map_err(|error| {
        Fault::transient(format!("cannot connect to the agent at {address}: {error}; is that port open between nodes?"))
    })
}

type Expected = Mutex<HashMap<String, oneshot::Sender<TcpStream>>>;

/// An agent's one listening port.
#[derive(Clone)]
pub struct Listener {
    address: SocketAddr,
    expected: Arc<Expected>,
}

impl Listener {
    /// Listens, and gives the future that admits connections.
    pub fn bind(address: SocketAddr) -> io::Result<(Self, impl Future<Output = ()>)> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let socket = socket.listen(4096)?;
        let listener = Self { address: socket.local_addr()?, expected: Arc::default() };
        let expected = listener.expected.clone();
        let serve = async move {
            let mut handshakes = VecDeque::<JoinHandle<_>>::new();
            loop {
                let Ok((stream, _)) = socket.accept().await else {
                    // Out of file descriptors, most likely.
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    continue;
                };
                make_room(&mut handshakes);
                handshakes.push_back(tokio::spawn(timeout(HANDSHAKE_TIMEOUT, admit(stream, expected.clone()))));
            }
        };
        Ok((listener, serve))
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// From now until the future is dropped, admits one connection that knows the secret.
    pub fn expect(&self, hash: String) -> impl Future<Output = Result<TcpStream, Fault>> + use<> {
        let (sender, receiver) = oneshot::channel();
        let mut expected = lock(&self.expected);
        if expected.len() == expected.capacity() {
            expected.retain(|_, sender| !sender.is_closed());
            // The next sweep is then as many insertions away as this one had entries to keep.
            let kept = expected.len();
            expected.reserve(kept);
        }
        expected.insert(hash, sender);
        async { receiver.await.map_err(|_| Fault::transient("another lane has published the same secret")) }
    }
}

/// Forgets the handshakes that have ended, and aborts the oldest if there are still too many.
fn make_room<T>(handshakes: &mut VecDeque<JoinHandle<T>>) {
    while handshakes.front().is_some_and(JoinHandle::is_finished) {
        handshakes.pop_front();
    }
    if handshakes.len() == MAX_UNAUTHENTICATED {
        handshakes.retain(|handshake| !handshake.is_finished());
    }
    if handshakes.len() == MAX_UNAUTHENTICATED
        && let Some(oldest) = handshakes.pop_front()
    {
        oldest.abort();
    }
}

async fn admit(mut stream: tokio::net::TcpStream, expected: Arc<Expected>) -> io::Result<()> {
    let mut secret = Secret([0; 32]);
    stream.read_exact(&mut secret.0).await?;
    if let Some(sender) = lock(&expected).remove(&secret.hash()) {
        let _ = sender.send(stream.into_std()?);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn is_dropped(stream: TcpStream) -> bool {
        let read = tokio::net::TcpStream::from_std(stream).unwrap().read(&mut [0]).await;
        matches!(read, Ok(0) | Err(_))
    }

    #[tokio::test]
    async fn a_secret_admits_one_connection_and_strangers_are_dropped() {
        let (listener, serve) = Listener::bind("127.0.0.1:0".parse().unwrap()).unwrap();
        tokio::spawn(serve);
        let secret = Secret::new().unwrap();
        let again = Secret(secret.0);
        let expected = listener.expect(secret.hash());

        assert!(is_dropped(dial(listener.address(), Secret::new().unwrap()).await.unwrap()).await);
        let dialled = dial(listener.address(), secret).await.unwrap();
        assert_eq!(expected.await.unwrap().peer_addr().unwrap(), dialled.local_addr().unwrap());
        assert!(is_dropped(dial(listener.address(), again).await.unwrap()).await);
    }

    #[tokio::test]
    async fn slow_handshakes_are_dropped_and_keep_no_agent_waiting() {
        let (listener, serve) = Listener::bind("127.0.0.1:0".parse().unwrap()).unwrap();
        tokio::spawn(serve);
        let mut slow = Vec::new();
        for _ in 0..3 * MAX_UNAUTHENTICATED {
            let mut stream = tokio::net::TcpStream::connect(listener.address()).await.unwrap();
            let _ = stream.write_all(b"half a secret").await;
            slow.push(stream.into_std().unwrap());
        }
        let secret = Secret::new().unwrap();
        let expected = listener.expect(secret.hash());
        let _dialled = dial(listener.address(), secret).await.unwrap();
        expected.await.unwrap();
        let newest = slow.last().unwrap().peek(&mut [0]).unwrap_err();
        assert_eq!(newest.kind(), io::ErrorKind::WouldBlock, "the agent was let in only once the others had gone");
        for stream in slow {
            assert!(is_dropped(stream).await);
        }
    }
}
