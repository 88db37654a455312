//! The report: one page that holds its own script, style and data.
//!
//! G1. A user's text reaches the page only inside JSON that has no `<`, and the
//!     script shows it only as text.
//! G2. Every part of the data has a bound of its own, and together they keep
//!     the page under 10 MB for any trace.

mod contents;
mod map;
mod names;
mod timeline;

use crate::{
    progress::Progress,
    replay::{Fault, Replay},
};
use names::Names;
use serde_json::Value;
use stowmem_trace::{Action, Trace};
use timeline::Series;

const SCRIPTS: [&str; 4] = [
    include_str!("page/text.js"),
    include_str!("page/plot.js"),
    include_str!("page/charts.js"),
    include_str!("page/sections.js"),
];

/// The events during which a block is live: from `born` up to `died`.
#[derive(Clone, Copy)]
struct Life {
    born: u32,
    /// The number of events, for a block that is never freed.
    died: u32,
}

/// The page for `trace`; `data` has its summary and the comparison of allocators.
pub fn page(trace: &Trace, mut data: Value, progress: &mut Progress) -> Result<String, Fault> {
    let (mut addresses, mut held) = (Vec::new(), Series::new(trace));
    let mut watcher = |address: Option<u64>, bytes| {
        addresses.extend(address);
        held.push(bytes);
    };
    Replay::new(trace).run_watched(None, progress, Some(&mut watcher))?;

    let (lives, mut names) = (lives(trace), Names::new(&trace.labels));
    data["peak_at"] = trace.peak_at.into();
    data["timeline"] = timeline::to_json(trace, held);
    data["moments"] = contents::moments(trace, &lives, &mut names);
    data["histograms"] = contents::histograms(trace, &lives);
    data["map"] = map::to_json(trace, &lives, &addresses, &mut names);
    data["names"] = names.into_json();

    Ok(format!(
        include_str!("page/page.html"),
        style = include_str!("page/page.css"),
        data = embed(&data),
        script = SCRIPTS.concat(),
    ))
}

/// G1.
fn embed(value: &Value) -> String {
    value.to_string().replace('<', "\\u003c")
}

fn lives(trace: &Trace) -> Vec<Life> {
    let died = trace.events.len() as u32;
    let mut lives = Vec::with_capacity(trace.blocks.len());
    for (at, event) in (0..).zip(&trace.events) {
        match event.action {
            Action::Allocate => lives.push(Life { born: at, died }),
            Action::Free => lives[event.block as usize].died = at,
            Action::EmptyCache => {}
        }
    }
    lives
}
