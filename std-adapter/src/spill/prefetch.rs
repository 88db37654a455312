//! Moves on worker threads. One that nobody can want any more is not made.

use super::entry::{Entry, State};
use super::forecast::burst;
use super::registry::Tier;
use crate::device::Flags;
use crate::sys::{Pacing, Share};
use crate::{Error, Pending, Stream};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

/// Ends a move halfway. No caller sees it.
pub(super) const CANCELLED: Error = Error::InvalidArgument("nobody wants the move any more");

/// Counts among a buffer's jobs until it is dropped, and doesn't keep the buffer alive.
struct Job(Weak<Entry>);

impl Drop for Job {
    fn drop(&mut self) {
        self.0
            .upgrade()
            .inspect(|entry| entry.state.lock().jobs -= 1);
    }
}

impl Entry {
    /// Has one of its owner's workers run `job`, after those already started for it.
    fn post<T: Send + 'static>(
        self: &Arc<Self>,
        spares_cores: bool,
        job: impl FnOnce(Option<Arc<Self>>, bool) -> Result<T, Error> + Send + 'static,
    ) -> Pending<T> {
        let share = Share::Moves(self.owner.budget(Tier::Device).cloned());
        self.state.lock().jobs += 1;
        let (key, counted) = (Some(Arc::as_ptr(self).addr()), Job(Arc::downgrade(self)));
        let run = move |is_wanted| {
            let counted = counted;
            job(counted.0.upgrade(), is_wanted)
        };
        let pacing = Pacing { key, spares_cores };
        let mut pending = self.home.device_state().workers.start(share, pacing, run);
        pending.stall_clock.0 = Some(self.tiers.registry.clone());
        pending
    }

    /// Starts a move, which is made only if the buffer is still there.
    pub fn start(
        self: &Arc<Self>,
        spares_cores: bool,
        job: impl FnOnce(Arc<Self>) -> Result<(), Error> + Send + 'static,
    ) -> Pending {
        self.post(spares_cores, |entry, _| match entry.map(job) {
            None | Some(Err(CANCELLED)) => Ok(()),
            Some(outcome) => outcome,
        })
    }

    /// Starts a pin, which is made only if someone still waits for it.
    pub fn start_pin<T: Send + 'static>(
        self: &Arc<Self>,
        job: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Pending<T> {
        self.post(
            false,
            |_, is_wanted| if is_wanted { job() } else { Err(CANCELLED) },
        )
    }

    pub fn prefetch(self: &Arc<Self>, stream: &Stream) -> Pending {
        let mut state = self.state.lock();
        let (is_here, uses) = (state.is_ready() || state.lent, state.usage.uses);
        // Here and not on the worker, so that misses are seen in the program's order.
        if state.copies.device.is_none() && !state.lent {
            self.note_miss(&mut state);
        }
        self.await_use(&mut state);
        if is_here && state.jobs == 0 {
            return Pending::ready(Ok(()));
        }
        drop(state);
        let stream = stream.clone();
        self.start(true, move |entry| {
            let mut state = entry.still();
            if state.usage.uses != uses {
                return Ok(());
            }
            entry.await_use(&mut state);
            drop(state);
            entry.bring_in(&stream, Flags::MAY_BORROW, true).map(drop)
        })
    }

    fn await_use(&self, state: &mut State) {
        if !std::mem::replace(&mut state.usage.is_awaited, true) {
            self.touch(state);
            let evicted_bytes = self.tiers.registry.lists.lock().evicted_bytes;
            state.usage.spared_since = Some(evicted_bytes[Tier::Device as usize]);
            self.refile(state);
        }
    }

    /// It is asked to the device because it is about to be used.
    pub fn touch(&self, state: &mut State) {
        state.usage.history.touched = self.tiers.now();
        self.card.stamp(self.tiers.now());
    }

    /// It is wanted, and away.
    pub fn note_miss(&self, state: &mut State) {
        if !std::mem::replace(&mut state.usage.was_missed, true) {
            let mut lists = self.tiers.registry.lists.lock();
            let resident = lists.resident();
            (lists.trend).note_miss(&mut state.usage.history, self.tiers.now(), resident);
            self.tiers.burst.store(burst(resident), Relaxed);
        }
    }
}
