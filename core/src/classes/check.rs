//! Checks the invariants of size classes.

use super::SizeClasses;
use super::piles::place_of;
use crate::{Corruption, Storage};

impl<S: Storage> SizeClasses<S> {
    pub(super) fn check_piles(&self) -> Result<(), Corruption> {
        let mut piled = 0;
        for (at, class) in self.classes.iter().enumerate() {
            let top = self.entries.get(class.top as usize);
            let pile = core::iter::successors(top, |entry| self.entries.get(entry.below as usize));
            for entry in pile.take(self.entries.len() + 1) {
                Corruption::unless(
                    entry.stamp.is_free() && entry.class as usize == at,
                    "C1: piles hold their own",
                )?;
                piled += 1;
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
            piled == self.cached().count(),
            "C1: cached blocks are in piles",
        )?;
        let cached: u64 = self.cached().map(|entry| entry.region_size).sum();
        Corruption::unless(cached == self.cached_bytes, "C3: cached bytes are counted")
    }
}
