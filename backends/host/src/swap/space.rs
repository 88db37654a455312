//! A scratch file that is allocated from.
//!
//! A1. An address is a file offset plus the start of `window`, which is longer than the
//!     file ever gets. On Linux it is a shared mapping.
//! A2. Whatever is out has its disk space secured, and lies within the file.
//! A3. What is free is a hole if the system has those, and the file ends with the last range that is out.
//! A4. `held` is the sum of what is out, and within the capacity.

use super::disk::Disk;
use super::{Checksum, IoCall, SwapError, SwapErrorKind};
use crate::extents::Extents;
use crate::lock;
use crate::memory::admit;
use crate::os::{self, Window};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::{fmt, io, slice};
#[cfg(target_os = "linux")]
use stowmem_core::backend::HostAccess;
use stowmem_core::backend::{Copies, RawStream, Region};
use stowmem_core::{Backend, Error, GIB, MIB, Request};

/// Holes cost nothing, so spare offsets keep fragmentation from refusing what the capacity allows.
const SPREAD: u64 = 4;
const LEAST_WINDOW: u64 = 64 * MIB;
/// A 64-bit process has addresses for about thirty of these.
const MOST_WINDOW: u64 = if usize::BITS < 64 { GIB } else { 4096 * GIB };
/// How much a fill or a copy within the file writes at a time.
const PIECE_BYTES: usize = 32 << 10;

#[derive(Default)]
struct Ledger {
    held: u64,
    free: Extents,
}

struct Shared {
    disk: Disk,
    window: Window,
    capacity: Option<u64>,
    ledger: Mutex<Ledger>,
}

/// A private scratch file that grows and shrinks with what is allocated in it.
///
/// It gives out owned [`Extent`]s, and is a [`Backend`] for any pool. Like a
/// [`SwapFile`](super::SwapFile) it has no name, and its clones are handles to it.
///
/// ```
/// let space = stowmem_host::SwapSpace::create(std::env::temp_dir())?;
/// let extent = space.alloc(5)?;
/// let checksum = extent.write_checked(0, b"hello")?;
/// let mut restored = [0; 5];
/// extent.read_checked(0, &mut restored, checksum)?;
/// assert_eq!(&restored, b"hello");
/// # Ok::<(), stowmem_host::SwapError>(())
/// ```
#[derive(Clone)]
pub struct SwapSpace(Arc<Shared>);

impl SwapSpace {
    /// Makes an empty file in `dir`, which may grow until the disk is full.
    pub fn create(dir: impl AsRef<Path>) -> Result<Self, SwapError> {
        Self::new(dir.as_ref(), None)
    }

    /// Makes an empty file in `dir`, which gives out at most `bytes` at a time.
    pub fn with_capacity(dir: impl AsRef<Path>, bytes: u64) -> Result<Self, SwapError> {
        Self::new(dir.as_ref(), Some(bytes))
    }

    fn new(dir: &Path, capacity: Option<u64>) -> Result<Self, SwapError> {
        let disk = Disk::scratch(dir)?;
        let most = capacity
            .into_iter()
            .chain(os::file::disk_size(&disk.file))
            .min();
        let len = most.unwrap_or(u64::MAX).saturating_mul(SPREAD);
        let len = len.min(MOST_WINDOW);
        let window = disk.attempt(IoCall::Map, |file| Window::new(file, LEAST_WINDOW, len))?;
        let mut ledger = Ledger::default();
        ledger
            .free
            .give(window.address()..window.address() + window.len());
        Ok(Self(Arc::new(Shared {
            disk,
            window,
            capacity,
            ledger: Mutex::new(ledger),
        })))
    }

    /// The directory that it was made in.
    pub fn dir(&self) -> &Path {
        &self.0.disk.path
    }

    /// Its path under Linux's `/proc`, which exists for as long as it is open.
    ///
    /// Like `/proc/self/mem`, this bypasses Rust's rules: don't change a pool's
    /// part of the file through it. Tests can damage extents with it.
    #[cfg(target_os = "linux")]
    pub fn path(&self) -> std::path::PathBuf {
        os::file::path_of(&self.0.disk.file)
    }

    /// The bytes that are out, each extent or region rounded up to the system's page.
    pub fn held_bytes(&self) -> u64 {
        lock(&self.0.ledger).held
    }

    /// Runs `hook` before each later call on the file, in place of any earlier
    /// hook. If it returns an error, the call fails with that. Tests use it to
    /// count, delay and fail I/O; it runs with no lock held.
    pub fn intercept(&self, hook: impl Fn(IoCall) -> io::Result<()> + Send + Sync + 'static) {
        self.0.disk.intercept(Arc::new(hook));
    }

    /// Waits until all writes are on the disk, and frees the page cache's copy.
    pub fn flush(&self) -> Result<(), SwapError> {
        self.0.window.detach_pages();
        self.0.disk.flush()
    }

    /// Secures `len` bytes of the disk, until the extent is dropped.
    pub fn alloc(&self, len: u64) -> Result<Extent, SwapError> {
        self.extent_for(Request::new(len))
    }

    fn offset_of(&self, address: u64) -> u64 {
        address - self.0.window.address()
    }

    fn extent_for(&self, request: Request<'_>) -> Result<Extent, SwapError> {
        let Shared { disk, .. } = &*self.0;
        let region = self
            .place(request)
            .map_err(|error| disk.error(SwapErrorKind::Refused(error), IoCall::Secure))?;
        // Made first, so that a failure or a panic in the hook gives the range back.
        let extent = Extent {
            space: self.clone(),
            region,
            len: request.size(),
            owned: true,
        };
        disk.secure(self.offset_of(region.address), region.size)?;
        Ok(extent)
    }

    fn place(&self, request: Request<'_>) -> Result<Region, Error> {
        let size = request.rounded_size(os::page_size())?;
        let mut ledger = lock(&self.0.ledger);
        admit(size, ledger.held, self.0.capacity)?;
        admit(size, ledger.held, Some(self.0.window.len()))?;
        let address = ledger
            .free
            .take(size, request.alignment())
            .ok_or(Error::Fragmented {
                requested_bytes: size,
                free_bytes: self.0.window.len() - ledger.held,
                largest_free_bytes: ledger.free.largest(),
            })?;
        ledger.held += size;
        Ok(Region::new(address, size))
    }

    /// This can't fail: a range whose space the disk won't take back is still reused.
    fn give_back(&self, region: Region) {
        let Shared {
            disk,
            window,
            ledger,
            ..
        } = &*self.0;
        let is_ours = disk.is_ours();
        if is_ours {
            let _ = os::file::punch(&disk.file, self.offset_of(region.address), region.size);
        }
        let mut ledger = lock(ledger);
        ledger.held -= region.size;
        let free = ledger
            .free
            .give(region.address..region.address + region.size);
        let end = self.offset_of(free.start);
        // Under the lock, so that nobody takes a range beyond the new end meanwhile.
        if is_ours
            && self.offset_of(free.end) == window.len()
            && disk.file.metadata().is_ok_and(|file| file.len() > end)
        {
            let _ = disk.file.set_len(end);
        }
    }
}

impl fmt::Debug for SwapSpace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SwapSpace")
            .field("dir", &self.dir())
            .field("capacity", &self.0.capacity)
            .finish()
    }
}

/// Secured bytes of a [`SwapSpace`], which go back to the disk on drop.
///
/// Offsets count from its start. Any threads may use it at once.
#[derive(Debug)]
pub struct Extent {
    space: SwapSpace,
    region: Region,
    len: u64,
    /// False once the region has passed to a pool.
    owned: bool,
}

impl Drop for Extent {
    fn drop(&mut self) {
        if self.owned {
            self.space.give_back(self.region);
        }
    }
}

#[allow(clippy::len_without_is_empty, reason = "an extent is never empty")]
impl Extent {
    /// The length that was asked for.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// The file, and where a checked range starts in it.
    fn locate(&self, call: IoCall, offset: u64, len: u64) -> Result<(&Disk, u64), SwapError> {
        let disk = &self.space.0.disk;
        disk.check(call, offset, len, self.len)?;
        Ok((disk, self.space.offset_of(self.region.address) + offset))
    }

    /// Writes all of `bytes` at `offset`, and gives their checksum. After an
    /// error, some of them may have been written.
    pub fn write_checked(&self, offset: u64, bytes: &[u8]) -> Result<Checksum, SwapError> {
        let (disk, at) = self.locate(IoCall::Write, offset, bytes.len() as u64)?;
        disk.write_checked(at, bytes)
    }

    /// Reads back what one checked write wrote. After an error, don't use `out`.
    pub fn read_checked(
        &self,
        offset: u64,
        out: &mut [u8],
        checksum: Checksum,
    ) -> Result<(), SwapError> {
        let (disk, at) = self.locate(IoCall::Read, offset, out.len() as u64)?;
        disk.read_checked(at, out, checksum)
    }

    /// Starts to read the extent into the page cache, ahead of its use.
    pub fn prefetch(&self) -> Result<(), SwapError> {
        let (disk, at) = self.locate(IoCall::Cache, 0, self.len)?;
        disk.prefetch(at, self.len)
    }
}

// SAFETY: regions are disjoint from each other and from extents, and secured (A2).
unsafe impl Backend for SwapSpace {
    fn acquire(&self, request: Request<'_>) -> Result<Region, Error> {
        match self.extent_for(request) {
            Ok(mut extent) => {
                extent.owned = false;
                Ok(extent.region)
            }
            Err(error) if error.kind() == SwapErrorKind::DiskFull => Err(Error::DeviceFull {
                requested_bytes: request.size(),
                free_bytes: 0,
            }),
            Err(error) => Err(error.into()),
        }
    }

    unsafe fn release(&self, region: Region) -> Result<(), Error> {
        self.give_back(region);
        Ok(())
    }

    fn capacity(&self) -> Option<u64> {
        self.0.capacity
    }

    fn granule(&self) -> u64 {
        os::page_size()
    }

    fn copies(&self) -> Option<&dyn Copies> {
        Some(self)
    }

    #[cfg(target_os = "linux")]
    fn host_access(&self) -> Option<&dyn HostAccess> {
        Some(self)
    }
}

// SAFETY: an address is the host's own, in the window onto a file that nobody else can name (A1, A2).
#[cfg(target_os = "linux")]
unsafe impl HostAccess for SwapSpace {
    fn pointer(&self, address: u64) -> std::ptr::NonNull<u8> {
        os::pointer(address)
    }
}

// SAFETY: each ends before it returns. They use positioned I/O, so that a failing
// disk is an error; the page cache keeps that coherent with the window.
unsafe impl Copies for SwapSpace {
    unsafe fn fill(&self, _: RawStream, to: u64, byte: u8, size: u64) -> Result<(), Error> {
        let piece = [byte; PIECE_BYTES];
        for done in (0..size).step_by(piece.len()) {
            let len = (size - done).min(piece.len() as u64) as usize;
            self.0
                .disk
                .write(self.offset_of(to) + done, &piece[..len])?;
        }
        Ok(())
    }

    unsafe fn upload(
        &self,
        _: RawStream,
        to: u64,
        from: *const u8,
        size: u64,
    ) -> Result<(), Error> {
        if size == 0 {
            return Ok(());
        }
        // SAFETY: the caller lends these bytes for the call.
        let bytes = unsafe { slice::from_raw_parts(from, size as usize) };
        Ok(self.0.disk.write(self.offset_of(to), bytes)?)
    }

    unsafe fn download(
        &self,
        _: RawStream,
        to: *mut u8,
        from: u64,
        size: u64,
    ) -> Result<(), Error> {
        if size == 0 {
            return Ok(());
        }
        // SAFETY: the caller lends these bytes for the call, and they need not be initialised.
        let out = unsafe { slice::from_raw_parts_mut(to.cast(), size as usize) };
        Ok(self.0.disk.read_uninit(self.offset_of(from), out)?)
    }

    unsafe fn copy(&self, _: RawStream, to: u64, from: u64, size: u64) -> Result<(), Error> {
        let mut piece = [0; PIECE_BYTES];
        for done in (0..size).step_by(PIECE_BYTES) {
            let piece = &mut piece[..(size - done).min(PIECE_BYTES as u64) as usize];
            self.0.disk.read(self.offset_of(from) + done, piece)?;
            self.0.disk.write(self.offset_of(to) + done, piece)?;
        }
        Ok(())
    }
}
