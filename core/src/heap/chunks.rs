//! How large the chunks behind a block are, and where they come from.
//!
//! Every chunk costs the same driver calls, whatever its size, but one live byte keeps all of it.
//! So while the device has room a block gets one chunk or a few, and a small block's runs on past
//! its end to serve the next ones too. The less room there is, the smaller chunks get. Near the
//! ceiling, an idle chunk that a smaller block would strand is first swapped for small ones.

use super::Heap;
use super::access::{HeapAccess, Site, SlowPath};
use super::node::{Id, Zone};
use super::policy::Policy;
use super::search::{Effort, Want};
use crate::backend::{Capabilities, Chunk};
use crate::supply::BackendCalls;
use crate::{Error, Storage, Timeline};
use core::ops::Range;

/// How large new chunks are, in whole pages.
#[derive(Clone, Copy)]
struct ChunkSizes {
    /// What a chunk is made up to, by running on past its block.
    least: u64,
    most: u64,
}

impl<A: HeapAccess> SlowPath<A> {
    fn chunk_sizes(&self, want: &Want) -> ChunkSizes {
        let pages = |bytes: u64| (bytes & !(want.page_size - 1)).max(want.page_size);
        if self.heap().fine_bytes > 0 {
            return ChunkSizes {
                least: want.page_size,
                most: pages(self.heap().fine_bytes),
            };
        }
        let (held, ceiling) = (self.held_bytes(), self.ceiling_bytes());
        let has_cheap_pages =
            (self.supply().backend().capabilities()).contains(Capabilities::CHEAP_PAGES);
        let is_frugal = has_cheap_pages || self.heap().policy.slack_percent.is_some();
        let (least, most) = if is_frugal && want.zone == Zone::Small {
            (0, 0)
        } else if is_frugal {
            (
                0,
                Policy::frugal_chunk(held.saturating_add(want.size), ceiling),
            )
        } else {
            (
                Policy::run_on(held, want.zone),
                Policy::largest_chunk(self.live_peak_bytes(want), ceiling),
            )
        };
        let is_crumbling = self.crumb_bytes(most, want) > ceiling / Policy::STRANDED_SHARE;
        let most = if is_crumbling { most / 4 } else { most };
        let most = if want.size > Policy::VAST_BLOCK {
            want.size / Policy::CHUNKS_PER_VAST_BLOCK
        } else {
            most
        };
        ChunkSizes {
            least: pages(least.min(most)),
            most: pages(most),
        }
    }

    /// The bytes in holes that could give up a page, but not a chunk of `size`. Its cost is bounded.
    fn crumb_bytes(&self, size: u64, want: &Want) -> u64 {
        let layout = &self.heap().layout;
        let holes = layout
            .vacant(want.page_size)
            .take(Policy::CRUMB_SEEDS)
            .map(|id| layout.node(id));
        holes
            .filter(|hole| hole.word.is_free() && hole.size < size)
            .map(|hole| hole.size)
            .sum()
    }

    /// Backs the gaps in a site, and gives its anchor. It may `refine` the chunk at its end first.
    pub(super) fn back(&mut self, mut site: Site, refine: bool) -> Result<Id, Error> {
        let (block, want) = (site.span.clone(), site.want);
        site.span.end = self.farthest_reach(&site);
        self.site = Some(site);
        let refined = if refine { self.refine(&want) } else { Ok(()) };
        let backed = refined.and_then(|()| self.back_gaps(&block, &want));
        let anchor = self.site().anchor;
        self.site = None;
        backed.map(|()| anchor)
    }

    /// How far a new chunk may run on, if the site ends in a gap.
    fn farthest_reach(&self, Site { anchor, span, want }: &Site) -> u64 {
        let layout = &self.heap().layout;
        let mut row = layout.from(layout.node(*anchor).after);
        match row.find(|node| node.end() >= span.end) {
            Some(last) if last.word.is_gap() => {
                let run_on = self.chunk_sizes(want).least - want.page_size;
                (span
                    .end
                    .next_multiple_of(want.page_size)
                    .saturating_add(run_on))
                .min(last.end())
            }
            _ => span.end,
        }
    }

    pub(super) fn site(&mut self) -> &mut Site {
        self.site.as_mut().expect("a site is being backed")
    }

    fn back_gaps(&mut self, block: &Range<u64>, want: &Want) -> Result<(), Error> {
        let mut source = None;
        while let Some((gap, zone)) = self.first_gap(block, want) {
            if self.ask_for_room()? {
                self.judge_room(want);
                self.refuse_if_doomed(want)?;
            }
            let reach = if gap.end < block.end {
                gap.end
            } else {
                self.site().span.end.max(gap.end)
            };
            let mut row = heapless::Vec::<Chunk, { Policy::CHUNKS_PER_ROW }>::new();
            let (mut address, sizes) = (gap.start, self.chunk_sizes(want));
            while address < gap.end && !row.is_full() {
                let (lacking, reach) = (gap.end - address, reach - address);
                let size = lacking.max(sizes.least).min(sizes.most).min(reach);
                let chunk = (self.secure_room_for_chunks(row.len() + 1))
                    .and_then(|()| self.find_chunk(size, lacking, reach, want, &mut source));
                // A caller who waits will be back, and can use what was found so far.
                let chunk =
                    chunk.or_else(|error| self.map(gap.start, &row, zone).and(Err(error)))?;
                address += chunk.size;
                row.extend([chunk]);
            }
            self.map(gap.start, &row, zone)?;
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

    /// Gets an unmapped chunk of about `size` bytes and at most `reach`, for a gap that lacks `lacking`:
    /// a new one within the slack, and past it an idle one from outside the site.
    fn find_chunk(
        &mut self,
        mut size: u64,
        lacking: u64,
        reach: u64,
        want: &Want,
        source: &mut Option<Id>,
    ) -> Result<Chunk, Error> {
        let largest = if self.heap().fine_bytes > 0 {
            size
        } else {
            reach
        };
        let mut refused = false;
        loop {
            let effort = if refused {
                Effort::Thorough
            } else {
                Effort::Brief
            };
            if (refused || size.min(lacking) > self.slack_bytes(want))
                && let Some(idle) = self.find_idle(want.page_size, effort, source)
            {
                let chunk = self.unmap(idle)?;
                self.has_moved = true;
                // Moving many small chunks back and forth costs more than replacing them once.
                if (size / 2..=largest).contains(&chunk.size) {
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
                Err(error) if error.is_out_of_memory() && (!refused || size > want.page_size) => {
                    self.note_full(size)?;
                    self.refuse_if_doomed(want)?;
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
            self.secure_room_for_chunks(1)?;
            match self.create_chunk(size) {
                Ok(chunk) => self.map(address, &[chunk], zone)?,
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
            let part = links.isolate(id, high_start, hole.end());
            links.list(part);
        }
        true
    }
}
