//! Growth with pages: reserved addresses, and the chunks that back them.
//!
//! P1. Mappings are sorted, and cover exactly the live and free nodes of reserved ranges.
//! P2. A chunk is unmapped only when it lies wholly in free nodes whose work has finished.
//! P3. A chunk that the backend would not take back is listed as loose, and stays counted.

#![allow(unsafe_code, reason = "calls the backend's page operations")]

use super::Range;
use super::ladder::Ladder;
use super::node::{Id, Word, Zone};
use super::search::Want;
use crate::backend::{Chunk, Pages};
use crate::placement::Supply;
use crate::storage::Table;
use crate::{Error, GIB, Mark, Progress, Storage, Timeline};
use core::ops::Range as Span;

/// The address of a chunk that is mapped nowhere. It sorts last.
pub(super) const LOOSE: u64 = u64::MAX;

#[derive(Clone, Copy)]
pub(super) struct Mapping {
    pub address: u64,
    pub chunk: Chunk,
}

impl Mapping {
    pub fn end(&self) -> u64 {
        self.address.saturating_add(self.chunk.size)
    }
}

/// A chunk that could be unmapped now.
#[derive(Clone, Copy)]
pub(super) struct Idle {
    pub mapping: Mapping,
    /// The node in which it starts.
    pub node: Id,
}

fn pages(supply: &dyn Supply) -> Result<&dyn Pages, Error> {
    supply.backend().pages().ok_or(Error::Unsupported("pages"))
}

impl<S: Storage> Ladder<'_, S> {
    /// Reserves a range for the request's zone, and gives its fence.
    pub fn reserve(&mut self, want: &Want) -> Result<Id, Error> {
        let overflow = Error::SizeOverflow {
            requested_bytes: want.tenant.requested_bytes,
        };
        let skipped = want.align.saturating_sub(want.page_size);
        let least = want
            .size
            .checked_add(skipped)
            .and_then(|size| size.checked_next_multiple_of(want.page_size));
        let least = least.ok_or(overflow)?;
        self.heap.ranges.ensure_room(1, "address ranges")?;
        self.heap.layout.secure_nodes(2)?;

        // Placement spreads over a few times the live bytes, and addresses are free.
        let spread = if want.zone == Zone::Main { 4 } else { 1 };
        let mut size = (self.ceiling_bytes().min(256 * GIB) * spread)
            .next_multiple_of(want.page_size)
            .max(least);
        let address = loop {
            match pages(self.supply)?.reserve(size) {
                Err(error) if error.is_out_of_memory() && size > least => {
                    size = (size / 4)
                        .next_multiple_of(want.page_size)
                        .min(size - want.page_size)
                        .max(least);
                }
                outcome => break outcome?,
            }
        };
        let fence = self
            .heap
            .layout
            .add_range(address, size, Word::gap(want.zone));
        let index = self.heap.ranges.len();
        self.heap.ranges.insert_at(
            index,
            Range {
                fence,
                segment: None,
            },
        );
        Ok(fence)
    }

    /// An idle chunk outside `window`, from a node of about `least` bytes or more.
    /// `source` is the node where the last one was found.
    pub fn find_idle(
        &mut self,
        window: &Span<u64>,
        least: u64,
        source: &mut Option<Id>,
    ) -> Option<Idle> {
        let (heap, progress) = (&*self.heap, &mut *self.progress);
        // The node may have changed or been reused since. Any free node will do.
        if let Some(idle) = source.and_then(|id| heap.idle_in(id, window, progress)) {
            return Some(idle);
        }
        // The smallest holes are the least likely to be of use where they are.
        let (layout, mut best) = (&heap.layout, None::<(u64, Idle)>);
        for lane in layout.lanes().iter().filter(|lane| !lane.is_empty()) {
            let bound = best.map_or(u64::MAX, |(size, _)| size);
            let mut smaller = layout
                .upwards(lane, least)
                .take_while(|&id| layout.node(id).size < bound);
            if let Some(idle) = smaller.find_map(|id| heap.idle_in(id, window, progress)) {
                best = Some((layout.node(idle.node).size, idle));
            }
        }
        let (_, idle) = best?;
        *source = Some(idle.node);
        Some(idle)
    }

    /// `mapping`, which ends in the row after `anchor`, if it is idle.
    pub fn idle_at(&mut self, anchor: Id, mapping: Mapping) -> Option<Idle> {
        let layout = &self.heap.layout;
        let mut node = layout.node(anchor).after;
        while layout.node(node).end() <= mapping.address {
            node = layout.node(node).after;
        }
        let idle = layout.node(node).address <= mapping.address
            && self.heap.is_idle(mapping, node, self.progress);
        idle.then_some(Idle { mapping, node })
    }

    /// Secures the bookkeeping to map a chunk, before it is made.
    pub fn secure_room_for_chunk(&mut self) -> Result<(), Error> {
        self.heap.mappings.ensure_room(1, "chunks")?;
        self.heap.layout.secure_nodes(2)
    }

    /// Turns part of a gap in the row after `anchor` into free memory, or else
    /// gives the chunk back. Room for it must have been secured.
    pub fn map(
        &mut self,
        anchor: Id,
        address: u64,
        chunk: Chunk,
        zone: Zone,
        timeline: Timeline,
    ) -> Result<(), Error> {
        // SAFETY: the chunk is ours and unmapped, and the addresses are in a gap of a reserved range.
        let map = |pages: &dyn Pages| unsafe { pages.map(address, chunk) };
        if let Err(error) = self
            .heap
            .layout
            .secure_nodes(2)
            .and_then(|()| pages(self.supply).and_then(map))
        {
            let _ = self.destroy(chunk);
            return Err(error);
        }
        let index = self.heap.mapping_from(address);
        self.heap
            .mappings
            .insert_at(index, Mapping { address, chunk });
        let mut links = self.heap.layout.links();
        let id = links.isolate(anchor, address, address + chunk.size);
        links.vacate(id, Word::free(zone, Mark::new(timeline, 0)));
        Ok(())
    }

    /// Turns an idle chunk's addresses into a gap, and gives the chunk.
    pub fn unmap(&mut self, Idle { mapping, node }: Idle) -> Result<Chunk, Error> {
        self.heap.layout.secure_nodes(2)?;
        // SAFETY: by P1 the chunk is mapped there, and `is_idle` found it as P2 asks.
        unsafe { pages(self.supply)?.unmap(mapping.address, mapping.chunk)? };
        let index = self.heap.mapping_from(mapping.address);
        self.heap.mappings.remove_at(index);
        let mut links = self.heap.layout.links();
        let word = Word::gap(links.node(node).word.zone());
        let id = links.isolate(node, mapping.address, mapping.end());
        links.vacate(id, word);
        Ok(mapping.chunk)
    }

    /// Gives an unmapped chunk back, or keeps it loose. There must be room to list it.
    pub fn destroy(&mut self, chunk: Chunk) -> Result<(), Error> {
        self.supply.destroy_chunk(chunk).inspect_err(|_| {
            let index = self.heap.mappings.len();
            self.heap.mappings.insert_at(
                index,
                Mapping {
                    address: LOOSE,
                    chunk,
                },
            );
        })
    }

    /// Gives back loose and idle chunks until at most `target_bytes` are held.
    pub fn release_chunks(&mut self, target_bytes: u64) -> Result<(), Error> {
        let mut source = None;
        while self.supply.held_bytes() > target_bytes {
            let chunk = match self.heap.mappings.last() {
                Some(last) if last.address == LOOSE => {
                    let index = self.heap.mappings.len() - 1;
                    self.heap.mappings.remove_at(index).chunk
                }
                Some(_) => {
                    let page_size = pages(self.supply)?.page_size();
                    // Small nodes are many, and a chunk seldom starts in one.
                    let idle = self.find_idle(&(0..0), page_size, &mut source);
                    let Some(idle) = idle.or_else(|| self.find_idle(&(0..0), 0, &mut source))
                    else {
                        break;
                    };
                    self.unmap(idle)?
                }
                None => break,
            };
            self.destroy(chunk)?;
        }
        Ok(())
    }

    pub fn release_all_pages(&mut self) {
        let mut all_unmapped = true;
        for &Mapping { address, chunk } in self.heap.mappings.iter() {
            // SAFETY: by P1 the chunk is mapped there, and a pool's work ends before its drop.
            let unmap = |pages: &dyn Pages| unsafe { pages.unmap(address, chunk) };
            if address == LOOSE || pages(self.supply).and_then(unmap).is_ok() {
                let _ = self.supply.destroy_chunk(chunk);
            } else {
                all_unmapped = false;
            }
        }
        self.heap.mappings.truncate_to(0);
        for range in self
            .heap
            .ranges
            .iter()
            .filter(|range| all_unmapped && range.segment.is_none())
        {
            let fence = self.heap.layout.node(range.fence);
            // SAFETY: a fence spans one whole reservation, and every chunk was unmapped above.
            let _ = pages(self.supply)
                .and_then(|pages| unsafe { pages.unreserve(fence.address, fence.size) });
        }
    }
}

impl<S: Storage> super::Heap<S> {
    /// The index of the first mapping at or after `address`.
    pub(super) fn mapping_from(&self, address: u64) -> usize {
        self.mappings
            .partition_point(|mapping| mapping.address < address)
    }

    /// The last idle chunk that starts in node `id` and lies outside `window`.
    fn idle_in(&self, id: Id, window: &Span<u64>, progress: &mut dyn Progress) -> Option<Idle> {
        let node = self.layout.node(id);
        if !node.word.is_free() {
            return None;
        }
        let starting_here = self.mappings[..self.mapping_from(node.end())]
            .iter()
            .rev()
            .take_while(|m| m.address >= node.address);
        // Only the last can reach past the node, so two tries settle it.
        let mut outside = starting_here
            .filter(|m| m.end() <= window.start || m.address >= window.end)
            .take(2);
        let &mapping = outside.find(|&&mapping| self.is_idle(mapping, id, progress))?;
        Some(Idle { mapping, node: id })
    }

    /// Whether a chunk that starts in node `id` lies in free nodes whose work has finished.
    fn is_idle(&self, mapping: Mapping, id: Id, progress: &mut dyn Progress) -> bool {
        let under = self
            .layout
            .from(id)
            .take_while(|node| node.address < mapping.end());
        under.clone().all(|node| node.word.is_free())
            && under
                .map(|node| node.word.mark())
                .all(|mark| mark.is_over(progress))
    }
}
