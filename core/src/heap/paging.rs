//! Growth with pages: reserved addresses, and the chunks that back them.
//!
//! P1. Mappings are sorted, and cover exactly the live and free nodes of reserved ranges.
//! P2. A chunk is unmapped only when it lies wholly in free nodes whose work has finished.
//! P3. A chunk that the backend would not take back is listed as loose, and stays counted.

#![allow(unsafe_code, reason = "calls the backend's page operations")]

use super::Range;
use super::ladder::{Fit, Ladder};
use super::node::{Id, Word, Zone};
use super::search::Want;
use crate::backend::{Chunk, Pages};
use crate::placement::Supply;
use crate::storage::Table;
use crate::{Error, GIB, MIB, Mark, Storage};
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
struct Idle {
    mapping: Mapping,
    /// The node in which it starts.
    node: Id,
}

fn pages(supply: &dyn Supply) -> Result<&dyn Pages, Error> {
    supply.backend().pages().ok_or(Error::Unsupported("pages"))
}

fn power_of_two_below(bytes: u64) -> u64 {
    1 << bytes.max(1).ilog2()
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

    /// The most that the heap could hold.
    fn ceiling_bytes(&self) -> u64 {
        self.supply.held_bytes().saturating_add(self.spare_bytes())
    }

    /// Backs the gaps in `window`, a row of vacant nodes after `anchor`.
    pub fn back(
        &mut self,
        anchor: Id,
        window: Span<u64>,
        want: &Want,
        fit: Fit,
    ) -> Result<(), Error> {
        let mut source = None;
        loop {
            let layout = &self.heap.layout;
            let row = layout
                .from(layout.node(anchor).after)
                .take_while(|node| node.address < window.end);
            let Some(&gap) = row
                .into_iter()
                .find(|node| node.word.is_gap() && node.end() > window.start)
            else {
                return Ok(());
            };
            let address = gap.address.max(window.start & !(want.page_size - 1));
            let needed = gap.end().min(window.end).next_multiple_of(want.page_size) - address;
            let most =
                (gap.end() - address).min(needed.saturating_add(self.overhang_bytes(want, fit)));

            self.heap.mappings.ensure_room(1, "chunks")?;
            // Two cuts where a chunk leaves, and two where it lands.
            self.heap.layout.secure_nodes(4)?;
            let chunk = self.find_chunk(needed, most, &window, want, &mut source)?;
            self.map(address, chunk)?;
            let word = Word::free(gap.word.zone(), Mark::new(want.timeline, 0));
            let mut links = self.heap.layout.links();
            let id = links.isolate(anchor, address, address + chunk.size);
            links.vacate(id, word);
        }
    }

    /// The usual size of a chunk. Large chunks save driver calls, but a block
    /// that ends inside one strands the rest, so they are small beside the heap.
    fn chunk_bytes(&self, want: &Want) -> u64 {
        let heap_bytes = self.supply.held_bytes().saturating_add(want.size);
        let bytes = (self.ceiling_bytes() / 512)
            .min(heap_bytes / 64)
            .min(32 * MIB);
        if want.zone == Zone::Small {
            want.page_size
        } else {
            power_of_two_below(bytes).max(want.page_size)
        }
    }

    /// How far a chunk may reach past the block that it is mapped for.
    fn overhang_bytes(&self, want: &Want, fit: Fit) -> u64 {
        if fit == Fit::Exact {
            0
        } else {
            self.chunk_bytes(want) - want.page_size
        }
    }

    /// Gets an unmapped chunk of at most `most` bytes, towards the `needed` ones.
    /// `source` is where the last idle chunk for this window was found.
    fn find_chunk(
        &mut self,
        needed: u64,
        most: u64,
        window: &Span<u64>,
        want: &Want,
        source: &mut Option<Id>,
    ) -> Result<Chunk, Error> {
        let usual = self.chunk_bytes(want);
        let mut size = usual.min(most);
        let mut full = false;
        loop {
            if (full || size > self.slack_bytes(want))
                && let Some(idle) = self.find_idle(window, want.page_size, source)
            {
                let chunk = self.unmap(idle)?;
                if chunk.size <= most {
                    return Ok(chunk);
                }
                self.destroy(chunk)?;
                full = false;
                continue;
            }
            if full || size > self.slack_bytes(want) {
                size = size.min(needed);
            }
            size = size
                .min(self.spare_bytes() & !(want.page_size - 1))
                .max(want.page_size);
            match self.supply.create_chunk(size) {
                // Others use the device too, so it can be full sooner than its capacity says.
                Err(error) if error.is_out_of_memory() && !full => full = true,
                Err(error) if error.is_out_of_memory() && size > want.page_size => {
                    size = (size / 2).next_multiple_of(want.page_size);
                }
                outcome => return outcome,
            }
        }
    }

    /// An idle chunk outside `window`, from a node of about `least` bytes or more.
    fn find_idle(
        &mut self,
        window: &Span<u64>,
        least: u64,
        source: &mut Option<Id>,
    ) -> Option<Idle> {
        // The node may have changed or been reused since. Any free node will do.
        if let Some(idle) = source.and_then(|id| self.idle_in(id, window)) {
            return Some(idle);
        }
        let (heap, progress) = (&*self.heap, &mut *self.progress);
        let idle = heap
            .layout
            .vacant(least)
            .filter_map(|id| heap.idle_in(id, window, progress));
        let idle = idle.max_by_key(|idle| idle.mapping.address)?;
        *source = Some(idle.node);
        Some(idle)
    }

    fn idle_in(&mut self, id: Id, window: &Span<u64>) -> Option<Idle> {
        self.heap.idle_in(id, window, self.progress)
    }

    /// Maps a chunk, or gives it back. There must be room to list it.
    fn map(&mut self, address: u64, chunk: Chunk) -> Result<(), Error> {
        // SAFETY: the chunk is ours and unmapped, and the addresses are in a gap of a reserved range.
        if let Err(error) = unsafe { pages(self.supply)?.map(address, chunk) } {
            let _ = self.destroy(chunk);
            return Err(error);
        }
        let index = self.heap.mapping_from(address);
        self.heap
            .mappings
            .insert_at(index, Mapping { address, chunk });
        Ok(())
    }

    /// Turns an idle chunk's addresses into a gap, and gives the chunk.
    fn unmap(&mut self, Idle { mapping, node }: Idle) -> Result<Chunk, Error> {
        self.heap.layout.secure_nodes(2)?;
        // SAFETY: by P1 the chunk is mapped there, and `idle_in` found it as P2 asks.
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
    fn destroy(&mut self, chunk: Chunk) -> Result<(), Error> {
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
    fn idle_in(
        &self,
        id: Id,
        window: &Span<u64>,
        progress: &mut dyn crate::Progress,
    ) -> Option<Idle> {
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
        let &mapping = outside.find(|mapping| {
            let under = self
                .layout
                .from(id)
                .take_while(|node| node.address < mapping.end());
            under.clone().all(|node| node.word.is_free())
                && under
                    .map(|node| node.word.mark())
                    .all(|mark| mark.is_idle() || progress.is_finished(mark))
        })?;
        Some(Idle { mapping, node: id })
    }
}
