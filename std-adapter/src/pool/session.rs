//! One call's hold on the pool, which lets go of the lock whenever it calls the backend.
//!
//! S1. No call that gets, maps or gives back memory is made under the device's lock.
//! S2. An attempt never waits for a turn: what it had decided would be stale afterwards.
//!     It fails, and is made afresh once the turn has come.
//! S3. A shortage is reported only from an attempt that had its turn alone.
//! S4. A backend's panic is held back until the attempt has rolled back.

use super::state::PoolState;
use super::{Caller, DevicePool, SharedPool};
use crate::sys::{AnyBackend, SpinGuard, WakerDelay, failure};
use crate::timeline::Fence;
use crate::{Backend, Error, StdLock};
use std::any::Any;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use stowmem_core::internal::{PoolLock, SharedCalls, Turn};
use stowmem_core::{Budgets, Growing, Mark, Progress};

/// Other threads may go on freeing for ever, and never enough.
const MAX_ATTEMPTS: u32 = 8;
const NO_TURN: Error = Error::WouldBlock { mark: Mark::IDLE };

/// Why a request failed, with queued work whose end could cure that.
pub(crate) struct Refusal {
    pub error: Error,
    pub work: Option<Fence>,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self { error, work: None }
    }
}

pub(crate) struct Session<'a> {
    shared: &'a SharedPool,
    /// `None` only while it is away from the lock.
    state: Option<SpinGuard<'a, PoolState>>,
    turn: Option<Turn>,
    /// The first turn that the present attempt was refused.
    wanted: Option<Turn>,
    /// Whether it has given back the released chunks that were due, as it does before it grows.
    pub(super) has_swept: bool,
    /// As [`PoolLock::may_hurry`].
    pub may_hurry: bool,
    panic: Option<Box<dyn Any + Send>>,
    _delay: WakerDelay,
}

impl SharedPool {
    /// Runs `attempt` for `caller`, and again with all that caches and deferred frees can add, if it
    /// runs short. It waits for no stream, and for another thread's backend call only if it `may_wait`.
    pub fn serve<T>(
        &self,
        caller: Caller,
        may_wait: bool,
        mut attempt: impl FnMut(&mut Session<'_>) -> Result<T, Error>,
    ) -> Result<T, Refusal> {
        let (mut session, mut attempts) = (self.lock(), 0);
        session.timelines.begin_brief_round(caller);
        session.reap();
        loop {
            let freed_bytes = session.freed_bytes();
            let error = match session.in_turn(may_wait, &mut attempt) {
                Err(error) if error.is_shortage() => error,
                outcome => return Ok(outcome?),
            };
            let has_skipped = session.timelines.round.has_skipped;
            session.poll_in_full();
            session.reap();
            session.give_back_chunks();
            session.drain_caches();
            // That makes the caller wait for other streams, which only a full device justifies.
            if error != NO_TURN {
                session.take_over_freed(caller);
            }
            attempts += 1;
            if session.freed_bytes() == freed_bytes && !has_skipped || attempts == MAX_ATTEMPTS {
                let work = session.worth_waiting_for(&error);
                return Err(Refusal { error, work });
            }
        }
    }

    /// Gives idle memory back until at most `target_bytes` are held, waiting for
    /// the work on freed memory if it must and `may_wait`. Returns the bytes given back.
    pub fn trim(&self, target_bytes: u64, may_wait: bool) -> Result<u64, Error> {
        let mut sum = 0;
        let mut trim = |session: &mut Session<'_>| {
            session.drain_caches();
            session.trim(target_bytes, &mut sum)?;
            if session.pool.stats().held_bytes.current <= target_bytes {
                return Ok(Vec::new());
            }
            // Another thread may have the rest set aside.
            session.take_turn(Turn::Alone)?;
            Ok(session.unfinished())
        };
        let work = self.reaped().in_turn(may_wait, &mut trim)?;
        if may_wait && !work.is_empty() {
            self.wait_for_all(&work)?;
            self.reaped().in_turn(true, &mut trim)?;
        }
        Ok(sum)
    }

    /// Waits for the work on all freed memory, so that any of it can be had with no wait.
    pub fn finish_freed(&self) -> Result<(), Error> {
        self.drain_caches();
        let work = self.reaped().unfinished();
        self.wait_for_all(&work)
    }

    /// Releases all whose work has ended.
    pub fn reap(&self) {
        self.reaped();
    }

    pub(super) fn reaped(&self) -> Session<'_> {
        let mut session = self.lock();
        session.timelines.begin_round(None);
        session.reap();
        session.give_back_chunks();
        session
    }
}

impl<'a> Session<'a> {
    pub(super) fn begin(shared: &'a SharedPool) -> Self {
        Self {
            shared,
            _delay: WakerDelay::new(),
            state: Some(shared.state.lock_politely()),
            turn: None,
            wanted: None,
            has_swept: false,
            may_hurry: false,
            panic: None,
        }
    }

    /// Runs `attempt` until it has had the turn that it needs (S2, S3).
    fn in_turn<T>(
        &mut self,
        may_wait: bool,
        attempt: &mut impl FnMut(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        loop {
            let turn = match (attempt(self), self.wanted.take()) {
                (Err(NO_TURN), Some(turn)) => turn,
                (Err(error), _)
                    if error.is_shortage()
                        && error.is_out_of_memory()
                        && self.turn != Some(Turn::Alone) =>
                {
                    Turn::Alone
                }
                (outcome, _) => return outcome,
            };
            self.give_back_chunks();
            if self.try_turn(turn) {
                continue;
            }
            self.end_turn();
            if !may_wait {
                return Err(NO_TURN);
            }
            let turns = &self.shared.turns;
            self.away(|| turns.wait_for(turn));
            self.turn = Some(turn);
            self.poll_in_full();
        }
    }

    fn try_turn(&mut self, turn: Turn) -> bool {
        if turn == Turn::Shared && self.turn.is_some() {
            return true;
        }
        let is_taken = self.shared.turns.try_take(turn, self.turn);
        self.turn = is_taken.then_some(turn).or(self.turn);
        if is_taken && turn == Turn::Alone {
            self.poll_in_full();
        }
        is_taken
    }

    fn poll_in_full(&mut self) {
        let caller = self.timelines.round.caller;
        self.timelines.begin_round(caller);
    }

    fn end_turn(&mut self) {
        if let Some(turn) = self.turn.take() {
            self.shared.turns.leave(turn);
        }
    }

    /// Runs `give_back` in the turn that it has, or else beside whoever has one.
    pub(super) fn joining(&mut self, give_back: impl FnOnce(&mut Self)) {
        if self.turn.is_some() {
            return give_back(self);
        }
        self.shared.turns.join();
        self.turn = Some(Turn::Shared);
        give_back(self);
        self.end_turn();
    }

    pub(super) fn away<T>(&mut self, call: impl FnOnce() -> T) -> T {
        let round = self.timelines.round;
        self.state = None;
        let outcome = call();
        let state = self.state.insert(self.shared.state.lock_politely());
        state.timelines.round = round;
        outcome
    }

    /// For the pool's drop, once all work has ended. A pool that is dropped with marked blocks
    /// waits for the whole device, which other programs' work and captures share.
    pub(super) fn give_back_everything(&mut self) {
        self.released.chunks.advance(|_| true);
        self.free_staging(|_| true);
        self.give_back_chunks();
        self.drain_caches();
        self.timelines.begin_round(None);
        self.reap();
        let _ = self.trim(0, &mut 0);
    }
}

impl PoolLock for Session<'_> {
    type Storage = Growing;
    type Backend = AnyBackend;
    type Budgets = Budgets<'static, StdLock>;
    const IS_SHARED: bool = true;

    fn pool(&self) -> &DevicePool {
        &self.pool
    }

    fn parts(&mut self) -> (&mut DevicePool, &mut dyn Progress) {
        let state = &mut **self;
        (&mut state.pool, &mut state.timelines)
    }

    fn may_hurry(&self) -> bool {
        self.may_hurry
    }

    fn take_turn(&mut self, turn: Turn) -> Result<(), Error> {
        // A turn is never lost halfway, which would strand what was got in it.
        let must_sweep = self.turn.is_none() && !self.has_swept && self.released.chunks.has_due();
        if !must_sweep && self.try_turn(turn) {
            return Ok(());
        }
        self.wanted.get_or_insert(turn);
        Err(NO_TURN)
    }

    fn unlocked<T>(
        &mut self,
        call: impl FnOnce(&dyn Backend, &mut dyn Progress) -> Result<T, Error>,
    ) -> Result<T, Error> {
        // Only a backend that is a pool asks about progress, and a device refuses those.
        let backend = &*self.shared.backend;
        let outcome = self.away(|| catch_unwind(AssertUnwindSafe(|| call(backend, &mut ()))));
        outcome.unwrap_or_else(|panic| {
            self.panic.get_or_insert(panic);
            Err(failure("the backend", "it panicked"))
        })
    }
}

impl Deref for Session<'_> {
    type Target = PoolState;

    fn deref(&self) -> &PoolState {
        self.state.as_ref().expect("it has the lock")
    }
}

impl DerefMut for Session<'_> {
    fn deref_mut(&mut self) -> &mut PoolState {
        self.state.as_mut().expect("it has the lock")
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.state = None;
        self.end_turn();
        if let Some(panic) = self.panic.take().filter(|_| !std::thread::panicking()) {
            resume_unwind(panic);
        }
    }
}
