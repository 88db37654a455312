//! A map from disjoint ranges to values.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Range;

pub(crate) struct Spans<T> {
    /// From each start to its end and value.
    map: BTreeMap<u64, (u64, T)>,
}

impl<T: Clone> Spans<T> {
    pub(crate) const fn new() -> Self {
        Self {
            map: BTreeMap::new(),
        }
    }

    /// The parts of spans that lie in `range`, in order.
    pub(crate) fn within(&self, range: Range<u64>) -> impl Iterator<Item = (Range<u64>, &T)> {
        let before = self.map.range(..range.start).next_back();
        before
            .into_iter()
            .chain(self.map.range(range.clone()))
            .map(move |(&start, (end, value))| (start.max(range.start)..range.end.min(*end), value))
            .filter(|(part, _)| !part.is_empty())
    }

    /// Tiles `range` with its values, and `blank` where it has none.
    pub(crate) fn tiling(&self, range: Range<u64>, blank: T) -> Vec<(Range<u64>, T)> {
        let mut tiles = Vec::new();
        let mut at = range.start;
        for (part, value) in self.within(range.clone()) {
            if at < part.start {
                tiles.push((at..part.start, blank.clone()));
            }
            at = part.end;
            tiles.push((part, value.clone()));
        }
        if at < range.end {
            tiles.push((at..range.end, blank));
        }
        tiles
    }

    /// Gives all of `range`, which is not empty, one value.
    pub(crate) fn set(&mut self, range: Range<u64>, value: T) {
        self.split_at(range.start);
        self.split_at(range.end);
        while let Some((&start, _)) = self.map.range(range.clone()).next() {
            self.map.remove(&start);
        }
        self.map.insert(range.start, (range.end, value));
    }

    fn split_at(&mut self, at: u64) {
        if let Some((_, span)) = self.map.range_mut(..at).next_back()
            && span.0 > at
        {
            let tail = span.clone();
            span.0 = at;
            self.map.insert(at, tail);
        }
    }
}
