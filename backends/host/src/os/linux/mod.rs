//! Linux, where part of a mapping can be given back, and a file can be mapped past its end.

pub(crate) mod file;

use super::{failure, pointer};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};
use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::ptr;
use stowmem_core::Error;

pub(crate) const CAN_DECOMMIT: bool = true;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

pub(crate) fn page_size() -> u64 {
    rustix::param::page_size() as u64
}

/// The most addresses for one reservation under `ulimit -v`, where the rest of the program needs most of them.
pub(crate) fn modest_reservation() -> Option<u64> {
    const SHARE_OF_LIMIT: u64 = 32;
    Some(getrlimit(Resource::As).current? / SHARE_OF_LIMIT)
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

    /// Shows a file from `offset`, a multiple of the page size. Stores don't reach the file.
    pub(crate) fn of_file(file: &File, offset: u64, len: u64) -> io::Result<Self> {
        Self::showing(file, offset, len, MapFlags::PRIVATE | MapFlags::NORESERVE)
    }

    /// Touching a page past the file's end is SIGBUS.
    fn showing(file: &File, offset: u64, len: u64, flags: MapFlags) -> io::Result<Self> {
        // SAFETY: the kernel chooses the addresses, so nothing is replaced.
        Self::new(len, |len| unsafe {
            mm::mmap(ptr::null_mut(), len, READ_WRITE, flags, file, offset)
        })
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

/// A shared mapping of a file from its start.
pub(crate) struct Window(Mapping);

impl Window {
    /// `most` bytes or, where addresses are scarce, a quarter of the process's limit and
    /// no more than half of those that are left. It is never shorter than `least`.
    pub(crate) fn new(file: &File, least: u64, most: u64) -> io::Result<Self> {
        let map = |len: u64| {
            let len = len.max(least).next_multiple_of(page_size());
            Mapping::showing(file, 0, len, MapFlags::SHARED).map(Self)
        };
        let most = most.min(getrlimit(Resource::As).current.unwrap_or(u64::MAX) / 4);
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
    pub(crate) fn detach_pages(&self) {
        // SAFETY: a shared mapping's bytes are the file's, so none changes. If some
        // pages are locked it refuses, and they merely stay.
        let _ = unsafe { mm::madvise(self.0.raw(), self.0.len, Advice::LinuxDontNeed) };
    }

    pub(crate) fn address(&self) -> u64 {
        self.0.address()
    }

    pub(crate) fn len(&self) -> u64 {
        self.0.len()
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
