//! Segregated free lists: sixteen bins for each power of two, found in constant time.
//!
//! A larger size never has a lower bin, so every node in a higher bin is larger.

/// Bins in a group. They cover 32 powers of two; the last takes all larger sizes too.
pub(super) const BINS: usize = 512;
const WORDS: usize = BINS / 64;

/// The bin of `size`, which is at least `1 << granule_log2`.
#[inline(always)]
pub(super) fn bin_of(size: u64, granule_log2: u32) -> usize {
    (sixteenths_log2(size).wrapping_sub(granule_log2 << 4) as usize).min(BINS - 1)
}

/// The position of the top bit, followed by the next four bits.
#[inline(always)]
fn sixteenths_log2(size: u64) -> u32 {
    if cfg!(all(
        target_arch = "x86_64",
        target_feature = "sse2",
        not(target_feature = "lzcnt")
    )) {
        // A double's top bits are just this, and baseline x86-64 converts much faster than
        // it counts zeros. Rounding keeps the order, and a sign bit lands in the last bin.
        ((size as i64 as f64).to_bits() >> 48) as u32 - (1023 << 4)
    } else {
        sixteenths_by_zeros(size)
    }
}

#[inline(always)]
fn sixteenths_by_zeros(size: u64) -> u32 {
    let zeros = (size | 1).leading_zeros();
    (63 - zeros) << 4 | (size << zeros >> 59) as u32 & 15
}

/// The first node of each bin, and which bins have one.
#[derive(Clone)]
pub(super) struct FreeLists {
    /// Eight words are quicker to scan than a summary of them is to keep.
    occupied: [u64; WORDS],
    pub heads: [u32; BINS],
}

impl FreeLists {
    pub const EMPTY: Self = Self {
        occupied: [0; WORDS],
        heads: [0; BINS],
    };

    #[inline(always)]
    pub fn set(&mut self, bin: usize) {
        self.occupied[bin / 64 % WORDS] |= 1 << (bin % 64);
    }

    /// Marks an occupied bin as empty if it now is. That follows no pattern, so this doesn't branch.
    #[inline(always)]
    pub fn clear_if(&mut self, bin: usize, empty: bool) {
        self.occupied[bin / 64 % WORDS] ^= u64::from(empty) << (bin % 64);
    }

    /// The lowest occupied bin above `bin`.
    #[inline(always)]
    pub fn above(&self, bin: usize) -> Option<usize> {
        let mut word = bin / 64 % WORDS;
        let mut bits = self.occupied[word] & (!1 << (bin % 64));
        while bits == 0 {
            word += 1;
            bits = *self.occupied.get(word)?;
        }
        Some(word * 64 + bits.trailing_zeros() as usize)
    }

    /// The highest occupied bin below `bin`.
    pub fn below(&self, bin: usize) -> Option<usize> {
        let mut word = bin / 64 % WORDS;
        let mut bits = self.occupied[word] & ((1 << (bin % 64)) - 1);
        while bits == 0 {
            word = word.checked_sub(1)?;
            bits = self.occupied[word];
        }
        Some(word * 64 + bits.ilog2() as usize)
    }

    pub fn is_empty(&self) -> bool {
        self.occupied.iter().fold(0, |any, word| any | word) == 0
    }

    /// Whether the bitmap says just what the heads do.
    pub fn is_consistent(&self) -> bool {
        (0..BINS)
            .all(|bin| (self.occupied[bin / 64] >> (bin % 64) & 1 == 1) == (self.heads[bin] != 0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bins_are_sixteenths_of_powers_of_two() {
        for (size, bin) in [
            (256, 0),
            (512, 16),
            (768, 24),
            (4096, 64),
            (4352, 65),
            (8191, 79),
            (1 << 39, 496),
        ] {
            assert_eq!(bin_of(size, 8), bin, "{size}");
        }
        assert_eq!(bin_of(1 << 40, 8), BINS - 1);
        assert_eq!(bin_of(u64::MAX, 0), BINS - 1);
    }

    #[test]
    fn counting_zeros_gives_the_top_bit_and_the_next_four_on_any_machine() {
        assert_eq!([1, 2, 3].map(sixteenths_by_zeros), [0, 16, 24]);
        for top in 4..64 {
            for next in 0..16 {
                let least = u64::from(16 + next) << (top - 4);
                let most = least + ((1 << (top - 4)) - 1);
                assert_eq!([least, most].map(sixteenths_by_zeros), [top * 16 + next; 2]);
            }
        }
    }

    #[test]
    fn neighbouring_bins_are_found_across_words() {
        let mut group = FreeLists::EMPTY;
        let bins = [0, 63, 64, 300, 511];
        bins.iter().for_each(|&bin| group.set(bin));
        for bin in 0..BINS {
            assert_eq!(group.above(bin), bins.iter().copied().find(|&b| b > bin));
            assert_eq!(group.below(bin), bins.iter().copied().rfind(|&b| b < bin));
        }
    }
}
