//! A set of byte offsets that knows its size, and takes empty ranges.

use std::ops::Range;

#[derive(Clone, Default)]
pub(crate) struct Ranges {
    pub set: rangemap::RangeSet<u64>,
    pub bytes: u64,
}

impl Ranges {
    fn lacking_bytes(&self, range: &Range<u64>) -> u64 {
        self.set.gaps(range).map(|gap| gap.end - gap.start).sum()
    }

    pub fn insert(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            self.bytes += self.lacking_bytes(&range);
            self.set.insert(range);
        }
    }

    pub fn remove(&mut self, range: &Range<u64>) {
        if !range.is_empty() {
            self.bytes -= range.end - range.start - self.lacking_bytes(range);
            self.set.remove(range.clone());
        }
    }
}
