//! Borrowed ranges of a buffer.

use super::AccessTracker;
use crate::{Buffer, Error};
use std::ops::{Bound, RangeBounds};
use stowmem_core::backend::Region;

/// A range of device memory to read. `&Buffer` converts to one.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub(crate) tracker: &'a AccessTracker,
    pub(crate) span: Span,
}

/// A range of device memory to write. `&mut Buffer` converts to one.
pub struct ViewMut<'a> {
    pub(crate) tracker: &'a mut AccessTracker,
    pub(crate) span: Span,
}

#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub address: u64,
    pub len: u64,
}

impl Span {
    #[inline]
    pub fn new(address: u64, len: u64) -> Self {
        Self { address, len }
    }

    pub fn narrow(self, range: impl RangeBounds<u64>) -> Result<Self, Error> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        if start > end || end > self.len {
            let len = self.len;
            return Err(Error::OutOfBounds { start, end, len });
        }
        Ok(Self::new(self.address + start, end - start))
    }
}

impl Buffer {
    /// As [`View::region`].
    pub fn region(&self) -> Option<(Region, u64)> {
        View::from(self).region()
    }

    pub(crate) fn span(&self) -> Span {
        Span::new(self.own_address(), self.len())
    }
}

impl<'a> View<'a> {
    #[inline]
    pub(crate) fn new(tracker: &'a AccessTracker, span: Span) -> Self {
        Self { tracker, span }
    }

    /// A range of this range.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`].
    pub fn view(self, range: impl RangeBounds<u64>) -> Result<Self, Error> {
        Ok(Self::new(self.tracker, self.span.narrow(range)?))
    }

    /// The backend's region that it lies in, and its offset there: for a backend that names memory
    /// by a handle, which it keeps in the region's token. `None` if it is empty, or lies in pages.
    ///
    /// It searches the device's regions under its lock, so ask once for each buffer.
    pub fn region(self) -> Option<(Region, u64)> {
        let address = (!self.is_empty()).then_some(self.address())?;
        let region = (self.tracker.home.pool()).with_pool(|pool| pool.region_of(address))?;
        Some((region, address - region.address))
    }
}

impl<'a> ViewMut<'a> {
    #[inline]
    pub(crate) fn new(tracker: &'a mut AccessTracker, span: Span) -> Self {
        Self { tracker, span }
    }

    /// A range of this range, to read.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`].
    pub fn view(&self, range: impl RangeBounds<u64>) -> Result<View<'_>, Error> {
        View::from(self).view(range)
    }

    /// A range of this range.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`].
    pub fn view_mut(self, range: impl RangeBounds<u64>) -> Result<Self, Error> {
        Ok(Self::new(self.tracker, self.span.narrow(range)?))
    }
}

/// Gives a type whose references convert to a [`View`] the methods that go through one.
macro_rules! readable {
    ($memory:ty) => {
        impl $memory {
            /// A range of it, by offsets in bytes.
            ///
            /// # Errors
            /// [`Error::OutOfBounds`].
            pub fn view(&self, range: impl std::ops::RangeBounds<u64>) -> Result<View<'_>, Error> {
                View::from(self).view(range)
            }

            /// The contents, once queued writes have ended.
            ///
            /// # Errors
            /// As [`View::as_slice`].
            pub fn as_slice<T: $crate::Plain>(&self) -> Result<&[T], Error> {
                View::from(self).as_slice()
            }
        }

        impl stowmem_core::plan::Memory for $memory {
            fn addresses(&self) -> std::ops::Range<u64> {
                let view = View::from(self);
                view.address()..view.address() + view.len()
            }
        }
    };
}

/// As `readable`, for a type whose references convert to a [`ViewMut`] too.
macro_rules! writable {
    ($memory:ty) => {
        $crate::device::readable!($memory);

        impl $memory {
            /// A range of it to write, by offsets in bytes.
            ///
            /// # Errors
            /// [`Error::OutOfBounds`].
            pub fn view_mut(
                &mut self,
                range: impl std::ops::RangeBounds<u64>,
            ) -> Result<ViewMut<'_>, Error> {
                ViewMut::from(self).view_mut(range)
            }

            /// The contents, once all queued work on them has ended.
            ///
            /// # Errors
            /// As [`View::as_slice`].
            pub fn as_mut_slice<T: $crate::Plain>(&mut self) -> Result<&mut [T], Error> {
                ViewMut::from(self).into_mut_slice()
            }
        }

        impl<'a> From<&'a mut $memory> for View<'a> {
            fn from(memory: &'a mut $memory) -> Self {
                Self::from(&*memory)
            }
        }
    };
}
pub(crate) use readable;
pub(crate) use writable;

writable!(Buffer);

macro_rules! describe_span {
    ($view:ident) => {
        impl $view<'_> {
            /// The device address of the first byte.
            pub fn address(&self) -> u64 {
                self.tracker.expose();
                self.span.address
            }

            /// The length in bytes.
            pub fn len(&self) -> u64 {
                self.span.len
            }

            /// Whether it has no bytes.
            pub fn is_empty(&self) -> bool {
                self.span.len == 0
            }
        }

        debug_as!(
            $view<'_>,
            |it| "{}({} bytes at {:#x})",
            stringify!($view),
            it.len(),
            it.span.address
        );
    };
}

describe_span!(View);
describe_span!(ViewMut);

impl<'a> From<&'a Buffer> for View<'a> {
    fn from(buffer: &'a Buffer) -> Self {
        Self::new(&buffer.tracker, buffer.span())
    }
}

impl<'a> From<&'a mut Buffer> for ViewMut<'a> {
    fn from(buffer: &'a mut Buffer) -> Self {
        let span = buffer.span();
        Self::new(&mut buffer.tracker, span)
    }
}

impl<'a> From<&'a ViewMut<'_>> for View<'a> {
    fn from(view: &'a ViewMut<'_>) -> Self {
        Self::new(view.tracker, view.span)
    }
}

impl<'a> From<&'a mut ViewMut<'_>> for ViewMut<'a> {
    fn from(view: &'a mut ViewMut<'_>) -> Self {
        Self::new(view.tracker, view.span)
    }
}
