//! Short inline text, so that errors and bookkeeping can hold names with no allocation.

use crate::Error;
use core::fmt;

/// The name of a budget or a tag: up to [`Name::MAX_LEN`] bytes of text.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name {
    bytes: [u8; Self::MAX_LEN],
    len: u8,
}

impl Name {
    /// The most bytes that a name can have.
    pub const MAX_LEN: usize = 47;

    /// Copies `text`, or fails with [`Error::NameTooLong`].
    pub const fn new(text: &str) -> Result<Self, Error> {
        if text.len() > Self::MAX_LEN {
            return Err(Error::NameTooLong { len: text.len() });
        }
        let mut bytes = [0; Self::MAX_LEN];
        bytes
            .split_at_mut(text.len())
            .0
            .copy_from_slice(text.as_bytes());
        Ok(Self {
            bytes,
            len: text.len() as u8,
        })
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.bytes[..usize::from(self.len)]
    }

    /// The text.
    pub fn as_str(&self) -> &str {
        core::str::from_utf8(self.as_bytes()).unwrap_or_default()
    }
}

impl PartialEq<str> for Name {
    fn eq(&self, other: &str) -> bool {
        self.as_bytes() == other.as_bytes()
    }
}

impl PartialEq<&str> for Name {
    fn eq(&self, other: &&str) -> bool {
        *self == **other
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

/// Makes a [`Name`] from constant text. Text that is too long doesn't compile.
#[macro_export]
macro_rules! name {
    ($text:expr) => {
        const {
            match $crate::Name::new($text) {
                Ok(name) => name,
                Err(_) => panic!("the name is too long"),
            }
        }
    };
}
