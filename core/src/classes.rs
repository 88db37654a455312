//! A cache of freed blocks by size, newest first. Each block is a region of its own.
//!
//! C1. Each cached entry is in one pile, which holds all those of its size.
//! C2. Each pile's top is in the chain of the bucket that its size hashes to.
//! C3. Cached bytes with no mark never pass the idle limit, unless the backend
//!     fails to take a region back.

use crate::backend::Region;
use crate::block::{Owner, TagId, Ticket};
use crate::placement::{Freed, Place, Supply};
use crate::reuse::{
    Stamp, check_granule, order_after_all, release_at_drop, try_release, wants_room,
};
use crate::storage::Table;
use crate::{
    Block, BlockInfo, BlockState, Corruption, Error, Limit, Mark, Placement, Progress, Request,
    Storage,
};

const BUCKETS: usize = 256;
const NONE: u32 = u32::MAX;

#[derive(Clone, Copy)]
struct Entry {
    address: u64,
    region_size: u64,
    token: [u64; 2],
    /// Live: the bytes requested. Cached: the block's size.
    bytes: u64,
    stamp: Stamp,
    /// Cached: the next older in its pile. Unused: the next unused. Live: its tag.
    below: u32,
    /// For the top of a pile: the top of the bucket's next pile.
    beside: u32,
}

impl Entry {
    fn region(&self) -> Region {
        Region {
            token: self.token,
            ..Region::new(self.address, self.region_size)
        }
    }
}

/// Where a cached entry's index is written.
#[derive(Clone, Copy)]
enum Link {
    Bucket(usize),
    Beside(u32),
    Below(u32),
}

/// Keeps freed blocks for later requests of the same size class.
///
/// A hit takes constant time while there are up to a few hundred cached sizes.
/// A miss asks the backend for that one block; if it has no room, the cache is
/// flushed and it is asked once more.
///
/// ```
/// use stowmem_core::{Fixed, Limit, MIB, SizeClasses};
/// let classes = SizeClasses::<Fixed<64>>::per_doubling(4).idle_limit(Limit::Bytes(8 * MIB));
/// ```
pub struct SizeClasses<S: Storage> {
    entries: S::Blocks<Entry>,
    buckets: [u32; BUCKETS],
    unused: u32,
    /// The bucket that eviction tries next.
    hand: u8,
    /// `None` for exact sizes.
    per_doubling: Option<u32>,
    pub(crate) granule: u64,
    cached_bytes: u64,
    idle_limit: u64,
    owner: Owner,
    serial: Stamp,
}

#[inline]
fn bucket_of(size: u64) -> usize {
    (size.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as usize
}

impl<S: Storage> SizeClasses<S> {
    /// Each multiple of the granule is a class of its own.
    pub const fn exact() -> Self {
        Self {
            entries: Table::EMPTY,
            buckets: [NONE; BUCKETS],
            unused: NONE,
            hand: 0,
            per_doubling: None,
            granule: 256,
            cached_bytes: 0,
            idle_limit: u64::MAX,
            owner: Owner::UNSET,
            serial: Stamp::FIRST,
        }
    }

    /// Rounds sizes up to one of `classes` even steps between each power of two
    /// and the next. Unless that is a power of two, allocating is [`Error::InvalidArgument`].
    pub const fn per_doubling(classes: u32) -> Self {
        let mut this = Self::exact();
        this.per_doubling = Some(classes);
        this
    }

    /// Sets the least size and alignment; 256 by default. Unless it is a power
    /// of two, allocating is [`Error::BadAlignment`].
    #[must_use]
    pub const fn granule(mut self, bytes: u64) -> Self {
        self.granule = bytes;
        self
    }

    /// Bounds the bytes kept idle; unlimited by default. It never refuses a request.
    ///
    /// A block whose work is unfinished goes back at once only to a backend that
    /// keeps marks; otherwise at the first miss or trim after that work ends.
    #[must_use]
    pub const fn idle_limit(mut self, limit: Limit) -> Self {
        self.idle_limit = limit.or_max();
        self
    }

    #[inline(always)]
    fn round(&self, size: u64) -> Option<u64> {
        let step = match self.per_doubling {
            None => self.granule,
            Some(classes) => self
                .granule
                .max(1 << (size | 1).ilog2() >> (classes.trailing_zeros() % 32)),
        };
        let mask = step.wrapping_sub(1);
        Some(size.checked_add(mask)? & !mask)
    }

    #[inline(always)]
    fn link(&mut self, link: Link) -> &mut u32 {
        match link {
            Link::Bucket(bucket) => &mut self.buckets[bucket],
            Link::Beside(id) => &mut self.entries[id as usize].beside,
            Link::Below(id) => &mut self.entries[id as usize].below,
        }
    }

    /// The top of the pile of `size`, or `NONE` at the end of its bucket.
    #[inline(always)]
    fn pile(&self, size: u64) -> (Link, u32) {
        let bucket = bucket_of(size);
        let (mut link, mut id) = (Link::Bucket(bucket), self.buckets[bucket]);
        while let Some(top) = self
            .entries
            .get(id as usize)
            .filter(|top| top.bytes != size)
        {
            (link, id) = (Link::Beside(id), top.beside);
        }
        (link, id)
    }

    #[inline(always)]
    fn uncache(&mut self, link: Link, id: u32) {
        let Entry {
            below,
            beside,
            region_size,
            ..
        } = self.entries[id as usize];
        self.cached_bytes -= region_size;
        *self.link(link) = match (self.entries.get_mut(below as usize), link) {
            (_, Link::Below(_)) => below,
            (None, _) => beside,
            (Some(new_top), _) => {
                new_top.beside = beside;
                below
            }
        };
    }

    #[inline(always)]
    fn hand_out(&mut self, slot: u32, request: &Request<'_>, size: u64, tag: TagId) -> Block {
        let stamp = self.serial.advance();
        let entry = &mut self.entries[slot as usize];
        (entry.bytes, entry.stamp, entry.below) = (request.size(), stamp, tag);
        Block {
            address: entry.address,
            size,
            ticket: Ticket {
                owner: self.owner,
                slot,
                serial: stamp.0,
            },
        }
    }

    /// The newest cached block that suits the request and whose mark `accepts` likes.
    fn search(
        &self,
        request: &Request<'_>,
        size: u64,
        mut accepts: impl FnMut(Mark) -> bool,
    ) -> Option<(Link, u32)> {
        let (mut link, mut id) = self.pile(size);
        loop {
            let entry = self.entries.get(id as usize)?;
            if entry.address.is_multiple_of(request.alignment()) && accepts(entry.stamp.mark()) {
                return Some((link, id));
            }
            (link, id) = (Link::Below(id), entry.below);
        }
    }

    /// Gives a cached entry's region back if it can, and says whether it did.
    fn evict(
        &mut self,
        link: Link,
        supply: &mut dyn Supply,
        progress: &mut dyn Progress,
    ) -> Result<bool, Error> {
        let id = *self.link(link);
        let Some(&entry) = self.entries.get(id as usize) else {
            return Ok(false);
        };
        let released = try_release(supply, entry.region(), entry.stamp.mark().settled(progress))?;
        if released {
            self.uncache(link, id);
            self.entries[id as usize] = Entry {
                stamp: Stamp::UNUSED,
                below: self.unused,
                ..entry
            };
            self.unused = id;
        }
        Ok(released)
    }

    /// Gives back all that it can, until at most `keep_bytes` are cached.
    fn flush(
        &mut self,
        keep_bytes: u64,
        supply: &mut dyn Supply,
        progress: &mut dyn Progress,
    ) -> Result<(), Error> {
        for bucket in 0..BUCKETS {
            let mut top = Link::Bucket(bucket);
            while self.cached_bytes > keep_bytes && *self.link(top) != NONE {
                if self.evict(top, supply, progress)? {
                    continue;
                }
                let stuck = *self.link(top);
                let mut link = Link::Below(stuck);
                while self.cached_bytes > keep_bytes && *self.link(link) != NONE {
                    if !self.evict(link, supply, progress)? {
                        link = Link::Below(*self.link(link));
                    }
                }
                top = Link::Beside(stuck);
            }
        }
        Ok(())
    }

    /// Restores C3 after a block of `size` was cached, in a bounded number of steps.
    #[cold]
    fn shed(&mut self, size: u64, supply: &mut dyn Supply) -> Result<(), Error> {
        // Other sizes go first, so that the cache follows a workload that changes.
        let turns = if size <= self.idle_limit { BUCKETS } else { 0 };
        for _ in 0..turns {
            let bucket = usize::from(self.hand);
            self.hand = self.hand.wrapping_add(1);
            while bucket != bucket_of(size)
                && self.evict(Link::Bucket(bucket), supply, &mut ()) == Ok(true)
            {
                if self.cached_bytes <= self.idle_limit {
                    return Ok(());
                }
            }
        }
        self.evict(self.pile(size).0, supply, &mut ()).map(drop)
    }

    /// Gets a new region, and gives its entry.
    fn fetch(
        &mut self,
        request: &Request<'_>,
        size: u64,
        supply: &mut dyn Supply,
    ) -> Result<u32, Error> {
        if self.unused == NONE {
            self.entries.ensure_room(1, "blocks")?;
        }
        let region = supply.acquire(
            Request::new(size)
                .align(request.alignment().max(self.granule))
                .on(request.timeline()),
        )?;
        let entry = Entry {
            address: region.address,
            region_size: region.size,
            token: region.token,
            bytes: size,
            stamp: Stamp::UNUSED,
            below: NONE,
            beside: NONE,
        };
        let id = self.unused;
        match self.entries.get_mut(id as usize) {
            Some(unused) => self.unused = core::mem::replace(unused, entry).below,
            None => return Ok(self.entries.try_push(entry, "blocks")? as u32),
        }
        Ok(id)
    }

    fn cached(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| entry.stamp.is_free())
    }
}

impl<S: Storage> Placement for SizeClasses<S> {}

impl<S: Storage> Place for SizeClasses<S> {
    type Storage = S;

    #[inline(always)]
    fn size_for(&self, request: &Request<'_>) -> Result<u64, Error> {
        let requested_bytes = request.rounded_size(1)?;
        match self.round(requested_bytes) {
            Some(size) => Ok(size),
            None => check_granule(self.granule).and(Err(Error::SizeOverflow { requested_bytes })),
        }
    }

    #[inline(always)]
    fn take(&mut self, request: &Request<'_>, size: u64, tag: TagId) -> Option<Block> {
        let (link, id) = self.pile(size);
        let top = self.entries.get(id as usize)?;
        if !top.stamp.mark().admits(request.timeline())
            || top.address & (request.alignment() - 1) != 0
        {
            return None;
        }
        self.uncache(link, id);
        Some(self.hand_out(id, request, size, tag))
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
        if self
            .per_doubling
            .is_some_and(|classes| !classes.is_power_of_two())
        {
            return Err(Error::InvalidArgument(
                "the classes per doubling must be a power of two",
            ));
        }
        self.owner.claim();
        let timeline = request.timeline();
        let ready = self.search(request, size, |mark| {
            mark.admits(timeline) || progress.is_finished(mark)
        });
        if let Some((link, id)) = ready {
            self.uncache(link, id);
            return Ok(self.hand_out(id, request, size, tag));
        }
        self.flush(self.idle_limit, supply, progress)?;
        let mut fetched = self.fetch(request, size, supply);
        if self.cached_bytes > 0 && fetched.as_ref().is_err_and(wants_room) {
            self.flush(0, supply, progress)?;
            fetched = self.fetch(request, size, supply);
        }
        let id = match fetched {
            Err(error) if wants_room(&error) => {
                let Some((link, id)) =
                    self.search(request, size, |mark| progress.can_order_after(mark))
                else {
                    let busy = self.cached().next().map(|entry| entry.stamp.mark());
                    return Err(busy.map_or(error, |mark| Error::WouldBlock { mark }));
                };
                order_after_all(
                    [self.entries[id as usize].stamp.mark()].into_iter(),
                    timeline,
                    progress,
                )?;
                self.uncache(link, id);
                id
            }
            fetched => fetched?,
        };
        Ok(self.hand_out(id, request, size, tag))
    }

    #[inline(always)]
    fn put(&mut self, block: &Block, mark: Mark, supply: &mut dyn Supply) -> Result<Freed, Error> {
        let slot = block
            .ticket
            .slot_in(self.owner, |slot| Some(self.entries.get(slot)?.stamp.0))?;
        let (link, below) = self.pile(block.size);
        let beside = self
            .entries
            .get(below as usize)
            .map_or(NONE, |top| top.beside);
        let entry = &mut self.entries[slot];
        let freed = Freed {
            requested_bytes: entry.bytes,
            tag: entry.below,
        };
        (entry.bytes, entry.stamp) = (block.size, Stamp::free(mark));
        (entry.below, entry.beside) = (below, beside);
        self.cached_bytes += entry.region_size;
        *self.link(link) = slot as u32;
        if self.cached_bytes > self.idle_limit {
            // Freeing can't fail: what the backend refuses stays cached, for a trim to report.
            let _ = self.shed(block.size, supply);
        }
        Ok(freed)
    }

    fn trim(
        &mut self,
        target_bytes: u64,
        supply: &mut dyn Supply,
        progress: &mut dyn Progress,
    ) -> Result<(), Error> {
        let excess = supply.held_bytes().saturating_sub(target_bytes);
        self.flush(
            self.cached_bytes
                .saturating_sub(excess)
                .min(self.idle_limit),
            supply,
            progress,
        )
    }

    fn release_all(&mut self, supply: &mut dyn Supply) {
        for entry in self
            .entries
            .iter()
            .filter(|entry| entry.stamp != Stamp::UNUSED)
        {
            let mark = if entry.stamp.is_free() {
                entry.stamp.mark()
            } else {
                Mark::IDLE
            };
            release_at_drop(supply, entry.region(), Some(mark));
        }
    }

    fn walk_blocks(&self, visit: &mut dyn FnMut(BlockInfo, TagId)) {
        for &Entry {
            address,
            bytes,
            stamp,
            below,
            ..
        } in self.entries.iter()
        {
            if stamp.is_free() {
                visit(
                    BlockInfo {
                        address,
                        size: bytes,
                        state: BlockState::Free { mark: stamp.mark() },
                    },
                    0,
                );
            } else if stamp.is_live() {
                visit(
                    BlockInfo::live(address, self.round(bytes).unwrap_or(bytes), bytes),
                    below,
                );
            }
        }
    }

    fn check_held(&self) -> Result<u64, Corruption> {
        let chain = |first: u32, next: fn(&Entry) -> u32| {
            let first = self.entries.get(first as usize);
            core::iter::successors(first, move |entry| self.entries.get(next(entry) as usize))
                .take(self.entries.len() + 1)
        };
        let mut piled = 0;
        for (bucket, &first) in self
            .buckets
            .iter()
            .enumerate()
            .filter(|(_, first)| **first != NONE)
        {
            for top in chain(first, |top| top.beside) {
                Corruption::unless(
                    bucket_of(top.bytes) == bucket,
                    "C2: piles hash to their bucket",
                )?;
                for entry in core::iter::once(top).chain(chain(top.below, |entry| entry.below)) {
                    Corruption::unless(
                        entry.stamp.is_free() && entry.bytes == top.bytes,
                        "C1: piles have one size",
                    )?;
                    piled += 1;
                }
            }
        }
        Corruption::unless(
            piled == self.cached().count(),
            "C1: cached blocks are in piles",
        )?;
        let cached: u64 = self.cached().map(|entry| entry.region_size).sum();
        Corruption::unless(cached == self.cached_bytes, "C3: cached bytes are counted")?;
        let held = self
            .entries
            .iter()
            .filter(|entry| entry.stamp != Stamp::UNUSED);
        Ok(held.map(|entry| entry.region_size).sum())
    }

    fn bookkeeping_bytes(&self) -> usize {
        self.entries.bytes() + size_of_val(&self.buckets)
    }
}
