//! Runs a trace's operations, in order and on one thread, through one of our allocators.
//!
//! R1. Every run starts from a fresh allocator with default settings.
//! R2. Running out of memory is an [`Outcome`]; all else that goes wrong is a [`Fault`].
//! R3. On real memory, every block is stamped, and checked when it is freed.

mod stamps;
mod subjects;

use crate::{progress::Progress, text};
use stamps::Stamps;
use std::fmt;
use stowmem::{Backend, Error};
use stowmem_trace::{Incident, IncidentKind, Op, Trace};
use subjects::Subject;

/// The size of a simulated device that was given none.
const LARGEST_DEVICE: u64 = 4 << 40;

/// Which of our allocators runs a trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allocator {
    /// The general heap, through a `Device`.
    Heap,
    /// The power-of-two buddy.
    Buddy,
    /// The size-class pool.
    Classes,
    /// The stack.
    Stack,
}

impl Allocator {
    /// All of them, the default first.
    pub const ALL: [Self; 4] = [Self::Heap, Self::Buddy, Self::Classes, Self::Stack];

    /// Its name on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Heap => "heap",
            Self::Buddy => "buddy",
            Self::Classes => "classes",
            Self::Stack => "stack",
        }
    }
}

/// Where the memory comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// A simulated device whose work finishes at once.
    Sim,
    /// This machine's own memory.
    Host,
    /// The CUDA device with this ordinal.
    Cuda(usize),
    /// The Vulkan device with this number.
    Vulkan(usize),
}

impl Memory {
    /// The backend's name on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sim => "sim",
            Self::Host => "host",
            Self::Cuda(_) => "cuda",
            Self::Vulkan(_) => "vulkan",
        }
    }
}

/// How a run ended.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outcome {
    /// The operations that succeeded.
    pub ops_done: usize,
    /// The most bytes held from the backend at once.
    pub peak_reserved: u64,
    /// How many calls got or mapped memory. Only a simulated device counts them.
    pub driver_calls: u64,
    /// How many blocks had their stamps checked.
    pub stamps_checked: u64,
    /// The request that didn't fit, if one didn't.
    pub refusal: Option<Refusal>,
}

/// A request that didn't fit.
#[derive(Clone, Copy, Debug)]
pub struct Refusal {
    /// The bytes requested.
    pub size: u64,
    /// The requested bytes live at the time.
    pub live: u64,
    /// The allocator's answer.
    pub error: Error,
}

/// Why a run has no outcome.
#[derive(Debug)]
pub enum Fault {
    /// The backend can't be opened, or failed.
    Device(Error),
    /// A block lost its stamp, or was handed out on top of another.
    Overwritten {
        /// The block's address.
        address: u64,
        /// The block's size.
        size: u64,
    },
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Device(error)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Device(error) => error.fmt(f),
            Self::Overwritten { address, size } => write!(
                f,
                "the {size} bytes at {address:#x} were not their block's alone: \
                 a fault in stowmem or in the device"
            ),
        }
    }
}

impl std::error::Error for Fault {}

/// Is told, after each operation, the new block's address and the bytes held.
pub type Watcher<'a> = &'a mut dyn FnMut(Option<u64>, u64);

/// A trace, and how to run it.
#[derive(Clone, Copy)]
pub struct Replay<'a> {
    trace: &'a Trace,
    allocator: Allocator,
    memory: Memory,
    failures: Failures,
}

/// What becomes of the requests that failed in the recording.
#[derive(Clone, Copy)]
enum Failures {
    LeftOut,
    /// Each is made, and freed at once.
    Made,
    /// The run ends by making this one.
    EndingWith(Incident),
}

impl<'a> Replay<'a> {
    /// The whole trace, through the heap, on a simulated device.
    pub fn new(trace: &'a Trace) -> Self {
        Self {
            trace,
            allocator: Allocator::Heap,
            memory: Memory::Sim,
            failures: Failures::LeftOut,
        }
    }

    /// Uses another allocator.
    pub fn allocator(self, allocator: Allocator) -> Self {
        Self { allocator, ..self }
    }

    /// Uses other memory.
    pub fn memory(self, memory: Memory) -> Self {
        Self { memory, ..self }
    }

    /// Also makes each request that failed in the recording.
    pub fn with_failures(self) -> Self {
        let failures = Failures::Made;
        Self { failures, ..self }
    }

    /// Stops at a recorded failure, after making the request that failed.
    pub fn ending_with(self, failure: Incident) -> Self {
        Self {
            failures: Failures::EndingWith(failure),
            ..self
        }
    }

    /// Runs it once, holding at most `capacity` bytes.
    pub fn run(&self, capacity: Option<u64>, progress: &mut Progress) -> Result<Outcome, Fault> {
        self.run_watched(capacity, progress, None)
    }

    /// As [`Replay::run`], telling `watcher` of each step.
    pub fn run_watched(
        &self,
        capacity: Option<u64>,
        progress: &mut Progress,
        watcher: Option<Watcher<'_>>,
    ) -> Result<Outcome, Fault> {
        let within = capacity.map(|bytes| format!(" in {}", text::bytes(bytes)));
        progress.begin(format!(
            "replaying through {}{}",
            self.allocator.name(),
            within.unwrap_or_default()
        ));
        subjects::run(Run {
            replay: *self,
            capacity,
            progress,
            watcher,
        })
    }

    /// Whether it completes in `capacity` bytes.
    pub fn fits(&self, capacity: u64, progress: &mut Progress) -> Result<bool, Fault> {
        Ok(self.run(Some(capacity), progress)?.refusal.is_none())
    }

    /// A capacity in which it completes, within 0.1% of one in which it doesn't.
    pub fn smallest_capacity(&self, progress: &mut Progress) -> Result<Option<u64>, Fault> {
        let peak_live = self.peak_live();
        let (mut low, mut extra) = (peak_live, 0.02);
        let mut high = loop {
            let probe = ((peak_live as f64 * (1.0 + extra)) as u64).min(LARGEST_DEVICE);
            if self.fits(probe, progress)? {
                break probe;
            } else if probe == LARGEST_DEVICE {
                return Ok(None);
            }
            (low, extra) = (probe, extra * 2.0);
        };
        while high.saturating_sub(low) > (low / 1000).max(1) {
            let middle = low + (high - low) / 2;
            match self.fits(middle, progress)? {
                true => high = middle,
                false => low = middle,
            }
        }
        Ok(Some(high))
    }

    fn ops(&self) -> impl Iterator<Item = Op> {
        let (len, failures) = match &self.failures {
            Failures::LeftOut => (usize::MAX, &[][..]),
            Failures::Made => (usize::MAX, &self.trace.incidents[..]),
            Failures::EndingWith(failure) => (failure.at, std::slice::from_ref(failure)),
        };
        let slot = self.trace.slots as u32;
        let requests =
            (failures.iter()).filter(|it| it.kind == IncidentKind::Failure && it.size > 0);
        let added = requests.flat_map(
            move |&Incident {
                      at, size, stream, ..
                  }| {
                let ops = [
                    Op::Allocate { slot, size, stream },
                    Op::Free { slot, size, stream },
                ];
                ops.map(|op| (at, op))
            },
        );
        let (mut added, mut recorded) = (added.peekable(), self.trace.ops().take(len));
        let mut done = 0;
        std::iter::from_fn(move || match added.next_if(|&(at, _)| at <= done) {
            Some((_, op)) => Some(op),
            None => recorded.next().inspect(|_| done += 1),
        })
    }

    /// The most requested bytes live at once in this run.
    pub fn peak_live(&self) -> u64 {
        let (mut live, mut peak) = (0u64, 0);
        for op in self.ops() {
            match op {
                Op::Allocate { size, .. } => live = live.saturating_add(size),
                Op::Free { size, .. } => live = live.saturating_sub(size),
                Op::EmptyCache => {}
            }
            peak = peak.max(live);
        }
        peak
    }
}

/// One run, waiting for its allocator.
struct Run<'a, 'p, 'w> {
    replay: Replay<'a>,
    capacity: Option<u64>,
    progress: &'p mut Progress,
    watcher: Option<Watcher<'w>>,
}

impl Run<'_, '_, '_> {
    fn through<S: Subject>(
        mut self,
        mut subject: S,
        backend: &dyn Backend,
    ) -> Result<Outcome, Fault> {
        let Replay { trace, memory, .. } = self.replay;
        let mut blocks: Vec<Option<S::Block>> = (0..=trace.slots).map(|_| None).collect();
        // Declared after the blocks, so that its work ends before they are dropped.
        let mut stamps = (memory != Memory::Sim)
            .then(|| Stamps::new(backend))
            .transpose()?;
        let (mut outcome, mut live) = (Outcome::default(), 0u64);

        for op in self.replay.ops() {
            if outcome.ops_done % 1024 == 0 {
                self.progress
                    .update(outcome.ops_done as u64, trace.events.len() as u64);
            }
            let mut born = None;
            match op {
                Op::Allocate { slot, size, stream } => {
                    let block = match subject.alloc(size, stream) {
                        Ok(block) => blocks[slot as usize].insert(block),
                        Err(error) if lacks_room(error) => {
                            outcome.refusal = Some(Refusal { size, live, error });
                            break;
                        }
                        Err(error) => return Err(error.into()),
                    };
                    let address = *born.insert(S::address(block));
                    if let Some(stamps) = &mut stamps {
                        stamps.write(address, size, subject.raw_stream(stream))?;
                    }
                    live = live.saturating_add(size);
                }
                Op::Free { slot, size, stream } => {
                    let slot = &mut blocks[slot as usize];
                    if let (Some(stamps), Some(block)) = (&mut stamps, &*slot) {
                        stamps.check(S::address(block), subject.raw_stream(stream))?;
                        if !S::FREES_IN_STREAM_ORDER {
                            stamps.settle()?;
                        }
                    }
                    subject.free(
                        slot.take().expect("T1: a free follows its allocation"),
                        stream,
                    )?;
                    live -= size;
                }
                // Idle memory is already given back whenever it is needed.
                Op::EmptyCache => {}
            }
            outcome.ops_done += 1;
            if let Some(watcher) = &mut self.watcher {
                watcher(born, subject.held_bytes());
            }
        }

        if let Some(stamps) = &mut stamps {
            outcome.stamps_checked = stamps.check_the_rest()?;
        }
        outcome.peak_reserved = subject.peak_held_bytes();
        Ok(outcome)
    }
}

fn lacks_room(error: Error) -> bool {
    error.is_out_of_memory()
        || matches!(
            error,
            Error::SizeOverflow { .. } | Error::BookkeepingFull { .. }
        )
}
