//! Events, and waits of one stream for another.

use crate::args::give;
use crate::device::{device_of, stowmem_device};
use crate::handle::{Kind, close, create, with};
use crate::status::{Failure, guard, stowmem_status};
use crate::stream::{stowmem_stream, stream_of};
use std::ffi::{c_int, c_void};
use std::sync::Arc;
use stowmem::{Event, EventKind};

/// An event for ordering only: the cheapest.
pub const STOWMEM_EVENT_ORDERING: u32 = 0;
/// An event that also notes the time.
pub const STOWMEM_EVENT_TIMING: u32 = 1;
/// An event for which a thread sleeps, where it might otherwise spin.
pub const STOWMEM_EVENT_BLOCKING: u32 = 2;

/// A point in a stream's work. It reads as finished until it is first recorded.
pub struct stowmem_event(Arc<Event>);

impl Kind for stowmem_event {
    const NAME: &str = "the event";
}

fn event_of(event: *const stowmem_event) -> Result<Arc<Event>, Failure> {
    with(event, |event| Ok(event.0.clone()))
}

/// Makes an event for the device's streams to record. `kind` is a `STOWMEM_EVENT_` value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_event_create(
    device: Option<&stowmem_device>,
    kind: u32,
    out: *mut *mut stowmem_event,
) -> stowmem_status {
    let make = || {
        let kind = match kind {
            STOWMEM_EVENT_ORDERING => EventKind::Ordering,
            STOWMEM_EVENT_TIMING => EventKind::Timing,
            STOWMEM_EVENT_BLOCKING => EventKind::Blocking,
            _ => return Err(Failure::invalid(format!("unknown kind of event {kind}"))),
        };
        Ok(stowmem_event(device_of(device)?.new_event(kind)?.into()))
    };
    // SAFETY: A3.
    unsafe { create(out, make) }
}

/// Destroys the event. Waits that are queued for it still hold. Null is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_event_close(event: *mut stowmem_event) -> stowmem_status {
    close(event)
}

/// Makes the event stand for the work queued on `stream` so far. Earlier waits are unchanged.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_event_record(
    event: *const stowmem_event,
    stream: Option<&stowmem_stream>,
) -> stowmem_status {
    guard(|| Ok(event_of(event)?.record(stream_of(stream)?)?))
}

/// Gives 1 if the event's work has ended, or else 0. It never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_event_is_finished(
    event: *const stowmem_event,
    out: *mut c_int,
) -> stowmem_status {
    // SAFETY: A3.
    guard(|| unsafe { give(out, || Ok(event_of(event)?.is_finished()?.into())) })
}

/// Blocks until the event's work has ended.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_event_synchronize(event: *const stowmem_event) -> stowmem_status {
    guard(|| Ok(event_of(event)?.synchronize()?))
}

/// Waits for two timing events of one device, and gives the time from `start` to `end`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_event_get_elapsed(
    start: *const stowmem_event,
    end: *const stowmem_event,
    nanoseconds: *mut u64,
) -> stowmem_status {
    let measure = || Ok(event_of(end)?.elapsed_since(&*event_of(start)?)?.as_nanos() as u64);
    // SAFETY: A3.
    guard(|| unsafe { give(nanoseconds, measure) })
}

/// Gives the backend's handle: on CUDA, a `cudaEvent_t`. It is null on a backend with no streams.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_event_get_raw(
    event: *const stowmem_event,
    out: *mut *mut c_void,
) -> stowmem_status {
    let raw = || Ok(event_of(event)?.raw().map_or(0, |raw| raw.0) as *mut c_void);
    // SAFETY: A3.
    guard(|| unsafe { give(out, raw) })
}

/// Makes the stream's later work come after the event's. The host blocks only if their
/// devices share no events.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_stream_wait_event(
    stream: Option<&stowmem_stream>,
    event: *const stowmem_event,
) -> stowmem_status {
    guard(|| Ok(stream_of(stream)?.wait_event(&*event_of(event)?)?))
}

/// As `stowmem_stream_wait_event`, for all that is queued on `other` so far.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_stream_wait_stream(
    stream: Option<&stowmem_stream>,
    other: Option<&stowmem_stream>,
) -> stowmem_status {
    guard(|| Ok(stream_of(stream)?.wait_stream(stream_of(other)?)?))
}

/// Gives 1 if all work queued on the stream has ended, or else 0. It never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_stream_is_idle(
    stream: Option<&stowmem_stream>,
    out: *mut c_int,
) -> stowmem_status {
    // SAFETY: A3.
    guard(|| unsafe { give(out, || Ok(stream_of(stream)?.is_idle()?.into())) })
}
