//! Growth without pages: plain regions, each given back once it is empty.

use super::Range;
use super::ladder::{Fit, Ladder};
use super::node::{Word, Zone};
use super::search::Want;
use crate::reuse::{release_at_drop, try_release};
use crate::storage::Table;
use crate::{Block, Error, Mark, Request, Storage};

impl<S: Storage> Ladder<'_, S> {
    /// Serves a request from the start of a new segment.
    pub fn add_segment(&mut self, want: &Want, fit: Fit) -> Result<Block, Error> {
        let slack = self.slack_bytes(want);
        if want.size > slack || self.heap.ranges.ensure_room(1, "segments").is_err() {
            self.release_segments(
                self.supply
                    .held_bytes()
                    .saturating_sub(want.size.saturating_sub(slack).max(1)),
            )?;
        }
        self.heap.ranges.ensure_room(1, "segments")?;
        // A fence, the block and what is left over.
        self.heap.layout.secure_nodes(3)?;

        let granule = self.heap.layout.granule();
        let size = if fit == Fit::Roomy {
            self.roomy_size(want) & !(granule - 1)
        } else {
            want.size
        };
        let region = self
            .supply
            .acquire(Request::new(size).align(want.align).on(want.timeline))?;
        let word = Word::free(want.zone, Mark::new(want.timeline, region.mark.epoch()));
        let usable = region.size.min(u64::MAX - region.address) & !(granule - 1);
        let fence = self.heap.layout.add_range(region.address, usable, word);
        let index = self.heap.ranges.len();
        self.heap.ranges.insert_at(
            index,
            Range {
                fence,
                segment: Some(region),
            },
        );
        if usable < want.size {
            // The segment ends at 2^64, which a node can't.
            return Err(Error::SizeOverflow {
                requested_bytes: want.tenant.requested_bytes,
            });
        }
        self.heap
            .layout
            .claim(fence, region.address, want, self.progress)
    }

    /// Blocks that are small beside the heap share a segment; others get their own.
    fn roomy_size(&self, want: &Want) -> u64 {
        let shared = match want.zone {
            Zone::Small => self.heap.segment_bytes,
            Zone::Main | Zone::LongLived => {
                self.heap.segment_bytes.max(self.supply.held_bytes() / 64)
            }
        };
        let granularity = self.supply.backend().granule().max(1);
        let affordable = shared.min(self.spare_bytes()) / granularity * granularity;
        if want.size <= affordable / 2 {
            affordable
        } else {
            want.size
        }
    }

    /// Gives back empty segments, newest first, until at most `target_bytes` are held.
    pub fn release_segments(&mut self, target_bytes: u64) -> Result<(), Error> {
        for index in (0..self.heap.ranges.len()).rev() {
            if self.supply.held_bytes() <= target_bytes {
                break;
            }
            let range = self.heap.ranges[index];
            if let Some(region) = range.segment
                && let Some(mark) = self.parting_mark(range)
            {
                try_release(self.supply, region, mark, || {
                    self.heap.layout.remove_range(range.fence);
                    self.heap.ranges.remove_at(index);
                })?;
            }
        }
        Ok(())
    }

    /// The mark to give a segment back with, if it is empty and one mark covers its work.
    fn parting_mark(&mut self, range: Range) -> Option<Mark> {
        let layout = &self.heap.layout;
        let nodes = layout.from(layout.node(range.fence).after);
        if !nodes.clone().all(|node| node.word.is_free()) {
            return None;
        }
        Mark::join_all(nodes.map(|node| node.word.mark().settled(self.progress)))
    }

    pub fn release_all_segments(&mut self) {
        for index in 0..self.heap.ranges.len() {
            let range = self.heap.ranges[index];
            if let Some(region) = range.segment {
                let layout = &self.heap.layout;
                let free = layout
                    .from(layout.node(range.fence).after)
                    .filter(|node| node.word.is_free());
                release_at_drop(
                    self.supply,
                    region,
                    Mark::join_all(free.map(|node| node.word.mark())),
                );
            }
            self.heap.layout.remove_range(range.fence);
        }
        self.heap.ranges.truncate_to(0);
    }
}
