//! The handle, and what a test does with it. Nothing here counts as a call or meets a fault.

use crate::queues::{Job, Point};
use crate::state::Shared;
use crate::{Call, Fault, SimBuilder, Violation};
use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;
use core::fmt;
use stowmem_core::backend::RawStream;

/// A simulated device. Clones are handles to the same one: give one to the
/// allocator, and keep one to steer and inspect it.
///
/// It has no threads, so a host task runs inside whichever call finishes it.
#[derive(Clone)]
pub struct Sim(pub(crate) Arc<Shared>);

/// How many of each thing the caller holds. The default is none of any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "fields are named for what they count")]
pub struct Outstanding {
    pub regions: usize,
    pub reservations: usize,
    pub chunks: usize,
    pub host_regions: usize,
    pub streams: usize,
    pub events: usize,
    pub graphs: usize,
}

impl Sim {
    /// What bytes that nobody has written read as.
    pub const JUNK: u8 = 0xa5;

    /// A device with the default settings of [`SimBuilder`].
    pub fn new() -> Self {
        Self::with(SimBuilder::DEFAULT)
    }

    /// Starts from the default settings.
    pub const fn builder() -> SimBuilder {
        SimBuilder::DEFAULT
    }

    pub(crate) fn with(settings: SimBuilder) -> Self {
        Self(Arc::new(Shared::new(settings)))
    }

    /// Queues a kernel that reads and writes the range, though it changes no byte.
    ///
    /// It is a violation if the range is not backed, or if another stream's
    /// unfinished work uses the same physical memory and `stream` has not waited
    /// for it. In a capture, this is checked at each launch. A size of 0 only
    /// makes the stream busy.
    pub fn work(&self, stream: RawStream, address: u64, size: u64) {
        self.kernel(
            "work",
            stream,
            Job::Kernel {
                address,
                size,
                writes: true,
            },
        );
    }

    /// Like [`Sim::work`], for a kernel that only reads: readers don't race each other.
    pub fn read_only_work(&self, stream: RawStream, address: u64, size: u64) {
        self.kernel(
            "read_only_work",
            stream,
            Job::Kernel {
                address,
                size,
                writes: false,
            },
        );
    }

    fn kernel(&self, name: &'static str, stream: RawStream, job: Job) {
        let mut state = self.0.lock();
        state.log.call = name;
        // Every refusal is logged as a violation.
        let _ = state.submit(stream, job);
    }

    /// Finishes the work queued on a live stream, and what it waits for.
    pub fn finish(&self, stream: RawStream) {
        self.advance(stream, usize::MAX);
    }

    /// Finishes the next `count` pieces of work on a live stream, and what they wait for.
    pub fn advance(&self, stream: RawStream, count: usize) {
        let mut state = self.0.lock();
        state.log.call = "advance";
        if let Ok(stream) = state.stream(stream)
            && let Some(&(tick, _)) = state.queues.by_number[&stream]
                .pending
                .iter()
                .take(count)
                .next_back()
        {
            state.finish(Point { stream, tick });
        }
    }

    /// Finishes all queued work, on destroyed streams too.
    pub fn finish_all(&self) {
        self.0.lock().finish_through(u64::MAX);
    }

    /// How many pieces of work are unfinished, on all streams.
    pub fn pending(&self) -> usize {
        self.0
            .lock()
            .queues
            .by_number
            .values()
            .map(|queue| queue.pending.len())
            .sum()
    }

    /// Whether memory is behind the whole range.
    pub fn is_backed(&self, address: u64, size: u64) -> bool {
        self.0.lock().memory.resolve(address, size).is_ok()
    }

    /// The bytes as finished work has left them, if the whole range is backed.
    pub fn peek(&self, address: u64, len: usize) -> Option<Vec<u8>> {
        let state = self.0.lock();
        state.memory.resolve(address, len as u64).ok()?;
        let mut bytes = vec![Self::JUNK; len];
        state.memory.load(address, &mut bytes);
        Some(bytes)
    }

    /// The device bytes in regions and chunks now.
    pub fn held_bytes(&self) -> u64 {
        self.0.lock().memory.meter.held
    }

    /// The most that [`Sim::held_bytes`] has been.
    pub fn peak_held_bytes(&self) -> u64 {
        self.0.lock().memory.meter.peak
    }

    /// The bytes of `host_memory` that are out now.
    pub fn host_held_bytes(&self) -> u64 {
        self.0.lock().host.meter.held
    }

    /// What the caller has not given back.
    pub fn outstanding(&self) -> Outstanding {
        let state = self.0.lock();
        let (regions, reservations, chunks) = state.memory.census();
        Outstanding {
            regions,
            reservations,
            chunks,
            host_regions: state.host.count(),
            streams: state.handles.streams.len(),
            events: state.handles.events.len(),
            graphs: state.captures.graphs.len(),
        }
    }

    /// How often a method was called, failures included.
    pub fn calls(&self, call: Call) -> u64 {
        self.0.lock().gate.counts[call as usize]
    }

    /// The calls of every kind.
    pub fn total_calls(&self) -> u64 {
        self.0.lock().gate.counts.iter().sum()
    }

    /// The calls that block the host: on a stream, an event or the device.
    pub fn host_waits(&self) -> u64 {
        let counts = self.0.lock().gate.counts;
        [Call::SyncStream, Call::SyncEvent, Call::SyncDevice]
            .iter()
            .map(|&call| counts[call as usize])
            .sum()
    }

    /// Arms a fault, beside any that are armed. A call that it strikes changes nothing.
    pub fn inject(&self, fault: Fault) {
        self.0.lock().gate.faults.push(fault);
    }

    /// Runs `observer` as each later call begins, on the caller's thread and with no lock held.
    /// One that sleeps or blocks makes a slow driver. It replaces any earlier one.
    pub fn before_calls(&self, observer: impl Fn(Call) + Send + Sync + 'static) {
        self.0.lock().observer = Some(Arc::new(observer));
    }

    /// Disarms all faults, and tells whether any struck since this was last called.
    pub fn clear_faults(&self) -> bool {
        let gate = &mut self.0.lock().gate;
        gate.faults.clear();
        core::mem::take(&mut gate.fired)
    }

    /// Ruins the device for good: every later call fails, and queued work never runs.
    pub fn ruin(&self) {
        self.0.lock().gate.ruined = true;
    }

    /// The caller's mistakes, in order: at most the first 256.
    pub fn violations(&self) -> Vec<Violation> {
        self.0.lock().log.violations.clone()
    }

    /// Gives [`Sim::violations`], and forgets them.
    pub fn take_violations(&self) -> Vec<Violation> {
        core::mem::take(&mut self.0.lock().log.violations)
    }

    /// Panics if there was a violation.
    #[track_caller]
    pub fn assert_no_violations(&self) {
        if let [first, rest @ ..] = &self.violations()[..] {
            panic!("the caller broke a rule: {first} (and {} more)", rest.len());
        }
    }

    /// Panics if there was a violation, or if anything is [outstanding](Sim::outstanding).
    #[track_caller]
    pub fn assert_clean(&self) {
        self.assert_no_violations();
        assert_eq!(
            self.outstanding(),
            Outstanding::default(),
            "the caller leaked"
        );
    }
}

impl Default for Sim {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Sim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sim").field(&self.0.settings).finish()
    }
}
