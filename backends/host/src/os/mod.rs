//! Everything that is particular to Linux.

#[cfg(not(target_os = "linux"))]
compile_error!("stowmem-host runs on Linux only");

pub(crate) mod file;

use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::ptr::{self, NonNull};
use stowmem_core::{BackendError, BackendErrorKind, Error};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

pub(crate) fn page_size() -> u64 {
    rustix::param::page_size() as u64
}

/// The pointer to an address in a [`Mapping`].
pub(crate) fn pointer(address: u64) -> NonNull<u8> {
    NonNull::new(ptr::with_exposed_provenance_mut(address as usize)).unwrap_or(NonNull::dangling())
}

/// A failed system call, as the core describes one.
pub(crate) fn failure(call: &'static str, error: &io::Error) -> Error {
    let cause = match Errno::from_io_error(error) {
        Some(Errno::NOMEM) => "the system is out of memory or addresses",
        Some(Errno::AGAIN) => "a limit on the process's resources was reached",
        Some(Errno::ACCESS | Errno::PERM) => "permission denied",
        Some(Errno::NOENT) => "no such file or directory",
        Some(Errno::NOTDIR) => "not a directory",
        Some(Errno::ROFS) => "the file system is read-only",
        Some(Errno::OPNOTSUPP) => "the file system does not support it",
        Some(Errno::MFILE | Errno::NFILE) => "too many files are open",
        Some(Errno::INVAL) => "invalid argument",
        _ => "input/output error",
    };
    let code = error.raw_os_error().unwrap_or(0);
    BackendError::new(BackendErrorKind::Failed, call, code, cause).into()
}

/// Readable and writable addresses, which are unmapped on drop.
#[derive(Debug)]
pub(crate) struct Mapping {
    address: usize,
    len: usize,
}

impl Mapping {
    fn new(len: u64, map: impl FnOnce(usize) -> Result<*mut c_void, Errno>) -> io::Result<Self> {
        let len = isize::try_from(len).map_err(|_| Errno::NOMEM)? as usize;
        Ok(Self {
            address: map(len)?.expose_provenance(),
            len,
        })
    }

    /// Zeros that cost no memory until they are touched.
    pub(crate) fn lazy(len: u64, huge_pages: bool) -> io::Result<Self> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel chooses the addresses, so nothing is replaced.
        let mapping = Self::new(len, |len| unsafe {
            mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, flags)
        })?;
        let advice = if huge_pages {
            Advice::LinuxHugepage
        } else {
            Advice::LinuxNoHugepage
        };
        // SAFETY: this advice changes no byte. A kernel with no huge pages refuses it, harmlessly.
        let _ = unsafe { mm::madvise(mapping.raw(), mapping.len, advice) };
        Ok(mapping)
    }

    /// Shows a file from `offset`, a multiple of the page size. Stores reach the
    /// file only if it is `shared`. Touching a page past the file's end is SIGBUS.
    pub(crate) fn of_file(file: &File, offset: u64, len: u64, shared: bool) -> io::Result<Self> {
        let flags = if shared {
            MapFlags::SHARED
        } else {
            MapFlags::PRIVATE | MapFlags::NORESERVE
        };
        // SAFETY: the kernel chooses the addresses, so nothing is replaced.
        Self::new(len, |len| unsafe {
            mm::mmap(ptr::null_mut(), len, READ_WRITE, flags, file, offset)
        })
    }

    /// A shared mapping of `most` bytes or, where addresses are scarce, of no more than
    /// half of those that are left. It is never shorter than `least`.
    pub(crate) fn window(file: &File, least: u64, most: u64) -> io::Result<Self> {
        let map = |len: u64| {
            let len = len.max(least).next_multiple_of(page_size());
            Self::of_file(file, 0, len, true)
        };
        let mut len = most;
        loop {
            match map(len) {
                Err(error) if error.kind() == io::ErrorKind::OutOfMemory && len > least => len /= 2,
                Ok(longest) if len < most => {
                    drop(longest);
                    return map(len / 2);
                }
                result => return result,
            }
        }
    }

    /// Lets go of the pages that were touched, since the page cache keeps any that are mapped.
    ///
    /// # Safety
    /// This is a [`Mapping::window`].
    pub(crate) unsafe fn detach_pages(&self) {
        // SAFETY: a shared mapping's bytes are the file's, so none changes. If some
        // pages are locked it refuses, and they merely stay.
        let _ = unsafe { mm::madvise(self.raw(), self.len, Advice::LinuxDontNeed) };
    }

    pub(crate) fn address(&self) -> u64 {
        self.address as u64
    }

    pub(crate) fn len(&self) -> u64 {
        self.len as u64
    }

    fn raw(&self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.address)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: these addresses are ours. If the kernel refuses, they merely stay mapped.
        let _ = unsafe { mm::munmap(self.raw(), self.len) };
    }
}

/// Gives the memory behind the addresses back to the system. The kernel's
/// mapping is not split, so holes don't count against its limit on mappings.
///
/// # Safety
/// The range is whole pages of a [`Mapping::lazy`], and nothing uses them.
pub(crate) unsafe fn decommit(address: u64, len: u64) -> Result<(), Error> {
    let (start, len) = (pointer(address).as_ptr().cast(), len as usize);
    // The plain advice is refused for locked pages. Before Linux 5.18, their lock has to go.
    // SAFETY: the caller's promise.
    unsafe {
        mm::madvise(start, len, Advice::LinuxDontNeed)
            .or_else(|_| mm::madvise(start, len, Advice::LinuxDontneedLocked))
            .or_else(|_| {
                mm::munlock(start, len)?;
                mm::madvise(start, len, Advice::LinuxDontNeed)
            })
    }
    .map_err(|errno| failure("madvise", &errno.into()))
}

/// Commits the whole pages of `bytes` in one call, which is cheaper than a fault for each.
pub(crate) fn populate(bytes: &mut [u8]) {
    let page = page_size() as usize;
    let skip = bytes.as_ptr().addr().wrapping_neg() % page;
    if let Some(rest) = bytes.get_mut(skip..)
        && rest.len() >= 4 * page
    {
        let len = rest.len() / page * page;
        // SAFETY: these pages are lent to us, and no byte changes. Kernels before 5.14 refuse, harmlessly.
        let _ = unsafe { mm::madvise(rest.as_mut_ptr().cast(), len, Advice::LinuxPopulateWrite) };
    }
}
