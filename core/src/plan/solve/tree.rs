//! Binary trees in an array: the root is at 1, and the children of `n` are at `2n` and `2n + 1`.

use core::ops::Range;

/// The fewest nodes whose leaves are exactly `leaves`.
#[inline]
pub(super) fn cover(mut leaves: Range<usize>) -> impl Iterator<Item = usize> {
    core::iter::from_fn(move || {
        while !leaves.is_empty() {
            if leaves.start % 2 == 1 {
                return leaves.next();
            } else if leaves.end % 2 == 1 {
                return leaves.next_back();
            }
            leaves = leaves.start / 2..leaves.end / 2;
        }
        None
    })
}

/// The nodes up to level `top` that have leaves both in `leaves` and outside. A leaf's level is 0.
#[inline]
pub(super) fn straddling(leaves: Range<usize>, top: u32, mut visit: impl FnMut(usize)) {
    let Range { start, end } = leaves;
    for level in 1 + start.trailing_zeros().min(end.trailing_zeros())..=top {
        let cuts = |edge: usize| edge.trailing_zeros() < level;
        if cuts(start) {
            visit(start >> level);
        }
        if cuts(end) && !(cuts(start) && start >> level == end >> level) {
            visit(end >> level);
        }
    }
}
