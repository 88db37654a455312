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
use super::search::{Effort, Want};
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
        let mut most = (self.ceiling_bytes().min(Policy::LARGEST_PLANNED_HEAP) * spread)
            .min(hint.unwrap_or(u64::MAX));
        let (address, size) = loop {
            if self.heap().addresses_are_scarce {
                most = most.min(self.held_bytes().max(Policy::MODEST_RESERVATION));
            }
            let size = (most & !(want.page_size - 1)).max(least);
            match self.call_pages(|pages| pages.reserve(size)) {
                Err(error) if error.is_out_of_memory() && size > least => {
                    self.heap_mut().addresses_are_scarce = true;
                    most = size / 4;
                }
                outcome => break (outcome?, size),
            }
        };
        let heap = self.heap_mut();
        let sentinel = heap.layout.add_range(address, size, Word::gap(want.zone));
        if want.zone == Zone::Main {
            heap.first_grower.get_or_insert(want.timeline);
        }
        let segment = None;
        (heap.ranges).insert_at(heap.ranges.len(), Range { sentinel, segment });
        Ok(sentinel)
    }

    /// An idle chunk outside the site, from a node of about `least` bytes or more. A brief search
    /// tries only each timeline's smallest and largest holes.
    /// `source` is the node where the last one was found.
    pub(super) fn find_idle(
        &mut self,
        least: u64,
        effort: Effort,
        source: &mut Option<Id>,
    ) -> Option<Idle> {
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
            let (smallest, largest) = match effort {
                _ if self.is_hasty => (0, 0),
                Effort::Brief => (Policy::IDLE_SEEDS, Policy::IDLE_SEEDS),
                Effort::Thorough => (usize::MAX, 0),
            };
            let is_smaller = |id: &Id| layout.node(*id).size < bound;
            let smallest = layout
                .upwards(group, least)
                .take_while(is_smaller)
                .take(smallest);
            let largest = layout.downwards(group, u64::MAX).take(largest);
            let newest = self
                .is_hasty
                .then(|| layout.newest(group, least, Policy::NEWEST_SEEDS));
            let mut smaller = smallest
                .chain(newest.into_iter().flatten().take_while(is_smaller))
                .chain(largest.filter(|id| is_smaller(id) && layout.node(*id).size >= least));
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

    /// Secures the bookkeeping to list `count` chunks, before the last of them is made.
    pub(super) fn secure_room_for_chunks(&mut self, count: usize) -> Result<(), Error> {
        self.heap_mut().mappings.ensure_room(count, "chunks")?;
        self.heap_mut().layout.secure_nodes(2)
    }

    /// Turns part of a gap in the site into free memory, with `chunks` side by side.
    /// Those that it can't map it gives back. Room for them must have been secured.
    pub(super) fn map(
        &mut self,
        mut address: u64,
        mut chunks: &[Chunk],
        zone: Zone,
    ) -> Result<(), Error> {
        while !chunks.is_empty() {
            // SAFETY: the chunks are ours and unmapped, and the addresses are in a gap of a reserved range.
            let map = |pages: &dyn Pages| unsafe { pages.map_row(address, chunks) };
            let secured = self.heap_mut().layout.secure_nodes(2);
            let count = secured.and_then(|()| self.call_pages(map));
            let count = count.inspect_err(|_| self.destroy_all(chunks))?;
            let (Site { anchor, want, .. }, start) = (self.site().clone(), address);
            let heap = self.heap_mut();
            for &chunk in &chunks[..count] {
                (heap.mappings).insert_at(heap.mapping_from(address), Mapping { address, chunk });
                address += chunk.size;
            }
            let mut links = heap.layout.links();
            let id = links.isolate(anchor, start, address);
            links.vacate(id, Word::free(zone, Mark::new(want.timeline, 0)));
            chunks = &chunks[count..];
        }
        Ok(())
    }

    /// For a call that has failed already. What the backend won't take back stays loose.
    pub(super) fn destroy_all(&mut self, chunks: &[Chunk]) {
        for &chunk in chunks {
            let _ = self.destroy(chunk);
        }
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
        // The count ends it even if other threads fail to give chunks back too.
        for _ in self.heap().mapping_from(LOOSE)..self.heap().mappings.len() {
            let is_loose = (self.heap().mappings.last()).is_some_and(|it| it.address == LOOSE);
            if is_loose && self.held_bytes() > target_bytes {
                self.access.take_turn(Turn::Shared)?;
                let mappings = &mut self.heap_mut().mappings;
                let chunk = mappings.remove_at(mappings.len() - 1).chunk;
                self.destroy(chunk)?;
            }
        }
        let picks = if self.is_hasty {
            usize::MAX
        } else {
            Policy::PICKED_PER_TRIM
        };
        for _ in 0..picks {
            let page_size = self
                .heap()
                .page_size(self.supply())
                .filter(|_| self.held_bytes() > target_bytes);
            let Some(idle) =
                page_size.and_then(|least| self.find_idle(least, Effort::Brief, &mut None))
            else {
                break;
            };
            self.release_idle(idle)?;
        }
        if self.is_hasty || self.held_bytes() <= target_bytes || !self.has_idle_chunk() {
            return Ok(());
        }
        // One walk, from the highest addresses down, so that what is left lies close together.
        for index in (0..self.heap().ranges.len()).rev() {
            let Some(&Range {
                sentinel,
                segment: None,
            }) = self.heap().ranges.get(index)
            else {
                continue;
            };
            let mut id = self.heap().layout.node(sentinel).before;
            while id != sentinel && self.held_bytes() > target_bytes {
                let (heap, _, progress) = self.access.parts();
                id = match heap.idle_in(id, &(0..0), progress) {
                    Some(idle) => self.release_idle(idle)?,
                    None => heap.layout.node(id).before,
                };
            }
        }
        Ok(())
    }

    /// It looks at every hole, but at no live block.
    fn has_idle_chunk(&mut self) -> bool {
        let (heap, _, progress) = self.access.parts();
        (heap.layout.vacant(0)).any(|id| heap.idle_in(id, &(0..0), progress).is_some())
    }

    /// Unmaps an idle chunk and gives it back. Gives the node before its addresses.
    fn release_idle(&mut self, idle: Idle) -> Result<Id, Error> {
        self.heap_mut().layout.secure_nodes(2)?;
        self.access.take_turn(Turn::Shared)?;
        let Mapping { address, chunk } = idle.mapping;
        let mut links = self.heap_mut().layout.links();
        let word = links.node(idle.node).word;
        let id = links.isolate(idle.node, address, idle.mapping.end());
        // The node stays set aside to the end, so that the walk can go on from it (A2).
        links.node(id).set_aside(word);
        // SAFETY: by P1 the chunk is mapped there, and `is_idle` found it as P2 asks.
        let mut outcome = self.call_pages(|pages| unsafe { pages.unmap(address, chunk) });
        if outcome.is_ok() {
            let heap = self.heap_mut();
            heap.layout
                .links()
                .node(id)
                .set_aside(Word::gap(word.zone()));
            heap.mappings.remove_at(heap.mapping_from(address));
            outcome = self.destroy(chunk);
        }
        let mut links = self.heap_mut().layout.links();
        let node = *links.node(id);
        links.vacate(id, node.usual_word());
        outcome.map(|()| node.before)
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
