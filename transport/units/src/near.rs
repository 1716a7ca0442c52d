//! The part of its node that a member wants its lanes close to.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// It holds only numbers, so the agent can make a path in sysfs of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Near {
    Pci { domain: u32, bus: u8, device: u8, function: u8 },
    Numa(u32),
}

fn number<T: TryFrom<u32>>(digits: &str, radix: u32, most: u32) -> Option<T> {
    let number = u32::from_str_radix(digits, radix).ok().filter(|&number| number <= most && !digits.starts_with('+'));
    number?.try_into().ok()
}

fn parse(text: &str) -> Option<Near> {
    if let Some(node) = text.strip_prefix("numa:") {
        return number(node, 10, u32::MAX).map(Near::Numa);
    }
    let (rest, function) = text.split_once('.')?;
    let (rest, device) = rest.rsplit_once(':')?;
    // lspci leaves out domain 0, and nvidia-smi writes eight digits of it.
    let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
    Some(Near::Pci {
        domain: number(domain, 16, u32::MAX)?,
        bus: number(bus, 16, 0xff)?,
        device: number(device, 16, 0x1f)?,
        function: number(function, 16, 7)?,
    })
}

impl FromStr for Near {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse(text).ok_or_else(|| {
            format!("near is {text:?}: give a PCI address such as 0000:3b:00.0, or a NUMA node such as numa:1")
        })
    }
}

/// A PCI address is written as sysfs names it.
impl fmt::Display for Near {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pci { domain, bus, device, function } => {
                write!(f, "{domain:04x}:{bus:02x}:{device:02x}.{function:x}")
            }
            Self::Numa(node) => write!(f, "numa:{node}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_tools_spelling_of_an_address_gives_the_kernels() {
        for text in ["0000:3b:00.0", "3b:00.0", "00000000:3B:00.0"] {
            assert_eq!(text.parse::<Near>().unwrap().to_string(), "0000:3b:00.0");
        }
        assert_eq!("numa:1".parse(), Ok(Near::Numa(1)));
    }

    #[test]
    fn anything_else_is_an_error_that_shows_both_forms() {
        for text in ["", "1", "cuda:3", "numa:", "numa:-1", "numa:+1", "3b:00", "3b:20.0", "3b:00.8", "0:0:3b:00.0"] {
            assert!(text.parse::<Near>().unwrap_err().contains("0000:3b:00.0, or a NUMA node"), "{text}");
        }
    }
}
