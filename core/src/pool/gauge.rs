//! A quantity with a peak and a total, at two instructions for each rise.

/// A quantity that rises and falls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counter {
    /// Its value now.
    pub current: u64,
    /// Its highest value since peaks were reset.
    pub peak: u64,
    /// The sum of all its rises. It stops at `u64::MAX`.
    pub total: u64,
}

/// The value is kept as its distance below a recent high, so that the borrow
/// from one subtraction finds a new peak.
#[derive(Debug)]
pub(crate) struct Gauge {
    below_high: u64,
    fallen: u128,
    high: u64,
    /// These three leave out `high` until it is folded in.
    remembered_peak: u64,
    peak_since_reset: u64,
    peak_in_scope: u64,
}

/// A gauge when a scope began.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Start {
    risen: u128,
    outer_peak: u64,
}

impl Gauge {
    pub const ZERO: Self = Self {
        below_high: 0,
        fallen: 0,
        high: 0,
        remembered_peak: 0,
        peak_since_reset: 0,
        peak_in_scope: 0,
    };

    #[inline]
    pub fn rise(&mut self, amount: u64) {
        let borrowed;
        (self.below_high, borrowed) = self.below_high.overflowing_sub(amount);
        if borrowed {
            self.raise_high();
        }
    }

    #[cold]
    fn raise_high(&mut self) {
        self.high = self.current();
        self.below_high = 0;
    }

    #[inline]
    pub fn fall(&mut self, amount: u64) {
        self.below_high += amount;
        self.fallen += u128::from(amount);
    }

    #[inline]
    pub fn current(&self) -> u64 {
        self.high.wrapping_sub(self.below_high)
    }

    /// The peak that placements plan by. Resetting the statistics doesn't lower it.
    pub fn remembered_peak(&self) -> u64 {
        self.remembered_peak.max(self.high)
    }

    pub fn forget_peak_above(&mut self, amount: u64) {
        self.fold();
        self.remembered_peak = self.remembered_peak.min(amount);
    }

    /// The sum of all its falls.
    #[inline]
    pub fn fallen(&self) -> u64 {
        clamp(self.fallen)
    }

    #[inline]
    fn risen(&self) -> u128 {
        self.fallen + u128::from(self.current())
    }

    #[inline]
    pub fn read(&self) -> Counter {
        Counter {
            current: self.current(),
            peak: self.peak_since_reset.max(self.high),
            total: clamp(self.risen()),
        }
    }

    fn fold(&mut self) {
        for peak in [
            &mut self.remembered_peak,
            &mut self.peak_since_reset,
            &mut self.peak_in_scope,
        ] {
            *peak = self.high.max(*peak);
        }
        self.high = self.current();
        self.below_high = 0;
    }

    pub fn reset_peak(&mut self) {
        self.fold();
        self.peak_since_reset = 0;
    }

    pub fn begin_scope(&mut self) -> Start {
        self.fold();
        Start {
            risen: self.risen(),
            outer_peak: core::mem::take(&mut self.peak_in_scope),
        }
    }

    pub fn end_scope(&mut self, start: Start) -> Counter {
        self.fold();
        let peak = self.peak_in_scope;
        self.peak_in_scope = peak.max(start.outer_peak);
        Counter {
            current: self.current(),
            peak,
            total: clamp(self.risen() - start.risen),
        }
    }
}

#[inline]
fn clamp(sum: u128) -> u64 {
    u64::try_from(sum).unwrap_or(u64::MAX)
}
