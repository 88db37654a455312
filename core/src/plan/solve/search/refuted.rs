//! Remembers groups that were searched in vain. Other orders of placing lead to the same ones.

use super::Bounds;
use crate::plan::solve::effort::scramble;
use alloc::{vec, vec::Vec};

/// A group's buffers and their bounds, as a hash wide enough that two never agree by chance.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Fingerprint([u64; 2]);

impl Fingerprint {
    /// The order of `members` doesn't matter.
    pub fn of(members: &[u32], bounds: &[Bounds]) -> Self {
        Self(members.iter().fold([1, 0], |[first, second], &id| {
            let Bounds { rest, low } = bounds[id as usize];
            let salt = scramble(u64::from(id) + 1);
            let resting = scramble(salt ^ rest);
            let held = scramble(salt.rotate_left(32).wrapping_add(low));
            [first.wrapping_add(resting), second.wrapping_add(held)]
        }))
    }
}

/// The latest fingerprint that fell in each place.
pub(super) struct Refuted(Vec<Fingerprint>);

impl Refuted {
    /// At most 1 MiB.
    pub fn for_buffers(count: usize) -> Self {
        let places = count.clamp(1, 256).pow(2).next_power_of_two();
        Self(vec![Fingerprint::default(); places])
    }

    fn place(&self, Fingerprint([first, second]): Fingerprint) -> usize {
        (first ^ second) as usize & (self.0.len() - 1)
    }

    pub fn contains(&self, group: Fingerprint) -> bool {
        self.0[self.place(group)] == group
    }

    pub fn insert(&mut self, group: Fingerprint) {
        let place = self.place(group);
        self.0[place] = group;
    }

    pub fn clear(&mut self) {
        self.0.fill(Fingerprint::default());
    }
}
