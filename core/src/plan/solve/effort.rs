//! Counts the work done, and asks now and then whether to go on.

use super::Planner;
use core::ops::ControlFlow;

/// How many steps pass between two calls of the watcher: about a millisecond.
const STEPS_BETWEEN_CALLS: u64 = 1 << 20;

/// How planning is going.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The steps taken so far.
    pub steps: u64,
    /// The size of the best plan so far, if one fits.
    pub arena_bytes: Option<u64>,
    /// No plan is smaller.
    pub lower_bound: u64,
}

/// The steps are spent, or the watcher said to stop.
pub(super) struct Stop;

pub(super) struct Effort<'w> {
    pub status: Status,
    /// The count at which the work in hand must end, whatever the user allows.
    pub limit: u64,
    /// The user's limit, if any was given.
    allowed: Option<u64>,
    next_call: u64,
    /// Whether the user allows no more.
    pub is_over: bool,
    watcher: &'w mut dyn FnMut(&Status) -> ControlFlow<()>,
}

impl<'w> Effort<'w> {
    pub fn new(
        allowed: Option<u64>,
        watcher: &'w mut dyn FnMut(&Status) -> ControlFlow<()>,
    ) -> Self {
        Self {
            status: Status::default(),
            limit: u64::MAX,
            allowed,
            next_call: 0,
            is_over: false,
            watcher,
        }
    }

    /// Charges for work, and for the asking. A charge that is refused isn't counted, so a run
    /// that is allowed the final count is refused the same charges (P3).
    #[inline]
    pub fn spend(&mut self, steps: usize) -> Result<(), Stop> {
        let total = self.status.steps.saturating_add(1 + steps as u64);
        let allowed = self.allowed.unwrap_or(match self.status.arena_bytes {
            Some(_) => Planner::DEFAULT_STEPS,
            None => 10 * Planner::DEFAULT_STEPS,
        });
        self.is_over |= total > allowed;
        if !self.is_over && total >= self.next_call {
            self.next_call = total.saturating_add(STEPS_BETWEEN_CALLS);
            self.is_over = (self.watcher)(&self.status).is_break();
        }
        if self.is_over || total > self.limit {
            return Err(Stop);
        }
        self.status.steps = total;
        Ok(())
    }
}

/// SplitMix64, always from the same seed (P3).
#[derive(Default)]
pub(super) struct Dice(u64);

impl Dice {
    /// A number below `bound`, or 0.
    pub fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        ((u128::from(scramble(self.0)) * u128::from(bound)) >> 64) as u64
    }
}

/// Makes every bit depend on every other.
#[inline]
pub(super) fn scramble(bits: u64) -> u64 {
    let bits = (bits ^ (bits >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    bits ^ (bits >> 31)
}
