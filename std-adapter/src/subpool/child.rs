//! One of the core's pools on a device, made safe for threads and streams.
//!
//! K1. Its lock comes before the device's. Nothing waits, and no buffer is allocated
//!     or freed, under it.
//! K2. Its marks are on the device's timelines, so the core's rules for reuse apply.
//! K3. It is among the device's idle pools whenever it may have memory to give back.

use super::idle::{IdlePools, PoolKey};
use super::parent::{Answers, Cut, Ledger, Parent};
use crate::device::{
    AccessTracker, Flags, OwnedRequest, Stake, Step, path_of, reclaiming, record_free,
};
use crate::pool::{Caller, FreedBlocks, Timelines};
use crate::sys::Mutex;
use crate::timeline::{Deferred, Fence};
use crate::{Buffer, Device, Error, Request, Stream};
use std::mem::take;
use std::sync::{Arc, Weak};
use stowmem_core::internal::PoolInternals;
use stowmem_core::{Block, Mark, Placement, Pool, Progress};

/// What the pieces and the device ask of a pool, whatever its placement.
pub(super) trait Lender: Send + Sync {
    fn take_back(&self, block: Block, requested_bytes: u64, tracker: &mut AccessTracker);

    /// Gives the device all that is idle, and says how many bytes that was.
    fn give_up(&self, may_block: bool) -> Result<u64, Error>;
}

pub(super) struct Child<P: Placement> {
    pub device: Device,
    /// Has the tag, budget and lifetime that its memory is asked of the device with.
    like: OwnedRequest,
    stake: Option<Arc<Stake>>,
    idle_pools: Arc<IdlePools>,
    key: PoolKey,
    itself: Weak<dyn Lender>,
    state: Mutex<State<P>>,
}

struct State<P: Placement> {
    pool: Pool<P, Parent>,
    deferred: FreedBlocks,
    is_listed: bool,
}

impl<P: Placement> State<P> {
    fn ledger(&self) -> std::cell::RefMut<'_, Ledger> {
        self.pool.backend().0.borrow_mut()
    }

    fn put(&mut self, block: Block, mark: Mark) {
        let outcome = self.pool.free_after(block, mark);
        debug_assert!(outcome.is_ok(), "each piece comes back once");
    }

    fn reap(&mut self, device: &Device) {
        let reap = |all: &mut Timelines| all.begin_round(None).reap(&mut self.deferred);
        for (block, mark) in device.pool().with_timelines(reap) {
            self.put(block, mark);
        }
    }
}

impl<P: Placement + 'static> Child<P>
where
    Self: Send + Sync,
{
    pub fn new(device: &Device, placement: P, like: Request<'_>) -> Result<Arc<Self>, Error> {
        let budget = device.0.budget_for(&like)?;
        let idle_pools =
            (device.device_state()).reclaimer(Step::IdlePools, || Ok(Arc::default()))?;
        let like = OwnedRequest::new(&like)?;
        Ok(Arc::new_cyclic(|itself: &Weak<Self>| Self {
            device: device.clone(),
            like,
            stake: budget.map(|budget| device.0.stake_in(budget)),
            idle_pools,
            key: (path_of(budget), itself.as_ptr().addr()),
            itself: itself.clone(),
            state: Mutex::new(State {
                pool: Pool::new(placement, Parent::default()),
                deferred: Deferred::default(),
                is_listed: false,
            }),
        }))
    }
}

impl<P: Placement> Child<P> {
    /// Runs `section` under the lock, and then frees what the pool gave up.
    fn with<R>(&self, section: impl FnOnce(&mut State<P>) -> R) -> R {
        let mut state = self.state.lock();
        let outcome = section(&mut state);
        let released = take(&mut state.ledger().released);
        drop(state);
        for (buffer, mark) in released {
            let fence = self.fence(mark);
            Cut::into_inner(buffer).free_after(vec![fence]);
        }
        outcome
    }

    /// As [`Child::with`], for a section that may leave memory idle (K3).
    fn loosening<R>(&self, section: impl FnOnce(&mut State<P>) -> R) -> R {
        let outcome = self.with(|state| {
            if !std::mem::replace(&mut state.is_listed, true) {
                self.idle_pools.list(self.key.clone(), self.itself.clone());
            }
            section(state)
        });
        self.device.0.note_loosened(self.stake.as_ref());
        outcome
    }

    fn fence(&self, mark: Mark) -> Fence {
        self.device.pool().with_timelines(|all| all.fence(mark))
    }

    fn with_progress<R>(
        &self,
        caller: Option<Caller>,
        section: impl FnOnce(&mut dyn Progress) -> R,
    ) -> R {
        (self.device.pool()).with_timelines(|all| section(all.begin_round(caller)))
    }

    pub fn look<R>(&self, look: impl FnOnce(&Pool<P, Parent>) -> R) -> R {
        self.with(|state| {
            state.reap(&self.device);
            look(&state.pool)
        })
    }

    pub fn alloc(&self, stream: &Stream, request: &Request<'_>) -> Result<Block, Error> {
        let block = request.block.on(stream.timeline_id());
        if let Some(block) = self.state.lock().pool.try_alloc(&block) {
            return Ok(block);
        }
        reclaiming(Step::Handler, stream, request, || {
            self.alloc_slowly(stream, request)
        })
    }

    fn alloc_slowly(&self, stream: &Stream, request: &Request<'_>) -> Result<Block, Error> {
        let block = request.block.on(stream.timeline_id());
        let mut answers = Answers::new();
        loop {
            let (outcome, wanted) = self.loosening(|state| {
                state.reap(&self.device);
                state.ledger().answers = take(&mut answers);
                let outcome = self.with_progress(Some(stream.as_caller()), |it| {
                    state.pool.alloc_with(block, it)
                });
                answers = take(&mut state.ledger().answers);
                (outcome, state.ledger().wanted.take())
            });
            match (outcome, wanted) {
                (Err(_), Some(shape)) => {
                    answers.push((shape, stream.alloc(self.growth(shape, request.flags))));
                }
                (Err(Error::WouldBlock { mark }), None)
                    if !request.flags.contains(Flags::NEVER_BLOCK)
                        && answers.iter().all(|(_, answer)| {
                            answer.as_ref().err() != Some(&Error::WouldBlock { mark })
                        }) =>
                {
                    let fence = self.fence(mark);
                    stream.pool().wait(&fence, Some(stream.as_caller()))?;
                }
                (outcome, _) => return outcome,
            }
        }
    }

    fn growth(&self, (size, align): (u64, u64), flags: Flags) -> Request<'_> {
        let flags = (flags & Flags::NEVER_BLOCK) | Flags::NO_HANDLER | Flags::UNATTACHED;
        (self.like.get().with_len(size).align(align)).with_flags(flags)
    }

    /// The work on all its freed pieces.
    fn work_on_freed(&self, state: &State<P>) -> Vec<Fence> {
        let mut marks = Vec::new();
        state.pool.walk(|block| {
            if let stowmem_core::BlockState::Free { mark, .. } = block.state {
                marks.push(mark);
            }
        });
        let mut fences = (self.device.pool()).with_timelines(|all| all.work_behind(marks));
        fences.extend(state.deferred.fences());
        fences
    }

    /// As [`Lender::give_up`].
    pub fn trim(&self, may_block: bool) -> Result<u64, Error> {
        if may_block {
            (self.device.pool()).wait_for_all(&self.with(|state| self.work_on_freed(state)))?;
        }
        self.with(|state| {
            let before = state.pool.stats().held_bytes.current;
            state.reap(&self.device);
            let is_final = self.work_on_freed(state).iter().all(Fence::has_finished);
            self.with_progress(None, |it| state.pool.trim_with(0, it))?;
            if is_final && state.deferred.len() == 0 && take(&mut state.is_listed) {
                self.idle_pools.strike(&self.key);
            }
            Ok(before - state.pool.stats().held_bytes.current)
        })
    }
}

impl<P: Placement> Lender for Child<P>
where
    Self: Send + Sync,
{
    fn take_back(&self, block: Block, requested_bytes: u64, tracker: &mut AccessTracker) {
        match tracker.only().map(|stream| stream.timeline().mark()) {
            Some(mark) => self.loosening(|state| state.put(block, mark)),
            None => {
                let (freed, fences) = ((block, requested_bytes), tracker.last_fences());
                self.loosening(|state| {
                    state.deferred.push(freed, fences);
                    if state.deferred.len().is_power_of_two() {
                        state.reap(&self.device);
                    }
                });
            }
        }
    }

    fn give_up(&self, may_block: bool) -> Result<u64, Error> {
        self.trim(may_block)
    }
}

impl<P: Placement> Drop for Child<P> {
    fn drop(&mut self) {
        // What a trim leaves has work on several streams, and any of them may be one.
        let _ = self.trim(false);
        self.idle_pools.strike(&self.key);
        let state = self.state.get_mut();
        let held = take(&mut state.ledger().held);
        let mut fences = self.device.pool().with_timelines(|all| all.fences_from(0));
        fences.extend(state.deferred.fences());
        for buffer in held.into_values() {
            Cut::into_inner(buffer).free_after(fences.clone());
        }
    }
}

impl Buffer {
    /// Frees the buffer after `fences`, as well as its own uses.
    fn free_after(mut self, mut fences: Vec<Fence>) {
        let home = &self.tracker.home;
        fences.retain(|it| !it.is_on(home.timeline()) && !it.has_finished());
        if let Some(memory) = self.memory.take_if(|_| !fences.is_empty()) {
            fences.extend(self.tracker.last_fences());
            record_free(home, &memory);
            home.put_after(memory, fences);
        }
    }
}
