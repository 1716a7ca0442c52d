//! An export's handle: its owner and its token. It holds no rkey and no address, so it
//! outlives rebuilds and agents, and a stale one can do no harm.

use laneway_ipc::bulk::Token;
use laneway_ipc::message::Incarnation;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{Error, ErrorKind};

const MAGIC: [u8; 4] = *b"LWx1";

#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct Handle {
    magic: [u8; 4],
    transport: U32,
    owner: U64,
    token: U64,
    /// Of all before it. It tells a damaged handle from a stale one; the token is what guards the export.
    checksum: U32,
}

/// FNV-1a.
fn hash(bytes: &[u8]) -> U32 {
    bytes.iter().fold(0x811c_9dc5_u32, |hash, &byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193)).into()
}

impl Handle {
    pub fn new(transport_uid: &str, owner: Incarnation, token: Token) -> Self {
        let transport = hash(transport_uid.as_bytes());
        let handle =
            Self { magic: MAGIC, transport, owner: owner.0.into(), token: token.0.into(), checksum: U32::ZERO };
        Self { checksum: handle.sum(), ..handle }
    }

    fn sum(&self) -> U32 {
        hash(&self.as_bytes()[..size_of::<Self>() - size_of::<U32>()])
    }

    pub fn parse(bytes: &[u8], transport_uid: &str) -> Result<(Incarnation, Token), Error> {
        let denied = |why: String| Error::new(ErrorKind::Denied, format!("cannot use the handle: {why}"));
        let handle = Self::read_from_bytes(bytes)
            .map_err(|_| denied(format!("it has {} bytes, and a handle has {}", bytes.len(), size_of::<Self>())))?;
        if handle.magic != MAGIC || handle.checksum != handle.sum() {
            return Err(denied("it is damaged, or is not one that `export` gave".into()));
        }
        if handle.transport != hash(transport_uid.as_bytes()) {
            return Err(denied("it belongs to another transport".into()));
        }
        Ok((Incarnation(handle.owner.get()), Token(handle.token.get())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_handle_of_this_transport_is_taken() {
        let handle = Handle::new("ours", Incarnation(1), Token(2));
        let bytes = handle.as_bytes();
        assert_eq!(bytes, b"LWx1\x7e\xbd\x3e\x7e\x01\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0\x75\x56\x15\xa6");
        assert_eq!(Handle::parse(bytes, "ours").unwrap(), (Incarnation(1), Token(2)));
        assert!(Handle::parse(bytes, "theirs").unwrap_err().to_string().contains("another transport"));
        for index in 0..bytes.len() {
            let mut damaged = bytes.to_vec();
            damaged[index] ^= 1;
            assert_eq!(Handle::parse(&damaged, "ours").unwrap_err().kind, ErrorKind::Denied);
            assert_eq!(Handle::parse(&bytes[..index], "ours").unwrap_err().kind, ErrorKind::Denied);
        }
    }
}
