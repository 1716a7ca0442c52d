//! The `Tcp` provider. Each lane is one TCP connection, on which the receiving agent does what a device would: it
//! checks each key, and places each write in the inbox or in an export.

mod connection;
mod listener;
mod outgoing;
mod provider;
mod record;
mod splice_ring;

pub use self::connection::Connection;
pub use self::listener::{Listener, Secret, dial};
pub(crate) use self::provider::TcpProvider;
