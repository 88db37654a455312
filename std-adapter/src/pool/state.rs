//! What a device's streams share, under its one lock: the pool, the timelines,
//! and the blocks that several streams have yet to finish with.

use super::chunks::Released;
use super::raw_table::{Memory, RawTable};
use super::scopes::Scopes;
use super::timelines::{Credit, Timelines};
use super::{Caller, DevicePool};
use crate::timeline::{Deferred, Fence};
use std::mem::ManuallyDrop;
use stowmem_core::internal::Neighbours;
use stowmem_core::{Block, Error, Mark, Progress, Timeline};

/// Freed blocks that one mark can't cover, each with what its pool counts as requested
/// for it. They stay live in the pool until one mark can.
pub(crate) type FreedBlocks = Deferred<(Block, u64)>;

pub(crate) struct PoolState {
    pub(super) pool: ManuallyDrop<DevicePool>,
    pub(super) timelines: Timelines,
    /// Large blocks that are out by address alone.
    pub(super) raw: RawTable<4096>,
    pub(super) freed: FreedBlocks,
    pub(super) released: Released,
    /// The host memory of copies whose wait failed. What is still here at the drop is leaked.
    pub(super) staging: Deferred<ManuallyDrop<Vec<u8>>>,
    pub(super) scopes: Scopes,
}

impl PoolState {
    pub fn new(pool: DevicePool, device_bytes: u64) -> Self {
        Self {
            pool: ManuallyDrop::new(pool),
            timelines: Timelines::new(device_bytes),
            raw: RawTable::default(),
            freed: Deferred::default(),
            released: Released::default(),
            staging: Deferred::default(),
            scopes: Scopes::default(),
        }
    }

    #[inline(always)]
    pub fn insert_raw(&mut self, memory: Memory, timeline: Timeline) -> u64 {
        self.timelines.slots[timeline.index()].addresses_out += 1;
        self.raw.insert(memory, timeline)
    }

    /// Gives a block back to the pool.
    #[inline(always)]
    pub fn put(&mut self, block: Block, mark: Mark) {
        let outcome = self.pool.free_after(block, mark);
        debug_assert!(outcome.is_ok(), "each of the pool's blocks comes back once");
    }

    /// Gives a block back, and says whether its stream is due an event.
    #[inline(always)]
    pub fn put_and_count(&mut self, block: Block, mark: Mark) -> bool {
        let size = block.size();
        self.put(block, mark);
        let credit = &mut self.timelines.slots[mark.timeline().index()].credit;
        match (credit.frees.checked_sub(1), credit.bytes.checked_sub(size)) {
            (Some(frees), Some(bytes)) => {
                *credit = Credit { frees, bytes };
                false
            }
            _ => self.renew_credit(mark),
        }
    }

    #[cold]
    fn renew_credit(&mut self, mark: Mark) -> bool {
        let held_bytes = self.pool.stats().held_bytes.current;
        self.timelines.slots[mark.timeline().index()].renew_credit(held_bytes);
        true
    }

    /// Empties one stream's cache into the pool, and says whether it held anything.
    pub fn drain_cache(&mut self, index: usize) -> bool {
        let slot = &self.timelines.slots[index];
        let (cache, timeline) = (slot.cache.clone(), slot.timeline.id);
        let mut cache = cache.lock();
        let held = cache.idle_bytes() > 0;
        cache.drain(|block, epoch| self.put(block, Mark::new(timeline, epoch)));
        held
    }

    pub fn drain_caches(&mut self) -> bool {
        (0..self.timelines.slots.len()).fold(false, |any, index| self.drain_cache(index) | any)
    }

    /// Frees the blocks that one mark now covers, and finds the released chunks that are due.
    /// It polls as a part of the present round.
    pub fn reap(&mut self) {
        let timelines = &mut self.timelines;
        (self.released.chunks).advance(|fence| timelines.poll(fence));
        for (block, mark) in timelines.reap(&mut self.freed) {
            self.put(block, mark);
        }
        self.free_staging(Fence::has_finished);
    }

    pub fn free_staging(&mut self, has_ended: fn(&Fence) -> bool) {
        self.staging.advance(has_ended);
        while let Some((staging, _)) = self.staging.pop_due() {
            drop(ManuallyDrop::into_inner(staging));
        }
    }

    /// Frees to `caller` the blocks whose work it can be made to wait for.
    pub fn take_over_freed(&mut self, caller: Caller) {
        let timelines = self.timelines.begin_round(Some(caller));
        let can_follow = |(key, _, fences): (_, _, &[Fence])| {
            let is_ours = fences.iter().all(|fence| timelines.owns(fence));
            let follow = |fence: &Fence| timelines.order_after(fence.mark()).is_ok();
            (is_ours && fences.iter().all(follow)).then_some(key)
        };
        for key in self.freed.iter().filter_map(can_follow).collect::<Vec<_>>() {
            let mark = self.timelines.slots[caller.timeline.index()]
                .timeline
                .mark();
            if let Some(((block, _), _)) = self.freed.remove(key) {
                self.put(block, mark);
            }
        }
    }

    /// All the bytes that have ever come back to the pool. It wraps.
    pub fn freed_bytes(&self) -> u64 {
        let handed_out = self.pool.stats().handed_out_bytes;
        handed_out.total.wrapping_sub(handed_out.current)
    }

    pub fn deferred_work(&self) -> impl Iterator<Item = Fence> {
        self.freed.fences().chain(self.released.chunks.fences())
    }

    /// The work on all freed blocks that is not known to have ended.
    pub fn unfinished(&self) -> Vec<Fence> {
        let mut fences = self
            .timelines
            .work_behind(self.pool.placement().free_marks());
        fences.extend(self.deferred_work());
        fences.retain(|fence| !fence.has_finished());
        fences
    }

    /// Queued work whose end could cure `error`, a shortage.
    pub fn worth_waiting_for(&self, error: &Error) -> Option<Fence> {
        if let Error::WouldBlock { mark } = *error {
            return Some(self.timelines.fence(mark));
        }
        let oldest = self.released.chunks.iter().find_map(|it| it.2.first());
        let of_largest = || {
            let (_, _, fences) = self.freed.iter().max_by_key(|it| it.1.0.size())?;
            let elsewhere = fences.iter().find(|fence| !self.timelines.owns(fence));
            elsewhere.or(fences.first())
        };
        oldest.or_else(of_largest).cloned()
    }
}
