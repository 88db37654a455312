//! How large the chunks behind a block are, and where they come from.
//!
//! A large chunk saves driver calls, but one live byte keeps all of it. So chunks
//! end where the block that they are made for ends, and come back whole when it
//! is freed. They strand memory only when a smaller block moves in. Where that
//! matters, near the ceiling, such a chunk is first swapped for small ones.

use super::Heap;
use super::access::{HeapAccess, Site, SlowPath};
use super::node::{Id, Zone};
use super::policy::Policy;
use super::search::Want;
use crate::backend::Chunk;
use crate::supply::BackendCalls;
use crate::{Error, Storage, Timeline};
use core::ops::Range;

/// A power of two, from a page up to `bytes`.
fn chunk_size_within(bytes: u64, want: &Want) -> u64 {
    1 << bytes.max(want.page_size).ilog2()
}

impl<A: HeapAccess> SlowPath<A> {
    /// Decides whether memory is tight: whether the live peak has come within 4% of
    /// the ceiling, so that stranded memory could fail a request.
    pub(super) fn judge_tightness(&mut self, want: &Want) {
        let held = self.supply().held_bytes();
        self.heap_mut().refused_at = self.heap().refused_at.filter(|&bytes| bytes >= held);
        let ceiling = self
            .ceiling_bytes()
            .min(self.heap().refused_at.unwrap_or(u64::MAX));
        let tight = want.page_size > 1
            && ceiling.saturating_sub(self.live_peak_bytes(want)) < ceiling / Policy::TIGHT_SHARE;
        self.heap_mut().fine_bytes = if tight {
            chunk_size_within(ceiling / Policy::MOST_PER_HEAP, want)
        } else {
            0
        };
    }

    /// The size of the chunks that back the inside of a block.
    fn chunk_bytes(&self, want: &Want) -> u64 {
        if want.zone == Zone::Small {
            return want.page_size;
        }
        if self.heap().fine_bytes > 0 {
            return self.heap().fine_bytes;
        }
        let heap_bytes = self.supply().held_bytes().saturating_add(want.size);
        let expected = self
            .ceiling_bytes()
            .min(heap_bytes.saturating_mul(Policy::GROWTH_GUESS));
        let mut size = (expected / Policy::CHUNKS_PER_HEAP).min(Policy::LARGEST_USUAL_CHUNK);
        if want.size > Policy::VAST_BLOCK {
            size = want.size / Policy::CHUNKS_PER_VAST_BLOCK;
        }
        // Moves recur at every step of a workload, where growth is paid for once.
        let peak = self.live_peak_bytes(want);
        let room = self.ceiling_bytes().saturating_sub(peak);
        if self.slack_bytes(want) < want.size && room > peak {
            size =
                size.max((want.size / Policy::FEWEST_PER_BLOCK).min(room / Policy::FEWEST_IN_ROOM));
        }
        // A workload that leaves many holes too small to free a chunk gets smaller chunks.
        let tolerated = expected / Policy::STRANDED_SHARE;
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
        let layout = &self.heap().layout;
        let holes = layout
            .vacant(want.page_size)
            .take(Policy::HOLES_SAMPLED)
            .map(|id| layout.node(id));
        holes
            .filter(|hole| hole.word.is_free() && hole.size < size)
            .map(|hole| hole.size)
            .sum()
    }

    /// Backs the gaps in a site, and gives its anchor. It may `refine` the chunk at its end first.
    pub(super) fn back(&mut self, site: Site, refine: bool) -> Result<Id, Error> {
        let (block, want) = (site.span.clone(), site.want);
        self.site = Some(site);
        let refined = if refine { self.refine(&want) } else { Ok(()) };
        let backed = refined.and_then(|()| self.back_gaps(&block, &want));
        let anchor = self.site().anchor;
        self.site = None;
        backed.map(|()| anchor)
    }

    pub(super) fn site(&mut self) -> &mut Site {
        self.site.as_mut().expect("a site is being backed")
    }

    fn back_gaps(&mut self, block: &Range<u64>, want: &Want) -> Result<(), Error> {
        let (mut source, mut usual) = (None, None);
        while let Some((gap, zone)) = self.first_gap(block, want) {
            let (usual, mut most) = (
                *usual.get_or_insert_with(|| self.chunk_bytes(want)),
                gap.end - gap.start,
            );
            // The page that the block shares with the next gets a chunk of its own.
            if gap.end > block.end && most > (usual / 2).max(want.page_size) {
                most -= want.page_size;
            }
            self.secure_room_for_chunk()?;
            let chunk = self.find_chunk(usual.min(most), most, want, &mut source)?;
            self.map(gap.start, chunk, zone)?;
        }
        Ok(())
    }

    /// The first row of unbacked pages that `block`, in the site, touches.
    fn first_gap(&mut self, block: &Range<u64>, want: &Want) -> Option<(Range<u64>, Zone)> {
        let anchor = self.site().anchor;
        let layout = &self.heap().layout;
        let mut row = layout
            .from(layout.node(anchor).after)
            .take_while(|node| node.address < block.end);
        let gap = row.find(|node| node.word.is_gap() && node.end() > block.start)?;
        let start = gap.address.max(block.start & !(want.page_size - 1));
        Some((
            start..gap.end().min(block.end).next_multiple_of(want.page_size),
            gap.word.zone(),
        ))
    }

    /// Gets an unmapped chunk of about `size` bytes, and at most `most`: a new one
    /// within the slack, and past it an idle one from outside the site.
    fn find_chunk(
        &mut self,
        mut size: u64,
        most: u64,
        want: &Want,
        source: &mut Option<Id>,
    ) -> Result<Chunk, Error> {
        let most = if self.heap().fine_bytes > 0 {
            size
        } else {
            most
        };
        let mut refused = false;
        loop {
            if (refused || size > self.slack_bytes(want))
                && let Some(idle) = self.find_idle(want.page_size, source)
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
            match self.create_chunk(size) {
                // Others use the device too, so it can be full sooner than its capacity says.
                Err(error) if error.is_out_of_memory() && (!refused || size > want.page_size) => {
                    let would_hold = self.supply().held_bytes().saturating_add(size);
                    self.heap_mut().refused_at = Some(would_hold);
                    if core::mem::replace(&mut refused, true) {
                        size = (size / 2).next_multiple_of(want.page_size);
                    }
                }
                outcome => return outcome,
            }
        }
    }

    /// If the block that fills the site would strand much of an idle chunk at its end,
    /// swaps that for smaller ones. It never waits to do so.
    fn refine(&mut self, want: &Want) -> Result<(), Error> {
        let Site { anchor, span, .. } = self.site().clone();
        let (edge, fine_bytes) = (span.end, self.heap().fine_bytes);
        let stranded = self.heap().stranded_by(edge);
        let Some(idle) = stranded.and_then(|mapping| self.idle_at(anchor, mapping)) else {
            return Ok(());
        };
        let (mut address, end) = (idle.mapping.address, idle.mapping.end());
        let zone = self.heap().layout.node(idle.node).word.zone();
        self.site().span = span.start.min(address)..end;
        let chunk = self.unmap(idle)?;
        self.destroy(chunk)?;
        while address < end {
            let inside_block = (edge & !(want.page_size - 1)).saturating_sub(address);
            let size = if inside_block > 0 {
                inside_block
            } else {
                fine_bytes.min(end - address)
            };
            self.secure_room_for_chunk()?;
            match self.create_chunk(size) {
                Ok(chunk) => self.map(address, chunk, zone)?,
                // Someone else took the memory meanwhile. The rest stays a gap.
                Err(error) if error.is_out_of_memory() => break,
                Err(error) => return Err(error),
            }
            address += size;
        }
        self.site().span = span;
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
    /// chunks free to move, or gives `false` if its choice calls for [`SlowPath::refine`].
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
