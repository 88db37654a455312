//! One entry of the heap's bookkeeping: a stretch of addresses in one state.

use crate::Mark;

/// A node's index. Node 0 is a blank that ends every list, so that list code can
/// write to "no node" without a branch.
pub(super) type Id = u32;

/// Set in the `prev` of a list's first node, over the list's number.
pub(super) const HEAD: u32 = 1 << 31;

/// Blocks of different zones come from different ranges, while memory lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Zone {
    Main = 0,
    Small = 1,
    LongLived = 2,
    /// Regions that hold one block each, and lend to no other zone.
    Own = 3,
}

/// A node's state in bits 0 and 1, and its zone in bits 2 and 3. The rest is a
/// free node's [`Mark`], or a live node's serial number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Word(u64);

impl Word {
    const FREE: u64 = 0;
    const LIVE: u64 = 1;
    const GAP: u64 = 2;
    const STATE: u64 = 3;
    const ZONE: u64 = 3 << 2;

    /// Of the blank, of unused nodes, and of the sentinel that starts each range.
    pub const INERT: Self = Self(3);

    /// Of a vacant node that a thread keeps for itself while it is in the backend.
    pub const SET_ASIDE: Self = Self(3 | Self::ZONE);

    #[inline(always)]
    pub fn free(zone: Zone, mark: Mark) -> Self {
        Self(mark.to_bits() | (zone as u64) << 2 | Self::FREE)
    }

    /// Reserved addresses with no backing.
    pub fn gap(zone: Zone) -> Self {
        Self((zone as u64) << 2 | Self::GAP)
    }

    /// The same zone, handed out. `serial` is a multiple of 16.
    #[inline(always)]
    pub fn made_live(self, serial: u64) -> Self {
        Self(serial | self.0 & Self::ZONE | Self::LIVE)
    }

    /// The same zone, free.
    #[inline(always)]
    pub fn made_free(self, mark: Mark) -> Self {
        Self(mark.to_bits() | self.0 & Self::ZONE | Self::FREE)
    }

    #[inline(always)]
    pub fn bits(self) -> u64 {
        self.0
    }

    #[inline(always)]
    pub fn is_free(self) -> bool {
        self.0 & Self::STATE == Self::FREE
    }

    pub fn is_live(self) -> bool {
        self.0 & Self::STATE == Self::LIVE
    }

    pub fn is_gap(self) -> bool {
        self.0 & Self::STATE == Self::GAP
    }

    /// Free or a gap: somewhere that a block could go.
    pub fn is_vacant(self) -> bool {
        self.0 & 1 == 0
    }

    pub fn zone(self) -> Zone {
        match (self.0 & Self::ZONE) >> 2 {
            0 => Zone::Main,
            1 => Zone::Small,
            2 => Zone::LongLived,
            _ => Zone::Own,
        }
    }

    /// A vacant node's mark. A gap's is idle.
    pub fn mark(self) -> Mark {
        Mark::from_bits(self.0)
    }

    /// Whether `other` has this vacant word's state, zone and timeline. The
    /// greater of two such words covers the work of both.
    #[inline(always)]
    pub fn merges_with(self, other: Self) -> bool {
        self.0 as u16 == other.0 as u16
    }

    /// Which group of free lists a free node is in: four to a timeline, one for each zone.
    #[inline(always)]
    pub fn group(self) -> usize {
        usize::from(self.0 as u16 >> 2)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Node {
    pub address: u64,
    pub size: u64,
    pub word: Word,
    /// Neighbours by address, in a ring that passes through the range's sentinel.
    pub before: Id,
    pub after: Id,
    /// Vacant: the previous node in its list. Live: bytes added by rounding.
    pub prev: u32,
    /// Vacant or unused: the next node in its list. Live: its tag.
    pub next: u32,
}

impl Node {
    pub const BLANK: Self = Self {
        address: 0,
        size: 0,
        word: Word::INERT,
        before: 0,
        after: 0,
        prev: 0,
        next: 0,
    };

    #[inline(always)]
    pub fn end(&self) -> u64 {
        self.address + self.size
    }

    /// Sets an unlisted node aside. Its unused links keep `word` for when it is put back.
    pub fn set_aside(&mut self, word: Word) {
        (self.word, self.prev, self.next) = (Word::SET_ASIDE, (word.0 >> 32) as u32, word.0 as u32);
    }

    /// Its word, or the one that it will have again if it is set aside.
    pub fn usual_word(&self) -> Word {
        match self.word {
            Word::SET_ASIDE => Word(u64::from(self.prev) << 32 | u64::from(self.next)),
            word => word,
        }
    }

    /// A live node's size as it was asked for.
    #[inline(always)]
    pub fn requested_bytes(&self) -> u64 {
        self.size - u64::from(self.prev)
    }
}
