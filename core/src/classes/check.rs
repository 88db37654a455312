//! Checks the invariants of size classes.

use super::SizeClasses;
use super::by_size::place_of;
use crate::{Corruption, Storage};

impl<S: Storage> SizeClasses<S> {
    pub(super) fn check_piles(&self) -> Result<(), Corruption> {
        let mut listed = 0;
        for (at, class) in self.classes.iter().enumerate() {
            let top = self.entries.get(class.top as usize);
            let list = core::iter::successors(top, |entry| self.entries.get(entry.below as usize));
            for entry in list.take(self.entries.len() + 1) {
                Corruption::unless(
                    entry.stamp.is_free() && entry.class as usize == at,
                    "C1: lists hold their own",
                )?;
                listed += 1;
            }
        }
        for entry in self.held() {
            let place = place_of(&self.classes, self.rounding.size_of(entry));
            Corruption::unless(
                place == Some(entry.class as usize),
                "C2: classes can be found",
            )?;
        }
        Corruption::unless(
            listed == self.cached().count(),
            "C1: cached blocks are in lists",
        )?;
        let cached: u64 = self.cached().map(|entry| entry.region_size).sum();
        Corruption::unless(cached == self.cached_bytes, "C3: cached bytes are counted")
    }
}
