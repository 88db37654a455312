//! A stream's cache of small blocks, by size class, so that threads on different
//! streams share no lock.
//!
//! C1. A cached block is live in the pool, and its last work is on this stream.
//! C2. Blocks leave for the pool only under the device's lock, so a request that
//!     has drained every cache has seen every free block.

use super::raw_table::{Memory, RawTable};
use stowmem_core::{Block, KIB, MIB};

/// What every buffer's address and charge are multiples of.
pub(crate) const GRANULE: u64 = 256;
/// The largest request that is cached.
const MAX_CACHED: u64 = 256 * KIB;
/// The most idle bytes in one cache.
const CAPACITY: u64 = 4 * MIB;
/// On a small device it is this share, as a divisor, since cached blocks push new ones apart.
const CACHES_PER_DEVICE: u64 = 32;
const CLASSES: usize = 64;

/// A size that small requests are rounded up to: every granule to 4 KiB, then
/// eight to each power of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Class(u8);

const fn class_size(index: usize) -> u64 {
    let granules = if index < 16 {
        index + 1
    } else {
        (9 + index % 8) << (index / 8 - 1)
    };
    granules as u64 * GRANULE
}

/// The class of each number of granules, less one.
const CLASS_OF: [u8; (MAX_CACHED / GRANULE) as usize] = {
    let mut table = [0; (MAX_CACHED / GRANULE) as usize];
    let (mut at, mut class) = (0, 0);
    while at < table.len() {
        if class_size(class) <= at as u64 * GRANULE {
            class += 1;
        }
        table[at] = class as u8;
        at += 1;
    }
    table
};

impl Class {
    /// The class for `len` bytes, unless that is none or too many.
    #[inline(always)]
    pub fn of(len: u64) -> Option<Self> {
        CLASS_OF
            .get(usize::try_from(len.wrapping_sub(1) / GRANULE).ok()?)
            .map(|&class| Self(class))
    }

    pub fn size(self) -> u64 {
        class_size(self.0.into())
    }

    #[inline(always)]
    fn index(self) -> usize {
        usize::from(self.0) % CLASSES
    }
}

/// Aligned so that two streams' caches share no cache line.
#[repr(align(128))]
pub(crate) struct Cache {
    idle_bytes: u64,
    capacity_bytes: u64,
    /// Covers the work on every idle block.
    epoch: u64,
    /// What classes added to the lengths of buffers made here, less that of those
    /// freed here. It wraps; the sum over all caches is right.
    pub padding_bytes: u64,
    pub hits: u64,
    /// Small blocks that are out by address alone.
    pub raw: RawTable<512>,
    idle: [Vec<Block>; CLASSES],
}

impl Cache {
    /// It keeps nothing until it is [fitted](Cache::fit) to a device.
    pub fn new() -> Self {
        Self {
            idle_bytes: 0,
            capacity_bytes: 0,
            epoch: 0,
            padding_bytes: 0,
            hits: 0,
            raw: RawTable::default(),
            idle: [const { Vec::new() }; CLASSES],
        }
    }

    #[inline(always)]
    pub fn take(&mut self, class: Class, len: u64) -> Option<Memory> {
        let block = self.idle[class.index()].pop()?;
        self.idle_bytes -= block.size();
        self.hits += 1;
        Some(self.hand_out(block, class, len))
    }

    #[inline(always)]
    pub fn hand_out(&mut self, block: Block, class: Class, len: u64) -> Memory {
        self.padding_bytes = self.padding_bytes.wrapping_add(block.size() - len);
        Memory {
            class: Some(class),
            ..Memory::exact(block, len)
        }
    }

    #[inline(always)]
    pub fn forget_padding(&mut self, bytes: u64) {
        self.padding_bytes = self.padding_bytes.wrapping_sub(bytes);
    }

    /// Keeps a block whose work `epoch` covers, or hands it back if the cache is full.
    #[inline(always)]
    pub fn put(&mut self, class: Class, block: Block, len: u64, epoch: u64) -> Result<(), Block> {
        self.forget_padding(block.size() - len);
        if self.idle_bytes + block.size() > self.capacity_bytes {
            return Err(block);
        }
        self.idle_bytes += block.size();
        self.epoch = self.epoch.max(epoch);
        self.idle[class.index()].push(block);
        Ok(())
    }

    /// Passes on every idle block, with an epoch that covers its work.
    pub fn drain(&mut self, mut each: impl FnMut(Block, u64)) {
        if self.idle_bytes > 0 {
            self.idle_bytes = 0;
            let blocks = self.idle.iter_mut().flat_map(|class| class.drain(..));
            blocks.for_each(|block| each(block, self.epoch));
        }
    }

    /// Bounds what it keeps from now on, for a device of this size. With 0 it refuses every block.
    pub fn fit(&mut self, device_bytes: u64) {
        self.capacity_bytes = CAPACITY.min(device_bytes / CACHES_PER_DEVICE);
    }

    pub fn idle_bytes(&self) -> u64 {
        self.idle_bytes
    }

    pub fn idle_blocks(&self) -> u64 {
        self.idle.iter().map(|class| class.len() as u64).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_is_the_smallest_that_fits_and_wastes_at_most_an_eighth() {
        assert_eq!(
            (Class::of(0), Class::of(MAX_CACHED + 1), Class::of(u64::MAX)),
            (None, None, None)
        );
        assert_eq!(Class::of(MAX_CACHED), Some(Class(CLASSES as u8 - 1)));
        for len in 1..=MAX_CACHED {
            let class = Class::of(len).unwrap();
            assert!(
                class.size() >= len && class.size() - len < GRANULE.max(len / 8 + 1),
                "{len}"
            );
            assert!(class.0 == 0 || Class(class.0 - 1).size() < len, "{len}");
        }
    }
}
