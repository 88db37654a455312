//! The moments that a page can open, and the blocks that are live at each.
//!
//! M1. A moment is a number of events done. The first is when the recording began.
//! M2. Every figure for a moment is exact. A long trace has fewer moments, not rougher ones.

use super::{differences, names::Names};
use crate::owners::{Amount, Life};
use hashbrown::HashMap;
use serde_json::{Value, json};
use std::cmp::Reverse;
use stowmem_trace::{Action, LabelId, Trace};

/// Below this many parts, a timeline would lose its shape.
const LEAST_PARTS: usize = 128;

pub(super) struct Moments {
    /// In order.
    pub all: Vec<usize>,
    /// Those that matter most come first.
    rows: Vec<(Row, Amount)>,
    /// Whether the blocks of a row may differ in size.
    merged: bool,
}

/// Blocks that no moment tells apart.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Row {
    /// The moments at which they are live, as a range of indices.
    from: u32,
    to: u32,
    label: LabelId,
    stream: u16,
    pool: u16,
    size: u64,
}

impl Moments {
    /// About `limit` moments at most, with those that are `wanted`, and `limit` rows at most.
    /// The rows that are live at the first of `wanted` are the last to be left out.
    pub fn choose(trace: &Trace, live: &[u64], wanted: &[usize], limit: usize) -> Self {
        let (lives, merged) = (Life::by_label(trace), trace.events.len() > limit);
        let mut parts = if merged { limit / 8 } else { live.len() };
        loop {
            let all = highs_and_lows(trace, live, parts, wanted);
            let may_retry = merged && parts / 4 >= LEAST_PARTS;
            let give_up_at = if may_retry { limit } else { usize::MAX };
            let Some(mut rows) = rows(trace, &lives, &all, merged, give_up_at) else {
                parts /= 4;
                continue;
            };
            let chief = all.partition_point(|&at| at < wanted[0]) as u32;
            rows.sort_unstable_by_key(|&(row, amount)| {
                let is_chief = (row.from..row.to).contains(&chief);
                (Reverse((is_chief, amount.bytes)), row)
            });
            rows.truncate(limit);
            return Self { all, rows, merged };
        }
    }

    pub fn rows_to_json(&self, trace: &Trace, names: &mut Names<'_>) -> Value {
        let mut rows = Vec::new();
        for &(row, amount) in &self.rows {
            let stream = trace.stream_handles.get(usize::from(row.stream));
            let stream = stream.map_or(0, |handle| names.text(&format!("{handle:#x}")));
            let pool = usize::from(row.pool).checked_sub(1);
            let pool = pool.map_or(0, |pool| names.text(&trace.pools[pool].name));
            rows.push((row, amount, [names.label(row.label), stream, pool]));
        }
        rows.sort_unstable_by_key(|it| it.0);
        let named = |index: usize| rows.iter().map(|it| it.2[index]).collect::<Value>();
        json!({
            "merged": self.merged,
            "from": differences(rows.iter().map(|it| it.0.from.into())),
            "length": rows.iter().map(|it| it.0.to - it.0.from).collect::<Value>(),
            "bytes": rows.iter().map(|it| it.1.bytes).collect::<Value>(),
            "blocks": rows.iter().map(|it| it.1.blocks).collect::<Value>(),
            "label": named(0),
            "stream": named(1),
            "pool": named(2),
        })
    }
}

/// The recording's ends, the moments that are `wanted`, and the extremes of each of its `parts`.
fn highs_and_lows(trace: &Trace, live: &[u64], parts: usize, wanted: &[usize]) -> Vec<usize> {
    let (first, last) = (trace.blocks_before, trace.events.len());
    let length = (last - first + 1).div_ceil(parts.max(1));
    let mut moments = vec![first, last];
    moments.extend(wanted.iter().map(|&at| at.max(first)));
    for start in (first..=last).step_by(length) {
        let part = || start..live.len().min(start + length);
        moments.extend(part().max_by_key(|&at| live[at]));
        moments.extend(part().min_by_key(|&at| live[at]));
    }
    moments.sort_unstable();
    moments.dedup();
    moments
}

/// `None` if there are more than `limit`.
fn rows(
    trace: &Trace,
    lives: &[Life],
    moments: &[usize],
    merged: bool,
    limit: usize,
) -> Option<Vec<(Row, Amount)>> {
    let allocations = trace.events.iter();
    let allocations = allocations.filter(|event| event.action == Action::Allocate);
    let streams: Vec<_> = allocations.map(|event| event.stream).collect();
    let mut rows = HashMap::<_, Amount>::new();
    for life in lives {
        let (during, bytes) = (life.among(moments), life.size(trace));
        if during.is_empty() {
            continue;
        }
        let row = Row {
            from: during.start as u32,
            to: during.end as u32,
            label: life.label,
            stream: streams[life.block as usize],
            pool: (trace.block_pools.get(life.block as usize)).map_or(0, |&pool| pool),
            size: if merged { 1 << bytes.ilog2() } else { bytes },
        };
        rows.entry(row)
            .or_default()
            .add(Amount { bytes, blocks: 1 });
        if rows.len() > limit {
            return None;
        }
    }
    Some(rows.into_iter().collect())
}
