//! Fills and copies. Those to and from the host may block unless its memory is pinned.

use crate::Cuda;
use crate::context::Context;
use crate::driver::{Driver, Failure, output};
use crate::streams::usable;
use stowmem_core::Error;
use stowmem_core::backend::{Copies, RawStream};

/// `CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL`.
const OWNER: u32 = 9;

impl Cuda {
    /// Queues work on `size` bytes. An empty range may have any address, so the driver
    /// never sees one.
    fn queue(
        &self,
        size: u64,
        call: impl FnOnce(&Driver) -> Result<(), Failure>,
    ) -> Result<(), Error> {
        match size {
            0 => Ok(()),
            _ => Ok(self.0.context.bound(call)?),
        }
    }

    /// The contexts of a copy's two ends, unless both are this device.
    fn foreign_ends(&self, to: u64, from: u64) -> Result<Option<[Context; 2]>, Failure> {
        let Context {
            driver, ordinal, ..
        } = *self.0.context;
        if self.0.is_only_device {
            return Ok(None);
        }
        // SAFETY: this attribute is an `int`, and the driver checks the address.
        let owner = |at| output(|owner| unsafe { driver.cuPointerGetAttribute(owner, OWNER, at) });
        let (to, from) = (owner(to)?, owner(from)?);
        if to == ordinal && from == ordinal {
            return Ok(None);
        }
        Ok(Some([
            Context::of_device(driver, to)?,
            Context::of_device(driver, from)?,
        ]))
    }
}

// SAFETY: the driver moves exactly these bytes in stream order, and what it writes
// to the host has a value.
unsafe impl Copies for Cuda {
    unsafe fn fill(&self, stream: RawStream, to: u64, byte: u8, size: u64) -> Result<(), Error> {
        // SAFETY: the caller promises a live stream and a valid range.
        self.queue(size, |cu| unsafe {
            cu.cuMemsetD8Async(to, byte, size, usable(cu, stream)?)
        })
    }

    unsafe fn upload(
        &self,
        stream: RawStream,
        to: u64,
        from: *const u8,
        size: u64,
    ) -> Result<(), Error> {
        // SAFETY: the caller promises a live stream and valid ranges.
        self.queue(size, |cu| unsafe {
            cu.cuMemcpyHtoDAsync(to, from, size, usable(cu, stream)?)
        })
    }

    unsafe fn download(
        &self,
        stream: RawStream,
        to: *mut u8,
        from: u64,
        size: u64,
    ) -> Result<(), Error> {
        // SAFETY: the caller promises a live stream and valid ranges.
        self.queue(size, |cu| unsafe {
            cu.cuMemcpyDtoHAsync(to, from, size, usable(cu, stream)?)
        })
    }

    unsafe fn copy(&self, stream: RawStream, to: u64, from: u64, size: u64) -> Result<(), Error> {
        // Only the peer call reaches pages and pool memory that aren't open to this device.
        // SAFETY: the caller promises a live stream and valid ranges, whose owners
        // keep their contexts alive.
        self.queue(size, |cu| unsafe {
            match self.foreign_ends(to, from)? {
                None => cu.cuMemcpyDtoDAsync(to, from, size, usable(cu, stream)?),
                Some([target, source]) => cu.cuMemcpyPeerAsync(
                    to,
                    target.handle()?,
                    from,
                    source.handle()?,
                    size,
                    usable(cu, stream)?,
                ),
            }
        })
    }

    fn copy_family(&self) -> Option<&'static str> {
        Some("cuda")
    }
}
