//! The threads that wait for streams and disks, so that callers need not.
//!
//! J1. Every job is in a share, and waits only for the jobs of that share. So one
//!     tenant's stalled jobs hold up no other's.
//! J2. A thread that has no job to run lingers briefly for one of any share, and then ends.
//! J3. No job is run or dropped under the lock.

use crate::sys::sync::{Condvar, Mutex, MutexGuard, thread, thread_local};
use crate::{Budget, Error};
use std::cell::Cell;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use stowmem_core::{BackendError, BackendErrorKind};

/// Starting a thread costs as much as copying a few hundred kilobytes, so a run of moves shares its threads.
const LINGER: Duration = Duration::from_millis(10);

thread_local! {
    static IS_WORKER: Cell<bool> = Cell::new(false);
}

pub(crate) fn is_worker() -> bool {
    IS_WORKER.with(Cell::get)
}

pub(crate) fn failure(call: &'static str, cause: &'static str) -> Error {
    BackendError::new(BackendErrorKind::Failed, call, 0, cause).into()
}

/// Whose threads a job runs on. Streams are given by their ids.
#[derive(Clone, PartialEq)]
pub(crate) enum Share {
    /// The moves and pins of one budget's spillable buffers.
    Moves(Option<Budget>),
    /// The allocations of one budget on one stream.
    Allocations(Option<Budget>, u64),
    /// The waits for one stream's work, which end in order anyway.
    Watches(u64),
    /// Evicting for those who wait in one budget's line.
    Evictions(Budget),
    /// Giving space back to the file system.
    FileFrees,
}

impl Share {
    fn most_threads(&self) -> usize {
        match self {
            // A move may wait long for one stream, so there are enough for others to go on.
            Self::Moves(_) => 8,
            _ => 1,
        }
    }
}

/// Jobs of one share that have the same key run one after another.
type Key = Option<usize>;

/// When a job may run, beside the others of its share.
#[derive(Clone, Copy, Default)]
pub(crate) struct Pacing {
    pub key: Key,
    /// Whether it waits while the share has a thread for each core. Otherwise it would take time from the work that it prepares.
    pub spares_cores: bool,
}

/// One thread may be waiting for a disk, so it is at least 2.
static CORES: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(2, |it| it.get().max(2)));

struct Job {
    key: Key,
    run: Box<dyn FnOnce() + Send>,
}

/// The jobs of a share that has any.
struct Queue {
    share: Share,
    /// One for each thread.
    running: Vec<Key>,
    waiting: VecDeque<Job>,
}

#[derive(Default)]
struct State {
    queues: Vec<Queue>,
    /// Counted as running, for threads that are starting or waking.
    handed_over: VecDeque<(Share, Job)>,
    /// The threads that have no job, those that are starting included. There is one for each job handed over.
    free_threads: usize,
    /// The process that they are in. The child of a fork has none of them.
    process: u32,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    has_job: Condvar,
}

/// A device's workers. Clones are handles to the same ones.
#[derive(Clone, Default)]
pub(crate) struct Workers(Arc<Shared>);

impl Workers {
    /// Has a thread of `share` run `job`, after the jobs that were posted with the same key.
    pub fn post(
        &self,
        share: Share,
        pacing: Pacing,
        job: impl FnOnce() + Send + 'static,
    ) -> Result<(), Error> {
        let (key, run) = (pacing.key, Box::new(job));
        let mut state = self.0.state.lock();
        let known = state.queue_of(&share);
        let may_start = known.is_none_or(|index| state.queues[index].may_start(pacing));
        let has_thread = may_start && self.find_thread(&mut state);
        let index = match known {
            Some(index) => index,
            None if has_thread => {
                state.queues.push(Queue {
                    share: share.clone(),
                    running: Vec::new(),
                    waiting: VecDeque::new(),
                });
                state.queues.len() - 1
            }
            None => return Err(failure("starting a thread", "the system refused")),
        };
        if has_thread {
            state.queues[index].running.push(key);
            state.handed_over.push_back((share, Job { key, run }));
            drop(state);
            self.0.has_job.notify_one();
        } else {
            state.queues[index].waiting.push_back(Job { key, run });
        }
        Ok(())
    }

    /// Makes sure of a free thread for one more job, unless the system refuses.
    fn find_thread(&self, state: &mut State) -> bool {
        let process = std::process::id();
        if std::mem::replace(&mut state.process, process) != process {
            state.free_threads = state.handed_over.len();
        }
        if state.free_threads == state.handed_over.len() {
            let (workers, worker) = (self.clone(), thread::Builder::new());
            let started = (worker.name("stowmem-worker".into())).spawn(move || workers.work());
            state.free_threads += usize::from(started.is_ok());
        }
        state.free_threads > state.handed_over.len()
    }

    fn work(&self) {
        IS_WORKER.with(|is_worker| is_worker.set(true));
        let mut handed = self.await_job(self.0.state.lock());
        while let Some((share, first)) = handed {
            let mut next = Some(first);
            while let Some(Job { key, run }) = next {
                // The user's waker may panic, and the share's other jobs must still run.
                let _ = catch_unwind(AssertUnwindSafe(run));
                next = self.0.state.lock().next_after(&share, key);
            }
            // It may be the last handle to a budget, whose drop runs wakers.
            drop(share);
            // Time doesn't pass under loom.
            if cfg!(loom) {
                return;
            }
            let mut state = self.0.state.lock();
            state.free_threads += 1;
            handed = self.await_job(state);
        }
    }

    /// For a free thread, which is no longer one afterwards.
    fn await_job(&self, mut state: MutexGuard<'_, State>) -> Option<(Share, Job)> {
        if state.handed_over.is_empty() {
            state = self.0.has_job.wait_timeout(state, LINGER);
        }
        state.free_threads -= 1;
        state.handed_over.pop_front()
    }
}

impl State {
    fn queue_of(&self, share: &Share) -> Option<usize> {
        self.queues.iter().position(|queue| queue.share == *share)
    }

    /// As [`Queue::next_after`], for a thread of `share`, which keeps its budget alive.
    fn next_after(&mut self, share: &Share, ended: Key) -> Option<Job> {
        let index = self.queue_of(share)?;
        let next = self.queues[index].next_after(ended);
        if self.queues[index].running.is_empty() {
            self.queues.swap_remove(index);
        }
        next
    }
}

impl Queue {
    fn may_start(&self, Pacing { key, spares_cores }: Pacing) -> bool {
        let cores = if spares_cores { *CORES } else { usize::MAX };
        let mut keys = (self.running.iter()).chain(self.waiting.iter().map(|job| &job.key));
        // A handler on a worker may wait for the jobs that it starts, so those are not rationed.
        (self.running.len() < self.share.most_threads().min(cores) || is_worker())
            && (key.is_none() || keys.all(|&other| other != key))
    }

    /// Counts a job as ended, and gives its thread the first that can run.
    fn next_after(&mut self, ended: Key) -> Option<Job> {
        let place = self.running.iter().position(|&key| key == ended)?;
        self.running.swap_remove(place);
        let can_run = |job: &Job| job.key.is_none() || !self.running.contains(&job.key);
        let next = self
            .waiting
            .remove(self.waiting.iter().position(can_run)?)?;
        self.running.push(next.key);
        Some(next)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn no_job_is_left_for_a_thread_of_another_process() {
        let workers = Workers::default();
        workers.0.state.lock().free_threads = 1;
        let (sender, receiver) = std::sync::mpsc::channel();
        let job = move || sender.send(()).unwrap();
        workers
            .post(Share::FileFrees, Pacing::default(), job)
            .unwrap();
        receiver.recv_timeout(Duration::from_secs(60)).unwrap();
    }
}
