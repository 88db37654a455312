//! A set of byte offsets, as disjoint ranges that never touch.

use std::collections::BTreeMap;
use std::ops::Range;

#[derive(Clone, Default)]
pub(crate) struct Ranges {
    ends_by_start: BTreeMap<u64, u64>,
    bytes: u64,
}

impl Ranges {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        self.ends_by_start.iter().map(|(&start, &end)| start..end)
    }

    /// The members that share a byte with `range`, last first.
    fn meeting(&self, range: &Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let before_end = self.ends_by_start.range(..range.end).rev();
        before_end
            .map(|(&start, &end)| start..end)
            .take_while(|member| member.end > range.start && !range.is_empty())
    }

    pub fn meets(&self, range: &Range<u64>) -> bool {
        self.meeting(range).next().is_some()
    }

    /// The parts of `range` that are not in the set, last first.
    pub fn gaps(&self, range: &Range<u64>) -> Vec<Range<u64>> {
        let (mut gaps, mut end) = (Vec::new(), range.end);
        for member in self.meeting(range) {
            gaps.extend((member.end < end).then_some(member.end..end));
            end = member.start;
        }
        gaps.extend((range.start < end).then_some(range.start..end));
        gaps
    }

    pub fn insert(&mut self, mut range: Range<u64>) {
        if range.is_empty() {
            return;
        }
        let touching = range.start.saturating_sub(1)..range.end.saturating_add(1);
        while let Some(member) = self.take_one(&touching) {
            range = range.start.min(member.start)..range.end.max(member.end);
        }
        self.put(range);
    }

    pub fn remove(&mut self, range: &Range<u64>) {
        while let Some(member) = self.take_one(range) {
            self.put(member.start..range.start);
            self.put(range.end..member.end);
        }
    }

    fn take_one(&mut self, range: &Range<u64>) -> Option<Range<u64>> {
        let member = self.meeting(range).next()?;
        self.ends_by_start.remove(&member.start);
        self.bytes -= member.end - member.start;
        Some(member)
    }

    fn put(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            self.bytes += range.end - range.start;
            self.ends_by_start.insert(range.start, range.end);
        }
    }
}
