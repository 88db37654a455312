//! Every allocator on one trace, beside what the recording program held.

use crate::{
    plan,
    progress::Progress,
    replay::{Allocator, Fault, Outcome, Replay},
    text,
    verdict::{Retrial, Verdict},
};
use serde_json::{Value, json};
use stowmem_trace::Trace;

/// How many failures are replayed to see whether stowmem would have fitted them.
const RETRIALS: usize = 3;

pub struct Comparison {
    rows: Vec<Row>,
    capacity: Option<u64>,
    peak_live: u64,
    recorded: Option<u64>,
    /// The arena of a plan made ahead of time.
    planned: Option<u64>,
    /// The peak of live bytes, had no request failed.
    peak_needed: u64,
    failures: usize,
    verdicts: Vec<Verdict>,
    pub last_verdict: Option<Verdict>,
}

struct Row {
    allocator: Allocator,
    uncapped: Outcome,
    smallest: Option<u64>,
    /// Whether it completes in the capacity that the user gave.
    fits: Option<bool>,
}

impl Comparison {
    /// `recording_device` is the size of the device that the trace came from, if the user gave it.
    pub fn run(
        trace: &Trace,
        capacity: Option<u64>,
        recording_device: Option<u64>,
        progress: &mut Progress,
    ) -> Result<Self, Fault> {
        let mut rows = Vec::new();
        for allocator in Allocator::ALL {
            let replay = Replay::new(trace).allocator(allocator);
            rows.push(Row {
                allocator,
                uncapped: replay.run(None, progress)?,
                smallest: replay.with_failures().smallest_capacity(progress)?,
                fits: fits(replay.with_failures(), capacity, progress)?,
            });
        }
        let mut verdicts = Verdict::of_trace(trace, recording_device);
        let last = trace.failures().last();
        let mut last_verdict = last.map(|&failure| Verdict::new(trace, failure, recording_device));
        for verdict in verdicts.iter_mut().take(RETRIALS).chain(&mut last_verdict) {
            let replay = Replay::new(trace).ending_with(verdict.failure);
            verdict.retrial = Some(Retrial {
                fits: fits(replay, verdict.capacity, progress)?,
                needs: replay.smallest_capacity(progress)?,
            });
        }
        let (peak_live, recorded) = (trace.peak_live, trace.recorded_peak_reserved());
        Ok(Self {
            rows,
            capacity,
            peak_live,
            recorded,
            planned: None,
            peak_needed: Replay::new(trace).with_failures().peak_live(),
            failures: trace.failures().count(),
            verdicts,
            last_verdict,
        })
    }

    /// Adds what knowing the whole trace in advance would save.
    pub fn with_plan(self, trace: &Trace) -> Self {
        let planned = plan::quickly(trace).map(|summary| summary.arena_bytes);
        Self { planned, ..self }
    }

    fn plan_fits(&self) -> Option<bool> {
        Some(self.planned? <= self.capacity?)
    }

    /// The heap's peak with no cap, and its smallest device.
    pub fn heap_holds_and_needs(&self) -> Option<(u64, u64)> {
        self.rows[0].peak_reserved().zip(self.rows[0].smallest)
    }

    pub fn table(&self) -> String {
        let over = |bytes: Option<u64>, live| {
            bytes.map_or("doesn't complete".to_owned(), |bytes| {
                text::bytes_over(bytes, live)
            })
        };
        let fits_in = self
            .capacity
            .map(|bytes| format!("fits in {}", text::bytes(bytes)));
        let fits_in = fits_in.unwrap_or_default();
        let heading = [
            "allocator",
            "peak held",
            "smallest device",
            "driver calls",
            &fits_in,
        ];
        let mut rows = vec![heading.map(str::to_owned)];
        rows.extend(self.rows.iter().map(|row| {
            [
                row.allocator.name().to_owned(),
                over(row.peak_reserved(), self.peak_live),
                over(row.smallest, self.peak_needed),
                text::count(row.uncapped.driver_calls as usize),
                yes_or_no(row.fits).to_owned(),
            ]
        }));
        if self.planned.is_some() {
            let (arena, fits) = (
                over(self.planned, self.peak_needed),
                yes_or_no(self.plan_fits()),
            );
            rows.push(["plan", &arena, &arena, "1", fits].map(str::to_owned));
        }
        if self.recorded.is_some() {
            let held = over(self.recorded, self.peak_live);
            rows.push(["as recorded", &held, "", "", ""].map(str::to_owned));
        }
        let footnote = match self.failures {
            0 => return text::table(&rows),
            1 => "the request that failed".to_owned(),
            count => format!("the {} requests that failed", text::count(count)),
        };
        format!(
            "{}\nTo fit, a device must also serve {footnote}: {} live. Peak held is without.\n",
            text::table(&rows),
            text::bytes(self.peak_needed)
        )
    }

    /// Adds the results to a JSON object.
    pub fn add_to(&self, object: &mut Value) {
        let row = |row: &Row| {
            json!({
                "allocator": row.allocator.name(),
                "completed": row.uncapped.refusal.is_none(),
                "peak_reserved": row.peak_reserved(),
                "min_capacity": row.smallest,
                "driver_calls": row.uncapped.driver_calls,
                "fits": row.fits,
            })
        };
        object["capacity"] = self.capacity.into();
        object["peak_needed"] = self.peak_needed.into();
        object["allocators"] = self.rows.iter().map(row).collect();
        let plan = |bytes| json!({"arena_bytes": bytes, "fits": self.plan_fits()});
        object["plan"] = self.planned.map(plan).into();
        object["failures"] = self.verdicts.iter().map(Verdict::to_json).collect();
    }
}

impl Row {
    fn peak_reserved(&self) -> Option<u64> {
        self.uncapped
            .refusal
            .is_none()
            .then_some(self.uncapped.peak_reserved)
    }
}

fn yes_or_no(answer: Option<bool>) -> &'static str {
    answer.map_or("", |answer| if answer { "yes" } else { "no" })
}

fn fits(
    replay: Replay<'_>,
    capacity: Option<u64>,
    progress: &mut Progress,
) -> Result<Option<bool>, Fault> {
    capacity
        .map(|bytes| replay.fits(bytes, progress))
        .transpose()
}
