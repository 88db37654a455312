//! The paths of an allocation and of a free.

use super::{
    Flags, SlowPathReasons, Step, capture_of, hurrying, reclaiming, record_outcome, serve,
};
use crate::pool::{Class, GRANULE, Memory, Session};
use crate::timeline::Fence;
use crate::{Budget, Buffer, Error, Request, Reservation, Stream};

use stowmem_core::Block;
use stowmem_core::internal::SharedCalls;

impl Stream {
    /// Allocates a buffer that work on this stream can use at once.
    ///
    /// When memory is short this reuses what other streams freed, moves idle
    /// pages, empties caches, waits for queued work, spills and calls the handler,
    /// in that order. It fails only when nothing on any stream could serve it.
    ///
    /// # Errors
    /// Says what is wrong with the request, or what there is too little of, with the figures.
    #[inline]
    pub fn alloc<'r>(&self, request: impl Into<Request<'r>>) -> Result<Buffer, Error> {
        let request = request.into();
        if self.slow_path_reasons().is_empty() && request.is_bare() {
            return Ok(Buffer::new(self.clone(), Some(self.take(&request)?), None));
        }
        self.alloc_in_full(&request)
    }

    #[inline(never)]
    fn alloc_in_full(&self, request: &Request<'_>) -> Result<Buffer, Error> {
        if self.is_for_capture() {
            return capture_of(self)?.alloc(self, request);
        }
        let attached = self.attached_for(request);
        let request = &request.or_budget(attached.as_ref());
        let outcome = self.alloc_unrecorded(request);
        record_outcome(self, request, outcome.as_ref().map(Buffer::own_address));
        let mut buffer = outcome?;
        if let Some(byte) = self
            .first_byte(request.flags)
            .filter(|_| !buffer.is_empty())
        {
            self.refuse_blocking_fill(request.flags, &buffer.tracker)?;
            // A note may ask for memory that can't be filled, such as an image's. That goes unpoisoned.
            let is_optional = !request.flags.contains(Flags::ZEROED)
                && request.block.noted().is_some_and(|note| note != 0);
            match self.fill(&mut buffer, byte) {
                Err(Error::Unsupported(_)) if is_optional => {}
                outcome => outcome?,
            }
        }
        Ok(buffer)
    }

    fn alloc_unrecorded(&self, request: &Request<'_>) -> Result<Buffer, Error> {
        self.enter()?;
        if request.len() == 0 {
            request.block.with_size(1).rounded_size(GRANULE)?;
            return Ok(Buffer::new(self.clone(), None, None));
        }
        let charge = self.charge(request)?;
        Ok(Buffer::new(self.clone(), Some(self.take(request)?), charge))
    }

    /// The attached reservation's budget, if `request` is to draw on it.
    pub(crate) fn attached_for(&self, request: &Request<'_>) -> Option<Budget> {
        let draws = request.budget.is_none()
            && !request.flags.contains(Flags::UNATTACHED)
            && self.slow_path_reasons().contains(SlowPathReasons::ATTACHED);
        draws.then(|| self.0.attached.lock().clone())?
    }

    /// The budget that a request is charged to.
    pub(crate) fn budget_for<'a>(
        &'a self,
        request: &Request<'a>,
    ) -> Result<Option<&'a Budget>, Error> {
        match (request.budget, &self.device_state().budget) {
            (Some(own), Some(all)) if !own.is_within(all) => Err(Error::InvalidArgument(
                "the request's budget is not nested in the device's",
            )),
            (own, all) => Ok(own.or(all.as_ref())),
        }
    }

    pub(crate) fn charge(&self, request: &Request<'_>) -> Result<Option<Reservation>, Error> {
        self.charge_by(request, Budget::try_reserve)
    }

    /// Has `reserve` charge the request's budget, if it has one, and again each time that room has been made.
    pub(crate) fn charge_by<T>(
        &self,
        request: &Request<'_>,
        reserve: impl Fn(&Budget, u64) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        let is_due = !request.flags.contains(Flags::PREPAID);
        let Some(budget) = self.budget_for(request)?.filter(|_| is_due) else {
            return Ok(None);
        };
        let bytes = request.block.rounded_size(GRANULE)?;
        // A request that can never be served takes no share of a budget, even for a moment.
        if let Some(capacity_bytes) = self.backend().capacity().filter(|&it| bytes > it) {
            return Err(Error::NeverFits {
                requested_bytes: request.len(),
                capacity_bytes,
            });
        }
        if matches!(self.device_state().held.limit(), crate::Limit::Bytes(limit) if bytes > limit) {
            drop(self.device_state().held.try_reserve(bytes)?);
        }
        reclaiming(Step::IdlePools, self, request, || reserve(budget, bytes)).map(Some)
    }

    /// Gets the memory for a request, from the cache, the pool's fast path or its slow one.
    #[inline]
    pub(crate) fn take(&self, request: &Request<'_>) -> Result<Memory, Error> {
        let len = request.len();
        if let Some(class) = Class::of(len).filter(|_| request.takes_any_block()) {
            let cached = self.0.cache.lock().take(class, len);
            return cached.map_or_else(|| self.take_for_class(request, class), Ok);
        }
        let block = self.pool().try_alloc(&request.block.on(self.timeline_id()));
        let block = block.map_or_else(|| self.take_slowly(request), Ok)?;
        let align_log2 = request.block.alignment().trailing_zeros() as u8;
        Ok(Memory {
            align_log2,
            ..Memory::exact(block, len)
        })
    }

    #[inline(never)]
    fn take_for_class(&self, request: &Request<'_>, class: Class) -> Result<Memory, Error> {
        let rounded = request.block.with_size(class.size()).on(self.timeline_id());
        let (pool, caller) = (self.pool(), self.as_caller());
        let alloc = |session: &mut Session<'_>| {
            // If this fails, the request is made again in full.
            session.may_hurry = self.device_state().evictions() > 0;
            session.alloc(rounded)
        };
        let slowly = || pool.serve(caller, false, alloc).ok();
        match pool.try_alloc(&rounded).or_else(slowly) {
            Some(block) => Ok(self.0.cache.lock().hand_out(block, class, request.len())),
            // When memory is short, the rounding could be what doesn't fit.
            None => Ok(Memory::exact(self.take_slowly(request)?, request.len())),
        }
    }

    #[cold]
    #[inline(never)]
    fn take_slowly(&self, request: &Request<'_>) -> Result<Block, Error> {
        let block = request.block.on(self.timeline_id());
        hurrying(self, request, |request, haste| {
            serve(self, request, |pool| {
                haste.attempt(pool, |pool| pool.alloc(block))
            })
        })
    }

    /// Frees a buffer after the work queued on this stream too. Dropping it does
    /// the same for the streams that it is known to have been used on.
    pub fn free(&self, mut buffer: Buffer) {
        if buffer.tracker.only() == Some(self) {
            return buffer.release(true);
        }
        buffer.record_use(self);
    }

    /// Frees memory of this device whose last work is on this stream. `passed` says
    /// that the caller passed the stream, so that it may be touched.
    #[inline]
    pub(crate) fn put(
        &self,
        Memory {
            block, len, class, ..
        }: Memory,
        passed: bool,
    ) {
        let mark = self.timeline().mark();
        let due = match class {
            None => self.pool().free(block, mark),
            Some(class) => {
                let kept = self.0.cache.lock().put(class, block, len, mark.epoch());
                return kept.unwrap_or_else(|block| self.overflow(block, passed));
            }
        };
        if due {
            self.record_event(passed);
        }
    }

    /// Empties a full cache, with the block that didn't fit in it.
    #[cold]
    pub(crate) fn overflow(&self, block: Block, passed: bool) {
        if self.pool().free_with_cache(block, self.timeline().mark()) {
            self.record_event(passed);
        }
    }

    #[cold]
    pub(crate) fn record_event(&self, passed: bool) {
        // A free can't fail, even under capture. Without this event, a later one covers the epoch.
        let passed = passed && self.enter().is_ok();
        let _ = self.timeline().close(passed.then(|| self.raw()));
    }

    /// Frees memory of this device once all of `fences` have finished.
    pub(crate) fn put_after(&self, memory: Memory, fences: Vec<Fence>) {
        if !self.is_a_pools_own() {
            self.pool().free_after(memory, fences, &self.0.cache);
        } else if let Ok(pool) = capture_of(self) {
            // Once the pool is gone, so is the memory.
            pool.free(memory, &fences);
        }
    }
}
