//! The report: one page that holds its own script, style and data.
//!
//! G1. A user's text reaches the page only inside JSON that has no `<`, and the
//!     script shows it only as text.
//! G2. The page is under 10 MB. Each trace's answer is short, and its detail is compressed,
//!     and is made coarser until it fits in its share of the rest.

mod histograms;
mod map;
mod moments;
mod names;
mod timeline;

use crate::{
    answer::Answer,
    owners::Life,
    progress::Progress,
    replay::{Fault, Replay},
};
use base64::{Engine, engine::general_purpose::STANDARD};
use flate2::{Compression, write::GzEncoder};
use moments::Moments;
use names::Names;
use serde_json::{Value, json};
use std::io::Write;
use stowmem_trace::{IncidentKind, Trace};

/// For all of the data. The page's own text is far less than the rest of 10 MB.
const DATA_BYTES: usize = 9_800_000;
/// A trace of up to this many events can be opened after each, room permitting.
const MOST_DETAIL: usize = 400_000;
const LEAST_DETAIL: usize = 64;

const SCRIPTS: [&str; 8] = [
    include_str!("page/text.js"),
    include_str!("page/trace.js"),
    include_str!("page/plot.js"),
    include_str!("page/timeline.js"),
    include_str!("page/map.js"),
    include_str!("page/tree.js"),
    include_str!("page/sections.js"),
    include_str!("page/main.js"),
];

/// A trace that the page can open.
pub struct Subject<'a> {
    pub trace: &'a Trace,
    pub answer: &'a Answer,
    /// What `compare --json` gives.
    pub summary: Value,
}

/// `ranking` describes every trace, the worst first, and `subjects` are the first of them.
pub fn page(
    ranking: Value,
    subjects: &[Subject<'_>],
    progress: &mut Progress,
) -> Result<String, Fault> {
    let answers = subjects.iter().map(|it| it.summary["answer"].clone());
    let mut data = json!({ "ranking": ranking, "answers": answers.collect::<Value>() });
    let mut room = DATA_BYTES.saturating_sub(embed(&data).len());
    let mut details = Vec::new();
    // The worst is packed last, and gets whatever the others leave.
    for (to_come, subject) in subjects.iter().enumerate().rev() {
        let detail = Detail::new(subject, progress)?.packed(room / (to_come + 1));
        room = room.saturating_sub(embed(&detail).len());
        details.push(detail);
    }
    data["details"] = details.into_iter().rev().collect();
    Ok(format!(
        include_str!("page/page.html"),
        style = include_str!("page/page.css"),
        data = embed(&data),
        script = SCRIPTS.concat(),
    ))
}

/// All that the page shows of a trace, below its answer.
struct Detail<'a> {
    subject: &'a Subject<'a>,
    lives: Vec<Life>,
    /// After each number of events, the bytes that are live, and that the heap holds.
    live: Vec<u64>,
    held: Vec<u64>,
    /// The heap's address for each block.
    placed: Vec<u64>,
}

impl<'a> Detail<'a> {
    fn new(subject: &'a Subject<'a>, progress: &mut Progress) -> Result<Self, Fault> {
        let (trace, mut placed, mut held) = (subject.trace, Vec::new(), vec![0]);
        let mut watcher = |address: Option<u64>, bytes| {
            placed.extend(address);
            held.push(bytes);
        };
        Replay::new(trace).run_watched(None, progress, Some(&mut watcher))?;
        Ok(Self {
            subject,
            lives: Life::of_blocks(trace),
            live: [0].into_iter().chain(trace.live_bytes()).collect(),
            held,
            placed,
        })
    }

    /// In at most `room_bytes`. The texts stay readable, so that a search of the file finds
    /// them; the figures are gzipped JSON in base 64.
    fn packed(&self, room_bytes: usize) -> Value {
        // An event seldom takes less than 8 bytes.
        let mut limit = (room_bytes / 8).clamp(LEAST_DETAIL, MOST_DETAIL);
        loop {
            let mut gzip = GzEncoder::new(Vec::new(), Compression::new(3));
            let mut names = Names::new(&self.subject.trace.labels, 12 * limit);
            let text = self.to_json(limit, &mut names).to_string();
            let zipped = gzip.write_all(text.as_bytes()).and_then(|()| gzip.finish());
            let figures = STANDARD.encode(zipped.expect("a vector takes every write"));
            let packed = json!({ "texts": names.into_texts(), "figures": figures });
            if embed(&packed).len() <= room_bytes || limit / 2 < LEAST_DETAIL {
                return packed;
            }
            limit /= 2;
        }
    }

    /// Every part is in proportion to `limit`.
    fn to_json(&self, limit: usize, names: &mut Names<'_>) -> Value {
        let Subject { trace, answer, .. } = *self.subject;
        let marks = (limit / 16).min(10_000);
        let ends = &answer.steps.ends;
        let steps = (1..).zip(ends).step_by(ends.len() / marks + 1);
        let failures = trace.failures().take(marks).map(|failure| failure.at);
        let wanted = [answer.at, trace.peak_at].into_iter().chain(failures);
        let wanted: Vec<_> = wanted.chain(steps.clone().map(|step| *step.1)).collect();
        let moments = Moments::choose(trace, &self.live, &wanted, limit);
        let request = trace.failures().last().map(|it| {
            let (label, needed) = (names.label(it.label), it.live.saturating_add(it.size));
            json!({ "label": label, "at": it.at, "live": it.live, "needed": needed, "room": it.capacity })
        });

        json!({
            "summary": self.subject.summary,
            "blocks": trace.blocks.len(),
            "has_streams": !trace.stream_handles.is_empty(),
            "peak_at": trace.peak_at,
            "request": request,
            "steps": steps.collect::<Vec<(usize, _)>>(),
            "steps_inferred": answer.steps.inferred,
            "annotations": timeline::annotations(trace, marks, names),
            "annotation_count": timeline::lasting(trace).count(),
            "failures": timeline::marks(trace, IncidentKind::Failure, marks),
            "spills": timeline::marks(trace, IncidentKind::Spill, marks),
            "restores": timeline::marks(trace, IncidentKind::Restore, marks),
            "curves": timeline::curves(trace, &moments.all, &self.live, &self.held),
            "rows": moments.rows_to_json(trace, names),
            "map": map::to_json(trace, &self.lives, &self.placed, limit / 3, names),
            "histograms": histograms::to_json(trace, &self.lives),
            "labels": names.labels(),
        })
    }
}

/// Each value less the one before, which compresses far better.
fn differences(values: impl Iterator<Item = u64>) -> Value {
    let difference = |last: &mut u64, value: u64| {
        let last = std::mem::replace(last, value);
        let exact = i64::try_from(i128::from(value) - i128::from(last)).map(Value::from);
        Some(exact.unwrap_or_else(|_| (value as f64 - last as f64).into()))
    };
    values.scan(0, difference).collect()
}

/// G1.
fn embed(value: &Value) -> String {
    value.to_string().replace('<', "\\u003c")
}
