//! Reading and writing a backend's memory.

use super::{Backend, RawStream};
use crate::Error;
use core::ptr::NonNull;

/// Fills and copies, queued on a stream.
///
/// Each method needs a live stream, and ranges that are valid, don't overlap and
/// see no conflicting use until the work ends. A backend with no streams is
/// given [`RawStream::DEFAULT`], and finishes before it returns.
///
/// # Safety
/// Exactly the named bytes are read and written, in the stream's order. Bytes
/// that reach the host are initialised, whether or not anyone wrote them.
#[allow(
    clippy::missing_safety_doc,
    reason = "the trait gives the one rule for all methods"
)]
pub unsafe trait Copies {
    /// Sets `size` bytes to `byte`.
    unsafe fn fill(&self, stream: RawStream, to: u64, byte: u8, size: u64) -> Result<(), Error>;

    /// Copies from the host to the device.
    unsafe fn upload(
        &self,
        stream: RawStream,
        to: u64,
        from: *const u8,
        size: u64,
    ) -> Result<(), Error>;

    /// Copies from the device to the host.
    unsafe fn download(
        &self,
        stream: RawStream,
        to: *mut u8,
        from: u64,
        size: u64,
    ) -> Result<(), Error>;

    /// Copies within the device, or between it and another of its [`Copies::copy_family`].
    unsafe fn copy(&self, stream: RawStream, to: u64, from: u64, size: u64) -> Result<(), Error>;

    /// Backends that give the same name share one address space, so that `copy`
    /// works between them.
    fn copy_family(&self) -> Option<&'static str> {
        None
    }
}

/// Memory that the host can load from and store to.
///
/// # Safety
/// For an address in memory that is out, the pointer is valid for reads and
/// writes of all the adjacent memory that is out, and is aligned as the address
/// is. The bytes are initialised, though they may be an earlier user's.
pub unsafe trait HostAccess: Backend {
    /// The host's pointer to `address`.
    fn pointer(&self, address: u64) -> NonNull<u8>;

    /// Whether the host and the device see each other's finished writes without
    /// [`HostAccess::flush`] and [`HostAccess::invalidate`]. It never changes.
    fn is_coherent(&self) -> bool {
        true
    }

    /// Shows the device what the host wrote to a range.
    ///
    /// # Safety
    /// The range is in memory that is out. It may be widened to multiples of 256, and no
    /// work uses the wider range.
    unsafe fn flush(&self, address: u64, size: u64) -> Result<(), Error> {
        let _ = (address, size);
        Ok(())
    }

    /// Shows the host what finished work wrote to a range.
    ///
    /// # Safety
    /// The range is in memory that is out. It may be widened to multiples of 256, and the
    /// host has flushed all that it wrote to the wider range.
    unsafe fn invalidate(&self, address: u64, size: u64) -> Result<(), Error> {
        let _ = (address, size);
        Ok(())
    }
}
