//! Fills the lowest stretch of the skyline with the first buffer, in a given order, that lies
//! within it. Cost: O(n log n) whatever the problem, which makes it the plan of last resort.
//!
//! It makes no use of gaps, nor of the room below fixed buffers.

use super::problem::{Problem, Span};
use alloc::{collections::BinaryHeap, vec, vec::Vec};
use core::cmp::Reverse;

/// After visiting this many nodes, a look-up settles for the best buffer that it has seen.
const PATIENCE: usize = 128;
const NONE: u32 = u32::MAX;

/// The steps of a pass over `count` buffers, but for its look-ups.
pub(super) fn least_steps(count: usize) -> usize {
    // A large problem is out of the caches.
    count.saturating_mul(400 + (count / 2048).min(500))
}

/// Gives each buffer's address, or `None` if one has no room, and the steps of its look-ups.
/// `order` starts with the fixed buffers, which each go in the first bank that they can.
pub(super) fn pack(problem: &Problem<'_>, order: &[u32]) -> (Option<Vec<u64>>, usize) {
    let mut waiting = Waiting::new(problem, order);
    let addresses = place_all(problem, &mut waiting);
    (addresses, waiting.visits.saturating_mul(12))
}

fn place_all(problem: &Problem<'_>, waiting: &mut Waiting) -> Option<Vec<u64>> {
    let lowest = problem.ids().map(|id| problem.lowest(id, 0));
    let mut addresses: Vec<u64> = lowest.collect::<Option<_>>()?;
    let fixed = |id: u32| problem.buffer(id).offset.map(|_| addresses[id as usize]);
    if problem.bank_count() > 1 && problem.clash(|id| Some((0, fixed(id)?))).is_some() {
        return None;
    }
    let ends = problem
        .ids()
        .filter_map(|id| Some(fixed(id)? + problem.buffer(id).size));
    let ground = ends.max().unwrap_or(0);
    let mut skyline = Skyline::new(problem.moments.len() as u32, ground);
    while let Some((span, height)) = skyline.take_lowest() {
        let Some(id) = waiting.take_first_within(span) else {
            skyline.raise(span);
            continue;
        };
        let (address, taken) = (problem.lowest(id, height)?, problem.span(id));
        addresses[id as usize] = address;
        let size = problem.buffer(id).size.next_multiple_of(problem.granule);
        skyline.set(span.from, taken.from, height);
        skyline.set(taken.from, taken.to, address + size);
        skyline.set(taken.to, span.to, height);
    }
    Some(addresses)
}

/// Level stretches that tile the sections.
struct Skyline {
    /// At a stretch's first section: its height and its end. Elsewhere the end is `NONE`.
    stretches: Vec<(u64, u32)>,
    /// At a stretch's end: its first section.
    starts: Vec<u32>,
    /// Every stretch, and some that are no more.
    lowest: BinaryHeap<Reverse<(u64, u32)>>,
}

impl Skyline {
    fn new(sections: u32, ground: u64) -> Self {
        let mut skyline = Self {
            stretches: vec![(0, NONE); sections as usize],
            starts: vec![NONE; sections as usize + 1],
            lowest: BinaryHeap::new(),
        };
        skyline.set(0, sections, ground);
        skyline
    }

    fn set(&mut self, from: u32, to: u32, height: u64) {
        if from < to {
            self.stretches[from as usize] = (height, to);
            self.starts[to as usize] = from;
            self.lowest.push(Reverse((height, from)));
        }
    }

    /// The earliest of the lowest stretches, joined with those of its height that follow it.
    fn take_lowest(&mut self) -> Option<(Span, u64)> {
        loop {
            let Reverse((height, from)) = self.lowest.pop()?;
            let mut to = from;
            while let Some((level, end)) = self.stretches.get_mut(to as usize)
                && (*level == height && *end != NONE)
            {
                to = core::mem::replace(end, NONE);
            }
            if from < to {
                return Some((Span { from, to }, height));
            }
        }
    }

    /// Gives up the room between a stretch and the lower of its neighbours.
    fn raise(&mut self, Span { from, to }: Span) {
        let neighbours = [self.starts[from as usize], to].into_iter();
        let heights = neighbours.filter_map(|start| self.stretches.get(start as usize));
        if let Some(height) = heights.map(|stretch| stretch.0).min() {
            self.set(from, to, height);
        }
    }
}

/// The buffers not yet placed, sorted by span, as the leaves of a binary tree.
struct Waiting {
    /// Each leaf's span and id.
    leaves: Vec<(Span, u32)>,
    /// For each section, the first leaf that starts in it or later.
    first_leaves: Vec<u32>,
    /// The earliest end and the first turn under each node. The root is at 1.
    nodes: Vec<(u32, u32)>,
    stack: Vec<usize>,
    visits: usize,
}

impl Waiting {
    fn new(problem: &Problem<'_>, order: &[u32]) -> Self {
        let is_free = |id| problem.buffer(id).offset.is_none() && problem.span(id).len() > 0;
        let turns = order.iter().zip(0u32..).filter(|(id, _)| is_free(**id));
        let mut leaves: Vec<_> = turns.map(|(&id, turn)| (problem.span(id), turn)).collect();
        leaves.sort_unstable();
        let mut nodes = vec![(NONE, NONE); 2 * leaves.len()];
        let mut first_leaves = Vec::new();
        for (index, (span, turn)) in leaves.iter_mut().enumerate() {
            let leaf = nodes.len() / 2 + index;
            nodes[leaf] = (span.to, *turn);
            *turn = order[*turn as usize];
            first_leaves.resize(span.from as usize + 1, index as u32);
        }
        first_leaves.resize(problem.moments.len() + 1, leaves.len() as u32);
        let mut waiting = Self {
            leaves,
            first_leaves,
            nodes,
            stack: Vec::new(),
            visits: 0,
        };
        for node in (1..waiting.leaves.len()).rev() {
            waiting.refresh(node);
        }
        waiting
    }

    fn refresh(&mut self, node: usize) {
        let (left, right) = (self.nodes[2 * node], self.nodes[2 * node + 1]);
        self.nodes[node] = (left.0.min(right.0), left.1.min(right.1));
    }

    fn take_first_within(&mut self, span: Span) -> Option<u32> {
        let count = self.leaves.len();
        let leaf = |section: u32| count + self.first_leaves[section as usize] as usize;
        self.stack.clear();
        (self.stack).extend(super::tree::cover(leaf(span.from)..leaf(span.to)));
        let (mut found, mut found_turn, mut visits) = (None, NONE, 0);
        while let Some(node) = self.stack.pop()
            && (found.is_none() || visits < PATIENCE)
        {
            visits += 1;
            let (end, turn) = self.nodes[node];
            if end > span.to || turn >= found_turn {
                continue;
            }
            if node >= count {
                (found, found_turn) = (Some(node), turn);
            } else {
                let better = 2 * node + usize::from(self.nodes[2 * node].1 != turn);
                self.stack.extend([better ^ 1, better]);
            }
        }
        self.visits += visits;
        let leaf = found?;
        self.nodes[leaf] = (NONE, NONE);
        (1..=leaf.ilog2()).for_each(|level| self.refresh(leaf >> level));
        Some(self.leaves[leaf - count].1)
    }
}
