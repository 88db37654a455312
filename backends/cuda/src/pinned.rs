//! Page-locked host memory, which every device copies to and from without blocking.

use crate::context::Context;
use crate::driver::{Driver, output};
use crate::leftovers::Resource;
use crate::memory::aligned_region;
use std::ptr::{NonNull, with_exposed_provenance_mut};
use std::sync::Arc;
use stowmem_core::backend::{Capabilities, HostAccess, Region};
use stowmem_core::{Backend, Error, Request};

const PAGE_BYTES: u64 = 4096;
/// `CU_MEMHOSTALLOC_PORTABLE`: pinned for every context.
const PORTABLE: u32 = 1;

pub(crate) struct Pinned(pub(crate) Arc<Context>);

impl Pinned {
    fn allocate(&self, size: u64) -> Result<u64, Error> {
        if isize::try_from(size).is_err() {
            return Err(Error::NeverFits {
                requested_bytes: size,
                capacity_bytes: isize::MAX as u64,
            });
        }
        self.0.offer_leftovers();
        // SAFETY: it only writes its output.
        let pin = |cu: &Driver| output(|base| unsafe { cu.cuMemHostAlloc(base, size, PORTABLE) });
        match self.0.relaxed(pin) {
            Err(failure) if failure.is_shortage() => Err(Error::DeviceFull {
                requested_bytes: size,
                free_bytes: 0,
            }),
            result => Ok(result?),
        }
    }
}

// SAFETY: regions lie within the driver's allocations, which live until they are
// freed, since `self` holds the context.
unsafe impl Backend for Pinned {
    fn acquire(&self, request: Request<'_>) -> Result<Region, Error> {
        aligned_region(
            request.rounded_size(PAGE_BYTES)?,
            request.alignment(),
            |size| self.allocate(size),
            // SAFETY: it is given only what was just allocated.
            |base| unsafe { self.0.undo(Resource::Pinned { base }) },
        )
    }

    unsafe fn release(&self, region: Region) -> Result<(), Error> {
        let [base, _] = region.token;
        // SAFETY: the caller's promise, and the token is the allocation's base.
        Ok(unsafe { self.0.give_back(Resource::Pinned { base }) }?)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::RELEASE_WAITS
    }

    fn granule(&self) -> u64 {
        PAGE_BYTES
    }

    fn host_access(&self) -> Option<&dyn HostAccess> {
        Some(self)
    }
}

// SAFETY: addresses are host pointers, to pages that the driver mapped, so their
// bytes have values.
unsafe impl HostAccess for Pinned {
    fn pointer(&self, address: u64) -> NonNull<u8> {
        NonNull::new(with_exposed_provenance_mut(address as usize)).unwrap_or(NonNull::dangling())
    }
}
