//! One of the core's pools on a device, made safe for threads and streams.
//!
//! K1. Its lock comes before the device's. Nothing waits, and no buffer is allocated
//!     or freed, under it.
//! K2. Its marks are on the device's timelines, so the core's rules for reuse apply.

use super::parent::{Answers, Cut, Ledger, Parent};
use crate::deferred::{Deferred, DeferredBlocks};
use crate::line::Fence;
use crate::request::Flags;
use crate::sync::Mutex;
use crate::uses::Uses;
use crate::{Budget, Buffer, Device, Error, Request, Stream};
use std::mem::take;
use std::sync::{Arc, Weak};
use stowmem_core::internal::PoolInternals;
use stowmem_core::{Block, Mark, Name, Placement, Pool};

/// What the device and the pieces ask of a pool, whatever its placement.
pub(crate) trait Lender: Send + Sync {
    fn take_back(&self, block: Block, requested_bytes: u64, uses: &mut Uses);

    /// Gives the device all that is idle, and says how many bytes that was.
    fn give_up(&self, may_block: bool, within: Option<&Budget>) -> Result<u64, Error>;
}

/// A device's pools.
pub(crate) type Lenders = Mutex<Vec<Weak<dyn Lender>>>;

pub(super) struct Child<P: Placement> {
    pub device: Device,
    tag: Option<Name>,
    budget: Option<Budget>,
    long_lived: bool,
    state: Mutex<State<P>>,
}

struct State<P: Placement> {
    pool: Pool<P, Parent>,
    deferred: DeferredBlocks,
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
        let blocks = self
            .deferred
            .reap(&mut device.shared().central.lock().lines);
        blocks
            .into_iter()
            .for_each(|(block, mark)| self.put(block, mark));
    }

    fn unfinished(&self) -> Vec<Fence> {
        self.deferred.fences().cloned().collect()
    }
}

impl<P: Placement + 'static> Child<P>
where
    Self: Send + Sync,
{
    /// Its memory is asked of the device with the tag, budget and lifetime of `like`.
    pub fn new(device: &Device, placement: P, like: Request<'_>) -> Result<Arc<Self>, Error> {
        device.0.budget_for(&like)?;
        let child = Arc::new(Self {
            device: device.clone(),
            tag: like.block.tag_name().map(Name::new).transpose()?,
            budget: like.budget.cloned(),
            long_lived: like.block.is_long_lived(),
            state: Mutex::new(State {
                pool: Pool::new(placement, Parent::default()),
                deferred: DeferredBlocks::default(),
            }),
        });
        let mut lenders = device.shared().lenders.lock();
        lenders.retain(|lender| lender.strong_count() > 0);
        lenders.push(Arc::downgrade(&child) as Weak<dyn Lender>);
        Ok(child)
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
            let fence = self.device.shared().central.lock().lines.fence(mark);
            Cut::into_inner(buffer).free_after(vec![fence]);
        }
        outcome
    }

    pub fn look<R>(&self, look: impl FnOnce(&Pool<P, Parent>) -> R) -> R {
        self.with(|state| {
            state.reap(&self.device);
            look(&state.pool)
        })
    }

    pub fn alloc(&self, stream: &Stream, request: &Request<'_>) -> Result<Block, Error> {
        let block = request.block.on(stream.timeline());
        if let Some(block) = self.state.lock().pool.try_alloc(&block) {
            return Ok(block);
        }
        stream.with_handler(request, || self.alloc_slowly(stream, request))
    }

    fn alloc_slowly(&self, stream: &Stream, request: &Request<'_>) -> Result<Block, Error> {
        let shared = self.device.shared();
        let block = request.block.on(stream.timeline());
        let mut answers = Answers::new();
        loop {
            let (outcome, wanted) = self.with(|state| {
                state.reap(&self.device);
                state.ledger().answers = take(&mut answers);
                let lines = &mut shared.central.lock().lines;
                let outcome = (state.pool).alloc_with(block, &mut lines.progress(Some(stream)));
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
                    let fence = shared.central.lock().lines.fence(mark);
                    shared.wait(&fence, Some(stream))?;
                }
                (outcome, _) => return outcome,
            }
        }
    }

    fn growth(&self, (size, align): (u64, u64), flags: Flags) -> Request<'_> {
        let mut request = Request::new(size).align(align);
        request.budget = self.budget.as_ref();
        request.flags = (flags & Flags::NEVER_BLOCK) | Flags::NO_HANDLER | Flags::UNATTACHED;
        if let Some(tag) = &self.tag {
            request = request.tag(tag.as_str());
        }
        if self.long_lived {
            request = request.long_lived();
        }
        request
    }

    pub fn trim(&self, may_block: bool) -> Result<u64, Error> {
        let shared = self.device.shared();
        if may_block {
            let fences = self.with(|state| {
                let mut fences = shared.central.lock().lines.on_free_blocks(&state.pool);
                fences.extend(state.unfinished());
                fences
            });
            (fences.iter()).try_for_each(|fence| shared.wait(fence, None))?;
        }
        self.with(|state| {
            let before = state.pool.stats().held_bytes.current;
            state.reap(&self.device);
            let lines = &mut shared.central.lock().lines;
            state.pool.trim_with(0, &mut lines.progress(None))?;
            Ok(before - state.pool.stats().held_bytes.current)
        })
    }
}

impl<P: Placement> Lender for Child<P>
where
    Self: Send + Sync,
{
    fn take_back(&self, block: Block, requested_bytes: u64, uses: &mut Uses) {
        match uses.only().map(|stream| stream.line().mark()) {
            Some(mark) => self.with(|state| state.put(block, mark)),
            None => {
                let deferred = Deferred {
                    block,
                    requested_bytes,
                    fences: uses.last_fences(),
                };
                self.with(|state| {
                    if state.deferred.push(deferred) {
                        state.reap(&self.device);
                    }
                });
            }
        }
    }

    fn give_up(&self, may_block: bool, within: Option<&Budget>) -> Result<u64, Error> {
        let charged = (self.budget.as_ref()).or(self.device.shared().budget.as_ref());
        if within.is_some_and(|all| !charged.is_some_and(|own| own.is_within(all))) {
            return Ok(0);
        }
        self.trim(may_block)
    }
}

impl<P: Placement> Drop for Child<P> {
    fn drop(&mut self) {
        // What a trim leaves has work on several streams, and any of them may be one.
        let _ = self.trim(false);
        let state = self.state.get_mut();
        let (held, mut fences) = (take(&mut state.ledger().held), state.unfinished());
        fences.extend(self.device.fences_from(0));
        for buffer in held.into_values() {
            Cut::into_inner(buffer).free_after(fences.clone());
        }
    }
}

impl Buffer {
    /// Frees the buffer after `fences`, as well as its own uses.
    fn free_after(mut self, mut fences: Vec<Fence>) {
        let home = &self.uses.home;
        fences.retain(|it| !Arc::ptr_eq(&it.line, home.line()) && !it.line.has_finished(it.epoch));
        if let Some(memory) = self.memory.take_if(|_| !fences.is_empty()) {
            fences.extend(self.uses.last_fences());
            home.record_free(&memory);
            home.put_after(memory, fences);
        }
    }
}

impl Device {
    /// Has the device's pools give back their idle memory, or just those that are charged
    /// `within` a budget: the work of others is not worth a wait. Says whether any did.
    pub(crate) fn reclaim(&self, may_block: bool, within: Option<&Budget>) -> Result<bool, Error> {
        let lenders = self.shared().lenders.lock().clone();
        (lenders.iter().filter_map(Weak::upgrade)).try_fold(false, |any, lender| {
            Ok(any | (lender.give_up(may_block, within)? > 0))
        })
    }
}
