//! Growth without pages: plain regions, each given back once it is empty.

use super::Range;
use super::access::{HeapAccess, SlowPath, Turn};
use super::node::{Id, Word, Zone};
use super::policy::Policy;
use super::search::Want;
use super::slow_path::Fit;
use crate::backend::{Capabilities, Region};
use crate::reuse::{keeps_marks, release_at_drop};
use crate::storage::Table;
use crate::supply::BackendCalls;
use crate::{Block, Error, Mark, Request, Storage};

impl<A: HeapAccess> SlowPath<A> {
    /// Serves a request from the start of a new segment.
    pub(super) fn add_segment(&mut self, want: &Want, fit: Fit) -> Result<Block, Error> {
        self.ask_for_room()?;
        let release_waits =
            (self.supply().backend().capabilities()).contains(Capabilities::RELEASE_WAITS);
        let slack = if release_waits {
            self.spare_bytes()
        } else {
            self.slack_bytes(want)
        };
        if want.size > slack || self.heap_mut().ranges.ensure_room(1, "segments").is_err() {
            // This is no move, which would widen the slack: more idle segments seldom fit a request.
            let excess = want.size.saturating_sub(slack).max(1);
            self.release_segments(self.supply().held_bytes().saturating_sub(excess))?;
        }
        self.heap_mut().ranges.ensure_room(1, "segments")?;
        // A sentinel, the block and what is left over.
        self.heap_mut().layout.secure_nodes(3)?;

        let size = if fit == Fit::Roomy {
            self.roomy_size(want) & !(self.heap().layout.granule() - 1)
        } else {
            want.size
        };
        let region = self.acquire(Request::new(size).align(want.align).on(want.timeline))?;
        let is_whole = self.heap().ranges.is_empty() && self.spare_bytes() == 0;
        let zone = if is_whole { Zone::Main } else { want.zone };
        let word = Word::free(zone, Mark::new(want.timeline, region.mark.epoch()));
        let sentinel = self.heap_mut().list_segment(usize::MAX, region, word);
        self.judge_zones();
        let (layout, progress) = self.layout();
        if layout.node(sentinel).size < want.size {
            // The segment ends at 2^64, which a node can't.
            return Err(Error::SizeOverflow {
                requested_bytes: want.tenant.requested_bytes,
            });
        }
        layout.claim(sentinel, region.address, want, progress)
    }

    /// Blocks that are small beside the heap share a segment; others get their own.
    fn roomy_size(&self, want: &Want) -> u64 {
        let least = self.heap().policy.segment_bytes;
        let shared = match want.zone {
            Zone::Small => least,
            _ => least.max(self.supply().held_bytes() / Policy::SEGMENTS_PER_HEAP),
        };
        let granularity = self.supply().backend().granule().max(1);
        let affordable = shared.min(self.spare_bytes()) / granularity * granularity;
        if want.size <= affordable / 2 {
            affordable
        } else {
            want.size
        }
    }

    /// Gives back empty segments, newest first, until at most `target_bytes` are held.
    pub(super) fn release_segments(&mut self, target_bytes: u64) -> Result<(), Error> {
        for index in (0..self.heap().ranges.len()).rev() {
            if self.supply().held_bytes() <= target_bytes {
                break;
            }
            // Another thread may have shortened the list meanwhile.
            if let Some(&range) = self.heap().ranges.get(index)
                && let Some(region) = range.segment
                && let Some(mark) = self.parting_mark(range)
            {
                self.access.take_turn(Turn::Shared)?;
                let heap = self.heap_mut();
                let first = heap.layout.node(heap.layout.node(range.sentinel).after);
                let word = first.word.made_free(mark);
                heap.layout.remove_range(range.sentinel);
                heap.ranges.remove_at(index);
                if let Err(error) = self.release(Region { mark, ..region }) {
                    self.heap_mut().list_segment(index, region, word);
                    return Err(error);
                }
                self.note_given_back(region.size);
            }
        }
        Ok(())
    }

    /// The mark to give a segment back with, if it is empty and the backend can take its work.
    fn parting_mark(&mut self, range: Range) -> Option<Mark> {
        let (layout, progress) = self.layout();
        let nodes = layout.from(layout.node(range.sentinel).after);
        if !nodes.clone().all(|node| node.word.is_free()) {
            return None;
        }
        let mark = Mark::join_all(nodes.map(|node| node.word.mark().settled(progress)))?;
        (mark.is_idle() || keeps_marks(self.supply().backend())).then_some(mark)
    }

    pub(super) fn release_all_segments(&mut self) {
        let (heap, supply, _) = self.access.parts();
        for range in heap.ranges.iter() {
            if let Some(region) = range.segment {
                let nodes = heap.layout.from(heap.layout.node(range.sentinel).after);
                let marks = (nodes.filter(|node| node.word.is_free())).map(|node| node.word.mark());
                release_at_drop(supply, region, Mark::join_all(marks));
            }
            heap.layout.remove_range(range.sentinel);
        }
        heap.ranges.truncate_to(0);
    }
}

impl<S: Storage> super::Heap<S> {
    /// Lists a region as one free node, at `index` or else last, and gives its sentinel.
    /// There must be room for the range, and two unused nodes.
    pub(super) fn list_segment(&mut self, index: usize, region: Region, word: Word) -> Id {
        let usable = region.size.min(u64::MAX - region.address) & !(self.layout.granule() - 1);
        let sentinel = self.layout.add_range(region.address, usable, word);
        let segment = Some(region);
        (self.ranges).insert_at(index.min(self.ranges.len()), Range { sentinel, segment });
        sentinel
    }
}
