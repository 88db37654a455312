//! `stowmem_malloc` and `stowmem_free`: the two calls of a plug-in allocator.
//!
//! Their devices are opened at first use, from `STOWMEM_CONF`, and never closed.

use crate::args::give;
use crate::callback::refuse_if_sealed;
use crate::device::stowmem_device;
use crate::malloc_family::{cleared, product, reallocate};
use crate::memory::{request_of, stowmem_request};
use crate::process::{lock, process};
use crate::status::{
    Failure, STOWMEM_CAPTURING, STOWMEM_FORKED, STOWMEM_UNKNOWN_POINTER, catch, guard,
    stowmem_status,
};
use crate::trusted::TrustedStreams;
use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use stowmem::internal::{DeviceInternals, StreamInternals};
use stowmem::{Error, RawStream, Stream};

struct Plugin {
    handle: stowmem_device,
    trusted_streams: TrustedStreams,
}

/// Each is null, or a box that is never freed: stored with release, and loaded with acquire.
type Plugins = [AtomicPtr<Plugin>; 64];

static OPENED: Plugins = [const { AtomicPtr::new(null_mut()) }; 64];
/// What the fast path sees: a copy of those, or none during a [`Detour`].
static PUBLISHED: Plugins = [const { AtomicPtr::new(null_mut()) }; 64];
/// Whether a parent had opened any of them.
static HAS_INHERITED: AtomicBool = AtomicBool::new(false);

/// How many of the caller's streams each thread keeps a handle to.
const RECENT_STREAMS: usize = 16;

thread_local! {
    static RECENT: RefCell<Vec<(c_int, RawStream, Stream)>> = const { RefCell::new(Vec::new()) };
}

/// While one lives, every call goes to `open`, which refuses those of a sealed callback. That
/// spares the fast path a check of its own.
pub(crate) struct Detour(());

impl Detour {
    pub fn begin() -> Self {
        publish(1);
        Self(())
    }
}

impl Drop for Detour {
    fn drop(&mut self) {
        publish(-1);
    }
}

fn publish(more_detours: isize) {
    let mut detours = lock(&process().detours);
    // A child that was forked in a callback ends a detour that it never counted.
    *detours = detours.saturating_add_signed(more_detours);
    for (published, opened) in PUBLISHED.iter().zip(&OPENED) {
        let plugin = (*detours == 0).then(|| opened.load(Ordering::Acquire));
        published.store(plugin.unwrap_or_default(), Ordering::Release);
    }
}

pub(crate) fn device(ordinal: c_int) -> Result<&'static stowmem_device, Failure> {
    Ok(&plugin(ordinal)?.handle)
}

#[inline]
fn plugin(ordinal: c_int) -> Result<&'static Plugin, Failure> {
    let known = PUBLISHED.get(ordinal as usize).and_then(plugin_in);
    known.map_or_else(|| open(ordinal), Ok)
}

#[inline]
fn plugin_in(slot: &AtomicPtr<Plugin>) -> Option<&'static Plugin> {
    // SAFETY: it is null, or lives for good.
    unsafe { slot.load(Ordering::Acquire).as_ref() }
}

/// Makes a child that has just been forked open devices of its own. The calls below then need no
/// check for a fork.
pub(crate) fn forget_inherited() {
    for slot in OPENED.iter().chain(&PUBLISHED) {
        if !slot.swap(null_mut(), Ordering::Relaxed).is_null() {
            HAS_INHERITED.store(true, Ordering::Relaxed);
        }
    }
    let _ = RECENT.try_with(|recent| {
        recent.try_borrow_mut().map(|mut recent| {
            std::mem::forget(std::mem::take(&mut *recent));
        })
    });
}

#[cold]
fn open(ordinal: c_int) -> Result<&'static Plugin, Failure> {
    refuse_if_sealed()?;
    let slot = OPENED
        .get(ordinal as usize)
        .ok_or_else(|| Failure::invalid(format!("device {ordinal} is not from 0 to 63")))?;
    if let Some(plugin) = plugin_in(slot) {
        return Ok(plugin);
    }
    let _opening = lock(&process().opening);
    if let Some(plugin) = plugin_in(slot) {
        return Ok(plugin);
    }
    let mut handle = crate::embedding::plugin_conf()
        .and_then(|conf| conf.open(ordinal))
        .map_err(Failure::shown_once)?;
    handle.is_plugin = true;
    let plugin = &*Box::leak(Box::new(Plugin {
        handle,
        trusted_streams: TrustedStreams::new(),
    }));
    slot.store(std::ptr::from_ref(plugin).cast_mut(), Ordering::Release);
    publish(0);
    Ok(plugin)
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
) -> Result<T, Failure> {
    let known = RECENT.try_with(|recent| {
        let recent = recent.borrow();
        recent
            .iter()
            .find(|entry| (entry.0, entry.1) == (ordinal, raw))
            .map(|entry| call(&entry.2))
    });
    match known {
        // The handle names a new stream by now, or its capture was announced through another of ours.
        Ok(Some(Err(Error::StaleHandle | Error::Capturing)) | None) | Err(_) => {}
        Ok(Some(outcome)) => return Ok(outcome?),
    }
    let plugin = plugin(ordinal)?;
    // SAFETY: the stream is live now, and its handle is used only in calls that pass `raw`.
    let stream = unsafe { plugin.handle.device.borrow_stream(raw) }?;
    if stream.is_trusted() && !stream.is_captured_by_pool() {
        plugin.trusted_streams.keep(&stream);
    }
    // A thread that is ending can do without, and so can a shortage handler.
    let _ = RECENT.try_with(|recent| {
        let Ok(mut recent) = recent.try_borrow_mut() else {
            return;
        };
        recent.retain(|entry| (entry.0, entry.1) != (ordinal, raw));
        // That may be a stream of ours, which must go when its handle is closed.
        if !stream.is_captured_by_pool() {
            recent.truncate(RECENT_STREAMS - 1);
            recent.insert(0, (ordinal, raw, stream.clone()));
        }
    });
    Ok(call(&stream)?)
}

/// # Safety
/// `stream` is null or a live stream of the device.
#[inline(always)]
unsafe fn on_stream<T>(
    ordinal: c_int,
    stream: *mut c_void,
    call: impl Fn(&Stream) -> Result<T, Error>,
) -> Result<T, Failure> {
    catch(
        #[inline(always)]
        move || {
            let (plugin, raw) = (plugin(ordinal)?, RawStream(stream as u64));
            let known = if stream.is_null() {
                Some(plugin.handle.device.default_stream())
            } else {
                plugin.trusted_streams.get(raw)
            };
            match known.map(&call) {
                // The capture may have been announced through another handle of ours.
                // SAFETY: the caller promises a live stream.
                None | Some(Err(Error::Capturing)) => unsafe { on_foreign(ordinal, raw, call) },
                Some(outcome) => Ok(outcome?),
            }
        },
    )
}

#[inline(always)]
fn pointer_or_null(address: Result<u64, Failure>) -> *mut c_void {
    address.unwrap_or_else(|failure| {
        failure.report();
        0
    }) as *mut c_void
}

/// Allocates `size` bytes of a CUDA device, aligned to 256, for use on `stream`.
/// Null means failure, and `stowmem_last_error` says why. A size of 0 gets an
/// address of its own. The settings come from `STOWMEM_CONF`. Inside a task, this and the calls
/// like it, `stowmem_free` too, fail with `STOWMEM_IN_CALLBACK`.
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
        on_stream(
            device,
            stream,
            #[inline(always)]
            move |stream| stream.alloc_raw(size.max(1) as u64),
        )
    };
    pointer_or_null(address)
}

/// As `stowmem_malloc`, with a tag, a budget or the like. `request` may be null.
///
/// # Safety
/// As `stowmem_malloc`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_malloc_with(
    size: usize,
    device: c_int,
    stream: *mut c_void,
    request: *const stowmem_request,
) -> *mut c_void {
    // SAFETY: the caller's promises are the same.
    pointer_or_null(catch(|| unsafe {
        let request = request_of(size.max(1), request)?;
        on_stream(device, stream, |stream| stream.alloc_raw(request))
    }))
}

/// As `stowmem_malloc`, for `count` elements of `size` bytes, zeroed as by `stowmem_stream_calloc`.
///
/// # Safety
/// As `stowmem_malloc`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_calloc(
    count: usize,
    size: usize,
    device: c_int,
    stream: *mut c_void,
) -> *mut c_void {
    pointer_or_null(catch(|| {
        let bytes = product(count, size)?.max(1) as u64;
        let driver = &self::device(device)?.driver;
        let alloc = |stream: &Stream| cleared(stream, stream.alloc(bytes)?, driver);
        // SAFETY: the caller's promise is the same.
        unsafe { on_stream(device, stream, alloc) }
    }))
}

/// As `stowmem_stream_realloc`, for what `stowmem_malloc` gave. Null means failure, and `ptr` is
/// then still yours. A size of 0 keeps an address of its own.
///
/// # Safety
/// As `stowmem_malloc`, and `ptr` is not used again unless this fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_realloc(
    ptr: *mut c_void,
    size: usize,
    device: c_int,
    stream: *mut c_void,
) -> *mut c_void {
    let (address, request) = (Cell::new(ptr), (size.max(1) as u64).into());
    // SAFETY: the caller's promises are the same.
    match unsafe {
        on_stream(device, stream, |stream| {
            reallocate(stream, &address, request)
        })
    } {
        Ok(()) => {}
        Err(failure) if address.get() == ptr => {
            return pointer_or_null(Err(if_inherited(ptr, failure)));
        }
        // It has moved, and only the wait for the copy failed.
        Err(failure) => _ = failure.shown().report(),
    }
    address.get()
}

/// Names the likely cause when a child of a fork passes a pointer that its own device doesn't know.
fn if_inherited(ptr: *mut c_void, failure: Failure) -> Failure {
    if failure.status() != STOWMEM_UNKNOWN_POINTER || !HAS_INHERITED.load(Ordering::Relaxed) {
        return failure;
    }
    let why = format!(
        "{ptr:p} is not live in this child of a fork: the parent's memory is not freed or resized"
    );
    Failure::new(STOWMEM_FORKED, why)
}

/// Frees what `stowmem_malloc` gave, after the work queued on `stream` and on the
/// stream that allocated it. `size` is only a hint. Null is ignored.
///
/// An unknown pointer or a double free changes nothing. It sets the thread's last
/// error and, since this call returns nothing, is written to standard error too.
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
    let freed = unsafe {
        on_stream(
            device,
            stream,
            #[inline(always)]
            move |stream| stream.free_raw(ptr as u64, size as u64),
        )
    };
    if let Err(failure) = freed {
        // SAFETY: the caller's promise is the same.
        unsafe { free_refused(ptr, device, failure) };
    }
}

/// A stream that is being captured can't be identified, but its memory is freed all the same.
///
/// # Safety
/// `ptr` is not used again.
#[cold]
#[inline(never)]
unsafe fn free_refused(ptr: *mut c_void, ordinal: c_int, failure: Failure) {
    let freed = match failure.status() {
        _ if ptr.is_null() => Ok(()),
        // SAFETY: the caller's promise.
        STOWMEM_CAPTURING => catch(|| Ok(unsafe { device(ordinal)?.device.free_raw(ptr as u64) }?)),
        _ => Err(if_inherited(ptr, failure)),
    };
    if let Err(failure) = freed {
        match failure.status() {
            // A child may free much of what it inherited.
            STOWMEM_FORKED => failure.shown_once().report(),
            _ => failure.shown().report(),
        };
    }
}

/// Gives the device behind `stowmem_malloc`, for statistics, trimming and streams.
/// It lives as long as the process: closing it does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_plugin_device(
    ordinal: c_int,
    out: *mut *mut stowmem_device,
) -> stowmem_status {
    // SAFETY: the header's rule for pointers.
    guard(|| unsafe { give(out, || Ok(std::ptr::from_ref(device(ordinal)?).cast_mut())) })
}
