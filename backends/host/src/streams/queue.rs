//! One stream: a queue of jobs, and the thread that runs them.
//!
//! Q1. `finished <= submitted`, and the stream is idle when they are equal.
//! Q2. Jobs run one at a time and in order: on the worker, or under the lock
//!     while the stream is idle.
//! Q3. The worker starts with the first job that needs it, sleeps while there is
//!     none, and ends once the stream is closed and idle.
//! Q4. A wait names only work that is queued already, so waits form no cycle.

use crate::host::Memories;
use crate::{lock, os};
use std::cell::Cell;
use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::time::Instant;
use std::{ptr, thread};
use stowmem_core::Error;
use stowmem_core::backend::TaskFn;

/// A copy up to this long takes less time than waking a thread.
const INLINE_BYTES: usize = 32 << 10;

thread_local! {
    /// The queue that this thread works for. It is only compared.
    static SERVED: Cell<*const Queue> = const { Cell::new(ptr::null()) };
}

pub(crate) fn is_on_worker() -> bool {
    !SERVED.get().is_null()
}

pub(crate) enum Job {
    Fill {
        to: *mut u8,
        byte: u8,
        len: usize,
    },
    Copy {
        to: *mut u8,
        from: *const u8,
        len: usize,
    },
    Task {
        task: TaskFn,
        data: *mut c_void,
    },
    Wait(Point),
    Stamp(Arc<OnceLock<Instant>>),
    Graph(Arc<[Job]>),
}

// SAFETY: whoever queues a job promises that its pointers may be used from another thread.
unsafe impl Send for Job {}
// SAFETY: a job is never changed, and that promise covers each launch of a graph.
unsafe impl Sync for Job {}

impl Job {
    fn is_brief(&self) -> bool {
        match *self {
            Self::Fill { len, .. } | Self::Copy { len, .. } => len <= INLINE_BYTES,
            Self::Stamp(_) => true,
            Self::Task { .. } | Self::Wait(_) | Self::Graph(_) => false,
        }
    }

    fn run(&self) {
        match *self {
            // SAFETY: the caller of `Copies` lent this range until the work ends.
            Self::Fill { to, byte, len } => unsafe { ptr::write_bytes(to, byte, len) },
            // SAFETY: likewise, and promised that the two don't overlap.
            Self::Copy { to, from, len } => unsafe { ptr::copy_nonoverlapping(from, to, len) },
            // SAFETY: the caller of `enqueue` promised that the call is sound whenever it happens.
            Self::Task { task, data } => unsafe { task(data) },
            Self::Wait(ref point) => point.block(),
            Self::Stamp(ref time) => _ = time.set(Instant::now()),
            Self::Graph(ref jobs) => jobs.iter().for_each(Self::run),
        }
    }
}

/// A stream's first `count` jobs.
#[derive(Clone)]
pub(crate) struct Point {
    queue: Arc<Queue>,
    count: u64,
}

impl Point {
    pub(crate) fn is_finished(&self) -> bool {
        // Acquire: pairs with the worker's store, to see what the jobs wrote.
        self.queue.finished.load(Ordering::Acquire) >= self.count
    }

    /// A host wait. A task that waits for its own stream would never end, so that is refused.
    pub(crate) fn wait(&self) -> Result<(), Error> {
        if self.is_finished() {
            return Ok(());
        }
        if SERVED.get() == Arc::as_ptr(&self.queue) {
            return Err(Error::InvalidArgument(
                "a stream's task may not wait for that stream",
            ));
        }
        self.block();
        Ok(())
    }

    pub(crate) fn block(&self) {
        let mut state = lock(&self.queue.state);
        while !self.is_finished() {
            state.wake_at = state.wake_at.min(self.count);
            state = self
                .queue
                .progress
                .wait(state)
                .unwrap_or_else(PoisonError::into_inner);
        }
    }
}

#[derive(PartialEq)]
enum Worker {
    Absent,
    Awake,
    Asleep,
}

struct State {
    jobs: VecDeque<Job>,
    submitted: u64,
    /// The least count that a waiter wants.
    wake_at: u64,
    worker: Worker,
    closed: bool,
}

pub(crate) struct Queue {
    state: Mutex<State>,
    /// Written under the lock.
    finished: AtomicU64,
    work: Condvar,
    progress: Condvar,
    _memories: Arc<Memories>,
}

impl Queue {
    pub(crate) fn new(memories: Arc<Memories>) -> Arc<Self> {
        let state = State {
            jobs: VecDeque::new(),
            submitted: 0,
            wake_at: u64::MAX,
            worker: Worker::Absent,
            closed: false,
        };
        Arc::new(Self {
            state: Mutex::new(state),
            finished: AtomicU64::new(0),
            work: Condvar::new(),
            progress: Condvar::new(),
            _memories: memories,
        })
    }

    /// All that is queued so far.
    pub(crate) fn tail(self: &Arc<Self>) -> Point {
        Point {
            queue: self.clone(),
            count: lock(&self.state).submitted,
        }
    }

    pub(crate) fn submit(self: &Arc<Self>, job: Job) -> Result<(), Error> {
        let mut state = lock(&self.state);
        // Relaxed: the lock orders this after the worker's store.
        if job.is_brief() && self.finished.load(Ordering::Relaxed) == state.submitted {
            job.run();
            return Ok(());
        }
        match state.worker {
            Worker::Absent => {
                let queue = self.clone();
                let worker = thread::Builder::new().name("stowmem-stream".into());
                worker
                    .spawn(move || queue.serve())
                    .map_err(|error| os::failure("pthread_create", &error))?;
            }
            Worker::Asleep => self.work.notify_one(),
            Worker::Awake => {}
        }
        state.worker = Worker::Awake;
        state.jobs.push_back(job);
        state.submitted += 1;
        Ok(())
    }

    pub(crate) fn close(&self) {
        let mut state = lock(&self.state);
        state.closed = true;
        if state.worker == Worker::Asleep {
            self.work.notify_one();
        }
    }

    fn serve(&self) {
        SERVED.set(self);
        let mut state = lock(&self.state);
        loop {
            if let Some(job) = state.jobs.pop_front() {
                drop(state);
                job.run();
                drop(job);
                state = lock(&self.state);
                // Release: pairs with `Point::is_finished`.
                if self.finished.fetch_add(1, Ordering::Release) + 1 >= state.wake_at {
                    state.wake_at = u64::MAX;
                    self.progress.notify_all();
                }
            } else if state.closed {
                state.worker = Worker::Absent;
                return;
            } else {
                state.worker = Worker::Asleep;
                state = self
                    .work
                    .wait(state)
                    .unwrap_or_else(PoisonError::into_inner);
            }
        }
    }
}
