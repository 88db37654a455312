//! Streams: ours, and the caller's.
//!
//! H1. A stream is adopted exactly while a handle from `stowmem_stream_adopt` is open.
//!     Other handles, a thread's recent streams and live memory don't prolong that.

use crate::args::{give, give_handle, required};
use crate::callback::refuse_in_handler;
use crate::device::{Driver, admitted, device_of, stowmem_device};
use crate::process::{Birth, lock, process};
use crate::status::{Failure, guard, stowmem_status};
use std::ffi::{c_int, c_void};
use stowmem::internal::StreamInternals;
use stowmem::{Device, Error, RawStream, Stream};

/// A queue of work on a device, and the way to allocate on it.
pub struct stowmem_stream {
    stream: Stream,
    birth: Birth,
    origin: Origin,
    pub(crate) driver: Driver,
}

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Made,
    Borrowed,
    Adopted,
    /// A graph pool lends it to its captures, and owns the handle.
    Lent,
}

impl stowmem_stream {
    pub(crate) fn lent(stream: &Stream) -> Self {
        Self {
            stream: stream.clone(),
            birth: Birth::now(),
            origin: Origin::Lent,
            driver: Driver::Pool,
        }
    }

    /// Whether the caller may destroy the stream itself once this handle is closed.
    pub(crate) fn is_the_callers(&self) -> bool {
        matches!(self.origin, Origin::Borrowed | Origin::Adopted) && self.stream.id() != 0
    }
}

impl Drop for stowmem_stream {
    fn drop(&mut self) {
        if self.origin != Origin::Adopted {
            return;
        }
        let mut adopted = lock(&process().adopted);
        if let Some(index) = adopted.iter().position(|it| *it == self.stream) {
            adopted.swap_remove(index);
        }
        if !adopted.contains(&self.stream) {
            // SAFETY: by H1, only handles that borrow are left. No worker touches the stream:
            // moves use streams of their own, and one of the caller's can't wait for memory.
            unsafe { self.stream.disown() };
        }
    }
}

#[inline]
pub(crate) fn stream_of(stream: Option<&stowmem_stream>) -> Result<&Stream, Failure> {
    let stream = required(stream, "the stream")?;
    stream.birth.admit().map(|()| &stream.stream)
}

/// # Safety
/// `out` is null or valid.
unsafe fn give_stream(
    device: Option<&stowmem_device>,
    out: *mut *mut stowmem_stream,
    origin: Origin,
    make: impl FnOnce(&Device) -> Result<Stream, Error>,
) -> stowmem_status {
    let handle = || {
        Ok(stowmem_stream {
            stream: make(device_of(device)?)?,
            birth: Birth::now(),
            origin,
            driver: admitted(device)?.driver.clone(),
        })
    };
    // SAFETY: the caller's promise.
    guard(|| unsafe { give_handle(out, handle) })
}

/// Makes a stream. A lower `priority` is more urgent, and 0 is normal.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_stream_create(
    device: Option<&stowmem_device>,
    priority: c_int,
    out: *mut *mut stowmem_stream,
) -> stowmem_status {
    // SAFETY: A3.
    unsafe {
        give_stream(device, out, Origin::Made, |device| {
            device.new_stream_with_priority(priority)
        })
    }
}

/// Makes a handle to your own `cudaStream_t` of this device; null is the legacy default
/// stream. It is touched only in calls that pass the handle, so you may destroy it at
/// any other time. The cost is that reusing its memory may wait for the whole device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_stream_borrow(
    device: Option<&stowmem_device>,
    raw: *mut c_void,
    out: *mut *mut stowmem_stream,
) -> stowmem_status {
    // SAFETY: A3, which for `raw` means a live stream during calls that pass it.
    unsafe {
        give_stream(device, out, Origin::Borrowed, |device| {
            device.borrow_stream(RawStream(raw as u64))
        })
    }
}

/// As `stowmem_stream_borrow`, without that cost, for a stream that you never capture
/// and that outlives the handle. Once every handle that adopts it is closed, it is
/// borrowed again, and you may destroy it. Not for `cudaStreamPerThread`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_stream_adopt(
    device: Option<&stowmem_device>,
    raw: *mut c_void,
    out: *mut *mut stowmem_stream,
) -> stowmem_status {
    const PER_THREAD: RawStream = RawStream(2);
    let is_cuda = device.is_some_and(|device| matches!(device.driver, Driver::Cuda(_)));
    let adopt = |device: &Device| match RawStream(raw as u64) {
        PER_THREAD if is_cuda => Err(Error::InvalidArgument(
            "the per-thread stream can only be borrowed",
        )),
        raw => {
            let mut adopted = lock(&process().adopted);
            // SAFETY: the caller promises that the stream outlives the handle, and H1.
            let stream = unsafe { device.adopt_stream(raw, ()) }?;
            adopted.push(stream.clone());
            Ok(stream)
        }
    };
    // SAFETY: A3.
    unsafe { give_stream(device, out, Origin::Adopted, adopt) }
}

/// Gives up the handle. Memory allocated on the stream stays valid, and can be freed
/// on any other stream of the device. Null is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_stream_close(stream: *mut stowmem_stream) -> stowmem_status {
    guard(|| {
        // SAFETY: A3.
        let Some(handle) = (unsafe { stream.as_ref() }) else {
            return Ok(());
        };
        handle.birth.admit()?;
        refuse_in_handler()?;
        if handle.origin == Origin::Lent {
            return Err(Failure::invalid(
                "a capture's stream is its pool's to close",
            ));
        }
        // SAFETY: it is an open handle, and not a pool's, so it came from a box.
        drop(unsafe { Box::from_raw(stream) });
        Ok(())
    })
}

/// Gives the backend's handle, to queue your work with: on CUDA, a `cudaStream_t`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_stream_get_raw(
    stream: Option<&stowmem_stream>,
    out: *mut *mut c_void,
) -> stowmem_status {
    // SAFETY: A3.
    guard(|| unsafe { give(out, || Ok(stream_of(stream)?.raw().0 as *mut c_void)) })
}

/// Blocks until all work queued on the stream has ended.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_stream_synchronize(stream: Option<&stowmem_stream>) -> stowmem_status {
    guard(|| Ok(stream_of(stream)?.synchronize()?))
}
