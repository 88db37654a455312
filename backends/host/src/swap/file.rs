//! A scratch file of a fixed length, in which the caller chooses the offsets.
//!
//! F1. All its disk space is secured before it is handed out.
//! F2. No write overlaps a mapped buffer, except that buffer's own `put`, which
//!     writes the bytes that it already shows. So mapped bytes never change
//!     under a borrow, and mapping is safe.

use super::disk::Disk;
use super::{FileBytes, IoCall, SwapError, SwapErrorKind};
use crate::lock;
use std::ops::{Deref, DerefMut, Range};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::{fmt, io};
use stowmem_core::Rejected;

#[derive(Default)]
struct Claims {
    mapped: Vec<Range<u64>>,
    being_written: Vec<Range<u64>>,
}

impl Claims {
    fn of(&mut self, call: IoCall) -> &mut Vec<Range<u64>> {
        if call == IoCall::Map {
            &mut self.mapped
        } else {
            &mut self.being_written
        }
    }
}

/// An entry in [`Claims`], removed on drop.
struct Claim {
    file: SwapFile,
    call: IoCall,
    range: Range<u64>,
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut claims = lock(&self.file.0.claims);
        let ranges = claims.of(self.call);
        if let Some(index) = ranges.iter().position(|range| *range == self.range) {
            ranges.swap_remove(index);
        }
    }
}

struct Shared {
    disk: Disk,
    len: u64,
    claims: Mutex<Claims>,
}

/// A private scratch file of a fixed length, which starts as zeros.
///
/// It has no name, so it replaces no other file and goes with its process. Clones
/// are handles to the same file, which is open until they and its buffers are
/// all dropped. Any threads may use it at once.
///
/// ```
/// let file = stowmem_host::SwapFile::create(std::env::temp_dir(), 4096)?;
/// let mut buffer = file.get(1001, 5)?;
/// buffer.copy_from_slice(b"hello");
/// buffer.put()?;
/// assert_eq!(&*file.map(1000, 3)?, b"\0he");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct SwapFile(Arc<Shared>);

#[allow(
    clippy::len_without_is_empty,
    reason = "the length is fixed by the caller"
)]
impl SwapFile {
    /// Makes a file of `len` bytes in `dir`, and secures its space on the disk.
    pub fn create(dir: impl AsRef<Path>, len: u64) -> Result<Self, SwapError> {
        let disk = Disk::scratch(dir.as_ref())?;
        if len > 0 {
            disk.secure(0, len)?;
        }
        Ok(Self(Arc::new(Shared {
            disk,
            len,
            claims: Mutex::default(),
        })))
    }

    /// Its length in bytes.
    pub fn len(&self) -> u64 {
        self.0.len
    }

    /// The directory that it was made in.
    pub fn dir(&self) -> &Path {
        &self.0.disk.path
    }

    /// Its path under Linux's `/proc`, which exists for as long as it is open.
    ///
    /// Like `/proc/self/mem`, this bypasses Rust's rules: don't change the file
    /// through it while a buffer is mapped.
    #[cfg(target_os = "linux")]
    pub fn path(&self) -> std::path::PathBuf {
        crate::os::file::path_of(&self.0.disk.file)
    }

    /// As [`SwapSpace::intercept`](super::SwapSpace::intercept).
    pub fn intercept(&self, hook: impl Fn(IoCall) -> io::Result<()> + Send + Sync + 'static) {
        self.0.disk.intercept(Arc::new(hook));
    }

    fn disk_for(&self, call: IoCall, offset: u64, len: u64) -> Result<&Disk, SwapError> {
        self.0.disk.check(call, offset, len, self.0.len)?;
        Ok(&self.0.disk)
    }

    /// Claims a range to map or to write, if it overlaps just `own` claims of the other kind.
    fn claim(&self, call: IoCall, offset: u64, len: u64, own: usize) -> Result<Claim, SwapError> {
        let disk = self.disk_for(call, offset, len)?;
        let range = offset..offset + len;
        let mut claims = lock(&self.0.claims);
        let rivals = claims.of(if call == IoCall::Map {
            IoCall::Write
        } else {
            IoCall::Map
        });
        let overlaps =
            |other: &&Range<u64>| other.start.max(range.start) < other.end.min(range.end);
        if rivals.iter().filter(overlaps).count() > own {
            return Err(disk.error(SwapErrorKind::InUse, call));
        }
        claims.of(call).push(range.clone());
        Ok(Claim {
            file: self.clone(),
            call,
            range,
        })
    }

    /// Fills `out` from `offset`.
    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<(), SwapError> {
        self.disk_for(IoCall::Read, offset, out.len() as u64)?
            .read(offset, out)
    }

    /// Writes all of `bytes` at `offset`, unless part of the range is mapped.
    /// After an I/O error, some of them may have been written.
    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<(), SwapError> {
        let _claim = self.claim(IoCall::Write, offset, bytes.len() as u64, 0)?;
        self.0.disk.write(offset, bytes)
    }

    fn buffer(&self, offset: u64, bytes: FileBytes, mapped: Option<Claim>) -> SwapBuffer {
        SwapBuffer {
            bytes,
            mapped,
            offset,
            file: self.clone(),
        }
    }

    /// Reads a range into a new buffer.
    pub fn get(&self, offset: u64, len: u64) -> Result<SwapBuffer, SwapError> {
        let bytes = self
            .disk_for(IoCall::Read, offset, len)?
            .load(offset, len)?;
        Ok(self.buffer(offset, bytes, None))
    }

    /// A buffer of zeros for a range that will be overwritten. It reads nothing.
    pub fn get_blank(&self, offset: u64, len: u64) -> Result<SwapBuffer, SwapError> {
        let bytes = self.disk_for(IoCall::Map, offset, len)?.zeros(len)?;
        Ok(self.buffer(offset, bytes, None))
    }

    /// Maps a range as a buffer, whose pages are read when they are touched.
    /// While it lives, other writes to the range are [`SwapErrorKind::InUse`].
    pub fn map(&self, offset: u64, len: u64) -> Result<SwapBuffer, SwapError> {
        let claim = self.claim(IoCall::Map, offset, len, 0)?;
        // SAFETY: the file has no name and never shrinks, and the buffer holds the claim (F2).
        let bytes = unsafe { self.0.disk.map(offset, len)? };
        Ok(self.buffer(offset, bytes, Some(claim)))
    }

    /// Starts to read a range into the page cache, ahead of its use.
    pub fn prefetch(&self, offset: u64, len: u64) -> Result<(), SwapError> {
        self.disk_for(IoCall::Cache, offset, len)?
            .prefetch(offset, len)
    }

    /// Waits until all writes are on the disk, and frees the page cache's copy of what
    /// is not mapped.
    pub fn flush(&self) -> Result<(), SwapError> {
        self.0.disk.flush()
    }
}

impl fmt::Debug for SwapFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SwapFile")
            .field("dir", &self.dir())
            .field("len", &self.len())
            .finish()
    }
}

/// A range of a [`SwapFile`], in memory. [`SwapBuffer::put`] writes it back;
/// dropping it discards its changes.
pub struct SwapBuffer {
    bytes: FileBytes,
    mapped: Option<Claim>,
    offset: u64,
    file: SwapFile,
}

impl SwapBuffer {
    /// Where it lies in the file.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Writes the buffer back and frees it. A failure hands it back, unchanged.
    #[allow(clippy::result_large_err, reason = "it hands the buffer back")]
    pub fn put(self) -> Result<(), Rejected<Self, SwapError>> {
        let own = usize::from(self.mapped.is_some());
        (self
            .file
            .claim(IoCall::Write, self.offset, self.len() as u64, own))
        .and_then(|_claim| self.file.0.disk.write(self.offset, &self))
        .map_err(|error| Rejected::new(self, error))
    }
}

impl Deref for SwapBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl DerefMut for SwapBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

impl fmt::Debug for SwapBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SwapBuffer")
            .field("offset", &self.offset)
            .field("len", &self.len())
            .finish()
    }
}
