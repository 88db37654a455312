//! Typed buffers, and parts of them that are owned.
//!
//! A1. The arrays that share a buffer never overlap, so each keeps track of its own uses.
//! A2. The buffer's own tracker has the uses of the arrays that are gone. It is freed with the last.

use crate::device::{AccessTracker, Span};
use crate::pool::GRANULE;
use crate::{Buffer, Error, Plain, Rejected, Request, Stream, View, ViewMut};
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

/// Device memory that holds values of `T`. Its lengths and ranges count values, not bytes.
///
/// Like a [`Buffer`], it converts to a [`View`] or a [`ViewMut`], and is freed in stream order.
/// It can be [split](Array::split_off) into parts that threads and streams use independently.
///
/// ```
/// # use stowmem::{Device, host::Host};
/// let stream = Device::new(Host::new())?.new_stream()?;
/// let mut first = stream.alloc_array::<u32>(5)?;
/// stream.queue_upload(&mut first, &[1, 2, 3, 4, 5])?;
/// let second = first.split_off(2)?;
/// assert_eq!(second.to_vec(&stream)?, [3, 4, 5]);
/// # Ok::<(), stowmem::Error>(())
/// ```
pub struct Array<T> {
    tracker: AccessTracker,
    span: Span,
    whole: Arc<Buffer>,
    values: PhantomData<T>,
}

impl Stream {
    /// Allocates room for `len` values. For a tag or a budget, convert a [`Buffer`] with `try_into`.
    ///
    /// # Errors
    /// As [`Stream::alloc`].
    pub fn alloc_array<T: Plain>(&self, len: u64) -> Result<Array<T>, Error> {
        Ok(self.alloc(Array::<T>::request_for(len)?)?.try_into()?)
    }
}

/// It is refused unless the buffer holds whole values.
impl<T: Plain> TryFrom<Buffer> for Array<T> {
    type Error = Rejected<Buffer>;

    fn try_from(mut buffer: Buffer) -> Result<Self, Self::Error> {
        if buffer.len().checked_rem(Self::VALUE_BYTES) != Some(0) {
            let why = "the length is not a whole number of values of that type";
            return Err(Rejected::new(buffer, Error::InvalidArgument(why)));
        }
        let unused = AccessTracker::new(buffer.tracker.home.clone());
        Ok(Self {
            tracker: std::mem::replace(&mut buffer.tracker, unused),
            span: buffer.span(),
            whole: Arc::new(buffer),
            values: PhantomData,
        })
    }
}

impl<T: Plain> Array<T> {
    const VALUE_BYTES: u64 = size_of::<T>() as u64;

    fn request_for(len: u64) -> Result<Request<'static>, Error> {
        let requested_bytes = u64::MAX;
        let bytes =
            (len.checked_mul(Self::VALUE_BYTES)).ok_or(Error::SizeOverflow { requested_bytes })?;
        Ok(Request::new(bytes).align(align_of::<T>() as u64))
    }

    /// The device address of the first value.
    pub fn address(&self) -> u64 {
        View::from(self).address()
    }

    /// How many values it holds.
    pub fn len(&self) -> u64 {
        self.span.len / Self::VALUE_BYTES
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.span.len == 0
    }

    fn span_of(&self, range: impl RangeBounds<u64>) -> Result<Span, Error> {
        let values = Span::new(0, self.len()).narrow(range)?;
        let address = self.span.address + values.address * Self::VALUE_BYTES;
        Ok(Span::new(address, values.len * Self::VALUE_BYTES))
    }

    /// A range of its values.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`].
    pub fn view(&self, range: impl RangeBounds<u64>) -> Result<View<'_>, Error> {
        Ok(View::new(&self.tracker, self.span_of(range)?))
    }

    /// A range of its values to write.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`].
    pub fn view_mut(&mut self, range: impl RangeBounds<u64>) -> Result<ViewMut<'_>, Error> {
        let span = self.span_of(range)?;
        Ok(ViewMut::new(&mut self.tracker, span))
    }

    /// The values, once queued writes have ended.
    ///
    /// # Errors
    /// As [`View::as_slice`].
    pub fn as_slice(&self) -> Result<&[T], Error> {
        View::from(self).as_slice()
    }

    /// The values, once all queued work on them has ended.
    ///
    /// # Errors
    /// As [`ViewMut::into_mut_slice`].
    pub fn as_mut_slice(&mut self) -> Result<&mut [T], Error> {
        ViewMut::from(self).into_mut_slice()
    }

    /// Downloads the values, from memory of any kind.
    ///
    /// # Errors
    /// As [`Stream::download`], or [`Error::BookkeepingFull`] if the host has no room for them.
    pub fn to_vec(&self, stream: &Stream) -> Result<Vec<T>, Error> {
        let (mut values, len) = (
            Vec::new(),
            usize::try_from(self.len()).unwrap_or(usize::MAX),
        );
        (values.try_reserve_exact(len)).map_err(|_| Error::BookkeepingFull {
            what: "values on the host",
        })?;
        // SAFETY: any bits make a value of plain data.
        values.resize(len, unsafe { std::mem::zeroed() });
        stream.download(&mut values, self)?;
        Ok(values)
    }

    /// Keeps the first `len` values, and gives the rest as an array of their own. Nothing moves
    /// or waits. The memory is freed, and its budget refunded, when all the parts are dropped.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`]. Memory that the host sees but that is not coherent can be split
    /// only at a multiple of 256 bytes.
    pub fn split_off(&mut self, len: u64) -> Result<Self, Error> {
        let rest = self.span_of(len..)?;
        let access = self.tracker.home.backend().host_access();
        if access.is_some_and(|it| !it.is_coherent()) && !rest.address.is_multiple_of(GRANULE) {
            let why = "memory that is not coherent is split at multiples of 256 bytes";
            return Err(Error::InvalidArgument(why));
        }
        self.span.len -= rest.len;
        Ok(Self {
            tracker: self.tracker.fork(),
            span: rest,
            whole: self.whole.clone(),
            values: PhantomData,
        })
    }

    /// Changes its length, as [`Stream::reallocate`] does. A part of a split array moves to memory of its own.
    ///
    /// # Errors
    /// As [`Stream::reallocate`]. The array is unchanged.
    pub fn resize(&mut self, stream: &Stream, len: u64) -> Result<(), Error> {
        let request = Self::request_for(len)?;
        let starts_whole = self.span.address == self.whole.address();
        let Some(whole) = Arc::get_mut(&mut self.whole).filter(|_| starts_whole) else {
            *self = stream
                .moved(&self.whole, (&*self).into(), request)?
                .try_into()?;
            return Ok(());
        };
        self.tracker.absorb(&whole.tracker);
        std::mem::swap(&mut self.tracker, &mut whole.tracker);
        let outcome = stream.reallocate(whole, request);
        let unused = AccessTracker::new(whole.tracker.home.clone());
        self.tracker = std::mem::replace(&mut whole.tracker, unused);
        outcome.map(|()| self.span = whole.span())
    }
}

impl<T> Drop for Array<T> {
    fn drop(&mut self) {
        self.whole.tracker.absorb(&self.tracker);
    }
}

impl<'a, T> From<&'a Array<T>> for View<'a> {
    fn from(array: &'a Array<T>) -> Self {
        Self::new(&array.tracker, array.span)
    }
}

impl<'a, T> From<&'a mut Array<T>> for View<'a> {
    fn from(array: &'a mut Array<T>) -> Self {
        Self::from(&*array)
    }
}

impl<'a, T> From<&'a mut Array<T>> for ViewMut<'a> {
    fn from(array: &'a mut Array<T>) -> Self {
        Self::new(&mut array.tracker, array.span)
    }
}

impl<T: Plain> std::fmt::Debug for Array<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "Array({} values at {:#x})",
            self.len(),
            self.span.address
        )
    }
}
