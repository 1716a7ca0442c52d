//! Makes the kubelet's registration requests acceptable to the HTTP/2 server.
//!
//! The kubelet sends the socket's path as `:authority`. That is no host name, so the h2 crate resets the stream before
//! any service sees it. A relay overwrites the value with letters, in place. The value's encoded length stays the
//! same, so no frame changes size. Its decoded length cannot grow, so the server's header table still holds every
//! entry that the kubelet may refer to. (HPACK is RFC 7541.)

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::net::UnixStream;

const PREFACE_LEN: usize = 24;
const FRAME_HEADER_LEN: usize = 9;
/// The most that a client may send unless the server offers more, which ours does not.
const MAX_FRAME_LEN: usize = 1 << 14;
const HEADERS_FRAME: u8 = 1;
const PADDED: u8 = 0x08;
const PRIORITY: u8 = 0x20;
/// The index of `:authority` in the static table.
const AUTHORITY: usize = 1;
const HUFFMAN: u8 = 0x80;

/// The server's end of a relay to `client`. The relay ends when either side closes.
pub(super) fn relay(mut client: UnixStream) -> DuplexStream {
    let (server, ours) = tokio::io::duplex(MAX_FRAME_LEN);
    tokio::spawn(async move {
        let (from_client, mut to_client) = client.split();
        let (mut from_server, to_server) = tokio::io::split(ours);
        tokio::select! {
            _ = forward(from_client, to_server) => {}
            _ = tokio::io::copy(&mut from_server, &mut to_client) => {}
        }
    });
    server
}

async fn forward(mut client: impl AsyncRead + Unpin, mut server: impl AsyncWrite + Unpin) -> io::Result<()> {
    let mut preface = [0; PREFACE_LEN];
    client.read_exact(&mut preface).await?;
    server.write_all(&preface).await?;
    loop {
        let mut header = [0; FRAME_HEADER_LEN];
        client.read_exact(&mut header).await?;
        let [high, middle, low, kind, flags, ..] = header;
        let len = usize::from(high) << 16 | usize::from(middle) << 8 | usize::from(low);
        if len > MAX_FRAME_LEN {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut payload = vec![0; len];
        client.read_exact(&mut payload).await?;
        if kind == HEADERS_FRAME {
            let start = usize::from(flags & PADDED != 0) + 5 * usize::from(flags & PRIORITY != 0);
            payload.get_mut(start..).and_then(overwrite);
        }
        server.write_all(&header).await?;
        server.write_all(&payload).await?;
    }
}

/// Overwrites the literal `:authority` of a header block. A block without one is left for the server to judge.
fn overwrite(block: &mut [u8]) -> Option<()> {
    let mut at = 0;
    loop {
        let (prefix_bits, literal) = match block.get(at)? {
            0x80.. => (7, false), // an entry of the table
            0x40.. => (6, true),  // a literal that joins the table
            0x20.. => (5, false), // a new size for the table
            _ => (4, true),
        };
        let name = integer(block, &mut at, prefix_bits)?;
        if !literal {
            continue;
        }
        if name == 0 {
            let len = integer(block, &mut at, 7)?;
            at += len;
        }
        let length_at = at;
        let len = integer(block, &mut at, 7)?;
        if name == AUTHORITY {
            block.get_mut(at..at + len)?.fill(b'x');
            block[length_at] &= !HUFFMAN;
            return Some(());
        }
        at += len;
    }
}

fn integer(block: &[u8], at: &mut usize, prefix_bits: u32) -> Option<usize> {
    let mut next = || block.get(*at).map(|&byte| usize::from(byte)).inspect(|_| *at += 1);
    let full = (1 << prefix_bits) - 1;
    let mut value = next()? & full;
    if value < full {
        return Some(value);
    }
    for shift in [0, 7, 14] {
        let byte = next()?;
        value += (byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_authority_changes_whatever_comes_before_it() {
        let before = [&[0x3f, 0xe1, 0x1f, 0x83, 0x44, 0x7f, 0x01][..], &[b'/'; 128], b"\x00\x01a\x01b"].concat();
        let mut block = [&before[..], b"\x41\x83\xff\xfe\xfd\x86"].concat();
        assert_eq!(overwrite(&mut block), Some(()));
        assert_eq!(block, [&before[..], b"\x41\x03xxx\x86"].concat());
    }

    #[test]
    fn a_cut_off_block_is_left_alone() {
        let whole = b"\x83\x44\x02/a\x41\x84%2Fa";
        for len in 0..whole.len() {
            let mut block = whole[..len].to_vec();
            assert_eq!(overwrite(&mut block), None);
            assert_eq!(block, whole[..len]);
        }
    }
}
