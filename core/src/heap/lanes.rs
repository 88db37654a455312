//! Where a paged heap grows, when several timelines share it.
//!
//! If they all grew at one end, their blocks would alternate, and none of their holes could
//! merge until the others' work had finished. So each starts at an address of its own, and grows
//! from there. A lane is only a preference: any timeline may use any memory.

use super::access::{HeapAccess, SlowPath};
use super::layout::Layout;
use super::links::SLOW_PATH_LISTS;
use super::node::{Id, Zone};
use super::policy::Policy;
use super::search::{Found, Want, Window, is_ready};
use crate::{Progress, Storage};

impl<A: HeapAccess> SlowPath<A> {
    /// The window at the end of the timeline's lane, unless `other` lacks less than half as much.
    pub(super) fn prefer_own_lane(&mut self, other: Option<Window>, want: &Want) -> Option<Window> {
        if want.zone != Zone::Main || self.heap().fine_bytes > 0 || !self.is_paged() {
            return other;
        }
        let (heap, _, progress) = self.access.parts();
        let first = heap.first_grower.unwrap_or(want.timeline);
        // In bit-reversed order, each new lane halves the longest stretch.
        let turn = want.timeline.index().wrapping_sub(first.index()) as u64;
        let lane = turn.reverse_bits() >> (u64::BITS - Policy::LANES.ilog2());
        let layout = &heap.layout;
        let Some(gap) = layout.gaps(want).next().map(|id| layout.node(id)) else {
            return other;
        };
        let mut ranges = heap.ranges.iter().map(|it| layout.node(it.sentinel));
        let range = ranges.find(|it| (it.address..it.end()).contains(&gap.address))?;
        let start = range.address + ((range.size / Policy::LANES * lane) & !(want.page_size - 1));
        let most_missing = other.map_or(u64::MAX, |it| it.missing_bytes.saturating_mul(2));
        let own = layout.end_of_lane(start, want, progress);
        own.filter(|it| it.missing_bytes <= most_missing).or(other)
    }
}

impl<S: Storage> Layout<S> {
    /// Some of the zone's gaps that could take the whole request.
    fn gaps<'a>(&'a self, want: &'a Want) -> impl Iterator<Item = Id> + 'a {
        let lists = self.free_lists().get(SLOW_PATH_LISTS).into_iter();
        let nodes = lists
            .flat_map(|lists| self.upwards(lists, want.size))
            .take(Policy::LANE_SEEDS);
        nodes.filter(|&id| self.node(id).word.is_gap() && self.node(id).word.zone() == want.zone)
    }

    /// The window over the first such gap from `lane_start` on, and the usable holes just before it.
    fn end_of_lane(
        &self,
        lane_start: u64,
        want: &Want,
        progress: &mut dyn Progress,
    ) -> Option<Window> {
        let is_long_enough = |&id: &Id| self.node(id).end().saturating_sub(lane_start) >= want.size;
        let mut first = self
            .gaps(want)
            .filter(is_long_enough)
            .min_by_key(|&id| self.node(id).address)?;
        while self.node(first).address > lane_start {
            let before = self.node(first).before;
            let word = self.node(before).word;
            if !word.is_free() || !is_ready(word, want.timeline, progress) {
                break;
            }
            first = before;
        }
        let node = self.node(first);
        let start = if node.word.is_gap() {
            node.address.max(lane_start)
        } else {
            node.address
        };
        let mut found = Found::default();
        self.try_from(first, start, 0, want, progress, &mut found);
        found.ready
    }
}
