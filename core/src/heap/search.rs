//! The slow path's search for a place: a window over neighbouring vacant nodes,
//! whatever their timelines and whether or not they are backed.

use super::layout::{Layout, Tenant};
use super::links::SLOW_PATH_LISTS;
use super::node::{Id, Word, Zone};
use super::policy::Policy;
use crate::reuse::align_up;
use crate::{Block, Error, Mark, Progress, Storage, Timeline};

/// A checked request.
#[derive(Clone, Copy)]
pub(super) struct Want {
    pub size: u64,
    pub align: u64,
    pub zone: Zone,
    pub timeline: Timeline,
    pub tenant: Tenant,
    /// What gaps are backed in multiples of.
    pub page_size: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effort {
    /// Bounded, and in the request's own zone.
    Brief,
    /// Finds a window if any zone has one, in time linear in the vacant nodes.
    Thorough,
}

/// A place for a request.
#[derive(Clone, Copy)]
pub(super) struct Window {
    /// Its first node, until the layout changes.
    pub first: Id,
    pub start: u64,
    /// The backing that it lacks, in whole pages.
    pub missing_bytes: u64,
    /// Breaks ties: lower is better.
    rank: u64,
}

impl Window {
    /// At `start`, in a gap that is node `first`.
    pub fn unbacked(first: Id, start: u64, want: &Want) -> Self {
        Self {
            first,
            start,
            missing_bytes: want.size,
            rank: 0,
        }
    }
}

/// The windows that lack the least backing.
#[derive(Default)]
pub(super) struct Found {
    /// Of those that the timeline can use as they are.
    pub ready: Option<Window>,
    /// Of those that it can use once it has been made to wait for another.
    pub after_wait: Option<Window>,
}

impl Found {
    fn offer(&mut self, window: Window, waits: bool) {
        let best = if waits {
            &mut self.after_wait
        } else {
            &mut self.ready
        };
        if best.is_none_or(|best| {
            (window.missing_bytes, window.rank) < (best.missing_bytes, best.rank)
        }) {
            *best = Some(window);
        }
    }

    /// The window that lacks the least, waiting only if that saves backing.
    pub fn cheapest(&self) -> Option<Window> {
        self.ready
            .into_iter()
            .chain(self.after_wait)
            .min_by_key(|window| window.missing_bytes)
    }

    /// A window that lacks nothing.
    pub fn backed(&self) -> Option<Window> {
        self.cheapest().filter(|window| window.missing_bytes == 0)
    }
}

/// Whether `timeline` can use a vacant node with no wait.
pub(super) fn is_ready(word: Word, timeline: Timeline, progress: &mut dyn Progress) -> bool {
    let mark = word.mark();
    mark.admits(timeline) || progress.is_finished(mark)
}

impl<S: Storage> Layout<S> {
    pub fn search(&self, want: &Want, effort: Effort, progress: &mut dyn Progress) -> Found {
        let mut found = Found::default();
        match effort {
            Effort::Brief => self.search_briefly(want, progress, &mut found),
            Effort::Thorough => self.search_thoroughly(want, progress, &mut found),
        }
        found
    }

    /// The smallest of the holes that other timelines' fast paths would choose and
    /// have finished with. It costs a few instructions for each timeline.
    pub fn finished_hole(&self, want: &Want, progress: &mut dyn Progress) -> Option<Window> {
        let mut best = None::<Window>;
        for timeline in (0..self.free_lists().len() / 4).filter_map(Timeline::new) {
            let Some(first) = self.peek(want.zone, timeline, want.size) else {
                continue;
            };
            let hole = self.node(first);
            if best.is_none_or(|best| hole.size < best.rank)
                && hole.address & (want.align - 1) == 0
                && is_ready(hole.word, want.timeline, progress)
            {
                best = Some(Window {
                    first,
                    start: hole.address,
                    missing_bytes: 0,
                    rank: hole.size,
                });
            }
        }
        best
    }

    fn search_briefly(&self, want: &Want, progress: &mut dyn Progress, found: &mut Found) {
        let free_lists = || {
            let free_lists = self.free_lists().iter().enumerate();
            free_lists.filter(|(index, group)| {
                (index % 4 == want.zone as usize || *index == SLOW_PATH_LISTS) && !group.is_empty()
            })
        };
        let in_zone = |id: &Id| self.node(*id).word.zone() == want.zone;
        for (_, group) in free_lists() {
            for seed in self
                .upwards(group, want.size)
                .filter(in_zone)
                .take(Policy::LARGE_SEEDS)
            {
                self.try_around(seed, want, progress, found);
            }
        }
        if found.ready.is_some_and(|window| window.missing_bytes == 0) {
            return;
        }
        for (_, group) in free_lists() {
            for seed in self
                .downwards(group, want.size)
                .filter(in_zone)
                .take(Policy::SMALL_SEEDS)
            {
                self.try_around(seed, want, progress, found);
            }
        }
    }

    /// Tries the start of every row of vacant nodes, and of every row of backed
    /// or of usable nodes within one.
    fn search_thoroughly(&self, want: &Want, progress: &mut dyn Progress, found: &mut Found) {
        for id in self.vacant(0) {
            let node = self.node(id);
            let before = self.node(node.before).word;
            if !before.is_free() || !is_ready(before, want.timeline, progress) {
                self.try_from(id, node.address, node.size, want, progress, found);
            }
        }
    }

    /// Tries the window that starts with `seed` and, if that spills over, the one that ends with it.
    fn try_around(&self, seed: Id, want: &Want, progress: &mut dyn Progress, found: &mut Found) {
        let node = self.node(seed);
        self.try_from(seed, node.address, node.size, want, progress, found);
        let Some(start) = node
            .end()
            .checked_sub(want.size)
            .map(|start| start & !(want.align - 1))
        else {
            return;
        };
        let mut first = seed;
        while self.node(first).address > start {
            first = self.node(first).before;
            if !self.node(first).word.is_vacant() {
                return;
            }
        }
        if first != seed {
            self.try_from(first, start, node.size, want, progress, found);
        }
    }

    /// Offers the window at the first aligned address from `from`, which is in node `first`.
    pub fn try_from(
        &self,
        mut first: Id,
        from: u64,
        rank: u64,
        want: &Want,
        progress: &mut dyn Progress,
        found: &mut Found,
    ) {
        let Some(start) = align_up(from, want.align) else {
            return;
        };
        let Some(end) = start.checked_add(want.size) else {
            return;
        };
        let (mut missing_bytes, mut waits) = (0, false);
        for node in self.from(first) {
            if !node.word.is_vacant() || (node.word.zone() == Zone::Own) != (want.zone == Zone::Own)
            {
                return;
            }
            if node.end() <= start {
                first = node.after;
                continue;
            }
            if node.word.is_gap() {
                let (low, high) = (node.address.max(start), node.end().min(end));
                missing_bytes +=
                    high.next_multiple_of(want.page_size) - (low & !(want.page_size - 1));
            } else if !is_ready(node.word, want.timeline, progress) {
                if !progress.can_order_after(node.word.mark()) {
                    return;
                }
                waits = true;
            }
            if node.end() >= end {
                return found.offer(
                    Window {
                        first,
                        start,
                        missing_bytes,
                        rank,
                    },
                    waits,
                );
            }
        }
    }

    /// Hands out the backed window at `start`, which begins at or after node `from`.
    pub fn claim(
        &mut self,
        from: Id,
        start: u64,
        want: &Want,
        progress: &mut dyn Progress,
    ) -> Result<Block, Error> {
        let slot = self.isolate_for(from, start, start + want.size, want.timeline, progress)?;
        Ok(self.hand_out(slot, want.tenant))
    }

    /// Makes the free addresses `start..end` one unlisted node that `timeline` can use.
    pub fn isolate_for(
        &mut self,
        from: Id,
        start: u64,
        end: u64,
        timeline: Timeline,
        progress: &mut dyn Progress,
    ) -> Result<Id, Error> {
        let first = if self.node(from).word.is_vacant() {
            from
        } else {
            self.node(from).after
        };
        let covered = self
            .from(first)
            .skip_while(|node| node.end() <= start)
            .take_while(|node| node.address < end);
        let cuts = covered
            .clone()
            .map(|node| usize::from(node.address < start) + usize::from(node.end() > end))
            .sum();
        for node in covered {
            if !is_ready(node.word, timeline, progress) {
                progress.order_after(node.word.mark())?;
            }
        }
        self.secure_nodes(cuts)?;
        Ok(self.links().isolate(first, start, end))
    }

    /// The mark of the largest free node whose work is unfinished.
    pub fn unfinished(&self, progress: &mut dyn Progress) -> Option<Mark> {
        let nodes = self
            .vacant(0)
            .map(|id| self.node(id))
            .filter(|node| !node.word.mark().is_over(progress));
        nodes
            .max_by_key(|node| node.size)
            .map(|node| node.word.mark())
    }

    /// Why free memory could not serve a request.
    pub fn shortage(&self, want: &Want, spare_bytes: u64) -> Error {
        let (free_bytes, largest) = self.free_bytes();
        let (requested_bytes, free_bytes) = (
            want.tenant.requested_bytes,
            free_bytes.saturating_add(spare_bytes),
        );
        if free_bytes < want.size {
            Error::DeviceFull {
                requested_bytes,
                free_bytes,
            }
        } else {
            Error::Fragmented {
                requested_bytes,
                free_bytes,
                largest_free_bytes: largest.max(spare_bytes),
            }
        }
    }
}
