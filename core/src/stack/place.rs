//! How a stack serves a pool: getting its region, giving it back, and overflowing.

use super::{Entry, Shadow, Stack};
use crate::block::{TagId, either_fault};
use crate::placement::{Freed, Place};
use crate::reuse::{
    Stamp, align_up, check_granule, order_after_all, release_at_drop, try_release, wants_room,
};
use crate::storage::Table;
use crate::supply::Supply;
use crate::{Block, BlockInfo, Corruption, Error, Mark, Placement, Progress, Request, Storage};

impl<S: Storage> Stack<S> {
    fn set_range(&mut self, base: u64, end: u64) {
        self.earlier_peak_bytes = self.stats().peak_bytes;
        (self.base, self.top, self.high, self.end) = (base, base, base, end);
        self.shadows.clear();
    }

    /// Gets the region, if the backend has room for it and the request would fit there.
    fn open(
        &mut self,
        request: &Request<'_>,
        size: u64,
        supply: &mut dyn Supply,
        progress: &mut dyn Progress,
    ) -> Result<(), Error> {
        let mask = !(self.granule - 1);
        let ask = |bytes: u64| {
            Request::new(bytes & mask)
                .align(self.granule)
                .on(request.timeline())
        };
        let wanted = self
            .capacity_bytes
            .min(supply.backend().capacity().unwrap_or(u64::MAX));
        if wanted < size {
            return Ok(());
        }
        let region = match supply.acquire(ask(wanted), progress) {
            Err(Error::NeverFits { capacity_bytes, .. }) if capacity_bytes >= size => {
                supply.acquire(ask(capacity_bytes), progress)
            }
            outcome => outcome,
        };
        match region {
            Ok(region) => {
                self.set_range(region.address, region.address + region.size);
                (self.owned, self.capacity_bytes) = (Some(region), region.size);
                self.shadows
                    .extend((!region.mark.is_idle()).then_some(Shadow {
                        end: self.end,
                        mark: region.mark,
                    }));
                Ok(())
            }
            Err(error) if error.is_out_of_memory() || wants_room(&error) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Gives an owned region back if it is empty and its work allows.
    fn close(&mut self, supply: &mut dyn Supply) -> Result<bool, Error> {
        let (Some(region), 0, Some(mark)) = (self.owned, self.depth, Mark::join_all(self.marks()))
        else {
            return Ok(false);
        };
        try_release(supply, region, mark, || {
            self.owned = None;
            self.set_range(0, 0);
        })
    }

    /// Serves a request from the region, waiting for other timelines if it must. `None` if it is too full.
    fn take_in_order(
        &mut self,
        request: &Request<'_>,
        size: u64,
        tag: TagId,
        progress: &mut dyn Progress,
    ) -> Result<Option<Block>, Error> {
        let Some(span) = self
            .span(self.top, request, size)
            .filter(|&(_, end)| end <= self.end)
        else {
            return match self.entries[..self.depth].last() {
                Some(stuck) if stuck.stamp.is_free() => Err(Error::WouldBlock {
                    mark: stuck.stamp.mark(),
                }),
                _ => Ok(None),
            };
        };
        if self.depth == self.entries.len() {
            let blank = Entry {
                floor: 0,
                address: 0,
                requested_bytes: 0,
                stamp: Stamp::UNUSED,
                tag: 0,
            };
            self.entries.try_push(blank, "blocks")?;
        }
        order_after_all(self.marks_below(span.1), request.timeline(), progress)?;
        self.high = self.high.max(span.1);
        self.cover(span.1);
        Ok(self.push(request, span, tag))
    }
}

impl<S: Storage> Placement for Stack<S> {}

impl<S: Storage> Place for Stack<S> {
    type Storage = S;

    #[inline(always)]
    fn size_for(&self, request: &Request<'_>) -> Result<u64, Error> {
        (request.rounded_size(self.granule))
            .or_else(|error| check_granule(self.granule).and(Err(error)))
    }

    fn borrowed_bytes(&self) -> u64 {
        if self.owned.is_some() {
            0
        } else {
            self.end - self.base
        }
    }

    #[inline(always)]
    fn take(&mut self, request: &Request<'_>, size: u64, tag: TagId) -> Option<Block> {
        let span = self
            .span(self.top, request, size)
            .filter(|&(_, end)| end <= self.high)?;
        if !self.shadows.is_empty() {
            let admitted = self
                .marks_below(span.1)
                .all(|mark| mark.admits(request.timeline()));
            if !admitted || self.depth == self.entries.len() {
                return None;
            }
            self.cover(span.1);
        }
        self.push(request, span, tag)
    }

    fn take_slowly(
        &mut self,
        request: &Request<'_>,
        size: u64,
        tag: TagId,
        supply: &mut dyn Supply,
        progress: &mut dyn Progress,
    ) -> Result<Block, Error> {
        check_granule(self.granule)?;
        self.owner.claim(&mut self.serial.0);
        if self.base == self.end {
            self.open(request, size, supply, progress)?;
        } else if !self.base.is_multiple_of(self.granule) {
            let base = align_up(self.base, self.granule).filter(|&base| base < self.end);
            let (base, end) = base.map_or((0, 0), |base| (base, self.end));
            self.set_range(base, end);
            self.capacity_bytes = end - base;
        }
        self.settle(progress);
        let busy = match self.take_in_order(request, size, tag, progress) {
            Ok(Some(block)) => return Ok(block),
            Ok(None) => None,
            Err(Error::WouldBlock { mark }) => Some(mark),
            Err(error) => return Err(error),
        };
        let mut outcome = self
            .overflow
            .take_slowly(request, size, tag, supply, progress);
        if outcome.as_ref().is_err_and(wants_room) && self.close(supply)? {
            outcome = self
                .overflow
                .take_slowly(request, size, tag, supply, progress);
        }
        // An empty region that only unfinished work keeps from the backend is worth waiting for too.
        let is_empty = self.owned.is_some() && self.depth == 0;
        let busy = busy.or_else(|| is_empty.then(|| self.marks().next())?);
        let block = outcome.map_err(|error| match (busy, error) {
            (Some(mark), _) if wants_room(&error) || error.is_out_of_memory() => {
                Error::WouldBlock { mark }
            }
            // A borrowed region may be larger than anything that the backend has.
            (_, Error::NeverFits { .. }) if size <= self.end - self.base => Error::DeviceFull {
                requested_bytes: size,
                free_bytes: self.end - self.top,
            },
            _ => error,
        })?;
        self.overflow_bytes += size;
        self.overflow_peak_bytes = self.overflow_peak_bytes.max(self.overflow_bytes);
        Ok(block)
    }

    #[inline(always)]
    fn put_fast(&mut self, block: &Block, mark: Mark) -> Option<Freed> {
        let slot = block.ticket.slot as usize;
        let entry = self
            .entries
            .get_mut(slot)
            .filter(|entry| block.ticket.matches(self.owner, entry.stamp.0))?;
        entry.stamp = Stamp::free(mark);
        let (freed, floor) = (
            Freed {
                requested_bytes: entry.requested_bytes,
                tag: entry.tag,
            },
            entry.floor,
        );
        if slot + 1 == self.depth && self.buried == 0 && self.cast_shadow(mark) {
            (self.depth, self.top) = (slot, floor);
        } else {
            self.buried += 1;
            self.collapse();
        }
        Some(freed)
    }

    fn put(&mut self, block: &Block, mark: Mark, supply: &mut dyn Supply) -> Result<Freed, Error> {
        if let Some(freed) = self.put_fast(block, mark) {
            return Ok(freed);
        }
        let overflowed = self.overflow.put(block, mark, supply);
        let freed =
            overflowed.map_err(|error| either_fault(block.ticket.fault(self.owner), error))?;
        self.overflow_bytes -= block.size;
        Ok(freed)
    }

    fn trim(
        &mut self,
        target_bytes: u64,
        supply: &mut dyn Supply,
        progress: &mut dyn Progress,
    ) -> Result<(), Error> {
        self.overflow.trim(target_bytes, supply, progress)?;
        self.settle(progress);
        if supply.held_bytes() > target_bytes {
            self.close(supply)?;
        }
        Ok(())
    }

    fn release_all(&mut self, supply: &mut dyn Supply) {
        self.overflow.release_all(supply);
        if let Some(region) = self.owned.take() {
            release_at_drop(supply, region, Mark::join_all(self.marks()));
        }
    }

    fn walk_blocks(&self, visit: &mut dyn FnMut(BlockInfo, TagId)) {
        self.walk_region(visit);
        self.overflow.walk_blocks(visit);
    }

    fn check_held(&self) -> Result<u64, Corruption> {
        self.check_region()?;
        Ok(self.owned.map_or(0, |region| region.size) + self.overflow.check_held()?)
    }

    fn bookkeeping_bytes(&self) -> usize {
        self.entries.bytes() + self.overflow.bookkeeping_bytes()
    }
}
