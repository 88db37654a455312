//! The simulator's pinned host memory: real bytes, from the global allocator.

use crate::memory::Meter;
use crate::queues::{Clock, Point, Queues};
use crate::state::Shared;
use crate::{Call, Rule, Sim};
use alloc::alloc::{Layout, alloc, dealloc};
use alloc::collections::BTreeMap;
use core::ptr::{self, NonNull};
use stowmem_core::backend::{HostAccess, Region};
use stowmem_core::{Backend, Error, Request};

const GRANULARITY: u64 = 256;

struct HostBlock {
    address: usize,
    layout: Layout,
    used: Clock,
}

impl HostBlock {
    fn new(size: u64, align: u64) -> Option<Self> {
        let layout = Layout::from_size_align(size.try_into().ok()?, align.try_into().ok()?).ok()?;
        // SAFETY: a checked request's size is not zero.
        let pointer = NonNull::new(unsafe { alloc(layout) })?;
        // SAFETY: these bytes were just allocated.
        unsafe { pointer.write_bytes(Sim::JUNK, layout.size()) };
        Some(Self {
            address: pointer.as_ptr().expose_provenance(),
            layout,
            used: Clock::default(),
        })
    }
}

impl Drop for HostBlock {
    fn drop(&mut self) {
        // SAFETY: `new` allocated this address with this layout.
        unsafe { dealloc(ptr::with_exposed_provenance_mut(self.address), self.layout) }
    }
}

#[derive(Default)]
pub(crate) struct HostBlocks {
    pub(crate) meter: Meter,
    blocks: BTreeMap<u64, HostBlock>,
}

impl HostBlocks {
    pub(crate) fn count(&self) -> usize {
        self.blocks.len()
    }

    /// Notes a queued copy to or from `pointer`, if that is ours.
    pub(crate) fn touch(&mut self, pointer: *const u8, by: Point, queues: &Queues) {
        if let Some((_, block)) = self.blocks.range_mut(..=pointer.addr() as u64).next_back()
            && pointer.addr() - block.address < block.layout.size()
        {
            queues.prune(&mut block.used);
            block.used.raise(by);
        }
    }
}

// SAFETY: each region is its own allocation, kept until it is released or the device is dropped.
unsafe impl Backend for Shared {
    fn acquire(&self, request: Request<'_>) -> Result<Region, Error> {
        self.call(Call::HostAcquire, |state| {
            let size = request.rounded_size(GRANULARITY)?;
            state.host.meter.admit(size, self.capacity())?;
            // One spare granule keeps regions from being adjacent, which one pointer could not span.
            let block = HostBlock::new(
                size.saturating_add(GRANULARITY),
                request.alignment().max(GRANULARITY),
            )
            .ok_or(Error::DeviceFull {
                requested_bytes: size,
                free_bytes: 0,
            })?;
            let region = Region::new(block.address as u64, size);
            state.host.meter.add(size);
            state.host.blocks.insert(region.address, block);
            Ok(region)
        })
    }

    unsafe fn release(&self, region: Region) -> Result<(), Error> {
        self.call(Call::HostRelease, |state| {
            let block = state.host.blocks.get(&region.address);
            let Some(block) =
                block.filter(|block| block.layout.size() as u64 - GRANULARITY == region.size)
            else {
                return Err(state.log.refuse(
                    Rule::DeadHandle,
                    region.address,
                    "not a live region",
                ));
            };
            for point in block.used.clone().points() {
                if !state.queues.is_finished(point) {
                    state.log.note(
                        Rule::RemovedUnderWork,
                        region.address,
                        "a queued copy still uses the memory",
                    );
                    // These bytes are real, so the copy must not outlive them.
                    state.finish(point);
                }
            }
            state.host.blocks.remove(&region.address);
            state.host.meter.held -= region.size;
            Ok(())
        })
    }

    #[allow(clippy::misnamed_getters, reason = "this backend is the host memory")]
    fn capacity(&self) -> Option<u64> {
        self.settings.host_capacity
    }

    fn granule(&self) -> u64 {
        GRANULARITY
    }

    fn host_access(&self) -> Option<&dyn HostAccess> {
        Some(self)
    }
}

// SAFETY: addresses are those of initialised allocations, whose provenance is exposed.
unsafe impl HostAccess for Shared {
    fn pointer(&self, address: u64) -> NonNull<u8> {
        NonNull::new(ptr::with_exposed_provenance_mut(address as usize))
            .unwrap_or(NonNull::dangling())
    }
}
