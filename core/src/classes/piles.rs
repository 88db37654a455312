//! Cached blocks, in a pile for each size, found by a hash of that size.
//!
//! C1. Each cached entry is in one pile, which holds all those of its size.
//! C2. Each pile's top is in the chain of the bucket that its size hashes to.

use crate::backend::Region;
use crate::reuse::Stamp;

pub(super) const NONE: u32 = u32::MAX;
pub(super) const MAX_BUCKETS: usize = 1 << 16;

#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub address: u64,
    pub region_size: u64,
    pub token: [u64; 2],
    /// Live: the bytes requested. Cached: the block's size.
    pub bytes: u64,
    pub stamp: Stamp,
    /// Cached: the next older in its pile. Unused: the next unused. Live: its tag.
    pub below: u32,
    /// For the top of a pile: the top of the bucket's next pile.
    pub beside: u32,
}

impl Entry {
    pub fn region(&self) -> Region {
        Region {
            token: self.token,
            ..Region::new(self.address, self.region_size)
        }
    }
}

/// Where a cached entry's index is written.
#[derive(Clone, Copy)]
pub(super) enum Link {
    Bucket(usize),
    Beside(u32),
    Below(u32),
}

/// The number of buckets is a power of two, or 0 before there is any entry.
#[inline(always)]
pub(super) fn bucket_of(size: u64, buckets: usize) -> usize {
    (size.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48) as usize & buckets.wrapping_sub(1)
}

/// The tables as slices, whose addresses and lengths can stay in registers.
pub(super) struct Piles<'a> {
    pub entries: &'a mut [Entry],
    pub buckets: &'a mut [u32],
}

impl Piles<'_> {
    #[inline(always)]
    pub fn link(&mut self, link: Link) -> &mut u32 {
        match link {
            Link::Bucket(bucket) => &mut self.buckets[bucket],
            Link::Beside(id) => &mut self.entries[id as usize].beside,
            Link::Below(id) => &mut self.entries[id as usize].below,
        }
    }

    /// Calls `then` with the top of the pile of `size`, or with the `NONE` at the
    /// end of its bucket. The first in a bucket gets its own, shorter, copy of `then`.
    #[inline(always)]
    pub fn at_pile<R>(
        &mut self,
        size: u64,
        then: impl FnOnce(&mut Self, Link, u32) -> Option<R>,
    ) -> Option<R> {
        let bucket = bucket_of(size, self.buckets.len());
        let mut id = *self.buckets.get(bucket)?;
        let other = |id: u32| {
            Some(
                self.entries
                    .get(id as usize)
                    .filter(|top| top.bytes != size)?
                    .beside,
            )
        };
        let Some(mut next) = other(id) else {
            return then(self, Link::Bucket(bucket), id);
        };
        while let Some(further) = other(next) {
            (id, next) = (next, further);
        }
        then(self, Link::Beside(id), next)
    }

    #[inline(always)]
    pub fn remove(&mut self, link: Link, id: u32) {
        let Entry { below, beside, .. } = self.entries[id as usize];
        *self.link(link) = match (self.entries.get_mut(below as usize), link) {
            (_, Link::Below(_)) => below,
            (None, _) => beside,
            (Some(new_top), _) => {
                new_top.beside = beside;
                below
            }
        };
    }

    /// Puts entry `id` on the pile of `size`.
    #[inline(always)]
    pub fn add(&mut self, id: u32, size: u64) {
        self.at_pile(
            size,
            #[inline(always)]
            |piles, link, below| {
                let beside = piles
                    .entries
                    .get(below as usize)
                    .map_or(NONE, |top| top.beside);
                let entry = &mut piles.entries[id as usize];
                (entry.bytes, entry.below, entry.beside) = (size, below, beside);
                *piles.link(link) = id;
                Some(())
            },
        );
    }

    /// Restores C2 after the buckets were doubled.
    pub fn spread(&mut self) {
        for old in 0..self.buckets.len() / 2 {
            let mut id = core::mem::replace(&mut self.buckets[old], NONE);
            while let Some(top) = self.entries.get_mut(id as usize) {
                let first = core::mem::replace(
                    &mut self.buckets[bucket_of(top.bytes, self.buckets.len())],
                    id,
                );
                id = core::mem::replace(&mut top.beside, first);
            }
        }
    }
}
