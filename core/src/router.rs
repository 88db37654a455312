//! Sends small requests one way and large ones another.

use crate::backend::{Backend, Capabilities, Region};
use crate::block::{TagId, either_fault};
use crate::placement::{Freed, Place};
use crate::reuse::keeps_marks;
use crate::supply::Supply;
use crate::{Block, BlockInfo, Corruption, Error, Mark, Placement, Progress, Request};

/// Joins two placements, or two backends such as locked pools, by request size.
///
/// Two placements make a placement: they share one pool's backend, budgets and
/// accounts, and each gives back its idle memory before the other fails. Two
/// backends make a backend, which offers no access to their memory. Their addresses
/// must not overlap.
#[derive(Debug)]
pub struct Router<Small, Large> {
    threshold_bytes: u64,
    small: Small,
    large: Large,
}

impl<Small, Large> Router<Small, Large> {
    /// Requests for up to `threshold_bytes` go to `small`, and the rest to `large`.
    pub const fn new(threshold_bytes: u64, small: Small, large: Large) -> Self {
        Self {
            threshold_bytes,
            small,
            large,
        }
    }

    /// What serves small requests.
    pub fn small(&self) -> &Small {
        &self.small
    }

    /// What serves large requests.
    pub fn large(&self) -> &Large {
        &self.large
    }

    #[inline(always)]
    fn is_small(&self, bytes: u64) -> bool {
        bytes <= self.threshold_bytes
    }
}

impl<Small: Placement, Large: Placement> Placement for Router<Small, Large> {}

impl<Small: Placement, Large: Placement> Place for Router<Small, Large> {
    type Storage = Large::Storage;

    #[inline(always)]
    fn size_for(&self, request: &Request<'_>) -> Result<u64, Error> {
        if self.is_small(request.size()) {
            self.small.size_for(request)
        } else {
            self.large.size_for(request)
        }
    }

    fn least_size(&self) -> u64 {
        self.small.least_size().min(self.large.least_size())
    }

    fn borrowed_bytes(&self) -> u64 {
        self.small
            .borrowed_bytes()
            .saturating_add(self.large.borrowed_bytes())
    }

    #[inline(always)]
    fn take(&mut self, request: &Request<'_>, size: u64, tag: TagId) -> Option<Block> {
        if self.is_small(request.size()) {
            self.small.take(request, size, tag)
        } else {
            self.large.take(request, size, tag)
        }
    }

    fn take_slowly(
        &mut self,
        request: &Request<'_>,
        size: u64,
        tag: TagId,
        supply: &mut dyn Supply,
        progress: &mut dyn Progress,
    ) -> Result<Block, Error> {
        let mut attempt = |last: bool| {
            let small = self.is_small(request.size());
            if last && small {
                self.large.trim(0, supply, progress)?;
            } else if last {
                self.small.trim(0, supply, progress)?;
            }
            if small {
                self.small.take_slowly(request, size, tag, supply, progress)
            } else {
                self.large.take_slowly(request, size, tag, supply, progress)
            }
        };
        attempt(false).or_else(|error| {
            if error.is_shortage() {
                attempt(true)
            } else {
                Err(error)
            }
        })
    }

    #[inline(always)]
    fn put_fast(&mut self, block: &Block, mark: Mark) -> Option<Freed> {
        match self.small.put_fast(block, mark) {
            None => self.large.put_fast(block, mark),
            freed => freed,
        }
    }

    fn put(&mut self, block: &Block, mark: Mark, supply: &mut dyn Supply) -> Result<Freed, Error> {
        self.small.put(block, mark, supply).or_else(|first| {
            let freed = self.large.put(block, mark, supply);
            freed.map_err(|second| either_fault(first, second))
        })
    }

    fn trim(
        &mut self,
        target_bytes: u64,
        supply: &mut dyn Supply,
        progress: &mut dyn Progress,
    ) -> Result<(), Error> {
        self.large.trim(target_bytes, supply, progress)?;
        self.small.trim(target_bytes, supply, progress)
    }

    fn release_all(&mut self, supply: &mut dyn Supply) {
        self.small.release_all(supply);
        self.large.release_all(supply);
    }

    fn walk_blocks(&self, visit: &mut dyn FnMut(BlockInfo, TagId)) {
        self.small.walk_blocks(visit);
        self.large.walk_blocks(visit);
    }

    fn check_held(&self) -> Result<u64, Corruption> {
        Ok(self.small.check_held()? + self.large.check_held()?)
    }

    fn bookkeeping_bytes(&self) -> usize {
        self.small.bookkeeping_bytes() + self.large.bookkeeping_bytes()
    }
}

// SAFETY: each region is one of the two backends', and its size says which.
#[allow(unsafe_code, reason = "a router of backends is a backend")]
unsafe impl<Small: Backend, Large: Backend> Backend for Router<Small, Large> {
    fn acquire(&self, request: Request<'_>) -> Result<Region, Error> {
        self.acquire_with(request, &mut ())
    }

    fn acquire_with(
        &self,
        request: Request<'_>,
        progress: &mut dyn Progress,
    ) -> Result<Region, Error> {
        if !self.is_small(request.rounded_size(self.small.granule())?) {
            // Rounding may be all that takes it past the threshold.
            let size = request.size().max(self.threshold_bytes + 1);
            return self.large.acquire_with(request.with_size(size), progress);
        }
        let region = self.small.acquire_with(request, progress)?;
        // The small side may round up further, and `release` goes by the size alone.
        if self.is_small(region.size) {
            return Ok(region);
        }
        // SAFETY: the region is just as the backend gave it, and was never used.
        unsafe { self.small.release(region) }?;
        self.large
            .acquire_with(request.with_size(self.threshold_bytes + 1), progress)
    }

    unsafe fn release(&self, region: Region) -> Result<(), Error> {
        let side: &dyn Backend = if self.is_small(region.size) {
            &self.small
        } else {
            &self.large
        };
        // SAFETY: `acquire_with` keeps each side's regions on its side of the threshold.
        unsafe { side.release(region) }
    }

    fn capacity(&self) -> Option<u64> {
        self.small.capacity()?.checked_add(self.large.capacity()?)
    }

    fn granule(&self) -> u64 {
        self.small.granule().min(self.large.granule())
    }

    fn capabilities(&self) -> Capabilities {
        if keeps_marks(&self.small) && keeps_marks(&self.large) {
            Capabilities::MARKS
        } else {
            Capabilities::NONE
        }
    }
}
