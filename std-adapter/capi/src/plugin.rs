//! `stowmem_malloc` and `stowmem_free`: the two calls of a plug-in allocator.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, OnceLock, PoisonError};
use stowmem::cuda::Cuda;
use stowmem::{Device, Error, RawStream, Stream};

static DEVICES: [OnceLock<Device>; 64] = [const { OnceLock::new() }; 64];

/// How many of the caller's streams each thread keeps a handle to.
const RECENT_STREAMS: usize = 16;

thread_local! {
    static RECENT: RefCell<Vec<(c_int, RawStream, Stream)>> = const { RefCell::new(Vec::new()) };
}

#[inline]
fn device(ordinal: c_int) -> Result<&'static Device, Error> {
    let slot = DEVICES
        .get(ordinal as usize)
        .ok_or(Error::InvalidArgument("a device's ordinal is from 0 to 63"))?;
    slot.get().map_or_else(|| open(slot, ordinal as usize), Ok)
}

#[cold]
fn open(slot: &'static OnceLock<Device>, ordinal: usize) -> Result<&'static Device, Error> {
    static OPENING: Mutex<()> = Mutex::new(());
    let _opening = OPENING.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(device) = slot.get() {
        return Ok(device);
    }
    let device = Device::new(Cuda::open(ordinal)?)?;
    Ok(slot.get_or_init(|| device))
}

/// Runs `call` on one of the caller's streams.
///
/// # Safety
/// `raw` is a live stream of the device.
#[inline(never)]
unsafe fn on_foreign<T>(
    ordinal: c_int,
    raw: RawStream,
    call: impl Fn(&Stream) -> Result<T, Error>,
) -> Result<T, Error> {
    let known = RECENT.try_with(|recent| {
        let recent = recent.borrow();
        recent
            .iter()
            .find(|entry| (entry.0, entry.1) == (ordinal, raw))
            .map(|entry| call(&entry.2))
    });
    match known {
        // The handle names a new stream by now.
        Ok(Some(Err(Error::StaleHandle)) | None) | Err(_) => {}
        Ok(Some(outcome)) => return outcome,
    }
    // SAFETY: the stream is live now, and its handle is used only in calls that pass `raw`.
    let stream = unsafe { device(ordinal)?.borrow_stream(raw) }?;
    // A thread that is ending can do without.
    let _ = RECENT.try_with(|recent| {
        let mut recent = recent.borrow_mut();
        recent.retain(|entry| (entry.0, entry.1) != (ordinal, raw));
        recent.truncate(RECENT_STREAMS - 1);
        recent.insert(0, (ordinal, raw, stream.clone()));
    });
    call(&stream)
}

/// # Safety
/// `stream` is null or a live stream of the device.
#[inline(always)]
unsafe fn on_stream<T>(
    ordinal: c_int,
    stream: *mut c_void,
    call: impl Fn(&Stream) -> Result<T, Error>,
) -> Option<T> {
    catch_unwind(AssertUnwindSafe(|| {
        if stream.is_null() {
            call(device(ordinal).ok()?.default_stream()).ok()
        } else {
            // SAFETY: the caller promises a live stream.
            unsafe { on_foreign(ordinal, RawStream(stream as u64), call) }.ok()
        }
    }))
    .unwrap_or(None)
}

/// Allocates `size` bytes of a CUDA device, aligned to 256, for use on `stream`.
/// Null means failure; a size of 0 gets an address of its own.
///
/// # Safety
/// `stream` is null or a live stream of the device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_malloc(
    size: usize,
    device: c_int,
    stream: *mut c_void,
) -> *mut c_void {
    // SAFETY: the caller's promise is the same.
    let address = unsafe {
        on_stream(device, stream, |stream| {
            stream.alloc_raw(size.max(1) as u64)
        })
    };
    address.unwrap_or(0) as *mut c_void
}

/// Frees what `stowmem_malloc` gave, after the work queued on `stream` and on the
/// stream that allocated it. `size` is only a hint. Null is ignored.
///
/// # Safety
/// `stream` is null or a live stream of the device, and `ptr` is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_free(
    ptr: *mut c_void,
    size: usize,
    device: c_int,
    stream: *mut c_void,
) {
    // SAFETY: the caller's promises are the same.
    unsafe {
        on_stream(device, stream, |stream| {
            stream.free_raw(ptr as u64, size as u64)
        })
    };
}
