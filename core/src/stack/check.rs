//! Walks a stack's region, and checks its invariants.

use super::{Shadow, Stack};
use crate::block::TagId;
use crate::{BlockInfo, Corruption, Mark, Storage};

impl<S: Storage> Stack<S> {
    pub(super) fn walk_region(&self, visit: &mut dyn FnMut(BlockInfo, TagId)) {
        let entries = &self.entries[..self.depth];
        let floors = entries.iter().skip(1).map(|above| above.floor);
        for (entry, end) in entries.iter().zip(floors.chain([self.top])) {
            let (address, size) = (entry.address, end - entry.address);
            if entry.stamp.is_live() {
                visit(
                    BlockInfo::live(address, size, entry.requested_bytes),
                    entry.tag,
                );
            } else {
                visit(BlockInfo::free(address, size, entry.stamp.mark()), 0);
            }
        }
        let rest = Shadow {
            end: self.end,
            mark: Mark::IDLE,
        };
        let mut start = self.top;
        for shadow in self.shadows.iter().rev().chain([&rest]) {
            if start < shadow.end {
                visit(BlockInfo::free(start, shadow.end - start, shadow.mark), 0);
            }
            start = shadow.end;
        }
    }

    pub(super) fn check_region(&self) -> Result<(), Corruption> {
        let entries = &self.entries[..self.depth];
        let blocks = entries.iter().flat_map(|entry| {
            [
                entry.floor,
                entry.address,
                entry.address + entry.requested_bytes,
            ]
        });
        let shadows = self.shadows.iter().rev().map(|shadow| shadow.end);
        let edges = [self.base]
            .into_iter()
            .chain(blocks)
            .chain([self.top])
            .chain(shadows)
            .chain([self.end]);
        Corruption::unless(edges.is_sorted(), "S1, S3: blocks and shadows are in order")?;
        Corruption::unless(
            self.top <= self.high && self.high <= self.end,
            "S1: the peak is in the region",
        )?;
        let settled = entries
            .last()
            .is_none_or(|top| top.stamp.is_live() || !top.stamp.mark().is_idle());
        let buried = entries.iter().filter(|entry| entry.stamp.is_free()).count();
        Corruption::unless(buried == self.buried, "S1: freed blocks are counted")?;
        Corruption::unless(settled, "S2: the top block is in use")
    }
}
