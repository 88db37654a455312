//! A private copy of part of a file.

use crate::os::{self, Mapping};
use std::ops::{Deref, DerefMut};
use std::{fmt, slice};

/// Bytes read or mapped from a file. Changing them doesn't change the file, and
/// dropping them gives their memory back to the system.
pub struct FileBytes {
    /// `None` if there are no bytes.
    mapping: Option<Mapping>,
    skip: u64,
}

impl FileBytes {
    pub(super) const EMPTY: Self = Self {
        mapping: None,
        skip: 0,
    };

    /// All of `mapping` but its first `skip` bytes.
    ///
    /// # Safety
    /// Those bytes stay valid, and change only through the result.
    pub(super) unsafe fn new(mapping: Mapping, skip: u64) -> Self {
        Self {
            mapping: Some(mapping),
            skip,
        }
    }

    fn parts(&self) -> (*mut u8, usize) {
        let span = |mapping: &Mapping| (mapping.address() + self.skip, mapping.len() - self.skip);
        let (address, len) = self.mapping.as_ref().map_or((0, 0), span);
        (os::pointer(address).as_ptr(), len as usize)
    }
}

impl Deref for FileBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let (start, len) = self.parts();
        // SAFETY: the promise made to `new`; with no bytes the pointer is dangling, not null.
        unsafe { slice::from_raw_parts(start, len) }
    }
}

impl DerefMut for FileBytes {
    fn deref_mut(&mut self) -> &mut [u8] {
        let (start, len) = self.parts();
        // SAFETY: as for `deref`, and the mapping is writable and private to this value.
        unsafe { slice::from_raw_parts_mut(start, len) }
    }
}

impl fmt::Debug for FileBytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileBytes")
            .field("len", &self.len())
            .finish()
    }
}
