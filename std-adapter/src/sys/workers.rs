//! The threads that wait for streams and disks, so that callers need not.
//!
//! J1. Every job is in a share, and waits only for the jobs of that share. So one
//!     tenant's stalled jobs hold up no other's.
//! J2. A thread lives only while its share has a job that it can run.
//! J3. No job is run or dropped under the lock.

use crate::sys::sync::{Mutex, thread, thread_local};
use crate::{Budget, Error};
use std::cell::Cell;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use stowmem_core::{BackendError, BackendErrorKind};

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
pub(super) type Key = Option<usize>;

struct Job {
    key: Key,
    run: Box<dyn FnOnce() + Send>,
}

/// The jobs of a share that has any.
struct Queue {
    share: Share,
    /// One for each thread.
    running: Vec<Key>,
    /// Counted as running, for threads that are starting.
    handed_over: Vec<Job>,
    waiting: VecDeque<Job>,
}

/// A device's workers. Clones are handles to the same ones.
#[derive(Clone, Default)]
pub(crate) struct Workers(Arc<Mutex<Vec<Queue>>>);

impl Workers {
    /// Has a thread of `share` run `job`, after the jobs that were posted with the same `key`.
    pub fn post(
        &self,
        share: Share,
        key: Key,
        job: impl FnOnce() + Send + 'static,
    ) -> Result<(), Error> {
        let run = Box::new(job);
        let mut queues = self.0.lock();
        let known = queues.iter().position(|queue| queue.share == share);
        // A handler on a worker may wait for the jobs that it starts, so those are not rationed.
        let may_start = known.map(|index| &queues[index]).is_none_or(|queue| {
            let mut keys = (queue.running.iter()).chain(queue.waiting.iter().map(|job| &job.key));
            (queue.running.len() < share.most_threads() || is_worker())
                && (key.is_none() || keys.all(|&other| other != key))
        });
        let has_started = may_start && {
            let (workers, share) = (self.clone(), share.clone());
            let worker = thread::Builder::new().name("stowmem-worker".into());
            worker.spawn(move || workers.work(&share)).is_ok()
        };
        let index = match known {
            Some(index) => index,
            None if has_started => {
                queues.push(Queue {
                    share,
                    running: Vec::new(),
                    handed_over: Vec::new(),
                    waiting: VecDeque::new(),
                });
                queues.len() - 1
            }
            None => return Err(failure("starting a thread", "the system refused")),
        };
        let queue = &mut queues[index];
        if has_started {
            queue.running.push(key);
            queue.handed_over.push(Job { key, run });
        } else {
            queue.waiting.push_back(Job { key, run });
        }
        Ok(())
    }

    fn work(&self, share: &Share) {
        IS_WORKER.with(|is_worker| is_worker.set(true));
        let mut next = self.with_queue(share, |queue| queue.handed_over.pop());
        while let Some(Job { key, run }) = next {
            // The user's waker may panic, and the share's other jobs must still run.
            let _ = catch_unwind(AssertUnwindSafe(run));
            next = self.with_queue(share, |queue| queue.next_after(key));
        }
    }

    /// For a thread of `share`, which keeps its queue in being, and its budget alive.
    fn with_queue<T>(&self, share: &Share, section: impl FnOnce(&mut Queue) -> T) -> T {
        let mut queues = self.0.lock();
        let index = queues.iter().position(|queue| queue.share == *share);
        let index = index.expect("a share that has a thread has a queue");
        let outcome = section(&mut queues[index]);
        if queues[index].running.is_empty() {
            queues.swap_remove(index);
        }
        outcome
    }
}

impl Queue {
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
