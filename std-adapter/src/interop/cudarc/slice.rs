//! Typed memory that implements cudarc's traits, and tells stowmem which streams use it.

use super::{PER_THREAD, Pool, raw};
use crate::timeline::Fence;
use crate::{Buffer, Error, Plain, Stream, View, ViewMut};
use cudarc::driver::sys::{CUdeviceptr, CUresult};
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, DeviceSlice, DriverError, SyncOnDrop,
};
use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

/// What a [`Slice`] can be made of: a [`Buffer`], a [`View`] or a [`ViewMut`].
pub trait Memory: sealed::Readable {}

mod sealed {
    pub trait Readable {
        fn whole(&self) -> crate::View<'_>;
    }

    pub trait Writable: super::Memory {
        fn whole_mut(&mut self) -> crate::ViewMut<'_>;
    }
}
use sealed::{Readable, Writable};

impl Memory for View<'_> {}

impl Readable for View<'_> {
    fn whole(&self) -> View<'_> {
        *self
    }
}

macro_rules! writable {
    ($($memory:ty),*) => {$(
        impl Memory for $memory {}

        impl Readable for $memory {
            fn whole(&self) -> View<'_> {
                self.into()
            }
        }

        impl Writable for $memory {
            fn whole_mut(&mut self) -> ViewMut<'_> {
                self.into()
            }
        }
    )*};
}
writable!(Buffer, ViewMut<'_>);

/// Values of `T` in device memory, which go wherever cudarc takes a `DevicePtr` or a
/// `DevicePtrMut`. Uses on different streams are ordered, and the memory outlives them.
///
/// A use on another device's stream blocks the host, before and after. cudarc's traits
/// can't fail, so if a use can't be ordered, as on a stream that is being captured, the
/// next call on its context returns the error.
pub struct Slice<T, M = Buffer> {
    memory: M,
    streams: Streams,
    values: PhantomData<T>,
}

#[derive(Clone)]
struct Streams {
    pool: Pool,
    /// The stream that the slice was made on, by cudarc's handle and by ours.
    theirs: Arc<CudaStream>,
    ours: Stream,
}

impl Streams {
    fn handle(&self, stream: &CudaStream) -> Result<Cow<'_, Stream>, Error> {
        if *stream == *self.theirs && raw(stream) != PER_THREAD {
            // cudarc lets safe code capture a stream that we have adopted.
            self.ours.enter_uncaptured()?;
            Ok(Cow::Borrowed(&self.ours))
        } else {
            self.pool.borrow(stream).map(Cow::Owned)
        }
    }

    fn part<T, M>(&self, memory: M) -> Slice<T, M> {
        Slice {
            memory,
            streams: self.clone(),
            values: PhantomData,
        }
    }
}

/// A slice's address as a kernel's argument. It borrows the slice, so that it outlives the launch.
#[derive(Debug)]
#[repr(transparent)]
pub struct Arg<'a>(CUdeviceptr, PhantomData<&'a ()>);

// SAFETY: it is laid out as a device pointer.
unsafe impl DeviceRepr for Arg<'_> {}

impl Arg<'_> {
    /// The device address.
    pub fn address(&self) -> u64 {
        self.0
    }
}

impl<T, M: Memory> Slice<T, M> {
    pub(super) fn new(
        pool: &Pool,
        theirs: &Arc<CudaStream>,
        ours: Stream,
        memory: M,
    ) -> Result<Self, Error> {
        let whole = memory.whole();
        ours.require_same_device(&whole.tracker.home)?;
        if whole.len().checked_rem(size_of::<T>() as u64) != Some(0)
            || !whole.address().is_multiple_of(align_of::<T>() as u64)
        {
            let why = "the memory does not hold whole, aligned values of that type";
            return Err(Error::InvalidArgument(why));
        }
        whole.tracker.keep_awake(None)?.lend();
        let (pool, theirs) = (pool.clone(), theirs.clone());
        Ok(Streams { pool, theirs, ours }.part(memory))
    }

    /// Readies `stream` for a kernel that reads the values, and gives the argument for it.
    ///
    /// # Errors
    /// [`Error::ForeignHandle`] for another device's stream, or as [`Stream::reads`].
    pub fn reads(&self, stream: &CudaStream) -> Result<Arg<'_>, Error> {
        let address = self.streams.handle(stream)?.reads(self.memory.whole())?;
        Ok(Arg(address, PhantomData))
    }

    /// A range of the values, by index.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`], in bytes.
    pub fn view(&self, range: impl RangeBounds<usize>) -> Result<Slice<T, View<'_>>, Error> {
        let view = self.memory.whole().view(bytes_of::<T>(range))?;
        Ok(self.streams.part(view))
    }

    /// Gives back what it was made of. That is raw bytes, so any bytes must make a `T`:
    ///
    /// ```compile_fail,E0277
    /// fn bytes_of(flags: &mut stowmem::cudarc::Slice<bool>) -> stowmem::ViewMut<'_> {
    ///     flags.view_mut(..).unwrap().into_inner()
    /// }
    /// ```
    pub fn into_inner(self) -> M
    where
        T: Plain,
    {
        self.memory
    }
}

impl<T, M: Writable> Slice<T, M> {
    /// As [`Slice::reads`], for a kernel that writes.
    ///
    /// # Errors
    /// As [`Slice::reads`].
    pub fn writes(&mut self, stream: &CudaStream) -> Result<Arg<'_>, Error> {
        let address = (self.streams.handle(stream)?).writes(self.memory.whole_mut())?;
        Ok(Arg(address, PhantomData))
    }

    /// A range of the values to write, by index.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`], in bytes.
    pub fn view_mut(
        &mut self,
        range: impl RangeBounds<usize>,
    ) -> Result<Slice<T, ViewMut<'_>>, Error> {
        let view = self.memory.whole_mut().view_mut(bytes_of::<T>(range))?;
        Ok(self.streams.part(view))
    }
}

/// An index that overflows becomes an offset that is out of bounds.
fn bytes_of<T>(range: impl RangeBounds<usize>) -> (Bound<u64>, Bound<u64>) {
    let start_of = |index: usize| (index as u64).saturating_mul(size_of::<T>() as u64);
    let end_of = |index: usize| start_of(index.saturating_add(1));
    let start = match range.start_bound() {
        Bound::Excluded(&index) => Bound::Included(end_of(index)),
        bound => bound.cloned().map(start_of),
    };
    let end = match range.end_bound() {
        Bound::Included(&index) => Bound::Excluded(end_of(index)),
        bound => bound.cloned().map(start_of),
    };
    (start, end)
}

/// cudarc queues its work whatever we answer, so the host orders a use that wasn't tracked.
/// If it can't, the failure is left with the stream's context, as cudarc's own are.
fn guard<'a>(
    memory: View<'_>,
    stream: &'a CudaStream,
    tracked: Result<(), Error>,
) -> SyncOnDrop<'a> {
    let (waited, after) = match tracked {
        // A wait would spoil the capture.
        Ok(()) | Err(Error::Capturing) => (tracked, SyncOnDrop::Record(None)),
        Err(_) => (
            memory.tracker.fences().iter().try_for_each(Fence::wait),
            SyncOnDrop::sync_stream(stream),
        ),
    };
    let code = |error| match error {
        Error::Capturing => CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
        _ => CUresult::CUDA_ERROR_UNKNOWN,
    };
    (stream.context()).record_err(waited.map_err(|error| DriverError(code(error))));
    after
}

impl<T, M: Memory> DeviceSlice<T> for Slice<T, M> {
    fn len(&self) -> usize {
        self.memory.whole().len() as usize / size_of::<T>()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        &self.streams.theirs
    }
}

impl<T, M: Memory> DevicePtr<T> for Slice<T, M> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        let tracked = self.reads(stream).map(drop);
        let memory = self.memory.whole();
        (memory.address(), guard(memory, stream, tracked))
    }
}

impl<T, M: Writable> DevicePtrMut<T> for Slice<T, M> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        let tracked = self.writes(stream).map(drop);
        let memory = self.memory.whole();
        (memory.address(), guard(memory, stream, tracked))
    }
}

impl<T, M: fmt::Debug> fmt::Debug for Slice<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Slice").field(&self.memory).finish()
    }
}
