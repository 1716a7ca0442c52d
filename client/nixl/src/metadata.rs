//! What NIXL carries between agents for this backend, and the body of a notification.
//!
//! An agent is named by the handle of an empty export. That tells its member and its transport, has a checksum, and can
//! be read to see whether the agent still exists. Its token is the tag of the agent's notifications. A region is its
//! address and its export's handle.

/// A later format gets another, which this one refuses.
const MAGIC: &[u8; 4] = b"LWn1";

pub fn pack_agent(handle: &[u8]) -> Vec<u8> {
    [MAGIC, handle].concat()
}

pub fn unpack_agent(bytes: &[u8]) -> Option<&[u8]> {
    bytes.strip_prefix(MAGIC)
}

pub fn pack_region(address: usize, handle: &[u8]) -> Vec<u8> {
    [&(address as u64).to_le_bytes(), handle].concat()
}

pub fn unpack_region(bytes: &[u8]) -> Option<(u64, &[u8])> {
    bytes.split_first_chunk().map(|(address, handle)| (u64::from_le_bytes(*address), handle))
}

pub fn pack_notification(sender: &[u8], message: &[u8]) -> Vec<u8> {
    [&(sender.len() as u64).to_le_bytes(), sender, message].concat()
}

/// The sender's name, and the message.
pub fn unpack_notification(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (len, rest) = bytes.split_first_chunk()?;
    rest.split_at_checked(u64::from_le_bytes(*len).try_into().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_keeps_its_bytes_and_one_that_is_cut_short_is_refused() {
        assert_eq!(pack_agent(b"h"), b"LWn1h");
        assert_eq!([unpack_agent(b"LWn1h"), unpack_agent(b"LWn2h")], [Some(&b"h"[..]), None]);
        assert_eq!(pack_region(0x102, b"h"), b"\x02\x01\0\0\0\0\0\0h");
        assert_eq!([unpack_region(&pack_region(7, b"h")), unpack_region(b"short")], [Some((7, &b"h"[..])), None]);

        let body = pack_notification(b"me", b"\0");
        assert_eq!(body, b"\x02\0\0\0\0\0\0\0me\0");
        assert_eq!(unpack_notification(&body), Some((&b"me"[..], &b"\0"[..])));
        assert_eq!(unpack_notification(&body[..9]), None);
    }
}
