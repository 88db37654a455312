//! A cache of freed blocks by size, newest first. Each block is a region of its own.
//!
//! C3. Cached bytes with no mark never pass the idle limit, unless the backend
//!     fails to take a region back.

mod piles;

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
use piles::{Entry, Link, MAX_BUCKETS, NONE, Piles, bucket_of};

/// Keeps freed blocks for later requests of the same size class.
///
/// A hit takes constant time on average.
/// A miss asks the backend for that one block; if it has no room, the cache is
/// flushed and it is asked once more.
///
/// ```
/// use stowmem_core::{Fixed, Limit, MIB, SizeClasses};
/// let classes = SizeClasses::<Fixed<64>>::per_doubling(4).idle_limit(Limit::Bytes(8 * MIB));
/// ```
pub struct SizeClasses<S: Storage> {
    entries: S::Blocks<Entry>,
    buckets: S::Blocks<u32>,
    unused: u32,
    /// The bucket that eviction tries next.
    hand: usize,
    /// `None` for exact sizes, else the classes and their base-2 logarithm plus one.
    per_doubling: Option<(u32, u32)>,
    pub(crate) granule: u64,
    cached_bytes: u64,
    idle_limit: u64,
    owner: Owner,
    serial: Stamp,
}

impl<S: Storage> SizeClasses<S> {
    /// Each multiple of the granule is a class of its own.
    pub const fn exact() -> Self {
        Self {
            entries: Table::EMPTY,
            buckets: Table::EMPTY,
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
        this.per_doubling = Some((classes, classes.trailing_zeros() + 1));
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
        let mut mask = self.granule.wrapping_sub(1);
        if let Some((_, shift)) = self.per_doubling {
            mask |= u64::MAX >> (size | 1).leading_zeros() >> (shift % 64);
        }
        Some(size.checked_add(mask)? & !mask)
    }

    #[inline(always)]
    fn piles(&mut self) -> Piles<'_> {
        Piles {
            entries: &mut self.entries,
            buckets: &mut self.buckets,
        }
    }

    fn linked(&mut self, link: Link) -> u32 {
        *self.piles().link(link)
    }

    fn pile(&mut self, size: u64) -> Option<(Link, u32)> {
        self.piles().at_pile(size, |_, link, id| Some((link, id)))
    }

    fn uncache(&mut self, link: Link, id: u32) {
        self.cached_bytes -= self.entries[id as usize].region_size;
        self.piles().remove(link, id);
    }

    /// Keeps more buckets than entries, as far as there is room.
    fn add_buckets(&mut self) -> Result<(), Error> {
        let count = self.buckets.len();
        if count < MAX_BUCKETS.min(2 * self.entries.len() + 1) {
            let more = count.max(1);
            if let Err(full) = self.buckets.ensure_room(more, "blocks") {
                return if count == 0 { Err(full) } else { Ok(()) };
            }
            (count..count + more).for_each(|index| self.buckets.insert_at(index, NONE));
            self.piles().spread();
        }
        Ok(())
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

    /// Caches a block that is live here, unless that would take the cache past `limit`.
    #[inline(always)]
    fn cache(&mut self, block: &Block, mark: Mark, limit: u64) -> Option<Freed> {
        let entry = self.entries.get_mut(block.ticket.slot as usize)?;
        let cached_bytes = self.cached_bytes.wrapping_add(entry.region_size);
        if !block.ticket.matches(self.owner, entry.stamp.0) || cached_bytes > limit {
            return None;
        }
        let freed = Freed {
            requested_bytes: entry.bytes,
            tag: entry.below,
        };
        (entry.stamp, self.cached_bytes) = (Stamp::free(mark), cached_bytes);
        self.piles().add(block.ticket.slot, block.size);
        Some(freed)
    }

    /// The newest cached block that suits the request and whose mark `accepts` likes.
    fn search(
        &mut self,
        request: &Request<'_>,
        size: u64,
        mut accepts: impl FnMut(Mark) -> bool,
    ) -> Option<(Link, u32)> {
        let (mut link, mut id) = self.pile(size)?;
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
        let id = self.linked(link);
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
        for bucket in 0..self.buckets.len() {
            if self.cached_bytes <= keep_bytes {
                break;
            }
            let mut top = Link::Bucket(bucket);
            while self.cached_bytes > keep_bytes && self.linked(top) != NONE {
                if self.evict(top, supply, progress)? {
                    continue;
                }
                let stuck = self.linked(top);
                let mut link = Link::Below(stuck);
                while self.cached_bytes > keep_bytes && self.linked(link) != NONE {
                    if !self.evict(link, supply, progress)? {
                        link = Link::Below(self.linked(link));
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
        let count = self.buckets.len();
        let turns = if size <= self.idle_limit {
            count.min(256)
        } else {
            0
        };
        for _ in 0..turns {
            self.hand = (self.hand + 1) % count;
            let bucket = self.hand;
            while bucket != bucket_of(size, count)
                && self.evict(Link::Bucket(bucket), supply, &mut ()) == Ok(true)
            {
                if self.cached_bytes <= self.idle_limit {
                    return Ok(());
                }
            }
        }
        let newest = self.pile(size);
        newest.map_or(Ok(()), |(link, _)| {
            self.evict(link, supply, &mut ()).map(drop)
        })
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
            self.add_buckets()?;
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
        let (id, region_size) = self.piles().at_pile(
            size,
            #[inline(always)]
            |piles, link, id| {
                let &Entry {
                    address,
                    region_size,
                    stamp,
                    ..
                } = piles.entries.get(id as usize)?;
                if !stamp.mark().admits(request.timeline())
                    || address & (request.alignment() - 1) != 0
                {
                    return None;
                }
                piles.remove(link, id);
                Some((id, region_size))
            },
        )?;
        self.cached_bytes -= region_size;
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
            .is_some_and(|(classes, _)| !classes.is_power_of_two())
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
    fn put_quickly(&mut self, block: &Block, mark: Mark) -> Option<Freed> {
        self.cache(block, mark, self.idle_limit)
    }

    fn put(&mut self, block: &Block, mark: Mark, supply: &mut dyn Supply) -> Result<Freed, Error> {
        let freed = self
            .cache(block, mark, u64::MAX)
            .ok_or(block.ticket.fault(self.owner))?;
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
                    bucket_of(top.bytes, self.buckets.len()) == bucket,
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
        self.entries.bytes() + self.buckets.bytes()
    }
}
