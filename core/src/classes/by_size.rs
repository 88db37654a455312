//! Cached blocks, in a list for each size, found by a hash of that size.
//!
//! C1. Each live or cached entry names the class of its size, and each cached
//!     one is in that class's list.
//! C2. A class lies at the hash of its size, or in the run of used places after it.

use crate::backend::Region;
use crate::reuse::Stamp;

pub(super) const NONE: u32 = u32::MAX;

#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub address: u64,
    pub region_size: u64,
    pub token: [u64; 2],
    /// Live: the bytes requested. Cached: the block's size.
    pub bytes: u64,
    pub stamp: Stamp,
    /// Cached: the next older in its list. Unused: the next unused. Live: its tag.
    pub below: u32,
    pub class: u32,
}

impl Entry {
    pub fn region(&self) -> Region {
        Region {
            token: self.token,
            ..Region::new(self.address, self.region_size)
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Class {
    pub size: u64,
    pub top: u32,
}

impl Class {
    pub const VACANT: Self = Self { size: 0, top: NONE };
}

/// Where a cached entry's index is written.
#[derive(Clone, Copy)]
pub(super) enum Link {
    Top(usize),
    Below(u32),
}

/// The place of the class of `size`, or else the vacant one where it would go.
#[inline(always)]
pub(super) fn place_of(classes: &[Class], size: u64) -> Option<usize> {
    let hash = size.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    let home = ((hash * classes.len() as u64) >> 32) as usize;
    if classes.get(home)?.size == size {
        return Some(home);
    }
    (home..classes.len())
        .chain(0..home)
        .find(|&at| classes[at].size == size || classes[at].size == 0)
}

/// Places the classes anew, leaving out those with no entry, and says how many there are.
pub(super) fn rehash(
    classes: &mut [Class],
    entries: &mut [Entry],
    size_of: impl Fn(&Entry) -> u64,
) -> usize {
    for class in classes.iter_mut() {
        // Marks the top of each list.
        if let Some(top) = entries.get_mut(core::mem::replace(class, Class::VACANT).top as usize) {
            top.class = NONE;
        }
    }
    for (id, entry) in (0..)
        .zip(entries)
        .filter(|(_, entry)| entry.stamp != Stamp::UNUSED)
    {
        let size = size_of(entry);
        let at = place_of(classes, size).expect("the table held these classes before");
        classes[at].size = size;
        if core::mem::replace(&mut entry.class, at as u32) == NONE {
            classes[at].top = id;
        }
    }
    classes.iter().filter(|class| class.size != 0).count()
}
