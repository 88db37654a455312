//! What a device's streams share, under its one lock: the pool, the timelines,
//! and the blocks that several streams have yet to finish with.

use crate::deferred::DeferredBlocks;
use crate::device::AnyBackend;
use crate::line::Fence;
use crate::lines::{Credit, Lines};
use crate::raw_table::RawTable;
use crate::sparse::Leaving;
use crate::staging::Stranded;
use crate::stream::Stream;
use crate::sync::{QuickGuard, QuickMutex, StdLock};
use crate::wakers::Hushed;
use std::mem::ManuallyDrop;
use stowmem_core::{Block, Budgets, Error, Growing, Heap, MIB, Mark, Pool, Progress};

pub(crate) type DevicePool = Pool<Heap<Growing>, AnyBackend, Budgets<'static, StdLock>>;

/// A stream gets an event after this many frees, so that its older holes are
/// known to be idle without a wait.
const FREES_PER_EVENT: u64 = 512;
/// Once there are other streams to take it, also after freeing this share of what is held.
const EVENTS_PER_HEAP: u64 = 16;
/// A borrowed stream needs them more often, since nobody else can record one for it.
const EVENTS_PER_HEAP_IF_BORROWED: u64 = 256;
const FEWEST_BYTES_PER_EVENT: u64 = 16 * MIB;

pub(crate) struct Central {
    pub pool: ManuallyDrop<DevicePool>,
    pub lines: Lines,
    /// Large blocks that are out by address alone.
    pub raw: RawTable<4096>,
    pub deferred: DeferredBlocks,
    pub leaving: Leaving,
    pub stranded: Stranded,
    pub scopes: crate::measure::Scopes,
}

pub(crate) struct CentralLock(QuickMutex<Central>);

impl CentralLock {
    pub fn new(pool: DevicePool) -> Self {
        Self(QuickMutex::new(Central {
            pool: ManuallyDrop::new(pool),
            lines: Lines::default(),
            raw: RawTable::default(),
            deferred: DeferredBlocks::default(),
            leaving: Leaving::default(),
            stranded: Stranded::default(),
            scopes: Default::default(),
        }))
    }

    pub fn lock(&self) -> Hushed<QuickGuard<'_, Central>> {
        Hushed::new(self.0.lock())
    }

    /// For the fast paths, which never reach the backend, and so make no room in a budget.
    #[inline(always)]
    pub fn lock_quickly(&self) -> QuickGuard<'_, Central> {
        self.0.lock()
    }
}

impl Central {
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
        let credit = &mut self.lines.slots[mark.timeline().index()].credit;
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
        let line = &self.lines.slots[mark.timeline().index()].line;
        let events = if line.can_signal(u64::MAX) {
            EVENTS_PER_HEAP
        } else {
            EVENTS_PER_HEAP_IF_BORROWED
        };
        let share = (self.pool.stats().held_bytes.current / events).max(FEWEST_BYTES_PER_EVENT);
        let bytes = if self.lines.slots.len() > 1 {
            share
        } else {
            u64::MAX
        };
        self.lines.slots[mark.timeline().index()].credit = Credit {
            frees: FREES_PER_EVENT,
            bytes,
        };
        true
    }

    /// Empties one stream's cache into the pool, and says whether it held anything.
    pub fn drain_cache(&mut self, index: usize) -> bool {
        let slot = &self.lines.slots[index];
        let (cache, timeline) = (slot.cache.clone(), slot.line.timeline);
        let mut cache = cache.lock();
        let held = cache.idle_bytes() > 0;
        cache.drain(|block, epoch| self.put(block, Mark::new(timeline, epoch)));
        held
    }

    pub fn drain_caches(&mut self) -> bool {
        (0..self.lines.slots.len()).fold(false, |any, index| self.drain_cache(index) | any)
    }

    /// Frees the deferred blocks that one mark now covers.
    pub fn reap(&mut self) {
        self.reap_chunks();
        (self.stranded).free(|fence| fence.line.has_finished(fence.epoch));
        let blocks = self.deferred.reap(&mut self.lines);
        self.put_all(blocks);
    }

    /// Frees deferred blocks to `caller`, by making it wait for their work. Says whether it freed any.
    fn take_over_deferred(&mut self, caller: &Stream) -> bool {
        let blocks = self.deferred.take_over(&mut self.lines, caller);
        self.put_all(blocks)
    }

    fn put_all(&mut self, blocks: Vec<(Block, Mark)>) -> bool {
        let any = !blocks.is_empty();
        blocks
            .into_iter()
            .for_each(|(block, mark)| self.put(block, mark));
        any
    }

    /// Runs `attempt` on the pool for `caller`, and again with all that caches
    /// and deferred frees can add, if it runs short. Never blocks.
    pub fn serve<T>(
        &mut self,
        caller: &Stream,
        mut attempt: impl FnMut(&mut DevicePool, &mut dyn Progress) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.reap();
        match attempt(&mut self.pool, &mut self.lines.progress(Some(caller))) {
            Err(error)
                if error.is_shortage()
                    && (self.drain_caches() | self.take_over_deferred(caller)) =>
            {
                attempt(&mut self.pool, &mut self.lines.progress(Some(caller)))
            }
            outcome => outcome,
        }
    }

    /// The work on all freed blocks that is not known to have ended.
    pub fn unfinished(&self) -> Vec<Fence> {
        let on_free_blocks = self.lines.on_free_blocks(&self.pool).into_iter();
        let on_deferred = self.deferred.fences().cloned();
        on_free_blocks
            .chain(on_deferred)
            .chain(self.leaving.fences().cloned())
            .filter(|fence| !fence.line.has_finished(fence.epoch))
            .collect()
    }

    /// Queued work whose end could cure `error`.
    pub fn worth_waiting_for(&self, error: &Error) -> Option<Fence> {
        match *error {
            Error::WouldBlock { mark } => Some(self.lines.fence(mark)),
            _ if error.is_shortage() => {
                if let Some(fence) = self.leaving.fences().next() {
                    return Some(fence.clone());
                }
                let largest = self
                    .deferred
                    .iter()
                    .max_by_key(|deferred| deferred.block.size())?;
                largest
                    .fences
                    .iter()
                    .find(|fence| !self.lines.owns(fence))
                    .or(largest.fences.first())
                    .cloned()
            }
            _ => None,
        }
    }
}

impl Drop for Central {
    fn drop(&mut self) {
        // A ruined context runs nothing more, so its memory is as good as idle.
        let is_over =
            |outcome: Result<(), Error>| outcome.err().is_none_or(|error| error.is_ruin());
        let elsewhere = self
            .deferred
            .fences()
            .chain(self.leaving.fences())
            .filter(|fence| !self.lines.owns(fence));
        let mut idle = elsewhere.fold(true, |idle, fence| is_over(fence.wait()) & idle);
        for slot in &self.lines.slots {
            idle &= is_over(Fence::now(&slot.line).wait());
        }
        // Memory that work may still be using is better leaked than given back.
        if idle {
            self.stranded.free(|_| true);
            self.leaving.give_back_all(&mut self.pool);
            // A pool that is dropped with marked blocks waits for the whole device, which
            // other programs' work and captures share.
            self.drain_caches();
            self.reap();
            let _ = self.pool.trim_with(0, &mut self.lines.progress(None));
            // SAFETY: the pool is not used again.
            unsafe { ManuallyDrop::drop(&mut self.pool) };
        }
    }
}
