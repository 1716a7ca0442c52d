//! What the two sides of `laneway bench` say to each other, and the data that they check.

use std::time::Duration;

use anyhow::{Context, bail};
use laneway::Buffer;
use serde::{Deserialize, Serialize};

/// The reply is the request's body.
pub const ECHO: u32 = 1;
/// The body is a [`Command`], as JSON.
pub const COMMAND: u32 = 2;
/// The tag that ends a stream of messages. The others count from 0.
pub const LAST: u64 = u64::MAX;

/// How long either side waits for the other, whatever the transport's `requestTimeout`.
pub const PEER_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Deserialize, Serialize)]
pub enum Command {
    /// Export this pattern, in place of the last export. The reply is the handle.
    Export(Pattern),
    /// Revoke the export, and fail unless it holds this pattern.
    Check(Pattern),
    /// Receive messages up to [`LAST`], and fail unless each holds this pattern. The reply is their number.
    Receive(Pattern),
}

/// Bytes that both sides can work out. No aligned eight of them repeat, so data in the wrong place shows.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Pattern {
    pub len: usize,
    seed: u64,
}

impl Pattern {
    pub fn random(len: usize) -> Self {
        Self { len, seed: fastrand::u64(..) }
    }

    /// Made a block at a time, so that filling and checking need no second copy of a large buffer.
    fn blocks(self) -> impl Iterator<Item = (usize, Vec<u8>)> {
        const BLOCK: usize = 64 << 10;
        (0..self.len).step_by(BLOCK).map(move |start| {
            let len = BLOCK.min(self.len - start);
            let mut block = Vec::with_capacity(len + 8);
            for offset in (start..start + len).step_by(8) {
                let word = self.seed.wrapping_add(offset as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
                block.extend_from_slice(&(word ^ (word >> 32)).to_le_bytes());
            }
            block.truncate(len);
            (start, block)
        })
    }

    pub fn to_vec(self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.len);
        for (_, block) in self.blocks() {
            bytes.extend_from_slice(&block);
        }
        bytes
    }

    /// `buffer` must be as long as the pattern.
    pub fn fill(self, buffer: &Buffer) {
        for (start, block) in self.blocks() {
            buffer.write_at(start, &block);
        }
    }

    pub fn check(self, bytes: &[u8]) -> anyhow::Result<()> {
        if bytes.len() != self.len {
            bail!("the data is wrong: it has {} bytes, not {}", bytes.len(), self.len);
        }
        for (start, block) in self.blocks() {
            let found = &bytes[start..start + block.len()];
            if found != block {
                let at = found.iter().zip(&block).position(|(found, expected)| found != expected);
                let at = at.context("the data is wrong: it changed after its transfer had ended")?;
                bail!("the data is wrong at byte {} of {}", start + at, self.len);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_moved_or_missing_byte_fails_the_check() {
        let pattern = Pattern { len: 200_003, seed: 7 };
        let good = pattern.to_vec();
        pattern.check(&good).unwrap();

        let mut changed = good.clone();
        changed[200_002] ^= 1;
        assert_eq!(pattern.check(&changed).unwrap_err().to_string(), "the data is wrong at byte 200002 of 200003");
        let mut moved = good.clone();
        moved.copy_within(..4096, 65536);
        assert!(pattern.check(&moved).is_err());
        assert!(pattern.check(&good[..200_002]).is_err());
        assert!(Pattern { seed: 8, ..pattern }.check(&good).is_err());
    }
}
