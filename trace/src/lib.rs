//! Allocation traces, read from RMM logs and PyTorch memory snapshots.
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
mod error;
mod input;
mod labels;
mod limits;
mod pickle;
mod rmm;
mod rows;
mod snapshot;

pub use error::ReadError;
pub use labels::{Label, LabelId, Labels};

use std::{fs::File, io::Read, path::Path};

/// What kind of file a trace came from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// RMM's CSV log.
    #[default]
    RmmLog,
    /// A pickled PyTorch memory snapshot.
    Snapshot,
}

/// One device's allocations and frees, in order.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Trace {
    /// The kind of file.
    pub format: Format,
    /// The device, for files that name one.
    pub device: Option<u32>,
    /// The operations.
    pub events: Vec<Event>,
    /// Microseconds from the first event to each; empty if the file has no times.
    pub times_us: Vec<u64>,
    /// Every allocation, in order.
    pub blocks: Vec<Block>,
    /// Where the recording program put each block.
    pub addresses: Vec<u64>,
    /// Failures and spills, in order.
    pub incidents: Vec<Incident>,
    /// Each change in what the recording program held; empty if the file doesn't say.
    pub held: Vec<Held>,
    /// The blocks' tags and stacks.
    pub labels: Labels,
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
    /// The most that the program could have held at the time, if the file says.
    pub capacity: Option<u64>,
    /// The request's tag or stack.
    pub label: LabelId,
}

/// What an [`Incident`] was.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
pub struct Held {
    /// How many events came before.
    pub at: usize,
    /// The bytes held from the driver.
    pub bytes: u64,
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
        }
    }
}

impl Trace {
    /// Reads a file's bytes. Of a snapshot's devices it takes `device`, or else the busiest.
    /// The `name` only marks pickles too old to have a signature.
    pub fn read(bytes: impl Read, name: &str, device: Option<u32>) -> Result<Self, ReadError> {
        let (format, input) = input::open(bytes, name)?;
        match format {
            Format::Snapshot => snapshot::read(&pickle::load(input)?, device),
            Format::RmmLog if device.is_some_and(|device| device != 0) => Err(ReadError::new(
                "an RMM log holds one device: leave out --device, and open that device's own log",
            )),
            Format::RmmLog => rmm::read(input),
        }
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
            (Format::RmmLog, _) => format!("line {line}"),
            (Format::Snapshot, _) => format!("trace entry {line}"),
        }
    }
}
