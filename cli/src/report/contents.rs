//! What the blocks are: who owns those live at a moment, and their sizes and lifetimes.

use super::{Life, names::Names};
use serde_json::{Value, json};
use std::{cmp::Reverse, collections::BTreeMap};
use stowmem_trace::{Block, Trace};

const MAX_GROUPS: usize = 200;

/// Blocks with one name or, if they have none, with one size.
struct Group<'a> {
    bytes: u64,
    blocks: u64,
    largest: &'a Block,
}

/// What is live at the peak, and at the first failure if that is another time.
pub(super) fn moments(trace: &Trace, lives: &[Life], names: &mut Names<'_>) -> Value {
    let failure = trace.failures().next().map(|failure| failure.at);
    let failure = failure.filter(|&at| at != trace.peak_at);
    let moments = [
        ("At the peak", Some(trace.peak_at)),
        ("At the first failure", failure),
    ];
    let moments = moments
        .into_iter()
        .filter_map(|(title, at)| Some((title, at?)));
    moments
        .map(|(title, at)| moment(trace, lives, names, title, at))
        .collect()
}

fn moment(trace: &Trace, lives: &[Life], names: &mut Names<'_>, title: &str, at: usize) -> Value {
    let mut groups = BTreeMap::new();
    for (block, life) in trace.blocks.iter().zip(lives) {
        if (life.born as usize) < at && at <= life.died as usize {
            let name = &*trace.labels[block.label].name;
            let key = (name, name.is_empty().then_some(block.size));
            let group = groups.entry(key).or_insert(Group {
                bytes: 0,
                blocks: 0,
                largest: block,
            });
            group.bytes += block.size;
            group.blocks += 1;
            if block.size > group.largest.size {
                group.largest = block;
            }
        }
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort_by_key(|group| Reverse(group.bytes));
    let describe = |group: &Group<'_>| {
        json!({
            "name": names.name(group.largest.label),
            "stack": names.stack(group.largest.label),
            "bytes": group.bytes,
            "blocks": group.blocks,
            "largest": group.largest.size,
        })
    };
    json!({
        "title": title,
        "at": at,
        "bytes": groups.iter().map(|group| group.bytes).sum::<u64>(),
        "blocks": groups.iter().map(|group| group.blocks).sum::<u64>(),
        "groups": groups.iter().take(MAX_GROUPS).map(describe).collect::<Value>(),
    })
}

/// `[blocks, bytes]` for each power of two of size, and of lifetime in events.
pub(super) fn histograms(trace: &Trace, lives: &[Life]) -> Value {
    let (mut sizes, mut lifetimes, mut never_freed) =
        (vec![[0u64; 2]; 64], vec![[0; 2]; 32], [0; 2]);
    for (block, life) in trace.blocks.iter().zip(lives) {
        let by_lifetime = match life.died as usize == trace.events.len() {
            true => &mut never_freed,
            false => &mut lifetimes[(life.died - life.born).ilog2() as usize],
        };
        for [blocks, bytes] in [&mut sizes[block.size.ilog2() as usize], by_lifetime] {
            *blocks += 1;
            *bytes = bytes.saturating_add(block.size);
        }
    }
    json!({ "sizes": sizes, "lifetimes": lifetimes, "never_freed": never_freed })
}
