//! An existing file that is only read.

use super::disk::Disk;
use super::{FileBytes, IoCall, SwapError, SwapErrorKind};
use crate::os;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

/// A read-only file of weights, or a range of one. It is never changed or created.
///
/// Clones and [slices](WeightFile::slice) share the open file, and any threads
/// may read it at once.
#[derive(Clone)]
pub struct WeightFile {
    disk: Arc<Disk>,
    start: u64,
    len: u64,
}

impl WeightFile {
    /// Opens an existing regular file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, SwapError> {
        const CALL: &str = "opening a weight file";
        let disk = Disk::open(path.as_ref(), CALL, os::file::open_read_only)?;
        match disk.file.metadata() {
            Ok(metadata) if metadata.is_file() => Ok(Self {
                disk: Arc::new(disk),
                start: 0,
                len: metadata.len(),
            }),
            Ok(_) => Err(SwapError::new(SwapErrorKind::NotAFile, CALL, &disk.path)),
            Err(error) => Err(SwapError::from_io(error, CALL, &disk.path)),
        }
    }

    /// The path that it was opened by.
    pub fn path(&self) -> &Path {
        &self.disk.path
    }

    /// The file's length when it was opened, or the slice's.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// As [`SwapSpace::intercept`](super::SwapSpace::intercept), for all slices of the file.
    pub fn intercept(&self, hook: impl Fn(IoCall) -> io::Result<()> + Send + Sync + 'static) {
        self.disk.intercept(Arc::new(hook));
    }

    /// Where a checked range starts in the whole file.
    fn locate(&self, call: IoCall, offset: u64, len: u64) -> Result<u64, SwapError> {
        self.disk
            .check(call, offset, len, self.len)
            .map(|()| self.start + offset)
    }

    /// A range, such as one tensor, as a file of its own whose offsets start at 0.
    pub fn slice(&self, offset: u64, len: u64) -> Result<Self, SwapError> {
        Ok(Self {
            disk: self.disk.clone(),
            start: self.locate(IoCall::Read, offset, len)?,
            len,
        })
    }

    /// A slice for each `(offset, length)`, if they all lie in the file.
    pub fn table(
        &self,
        entries: impl IntoIterator<Item = (u64, u64)>,
    ) -> Result<Vec<Self>, SwapError> {
        entries
            .into_iter()
            .map(|(offset, len)| self.slice(offset, len))
            .collect()
    }

    /// Fills `out` from `offset`.
    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<(), SwapError> {
        self.disk
            .read(self.locate(IoCall::Read, offset, out.len() as u64)?, out)
    }

    /// Reads a range into new memory.
    pub fn get(&self, offset: u64, len: u64) -> Result<FileBytes, SwapError> {
        self.disk.load(self.locate(IoCall::Read, offset, len)?, len)
    }

    /// Maps a range, whose pages are read when they are touched.
    ///
    /// # Safety
    /// No process changes or truncates the file while the result lives.
    pub unsafe fn map(&self, offset: u64, len: u64) -> Result<FileBytes, SwapError> {
        let at = self.locate(IoCall::Map, offset, len)?;
        // SAFETY: the caller's promise.
        unsafe { self.disk.map(at, len) }
    }

    /// Starts to read a range into the page cache, ahead of its use.
    pub fn prefetch(&self, offset: u64, len: u64) -> Result<(), SwapError> {
        self.disk
            .prefetch(self.locate(IoCall::Cache, offset, len)?, len)
    }
}

impl fmt::Debug for WeightFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let range = self.start..self.start + self.len;
        f.debug_struct("WeightFile")
            .field("path", &self.path())
            .field("range", &range)
            .finish()
    }
}
