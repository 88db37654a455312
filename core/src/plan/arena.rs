//! A plan bound to memory.

use super::Slot;
use crate::{Block, Error, Rejected};
use core::ops::Range;

/// Consecutive bytes that a plan can be bound to: addresses, a pool's block, or a device's buffer or pin.
pub trait Memory {
    /// Their addresses.
    fn addresses(&self) -> Range<u64>;
}

impl Memory for Range<u64> {
    fn addresses(&self) -> Range<u64> {
        self.clone()
    }
}

impl Memory for Block {
    fn addresses(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.size)
    }
}

impl<M: Memory + ?Sized> Memory for &M {
    fn addresses(&self) -> Range<u64> {
        (**self).addresses()
    }
}

impl<M: Memory + ?Sized> Memory for &mut M {
    fn addresses(&self) -> Range<u64> {
        (**self).addresses()
    }
}

/// One bank of a plan, in one block of memory. Finding a buffer is a look-up and an addition.
///
/// ```
/// use stowmem_core::plan::{Arena, Slot};
/// const SLOTS: [Slot; 2] = [Slot::new(0, 0, 4096, 64), Slot::new(0, 4096, 100, 64)];
/// let arena = Arena::bind(&SLOTS, 0, 0x2000_0000..0x2000_2000)?;
/// assert_eq!(arena.address(1), Some(0x2000_1000));
/// # Ok::<(), stowmem_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Arena<'p, M> {
    slots: &'p [Slot],
    bank: u8,
    base: u64,
    memory: M,
}

impl<'p, M: Memory> Arena<'p, M> {
    /// Puts the slots of `bank` in `memory`, which may be the answer to [`request`](super::request).
    ///
    /// # Errors
    /// The memory comes back if it is too small, or starts where a buffer would be misaligned.
    pub fn bind(slots: &'p [Slot], bank: u8, memory: M) -> Result<Self, Rejected<M>> {
        let Range { start: base, end } = memory.addresses();
        for slot in slots.iter().filter(|slot| slot.bank == bank) {
            let slot_end = (base.checked_add(slot.offset)).and_then(|at| at.checked_add(slot.size));
            let why = if slot_end.is_none_or(|slot_end| slot_end > end) {
                "the memory is smaller than the plan's arena"
            } else if (base + slot.offset).checked_rem(slot.align) != Some(0) {
                "the memory starts at an address that would misalign a planned buffer"
            } else {
                continue;
            };
            return Err(Rejected::new(memory, Error::InvalidArgument(why)));
        }
        Ok(Self {
            slots,
            bank,
            base,
            memory,
        })
    }

    /// Where buffer `id` starts; `None` if this bank has no such buffer.
    #[inline]
    pub fn address(&self, id: usize) -> Option<u64> {
        Some(self.base + self.range(id)?.start)
    }

    /// The bytes of buffer `id`, counted from the memory's start.
    #[inline]
    pub fn range(&self, id: usize) -> Option<Range<u64>> {
        let slot = self.slots.get(id).filter(|slot| slot.bank == self.bank)?;
        Some(slot.offset..slot.end())
    }

    /// The memory that it is bound to.
    pub fn memory(&self) -> &M {
        &self.memory
    }

    /// The memory, to write to. If it is replaced, [`Arena::address`] doesn't follow.
    pub fn memory_mut(&mut self) -> &mut M {
        &mut self.memory
    }

    /// Gives the memory back, to be freed.
    pub fn into_memory(self) -> M {
        self.memory
    }
}
