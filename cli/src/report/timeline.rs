//! Live and held bytes over a trace, thinned so that no peak is lost.

use serde_json::{Value, json};
use std::collections::BTreeMap;
use stowmem_trace::{IncidentKind, Op, Trace};

const MAX_POINTS: usize = 8192;
const MAX_MARKS_OF_A_KIND: usize = 1000;

/// Takes a value after each event, and keeps the highest of every `step`.
pub(super) struct Series {
    step: usize,
    seen: usize,
    points: Vec<u64>,
}

impl Series {
    pub fn new(trace: &Trace) -> Self {
        let step = trace.events.len().div_ceil(MAX_POINTS).max(1);
        Self {
            step,
            seen: 0,
            points: Vec::new(),
        }
    }

    pub fn push(&mut self, value: u64) {
        match self.points.get_mut(self.seen / self.step) {
            Some(point) => *point = value.max(*point),
            None => self.points.push(value),
        }
        self.seen += 1;
    }
}

pub(super) fn to_json(trace: &Trace, held: Series) -> Value {
    json!({
        "step": held.step,
        "live": live(trace).points,
        "recorded": recorded(trace).points,
        "times_us": trace.times_us.iter().step_by(held.step).copied().collect::<Value>(),
        "held": held.points,
        "failures": marks(trace, IncidentKind::Failure),
        "spills": marks(trace, IncidentKind::Spill),
        "restores": marks(trace, IncidentKind::Restore),
    })
}

fn live(trace: &Trace) -> Series {
    let (mut series, mut live) = (Series::new(trace), 0);
    for op in trace.ops() {
        match op {
            Op::Allocate { size, .. } => live += size,
            Op::Free { size, .. } => live -= size,
            Op::EmptyCache => {}
        }
        series.push(live);
    }
    series
}

fn recorded(trace: &Trace) -> Series {
    let (mut series, mut now) = (Series::new(trace), 0);
    let mut changes = trace.held.iter().peekable();
    for done in (1..=trace.events.len()).filter(|_| !trace.held.is_empty()) {
        let mut highest = now;
        while let Some(change) = changes.next_if(|change| change.at <= done) {
            now = change.bytes;
            highest = highest.max(now);
        }
        series.push(highest);
    }
    series
}

/// `[events before, count, bytes]` for each run of incidents that are close together.
fn marks(trace: &Trace, kind: IncidentKind) -> Value {
    let step = trace.events.len() / MAX_MARKS_OF_A_KIND + 1;
    let mut marks = BTreeMap::new();
    for incident in trace
        .incidents
        .iter()
        .filter(|incident| incident.kind == kind)
    {
        let [_, count, bytes] =
            marks
                .entry(incident.at / step)
                .or_insert([incident.at as u64, 0, 0]);
        *count += 1;
        *bytes = bytes.saturating_add(incident.size);
    }
    marks.into_values().collect()
}
