//! How large the chunks behind a block are, and where they come from.
//!
//! A large chunk saves driver calls, but one live byte keeps all of it. So chunks
//! end where the block that they are made for ends, and come back whole when it
//! is freed. They strand memory only when a smaller block moves in. Where that
//! matters, near the ceiling, such a chunk is first swapped for small ones.

use super::Heap;
use super::ladder::Ladder;
use super::node::{Id, Zone};
use super::search::Want;
use crate::backend::Chunk;
use crate::{Error, MIB, Storage, Timeline};
use core::ops::Range;

// The constants were tuned on the reference traces: see docs/performance.md.

/// About how many chunks a full heap has, and the largest that this rule makes.
const CHUNKS_PER_HEAP: u64 = 1024;
const LARGEST_USUAL_CHUNK: u64 = 64 * MIB;
/// A block larger than this has a fixed number, which bounds the time that one request takes.
const VAST_BLOCK: u64 = CHUNKS_PER_HEAP * LARGEST_USUAL_CHUNK;
const CHUNKS_PER_VAST_BLOCK: u64 = 128;
/// A huge block that is made of moved memory may have larger chunks, as long as it
/// has this many, and the room above the live peak would hold this many.
const FEWEST_PER_BLOCK: u64 = 8;
const FEWEST_IN_ROOM: u64 = 128;
/// How many a heap could come to while memory is tight. The bound keeps their table quick.
const MOST_PER_HEAP: u64 = 16384;
/// How much a heap is guessed to have yet to grow, if the device would let it.
const GROWTH_GUESS: u64 = 16;
/// The share of the heap, as a divisor, that holes may strand before chunks shrink.
const STRANDED_SHARE: u64 = 64;

/// A power of two, from a page up to `bytes`.
fn chunk_size_within(bytes: u64, want: &Want) -> u64 {
    1 << bytes.max(want.page_size).ilog2()
}

impl<S: Storage> Ladder<'_, S> {
    /// Decides whether memory is tight: whether the live peak has come within 4% of
    /// the ceiling, so that stranded memory could fail a request.
    pub fn judge_tightness(&mut self, want: &Want) {
        let held = self.supply.held_bytes();
        self.heap.refused_at = self.heap.refused_at.filter(|&bytes| bytes >= held);
        let ceiling = self
            .ceiling_bytes()
            .min(self.heap.refused_at.unwrap_or(u64::MAX));
        let tight =
            want.page_size > 1 && ceiling.saturating_sub(self.live_peak_bytes(want)) < ceiling / 25;
        self.heap.fine_bytes = if tight {
            chunk_size_within(ceiling / MOST_PER_HEAP, want)
        } else {
            0
        };
    }

    /// The size of the chunks that back the inside of a block.
    fn chunk_bytes(&self, want: &Want) -> u64 {
        if want.zone == Zone::Small {
            return want.page_size;
        }
        if self.heap.fine_bytes > 0 {
            return self.heap.fine_bytes;
        }
        let heap_bytes = self.supply.held_bytes().saturating_add(want.size);
        let expected = self
            .ceiling_bytes()
            .min(heap_bytes.saturating_mul(GROWTH_GUESS));
        let mut size = (expected / CHUNKS_PER_HEAP).min(LARGEST_USUAL_CHUNK);
        if want.size > VAST_BLOCK {
            size = want.size / CHUNKS_PER_VAST_BLOCK;
        }
        // Moves recur at every step of a workload, where growth is paid for once.
        let peak = self.live_peak_bytes(want);
        let room = self.ceiling_bytes().saturating_sub(peak);
        if self.slack_bytes(want) < want.size && room > peak {
            size = size.max((want.size / FEWEST_PER_BLOCK).min(room / FEWEST_IN_ROOM));
        }
        // A workload that leaves many holes too small to free a chunk gets smaller chunks.
        let tolerated = expected / STRANDED_SHARE;
        chunk_size_within(
            if self.crumb_bytes(size, want) > tolerated {
                size / 4
            } else {
                size
            },
            want,
        )
    }

    /// The bytes in holes that could give up a page, but not a chunk of `size`. Its cost is bounded.
    fn crumb_bytes(&self, size: u64, want: &Want) -> u64 {
        let layout = &self.heap.layout;
        let holes = layout
            .vacant(want.page_size)
            .take(512)
            .map(|id| layout.node(id));
        holes
            .filter(|hole| hole.word.is_free() && hole.size < size)
            .map(|hole| hole.size)
            .sum()
    }

    /// Backs the gaps in `window`, a row of vacant nodes after `anchor`.
    pub fn back(&mut self, anchor: Id, window: Range<u64>, want: &Want) -> Result<(), Error> {
        let (mut source, mut usual) = (None, None);
        while let Some((gap, zone)) = self.first_gap(anchor, &window, want) {
            let (usual, mut most) = (
                *usual.get_or_insert_with(|| self.chunk_bytes(want)),
                gap.end - gap.start,
            );
            // The page that the block shares with the next gets a chunk of its own.
            if gap.end > window.end && most > (usual / 2).max(want.page_size) {
                most -= want.page_size;
            }
            self.secure_room_for_chunk()?;
            let chunk = self.find_chunk(usual.min(most), most, &window, want, &mut source)?;
            self.map(anchor, gap.start, chunk, zone, want.timeline)?;
        }
        Ok(())
    }

    /// The first row of unbacked pages that `window` touches.
    fn first_gap(
        &self,
        anchor: Id,
        window: &Range<u64>,
        want: &Want,
    ) -> Option<(Range<u64>, Zone)> {
        let layout = &self.heap.layout;
        let mut row = layout
            .from(layout.node(anchor).after)
            .take_while(|node| node.address < window.end);
        let gap = row.find(|node| node.word.is_gap() && node.end() > window.start)?;
        let start = gap.address.max(window.start & !(want.page_size - 1));
        Some((
            start..gap.end().min(window.end).next_multiple_of(want.page_size),
            gap.word.zone(),
        ))
    }

    /// Gets an unmapped chunk of about `size` bytes, and at most `most`: a new one
    /// within the slack, and past it an idle one from outside `window`.
    fn find_chunk(
        &mut self,
        mut size: u64,
        most: u64,
        window: &Range<u64>,
        want: &Want,
        source: &mut Option<Id>,
    ) -> Result<Chunk, Error> {
        let most = if self.heap.fine_bytes > 0 { size } else { most };
        let mut refused = false;
        loop {
            if (refused || size > self.slack_bytes(want))
                && let Some(idle) = self.find_idle(window, want.page_size, source)
            {
                let chunk = self.unmap(idle)?;
                // Moving many small chunks back and forth costs more than replacing them once.
                if (size / 2..=most).contains(&chunk.size) {
                    return Ok(chunk);
                }
                self.destroy(chunk)?;
                refused = false;
                continue;
            }
            size = size
                .min(self.spare_bytes() & !(want.page_size - 1))
                .max(want.page_size);
            match self.supply.create_chunk(size) {
                // Others use the device too, so it can be full sooner than its capacity says.
                Err(error) if error.is_out_of_memory() && (!refused || size > want.page_size) => {
                    self.heap.refused_at = Some(self.supply.held_bytes().saturating_add(size));
                    if core::mem::replace(&mut refused, true) {
                        size = (size / 2).next_multiple_of(want.page_size);
                    }
                }
                outcome => return outcome,
            }
        }
    }

    /// If a block that ends at `edge`, in the row after `anchor`, would strand much
    /// of an idle chunk, swaps that for smaller ones. It never waits to do so.
    pub fn refine(&mut self, anchor: Id, edge: u64, want: &Want) -> Result<(), Error> {
        let Some(idle) = self
            .heap
            .stranded_by(edge)
            .and_then(|mapping| self.idle_at(anchor, mapping))
        else {
            return Ok(());
        };
        let (mut address, end) = (idle.mapping.address, idle.mapping.end());
        let zone = self.heap.layout.node(idle.node).word.zone();
        let chunk = self.unmap(idle)?;
        self.destroy(chunk)?;
        while address < end {
            let inside_block = (edge & !(want.page_size - 1)).saturating_sub(address);
            let size = if inside_block > 0 {
                inside_block
            } else {
                self.heap.fine_bytes.min(end - address)
            };
            self.secure_room_for_chunk()?;
            match self.supply.create_chunk(size) {
                Ok(chunk) => self.map(anchor, address, chunk, zone, want.timeline)?,
                // Someone else took the memory meanwhile. The rest stays a gap.
                Err(error) if error.is_out_of_memory() => break,
                Err(error) => return Err(error),
            }
            address += size;
        }
        Ok(())
    }
}

impl<S: Storage> Heap<S> {
    /// The chunk that a block ending at `edge` would keep a fine chunk's worth of, unused.
    fn stranded_by(&self, edge: u64) -> Option<super::Mapping> {
        let mapping = self.mappings[self.mapping_from(edge).checked_sub(1)?];
        (mapping.end().saturating_sub(edge) >= self.fine_bytes).then_some(mapping)
    }

    /// The bytes of the chunks that lie wholly in `span`, which is backed.
    fn movable_bytes(&self, span: Range<u64>) -> u64 {
        match &self.mappings[self.mapping_from(span.start)..self.mapping_from(span.end)] {
            [] => 0,
            chunks @ [.., last] if last.end() <= span.end => last.end() - chunks[0].address,
            chunks @ [.., last] => last.address - chunks[0].address,
        }
    }

    /// While memory is tight, steers the fast path to the end of its hole that leaves more
    /// chunks free to move, or gives `false` if its choice calls for [`Ladder::refine`].
    /// After `true` the caller must take the block, since the hole may be in two parts.
    ///
    /// It returns no block itself, which would keep the fast path's out of registers.
    #[cold]
    #[inline(never)]
    pub(super) fn prepare_hole(&mut self, zone: Zone, timeline: Timeline, size: u64) -> bool {
        let Some(id) = self.layout.peek(zone, timeline, size) else {
            return true;
        };
        let hole = *self.layout.node(id);
        if hole.size - size < self.fine_bytes {
            return true;
        }
        let (low_end, high_start) = (hole.address + size, hole.end() - size);
        let stranded = self.stranded_by(low_end);
        if stranded.is_some_and(|it| it.address >= hole.address && it.end() <= hole.end()) {
            return false;
        }
        if self.movable_bytes(hole.address..high_start) > self.movable_bytes(low_end..hole.end())
            && self.layout.secure_nodes(1).is_ok()
        {
            // An exact fit at the head of its bin is the fast path's first choice.
            let mut links = self.layout.links();
            let top = links.isolate(id, high_start, hole.end());
            links.list(top);
        }
        true
    }
}
