//! A hash map keyed by device address, or by another number that we choose.

use std::hash::{BuildHasherDefault, Hasher};

/// 2⁶⁴ over the golden ratio.
pub(crate) const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

pub(crate) type AddressMap<V> = hashbrown::HashMap<u64, V, BuildHasherDefault<AddressHasher>>;

/// One folded multiplication. Addresses are ours, so nobody can pick colliding
/// ones, but their low bits are all zero and have to be mixed.
#[derive(Default)]
pub(crate) struct AddressHasher(u64);

impl Hasher for AddressHasher {
    #[inline]
    fn write_u64(&mut self, address: u64) {
        let product = u128::from(address ^ self.0) * u128::from(MULTIPLIER);
        self.0 = product as u64 ^ (product >> 64) as u64;
    }

    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u64(byte.into()));
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}
