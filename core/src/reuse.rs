//! The rules for marked memory that every placement shares.

use crate::backend::{Backend, Capabilities, Region};
use crate::supply::Supply;
use crate::{Error, Mark, Progress, Timeline};

/// A free block's mark or a live block's serial number, in one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp(pub u64);

impl Stamp {
    /// Of a bookkeeping entry that stands for no block.
    pub const UNUSED: Self = Self(2);
    /// The serial number before the first.
    pub const FIRST: Self = Self(1);

    #[inline]
    pub const fn free(mark: Mark) -> Self {
        Self(mark.to_bits())
    }

    /// Steps a serial number on, and gives it.
    #[inline]
    pub fn advance(&mut self) -> Self {
        self.0 = self.0.wrapping_add(4);
        *self
    }

    #[inline]
    pub fn is_live(self) -> bool {
        self.0 & 1 == 1
    }

    #[inline]
    pub fn is_free(self) -> bool {
        self.0 & 3 == 0
    }

    #[inline]
    pub fn mark(self) -> Mark {
        Mark::from_bits(self.0)
    }
}

impl Mark {
    /// Whether `timeline` may use the memory without asking anyone.
    #[inline]
    pub(crate) fn admits(self, timeline: Timeline) -> bool {
        self.timeline() == timeline || self.is_idle()
    }

    /// One mark that covers both, if there is one.
    #[inline]
    pub(crate) fn join(self, other: Self) -> Option<Self> {
        let (early, late) = if self.to_bits() < other.to_bits() {
            (self, other)
        } else {
            (other, self)
        };
        early.admits(late.timeline()).then_some(late)
    }

    /// One mark that covers them all, if there is one.
    pub(crate) fn join_all(marks: impl IntoIterator<Item = Self>) -> Option<Self> {
        marks.into_iter().try_fold(Self::IDLE, Self::join)
    }

    /// Whether there is no work, or it has finished.
    pub(crate) fn is_over(self, progress: &mut dyn Progress) -> bool {
        self.is_idle() || progress.is_finished(self)
    }

    /// Idle, if the work has finished.
    pub(crate) fn settled(self, progress: &mut dyn Progress) -> Self {
        if self.is_over(progress) {
            Self::IDLE
        } else {
            self
        }
    }
}

/// Makes `timeline` wait for those of `marks` that are other timelines'. If it
/// can't wait for them all, it waits for none.
pub(crate) fn order_after_all(
    marks: impl Iterator<Item = Mark> + Clone,
    timeline: Timeline,
    progress: &mut dyn Progress,
) -> Result<(), Error> {
    let mut foreign = marks.filter(|mark| !mark.admits(timeline));
    if let Some(mark) = foreign
        .clone()
        .find(|&mark| !progress.can_order_after(mark))
    {
        return Err(Error::WouldBlock { mark });
    }
    foreign.try_for_each(|mark| progress.order_after(mark))
}

pub(crate) fn keeps_marks(backend: &dyn Backend) -> bool {
    backend.capabilities().contains(Capabilities::MARKS)
}

/// Gives a region back if the backend can take it with `mark`, and says whether it did.
///
/// `forget` takes the region out of the placement. It also runs if the call unwinds: a refund
/// runs wakers, here or in a parent pool, and by then the region is gone.
pub(crate) fn try_release(
    supply: &mut dyn Supply,
    region: Region,
    mark: Mark,
    forget: impl FnOnce(),
) -> Result<bool, Error> {
    struct OnDrop<F: FnOnce()>(Option<F>);
    impl<F: FnOnce()> Drop for OnDrop<F> {
        fn drop(&mut self) {
            self.0.take().into_iter().for_each(|call| call());
        }
    }

    if !mark.is_idle() && !keeps_marks(supply.backend()) {
        return Ok(false);
    }
    let mut forget = OnDrop(Some(forget));
    let released = supply.release(Region { mark, ..region });
    released.inspect_err(|_| forget.0 = None).map(|()| true)
}

/// Gives a region back as its pool is dropped. `mark` covers its work, if one can.
///
/// The pool has waited for the device unless the backend can take that mark. A
/// region whose work is neither covered nor waited for is never given back.
pub(crate) fn release_at_drop(supply: &mut dyn Supply, region: Region, mark: Option<Mark>) {
    let backend = supply.backend();
    let mark = match mark {
        _ if !keeps_marks(backend) => Mark::IDLE,
        Some(mark) => mark,
        None if backend.streams().is_some() => Mark::IDLE,
        None => return,
    };
    // Nobody is left to tell of a failure.
    let _ = supply.release(Region { mark, ..region });
}

/// Whether giving memory back might help a call that failed so.
pub(crate) fn wants_room(error: &Error) -> bool {
    error.is_shortage() || matches!(error, Error::BookkeepingFull { .. })
}

/// Checks a granule that a `const` builder could not refuse.
pub(crate) fn check_granule(granule: u64) -> Result<(), Error> {
    if granule.is_power_of_two() {
        Ok(())
    } else {
        Err(Error::BadAlignment { align: granule })
    }
}

/// `address` rounded up to `align`, a power of two.
#[inline]
pub(crate) fn align_up(address: u64, align: u64) -> Option<u64> {
    Some(address.checked_add(align - 1)? & !(align - 1))
}
