//! A trace as a planning problem, and its plan as files.

mod drawing;
mod tables;

use crate::text;
use std::{borrow::Cow, fmt, io, ops::ControlFlow, path::Path};
use stowmem::core::plan::{Buffer, Gap, Plan, PlanError, Planner, Summary};
use stowmem_trace::{Action, Format, Trace};

/// What a trace's blocks are aligned to, as a device's allocations are.
const BLOCK_ALIGN: u64 = 256;
/// The most blocks that [`quickly`] plans.
const QUICK_BLOCKS: usize = 1_000_000;

/// What a plan of a trace with several streams takes for granted.
pub const STREAM_ORDER: &str = "streams run in the order of the trace: blocks of different \
     streams share memory, so each must wait for the work on the block before it";

/// The buffers of a trace. A problem's are its rows; any other's are its blocks, each live from
/// the number of its allocation among the events to that of its free.
pub struct Problem<'a> {
    pub trace: &'a Trace,
    pub buffers: Vec<Buffer<'a>>,
}

/// The gaps of a problem's rows, one row's after another's.
pub fn gaps(trace: &Trace) -> Vec<Gap> {
    let gaps = trace.problem.iter().flat_map(|row| row.gaps.to_vec());
    gaps.map(|(time, kept)| Gap::new(time).keeping(kept))
        .collect()
}

impl<'a> Problem<'a> {
    /// `align` is for the buffers that name no alignment of their own.
    pub fn new(trace: &'a Trace, mut gaps: &'a [Gap], align: Option<u64>) -> Self {
        let mut buffers = Vec::with_capacity(trace.blocks.len().max(trace.problem.len()));
        for row in &trace.problem {
            let mut buffer = Buffer::new(row.size, row.lifetime.clone())
                .align(row.alignment.or(align).unwrap_or(1))
                .gaps(gaps.split_off(..row.gaps.len()).unwrap_or_default())
                .banks(row.banks)
                .uses(row.uses);
            buffer.offset = row.offset;
            buffers.push(buffer);
        }
        if trace.format != Format::Problem {
            let (end, align) = (trace.events.len() as i64, align.unwrap_or(BLOCK_ALIGN));
            let blocks = trace.blocks.iter();
            buffers.extend(blocks.map(|block| Buffer::new(block.size, 0..end).align(align)));
            for (event, moment) in trace.events.iter().zip(0..) {
                match event.action {
                    Action::Allocate => buffers[event.block as usize].lower = moment,
                    Action::Free => buffers[event.block as usize].upper = moment,
                    _ => {}
                }
            }
        }
        Self { trace, buffers }
    }

    /// A row's id, or a block's number.
    pub fn id(&self, index: usize) -> Cow<'a, str> {
        let row = self.trace.problem.get(index);
        row.map_or_else(|| index.to_string().into(), |row| (*row.id).into())
    }

    /// Whether the plan rests on [`STREAM_ORDER`]. No trace records who waited for whom.
    pub fn assumes_stream_order(&self) -> bool {
        self.trace.streams > 1
    }

    /// An error in the file's own terms.
    pub fn explain(&self, error: PlanError) -> String {
        let name = |index: usize| {
            let line = match self.trace.problem.get(index) {
                Some(row) => row.line,
                None => self.trace.events[self.buffers[index].lower as usize].line,
            };
            (
                self.trace.place(line),
                format!("buffer {:?}", text::shortened(&self.id(index))),
            )
        };
        match error {
            PlanError::Invalid { buffer, fault, .. } => {
                let (place, buffer) = name(buffer);
                format!("{place}: {buffer}: {fault}")
            }
            PlanError::Clash {
                buffer,
                earlier,
                moment,
                ..
            } => {
                let ((place, buffer), (other_place, other)) = (name(buffer), name(earlier));
                format!(
                    "{place}: {buffer}: at its fixed offset it overlaps {other}, of {other_place}, \
                     at moment {moment}"
                )
            }
            other => other.to_string(),
        }
    }

    /// Writes a plan in the form that the file's extension names, or else as CSV.
    pub fn write(&self, plan: &Plan, path: &Path) -> io::Result<()> {
        let mut out = io::BufWriter::new(std::fs::File::create(path)?);
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        match extension.to_str() {
            Some("rs") => tables::rust(self, plan, &mut out),
            Some("h" | "c" | "hpp") => tables::c(self, plan, path, &mut out),
            Some("svg") => drawing::svg(self, plan, &mut out),
            _ => tables::csv(self, plan, &mut out),
        }?;
        io::Write::flush(&mut out)
    }
}

/// The bytes that a plan needs in each bank, up to the last that it uses.
pub fn bank_bytes(plan: &Plan) -> Vec<u64> {
    let last = plan.slots.iter().map(|slot| slot.bank).max().unwrap_or(0);
    let bytes = |bank| stowmem::core::plan::request(&plan.slots, bank).size();
    (0..=last).map(bytes).collect()
}

/// The size of a plan made in a few passes, with room for the requests that failed; `None` if
/// the trace is too long, or has no plan.
pub fn quickly(trace: &Trace) -> Option<Summary> {
    if trace.blocks.len() > QUICK_BLOCKS {
        return None;
    }
    let gaps = gaps(trace);
    let mut buffers = Problem::new(trace, &gaps, None).buffers;
    // Requests that failed between the same two events were made one at a time.
    let failures: Vec<_> = trace.failures().filter(|it| it.size > 0).collect();
    for tries in failures.chunk_by(|a, b| a.at == b.at) {
        let (size, at) = (tries.iter().map(|it| it.size).max()?, tries[0].at as i64);
        buffers.push(Buffer::new(size, at - 1..at).align(BLOCK_ALIGN));
    }
    let steps = (20_000 * buffers.len() as u64).min(Planner::DEFAULT_STEPS / 2);
    let plan = Planner::new()
        .steps(steps)
        .plan_watched(&buffers, |status| {
            let close = status.lower_bound + status.lower_bound / 2000;
            match status.arena_bytes.is_some_and(|bytes| bytes <= close) {
                true => ControlFlow::Break(()),
                false => ControlFlow::Continue(()),
            }
        });
    Some(plan.ok()?.summary)
}

/// `1.00 MiB (1,048,576 bytes)`.
pub fn exactly(bytes: u64) -> impl fmt::Display {
    match bytes {
        ..1024 => text::bytes(bytes),
        _ => format!(
            "{} ({} bytes)",
            text::bytes(bytes),
            text::count(bytes as usize)
        ),
    }
}
