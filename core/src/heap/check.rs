//! Checks of the invariants that `layout` and `paging` state.

use super::Heap;
use super::bins::{BINS, bin_of};
use super::layout::Layout;
use super::links::SLOW_PATH_LISTS;
use super::node::{HEAD, Id, Word};
use super::paging::LOOSE;
use crate::{Corruption, Storage};

impl<S: Storage> Layout<S> {
    pub fn check(&self, sentinels: impl Iterator<Item = Id>) -> Result<(), Corruption> {
        let (mut in_rings, mut vacant) = (0, 0);
        for sentinel in sentinels {
            let (nodes, vacant_nodes) = self.check_ring(sentinel)?;
            in_rings += nodes;
            vacant += vacant_nodes;
        }
        Corruption::unless(
            self.check_lists()? == vacant,
            "L3: each vacant node is listed once",
        )?;
        let unused = core::iter::successors(Some(self.unused), |&id| Some(self.node(id).next));
        let unused = unused
            .take_while(|&id| id != 0)
            .take(self.nodes.len())
            .count();
        Corruption::unless(
            in_rings + unused == self.nodes.len().saturating_sub(1),
            "L1: every node is in a ring or unused",
        )
    }

    /// Gives the number of nodes in a ring, and of vacant ones.
    fn check_ring(&self, sentinel: Id) -> Result<(usize, usize), Corruption> {
        let range = self.node(sentinel);
        let (mut count, mut vacant, mut address, mut before) = (1, 0, range.address, sentinel);
        let mut id = range.after;
        while id != sentinel {
            let node = self.node(id);
            let tiles =
                node.address == address && node.size > 0 && node.size <= range.end() - address;
            Corruption::unless(
                tiles && node.before == before && node.word != Word::INERT,
                "L1: nodes tile their range",
            )?;
            Corruption::unless(
                (node.address | node.size).is_multiple_of(self.granule()),
                "L2: nodes are whole granules",
            )?;
            if node.word.is_vacant() {
                Corruption::unless(
                    !node.word.merges_with(self.node(before).word),
                    "L4: like neighbours are merged",
                )?;
                vacant += 1;
            }
            (count, address, before, id) = (count + 1, node.end(), id, node.after);
        }
        Corruption::unless(
            address == range.end() && range.before == before,
            "L1: nodes reach their range's end",
        )?;
        Ok((count, vacant))
    }

    /// Gives the number of listed nodes.
    fn check_lists(&self) -> Result<usize, Corruption> {
        let mut count = 0;
        for (index, group) in self.free_lists().iter().enumerate() {
            Corruption::unless(group.is_consistent(), "L3: bitmaps match their lists")?;
            for (bin, &head) in group.heads.iter().enumerate() {
                let (mut prev, mut id) = (HEAD | (index * BINS + bin) as u32, head);
                while id != 0 {
                    let node = self.node(id);
                    let in_its_lists = if index == SLOW_PATH_LISTS {
                        node.word.is_vacant()
                    } else {
                        node.word.is_free() && node.word.group() == index
                    };
                    let in_bin = bin_of(node.size, self.granule_log2) == bin;
                    Corruption::unless(
                        in_its_lists && in_bin && node.prev == prev,
                        "L3: nodes are in their own lists",
                    )?;
                    (count, prev, id) = (count + 1, id, node.next);
                }
            }
        }
        Ok(count)
    }
}

impl<S: Storage> Heap<S> {
    /// Checks everything, and gives the bytes held.
    pub(super) fn check_backing(&self) -> Result<u64, Corruption> {
        self.layout
            .check(self.ranges.iter().map(|range| range.sentinel))?;
        let mapped = &self.mappings[..self.mapping_from(LOOSE)];
        Corruption::unless(
            mapped
                .windows(2)
                .all(|pair| pair[0].end() <= pair[1].address),
            "P1: mappings are sorted",
        )?;

        let (mut in_segments, mut backed) = (0, 0);
        for range in self.ranges.iter() {
            let nodes = self.layout.from(self.layout.node(range.sentinel).after);
            if let Some(segment) = range.segment {
                Corruption::unless(
                    nodes.clone().all(|node| !node.word.is_gap()),
                    "L5: segments have no gaps",
                )?;
                in_segments += segment.size;
                continue;
            }
            for node in nodes {
                let first = mapped.partition_point(|mapping| mapping.end() <= node.address);
                let under = mapped[first..]
                    .iter()
                    .take_while(|mapping| mapping.address < node.end());
                let covered: u64 = under
                    .map(|mapping| {
                        mapping.end().min(node.end()) - mapping.address.max(node.address)
                    })
                    .sum();
                let expected = if node.usual_word().is_gap() {
                    0
                } else {
                    node.size
                };
                Corruption::unless(
                    covered == expected,
                    "P1: just the live and free nodes are backed",
                )?;
                backed += covered;
            }
        }
        let bytes = |mappings: &[super::Mapping]| {
            mappings
                .iter()
                .map(|mapping| mapping.chunk.size)
                .sum::<u64>()
        };
        Corruption::unless(bytes(mapped) == backed, "P1: every mapping is in a range")?;
        Ok(in_segments + bytes(&self.mappings))
    }
}
