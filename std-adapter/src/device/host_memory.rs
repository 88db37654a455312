//! Memory that the host can touch: typed slices of it, and a device's pinned pool.

use super::{AccessTracker, DeviceState, Span};
use crate::sys::AnyBackend;
use crate::{Backend, Budget, Device, Error, Limit, Stream, View, ViewMut};
use std::ptr::NonNull;
use std::sync::Arc;
use stowmem_core::backend::{HostAccess, Region};
use stowmem_core::{Heap, Request};

/// Plain data, which can be read from any bytes. The feature `half` adds `f16` and `bf16`.
///
/// # Safety
/// The type has no padding and no interior mutability, and every bit pattern is a valid value.
pub unsafe trait Plain: Copy + Send + Sync + 'static {}

macro_rules! plain {
    ($($number:ty)*) => {$(
        // SAFETY: a number has no padding, and any bits make one.
        unsafe impl Plain for $number {}
    )*};
}
plain!(u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize f32 f64);
#[cfg(feature = "half")]
plain!(half::f16 half::bf16);

// SAFETY: an array adds no padding to its elements.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}

/// The host's pointer to `span`, if it holds whole, aligned values of `T` and is coherent.
pub(crate) fn pointer_to<T: Plain>(
    tracker: &AccessTracker,
    span: Span,
) -> Result<NonNull<[T]>, Error> {
    let (values, access) = host_side(tracker, span)?;
    let why = "lasting access to memory that is not coherent: use upload, download or as_slice";
    access
        .is_coherent()
        .then_some(values)
        .ok_or(Error::Unsupported(why))
}

/// As [`pointer_to`], for a caller who flushes and invalidates.
fn host_side<T: Plain>(
    tracker: &AccessTracker,
    span: Span,
) -> Result<(NonNull<[T]>, &dyn HostAccess), Error> {
    tracker.refuse_temporary()?;
    let access = tracker.home.backend().host_access();
    let access = access.ok_or(Error::Unsupported("access from the host"))?;
    let bytes = isize::try_from(span.len)
        .map_err(|_| Error::SizeOverflow {
            requested_bytes: span.len,
        })?
        .unsigned_abs();
    if bytes.checked_rem(size_of::<T>()) != Some(0) {
        let why = "the length is not a whole number of values of that type";
        return Err(Error::InvalidArgument(why));
    }
    let first = if bytes == 0 {
        NonNull::dangling()
    } else {
        access.pointer(span.address).cast::<T>()
    };
    if !first.is_aligned() {
        let why = "the address is not aligned for that type";
        return Err(Error::InvalidArgument(why));
    }
    Ok((
        NonNull::slice_from_raw_parts(first, bytes / size_of::<T>()),
        access,
    ))
}

impl<'a> View<'a> {
    /// The contents, once queued writes have ended.
    ///
    /// # Errors
    /// [`Error::Unsupported`] unless the host can touch this memory, and
    /// [`Error::InvalidArgument`] unless it holds whole, aligned values.
    pub fn as_slice<T: Plain>(self) -> Result<&'a [T], Error> {
        let awake = self.tracker.keep_awake(None)?;
        self.slice_while_awake().inspect(|_| awake.lend())
    }

    /// For a caller who keeps the memory awake for as long as it uses the result.
    pub(crate) fn slice_while_awake<T: Plain>(self) -> Result<&'a [T], Error> {
        let (values, access) = host_side(self.tracker, self.span)?;
        self.tracker.wait_for_writes()?;
        if !self.is_empty() {
            // SAFETY: the memory is live, and the host flushes whatever it writes at once.
            unsafe { access.invalidate(self.span.address, self.len()) }?;
        }
        // SAFETY: the memory is live and initialised, and any bytes are a `T`. Its
        // writes have ended, and the borrow keeps more from being queued.
        Ok(unsafe { values.as_ref() })
    }
}

impl<'a> ViewMut<'a> {
    /// The contents, once all queued work on them has ended.
    ///
    /// # Errors
    /// As [`View::as_slice`]. Memory that is not coherent is refused, since nothing would flush it.
    pub fn into_mut_slice<T: Plain>(self) -> Result<&'a mut [T], Error> {
        let awake = self.tracker.keep_awake(None)?;
        let mut values = pointer_to(self.tracker, self.span)?;
        self.tracker.wait_for_all()?;
        awake.lend();
        // SAFETY: the memory is live and initialised, and any bytes are a `T`. Its
        // work has ended, and the exclusive borrow keeps more from being queued.
        Ok(unsafe { values.as_mut() })
    }

    /// Has `write` change the bytes once all queued work on them has ended, coherent or not.
    pub(crate) fn write_on_host(self, write: impl FnOnce(&mut [u8])) -> Result<(), Error> {
        let _awake = self.tracker.keep_awake(None)?;
        host_side::<u8>(self.tracker, self.span)?;
        self.tracker.wait_for_all()?;
        let (mut bytes, access) = host_side(self.tracker, self.span)?;
        if self.is_empty() {
            return Ok(());
        }
        // SAFETY: as for a slice. What shares its granules has the same tracker, and so is idle
        // too. Their bytes are flushed as well, which is why they are made fresh first.
        unsafe {
            access.invalidate(self.span.address, self.len())?;
            write(bytes.as_mut());
            access.flush(self.span.address, self.len())
        }
    }
}

impl Stream {
    /// Whether the host can keep pointers to this device's memory.
    pub(crate) fn has_coherent_memory(&self) -> bool {
        (self.backend().host_access()).is_some_and(|access| access.is_coherent())
    }
}

impl Device {
    /// A pool of the host memory that this device copies to and from without
    /// blocking: pinned memory, on CUDA. Its buffers give slices, and go into
    /// [`Stream::copy`](crate::Stream::copy) on this device's streams.
    ///
    /// # Errors
    /// [`Error::Unsupported`] if the backend has no such memory.
    pub fn host_memory(&self) -> Result<Device, Error> {
        let mut host = self.device_state().host.lock();
        if let Some(host) = &*host {
            return Ok(host.clone());
        }
        let device = self.device_state();
        Ok(host
            .insert(device.new_host_pool(&device.host_budget)?)
            .clone())
    }
}

impl DeviceState {
    /// A device on the backend's host memory, held `within` a budget under its own for that.
    pub fn new_host_pool(&self, within: &Budget) -> Result<Device, Error> {
        let memory = HostMemory(self.backend.clone());
        memory.inner()?;
        let held = within.child("device", Limit::Unlimited)?;
        let mut state = Self::new(Arc::new(memory), Heap::new(), held);
        state.shares_backend_under = Some(self.host_budget.clone());
        Device::around(state)
    }
}

/// A backend's host memory, as a backend that keeps its owner alive.
struct HostMemory(AnyBackend);

impl HostMemory {
    fn inner(&self) -> Result<&dyn Backend, Error> {
        self.0
            .host_memory()
            .ok_or(Error::Unsupported("host memory"))
    }
}

// SAFETY: every call goes to one backend, which keeps the promises itself.
unsafe impl Backend for HostMemory {
    fn acquire(&self, request: Request<'_>) -> Result<Region, Error> {
        self.inner()?.acquire(request)
    }

    unsafe fn release(&self, region: Region) -> Result<(), Error> {
        // SAFETY: the caller's promise is about this same backend.
        unsafe { self.inner()?.release(region) }
    }

    fn capacity(&self) -> Option<u64> {
        self.inner().ok()?.capacity()
    }

    fn granule(&self) -> u64 {
        self.inner().map_or(1, Backend::granule)
    }

    fn host_access(&self) -> Option<&dyn HostAccess> {
        self.inner().ok()?.host_access()
    }
}
