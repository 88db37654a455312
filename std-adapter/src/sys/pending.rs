//! The result of a job, for its caller to wait for.

use super::workers::{Pacing, Share, Workers, failure};
use crate::Error;
use crate::sys::sync::{Condvar, Mutex};
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

/// `None` until the job has ended.
type Outcome<T> = Option<Result<T, Error>>;

struct Promise<T> {
    state: Mutex<(Outcome<T>, Option<Waker>)>,
    kept: Condvar,
}

impl<T> Promise<T> {
    fn keep(&self, outcome: Result<T, Error>) {
        let (_, waker) = std::mem::replace(&mut *self.state.lock(), (Some(outcome), None));
        self.kept.notify_all();
        waker.into_iter().for_each(Waker::wake);
    }
}

/// A move, a pin or a wait that a worker thread is making. Wait for it, await it on any
/// executor, or drop it: a move then goes on, and a pin that has yet to begin is cancelled.
pub struct Pending<T = ()> {
    promise: Arc<Promise<T>>,
    /// It only adds to counters, which no panic can leave half done.
    pub(crate) stall_clock: AssertUnwindSafe<Option<Arc<dyn StallClock>>>,
}

/// Is told how long a caller blocked on a job.
pub(crate) trait StallClock: Send + Sync {
    fn note_stall(&self, time: Duration);
}

impl Workers {
    /// As [`Workers::post`], for a job with a result. The job is told whether anyone still has that.
    pub fn start<T: Send + 'static>(
        &self,
        share: Share,
        pacing: Pacing,
        job: impl FnOnce(bool) -> Result<T, Error> + Send + 'static,
    ) -> Pending<T> {
        let pending = Pending::new(None);
        let promise = pending.promise.clone();
        let panicked = |_| Err(failure("a worker thread", "a handler or hook panicked"));
        // The job's captures are dropped first, so whoever waits for it can tear the device down.
        let run = move || {
            let is_wanted = Arc::strong_count(&promise) > 1;
            promise
                .keep(catch_unwind(AssertUnwindSafe(|| job(is_wanted))).unwrap_or_else(panicked));
        };
        match self.post(share, pacing, run) {
            Ok(()) => pending,
            Err(error) => Pending::ready(Err(error)),
        }
    }
}

impl<T> Pending<T> {
    fn new(outcome: Outcome<T>) -> Self {
        let promise = Arc::new(Promise {
            state: Mutex::new((outcome, None)),
            kept: Condvar::default(),
        });
        Self {
            promise,
            stall_clock: AssertUnwindSafe(None),
        }
    }

    pub(crate) fn ready(outcome: Result<T, Error>) -> Self {
        Self::new(Some(outcome))
    }

    /// Whether [`Pending::wait`] would return at once.
    pub fn is_finished(&self) -> bool {
        self.promise.state.lock().0.is_some()
    }

    /// Blocks until it has ended.
    ///
    /// # Errors
    /// Those of the blocking form of the call.
    pub fn wait(self) -> Result<T, Error> {
        let (start, mut state) = (Instant::now(), self.promise.state.lock());
        let outcome = loop {
            match take(&mut state.0) {
                Some(outcome) => break outcome,
                None => state = self.promise.kept.wait(state),
            }
        };
        drop(state);
        (self.stall_clock.iter()).for_each(|clock| clock.note_stall(start.elapsed()));
        outcome
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T, Error>;

    fn poll(self: std::pin::Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let waker = context.waker().clone();
        let mut state = self.promise.state.lock();
        if let Some(outcome) = take(&mut state.0) {
            return Poll::Ready(outcome);
        }
        let _dropped_after_the_lock = state.1.replace(waker);
        drop(state);
        Poll::Pending
    }
}

impl<T> Drop for Pending<T> {
    /// Drops a result that has come, here and now: the worker may not have let go of it yet.
    fn drop(&mut self) {
        let _dropped_after_the_lock = std::mem::take(&mut *self.promise.state.lock());
    }
}

/// Takes a result, and leaves an error for whoever asks again.
fn take<T>(slot: &mut Outcome<T>) -> Outcome<T> {
    Some(std::mem::replace(slot.as_mut()?, Err(Error::StaleHandle)))
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending")
            .field("finished", &self.is_finished())
            .finish()
    }
}
