//! Streams as queues, and the order between their work.
//!
//! Q1. Each piece of work has its own tick, and ticks only grow.
//! Q2. A stream's number is never reused, and its queue stays until it is both
//!     destroyed and empty.
//! Q3. A stream's clock holds all the unfinished work that its next work follows.
//! Q4. A wait names only earlier work, so finishing work always ends.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::vec::Vec;
use core::ffi::c_void;
use stowmem_core::backend::TaskFn;

/// The work on the stream with this number, up to a tick.
#[derive(Clone, Copy)]
pub(crate) struct Point {
    pub(crate) stream: u64,
    pub(crate) tick: u64,
}

/// At most one point for each stream.
#[derive(Clone, Default)]
pub(crate) struct Clock(Vec<Point>);

impl Clock {
    pub(crate) fn points(&self) -> impl Iterator<Item = Point> {
        self.0.iter().copied()
    }

    pub(crate) fn raise(&mut self, to: Point) {
        match self.0.iter_mut().find(|point| point.stream == to.stream) {
            Some(point) => point.tick = point.tick.max(to.tick),
            None => self.0.push(to),
        }
    }
}

/// A piece of work.
#[derive(Clone, Copy)]
pub(crate) enum Job {
    Kernel {
        address: u64,
        size: u64,
        writes: bool,
    },
    Fill {
        to: u64,
        byte: u8,
        size: u64,
    },
    Upload {
        to: u64,
        from: *const u8,
        size: u64,
    },
    Download {
        to: *mut u8,
        from: u64,
        size: u64,
    },
    Copy {
        to: u64,
        from: u64,
        size: u64,
    },
    Task {
        task: TaskFn,
        data: *mut c_void,
    },
    Wait(Point),
}

// SAFETY: whoever queues a job promises that its pointers may be used from another thread.
unsafe impl Send for Job {}

#[derive(Default)]
pub(crate) struct Queue {
    pub(crate) pending: VecDeque<(u64, Job)>,
    pub(crate) clock: Clock,
    pub(crate) destroyed: bool,
}

#[derive(Default)]
pub(crate) struct Queues {
    pub(crate) now: u64,
    pub(crate) by_number: BTreeMap<u64, Queue>,
}

impl Queues {
    pub(crate) fn is_finished(&self, point: Point) -> bool {
        let next = self
            .by_number
            .get(&point.stream)
            .and_then(|queue| queue.pending.front());
        next.is_none_or(|&(tick, _)| tick > point.tick)
    }

    /// Whether `point` ends before the next work on `stream` starts.
    pub(crate) fn precedes(&self, point: Point, stream: u64) -> bool {
        let mut follows = self.by_number[&stream].clock.points();
        follows.any(|p| p.stream == point.stream && p.tick >= point.tick) || self.is_finished(point)
    }

    pub(crate) fn prune(&self, clock: &mut Clock) {
        clock.0.retain(|&point| !self.is_finished(point));
    }

    /// All the work queued on `stream` so far.
    pub(crate) fn tail(&self, stream: u64) -> Point {
        Point {
            stream,
            tick: self.now,
        }
    }

    /// Queues `job`, which also follows all of `after`.
    pub(crate) fn push(&mut self, stream: u64, job: Job, after: &Clock) -> Point {
        self.now += 1;
        let point = self.tail(stream);
        let mut queue = self.by_number.remove(&stream).unwrap_or_default();
        queue.pending.push_back((point.tick, job));
        after
            .points()
            .for_each(|earlier| queue.clock.raise(earlier));
        self.prune(&mut queue.clock);
        queue.clock.raise(point);
        self.by_number.insert(stream, queue);
        point
    }

    /// Takes the next job of `until`, if it is unfinished.
    pub(crate) fn pop(&mut self, until: Point) -> Option<Job> {
        if self.is_finished(until) {
            return None;
        }
        let (_, job) = self.by_number.get_mut(&until.stream)?.pending.pop_front()?;
        self.retire(until.stream);
        Some(job)
    }

    /// Forgets the stream if it is destroyed and idle.
    pub(crate) fn retire(&mut self, stream: u64) {
        if self
            .by_number
            .get(&stream)
            .is_some_and(|q| q.destroyed && q.pending.is_empty())
        {
            self.by_number.remove(&stream);
        }
    }

    /// The oldest unfinished work on any stream.
    pub(crate) fn oldest(&self) -> Option<Point> {
        let heads = self.by_number.iter().filter_map(|(&stream, queue)| {
            queue
                .pending
                .front()
                .map(|&(tick, _)| Point { stream, tick })
        });
        heads.min_by_key(|point| point.tick)
    }
}
