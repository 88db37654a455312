//! Scratch memory: one region used from the bottom up, and overflow to the backend.
//!
//! S1. The first `depth` entries lie in address order between `base` and `top`.
//! S2. The last of them is live, unless there was no room for its shadow.
//! S3. Shadows lie above `top`, the lowest last. Each covers the work on the
//!     bytes from the one below it, or from `top`, to its own end.

use crate::backend::Region;
use crate::block::{Owner, TagId, Ticket};
use crate::placement::{Freed, Place, Supply};
use crate::reuse::{
    Stamp, align_up, check_granule, order_after_all, release_at_drop, try_release, wants_room,
};
use crate::storage::{Few, Table};
use crate::{
    Block, BlockInfo, BlockState, Corruption, Error, Limit, Mark, Placement, Progress, Request,
    SizeClasses, Storage,
};
use core::fmt;

#[derive(Clone, Copy)]
struct Entry {
    /// The top before this block, and so the start of its padding.
    floor: u64,
    address: u64,
    requested_bytes: u64,
    stamp: Stamp,
    tag: TagId,
}

/// Work that may still use memory above the top.
#[derive(Clone, Copy)]
struct Shadow {
    end: u64,
    mark: Mark,
}

/// How full a [`Stack`] is, and has been.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StackStats {
    /// The size of its region.
    pub capacity_bytes: u64,
    /// The bytes above the top.
    pub left_bytes: u64,
    /// The highest that the top has been.
    pub peak_bytes: u64,
    /// The bytes handed out that did not fit in the region.
    pub overflow_bytes: u64,
    /// The most of those that were out at once.
    pub overflow_peak_bytes: u64,
}

/// Hands out scratch memory by moving a pointer.
///
/// Blocks may be freed in any order; a block's memory is reused once all those
/// above it have gone too. A request that doesn't fit gets a region of its own
/// from the backend, which goes back when it is freed.
pub struct Stack<S: Storage> {
    entries: S::Blocks<Entry>,
    depth: usize,
    /// How many of the first `depth` entries have been freed.
    buried: usize,
    top: u64,
    /// The highest that `top` has been, so that one comparison guards both the peak and the end.
    high: u64,
    granule: u64,
    owner: Owner,
    serial: Stamp,
    shadows: heapless::Vec<Shadow, 8>,
    base: u64,
    /// Equal to `base` while there is no region.
    end: u64,
    capacity_bytes: u64,
    owned: Option<Region>,
    earlier_peak_bytes: u64,
    overflow: SizeClasses<Few<S>>,
    overflow_bytes: u64,
    overflow_peak_bytes: u64,
}

impl<S: Storage> Stack<S> {
    /// A stack that gets `capacity_bytes` from the backend when it is first
    /// used, or the whole device if that is smaller. With 0, every request overflows.
    pub const fn new(capacity_bytes: u64) -> Self {
        Self {
            entries: Table::EMPTY,
            depth: 0,
            buried: 0,
            top: 0,
            high: 0,
            granule: 256,
            owner: Owner::UNSET,
            serial: Stamp::FIRST,
            shadows: heapless::Vec::new(),
            base: 0,
            end: 0,
            capacity_bytes,
            owned: None,
            earlier_peak_bytes: 0,
            overflow: SizeClasses::exact().idle_limit(Limit::Bytes(0)),
            overflow_bytes: 0,
            overflow_peak_bytes: 0,
        }
    }

    /// A stack in memory that the caller holds. It is not counted as held, and never given back.
    ///
    /// # Safety
    /// The range is memory of the pool's backend that stays usable, and that
    /// nothing else uses, until the pool is dropped.
    #[allow(unsafe_code, reason = "a pool passes this memory on as its backend's")]
    pub const unsafe fn borrowed(address: u64, size: u64) -> Self {
        let mut stack = Self::new(size);
        (stack.base, stack.top, stack.high) = (address, address, address);
        stack.end = address.saturating_add(size);
        stack
    }

    /// Sets the least size and alignment; 256 by default. Unless it is a power
    /// of two, allocating is [`Error::BadAlignment`].
    #[must_use]
    pub const fn granule(mut self, bytes: u64) -> Self {
        self.granule = bytes;
        self.overflow.set_granule(bytes);
        self
    }

    /// The bytes left, and both high-water marks.
    pub fn stats(&self) -> StackStats {
        StackStats {
            capacity_bytes: self.capacity_bytes,
            left_bytes: self.capacity_bytes - (self.top - self.base),
            peak_bytes: self.earlier_peak_bytes.max(self.high - self.base),
            overflow_bytes: self.overflow_bytes,
            overflow_peak_bytes: self.overflow_peak_bytes,
        }
    }

    /// Where a block would start and end, if the top were at `floor`.
    #[inline(always)]
    fn span(&self, floor: u64, request: &Request<'_>, size: u64) -> Option<(u64, u64)> {
        // `floor` is on a granule from the first slow request on.
        let address = align_up(floor, request.alignment())?;
        Some((address, address.checked_add(size)?))
    }

    /// The marks on the bytes from the top to `end`.
    #[inline(always)]
    fn marks_below(&self, end: u64) -> impl Iterator<Item = Mark> + Clone {
        let mut start = self.top;
        let reached = move |shadow: &&Shadow| core::mem::replace(&mut start, shadow.end) < end;
        self.shadows
            .iter()
            .rev()
            .take_while(reached)
            .map(|shadow| shadow.mark)
    }

    #[inline(always)]
    fn push(
        &mut self,
        request: &Request<'_>,
        (address, end): (u64, u64),
        tag: TagId,
    ) -> Option<Block> {
        let entry = self.entries.get_mut(self.depth)?;
        let stamp = self.serial.advance();
        *entry = Entry {
            floor: self.top,
            address,
            requested_bytes: request.size(),
            stamp,
            tag,
        };
        let ticket = Ticket {
            owner: self.owner,
            slot: self.depth as u32,
            serial: stamp.0,
        };
        (self.depth, self.top) = (self.depth + 1, end);
        Some(Block {
            address,
            size: end - address,
            ticket,
        })
    }

    /// Drops the shadows that a new block, which ends at `end`, takes over.
    #[inline(always)]
    fn cover(&mut self, end: u64) {
        while self.shadows.last().is_some_and(|shadow| shadow.end <= end) {
            self.shadows.pop();
        }
    }

    /// Lowers the top past the freed blocks that lie there.
    #[inline(never)]
    fn collapse(&mut self) {
        while let Some(&Entry { floor, stamp, .. }) = self.entries.get(self.depth.wrapping_sub(1)) {
            if stamp.is_live() || !self.cast_shadow(stamp.mark()) {
                return;
            }
            (self.depth, self.buried, self.top) = (self.depth - 1, self.buried - 1, floor);
        }
    }

    /// Notes work on the bytes just under the top, if there is room to.
    #[inline(always)]
    fn cast_shadow(&mut self, mark: Mark) -> bool {
        if mark.is_idle() {
            return true;
        }
        if let Some(lowest) = self.shadows.last_mut()
            && let Some(joined) = lowest.mark.join(mark)
        {
            lowest.mark = joined;
            return true;
        }
        self.shadows
            .push(Shadow {
                end: self.top,
                mark,
            })
            .is_ok()
    }

    /// Forgets the work that has finished.
    fn settle(&mut self, progress: &mut dyn Progress) {
        self.shadows
            .retain(|shadow| !progress.is_finished(shadow.mark));
        let freed = self.entries[..self.depth].iter_mut().rev();
        for entry in freed.take_while(|entry| entry.stamp.is_free()) {
            entry.stamp = Stamp::free(entry.stamp.mark().settled(progress));
        }
        self.collapse();
    }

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
        let region = match supply.acquire(ask(wanted)) {
            Err(Error::NeverFits { capacity_bytes, .. }) if capacity_bytes >= size => {
                supply.acquire(ask(capacity_bytes))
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
        let released = try_release(supply, region, mark)?;
        if released {
            self.owned = None;
            self.set_range(0, 0);
        }
        Ok(released)
    }

    /// The marks on all free bytes of the region, the freed blocks' first and from the top down.
    fn marks(&self) -> impl Iterator<Item = Mark> {
        let freed = self.entries[..self.depth]
            .iter()
            .rev()
            .filter(|entry| entry.stamp.is_free());
        freed
            .map(|entry| entry.stamp.mark())
            .chain(self.shadows.iter().map(|shadow| shadow.mark))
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
        self.owner.claim();
        if self.base == self.end {
            self.open(request, size, supply)?;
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
        let busy = busy.or(self
            .owned
            .filter(|_| self.depth == 0)
            .and(self.marks().next()));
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
    fn put_quickly(&mut self, block: &Block, mark: Mark) -> Option<Freed> {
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
        if block.ticket.owner == self.owner {
            return self.put_quickly(block, mark).ok_or(Error::StaleHandle);
        }
        let freed = self.overflow.put(block, mark, supply)?;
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
        let free = |address, end: u64, mark| BlockInfo {
            address,
            size: end - address,
            state: BlockState::Free { mark },
        };
        let entries = &self.entries[..self.depth];
        let ends = entries
            .iter()
            .skip(1)
            .map(|above| above.floor)
            .chain([self.top]);
        for (
            &Entry {
                address,
                requested_bytes,
                stamp,
                tag,
                ..
            },
            end,
        ) in entries.iter().zip(ends)
        {
            if stamp.is_live() {
                visit(
                    BlockInfo::live(address, end - address, requested_bytes),
                    tag,
                );
            } else {
                visit(free(address, end, stamp.mark()), 0);
            }
        }
        let mut start = self.top;
        for shadow in self.shadows.iter().rev().chain(&[Shadow {
            end: self.end,
            mark: Mark::IDLE,
        }]) {
            if start < shadow.end {
                visit(free(start, shadow.end, shadow.mark), 0);
            }
            start = shadow.end;
        }
        self.overflow.walk_blocks(visit);
    }

    fn check_held(&self) -> Result<u64, Corruption> {
        let entries = &self.entries[..self.depth];
        let blocks = entries.iter().flat_map(|entry| {
            [
                entry.floor,
                entry.address,
                entry.address + entry.requested_bytes,
            ]
        });
        let shadows = self.shadows.iter().rev().map(|shadow| shadow.end);
        let edges = [self.base]
            .into_iter()
            .chain(blocks)
            .chain([self.top])
            .chain(shadows)
            .chain([self.end]);
        Corruption::unless(edges.is_sorted(), "S1, S3: blocks and shadows are in order")?;
        Corruption::unless(
            self.top <= self.high && self.high <= self.end,
            "S1: the peak is in the region",
        )?;
        let settled = entries
            .last()
            .is_none_or(|top| top.stamp.is_live() || !top.stamp.mark().is_idle());
        let buried = entries.iter().filter(|entry| entry.stamp.is_free()).count();
        Corruption::unless(buried == self.buried, "S1: freed blocks are counted")?;
        Corruption::unless(settled, "S2: the top block is in use")?;
        Ok(self.owned.map_or(0, |region| region.size) + self.overflow.check_held()?)
    }

    fn bookkeeping_bytes(&self) -> usize {
        self.entries.bytes() + self.overflow.bookkeeping_bytes()
    }
}

impl fmt::Display for StackStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "stack: {} of {} bytes left, peak use {}; overflow: {} bytes, peak {}",
            self.left_bytes,
            self.capacity_bytes,
            self.peak_bytes,
            self.overflow_bytes,
            self.overflow_peak_bytes
        )
    }
}
