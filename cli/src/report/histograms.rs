//! How the blocks' sizes and lifetimes are spread.

use crate::owners::Life;
use serde_json::{Value, json};
use stowmem_trace::Trace;

/// `[blocks, bytes]` for each power of two of size, and of lifetime in events.
/// A block from before the recording has lived at least since that began.
pub(super) fn to_json(trace: &Trace, lives: &[Life]) -> Value {
    let (mut sizes, mut lifetimes, mut never_freed) =
        (vec![[0u64; 2]; 64], vec![[0; 2]; 32], [0; 2]);
    for (block, life) in trace.blocks.iter().zip(lives) {
        let born = life
            .born
            .max((trace.blocks_before as u32).saturating_sub(1));
        let by_lifetime = match life.died as usize == trace.events.len() {
            true => &mut never_freed,
            false => &mut lifetimes[(life.died - born).ilog2() as usize],
        };
        for [blocks, bytes] in [&mut sizes[block.size.ilog2() as usize], by_lifetime] {
            *blocks += 1;
            *bytes = bytes.saturating_add(block.size);
        }
    }
    json!({ "sizes": sizes, "lifetimes": lifetimes, "never_freed": never_freed })
}
