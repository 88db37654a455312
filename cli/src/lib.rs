//! The trace readers, for this repository's tests, benchmarks and fuzz targets.
//!
//! The package leaves this file out, so the published crate is a command and no library.

#![doc(hidden)]

pub mod trace;

use std::{fs::File, path::Path};
use trace::{ReadError, Trace};

impl Trace {
    /// As [`Trace::read`], from a file.
    pub fn open(path: impl AsRef<Path>, device: Option<u32>) -> Result<Self, ReadError> {
        let path = path.as_ref();
        Self::read(File::open(path)?, &path.to_string_lossy(), device)
    }
}
