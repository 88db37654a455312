//! What comes out of a plan.

use super::MAX_BANKS;
use crate::Request;

/// Where a plan puts one buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Slot {
    /// Which bank; 0 if there is only one.
    pub bank: u8,
    /// Its first byte, from the bank's start.
    pub offset: u64,
    /// The buffer's size.
    pub size: u64,
    /// The buffer's alignment.
    pub align: u64,
}

impl Slot {
    /// For a table of slots that was made earlier.
    pub const fn new(bank: u8, offset: u64, size: u64, align: u64) -> Self {
        Self {
            bank,
            offset,
            size,
            align,
        }
    }

    /// The offset of the byte after it.
    #[inline]
    pub const fn end(&self) -> u64 {
        self.offset.saturating_add(self.size)
    }
}

/// How good a plan is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// The bytes that it needs, in all banks together.
    pub arena_bytes: u64,
    /// No plan needs fewer.
    pub lower_bound: u64,
    /// Whether the two are equal.
    pub proved_best: bool,
}

impl Summary {
    pub(super) fn of(slots: &[Slot], lower_bound: u64) -> Self {
        let mut ends = [0; MAX_BANKS];
        for slot in slots {
            let end = &mut ends[usize::from(slot.bank)];
            *end = slot.end().max(*end);
        }
        let arena_bytes = ends.iter().sum();
        Self {
            arena_bytes,
            lower_bound,
            proved_best: arena_bytes == lower_bound,
        }
    }
}

/// The size and alignment of the block that a plan needs in `bank`. The size may be 0.
///
/// Allocators align only to powers of two, so of an alignment such as 48 this asks for 16.
pub fn request(slots: &[Slot], bank: u8) -> Request<'static> {
    let slots = slots.iter().filter(|slot| slot.bank == bank);
    let (size, align) = slots.fold((0, 1), |(size, align), slot| {
        let power_of_two = slot.align & slot.align.wrapping_neg();
        (slot.end().max(size), power_of_two.max(align))
    });
    Request::new(size).align(align)
}
