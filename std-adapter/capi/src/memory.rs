//! Allocating and freeing through a stream's handle.

use crate::args::{Growable, give, known_flags, read, text};
use crate::budget::{optional_budget, stowmem_budget};
use crate::device::{device_of, stowmem_device};
use crate::process::{lock, process};
use crate::status::{Failure, guard, stowmem_status};
use crate::stream::{stowmem_stream, stream_of};
use std::ffi::{c_char, c_void};
use stowmem::Request;

/// Fill the memory with zeros, in stream order. Otherwise it may hold old data. If the host is
/// to touch it at once, use `stowmem_stream_calloc`.
pub const STOWMEM_REQUEST_ZEROED: u64 = 1;
/// Keep the memory apart from short-lived allocations.
pub const STOWMEM_REQUEST_LONG_LIVED: u64 = 2;
/// Fail with `STOWMEM_WOULD_BLOCK` in place of waiting for a stream.
pub const STOWMEM_REQUEST_NEVER_BLOCK: u64 = 4;
/// Make a spillable buffer come back to the same address every time, for captured graphs, raw
/// pointers and `stowmem_device_sleep`. It needs a backend with pages.
pub const STOWMEM_REQUEST_KEEP_ADDRESS: u64 = 8;

/// What an allocation needs besides its size. A field of 0 means the default.
#[repr(C)]
#[derive(Default)]
pub struct stowmem_request {
    /// Set this to `sizeof` the struct.
    pub size: usize,
    /// `STOWMEM_REQUEST_` flags, joined with `|`.
    pub flags: u64,
    /// A power of two. Every allocation is aligned to at least 256.
    pub alignment: u64,
    /// Up to 47 bytes of UTF-8, to count the allocation under in statistics and recordings.
    pub tag: *const c_char,
    /// Is charged for the size, rounded up to 256, until the memory is freed.
    pub budget: *const stowmem_budget,
}

// SAFETY: it is numbers and raw pointers in whole words, after its size.
unsafe impl Growable for stowmem_request {}

/// # Safety
/// `options` and its fields are null, or valid for as long as the result is used.
#[inline]
pub(crate) unsafe fn request_of<'a>(
    bytes: usize,
    options: *const stowmem_request,
) -> Result<Request<'a>, Failure> {
    // SAFETY: the caller's promise is the same.
    unsafe { with_options(Request::new(bytes as u64), options) }
}

/// # Safety
/// As [`request_of`].
#[inline]
pub(crate) unsafe fn with_options<'a>(
    mut request: Request<'a>,
    options: *const stowmem_request,
) -> Result<Request<'a>, Failure> {
    if options.is_null() {
        return Ok(request);
    }
    // SAFETY: the caller's promise.
    let options = unsafe { read(options) }?;
    // SAFETY: the caller's promise.
    let (tag, budget) = unsafe { (text(options.tag, "the tag")?, options.budget.as_ref()) };
    let flags = known_flags(
        options.flags,
        STOWMEM_REQUEST_ZEROED
            | STOWMEM_REQUEST_LONG_LIVED
            | STOWMEM_REQUEST_NEVER_BLOCK
            | STOWMEM_REQUEST_KEEP_ADDRESS,
    )?;
    if flags & STOWMEM_REQUEST_ZEROED != 0 {
        request = request.zeroed();
    }
    if flags & STOWMEM_REQUEST_LONG_LIVED != 0 {
        request = request.long_lived();
    }
    if flags & STOWMEM_REQUEST_NEVER_BLOCK != 0 {
        request = request.never_block();
    }
    if flags & STOWMEM_REQUEST_KEEP_ADDRESS != 0 {
        request = request.keep_address();
    }
    if options.alignment != 0 {
        request = request.align(options.alignment);
    }
    request = tag.map_or(request, |tag| request.tag(tag));
    Ok(optional_budget(budget)?.map_or(request, |budget| request.budget(budget)))
}

/// # Safety
/// `options` is null or valid.
pub(crate) unsafe fn flags_of(options: *const stowmem_request) -> Result<u64, Failure> {
    // SAFETY: the caller's promise.
    Ok(unsafe { read(options) }?.flags)
}

/// Allocates memory that work on `stream` can use at once. `request` may be null.
/// Zero bytes succeed, and give null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_stream_alloc(
    stream: Option<&stowmem_stream>,
    bytes: usize,
    request: *const stowmem_request,
    out: *mut *mut c_void,
) -> stowmem_status {
    // SAFETY: A3.
    guard(|| unsafe {
        give(out, || {
            Ok(stream_of(stream)?.alloc_raw(request_of(bytes, request)?)? as *mut c_void)
        })
    })
}

/// Frees memory of the stream's device, after the work queued on `stream`, on the one
/// that allocated it, and on any that its use was recorded on. `bytes` is only a hint.
/// Null is ignored; an unknown pointer or a double free is `STOWMEM_UNKNOWN_POINTER`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_stream_free(
    stream: Option<&stowmem_stream>,
    ptr: *mut c_void,
    bytes: usize,
) -> stowmem_status {
    // SAFETY: the memory is the caller's to free.
    guard(|| Ok(unsafe { stream_of(stream)?.free_raw(ptr as u64, bytes as u64) }?))
}

/// Keeps memory of `device` from reuse until the work queued on `stream` before it is
/// freed has ended. The stream may be another device's. It orders nothing: that is left to you.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_record_use(
    device: Option<&stowmem_device>,
    ptr: *mut c_void,
    stream: Option<&stowmem_stream>,
) -> stowmem_status {
    guard(|| {
        let (device, stream) = (device_of(device)?, stream_of(stream)?);
        let _inspecting = lock(&process().inspecting);
        // SAFETY: the memory is the caller's, and goes straight back to raw form.
        let buffer = unsafe { device.buffer_from_raw(ptr as u64) }?;
        buffer.record_use(stream);
        buffer.into_raw();
        Ok(())
    })
}
