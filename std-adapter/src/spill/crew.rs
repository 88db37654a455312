//! The streams that moves are queued on, and the threads that run moves for
//! callers who don't wait.

use super::entry::Entry;
use super::registry::{Registry, Shelf};
use crate::sync::{Condvar, Mutex, thread};
use crate::{Device, Error, Stream};
use std::cell::Cell;
use std::collections::VecDeque;
use std::fmt;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use stowmem_core::{BackendError, BackendErrorKind};

/// A worker may wait long for one stream, so there are enough for others to go on.
const MAX_WORKERS: usize = 8;

std::thread_local! {
    static IS_WORKER: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn is_worker() -> bool {
    IS_WORKER.get()
}

fn failure(call: &'static str, cause: &'static str) -> Error {
    BackendError::new(BackendErrorKind::Failed, call, 0, cause).into()
}

fn no_thread() -> Error {
    failure("starting a thread", "the system refused")
}

fn caught<T>(job: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    let panicked = |_| Err(failure("a worker thread", "a handler or hook panicked"));
    catch_unwind(AssertUnwindSafe(job)).unwrap_or_else(panicked)
}

/// Lives for as long as a device has spillable buffers.
pub(super) struct Crew {
    device: Device,
    idle_lanes: Mutex<Vec<Stream>>,
    board: Arc<Board>,
}

/// A stream that one move has to itself, so that no move waits behind another.
pub(super) struct Lane<'a> {
    crew: &'a Crew,
    stream: Stream,
}

#[derive(Default)]
struct Board {
    jobs: Mutex<Jobs>,
    posted: Condvar,
}

#[derive(Default)]
struct Jobs {
    /// Each with a key for its buffer. One buffer's jobs run in order.
    waiting: VecDeque<(usize, Box<dyn FnOnce() + Send>)>,
    running: Vec<usize>,
    workers: usize,
    closed: bool,
}

impl Crew {
    pub fn of(stream: &Stream) -> Arc<Self> {
        let mut known = stream.shared().tiers.crew.lock();
        known.upgrade().unwrap_or_else(|| {
            let crew = Arc::new(Self {
                device: stream.device(),
                idle_lanes: Mutex::default(),
                board: Arc::default(),
            });
            *known = Arc::downgrade(&crew);
            crew
        })
    }

    pub fn lane(&self) -> Result<Lane<'_>, Error> {
        let idle = self.idle_lanes.lock().pop();
        let stream = idle.map_or_else(|| self.device.new_stream(), Ok)?;
        Ok(Lane { crew: self, stream })
    }

    /// Has a worker run `job`, after those already started for `entry`.
    pub fn start<T: Send + 'static>(
        &self,
        entry: &Arc<Entry>,
        job: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Pending<T> {
        let mut jobs = self.board.jobs.lock();
        if jobs.workers < MAX_WORKERS && jobs.running.len() + jobs.waiting.len() >= jobs.workers {
            let board = self.board.clone();
            let worker = thread::Builder::new().name("stowmem-spill".into());
            match worker.spawn(move || board.work()) {
                Ok(_) => jobs.workers += 1,
                Err(_) if jobs.workers > 0 => {}
                Err(_) => return Pending::ready(Err(no_thread())),
            }
        }
        let promise = Arc::new(Promise::new(None));
        let pending = Pending {
            promise: promise.clone(),
            registry: Some(entry.tiers().registry.clone()),
        };
        // The job's captures are dropped first, so whoever waits for it can tear the device down.
        let run = move || promise.keep(caught(job));
        let key = Arc::as_ptr(entry).addr();
        jobs.waiting.push_back((key, Box::new(run)));
        self.board.posted.notify_all();
        pending
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.board.jobs.lock().closed = true;
        self.board.posted.notify_all();
    }
}

impl Board {
    fn work(&self) {
        IS_WORKER.set(true);
        let mut jobs = self.jobs.lock();
        loop {
            let next = (jobs.waiting.iter()).position(|(key, _)| !jobs.running.contains(key));
            match next.and_then(|index| jobs.waiting.remove(index)) {
                Some((key, job)) => {
                    jobs.running.push(key);
                    drop(jobs);
                    job();
                    jobs = self.jobs.lock();
                    jobs.running.retain(|&running| running != key);
                }
                None if jobs.closed => return,
                None => jobs = self.posted.wait(jobs),
            }
        }
    }
}

impl Deref for Lane<'_> {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        &self.stream
    }
}

impl Drop for Lane<'_> {
    fn drop(&mut self) {
        self.crew.idle_lanes.lock().push(self.stream.clone());
    }
}

/// `None` until the job has ended.
type Outcome<T> = Option<Result<T, Error>>;

struct Promise<T> {
    state: Mutex<(Outcome<T>, Option<Waker>)>,
    kept: Condvar,
}

impl<T> Promise<T> {
    fn new(outcome: Outcome<T>) -> Self {
        Self {
            state: Mutex::new((outcome, None)),
            kept: Condvar::default(),
        }
    }

    fn keep(&self, outcome: Result<T, Error>) {
        let (_, waker) = std::mem::replace(&mut *self.state.lock(), (Some(outcome), None));
        self.kept.notify_all();
        waker.into_iter().for_each(Waker::wake);
    }
}

/// A move, a pin or a wait that a worker thread is making. Wait for it, await it on any
/// executor, or drop it: it goes on, and its result is dropped.
pub struct Pending<T = ()> {
    promise: Arc<Promise<T>>,
    /// `None` if a wait for it is no stall of the spill tiers.
    registry: Option<Arc<Registry>>,
}

impl<T> Pending<T> {
    /// Runs `job` on a new thread, for a wait that should hold up no worker.
    pub(crate) fn on_a_thread(job: impl FnOnce() -> Result<T, Error> + Send + 'static) -> Self
    where
        T: Send + 'static,
    {
        let promise = Arc::new(Promise::new(None));
        let theirs = promise.clone();
        let waiter = thread::Builder::new().name("stowmem-wait".into());
        match waiter.spawn(move || theirs.keep(caught(job))) {
            Ok(_) => Self {
                promise,
                registry: None,
            },
            Err(_) => Self::ready(Err(no_thread())),
        }
    }

    pub(crate) fn ready(outcome: Result<T, Error>) -> Self {
        Self {
            promise: Arc::new(Promise::new(Some(outcome))),
            registry: None,
        }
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
        let wait = || {
            let mut state = self.promise.state.lock();
            loop {
                match take(&mut state.0) {
                    Some(outcome) => return outcome,
                    None => state = self.promise.kept.wait(state),
                }
            }
        };
        match &self.registry {
            Some(registry) => registry.stalling(Shelf::Device, wait),
            None => wait(),
        }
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
