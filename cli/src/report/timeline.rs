//! Live and held bytes at each moment, and what is marked along the way.

use super::{differences, names::Names};
use serde_json::{Value, json};
use std::{cmp::Reverse, collections::BTreeMap};
use stowmem_trace::{Action, Annotation, IncidentKind, Trace};

/// `live` and `held` have the bytes after each number of events; `held` is the heap's, as far
/// as its replay got.
pub(super) fn curves(trace: &Trace, moments: &[usize], live: &[u64], held: &[u64]) -> Value {
    let series = |value: &mut dyn FnMut(usize) -> Option<u64>| {
        differences(moments.iter().map_while(|&at| value(at)))
    };
    let mut recorded = |at| {
        let past = trace.held.partition_point(|change| change.at <= at);
        Some(trace.held.get(past.saturating_sub(1))?.bytes)
    };
    let (mut done, mut earlier) = (trace.blocks_before, live[trace.blocks_before]);
    let mut from_before = |at: usize| {
        for event in &trace.events[std::mem::replace(&mut done, at)..at] {
            if event.action == Action::Free && (event.block as usize) < trace.blocks_before {
                earlier -= trace.blocks[event.block as usize].size;
            }
        }
        (trace.blocks_before > 0).then_some(earlier)
    };
    json!({
        "at": series(&mut |at| Some(at as u64)),
        "micros": series(&mut |at| trace.times_us.get(at.saturating_sub(1)).copied()),
        "live": series(&mut |at| Some(live[at])),
        "earlier": series(&mut from_before),
        "recorded": series(&mut recorded),
        "held": series(&mut |at| held.get(at).copied()),
    })
}

/// The annotations during which something happens.
pub(super) fn lasting(trace: &Trace) -> impl Iterator<Item = &Annotation> {
    trace.annotations.iter().filter(|it| it.from < it.to)
}

/// `[name, from, to]` for the longest `limit`, by their start.
pub(super) fn annotations(trace: &Trace, limit: usize, names: &mut Names<'_>) -> Value {
    let mut kept: Vec<_> = lasting(trace).enumerate().collect();
    kept.sort_by_key(|(_, it)| Reverse(it.to - it.from));
    kept.truncate(limit);
    kept.sort_unstable_by_key(|&(index, _)| index);
    let kept = kept.into_iter();
    kept.map(|(_, it)| json!([names.text(&it.name), it.from, it.to]))
        .collect()
}

/// `[events before, count, bytes]` for at most `limit` runs of incidents that are close together.
pub(super) fn marks(trace: &Trace, kind: IncidentKind, limit: usize) -> Value {
    let step = trace.events.len() / limit + 1;
    let mut marks = BTreeMap::new();
    for incident in trace.incidents.iter().filter(|it| it.kind == kind) {
        let [at, count, bytes] = marks.entry(incident.at / step).or_insert([0u64; 3]);
        (*at, *count) = (incident.at as u64, *count + 1);
        *bytes = bytes.saturating_add(incident.size);
    }
    marks.into_values().collect()
}
