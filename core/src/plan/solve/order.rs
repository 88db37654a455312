//! The orders in which buffers are tried. Each is the best on some real problems.

use super::{problem::Problem, tree};
use alloc::{vec, vec::Vec};
use core::cmp::Reverse;

/// What goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Order {
    /// The largest, and of those the longest-lived.
    Size,
    /// The largest, and of those the first given.
    SizeThenId,
    /// The largest, and of those the first to start.
    SizeThenStart,
    /// The longest-lived, in sections.
    Length,
    /// The longest-lived, in the problem's own time.
    Lifetime,
    /// Size times length.
    Area,
    /// Those whose fullest section is fullest, and of those the largest.
    Breadth,
    /// Those whose fullest section is fullest, and of those the longest-lived.
    BreadthThenLength,
    /// The first to start.
    Start,
    /// The last to end.
    End,
    /// Size times the number of buffers met.
    Conflicts,
}

impl Order {
    /// Those that win most often come first.
    pub const ALL: [Self; 11] = [
        Self::Size,
        Self::Breadth,
        Self::Area,
        Self::Start,
        Self::Lifetime,
        Self::BreadthThenLength,
        Self::Conflicts,
        Self::SizeThenId,
        Self::SizeThenStart,
        Self::End,
        Self::Length,
    ];
    /// What sorting costs, for each buffer.
    pub const STEPS: usize = 150;

    /// Every buffer, with the fixed ones first.
    pub fn of(self, problem: &Problem<'_>) -> Vec<u32> {
        let measures = match self {
            Self::Breadth | Self::BreadthThenLength => breadths(problem),
            Self::Conflicts => conflicts(problem),
            _ => Vec::new(),
        };
        let weight = |id: u32| {
            let (buffer, span) = (problem.buffer(id), problem.span(id));
            let (size, length) = (buffer.size, u64::from(span.len()));
            let earliness = u64::from(!span.from);
            match self {
                Self::Size => (size, length),
                Self::SizeThenId => (size, 0),
                Self::SizeThenStart => (size, earliness),
                Self::Length => (length, size),
                Self::Lifetime => (buffer.upper.abs_diff(buffer.lower), size),
                Self::Area => (size.saturating_mul(length), size),
                Self::Breadth => (measures[id as usize], size),
                Self::BreadthThenLength => (measures[id as usize], length),
                Self::Start => (earliness, length),
                Self::End => (span.to.into(), length),
                Self::Conflicts => (size.saturating_mul(measures[id as usize]), size),
            }
        };
        heaviest_first(problem, weight)
    }
}

/// Every buffer by falling weight, with the fixed ones first.
pub(super) fn heaviest_first<W: Ord>(
    problem: &Problem<'_>,
    mut weight: impl FnMut(u32) -> W,
) -> Vec<u32> {
    let key = |id| (problem.buffer(id).offset.is_none(), Reverse(weight(id)), id);
    let mut keys: Vec<_> = problem.ids().map(key).collect();
    keys.sort_unstable();
    keys.iter().map(|key| key.2).collect()
}

/// The load of each buffer's fullest section.
fn breadths(problem: &Problem<'_>) -> Vec<u64> {
    let count = problem.loads.len();
    let mut fullest = problem.loads.repeat(2);
    for node in (1..count).rev() {
        fullest[node] = fullest[2 * node].max(fullest[2 * node + 1]);
    }
    let breadths = problem.spans.iter().map(|span| {
        let nodes = tree::cover(count + span.from as usize..count + span.to as usize);
        nodes.map(|node| fullest[node]).max().unwrap_or(0)
    });
    breadths.collect()
}

/// How many buffers each one meets, itself included.
fn conflicts(problem: &Problem<'_>) -> Vec<u64> {
    let mut started = vec![0u64; problem.loads.len() + 1];
    let mut ended = started.clone();
    for span in problem.spans.iter().filter(|span| span.len() > 0) {
        started[span.from as usize + 1] += 1;
        ended[span.to as usize] += 1;
    }
    for section in 1..started.len() {
        started[section] += started[section - 1];
        ended[section] += ended[section - 1];
    }
    let spans = problem.spans.iter();
    (spans.map(|span| started[span.to as usize] - ended[span.from as usize])).collect()
}
