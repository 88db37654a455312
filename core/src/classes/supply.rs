//! Regions from the backend for the cache, and back to it.

use super::SizeClasses;
use super::by_size::{Entry, Link, NONE};
use crate::reuse::{Stamp, try_release};
use crate::storage::Table;
use crate::supply::Supply;
use crate::{Error, Progress, Request, Storage};

impl<S: Storage> SizeClasses<S> {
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
        let mark = entry.stamp.mark().settled(progress);
        try_release(supply, entry.region(), mark, || {
            self.uncache(link, id);
            self.entries[id as usize] = Entry {
                stamp: Stamp::UNUSED,
                below: self.unused,
                ..entry
            };
            self.unused = id;
        })
    }

    /// Gives back all that it can, until at most `keep_bytes` are cached.
    pub(super) fn flush(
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
    pub(super) fn shed(&mut self, id: u32, supply: &mut dyn Supply) -> Result<(), Error> {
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
    pub(super) fn fetch(
        &mut self,
        request: &Request<'_>,
        size: u64,
        supply: &mut dyn Supply,
        progress: &mut dyn Progress,
    ) -> Result<u32, Error> {
        if self.unused == NONE {
            self.entries.ensure_room(1, "blocks")?;
        }
        let class = self.class_for(size)?;
        let region = supply.acquire(
            Request::new(size)
                .align(request.alignment().max(self.rounding.granule))
                .on(request.timeline()),
            progress,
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
}
