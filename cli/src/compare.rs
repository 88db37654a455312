//! Every allocator on one trace, beside what the recording program held.

use crate::{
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
    pub verdicts: Vec<Verdict>,
}

struct Row {
    allocator: Allocator,
    uncapped: Outcome,
    smallest: Option<u64>,
    /// Whether it completes in the capacity that the user gave.
    fits: Option<bool>,
}

impl Comparison {
    pub fn run(
        trace: &Trace,
        capacity: Option<u64>,
        mut verdicts: Vec<Verdict>,
        progress: &mut Progress,
    ) -> Result<Self, Fault> {
        let mut rows = Vec::new();
        for allocator in Allocator::ALL {
            let replay = Replay::new(trace).allocator(allocator);
            rows.push(Row {
                allocator,
                uncapped: replay.run(None, progress)?,
                smallest: replay.smallest_capacity(progress)?,
                fits: fits(replay, capacity, progress)?,
            });
        }
        for verdict in verdicts.iter_mut().take(RETRIALS) {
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
            verdicts,
        })
    }

    pub fn table(&self) -> String {
        let over = |bytes: Option<u64>| {
            bytes.map_or("doesn't complete".to_owned(), |bytes| {
                text::bytes_over(bytes, self.peak_live)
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
                over(row.peak_reserved()),
                over(row.smallest),
                text::count(row.uncapped.driver_calls as usize),
                row.fits
                    .map_or("", |fits| if fits { "yes" } else { "no" })
                    .to_owned(),
            ]
        }));
        if self.recorded.is_some() {
            rows.push(["as recorded", &over(self.recorded), "", "", ""].map(str::to_owned));
        }
        text::table(&rows)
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
        object["allocators"] = self.rows.iter().map(row).collect();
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

fn fits(
    replay: Replay<'_>,
    capacity: Option<u64>,
    progress: &mut Progress,
) -> Result<Option<bool>, Fault> {
    capacity
        .map(|bytes| replay.fits(bytes, progress))
        .transpose()
}
