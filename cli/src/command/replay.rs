//! `stowmem replay`: one run, and what to say of it.

use super::{Failure, Job};
use crate::{
    replay::{Allocator, Memory, Outcome, Refusal, Replay},
    text::{self, bytes, bytes_over},
    verdict::Verdict,
};
use serde_json::Value;

pub(super) struct Summary {
    allocator: Allocator,
    memory: Memory,
    capacity: Option<u64>,
    outcome: Outcome,
}

impl Summary {
    pub fn run(job: &mut Job, allocator: Allocator, memory: Memory) -> Result<Self, Failure> {
        let on_backend =
            |error: &dyn std::fmt::Display| format!("the {} backend: {error}", memory.name());
        let capacity = job.capacity(|replay| replay.allocator(allocator).memory(memory));
        let capacity = capacity.map_err(|error| on_backend(&error))?;
        let replay = Replay::new(&job.trace).allocator(allocator).memory(memory);
        let outcome = replay
            .run(capacity, &mut job.progress)
            .map_err(|fault| on_backend(&fault))?;
        Ok(Self {
            allocator,
            memory,
            capacity,
            outcome,
        })
    }

    pub fn completed(&self) -> bool {
        self.outcome.refusal.is_none()
    }

    pub fn table(&self, job: &Job) -> String {
        let over = |held| bytes_over(held, job.trace.peak_live);
        let checked = self.outcome.stamps_checked as usize;
        let stamps = format!("{} blocks checked, all intact", text::count(checked));
        let result = match (self.completed(), job.trace.failures().next()) {
            (false, _) => "didn't fit",
            (true, None) => "completed",
            (true, Some(_)) => {
                "completed, without what failed in the recording; compare includes that"
            }
        };
        let rows = [
            (
                "allocator",
                Some(format!(
                    "{} on {}",
                    self.allocator.name(),
                    self.memory.name()
                )),
            ),
            ("capacity", self.capacity.map(over)),
            ("peak held", Some(over(self.outcome.peak_reserved))),
            ("as recorded", job.trace.recorded_peak_reserved().map(over)),
            ("stamps", (self.memory != Memory::Sim).then_some(stamps)),
            ("result", Some(result.into())),
        ];
        let mut table = job.heading();
        table.extend(
            rows.into_iter()
                .filter_map(|(name, value)| Some([name.into(), value?])),
        );
        let why = self.why_not(job).map(|why| format!("\n{why}\n"));
        text::table(&table) + &why.unwrap_or_default() + &job.explain(&job.verdicts())
    }

    pub fn to_json(&self, job: &Job) -> Value {
        let mut object = job.to_json();
        object["allocator"] = self.allocator.name().into();
        object["backend"] = self.memory.name().into();
        object["completed"] = self.completed().into();
        object["capacity"] = self.capacity.into();
        object["ops_done"] = self.outcome.ops_done.into();
        object["peak_reserved"] = self.outcome.peak_reserved.into();
        object["stamps_checked"] = self.outcome.stamps_checked.into();
        object["reason"] = self.why_not(job).into();
        object["failures"] = job.verdicts().iter().map(Verdict::to_json).collect();
        object
    }

    fn why_not(&self, job: &Job) -> Option<String> {
        let Refusal { size, live, error } = self.outcome.refusal?;
        let (done, needed) = (self.outcome.ops_done, live.saturating_add(size));
        let judgement = match self.capacity {
            Some(capacity) if needed > capacity => {
                format!(
                    " That is {} more than the capacity, so no allocator could fit it.",
                    bytes(needed - capacity)
                )
            }
            Some(capacity) => format!(
                " That is {} under the capacity, which rounding and fragmentation took; \
                 --capacity min finds a size that works.",
                bytes(capacity - needed)
            ),
            None => String::new(),
        };
        Some(format!(
            "Operation {} ({}) asked for {} with {} live.{judgement} The allocator said: {error}.",
            text::count(done + 1),
            job.trace.place(job.trace.events[done].line),
            bytes(size),
            bytes(live),
        ))
    }
}
