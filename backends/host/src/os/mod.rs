//! Everything that depends on the system. `linux` and `portable` offer the same names.

#[cfg(target_os = "linux")]
mod linux;
#[cfg(not(target_os = "linux"))]
mod portable;

#[cfg(target_os = "linux")]
pub(crate) use linux::*;
#[cfg(not(target_os = "linux"))]
pub(crate) use portable::*;

use std::io::{self, ErrorKind};
use std::ptr::{self, NonNull};
use stowmem_core::{BackendError, BackendErrorKind, Error};

/// The pointer to an address in a [`Mapping`].
pub(crate) fn pointer(address: u64) -> NonNull<u8> {
    NonNull::new(ptr::with_exposed_provenance_mut(address as usize)).unwrap_or(NonNull::dangling())
}

/// A failed system call, as the core describes one.
pub(crate) fn failure(call: &'static str, error: &io::Error) -> Error {
    let cause = match error.kind() {
        ErrorKind::OutOfMemory => "the system is out of memory or addresses",
        ErrorKind::WouldBlock => "a limit on the process's resources was reached",
        ErrorKind::PermissionDenied => "permission denied",
        ErrorKind::NotFound => "no such file or directory",
        ErrorKind::NotADirectory => "not a directory",
        ErrorKind::ReadOnlyFilesystem => "the file system is read-only",
        ErrorKind::Unsupported => "the file system does not support it",
        ErrorKind::InvalidInput => "invalid argument",
        // ENFILE and EMFILE, which have no kind.
        _ if cfg!(unix) && matches!(error.raw_os_error(), Some(23 | 24)) => {
            "too many files are open"
        }
        _ => "input/output error",
    };
    let code = error.raw_os_error().unwrap_or(0);
    BackendError::new(BackendErrorKind::Failed, call, code, cause).into()
}
