//! The address map: each block as a rectangle of addresses and events.

use super::{Life, names::Names};
use serde_json::{Value, json};
use std::cmp::Reverse;
use stowmem_trace::Trace;

/// Past this many, the blocks that cover the least of the map are left out.
const MAX_BLOCKS: usize = 80_000;
const MAX_CUTS: usize = 500;

/// `placed` has the heap's address for each block, as far as its replay got.
pub(super) fn to_json(
    trace: &Trace,
    lives: &[Life],
    placed: &[u64],
    names: &mut Names<'_>,
) -> Value {
    let mut shown: Vec<usize> = (0..trace.blocks.len()).collect();
    if shown.len() > MAX_BLOCKS {
        shown.select_nth_unstable_by_key(MAX_BLOCKS, |&index| {
            let Life { born, died } = lives[index];
            Reverse(u128::from(trace.blocks[index].size) * u128::from(died - born))
        });
        shown.truncate(MAX_BLOCKS);
        shown.sort_unstable();
    }
    let blocks = || shown.iter().map(|&index| (index, trace.blocks[index]));
    let recorded =
        blocks().map_while(|(index, block)| Some((*trace.addresses.get(index)?, block.size)));
    let heap = blocks().map_while(|(index, block)| Some((*placed.get(index)?, block.size)));
    let lives = || shown.iter().map(|&index| lives[index]);
    json!({
        "total": trace.blocks.len(),
        "born": lives().map(|life| life.born).collect::<Value>(),
        "lifetime": lives().map(|life| life.died - life.born).collect::<Value>(),
        "size": blocks().map(|(_, block)| block.size).collect::<Value>(),
        "name": blocks().map(|(_, block)| names.name(block.label)).collect::<Value>(),
        "recorded": layout(&recorded.collect::<Vec<_>>(), trace.peak_live),
        "heap": layout(&heap.collect::<Vec<_>>(), trace.peak_live),
    })
}

/// Gives blocks of (address, size) their heights on the map. Wide gaps that no
/// block ever uses are cut out; each span between cuts has its height and address.
fn layout(blocks: &[(u64, u64)], peak_live: u64) -> Value {
    let mut sorted = blocks.to_vec();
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
        "y": blocks.iter().map(|&(address, _)| height(address)).collect::<Value>(),
        "top": height(end),
        "spans": spans.iter().map(|&(address, cut)| json!([address - cut, format!("{address:#x}")])).collect::<Value>(),
    })
}
