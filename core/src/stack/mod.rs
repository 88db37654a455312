//! Scratch memory: one region used from the bottom up, and overflow to the backend.
//!
//! S1. The first `depth` entries lie in address order between `base` and `top`.
//! S2. The last of them is live, unless there was no room for its shadow.
//! S3. Shadows lie above `top`, the lowest last. Each covers the work on the
//!     bytes from the one below it, or from `top`, to its own end.

mod check;
mod place;

use crate::backend::Region;
use crate::block::{TagId, Ticket};
use crate::owner::Owner;
use crate::reuse::{Stamp, align_up};
use crate::storage::{Few, Table};
use crate::{Block, Limit, Mark, Progress, Request, SizeClasses, Storage};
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
    /// of two, allocating is [`BadAlignment`](crate::Error::BadAlignment).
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

impl<S: Storage> fmt::Debug for Stack<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stack").field(&self.stats()).finish()
    }
}

#[cfg(test)]
#[cfg(not(loom))]
mod corruption;
