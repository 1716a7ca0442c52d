//! An export's handle: its owner and its tokens. It holds no rkey and no address, so it outlives rebuilds and agents,
//! and a stale one can do no harm.
//!
//! A handle is a [`Prefix`], any [`PackedRun`]s and a checksum. One range that the owner's agent serves has the magic
//! `LWx1` and no run, so every library can use it. Anything else has `LWx2`.

use laneway_ipc::bulk::Token;
use laneway_ipc::message::Incarnation;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{Error, ErrorKind};

const PLAIN: [u8; 4] = *b"LWx1";
const WITH_RUNS: [u8; 4] = *b"LWx2";

#[derive(FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
struct Prefix {
    magic: [u8; 4],
    transport: U32,
    owner: U64,
    token: U64,
}

#[derive(FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
struct PackedRun {
    len: U64,
    token: U64,
    flags: u8,
}

const DIRECT: u8 = 1;
const STAGED: u8 = 2;

/// Bytes of an export, in a row, that are all reached in the same way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    pub start: u64,
    pub len: u64,
    /// The token by which the owner's agent serves them with no copy.
    pub direct: Option<Token>,
    /// The owner's library serves them. If there is a token too, that is for lanes that cannot reach a dma-buf.
    pub staged: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Handle {
    pub owner: Incarnation,
    /// What the owner's library knows the export by. With no runs, its agent does too.
    pub token: Token,
    pub runs: Vec<Run>,
}

/// FNV-1a.
fn hash(bytes: &[u8]) -> U32 {
    bytes.iter().fold(0x811c_9dc5_u32, |hash, &byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193)).into()
}

impl Handle {
    /// Only a handle with runs tells it.
    pub fn size(&self) -> Option<u64> {
        self.runs.last().map(|run| run.start + run.len)
    }

    pub fn is_zero_copy(&self) -> bool {
        !self.runs.iter().any(|run| run.staged && run.len > 0)
    }

    pub fn to_bytes(&self, transport_uid: &str) -> Vec<u8> {
        let prefix = Prefix {
            magic: if self.runs.is_empty() { PLAIN } else { WITH_RUNS },
            transport: hash(transport_uid.as_bytes()),
            owner: self.owner.0.into(),
            token: self.token.0.into(),
        };
        let mut bytes = prefix.as_bytes().to_vec();
        for run in &self.runs {
            let flags = run.direct.map_or(0, |_| DIRECT) | if run.staged { STAGED } else { 0 };
            let token = run.direct.map_or(0, |token| token.0).into();
            bytes.extend_from_slice(PackedRun { len: run.len.into(), token, flags }.as_bytes());
        }
        // It tells a damaged handle from a stale one; the tokens are what guards the export.
        let checksum = hash(&bytes);
        bytes.extend_from_slice(checksum.as_bytes());
        bytes
    }

    pub fn parse(bytes: &[u8], transport_uid: &str) -> Result<Self, Error> {
        let denied = |why: &str| Error::new(ErrorKind::Denied, format!("cannot use the handle: {why}"));
        let least = size_of::<Prefix>() + size_of::<U32>();
        if bytes.len() < least {
            return Err(denied(&format!("it has {} bytes, and a handle has at least {least}", bytes.len())));
        }
        match Self::unpack(bytes) {
            None => Err(denied("it is damaged, or is not one that `export` gave")),
            Some((_, transport)) if transport != hash(transport_uid.as_bytes()) => {
                Err(denied("it belongs to another transport"))
            }
            Some((handle, _)) => Ok(handle),
        }
    }

    fn unpack(bytes: &[u8]) -> Option<(Self, U32)> {
        let (covered, checksum) = U32::read_from_suffix(bytes).ok()?;
        let (prefix, rest) = Prefix::read_from_prefix(covered).ok()?;
        if checksum != hash(covered) || prefix.magic != if rest.is_empty() { PLAIN } else { WITH_RUNS } {
            return None;
        }
        let mut runs = Vec::new();
        let mut start = 0_u64;
        for packed in <[PackedRun]>::ref_from_bytes(rest).ok()? {
            if !(1..=DIRECT | STAGED).contains(&packed.flags) {
                return None;
            }
            let direct = (packed.flags & DIRECT != 0).then(|| Token(packed.token.get()));
            runs.push(Run { start, len: packed.len.get(), direct, staged: packed.flags & STAGED != 0 });
            start = start.checked_add(packed.len.get())?;
        }
        Some((
            Self { owner: Incarnation(prefix.owner.get()), token: Token(prefix.token.get()), runs },
            prefix.transport,
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_only_the_whole_is_taken(handle: &Handle) {
        let bytes = handle.to_bytes("ours");
        assert_eq!(Handle::parse(&bytes, "ours").unwrap(), *handle);
        assert!(Handle::parse(&bytes, "theirs").unwrap_err().to_string().contains("another transport"));
        for index in 0..bytes.len() {
            let mut damaged = bytes.clone();
            damaged[index] ^= 1;
            assert_eq!(Handle::parse(&damaged, "ours").unwrap_err().kind, ErrorKind::Denied);
            assert_eq!(Handle::parse(&bytes[..index], "ours").unwrap_err().kind, ErrorKind::Denied);
        }
    }

    #[test]
    fn only_a_whole_handle_of_this_transport_is_taken() {
        let handle = Handle { owner: Incarnation(1), token: Token(2), runs: Vec::new() };
        assert_eq!(
            handle.to_bytes("ours"),
            b"LWx1\x7e\xbd\x3e\x7e\x01\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0\x75\x56\x15\xa6"
        );
        assert_only_the_whole_is_taken(&handle);
    }

    #[test]
    fn a_handle_with_runs_keeps_its_bytes() {
        let runs = vec![
            Run { start: 0, len: 3, direct: None, staged: true },
            Run { start: 3, len: 4, direct: Some(Token(5)), staged: false },
        ];
        let handle = Handle { owner: Incarnation(1), token: Token(2), runs };
        let word = u64::to_le_bytes;
        let expected: [&[u8]; 9] =
            [b"LWx2\x7e\xbd\x3e\x7e", &word(1), &word(2), &word(3), &word(0), &[2], &word(4), &word(5), &[1]];
        let bytes = handle.to_bytes("ours");
        assert_eq!(bytes[..bytes.len() - 4], expected.concat());
        assert_only_the_whole_is_taken(&handle);
    }
}
