//! What a device's streams share. Only this layer takes the device's lock.
//!
//! `state` is what the lock guards. This file has the calls that never reach the backend's
//! memory, and `session` has those that may, which let go of the lock to do so.

mod cache;
mod chunks;
mod raw_table;
mod scopes;
mod session;
mod state;
mod stats;
mod streams;
mod timelines;
mod turns;

pub(crate) use {cache::*, chunks::*, raw_table::*, session::*, state::*, timelines::*};
pub use {scopes::ScopeStats, stats::DeviceStats};

use crate::sys::{AnyBackend, SpinLock};
use crate::timeline::{Fence, StreamTimeline};
use crate::{Budget, Error};
use std::mem::ManuallyDrop;
use std::sync::Arc;
use stowmem_core::backend::RawStream;
use stowmem_core::internal::PoolInternals;
use stowmem_core::{Block, Budgets, Growing, Heap, Mark, Pool, Request, Timeline};
use turns::BackendTurns;

pub(crate) type DevicePool = Pool<Heap<Growing>, AnyBackend, Budgets<'static, crate::StdLock>>;

pub(crate) struct SharedPool {
    /// The fast paths lock it directly: they make no room in a budget, and so wake nobody.
    state: SpinLock<PoolState>,
    backend: AnyBackend,
    turns: BackendTurns,
}

impl SharedPool {
    pub fn new(heap: Heap<Growing>, backend: AnyBackend, held: Budget) -> Self {
        let limit = match held.limit() {
            crate::Limit::Bytes(bytes @ 1..) => bytes,
            _ => u64::MAX,
        };
        let device_bytes = backend.capacity().unwrap_or(u64::MAX).min(limit);
        let pool = Pool::with_budgets(heap, backend.clone(), Budgets::held(held));
        Self {
            state: SpinLock::new(PoolState::new(pool, device_bytes)),
            backend,
            turns: BackendTurns::default(),
        }
    }

    fn lock(&self) -> Session<'_> {
        Session::begin(self)
    }

    /// A block from the free ones of the request's own timeline.
    #[inline(always)]
    pub fn try_alloc(&self, request: &Request<'_>) -> Option<Block> {
        self.state.lock().pool.try_alloc(request)
    }

    /// As [`SharedPool::try_alloc`], for a caller who will free by address.
    #[inline(always)]
    pub fn try_alloc_raw(&self, len: u64, timeline: Timeline) -> Option<u64> {
        let state = &mut *self.state.lock();
        let block = state.pool.try_alloc(&Request::new(len).on(timeline))?;
        Some(state.insert_raw(Memory::exact(block, len), timeline))
    }

    /// Takes a block back, and says whether its stream is due an event.
    #[inline(always)]
    pub fn free(&self, block: Block, mark: Mark) -> bool {
        self.state.lock().put_and_count(block, mark)
    }

    /// As [`SharedPool::free`], if the address is of a large block that `timeline` allocated.
    #[inline(always)]
    pub fn try_free_raw(&self, address: u64, timeline: &StreamTimeline) -> Option<bool> {
        let mut state = self.state.lock();
        let entry = (state.raw).remove_if(address, |it| {
            it.timeline == timeline.id && it.class.is_none()
        })?;
        state.timelines.slots[timeline.id.index()].addresses_out -= 1;
        Some(state.put_and_count(entry.block, timeline.mark()))
    }

    /// As [`SharedPool::free`], with all that its stream has cached.
    pub fn free_with_cache(&self, block: Block, mark: Mark) -> bool {
        let mut state = self.state.lock();
        state.drain_cache(mark.timeline().index());
        state.put_and_count(block, mark)
    }

    /// Takes memory back once all of `fences` have finished. `cache` is that of a stream of this device.
    pub fn free_after(&self, memory: Memory, fences: Vec<Fence>, cache: &SpinLock<Cache>) {
        let mut state = self.lock();
        cache.lock().forget_padding(memory.padding_bytes());
        let requested_bytes = memory.len + memory.padding_bytes();
        state.freed.push((memory.block, requested_bytes), fences);
        // Slow allocations reap too: this bounds the list when there are none.
        if state.freed.len().is_power_of_two() {
            state.timelines.begin_round(None);
            state.reap();
        }
    }

    /// Lists memory that is out by address alone, and gives the address.
    pub fn insert_raw(&self, memory: Memory, timeline: Timeline) -> u64 {
        self.state.lock().insert_raw(memory, timeline)
    }

    /// Takes an address from whichever table has it, with the timeline that allocated it.
    pub fn remove_raw(&self, address: u64) -> Result<(Memory, Arc<StreamTimeline>), Error> {
        let state = &mut *self.lock();
        let slots = &mut state.timelines.slots;
        let large = state.raw.remove(address);
        let large = large.inspect(|it| slots[it.timeline.index()].addresses_out -= 1);
        let in_caches = || {
            slots
                .iter()
                .find_map(|it| it.cache.lock().raw.remove(address))
        };
        let entry = large.or_else(in_caches);
        let entry = entry.ok_or(Error::UnknownAddress { address })?;
        let timeline = slots[entry.timeline.index()].timeline.clone();
        Ok((entry.into_memory(), timeline))
    }

    /// Empties every stream's cache into the pool, and says whether any held something.
    pub fn drain_caches(&self) -> bool {
        self.lock().drain_caches()
    }

    /// Keeps the host memory of a copy whose wait failed, until the copy has run after all.
    pub fn keep_staging(&self, staging: ManuallyDrop<Vec<u8>>, fence: Fence) {
        self.lock().staging.push(staging, vec![fence]);
    }

    /// Runs `section`, which must not reach the backend's memory, on the pool as it stands.
    pub fn with_pool<R>(&self, section: impl FnOnce(&mut DevicePool) -> R) -> R {
        section(&mut self.lock().pool)
    }

    pub fn with_timelines<R>(&self, section: impl FnOnce(&mut Timelines) -> R) -> R {
        section(&mut self.lock().timelines)
    }
}

impl Drop for SharedPool {
    fn drop(&mut self) {
        let mut session = self.lock();
        // A ruined context runs nothing more, so its memory is as good as idle.
        let is_over = |fence: Fence| fence.wait().err().is_none_or(|error| error.is_ruin());
        let elsewhere = (session.deferred_work()).filter(|it| !session.timelines.owns(it));
        let work = elsewhere.chain(session.timelines.fences_from(1));
        let mut default = session.timelines.slots.iter().take(1);
        // That takes no event, for which a device that was never used would need a context.
        let default_is_over = default.all(|it| {
            it.timeline
                .sync(RawStream::DEFAULT)
                .err()
                .is_none_or(|error| error.is_ruin())
        });
        // Memory that work may still be using is better leaked than given back.
        if work.fold(default_is_over, |idle, fence| is_over(fence) & idle) {
            session.give_back_everything();
            // SAFETY: the pool is not used again.
            unsafe { ManuallyDrop::drop(&mut session.pool) };
        }
    }
}
