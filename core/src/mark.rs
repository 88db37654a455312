//! Marks: which queued work may still be using a free block.

use crate::Error;

/// An ordered queue of work, such as a stream.
///
/// A block freed on a timeline can be reused on that timeline at once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timeline(u16);

impl Timeline {
    /// The timeline of requests that name none.
    pub const DEFAULT: Self = Self(0);
    /// How many timelines there can be.
    pub const COUNT: usize = 1 << 12;

    /// The timeline with this index, if it is below [`Timeline::COUNT`].
    ///
    /// Bookkeeping grows with the highest index in use, so keep indices dense.
    pub const fn new(index: usize) -> Option<Self> {
        if index < Self::COUNT {
            Some(Self(index as u16))
        } else {
            None
        }
    }

    /// The index given to [`Timeline::new`].
    #[inline]
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

/// A point on a timeline: all its work up to and including an epoch.
///
/// Epoch 0 stands for no work, and is always finished.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Mark(u64);

impl Mark {
    /// No work at all.
    pub const IDLE: Self = Self(0);
    /// The last epoch. Later ones are clamped to it.
    pub const MAX_EPOCH: u64 = (1 << 48) - 1;

    /// The work on `timeline` up to `epoch`.
    #[inline]
    pub const fn new(timeline: Timeline, epoch: u64) -> Self {
        let epoch = if epoch > Self::MAX_EPOCH {
            Self::MAX_EPOCH
        } else {
            epoch
        };
        Self(epoch << 16 | (timeline.0 as u64) << 4)
    }

    /// The timeline that the work is on.
    #[inline]
    pub const fn timeline(self) -> Timeline {
        Timeline(self.0 as u16 >> 4)
    }

    /// The last epoch that the mark covers.
    #[inline]
    pub const fn epoch(self) -> u64 {
        self.0 >> 16
    }

    /// Whether the mark covers no work.
    #[inline]
    pub const fn is_idle(self) -> bool {
        self.epoch() == 0
    }

    /// The mark as one word whose low four bits are zero. On one timeline, a
    /// later epoch is a larger word.
    #[inline]
    pub(crate) const fn to_bits(self) -> u64 {
        self.0
    }

    /// Ignores the low four bits.
    #[inline]
    pub(crate) const fn from_bits(bits: u64) -> Self {
        Self(bits & !0xf)
    }
}

impl core::fmt::Debug for Mark {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        write!(f, "Mark({}@{})", self.timeline().0, self.epoch())
    }
}

/// How far timelines have come. A pool asks only when the requesting
/// timeline's own free blocks can't serve a request.
///
/// `()` is the progress of a program with no queued work: only idle marks are
/// finished.
///
/// A pool believes the answers, as it does the mark of a free. So `unsafe` code that
/// queues work on a pool's blocks must trust whoever can call that pool.
pub trait Progress {
    /// Whether the work is known to have ended. Must not block, and must not go
    /// back from true to false.
    fn is_finished(&mut self, mark: Mark) -> bool;

    /// Whether [`Progress::order_after`] could make the requesting timeline
    /// wait for `mark`.
    fn can_order_after(&mut self, mark: Mark) -> bool {
        let _ = mark;
        false
    }

    /// Makes later work on the requesting timeline wait for `mark`, without
    /// blocking the caller.
    fn order_after(&mut self, mark: Mark) -> Result<(), Error> {
        Err(Error::WouldBlock { mark })
    }
}

impl Progress for () {
    fn is_finished(&mut self, mark: Mark) -> bool {
        mark.is_idle()
    }
}

impl<P: Progress + ?Sized> Progress for &mut P {
    fn is_finished(&mut self, mark: Mark) -> bool {
        (**self).is_finished(mark)
    }

    fn can_order_after(&mut self, mark: Mark) -> bool {
        (**self).can_order_after(mark)
    }

    fn order_after(&mut self, mark: Mark) -> Result<(), Error> {
        (**self).order_after(mark)
    }
}
