//! What goes into a plan.

use super::{Fault, MAX_BANKS, MAX_BUFFERS, PlanError, Slot};
use core::{cmp::Reverse, ops::Range};

/// A buffer to be planned. Its id is its index among the others.
///
/// ```
/// use stowmem_core::plan::{Buffer, Gap};
/// let idle = [Gap::new(4..7)];
/// let buffer = Buffer::new(1000, 2..9).align(64).gaps(&idle);
/// assert_eq!(buffer.bytes_at(3), 1000);
/// assert_eq!(buffer.bytes_at(4), 0);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct Buffer<'a> {
    /// Its length in bytes.
    pub size: u64,
    /// The first moment at which it is live. Moments can be in any unit.
    pub lower: i64,
    /// The first moment at which it no longer is.
    pub upper: i64,
    /// Its offset is a multiple of this.
    pub align: u64,
    /// The offset that it must have.
    pub offset: Option<u64>,
    /// When it is idle, in order of time.
    pub gaps: &'a [Gap],
    /// Bit `n` is set if it may be in bank `n`.
    pub banks: u32,
    /// How many times it is read or written. The most used get the first banks.
    pub uses: u64,
}

impl<'a> Buffer<'a> {
    /// `size` bytes that are live during `lifetime`, anywhere in any bank.
    pub const fn new(size: u64, lifetime: Range<i64>) -> Self {
        Self {
            size,
            lower: lifetime.start,
            upper: lifetime.end,
            align: 1,
            offset: None,
            gaps: &[],
            banks: u32::MAX,
            uses: 1,
        }
    }

    /// Puts it at a multiple of `align`, which is any number but 0.
    pub const fn align(self, align: u64) -> Self {
        Self { align, ..self }
    }

    /// Fixes its offset.
    pub const fn at(self, offset: u64) -> Self {
        let offset = Some(offset);
        Self { offset, ..self }
    }

    /// Lets others have its memory during `gaps`, which are in order and within its lifetime.
    pub const fn gaps(self, gaps: &'a [Gap]) -> Self {
        Self { gaps, ..self }
    }

    /// Keeps it to the banks whose bits are set: `0b101` is banks 0 and 2.
    pub const fn banks(self, banks: u32) -> Self {
        Self { banks, ..self }
    }

    /// Says how many times it is read or written.
    pub const fn uses(self, uses: u64) -> Self {
        Self { uses, ..self }
    }

    /// How many of its bytes are in use at `moment`.
    pub fn bytes_at(&self, moment: i64) -> u64 {
        let stretch = self.stretches().find(|it| it.time.contains(&moment));
        stretch.map_or(0, |it| it.bytes.end - it.bytes.start)
    }

    /// Each stretch of time in which the same bytes of it, and some, are in use.
    pub fn stretches(&self) -> impl Iterator<Item = Stretch> + use<'a> {
        let Self { size, upper, .. } = *self;
        let last = Gap::new(upper..upper);
        let mut from = self.lower;
        let around = move |gap: Gap| {
            let before = core::mem::replace(&mut from, gap.upper)..gap.lower;
            let kept = gap.kept_start..gap.kept_end;
            [(before, 0..size), (gap.lower..gap.upper, kept)]
        };
        (self.gaps.iter().copied().chain([last]).flat_map(around))
            .filter(|(time, bytes)| !time.is_empty() && !bytes.is_empty())
            .map(|(time, bytes)| Stretch { time, bytes })
    }

    pub(super) fn allows(&self, bank: usize) -> bool {
        self.banks >> bank & 1 == 1
    }

    /// The lowest offset from `from` on that it may have in a bank of `capacity` bytes.
    #[inline]
    pub(super) fn lowest_offset(&self, from: u64, capacity: u64) -> Option<u64> {
        let offset = match self.offset {
            Some(fixed) => fixed,
            None if self.align == 1 => from,
            None => from.checked_next_multiple_of(self.align)?,
        };
        (offset >= from && offset <= capacity.checked_sub(self.size)?).then_some(offset)
    }

    /// Whether some bank could hold it, were there nothing else.
    pub(super) fn fits_alone(&self, capacities: &[u64]) -> bool {
        let mut banks = capacities.iter().enumerate();
        banks.any(|(bank, &bytes)| self.allows(bank) && self.lowest_offset(0, bytes).is_some())
    }

    pub(super) fn slot(&self, bank: usize, offset: u64) -> Slot {
        Slot::new(bank as u8, offset, self.size, self.align)
    }

    /// If it clashes at `offset` with `other` at `theirs`: when, and the next offset worth trying.
    pub(super) fn clash(&self, offset: u64, other: &Self, theirs: u64) -> Option<(i64, u64)> {
        if self.upper <= other.lower || other.upper <= self.lower {
            return None;
        }
        let (mut ours, mut others) = (self.stretches(), other.stretches());
        let (mut a, mut b) = (ours.next()?, others.next()?);
        loop {
            let moment = a.time.start.max(b.time.start);
            if moment < a.time.end.min(b.time.end)
                && offset + a.bytes.start < theirs + b.bytes.end
                && theirs + b.bytes.start < offset + a.bytes.end
            {
                return Some((moment, theirs + b.bytes.end - a.bytes.start));
            }
            match a.time.end <= b.time.end {
                true => a = ours.next()?,
                false => b = others.next()?,
            }
        }
    }

    /// Its bank and offset, if it can have no others among `banks` banks.
    pub(super) fn only_place(&self, banks: usize) -> Option<(usize, u64)> {
        let allowed = self.banks & all_banks(banks);
        let offset = self.offset.filter(|_| allowed.is_power_of_two())?;
        Some((allowed.trailing_zeros() as usize, offset))
    }

    /// Sorts by who chooses a bank first: the fixed, those that have no choice, the most used.
    pub(super) fn precedence(&self, banks: usize) -> (bool, bool, Reverse<u64>) {
        let has_choice = (self.banks & all_banks(banks)).count_ones() > 1;
        let uses = if has_choice { self.uses } else { 0 };
        let is_free = self.offset.is_none();
        (is_free, has_choice, Reverse(uses))
    }

    fn fault(&self, banks: usize) -> Option<Fault> {
        let mut from = self.lower;
        let mut fits = |gap: &Gap| {
            let in_order = core::mem::replace(&mut from, gap.upper) <= gap.lower;
            in_order && gap.lower <= gap.upper && gap.upper <= self.upper
        };
        let keeps_its_own = |gap: &Gap| gap.kept_start <= gap.kept_end && gap.kept_end <= self.size;
        Some(if self.lower > self.upper {
            Fault::BackwardLifetime
        } else if self.align == 0 {
            Fault::ZeroAlignment
        } else if self.offset.is_some_and(|offset| offset % self.align != 0) {
            Fault::MisalignedOffset
        } else if !self.gaps.iter().all(&mut fits) {
            Fault::MisplacedGap
        } else if !self.gaps.iter().all(keeps_its_own) {
            Fault::MisplacedWindow
        } else if !(0..banks).any(|bank| self.allows(bank)) {
            Fault::NoBank
        } else {
            return None;
        })
    }
}

/// A bit for each of 1 to 32 banks.
pub(super) fn all_banks(banks: usize) -> u32 {
    u32::MAX >> (MAX_BANKS - banks)
}

/// Checks a problem, and gives a size of bank in which any plan without waste fits.
///
/// All banks at that size are under 2⁶³ bytes, so the sum of an offset and a size can't overflow.
pub(super) fn validate(buffers: &[Buffer<'_>], banks: usize) -> Result<u64, PlanError> {
    if !(1..=MAX_BANKS).contains(&banks) {
        return Err(PlanError::InvalidArgument("there must be 1 to 32 banks"));
    }
    let room_in_each = i64::MAX as u64 / banks as u64;
    let (mut stacked, mut highest_fixed, mut parts) = (0u64, 0, 0);
    for (id, buffer) in buffers.iter().enumerate() {
        // Padding below it, and above.
        let padding = buffer.align.saturating_sub(1).saturating_mul(2);
        let room = buffer.size.saturating_add(padding);
        stacked = stacked.saturating_add(room);
        highest_fixed = buffer.offset.unwrap_or(0).max(highest_fixed);
        let overflows = stacked.saturating_add(highest_fixed) > room_in_each;
        if let Some(fault) = buffer.fault(banks).or(overflows.then_some(Fault::Overflow)) {
            return Err(PlanError::Invalid { buffer: id, fault });
        }
        parts += 1 + buffer.gaps.len();
        if parts > MAX_BUFFERS {
            let limit = "there are more than 2^28 buffers and gaps";
            return Err(PlanError::InvalidArgument(limit));
        }
    }
    Ok(stacked + highest_fixed)
}

/// A time during a buffer's life when others may have its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct Gap {
    /// The first idle moment.
    pub lower: i64,
    /// The first moment after the gap.
    pub upper: i64,
    /// The first byte of the window that stays in use, from the buffer's start.
    pub kept_start: u64,
    /// The byte after that window.
    pub kept_end: u64,
}

impl Gap {
    /// None of the buffer is in use during `time`.
    pub const fn new(time: Range<i64>) -> Self {
        Self {
            lower: time.start,
            upper: time.end,
            kept_start: 0,
            kept_end: 0,
        }
    }

    /// This window of the buffer's bytes stays in use.
    pub const fn keeping(self, window: Range<u64>) -> Self {
        Self {
            kept_start: window.start,
            kept_end: window.end,
            ..self
        }
    }
}

/// Some of a buffer's bytes, for some of its life.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stretch {
    /// When they are in use.
    pub time: Range<i64>,
    /// Which they are, from the buffer's start.
    pub bytes: Range<u64>,
}
