//! Growth with pages: reserved addresses, and the chunks that back them.
//!
//! P1. Mappings are sorted, and cover exactly the live and free nodes of reserved ranges.
//! P2. A chunk is unmapped only when it lies wholly in free nodes whose work has finished.
//! P3. A chunk that the backend would not take back is listed as loose, and stays counted.

#![allow(unsafe_code, reason = "calls the backend's page operations")]

use super::Range;
use super::access::{HeapAccess, Site, SlowPath, Turn};
use super::node::{Id, Word, Zone};
use super::policy::Policy;
use super::search::Want;
use crate::backend::{Chunk, Pages};
use crate::storage::Table;
use crate::supply::BackendCalls;
use crate::{Error, Mark, Progress, Storage};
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

impl<A: HeapAccess> SlowPath<A> {
    /// Reserves a range for the request's zone, and gives its sentinel.
    pub(super) fn reserve(&mut self, want: &Want) -> Result<Id, Error> {
        let overflow = Error::SizeOverflow {
            requested_bytes: want.tenant.requested_bytes,
        };
        let skipped = want.align.saturating_sub(want.page_size);
        let least = want
            .size
            .checked_add(skipped)
            .and_then(|size| size.checked_next_multiple_of(want.page_size));
        let least = least.ok_or(overflow)?;
        self.heap_mut().ranges.ensure_room(1, "address ranges")?;
        self.heap_mut().layout.secure_nodes(2)?;

        let spread = match want.zone {
            Zone::Main => Policy::ADDRESS_SPREAD,
            _ => 1,
        };
        let pages = self.supply().backend().pages();
        let hint = pages.and_then(|pages| pages.reservation_hint());
        let mut size = (self.ceiling_bytes().min(Policy::LARGEST_PLANNED_HEAP) * spread)
            .min(hint.unwrap_or(u64::MAX))
            .next_multiple_of(want.page_size)
            .max(least);
        let address = loop {
            match self.call_pages(|pages| pages.reserve(size)) {
                Err(error) if error.is_out_of_memory() && size > least => {
                    size = (size / 4)
                        .next_multiple_of(want.page_size)
                        .min(size - want.page_size)
                        .max(least);
                }
                outcome => break outcome?,
            }
        };
        let heap = self.heap_mut();
        let sentinel = heap.layout.add_range(address, size, Word::gap(want.zone));
        let segment = None;
        (heap.ranges).insert_at(heap.ranges.len(), Range { sentinel, segment });
        Ok(sentinel)
    }

    /// An idle chunk outside the site, from a node of about `least` bytes or more.
    /// `source` is the node where the last one was found.
    pub(super) fn find_idle(&mut self, least: u64, source: &mut Option<Id>) -> Option<Idle> {
        let site = &self.site.as_ref().map_or(0..0, |site| site.span.clone());
        let (heap, _, progress) = self.access.parts();
        // The node may have changed or been reused since. Any free node will do.
        if let Some(idle) = source.and_then(|id| heap.idle_in(id, site, progress)) {
            return Some(idle);
        }
        // The smallest holes are the least likely to be of use where they are.
        let (layout, mut best) = (&heap.layout, None::<(u64, Idle)>);
        for group in layout.free_lists().iter().filter(|group| !group.is_empty()) {
            let bound = best.map_or(u64::MAX, |(size, _)| size);
            let mut smaller = layout
                .upwards(group, least)
                .take_while(|&id| layout.node(id).size < bound);
            if let Some(idle) = smaller.find_map(|id| heap.idle_in(id, site, progress)) {
                best = Some((layout.node(idle.node).size, idle));
            }
        }
        let (_, idle) = best?;
        *source = Some(idle.node);
        Some(idle)
    }

    /// `mapping`, which ends in the row after `anchor`, if it is idle.
    pub(super) fn idle_at(&mut self, anchor: Id, mapping: Mapping) -> Option<Idle> {
        let (heap, _, progress) = self.access.parts();
        let layout = &heap.layout;
        let mut node = layout.node(anchor).after;
        while layout.node(node).end() <= mapping.address {
            node = layout.node(node).after;
        }
        let idle =
            layout.node(node).address <= mapping.address && heap.is_idle(mapping, node, progress);
        idle.then_some(Idle { mapping, node })
    }

    /// Secures the bookkeeping to map a chunk, before it is made.
    pub(super) fn secure_room_for_chunk(&mut self) -> Result<(), Error> {
        self.heap_mut().mappings.ensure_room(1, "chunks")?;
        self.heap_mut().layout.secure_nodes(2)
    }

    /// Turns part of a gap in the site into free memory, or else gives the chunk back.
    /// Room for it must have been secured.
    pub(super) fn map(&mut self, address: u64, chunk: Chunk, zone: Zone) -> Result<(), Error> {
        let secured = self.heap_mut().layout.secure_nodes(2);
        // SAFETY: the chunk is ours and unmapped, and the addresses are in a gap of a reserved range.
        let mapped =
            secured.and_then(|()| self.call_pages(|pages| unsafe { pages.map(address, chunk) }));
        if let Err(error) = mapped {
            let _ = self.destroy(chunk);
            return Err(error);
        }
        let Site { anchor, want, .. } = *self.site();
        let heap = self.heap_mut();
        let index = heap.mapping_from(address);
        heap.mappings.insert_at(index, Mapping { address, chunk });
        let mut links = heap.layout.links();
        let id = links.isolate(anchor, address, address + chunk.size);
        links.vacate(id, Word::free(zone, Mark::new(want.timeline, 0)));
        Ok(())
    }

    /// Turns an idle chunk's addresses into a gap, and gives the chunk. It lies wholly
    /// inside the site, or wholly outside.
    pub(super) fn unmap(&mut self, Idle { mapping, node }: Idle) -> Result<Chunk, Error> {
        self.heap_mut().layout.secure_nodes(2)?;
        let Mapping { address, chunk } = mapping;
        let word = self.heap().layout.node(node).word;
        // SAFETY: by P1 the chunk is mapped there, and `is_idle` found it as P2 asks.
        let unmap =
            |this: &mut Self| this.call_pages(|pages| unsafe { pages.unmap(address, chunk) });
        if (self.site.as_ref()).is_some_and(|site| site.span.contains(&address)) {
            unmap(self)?;
            let anchor = self.site().anchor;
            let mut links = self.heap_mut().layout.links();
            let id = links.isolate(anchor, address, mapping.end());
            links.vacate(id, Word::gap(word.zone()));
        } else {
            self.guarding_site(|this| {
                let mut links = this.heap_mut().layout.links();
                let id = links.isolate(node, address, mapping.end());
                links.node(id).set_aside(word);
                let unmapped = unmap(this);
                let word = unmapped.map_or(word, |()| Word::gap(word.zone()));
                this.heap_mut().layout.links().vacate(id, word);
                unmapped
            })?;
        }
        let heap = self.heap_mut();
        heap.mappings.remove_at(heap.mapping_from(address));
        Ok(chunk)
    }

    /// Gives an unmapped chunk back, or keeps it loose. There must be room to list it.
    pub(super) fn destroy(&mut self, chunk: Chunk) -> Result<(), Error> {
        self.destroy_chunk(chunk).inspect_err(|_| {
            let (mappings, address) = (&mut self.heap_mut().mappings, LOOSE);
            mappings.insert_at(mappings.len(), Mapping { address, chunk });
        })?;
        self.note_given_back(chunk.size);
        Ok(())
    }

    /// Gives back loose and idle chunks until at most `target_bytes` are held.
    pub(super) fn release_chunks(&mut self, target_bytes: u64) -> Result<(), Error> {
        let Some(page_size) = self.heap().page_size(self.supply()) else {
            return Ok(());
        };
        let mut source = None;
        // The count ends it even if other threads grow the heap as fast as this shrinks it.
        for _ in 0..self.heap().mappings.len() {
            if self.supply().held_bytes() <= target_bytes {
                break;
            }
            let chunk = if (self.heap().mappings.last()).is_some_and(|it| it.address == LOOSE) {
                self.access.take_turn(Turn::Shared)?;
                let mappings = &mut self.heap_mut().mappings;
                mappings.remove_at(mappings.len() - 1).chunk
            } else {
                // Small nodes are many, and a chunk seldom starts in one.
                let idle = self.find_idle(page_size, &mut source);
                let Some(idle) = idle.or_else(|| self.find_idle(0, &mut source)) else {
                    break;
                };
                self.unmap(idle)?
            };
            self.destroy(chunk)?;
        }
        Ok(())
    }

    pub(super) fn release_all_pages(&mut self) {
        let mut all_unmapped = true;
        for index in 0..self.heap().mappings.len() {
            let Mapping { address, chunk } = self.heap().mappings[index];
            // SAFETY: by P1 the chunk is mapped there, and a pool's work ends before its drop.
            let unmap = |pages: &dyn Pages| unsafe { pages.unmap(address, chunk) };
            if address == LOOSE || self.call_pages(unmap).is_ok() {
                let _ = self.destroy_chunk(chunk);
            } else {
                all_unmapped = false;
            }
        }
        self.heap_mut().mappings.truncate_to(0);
        for index in 0..self.heap().ranges.len() {
            let Range { sentinel, segment } = self.heap().ranges[index];
            let whole = *self.heap().layout.node(sentinel);
            if all_unmapped && segment.is_none() {
                // SAFETY: a sentinel spans one whole reservation, and every chunk was unmapped above.
                let _ =
                    self.call_pages(|pages| unsafe { pages.unreserve(whole.address, whole.size) });
            }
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
