//! Segregated free lists: sixteen bins for each power of two, found in constant time.
//!
//! A larger size never has a lower bin, so every node in a higher bin is larger.

/// Bins in a lane. They cover 32 powers of two; the last takes all larger sizes too.
pub(super) const BINS: usize = 512;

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
        // A double's top bits are just this, and baseline x86-64 converts much
        // faster than it counts zeros. Rounding above 2^53 keeps the order.
        ((size.min(i64::MAX as u64) as i64 as f64).to_bits() >> 48) as u32 - (1023 << 4)
    } else {
        let zeros = (size | 1).leading_zeros();
        (63 - zeros) << 4 | (size << zeros >> 59) as u32 & 15
    }
}

/// The first node of each bin, and which bins have one.
#[derive(Clone)]
pub(super) struct Lane {
    /// Bit `w` is set when `occupied[w]` is not zero.
    summary: u64,
    occupied: [u64; BINS / 64],
    pub heads: [u32; BINS],
}

impl Lane {
    pub const EMPTY: Self = Self {
        summary: 0,
        occupied: [0; BINS / 64],
        heads: [0; BINS],
    };

    #[inline(always)]
    pub fn set(&mut self, bin: usize) {
        self.occupied[bin / 64 % 8] |= 1 << (bin % 64);
        self.summary |= 1 << (bin / 64 % 8);
    }

    /// Marks `bin` as empty if it is. Whether it is follows no pattern, so this doesn't branch.
    #[inline(always)]
    pub fn clear_if(&mut self, bin: usize, empty: bool) {
        let word = &mut self.occupied[bin / 64 % 8];
        *word &= !(u64::from(empty) << (bin % 64));
        self.summary &= !(u64::from(*word == 0) << (bin / 64 % 8));
    }

    /// The lowest occupied bin above `bin`.
    #[inline(always)]
    pub fn above(&self, bin: usize) -> Option<usize> {
        let word = bin / 64 % 8;
        let near = self.occupied[word] & (!1 << (bin % 64));
        if near != 0 {
            return Some(word * 64 + near.trailing_zeros() as usize);
        }
        let far = self.summary & (!1 << word);
        if far == 0 {
            return None;
        }
        let word = far.trailing_zeros() as usize % 8;
        Some(word * 64 + self.occupied[word].trailing_zeros() as usize % 64)
    }

    /// The highest occupied bin below `bin`, which may be [`BINS`].
    pub fn below(&self, bin: usize) -> Option<usize> {
        let near = self
            .occupied
            .get(bin / 64)
            .map_or(0, |word| word & ((1 << (bin % 64)) - 1));
        if near != 0 {
            return Some(bin / 64 * 64 + near.ilog2() as usize);
        }
        let word = (self.summary & ((1 << (bin / 64)) - 1)).checked_ilog2()? as usize;
        Some(word * 64 + self.occupied[word].ilog2() as usize)
    }

    pub fn is_empty(&self) -> bool {
        self.summary == 0
    }

    /// Whether the bitmaps say just what the heads do.
    pub fn is_consistent(&self) -> bool {
        let bit = |word: u64, index: usize| word >> index & 1 == 1;
        (0..BINS).all(|bin| bit(self.occupied[bin / 64], bin % 64) == (self.heads[bin] != 0))
            && (0..64).all(|w| {
                bit(self.summary, w) == self.occupied.get(w).is_some_and(|&word| word != 0)
            })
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
    fn neighbouring_bins_are_found_across_words() {
        let mut lane = Lane::EMPTY;
        let bins = [0, 63, 64, 300, 511];
        bins.iter().for_each(|&bin| lane.set(bin));
        for bin in 0..BINS {
            assert_eq!(lane.above(bin), bins.iter().copied().find(|&b| b > bin));
            assert_eq!(
                lane.below(bin + 1),
                bins.iter().copied().rfind(|&b| b <= bin)
            );
        }
    }
}
