//! What only stowmem's C library and tests need. **None of it is stable:** any release may
//! change it, so that crate depends on one exact version of this one.

use crate::Error;

/// Keeps the name in `STOWMEM_LOG` for this process, even if it forks before it opens a device.
pub fn claim_log_name() {
    crate::record::first_process();
}

/// What the C library needs of a [`Device`](crate::Device).
pub trait DeviceInternals {
    /// As [`Stream::free_raw`](crate::Stream::free_raw), for a caller who has no handle to the stream. The memory
    /// is reused only after a wait for the whole device, and this call touches no stream.
    ///
    /// # Safety
    /// If the address is out, it is the caller's to free.
    ///
    /// # Errors
    /// [`Error::UnknownAddress`] if it is not out, or as [`Device::new_stream`](crate::Device::new_stream).
    unsafe fn free_raw(&self, address: u64) -> Result<(), Error>;
}

impl DeviceInternals for crate::Device {
    unsafe fn free_raw(&self, address: u64) -> Result<(), Error> {
        self.unknown_stream()?.free_raw_slowly(address, false)
    }
}

/// What the C library needs of a [`Stream`](crate::Stream).
pub trait StreamInternals {
    /// Ends a stream's adoption now, whatever handles and buffers are left: it is
    /// borrowed from here on, and its owner is dropped. Other streams are unchanged.
    ///
    /// # Safety
    /// As [`Device::borrow_stream`](crate::Device::borrow_stream), for every handle to the stream, those in buffers
    /// and in work that was handed to a worker thread too.
    unsafe fn disown(&self);

    /// Whether a graph pool serves its requests.
    fn is_captured_by_pool(&self) -> bool;

    /// Whether it is a stream of the caller's that is [trusted](crate::DeviceBuilder::trust_streams).
    fn is_trusted(&self) -> bool;
}

impl StreamInternals for crate::Stream {
    unsafe fn disown(&self) {
        crate::device::disown(self);
    }

    fn is_captured_by_pool(&self) -> bool {
        self.is_for_capture()
    }

    fn is_trusted(&self) -> bool {
        self.0.is_trusted
    }
}

/// Blocks until no worker is evicting for the waiters of `budget`, and none has reason to.
pub fn settle(budget: &crate::Budget) {
    crate::device::Stake::settle(budget);
}
