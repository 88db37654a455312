//! What programs that are used to `malloc` expect beside it.

use crate::args::{give, read, required};
use crate::device::{Driver, device_of, stowmem_device};
use crate::memory::{
    STOWMEM_REQUEST_NEVER_BLOCK, STOWMEM_REQUEST_ZEROED, flags_of, request_of, stowmem_request,
};
use crate::process::{lock, process};
use crate::status::{Failure, STOWMEM_OUT_OF_MEMORY, guard, stowmem_status};
use crate::stream::{stowmem_stream, stream_of};
use std::cell::Cell;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use stowmem::core::Mark;
use stowmem::internal::StreamInternals;
use stowmem::{Buffer, Error, MIB, Request, Stream};

pub(crate) fn product(count: usize, size: usize) -> Result<usize, Failure> {
    count.checked_mul(size).ok_or_else(|| {
        let why = format!("{count} elements of {size} bytes pass 2^64 bytes");
        Failure::new(STOWMEM_OUT_OF_MEMORY, why)
    })
}

/// The host backend commits a page only when it is written, so a large block is read first.
fn clear(bytes: &mut [u8], is_committed_lazily: bool) {
    const PAGE: [u8; 4096] = [0; 4096];
    if !is_committed_lazily || bytes.len() < MIB as usize {
        return bytes.fill(0);
    }
    let pages = bytes.chunks_mut(PAGE.len());
    (pages.filter(|page| **page != PAGE[..page.len()])).for_each(|page| page.fill(0));
}

/// Zeroes a new buffer of `stream`, and gives it up for its address.
pub(crate) fn cleared(stream: &Stream, mut buffer: Buffer, driver: &Driver) -> Result<u64, Error> {
    // The host can't touch a graph's temporary.
    match (!stream.is_captured_by_pool()).then(|| buffer.as_mut_slice()) {
        Some(Ok(bytes)) => clear(bytes, driver.is_host()),
        None | Some(Err(Error::Unsupported(_))) => stream.fill(&mut buffer, 0)?,
        Some(Err(error)) => return Err(error),
    }
    Ok(buffer.into_raw())
}

/// Fails if a request may never block, and the host would wait for the stream to touch its memory.
fn refuse_if_busy(handle: &stowmem_stream, flags: u64) -> Result<(), Failure> {
    let stream = stream_of(Some(handle))?;
    let must_be_idle = flags & STOWMEM_REQUEST_NEVER_BLOCK != 0
        && handle.driver.has_coherent_memory()
        && !stream.is_captured_by_pool();
    if must_be_idle && !stream.is_idle()? {
        Err(Error::WouldBlock { mark: Mark::IDLE })?;
    }
    Ok(())
}

/// As `stowmem_stream_alloc`, for `count` elements of `size` bytes, all zero. Memory that the host
/// can touch is zero when this returns, for which it waits for the stream's queued work: with
/// `STOWMEM_REQUEST_NEVER_BLOCK`, such work is `STOWMEM_WOULD_BLOCK`. Other memory is filled in stream order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_stream_calloc(
    stream: Option<&stowmem_stream>,
    count: usize,
    size: usize,
    request: *const stowmem_request,
    out: *mut *mut c_void,
) -> stowmem_status {
    // SAFETY: A3.
    guard(|| unsafe {
        give(out, || {
            let (handle, stream) = (required(stream, "the stream")?, stream_of(stream)?);
            let mut options = read(request)?;
            // A queued fill would only be one more thing to wait for.
            options.flags &= !STOWMEM_REQUEST_ZEROED;
            options.size = size_of_val(&options);
            let buffer = stream.alloc(request_of(product(count, size)?, &options)?)?;
            // Only now, since the allocation may have made the stream wait for another.
            refuse_if_busy(handle, options.flags)?;
            Ok(cleared(stream, buffer, &handle.driver)? as *mut c_void)
        })
    })
}

/// Leaves in `address` the memory that the caller has afterwards, whatever the outcome.
///
/// # Safety
/// If the address is out, it is the caller's to change.
pub(crate) unsafe fn reallocate(
    stream: &Stream,
    address: &Cell<*mut c_void>,
    request: Request<'_>,
) -> Result<(), Error> {
    // SAFETY: the caller's promise.
    let mut buffer = unsafe { stream.device().buffer_from_raw(address.get() as u64) }?;
    // Unwinding would free the caller's memory.
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        stream.reallocate(&mut buffer, request)?;
        // A copy that ran later would undo what the host writes next.
        match buffer.as_mut_slice::<u8>() {
            Ok(_) | Err(Error::Unsupported(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }));
    address.set(buffer.into_raw() as *mut c_void);
    outcome.unwrap_or_else(|panic| resume_unwind(panic))
}

/// Gives the allocation at `*ptr` a length of `bytes`, and keeps as much of its contents as fits.
/// It stays in place if it can, and keeps its tag and budget. If it can't, or `request` names others,
/// it moves, and `*ptr` is changed. Null is an allocation of 0 bytes, before or after.
///
/// Memory that the host can touch is ready when this returns, as with `stowmem_stream_calloc`.
/// Other memory is copied in stream order. After a failure, `*ptr` is still yours.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_stream_realloc(
    stream: Option<&stowmem_stream>,
    ptr: *mut *mut c_void,
    bytes: usize,
    request: *const stowmem_request,
) -> stowmem_status {
    // SAFETY: A3, and the memory is the caller's to change.
    guard(|| unsafe {
        let ptr = required(ptr.as_mut(), "the pointer's address")?;
        refuse_if_busy(required(stream, "the stream")?, flags_of(request)?)?;
        let (stream, request) = (stream_of(stream)?, request_of(bytes, request)?);
        Ok(reallocate(stream, Cell::from_mut(ptr), request)?)
    })
}

/// Gives the length that was asked for the allocation that starts at `ptr`; 0 for null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_get_size(
    device: Option<&stowmem_device>,
    ptr: *const c_void,
    bytes: *mut usize,
) -> stowmem_status {
    let measure = || {
        let device = device_of(device)?;
        let _inspecting = lock(&process().inspecting);
        // SAFETY: the memory is the caller's, and goes straight back to raw form.
        let buffer = unsafe { device.buffer_from_raw(ptr as u64) }?;
        let len = buffer.len();
        buffer.into_raw();
        Ok(len as usize)
    };
    // SAFETY: A3.
    guard(|| unsafe { give(bytes, measure) })
}
