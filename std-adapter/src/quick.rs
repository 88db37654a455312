//! The four common cases of allocating and freeing by address: a small block from
//! the stream's cache, and a large one from its own holes, and each going back.
//!
//! Each takes one lock, and changes nothing if it gives up. They take and return
//! only numbers, so that blocks stay in registers and no error is ever built.

use crate::Stream;
use crate::buffer::Memory;
use crate::cache::Class;
use stowmem_core::Request;
use stowmem_core::internal::PoolInternals;

impl Stream {
    #[inline(always)]
    pub(crate) fn alloc_quickly(&self, len: u64) -> Option<u64> {
        match Class::of(len) {
            Some(class) => self.alloc_small(class, len),
            None => self.alloc_large(len),
        }
    }

    /// Says whether it freed the address. `passed` is as for [`Stream::put`].
    #[inline(always)]
    pub(crate) fn free_quickly(&self, address: u64, len: u64, passed: bool) -> bool {
        if Class::of(len).is_some() {
            self.free_small(address, passed)
        } else {
            self.free_large(address, passed)
        }
    }

    #[inline(always)]
    fn alloc_small(&self, class: Class, len: u64) -> Option<u64> {
        let cache = &mut *self.0.cache.lock();
        let block = cache.take(class, len)?;
        Some(cache.raw.insert(
            Memory {
                block,
                len,
                class: Some(class),
            },
            self.timeline(),
        ))
    }

    #[inline(always)]
    fn alloc_large(&self, len: u64) -> Option<u64> {
        let timeline = self.timeline();
        let central = &mut *self.shared().central.lock_quickly();
        let block = central.pool.try_alloc(&Request::new(len).on(timeline))?;
        Some(central.raw.insert(
            Memory {
                block,
                len,
                class: None,
            },
            timeline,
        ))
    }

    /// What is in a cache's table was allocated on its stream.
    #[inline(always)]
    fn free_small(&self, address: u64, passed: bool) -> bool {
        let epoch = self.line().open_epoch();
        let mut cache = self.0.cache.lock();
        let Some(Memory {
            block,
            len,
            class: Some(class),
        }) = cache
            .raw
            .remove_if(address, |entry| entry.class.is_some())
            .map(|entry| entry.into_memory())
        else {
            return false;
        };
        if let Err(block) = cache.put(class, block, len, epoch) {
            drop(cache);
            self.overflow(block, passed);
        }
        true
    }

    #[inline(always)]
    fn free_large(&self, address: u64, passed: bool) -> bool {
        let timeline = self.timeline();
        let mut central = self.shared().central.lock_quickly();
        let Some(entry) = central.raw.remove_if(address, |entry| {
            entry.timeline == timeline && entry.class.is_none()
        }) else {
            return false;
        };
        if central.put_and_count(entry.block, self.line().mark()) {
            drop(central);
            self.record_event(passed);
        }
        true
    }
}
