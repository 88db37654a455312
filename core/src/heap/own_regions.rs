//! Blocks that have a region to themselves, and the region that an address is in.
//!
//! O1. Such a region is a segment in [`Zone::Own`]. Its sentinel's unused links keep the request's note.
//! O2. Only a request with that note is given its free nodes, and only once all of them are free.

use super::Heap;
use super::access::{HeapAccess, SlowPath};
use super::layout::Layout;
use super::links::SLOW_PATH_LISTS;
use super::node::{Node, Word, Zone};
use super::policy::Policy;
use super::search::{Found, Want, Window};
use crate::backend::Region;
use crate::block::TagId;
use crate::storage::Table;
use crate::supply::BackendCalls;
use crate::{Block, Error, Mark, Progress, Request, Storage};

impl<A: HeapAccess> SlowPath<A> {
    /// Serves a request with an idle region of about its size, or else with a new one.
    pub(super) fn alloc_own(
        &mut self,
        request: &Request<'_>,
        size: u64,
        tag: TagId,
    ) -> Result<Block, Error> {
        let want = &Want {
            zone: Zone::Own,
            ..self.heap().want(request, size, tag, self.supply())
        };
        let note = request.noted().unwrap_or(0);
        let granule = self.supply().backend().granule().max(1);
        let (layout, progress) = self.layout();
        if let Some(window) = layout.idle_region(want, note, granule, progress) {
            return layout.claim(window.first, window.start, want, progress);
        }
        match (self.refuse_if_doomed(want)).and_then(|()| self.add_own_region(want, note)) {
            Err(error @ Error::NeverFits { .. }) => return Err(error),
            Err(Error::BookkeepingFull { .. }) => {}
            Err(error) if error.is_out_of_memory() => {}
            outcome => return outcome,
        }
        self.ask_for_room_alone()?;
        self.refuse_if_doomed(want)?;
        self.refuse_if_waiting()?;
        self.trim(0)?;
        (self.add_own_region(want, note)).map_err(|error| self.explain(error, want))
    }

    fn add_own_region(&mut self, want: &Want, note: u32) -> Result<Block, Error> {
        let excess = want.size.saturating_sub(self.slack_bytes(want));
        self.release_segments(self.supply().held_bytes().saturating_sub(excess))?;
        self.heap_mut().ranges.ensure_room(1, "segments")?;
        // A sentinel, the block and what the backend's rounding leaves over.
        self.heap_mut().layout.secure_nodes(3)?;
        let request = Request::new(want.size).align(want.align).on(want.timeline);
        let region = self.acquire(request.note(note))?;
        let word = Word::free(Zone::Own, Mark::new(want.timeline, region.mark.epoch()));
        let sentinel = self.heap_mut().list_segment(usize::MAX, region, word);
        let (layout, progress) = self.layout();
        let node = &mut layout.nodes[sentinel as usize];
        (node.prev, node.next) = links_for(note);
        if node.size < want.size {
            // The region ends at 2^64, which a node can't.
            let requested_bytes = want.tenant.requested_bytes;
            return Err(Error::SizeOverflow { requested_bytes });
        }
        layout.claim(sentinel, region.address, want, progress)
    }
}

/// O1. A sentinel that is made anew, for a region that the backend would not take back, matches no note.
fn links_for(note: u32) -> (u32, u32) {
    (note, 1)
}

impl<S: Storage> Layout<S> {
    /// The note of the region that `node` starts (O1).
    #[cfg(feature = "alloc")]
    pub fn note_of(&self, node: &Node) -> Option<u32> {
        let sentinel = self.node(node.before);
        (sentinel.word == Word::INERT).then_some(sentinel.prev)
    }

    /// The smallest idle region that a request could have now, without wasting much (O2).
    fn idle_region(
        &self,
        want: &Want,
        note: u32,
        granule: u64,
        progress: &mut dyn Progress,
    ) -> Option<Window> {
        let most_bytes = (want
            .size
            .saturating_add(want.size / Policy::OWN_REGION_WASTE_SHARE))
        .checked_next_multiple_of(granule)
        .unwrap_or(u64::MAX);
        let suits = |sentinel: &Node| {
            (sentinel.word, (sentinel.prev, sentinel.next)) == (Word::INERT, links_for(note))
                && (want.size..=most_bytes).contains(&sentinel.size)
                && sentinel.address.is_multiple_of(want.align)
                && self.from(sentinel.after).all(|node| node.word.is_free())
        };
        let mut found = Found::default();
        // The zone's lists are the fourth of each timeline's, and the first of those has gaps too.
        for lists in self.free_lists().iter().skip(SLOW_PATH_LISTS).step_by(4) {
            for id in self
                .upwards(lists, want.size)
                .take(Policy::OWN_REGION_SEEDS)
            {
                let sentinel = self.node(self.node(id).before);
                if suits(sentinel) {
                    self.try_from(
                        id,
                        sentinel.address,
                        sentinel.size,
                        want,
                        progress,
                        &mut found,
                    );
                }
            }
        }
        found.ready
    }
}

impl<S: Storage> Heap<S> {
    /// Whether every block has [a region to itself](Request::own_region), for an interface
    /// whose buffers can't be parts of one another. Then the heap uses no pages.
    #[must_use]
    pub const fn own_regions(mut self, yes: bool) -> Self {
        self.policy.own_regions = yes;
        self
    }

    pub(crate) fn region_of(&self, address: u64) -> Option<Region> {
        let mut regions = self.ranges.iter().rev().filter_map(|range| range.segment);
        regions.find(|region| address.wrapping_sub(region.address) < region.size)
    }
}
