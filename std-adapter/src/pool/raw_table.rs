//! The table from an address that is out to its block.
//!
//! Most blocks die young. Each new one goes into the one front slot that its
//! address hashes to, and pushes an older one out to an ordinary hash map. So most
//! allocations and frees touch one slot, with no probing and no tombstones.

use crate::pool::Class;
use crate::sys::{AddressMap, MULTIPLIER};
use stowmem_core::{Block, Timeline};

/// A block, with what it takes to give it back.
pub(crate) struct Memory {
    pub block: Block,
    pub len: u64,
    /// Set if the block was rounded up to a class, and can be cached.
    pub class: Option<Class>,
    /// Of the alignment that was asked for, if that is more than every block has.
    pub align_log2: u8,
}

impl Memory {
    #[inline(always)]
    pub fn exact(block: Block, len: u64) -> Self {
        Self {
            block,
            len,
            class: None,
            align_log2: 0,
        }
    }

    /// What its class added to its length.
    pub fn padding_bytes(&self) -> u64 {
        self.class.map_or(0, |_| self.block.size() - self.len)
    }
}

pub(crate) struct RawEntry {
    pub block: Block,
    /// The bytes by which the block is longer than was asked.
    padding: u32,
    /// Of the stream that allocated it.
    pub timeline: Timeline,
    pub class: Option<Class>,
}

impl RawEntry {
    #[inline(always)]
    pub fn into_memory(self) -> Memory {
        Memory {
            len: self.block.size() - u64::from(self.padding),
            block: self.block,
            class: self.class,
            align_log2: 0,
        }
    }
}

/// `SLOTS` is a power of two.
#[derive(Default)]
pub(crate) struct RawTable<const SLOTS: usize> {
    /// Empty until first use: most streams never have a raw address.
    front: Vec<Option<RawEntry>>,
    older: AddressMap<RawEntry>,
}

impl<const SLOTS: usize> RawTable<SLOTS> {
    #[inline(always)]
    fn slot_of(address: u64) -> usize {
        (address.wrapping_mul(MULTIPLIER) >> (64 - SLOTS.ilog2())) as usize
    }

    /// Lists a block, and gives its address.
    #[inline(always)]
    pub fn insert(
        &mut self,
        Memory {
            block, len, class, ..
        }: Memory,
        timeline: Timeline,
    ) -> u64 {
        let address = block.address();
        let slot = match self.front.get_mut(Self::slot_of(address)) {
            Some(slot @ None) => slot,
            _ => self.vacate(address),
        };
        *slot = Some(RawEntry {
            padding: (block.size() - len) as u32,
            block,
            timeline,
            class,
        });
        address
    }

    /// Takes the entry for `address` out, if there is one and it is `wanted`.
    #[inline(always)]
    pub fn remove_if(
        &mut self,
        address: u64,
        wanted: impl FnOnce(&RawEntry) -> bool,
    ) -> Option<RawEntry> {
        let index = Self::slot_of(address);
        let front = self.front.get(index)?.as_ref();
        if front.is_none_or(|entry| entry.block.address() != address)
            && !self.bring_forward(address)
        {
            return None;
        }
        self.front.get_mut(index)?.take_if(|entry| wanted(entry))
    }

    pub fn remove(&mut self, address: u64) -> Option<RawEntry> {
        self.remove_if(address, |_| true)
    }

    pub fn is_empty(&self) -> bool {
        self.older.is_empty() && self.front.iter().all(Option::is_none)
    }

    /// Empties the front slot of `address`.
    #[cold]
    #[inline(never)]
    fn vacate(&mut self, address: u64) -> &mut Option<RawEntry> {
        self.front.resize_with(SLOTS, || None);
        let slot = &mut self.front[Self::slot_of(address)];
        if let Some(entry) = slot.take() {
            self.older.insert(entry.block.address(), entry);
        }
        slot
    }

    /// Moves an older entry to the front, and says whether there was one.
    #[cold]
    #[inline(never)]
    fn bring_forward(&mut self, address: u64) -> bool {
        let entry = self.older.remove(&address);
        entry.map(|it| *self.vacate(address) = Some(it)).is_some()
    }
}
