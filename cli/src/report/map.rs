//! The address map: each block as a rectangle of addresses and events.

use super::{differences, names::Names};
use crate::owners::Life;
use serde_json::{Value, json};
use std::cmp::Reverse;
use stowmem_trace::Trace;

const MAX_CUTS: usize = 500;

/// `placed` has the heap's address for each block, as far as its replay got. Past `limit`
/// blocks, those that cover the least of the map are left out.
pub(super) fn to_json(
    trace: &Trace,
    lives: &[Life],
    placed: &[u64],
    limit: usize,
    names: &mut Names<'_>,
) -> Value {
    let mut shown = lives.to_vec();
    if shown.len() > limit {
        shown.select_nth_unstable_by_key(limit, |life| {
            Reverse(u128::from(life.size(trace)) * u128::from(life.died - life.born))
        });
        shown.truncate(limit);
        shown.sort_unstable_by_key(|life| life.block);
    }
    let layout_of = |addresses: &[u64]| {
        let place = |life: &Life| {
            let address = *addresses.get(life.block as usize)?;
            (address != Trace::NO_ADDRESS).then_some((address, life.size(trace)))
        };
        let places: Vec<_> = shown.iter().map(place).collect();
        (!addresses.is_empty()).then(|| layout(&places, trace.peak_live))
    };
    json!({
        "born": differences(shown.iter().map(|life| life.born.into())),
        "lifetime": shown.iter().map(|life| life.died - life.born).collect::<Value>(),
        "size": shown.iter().map(|life| life.size(trace)).collect::<Value>(),
        "label": shown.iter().map(|life| names.label(life.label)).collect::<Value>(),
        "recorded": layout_of(&trace.addresses),
        "heap": layout_of(placed),
    })
}

/// Gives blocks of (address, size) their heights on the map. Wide gaps that no
/// block ever uses are cut out; each span between cuts has its height and address.
fn layout(blocks: &[Option<(u64, u64)>], peak_live: u64) -> Value {
    let mut sorted: Vec<_> = blocks.iter().flatten().copied().collect();
    sorted.sort_unstable();
    let (mut gaps, mut end) = (Vec::new(), 0);
    for &(address, size) in &sorted {
        if address.saturating_sub(end) > peak_live / 1000 {
            gaps.push((address - end, address));
        }
        end = end.max(address.saturating_add(size));
    }
    gaps.sort_unstable_by_key(|&gap| Reverse(gap));
    gaps.truncate(MAX_CUTS);
    gaps.sort_unstable_by_key(|&(_, address)| address);

    // Each span's first address, and the bytes cut out below it.
    let mut spans = vec![(0, 0)];
    for (width, address) in gaps {
        spans.push((address, spans[spans.len() - 1].1 + width));
    }
    let height =
        |address: u64| address - spans[spans.partition_point(|span| span.0 <= address) - 1].1;
    json!({
        "y": blocks.iter().map(|block| block.map(|(address, _)| height(address))).collect::<Value>(),
        "top": height(end),
        "spans": spans.iter().map(|&(address, cut)| json!([address - cut, format!("{address:#x}")])).collect::<Value>(),
    })
}
