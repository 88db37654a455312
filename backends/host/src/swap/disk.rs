//! An open file: positioned I/O, checksums, and the hook that tests fail calls with.
//!
//! D1. No call uses the file's position, so any threads may share it.
//! D2. Callers check ranges first, with [`Disk::check`].
//! D3. Only the process that opened the file changes it. A forked child shares the
//!     file, but has its own copy of the record of what is in use.

use super::{FileBytes, SwapError, SwapErrorKind};
use crate::lock;
use crate::os::{self, Mapping};
use std::fs::File;
use std::mem::MaybeUninit;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::{io, process};
use stowmem_core::Error;

/// A piece stays in the processor's cache between its checksum and its copy.
const PIECE_BYTES: usize = 256 << 10;

/// What a checked write leaves with its caller, for the checked read of the same range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Checksum {
    crc: u32,
    len: usize,
}

/// A kind of call on a file, as a hook such as [`SwapSpace::intercept`](super::SwapSpace::intercept) sees it.
/// Which calls an operation makes, and how many, may change from release to release.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum IoCall {
    /// Taking disk space.
    Secure,
    /// A read, or one piece of a checked read.
    Read,
    /// A write, or one piece of a checked write.
    Write,
    /// Mapping part of the file, or memory for a buffer.
    Map,
    /// Reading ahead, or flushing and dropping cached pages.
    Cache,
}

impl IoCall {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Secure => "securing disk space",
            Self::Read => "reading the file",
            Self::Write => "writing the file",
            Self::Map => "mapping",
            Self::Cache => "managing the file's cache",
        }
    }
}

type Hook = dyn Fn(IoCall) -> io::Result<()> + Send + Sync;

pub(super) struct Disk {
    pub(super) file: File,
    /// What errors name.
    pub(super) path: Arc<Path>,
    hook: Mutex<Option<Arc<Hook>>>,
    opener: u32,
}

impl Disk {
    pub(super) fn open(
        path: &Path,
        call: &'static str,
        open: fn(&Path) -> io::Result<File>,
    ) -> Result<Self, SwapError> {
        let path = Arc::from(path);
        let file = open(&path).map_err(|error| SwapError::from_io(error, call, &path))?;
        Ok(Self {
            file,
            path,
            hook: Mutex::default(),
            opener: process::id(),
        })
    }

    pub(super) fn scratch(dir: &Path) -> Result<Self, SwapError> {
        Self::open(dir, "creating a scratch file", os::file::create_scratch)
    }

    pub(super) fn intercept(&self, hook: Arc<Hook>) {
        // The old hook is the user's, so it is dropped after the lock.
        let _old = lock(&self.hook).replace(hook);
    }

    /// Whether this process may change the file (D3).
    pub(super) fn is_ours(&self) -> bool {
        process::id() == self.opener
    }

    pub(super) fn error(&self, kind: SwapErrorKind, call: IoCall) -> SwapError {
        SwapError::new(kind, call.name(), &self.path)
    }

    pub(super) fn attempt<T>(
        &self,
        call: IoCall,
        run: impl FnOnce(&File) -> io::Result<T>,
    ) -> Result<T, SwapError> {
        if matches!(call, IoCall::Secure | IoCall::Write) && !self.is_ours() {
            let error = Error::InvalidArgument("a forked process may not change its parent's file");
            return Err(self.error(SwapErrorKind::Refused(error), call));
        }
        let hook = lock(&self.hook).clone();
        hook.map_or(Ok(()), |hook| hook(call))
            .and_then(|()| run(&self.file))
            .map_err(|error| SwapError::from_io(error, call.name(), &self.path))
    }

    /// Refuses a range that doesn't lie in the first `available` bytes.
    pub(super) fn check(
        &self,
        call: IoCall,
        offset: u64,
        len: u64,
        available: u64,
    ) -> Result<(), SwapError> {
        match offset.checked_add(len) {
            Some(end) if end <= available => Ok(()),
            _ => Err(self.error(
                SwapErrorKind::OutOfBounds {
                    offset,
                    len,
                    available,
                },
                call,
            )),
        }
    }

    pub(super) fn secure(&self, offset: u64, len: u64) -> Result<(), SwapError> {
        self.attempt(IoCall::Secure, |file| os::file::secure(file, offset, len))
    }

    pub(super) fn read_uninit(
        &self,
        offset: u64,
        out: &mut [MaybeUninit<u8>],
    ) -> Result<(), SwapError> {
        self.attempt(IoCall::Read, |file| os::file::read_at(file, offset, out))
    }

    pub(super) fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), SwapError> {
        // SAFETY: the layouts agree, and a read stores only initialised bytes.
        self.read_uninit(offset, unsafe {
            &mut *(out as *mut [u8] as *mut [MaybeUninit<u8>])
        })
    }

    pub(super) fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), SwapError> {
        self.attempt(IoCall::Write, |file| {
            os::file::write_at(file, offset, bytes)
        })
    }

    pub(super) fn write_checked(&self, offset: u64, bytes: &[u8]) -> Result<Checksum, SwapError> {
        let mut crc = crc32fast::Hasher::new();
        for (piece, at) in bytes
            .chunks(PIECE_BYTES)
            .zip((offset..).step_by(PIECE_BYTES))
        {
            self.write(at, piece)?;
            crc.update(piece);
        }
        Ok(Checksum {
            crc: crc.finalize(),
            len: bytes.len(),
        })
    }

    pub(super) fn read_checked(
        &self,
        offset: u64,
        out: &mut [u8],
        checksum: Checksum,
    ) -> Result<(), SwapError> {
        if out.len() != checksum.len {
            let error = Error::InvalidArgument("the checksum is of another number of bytes");
            return Err(self.error(SwapErrorKind::Refused(error), IoCall::Read));
        }
        let mut crc = crc32fast::Hasher::new();
        for (piece, at) in out
            .chunks_mut(PIECE_BYTES)
            .zip((offset..).step_by(PIECE_BYTES))
        {
            os::populate(piece);
            self.read(at, piece)?;
            crc.update(piece);
        }
        if crc.finalize() != checksum.crc {
            return Err(self.error(SwapErrorKind::Damaged, IoCall::Read));
        }
        Ok(())
    }

    pub(super) fn zeros(&self, len: u64) -> Result<FileBytes, SwapError> {
        if len == 0 {
            return Ok(FileBytes::EMPTY);
        }
        let mapping = self.attempt(IoCall::Map, |_| Mapping::lazy(len, true))?;
        // SAFETY: the memory is anonymous, and nothing else knows its address.
        Ok(unsafe { FileBytes::new(mapping, 0) })
    }

    pub(super) fn load(&self, offset: u64, len: u64) -> Result<FileBytes, SwapError> {
        let mut bytes = self.zeros(len)?;
        self.read(offset, &mut bytes)?;
        Ok(bytes)
    }

    /// # Safety
    /// While the result lives, this range of the file is neither changed nor cut off.
    pub(super) unsafe fn map(&self, offset: u64, len: u64) -> Result<FileBytes, SwapError> {
        if len == 0 {
            return Ok(FileBytes::EMPTY);
        }
        let skip = offset % os::page_size();
        let mapping = self.attempt(IoCall::Map, |file| {
            if file.metadata()?.len() < offset + len {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            Mapping::of_file(file, offset - skip, skip + len)
        })?;
        // SAFETY: the mapping is private, and the caller answers for the file.
        Ok(unsafe { FileBytes::new(mapping, skip) })
    }

    pub(super) fn prefetch(&self, offset: u64, len: u64) -> Result<(), SwapError> {
        self.attempt(IoCall::Cache, |file| os::file::prefetch(file, offset, len))
    }

    pub(super) fn flush(&self) -> Result<(), SwapError> {
        self.attempt(IoCall::Cache, |file| {
            file.sync_data()?;
            os::file::drop_cache(file)
        })
    }
}
