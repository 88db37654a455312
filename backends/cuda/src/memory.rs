//! Whole regions, from `cuMemAlloc` or `cuMemAllocAsync`.
//!
//! M1. A region's first token is the address that the driver gave. It is the
//!     region's own address unless the alignment needed padding.
//! M2. A region is usable on every stream as soon as it is returned.

use crate::Cuda;
use crate::device::Supply;
use crate::driver::{Driver, Failure, output};
use crate::leftovers::Resource;
use stowmem_core::backend::{Capabilities, Copies, Graphs, Pages, Region, Streams};
use stowmem_core::{Backend, Error, Request};

/// The alignment that the driver promises.
const GRANULE_BYTES: u64 = 256;

/// Gets `size` aligned bytes from an allocator that takes no alignment. Undoing an allocation
/// waits for the whole device, so a larger alignment than it promises is met by padding. Only with
/// no room for that is the bare size tried, since the driver usually aligns large blocks well.
pub(crate) fn aligned_region(
    size: u64,
    align: u64,
    allocate: impl Fn(u64) -> Result<u64, Error>,
    undo: impl Fn(u64),
) -> Result<Region, Error> {
    let padded = size.checked_add(align).ok_or(Error::SizeOverflow {
        requested_bytes: size,
    })?;
    let unpadded = |shortage| {
        let base = allocate(size)?;
        if base.is_multiple_of(align) {
            return Ok(base);
        }
        undo(base);
        Err(shortage)
    };
    let base = if align <= GRANULE_BYTES {
        allocate(size)?
    } else {
        match allocate(padded) {
            Err(error) if error.is_out_of_memory() => unpadded(error)?,
            outcome => outcome?,
        }
    };
    let mut region = Region::new(base.next_multiple_of(align), size);
    region.token[0] = base;
    Ok(region)
}

impl Cuda {
    /// Makes a call that takes `size` bytes of the device, and explains a shortage.
    pub(crate) fn taking<T>(
        &self,
        size: u64,
        call: impl FnOnce(&Driver) -> Result<T, Failure>,
    ) -> Result<T, Error> {
        if size > self.0.capacity_bytes {
            return Err(Error::NeverFits {
                requested_bytes: size,
                capacity_bytes: self.0.capacity_bytes,
            });
        }
        self.0.context.offer_leftovers();
        if self.0.headroom_bytes > 0 {
            let free_bytes = self.bytes_above_headroom()?;
            if size > free_bytes {
                return Err(Error::DeviceFull {
                    requested_bytes: size,
                    free_bytes,
                });
            }
        }
        (self.0.context.relaxed(call)).map_err(|failure| self.explain(failure, size))
    }

    /// The error for a call that wanted `size` bytes of memory or of addresses.
    pub(crate) fn explain(&self, failure: Failure, size: u64) -> Error {
        if !failure.is_shortage() {
            return failure.into();
        }
        Error::DeviceFull {
            requested_bytes: size,
            free_bytes: self.bytes_above_headroom().unwrap_or(0),
        }
    }

    pub(crate) fn bytes_above_headroom(&self) -> Result<u64, Error> {
        Ok(self.free_bytes()?.saturating_sub(self.0.headroom_bytes))
    }

    fn allocate(&self, size: u64) -> Result<u64, Error> {
        // SAFETY: the stream lives as long as `self`, and a failed allocation is unused.
        self.taking(size, |cu| unsafe {
            let Supply::Async { stream } = self.0.supply else {
                return output(|base| cu.cuMemAlloc(base, size));
            };
            let base = output(|base| cu.cuMemAllocAsync(base, size, stream))?;
            cu.cuStreamSynchronize(stream)
                .inspect_err(|_| self.0.context.undo(self.allocation(base)))?;
            Ok(base)
        })
    }

    /// What `allocate` gave as `base`.
    fn allocation(&self, base: u64) -> Resource {
        match self.0.supply {
            Supply::Async { stream } => Resource::Pooled { base, stream },
            _ => Resource::Plain { base },
        }
    }
}

// SAFETY: regions are the driver's allocations, or lie within them (M1, M2). They
// live until they are freed, since `self` holds the context.
unsafe impl Backend for Cuda {
    fn acquire(&self, request: Request<'_>) -> Result<Region, Error> {
        aligned_region(
            request.rounded_size(GRANULE_BYTES)?,
            request.alignment(),
            |size| self.allocate(size),
            // SAFETY: it is given only what was just allocated.
            |base| unsafe { self.0.context.undo(self.allocation(base)) },
        )
    }

    unsafe fn release(&self, region: Region) -> Result<(), Error> {
        // SAFETY: the caller's promise, and M1.
        Ok(unsafe { self.0.context.give_back(self.allocation(region.token[0])) }?)
    }

    fn capacity(&self) -> Option<u64> {
        Some(self.0.capacity_bytes)
    }

    fn available_bytes(&self) -> Option<u64> {
        // The driver's figure leaves out its own pool's idle memory, and the host's page cache.
        let is_too_low = self.0.is_integrated || matches!(self.0.supply, Supply::Async { .. });
        if is_too_low && self.0.headroom_bytes == 0 {
            return None;
        }
        self.bytes_above_headroom().ok()
    }

    fn capabilities(&self) -> Capabilities {
        match self.0.supply {
            Supply::Async { .. } => Capabilities::default(),
            _ => Capabilities::RELEASE_WAITS,
        }
    }

    fn granule(&self) -> u64 {
        GRANULE_BYTES
    }

    fn pages(&self) -> Option<&dyn Pages> {
        matches!(self.0.supply, Supply::Virtual { .. }).then_some(self)
    }

    fn streams(&self) -> Option<&dyn Streams> {
        Some(self)
    }

    fn copies(&self) -> Option<&dyn Copies> {
        Some(self)
    }

    fn graphs(&self) -> Option<&dyn Graphs> {
        Some(self)
    }

    fn host_memory(&self) -> Option<&dyn Backend> {
        Some(&self.0.pinned)
    }
}
