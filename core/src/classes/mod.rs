//! A cache of freed blocks by size, newest first. Each block is a region of its own.
//!
//! C3. Cached bytes with no mark never pass the idle limit, unless the backend
//!     fails to take a region back.

mod by_size;
mod check;
mod place;
mod supply;

use crate::block::{TagId, Ticket};
use crate::owner::Owner;
use crate::placement::Freed;
use crate::reuse::Stamp;
use crate::storage::Table;
use crate::{Block, Error, Limit, Mark, Request, Storage};
use by_size::{Class, Entry, Link, NONE, place_of, rehash};
use core::fmt;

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

    /// The entries that have a region: live or cached.
    fn held(&self) -> impl Iterator<Item = &Entry> {
        self.entries
            .iter()
            .filter(|entry| entry.stamp != Stamp::UNUSED)
    }

    fn cached(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| entry.stamp.is_free())
    }
}

impl<S: Storage> fmt::Debug for SizeClasses<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SizeClasses")
            .field("cached_bytes", &self.cached_bytes)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod corruption;
