//! Free ranges, by best fit. Every use is beside a system call, so trees are fast enough.
//!
//! E1. Both indexes hold the same ranges, which are not empty and never touch.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

#[derive(Default)]
pub(crate) struct Extents {
    ends_by_start: BTreeMap<u64, u64>,
    by_len_and_start: BTreeSet<(u64, u64)>,
}

impl Extents {
    /// Takes `size` bytes from the smallest, then lowest, range that has them.
    pub(crate) fn take(&mut self, size: u64, align: u64) -> Option<u64> {
        let (free, at) = self
            .by_len_and_start
            .range((size, 0)..)
            .find_map(|&(len, start)| {
                let at = start.checked_next_multiple_of(align)?;
                (at - start <= len - size).then_some((start..start + len, at))
            })?;
        self.remove(&free);
        self.insert(free.start..at);
        self.insert(at + size..free.end);
        Some(at)
    }

    /// Frees a range, and returns the free range that it is now part of.
    pub(crate) fn give(&mut self, mut range: Range<u64>) -> Range<u64> {
        if let Some((&start, &end)) = self.ends_by_start.range(..range.start).next_back()
            && end == range.start
        {
            self.remove(&(start..end));
            range.start = start;
        }
        if let Some(&end) = self.ends_by_start.get(&range.end) {
            self.remove(&(range.end..end));
            range.end = end;
        }
        self.insert(range.clone());
        range
    }

    pub(crate) fn largest(&self) -> u64 {
        self.by_len_and_start.last().map_or(0, |&(len, _)| len)
    }

    /// Forgets one whole free range.
    pub(crate) fn remove(&mut self, range: &Range<u64>) {
        self.ends_by_start.remove(&range.start);
        self.by_len_and_start
            .remove(&(range.end - range.start, range.start));
    }

    fn insert(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            self.ends_by_start.insert(range.start, range.end);
            self.by_len_and_start
                .insert((range.end - range.start, range.start));
        }
    }
}
