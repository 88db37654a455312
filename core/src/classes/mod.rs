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
use piles::{Class, Entry, Link, NONE, place_of, rehash};

#[derive(Clone, Copy)]
struct Rounding {
    granule: u64,
    /// `None` for exact sizes, else the classes and their base-2 logarithm plus one.
    per_doubling: Option<(u32, u32)>,
}

impl Rounding {
    #[inline(always)]
    fn round(self, size: u64) -> Option<u64> {
        let mut mask = self.granule.wrapping_sub(1);
        if let Some((_, shift)) = self.per_doubling {
            mask |= u64::MAX >> (size | 1).leading_zeros() >> (shift % 64);
        }
        Some(size.checked_add(mask)? & !mask)
    }

    fn size_of(self, entry: &Entry) -> u64 {
        self.round(entry.bytes).unwrap_or(entry.bytes)
    }
}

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
    classes: S::Blocks<Class>,
    /// How many of `classes` are not vacant.
    class_count: usize,
    unused: u32,
    /// The class that eviction tries next.
    hand: usize,
    rounding: Rounding,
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
            classes: Table::EMPTY,
            class_count: 0,
            unused: NONE,
            hand: 0,
            rounding: Rounding {
                granule: 256,
                per_doubling: None,
            },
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
        this.rounding.per_doubling = Some((classes, classes.trailing_zeros() + 1));
        this
    }

    /// Sets the least size and alignment; 256 by default. Unless it is a power
    /// of two, allocating is [`Error::BadAlignment`].
    #[must_use]
    pub const fn granule(mut self, bytes: u64) -> Self {
        self.set_granule(bytes);
        self
    }

    pub(crate) const fn set_granule(&mut self, bytes: u64) {
        self.rounding.granule = bytes;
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

    fn link(&mut self, link: Link) -> &mut u32 {
        match link {
            Link::Top(class) => &mut self.classes[class].top,
            Link::Below(id) => &mut self.entries[id as usize].below,
        }
    }

    fn uncache(&mut self, link: Link, id: u32) {
        let Entry {
            below, region_size, ..
        } = self.entries[id as usize];
        self.cached_bytes -= region_size;
        *self.link(link) = below;
    }

    fn rehash(&mut self) {
        let rounding = self.rounding;
        self.class_count = rehash(&mut self.classes, &mut self.entries, |entry| {
            rounding.size_of(entry)
        });
    }

    /// Gives the place of a size's class, adding the class if it is new.
    fn class_for(&mut self, size: u64) -> Result<u32, Error> {
        if let Some(at) = place_of(&self.classes, size).filter(|&at| self.classes[at].size == size)
        {
            return Ok(at as u32);
        }
        if 4 * self.class_count >= self.classes.len() {
            self.rehash();
            // A sparse table has few collisions, and one in step with the entries few rehashes.
            let wanted = (8 * self.class_count + 8).max(self.entries.len() / 64);
            while self.classes.len() < wanted
                && self.classes.try_push(Class::VACANT, "blocks").is_ok()
            {}
            self.rehash();
        }
        let at = place_of(&self.classes, size).ok_or(Error::BookkeepingFull { what: "blocks" })?;
        self.classes[at].size = size;
        self.class_count += 1;
        Ok(at as u32)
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
        let top = &mut self.classes.get_mut(entry.class as usize)?.top;
        entry.below = core::mem::replace(top, block.ticket.slot);
        (entry.bytes, entry.stamp) = (block.size, Stamp::free(mark));
        self.cached_bytes = cached_bytes;
        Some(freed)
    }

    /// The newest cached block that suits the request and whose mark `accepts` likes.
    fn search(
        &self,
        request: &Request<'_>,
        size: u64,
        mut accepts: impl FnMut(Mark) -> bool,
    ) -> Option<(Link, u32)> {
        let class = place_of(&self.classes, size)?;
        let (mut link, mut id) = (Link::Top(class), self.classes[class].top);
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
        for class in 0..self.classes.len() {
            if self.cached_bytes <= keep_bytes {
                break;
            }
            let mut link = Link::Top(class);
            while self.cached_bytes > keep_bytes && *self.link(link) != NONE {
                if !self.evict(link, supply, progress)? {
                    link = Link::Below(*self.link(link));
                }
            }
        }
        Ok(())
    }

    /// Restores C3 after entry `id` was cached, looking at a bounded number of classes.
    fn shed(&mut self, id: u32, supply: &mut dyn Supply) -> Result<(), Error> {
        let Entry {
            class, region_size, ..
        } = self.entries[id as usize];
        // Other sizes go first, so that the cache follows a workload that changes.
        let turns = if region_size <= self.idle_limit {
            self.classes.len().min(256)
        } else {
            0
        };
        for _ in 0..turns {
            self.hand = (self.hand + 1) % self.classes.len();
            while self.hand != class as usize
                && self.evict(Link::Top(self.hand), supply, &mut ()) == Ok(true)
            {
                if self.cached_bytes <= self.idle_limit {
                    return Ok(());
                }
            }
        }
        self.evict(Link::Top(class as usize), supply, &mut ())
            .map(drop)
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
        let class = self.class_for(size)?;
        let region = supply.acquire(
            Request::new(size)
                .align(request.alignment().max(self.rounding.granule))
                .on(request.timeline()),
        )?;
        let entry = Entry {
            address: region.address,
            region_size: region.size,
            token: region.token,
            bytes: size,
            stamp: Stamp::UNUSED,
            below: NONE,
            class,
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
        match self.rounding.round(requested_bytes) {
            Some(size) => Ok(size),
            None => check_granule(self.rounding.granule)
                .and(Err(Error::SizeOverflow { requested_bytes })),
        }
    }

    #[inline(always)]
    fn take(&mut self, request: &Request<'_>, size: u64, tag: TagId) -> Option<Block> {
        let class = place_of(&self.classes, size)?;
        let top = &mut self.classes[class].top;
        let (id, entry) = (*top, self.entries.get(*top as usize)?);
        if !entry.stamp.mark().admits(request.timeline())
            || entry.address & (request.alignment() - 1) != 0
        {
            return None;
        }
        *top = entry.below;
        self.cached_bytes -= entry.region_size;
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
        check_granule(self.rounding.granule)?;
        if self
            .rounding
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
            let _ = self.shed(block.ticket.slot, supply);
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
                    BlockInfo::live(address, self.rounding.round(bytes).unwrap_or(bytes), bytes),
                    below,
                );
            }
        }
    }

    fn check_held(&self) -> Result<u64, Corruption> {
        let mut piled = 0;
        for (at, class) in self.classes.iter().enumerate() {
            let top = self.entries.get(class.top as usize);
            let pile = core::iter::successors(top, |entry| self.entries.get(entry.below as usize));
            for entry in pile.take(self.entries.len() + 1) {
                Corruption::unless(
                    entry.stamp.is_free() && entry.class as usize == at,
                    "C1: piles hold their own",
                )?;
                piled += 1;
            }
        }
        for entry in self
            .entries
            .iter()
            .filter(|entry| entry.stamp != Stamp::UNUSED)
        {
            let place = place_of(&self.classes, self.rounding.size_of(entry));
            Corruption::unless(
                place == Some(entry.class as usize),
                "C2: classes can be found",
            )?;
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
        self.entries.bytes() + self.classes.bytes()
    }
}
