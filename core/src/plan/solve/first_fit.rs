//! Puts each buffer in turn at the lowest address that is free for its whole life.
//!
//! A tree over the sections keeps the taken addresses, merged into ranges, so that a buffer
//! looks at O(log n) lists rather than at every buffer that it meets.

use super::{
    effort::{Effort, Stop},
    problem::{Problem, Span},
    tree,
};
use alloc::{vec, vec::Vec};
use core::ops::Range;

/// A pass gives up once its lists have room for this many ranges, which is 256 MiB.
const MOST_RANGES: usize = 16 << 20;

/// Addresses from the first up to the second, in order, and not touching.
type Ranges = Vec<(u64, u64)>;

#[derive(Clone, Default)]
struct Node {
    /// Taken by pieces that have this node in their cover.
    throughout: Ranges,
    /// Taken by those, and by the pieces of the nodes below.
    at_times: Ranges,
}

pub(super) struct FirstFit<'p> {
    problem: &'p Problem<'p>,
    nodes: Vec<Node>,
    /// No piece's cover has a node above this level.
    top: u32,
    /// How many ranges the lists have room for.
    room: usize,
}

impl<'p> FirstFit<'p> {
    pub fn new(problem: &'p Problem<'p>) -> Self {
        let longest = problem.spans.iter().map(|span| span.len()).max();
        Self {
            problem,
            nodes: vec![Node::default(); 2 * problem.moments.len().next_power_of_two()],
            top: longest.unwrap_or(0).max(1).ilog2(),
            room: 0,
        }
    }

    /// Gives each buffer's address, unless one has no room under `ceiling` or the lists grow too long.
    pub fn run(
        &mut self,
        order: &[u32],
        ceiling: u64,
        effort: &mut Effort<'_>,
    ) -> Result<Option<Vec<u64>>, Stop> {
        if self.room > MOST_RANGES / 2 {
            self.nodes.fill_with(Node::default);
            self.room = 0;
        }
        for node in &mut self.nodes {
            node.throughout.clear();
            node.at_times.clear();
        }
        let (mut addresses, mut cursors) = (vec![0; order.len()], Vec::new());
        for &id in order {
            let mut steps = 0;
            let address = self.lowest_free(id, &mut cursors, &mut steps);
            let size = self.problem.buffer(id).size;
            let Some(address) = address.filter(|address| address + size <= ceiling) else {
                return Ok(None);
            };
            addresses[id as usize] = address;
            steps += self.take(id, address);
            effort.spend(steps)?;
            if self.room > MOST_RANGES {
                return Ok(None);
            }
        }
        Ok(Some(addresses))
    }

    fn leaves(&self, span: Span) -> Range<usize> {
        let first = self.nodes.len() / 2;
        first + span.from as usize..first + span.to as usize
    }

    fn list(&self, cursor: &Cursor) -> &[(u64, u64)] {
        let node = &self.nodes[cursor.node];
        match cursor.is_covered {
            true => &node.at_times,
            false => &node.throughout,
        }
    }

    fn lowest_free(&self, id: u32, cursors: &mut Vec<Cursor>, steps: &mut usize) -> Option<u64> {
        cursors.clear();
        for piece in self.problem.pieces(id) {
            let mut watch = |node, is_covered| {
                let cursor = Cursor {
                    node,
                    is_covered,
                    passed: 0,
                    clear_until: 0,
                    start: piece.start,
                    end: piece.end,
                };
                if !self.list(&cursor).is_empty() {
                    cursors.push(cursor);
                }
            };
            tree::straddling(self.leaves(piece.span), self.top, |node| watch(node, false));
            tree::cover(self.leaves(piece.span)).for_each(|node| watch(node, true));
        }
        let mut address = self.problem.lowest(id, 0)?;
        loop {
            let before = address;
            *steps += 2 * cursors.len();
            for cursor in cursors.iter_mut() {
                if address < cursor.clear_until {
                    continue;
                }
                let list = self.list(cursor);
                cursor.clear_until = u64::MAX;
                *steps += 12;
                for &(start, end) in &list[cursor.passed..] {
                    if address + cursor.end <= start {
                        cursor.clear_until = start - cursor.end + 1;
                        break;
                    }
                    address = address.max(end.saturating_sub(cursor.start));
                    cursor.passed += 1;
                    *steps += 2;
                }
            }
            if address == before {
                return Some(address);
            }
            address = self.problem.lowest(id, address)?;
        }
    }

    /// Marks a buffer's bytes as taken, and gives the steps that it took.
    fn take(&mut self, id: u32, address: u64) -> usize {
        let mut steps = 100;
        for piece in self.problem.pieces(id) {
            let leaves = self.leaves(piece.span);
            let mut add_to = |list: &mut Ranges| {
                self.room -= list.capacity();
                merge_into(list, address + piece.start, address + piece.end);
                self.room += list.capacity();
                steps += 30 + list.len() / 8;
            };
            for node in tree::cover(leaves.clone()) {
                add_to(&mut self.nodes[node].at_times);
                // Only a node with children can be straddled.
                if node < self.nodes.len() / 2 {
                    add_to(&mut self.nodes[node].throughout);
                }
            }
            tree::straddling(leaves, self.top, |node| {
                add_to(&mut self.nodes[node].at_times);
            });
        }
        steps
    }
}

/// One piece's way up through one list.
struct Cursor {
    node: usize,
    /// Whether the piece spans the whole node.
    is_covered: bool,
    passed: usize,
    /// The list has nothing in the way of addresses from the current one up to this.
    clear_until: u64,
    start: u64,
    end: u64,
}

fn merge_into(list: &mut Ranges, start: u64, end: u64) {
    let first = list.partition_point(|range| range.1 < start);
    let touching = list[first..].iter().take_while(|it| it.0 <= end).count();
    if touching == 0 {
        list.insert(first, (start, end));
        return;
    }
    let last = first + touching - 1;
    list[first] = (list[first].0.min(start), list[last].1.max(end));
    if last > first {
        list.drain(first + 1..=last);
    }
}
