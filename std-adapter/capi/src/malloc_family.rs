//! What programs that are used to `malloc` expect beside it.

use crate::args::{give, required};
use crate::device::{device_of, stowmem_device};
use crate::memory::{STOWMEM_REQUEST_NEVER_BLOCK, flags_of, request_of, stowmem_request};
use crate::process::{lock, process};
use crate::status::{Failure, STOWMEM_OUT_OF_MEMORY, guard, stowmem_status};
use crate::stream::{stowmem_stream, stream_of};
use std::cell::Cell;
use std::ffi::c_void;
use stowmem::core::Mark;
use stowmem::{Error, MIB, Request, Stream};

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

pub(crate) fn alloc_cleared(
    stream: &Stream,
    request: Request<'_>,
    is_on_host: bool,
) -> Result<u64, Error> {
    let mut buffer = stream.alloc(request)?;
    match buffer.as_mut_slice() {
        Ok(bytes) => clear(bytes, is_on_host),
        // The second is for a graph's temporary.
        Err(Error::Unsupported(_) | Error::InvalidArgument(_)) => stream.fill(&mut buffer, 0)?,
        Err(error) => return Err(error),
    }
    Ok(buffer.into_raw())
}

/// As `stowmem_stream_alloc`, for `count` elements of `size` bytes, all zero. Memory that the host
/// can touch is zero when this returns, for which it waits for the stream's queued work. Other
/// memory is filled in stream order.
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
            let is_on_host = stream.is_some_and(|stream| stream.driver.is_host());
            let stream = stream_of(stream)?;
            if flags_of(request)? & STOWMEM_REQUEST_NEVER_BLOCK != 0 && !stream.is_idle()? {
                Err(Error::WouldBlock { mark: Mark::IDLE })?;
            }
            let request = request_of(product(count, size)?, request)?;
            Ok(alloc_cleared(stream, request, is_on_host)? as *mut c_void)
        })
    })
}

/// Leaves in `address` the memory that the caller has afterwards, whatever the outcome.
///
/// # Safety
/// If the address is out, it is the caller's to change.
pub(crate) unsafe fn reallocate(
    stream: &Stream,
    address: &Cell<u64>,
    request: Request<'_>,
) -> Result<(), Error> {
    // SAFETY: the caller's promise.
    let mut buffer = unsafe { stream.device().buffer_from_raw(address.get()) }?;
    let outcome = stream.reallocate(&mut buffer, request).and_then(|()| {
        // A copy that ran later would undo what the host writes next.
        match buffer.as_mut_slice::<u8>() {
            Ok(_) | Err(Error::Unsupported(_)) => Ok(()),
            Err(error) => Err(error),
        }
    });
    address.set(buffer.into_raw());
    outcome
}

/// Gives the allocation at `*ptr` a length of `bytes`, and keeps as much of its contents as fits.
/// It stays in place if it can. Otherwise it moves, with its tag and budget unless `request` names
/// others, and `*ptr` is changed. Null is an allocation of 0 bytes, before or after.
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
        let address = Cell::new(*ptr as u64);
        let outcome = reallocate(stream_of(stream)?, &address, request_of(bytes, request)?);
        *ptr = address.get() as *mut c_void;
        Ok(outcome?)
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
