//! Allocation traces, read from the files that PyTorch, RMM and stowmem write.
//!
//! ```no_run
//! let trace = stowmem_trace::Trace::open("snapshot.pickle", None)?;
//! println!("{} bytes were live at the peak", trace.peak_live);
//! # Ok::<(), stowmem_trace::ReadError>(())
//! ```
//!
//! T1. Every block has one allocation event, and at most one free after it.
//! T2. No block is empty, and the live bytes never pass 2⁶⁴.
//! T3. Blocks that are live at the same time have different slots.
//! T4. Whatever a reader leaves out of a file, a note says so.

#![forbid(unsafe_code)]

mod builder;
mod detect;
mod devices;
mod error;
mod frames;
mod input;
mod json;
mod labels;
mod limits;
mod objects;
mod pickle;
mod problem;
mod profiler;
mod rmm;
mod rows;
mod snapshot;
mod timeline;
mod wrappers;

pub use devices::Devices;
pub use error::ReadError;
pub use labels::{Label, LabelId, Labels};
pub use problem::PlanRow;

use std::{fs::File, io::Read, path::Path, sync::Arc};

/// What kind of file a trace came from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// RMM's CSV log.
    #[default]
    RmmLog,
    /// A PyTorch memory snapshot: a pickle, JSON, the output of `torch.save`, or a `memory_viz` page.
    Snapshot,
    /// A trace from PyTorch's profiler.
    ProfilerTrace,
    /// A raw memory timeline from PyTorch's profiler.
    MemoryTimeline,
    /// A planning problem in minimalloc's CSV.
    Problem,
}

/// One device's allocations and frees, in order.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Trace {
    /// The kind of file.
    pub format: Format,
    /// The accelerator's number, for files that name one.
    pub device: Option<u32>,
    /// Whether the file says that this is the host's memory.
    pub on_cpu: bool,
    /// The device's size, if the file says. Other programs may have held some of it.
    pub device_bytes: Option<u64>,
    /// Whether PyTorch's `expandable_segments` was on, if the file says.
    pub expandable_segments: Option<bool>,
    /// The operations.
    pub events: Vec<Event>,
    /// Microseconds from the first event to each; empty if the file has no times.
    pub times_us: Vec<u64>,
    /// Every allocation, in order.
    pub blocks: Vec<Block>,
    /// Where the recording program put each block, or [`Trace::NO_ADDRESS`]; empty if the
    /// file has no addresses.
    pub addresses: Vec<u64>,
    /// Failures and spills, in order.
    pub incidents: Vec<Incident>,
    /// Each change in what the recording program held; empty if the file doesn't say.
    pub held: Vec<Held>,
    /// The blocks' tags and stacks.
    pub labels: Labels,
    /// Each change of a live block's label, in order.
    pub relabels: Vec<Relabel>,
    /// The ranges that the program marked, by their start; of two, the outer is first.
    pub annotations: Vec<Annotation>,
    /// PyTorch's private pools.
    pub pools: Vec<Pool>,
    /// For each block, 0 or one more than an index into `pools`; empty if there are no pools.
    pub block_pools: Vec<u16>,
    /// What the file calls each stream; empty if the format has no streams.
    pub stream_handles: Vec<u64>,
    /// A planning problem's buffers, in the file's order; empty for any other file.
    pub problem: Vec<PlanRow>,
    /// How many streams the events name.
    pub streams: usize,
    /// How many slots the blocks name: the most that are live at once.
    pub slots: usize,
    /// The most requested bytes live at once.
    pub peak_live: u64,
    /// How many events have happened when the peak is first reached.
    pub peak_at: usize,
    /// How many of the first blocks were allocated before the recording began.
    pub blocks_before: usize,
    /// Rows that are neither events nor incidents.
    pub skipped_rows: u64,
    /// What the user should know about how the file was read.
    pub notes: Vec<String>,
}

/// One operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// What happens.
    pub action: Action,
    /// The stream, numbered from 0 in order of appearance.
    pub stream: u16,
    /// An index into [`Trace::blocks`]; 0 for [`Action::EmptyCache`].
    pub block: u32,
    /// The line of a log or the entry of a snapshot, from 1; 0 if it has none.
    pub line: u32,
}

/// What an [`Event`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// The block is born.
    Allocate,
    /// The block dies.
    Free,
    /// The program asked its allocator to give idle memory back.
    EmptyCache,
}

/// One allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Block {
    /// The bytes requested.
    pub size: u64,
    /// Where a replay keeps its handle: less than [`Trace::slots`].
    pub slot: u32,
    /// Its tag or stack.
    pub label: LabelId,
}

/// Something that the recording program met, which a replay doesn't repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Incident {
    /// What it was.
    pub kind: IncidentKind,
    /// How many events came before it.
    pub at: usize,
    /// As [`Event::line`].
    pub line: u32,
    /// As [`Event::stream`].
    pub stream: u16,
    /// The bytes requested or moved.
    pub size: u64,
    /// The requested bytes live at the time.
    pub live: u64,
    /// What the program held at the time, if the file says.
    pub held: Option<u64>,
    /// The most that the program could have held at the time, if the file says.
    pub capacity: Option<u64>,
    /// The request's tag or stack.
    pub label: LabelId,
}

/// What an [`Incident`] was.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum IncidentKind {
    /// An allocation failed.
    Failure,
    /// A buffer left the device.
    Spill,
    /// A buffer came back.
    Restore,
}

/// What the recording program held from some point on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Held {
    /// How many events came before.
    pub at: usize,
    /// The bytes held from the driver.
    pub bytes: u64,
}

/// A block that changes its purpose, as an activation that is overwritten with a gradient.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Relabel {
    /// How many events came before.
    pub at: usize,
    /// An index into [`Trace::blocks`].
    pub block: u32,
    /// Its label from then on.
    pub label: LabelId,
}

/// A range of events that the program gave a name, such as a step.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Annotation {
    /// The name.
    pub name: Arc<str>,
    /// How many events came before it began.
    pub from: usize,
    /// How many events came before it ended.
    pub to: usize,
}

/// Memory that serves only some requests, as that of a CUDA graph does.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pool {
    /// Its id, as PyTorch writes it.
    pub name: String,
    /// Each change in what it held.
    pub held: Vec<Held>,
}

/// An [`Event`] with all that a replay needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "as in `Event` and `Block`")]
pub enum Op {
    Allocate { slot: u32, size: u64, stream: u16 },
    Free { slot: u32, size: u64, stream: u16 },
    EmptyCache,
}

impl Format {
    /// A name for programs to go by, such as `rmm_log`.
    pub fn name(self) -> &'static str {
        match self {
            Self::RmmLog => "rmm_log",
            Self::Snapshot => "pytorch_snapshot",
            Self::ProfilerTrace => "pytorch_profiler_trace",
            Self::MemoryTimeline => "pytorch_memory_timeline",
            Self::Problem => "minimalloc_csv",
        }
    }
}

impl Trace {
    /// The address of a block whose place the file doesn't give.
    pub const NO_ADDRESS: u64 = u64::MAX;

    /// Reads a file's bytes. Of its devices it takes `device`, or else [`Devices::First`].
    /// The `name` only marks pickles too old to have a signature.
    pub fn read(bytes: impl Read, name: &str, device: Option<u32>) -> Result<Self, ReadError> {
        let devices = device.map_or(Devices::First, Devices::Numbered);
        Ok(Self::read_devices(bytes, name, devices)?.swap_remove(0))
    }

    /// As [`Trace::read`], with a trace for each of `devices`. There is always at least one.
    pub fn read_devices(
        bytes: impl Read,
        name: &str,
        devices: Devices,
    ) -> Result<Vec<Self>, ReadError> {
        detect::read(bytes, name, devices)
    }

    /// As [`Trace::read`], from a file.
    pub fn open(path: impl AsRef<Path>, device: Option<u32>) -> Result<Self, ReadError> {
        let path = path.as_ref();
        Self::read(File::open(path)?, &path.to_string_lossy(), device)
    }

    /// The operations, in order.
    pub fn ops(&self) -> impl ExactSizeIterator<Item = Op> + '_ {
        self.events.iter().map(|event| {
            if event.action == Action::EmptyCache {
                return Op::EmptyCache;
            }
            let Block { slot, size, .. } = self.blocks[event.block as usize];
            let stream = event.stream;
            match event.action {
                Action::Allocate => Op::Allocate { slot, size, stream },
                _ => Op::Free { slot, size, stream },
            }
        })
    }

    /// The requested bytes that are live after each operation.
    pub fn live_bytes(&self) -> impl Iterator<Item = u64> + '_ {
        self.ops().scan(0, |live, op| {
            match op {
                Op::Allocate { size, .. } => *live += size,
                Op::Free { size, .. } => *live -= size,
                Op::EmptyCache => {}
            }
            Some(*live)
        })
    }

    /// The failures that the recording program met.
    pub fn failures(&self) -> impl Iterator<Item = &Incident> {
        let incidents = self.incidents.iter();
        incidents.filter(|incident| incident.kind == IncidentKind::Failure)
    }

    /// The most that the recording program held, if the file says.
    pub fn recorded_peak_reserved(&self) -> Option<u64> {
        self.held.iter().map(|held| held.bytes).max()
    }

    /// Names the place in the file of an event or incident with this `line`.
    pub fn place(&self, line: u32) -> String {
        match (self.format, line) {
            (_, 0) => "a block from before the recording".to_owned(),
            (Format::RmmLog | Format::Problem, _) => format!("line {line}"),
            (Format::Snapshot | Format::MemoryTimeline, _) => format!("trace entry {line}"),
            (Format::ProfilerTrace, _) => format!("trace event {line}"),
        }
    }
}
