//! The whole device, behind one lock: checking work as it is queued, and running it.

use crate::calls::{Call, Gate};
use crate::capture::Captures;
use crate::contents::Run;
use crate::handles::Handles;
use crate::host_memory::HostBlocks;
use crate::memory::Memory;
use crate::queues::{Clock, Job, Point, Queue, Queues};
use crate::violation::{Log, Rule};
use crate::{Sim, SimBuilder};
use alloc::sync::Arc;
use core::ops::DerefMut;
use core::slice;
use stowmem_core::Error;
use stowmem_core::backend::RawStream;

#[cfg(loom)]
use loom::sync::Mutex;
#[cfg(not(loom))]
use spin::mutex::SpinMutex as Mutex;

/// What all the clones of a [`Sim`] share.
pub(crate) struct Shared {
    pub(crate) settings: SimBuilder,
    state: Mutex<State>,
}

impl Shared {
    pub(crate) fn new(settings: SimBuilder) -> Self {
        let mut queues = Queues::default();
        queues.by_number.insert(0, Queue::default());
        let state = State {
            settings,
            queues,
            observer: None,
            gate: Gate::default(),
            log: Log::default(),
            memory: Memory::default(),
            host: HostBlocks::default(),
            handles: Handles::default(),
            captures: Captures::default(),
        };
        Self {
            settings,
            state: Mutex::new(state),
        }
    }

    pub(crate) fn lock(&self) -> impl DerefMut<Target = State> {
        let guard = self.state.lock();
        #[cfg(loom)]
        let guard = guard.unwrap_or_else(|poisoned| poisoned.into_inner());
        guard
    }

    /// Counts a call and runs it, unless a fault strikes.
    pub(crate) fn call<T>(
        &self,
        call: Call,
        body: impl FnOnce(&mut State) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut state = self.lock();
        if let Some(observer) = state.observer.clone() {
            drop(state);
            observer(call);
            state = self.lock();
        }
        state.enter(call)?;
        body(&mut state)
    }
}

pub(crate) struct State {
    pub(crate) settings: SimBuilder,
    pub(crate) gate: Gate,
    pub(crate) observer: Option<alloc::sync::Arc<dyn Fn(Call) + Send + Sync>>,
    pub(crate) log: Log,
    pub(crate) memory: Memory,
    pub(crate) host: HostBlocks,
    pub(crate) queues: Queues,
    pub(crate) handles: Handles,
    pub(crate) captures: Captures,
}

impl State {
    pub(crate) fn enter(&mut self, call: Call) -> Result<(), Error> {
        self.log.call = call.name();
        self.gate.pass(call)
    }

    /// Queues `job` on the stream, or adds it to the stream's capture.
    pub(crate) fn submit(&mut self, stream: RawStream, job: Job) -> Result<(), Error> {
        let stream = self.stream(stream)?;
        if let Some(capture) = self.captures.of(stream) {
            capture.jobs.push(job);
            return Ok(());
        }
        let (read, written) = match job {
            Job::Kernel {
                address,
                size,
                writes: false,
            } => ((address, size), (0, 0)),
            Job::Kernel {
                address: to, size, ..
            }
            | Job::Fill { to, size, .. }
            | Job::Upload { to, size, .. } => ((0, 0), (to, size)),
            Job::Download { from, size, .. } => ((from, size), (0, 0)),
            Job::Copy { to, from, size } => {
                if to.abs_diff(from) < size {
                    self.log
                        .note(Rule::Race, to, "the ranges of a copy overlap");
                }
                ((from, size), (to, size))
            }
            Job::Task { .. } | Job::Wait(_) => ((0, 0), (0, 0)),
        };
        let mut resolve = |(address, size)| {
            let pieces = self.memory.resolve(address, size);
            pieces.map_err(|at| {
                self.log
                    .refuse(Rule::Unbacked, at, "no memory is behind the address")
            })
        };
        let (read, written) = (resolve(read)?, resolve(written)?);
        let point = self.queues.push(stream, job, &Clock::default());
        self.memory
            .touch(read, false, point, &self.queues, &mut self.log);
        self.memory
            .touch(written, true, point, &self.queues, &mut self.log);
        match job {
            Job::Upload { from, .. } => self.host.touch(from, point, &self.queues),
            Job::Download { to, .. } => self.host.touch(to, point, &self.queues),
            _ => {}
        }
        self.catch_up();
        Ok(())
    }

    /// Answers a query, which takes a step of time if the work is unfinished.
    pub(crate) fn poll(&mut self, point: Point) -> bool {
        let finished = self.queues.is_finished(point);
        if !finished {
            self.queues.now += 1;
            self.catch_up();
        }
        finished
    }

    /// Finishes the work whose lag has passed.
    pub(crate) fn catch_up(&mut self) {
        if let Some(tick) = self
            .settings
            .lag
            .and_then(|lag| self.queues.now.checked_sub(lag))
        {
            self.finish_through(tick);
        }
    }

    pub(crate) fn finish_through(&mut self, tick: u64) {
        while let Some(oldest) = self.queues.oldest().filter(|point| point.tick <= tick) {
            self.finish(oldest);
        }
    }

    /// Runs the work up to `until` and what it waits for, and no other.
    pub(crate) fn finish(&mut self, until: Point) {
        while let Some(job) = self.queues.pop(until) {
            // A ruined device runs nothing, so its caller may have freed what jobs point to.
            if !self.gate.ruined {
                self.run(job);
            }
        }
    }

    fn run(&mut self, job: Job) {
        match job {
            Job::Wait(point) => self.finish(point),
            // SAFETY: the caller of `enqueue` promised that the call is sound whenever it happens.
            Job::Task { task, data } => unsafe { task(data) },
            Job::Download { to, from, size } if size > 0 => {
                // SAFETY: the caller of `download` lent these bytes until the work
                // ends, and they are initialised before the slice is made.
                let out = unsafe {
                    to.write_bytes(Sim::JUNK, size as usize);
                    slice::from_raw_parts_mut(to, size as usize)
                };
                self.memory.load(from, out);
            }
            _ if !self.settings.contents => {}
            Job::Upload { to, from, size } if size > 0 => {
                // SAFETY: the caller of `upload` lent these bytes until the work ends.
                let bytes = Arc::from(unsafe { slice::from_raw_parts(from, size as usize) });
                self.memory
                    .store(to, size, &Run::Data { bytes, origin: to });
            }
            Job::Fill { to, byte, size } => self.memory.store(to, size, &Run::Repeat(byte)),
            Job::Copy { to, from, size } => self.memory.copy(to, from, size),
            Job::Kernel { .. } | Job::Upload { .. } | Job::Download { .. } => {}
        }
    }
}
