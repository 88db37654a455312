//! Vector clocks: for each stream, how much of its work something comes after.

use std::collections::BTreeMap;

#[derive(Clone, Default)]
pub(super) struct Clock(BTreeMap<usize, u64>);

impl Clock {
    pub fn of(&self, stream: usize) -> u64 {
        self.0.get(&stream).copied().unwrap_or(0)
    }

    pub fn raise(&mut self, stream: usize, tick: u64) {
        self.0.insert(stream, tick.max(self.of(stream)));
    }

    pub fn join(&mut self, other: &Self) {
        for (stream, tick) in other.ticks() {
            self.raise(stream, tick);
        }
    }

    pub fn covers(&self, other: &Self) -> bool {
        other.ticks().all(|(stream, tick)| tick <= self.of(stream))
    }

    pub fn ticks(&self) -> impl Iterator<Item = (usize, u64)> {
        self.0.iter().map(|(&stream, &tick)| (stream, tick))
    }
}

/// A call that returns nothing waits for nothing.
impl From<()> for Clock {
    fn from((): ()) -> Self {
        Self::default()
    }
}
