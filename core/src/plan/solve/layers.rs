//! A first plan in O(n log n), however many buffers are live at once.
//!
//! The lowest level stretch of the skyline takes the earliest buffer that lies within it, or
//! else rises to its lower neighbour. Gaps are not used, and all goes above the fixed buffers.

use super::model::{Model, Span};
use alloc::{collections::BinaryHeap, vec, vec::Vec};
use core::cmp::Reverse;

/// The address of each item, in one bank with no end.
pub(super) fn plan(model: &Model<'_>) -> Vec<u64> {
    let items = &model.items;
    let mut addresses: Vec<u64> = (items.iter().map(|it| it.buffer.offset.unwrap_or(0))).collect();
    let fixed = items.iter().filter_map(|it| Some(it.buffer.offset? + it.size));
    let mut skyline = Skyline::new(model.loads.len(), fixed.max().unwrap_or(0));
    let mut waiting = Waiting::new(model);
    while let Some((span, height)) = skyline.take_lowest() {
        let mut from = span.first;
        while let Some(index) = waiting.take_within(Span { first: from, ..span }) {
            let item = &items[index];
            addresses[index] = height.next_multiple_of(item.buffer.align);
            let end = item.span.first;
            skyline.set(Span { first: from, end }, height);
            skyline.set(item.span, addresses[index] + item.size);
            from = item.span.end;
        }
        let rest = Span { first: from, ..span };
        match rest == span {
            true => skyline.set(span, skyline.lower_neighbour(span)),
            false => skyline.set(rest, height),
        }
    }
    addresses
}

/// Level stretches that tile the sections. Each is noted in its first and last section.
struct Skyline {
    stretches: Vec<(Span, u64)>,
    lowest: BinaryHeap<Reverse<(u64, u32)>>,
}

impl Skyline {
    /// The height of a stretch that is being filled, or has nothing left to take.
    const TAKEN: u64 = u64::MAX;

    fn new(sections: usize, height: u64) -> Self {
        let mut skyline = Self {
            stretches: vec![(Span::default(), Self::TAKEN); sections],
            lowest: BinaryHeap::new(),
        };
        skyline.set(Span::new(0..sections), height);
        skyline
    }

    fn set(&mut self, span: Span, height: u64) {
        if span.len() > 0 && height != Self::TAKEN {
            self.stretches[span.first as usize] = (span, height);
            self.stretches[span.end as usize - 1] = (span, height);
            self.lowest.push(Reverse((height, span.first)));
        }
    }

    /// Takes out the first of the lowest stretches, with those after it that are level with it.
    fn take_lowest(&mut self) -> Option<(Span, u64)> {
        let Reverse((height, first)) = self.lowest.pop()?;
        let mut span = self.stretches[first as usize].0;
        while self.lowest.peek() == Some(&Reverse((height, span.end))) {
            self.lowest.pop();
            span.end = self.stretches[span.end as usize].0.end;
        }
        Some((span, height))
    }

    fn lower_neighbour(&self, span: Span) -> u64 {
        let beside = [(span.first as usize).wrapping_sub(1), span.end as usize];
        let heights = beside.map(|at| self.stretches.get(at).map_or(Self::TAKEN, |it| it.1));
        heights[0].min(heights[1])
    }
}

/// The items that have no address yet, by first section and then longest first.
struct Waiting {
    order: Vec<u32>,
    /// Where in `order` each section's items begin.
    starts: Vec<u32>,
    /// A binary tree over `order`: the earliest end under each node.
    ends: Vec<u32>,
}

impl Waiting {
    fn new(model: &Model<'_>) -> Self {
        let (order, starts) = model.by_start(|item| item.buffer.offset.is_none());
        let leaves = (order.len() + 1).next_power_of_two();
        let mut ends = vec![u32::MAX; 2 * leaves];
        for (end, &index) in ends[leaves..].iter_mut().zip(&order) {
            *end = model.items[index as usize].span.end;
        }
        for node in (1..leaves).rev() {
            ends[node] = ends[2 * node].min(ends[2 * node + 1]);
        }
        Self { order, starts, ends }
    }

    fn take_within(&mut self, span: Span) -> Option<usize> {
        let leaves = self.ends.len() / 2;
        let mut node = leaves + self.starts[span.first as usize] as usize;
        let beyond = leaves + self.starts[span.end as usize] as usize;
        let mut height = 0;
        while self.ends[node] > span.end {
            let climbed = (node + 1).trailing_zeros();
            (node, height) = ((node + 1) >> climbed, height + climbed);
            if node == 1 || node << height >= beyond {
                return None;
            }
        }
        while node < leaves {
            node = 2 * node + usize::from(self.ends[2 * node] > span.end);
        }
        let index = self.order[node - leaves];
        self.ends[node] = u32::MAX;
        while node > 1 {
            node /= 2;
            self.ends[node] = self.ends[2 * node].min(self.ends[2 * node + 1]);
        }
        Some(index as usize)
    }
}
