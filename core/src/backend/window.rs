//! A fixed range of addresses as a backend.

use super::{Backend, Region};
use crate::reuse::align_up;
use crate::{Error, Request};
use core::sync::atomic::{AtomicBool, Ordering};

/// One range of addresses, such as a device's memory window or a buffer that
/// another API made. Nothing reads or writes it.
///
/// It serves one request at a time, with all of the range from the first
/// aligned address on. Put a heap, buddy or stack over it to share it out.
#[derive(Debug)]
pub struct Window {
    address: u64,
    end: u64,
    // A swap to true acquires what the store of false released.
    taken: AtomicBool,
}

impl Window {
    /// `size` bytes from `address`, or as many as lie below `u64::MAX`.
    pub const fn new(address: u64, size: u64) -> Self {
        Self {
            address,
            end: address.saturating_add(size),
            taken: AtomicBool::new(false),
        }
    }
}

// SAFETY: one region is out at a time, aligned and in range, and no trait offers access to it.
unsafe impl Backend for Window {
    fn acquire(&self, request: Request<'_>) -> Result<Region, Error> {
        let requested_bytes = request.rounded_size(1)?;
        let address = align_up(self.address, request.alignment()).unwrap_or(self.end);
        let capacity_bytes = self.end.saturating_sub(address);
        if requested_bytes > capacity_bytes {
            return Err(Error::NeverFits {
                requested_bytes,
                capacity_bytes,
            });
        }
        if self.taken.swap(true, Ordering::Acquire) {
            return Err(Error::DeviceFull {
                requested_bytes,
                free_bytes: 0,
            });
        }
        Ok(Region::new(address, capacity_bytes))
    }

    unsafe fn release(&self, _: Region) -> Result<(), Error> {
        self.taken.store(false, Ordering::Release);
        Ok(())
    }

    fn capacity(&self) -> Option<u64> {
        Some(self.end - self.address)
    }
}
