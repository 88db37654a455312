//! What a device says about its memory.

use super::{Cache, DevicePool, SharedPool};
use std::fmt;
use stowmem_core::{BlockInfo, BlockState};

/// A device's figures at one moment.
///
/// The bytes held are those handed out, plus those cached, plus those waiting,
/// plus those idle. The peaks of requested and handed-out bytes count cached
/// blocks and those that several streams have yet to finish with, at their full size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceStats {
    /// The live buffers, but for empty ones.
    pub buffers: u64,
    /// The sum of their lengths.
    pub requested_bytes: u64,
    /// The sum of their blocks' sizes: their lengths, rounded up.
    pub handed_out_bytes: u64,
    /// Freed small blocks that streams keep for themselves.
    pub cached_bytes: u64,
    /// Freed bytes that queued work may still be using.
    pub waiting_bytes: u64,
    /// Free bytes that any stream could use now.
    pub idle_bytes: u64,
    /// The bytes held from the backend.
    pub held_bytes: u64,
    /// The largest free block.
    pub largest_free_bytes: u64,
    /// The most requested bytes since peaks were reset.
    pub peak_requested_bytes: u64,
    /// The most handed-out bytes since peaks were reset.
    pub peak_handed_out_bytes: u64,
    /// The most held bytes since peaks were reset.
    pub peak_held_bytes: u64,
    /// How many buffers were ever allocated, but for empty ones.
    pub allocations: u64,
    /// All the bytes ever given back to the backend.
    pub given_back_bytes: u64,
    /// The host memory that the pool's tables occupy, and that of failed copies which may yet run.
    pub bookkeeping_bytes: u64,
}

impl SharedPool {
    pub fn stats(&self) -> DeviceStats {
        let state = &mut *self.reaped();
        let pool = state.pool.stats();
        let survey = state.pool.survey(state.timelines.begin_round(None));
        // All are locked together, so that a block on its way between two is not counted twice.
        let slots = state.timelines.slots.iter();
        let caches: Vec<_> = slots.map(|it| it.cache.lock()).collect();
        let over_caches = |figure: fn(&Cache) -> u64| {
            (caches.iter()).fold(0u64, |sum, cache| sum.wrapping_add(figure(cache)))
        };
        let cached_bytes = over_caches(Cache::idle_bytes);
        let (mut deferred_bytes, mut deferred_requested) =
            (state.released.bytes, state.released.bytes);
        for (_, (block, requested_bytes), _) in state.freed.iter() {
            deferred_bytes += block.size();
            deferred_requested += requested_bytes;
        }
        let staging_bytes: usize = state.staging.iter().map(|it| it.1.len()).sum();
        // Free addresses whose pages have moved elsewhere hold nothing.
        let waiting_bytes = survey.waiting_bytes.min(pool.idle_bytes());
        DeviceStats {
            buffers: pool.blocks.current
                - over_caches(Cache::idle_blocks)
                - state.freed.len() as u64,
            requested_bytes: pool.requested_bytes.current
                - cached_bytes
                - deferred_requested
                - over_caches(|cache| cache.padding_bytes),
            handed_out_bytes: pool.handed_out_bytes.current - cached_bytes - deferred_bytes,
            cached_bytes,
            waiting_bytes: waiting_bytes + deferred_bytes,
            idle_bytes: pool.idle_bytes() - waiting_bytes,
            held_bytes: pool.held_bytes.current,
            largest_free_bytes: survey.largest_free_bytes,
            peak_requested_bytes: pool.requested_bytes.peak,
            peak_handed_out_bytes: pool.handed_out_bytes.peak,
            peak_held_bytes: pool.held_bytes.peak,
            allocations: pool.blocks.total + over_caches(|cache| cache.hits),
            given_back_bytes: pool.given_back_bytes,
            bookkeeping_bytes: (state.pool.bookkeeping_bytes() + staging_bytes) as u64,
        }
    }

    /// As [`SharedPool::with_pool`], once all whose work has ended is back in it.
    pub fn with_reaped_pool<R>(&self, section: impl FnOnce(&mut DevicePool) -> R) -> R {
        section(&mut self.reaped().pool)
    }

    /// The blocks that have not been freed.
    pub fn live_blocks(&self) -> Vec<BlockInfo> {
        let mut state = self.lock();
        state.drain_caches();
        let freed = state.freed.iter().map(|it| it.1.0.address());
        let (freed, mut live) = (freed.collect::<std::collections::HashSet<_>>(), Vec::new());
        state.pool.walk(|block| {
            if matches!(block.state, BlockState::Live { .. }) && !freed.contains(&block.address) {
                live.push(block);
            }
        });
        live
    }
}

impl fmt::Display for DeviceStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (buffers, allocations) = (self.buffers, self.allocations);
        writeln!(f, "{buffers} buffers, of {allocations} allocated in all")?;
        let (handed_out, its_peak) = (self.handed_out_bytes, self.peak_handed_out_bytes);
        for (label, now, peak) in [
            ("requested", self.requested_bytes, self.peak_requested_bytes),
            ("handed out", handed_out, its_peak),
            ("held", self.held_bytes, self.peak_held_bytes),
        ] {
            writeln!(f, "{label:12} {now:14} bytes, peak {peak}")?;
        }
        for (label, bytes) in [
            ("cached", self.cached_bytes),
            ("waiting", self.waiting_bytes),
            ("idle", self.idle_bytes),
            ("largest free", self.largest_free_bytes),
        ] {
            writeln!(f, "{label:12} {bytes:14} bytes")?;
        }
        write!(f, "{:12} {:14} bytes", "given back", self.given_back_bytes)
    }
}
