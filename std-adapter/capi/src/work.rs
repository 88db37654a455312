//! What is queued on buffers: fills, copies, host tasks and the caller's own work.

use crate::args::{array, array_mut, give, required};
use crate::buffer::{stowmem_buffer, stowmem_range};
use crate::callback::Callback;
use crate::handle::{Slot, not_open, with, with_mut};
use crate::status::{Failure, guard, stowmem_status};
use crate::stream::{stowmem_stream, stream_of};
use std::collections::BTreeMap;
use std::ffi::c_void;
use stowmem::{Error, Stream, View, ViewMut};

/// Host code for a stream to run.
pub type stowmem_task = Option<unsafe extern "C" fn(context: *mut c_void)>;

/// Lends `call` a view of each range. A buffer that is written must be named only once.
pub(crate) fn with_views<R>(
    reads: &[stowmem_range],
    writes: &[stowmem_range],
    call: impl FnOnce(Vec<View<'_>>, Vec<ViewMut<'_>>) -> Result<R, Failure>,
) -> Result<R, Failure> {
    // In order of handle, each with its ranges and whether it is written.
    let mut uses = BTreeMap::new();
    let named = reads.iter().map(|range| (range, false));
    for (&range, is_written) in named.chain(writes.iter().map(|range| (range, true))) {
        let unseen = (Slot::of(range.buffer)?, Vec::new(), is_written);
        let (_, ranges, _) = uses.entry(range.buffer).or_insert(unseen);
        if is_written && !ranges.is_empty() {
            return Err(Failure::invalid("a buffer that is written is named twice"));
        }
        ranges.push(range);
    }
    let (mut shared, mut alone) = (Vec::new(), Vec::new());
    for (slot, ranges, is_written) in uses.values() {
        match is_written {
            false => shared.push((slot.shared()?, ranges)),
            true => alone.push((slot.alone()?, ranges[0])),
        }
    }
    let closed = not_open::<stowmem_buffer>;
    let reads = shared.iter().flat_map(|(buffer, ranges)| {
        (ranges.iter()).map(move |&range| buffer.as_ref().ok_or_else(closed)?.view(range))
    });
    let writes = (alone.iter_mut())
        .map(|(buffer, range)| buffer.as_mut().ok_or_else(closed)?.view_mut(*range));
    call(
        reads.collect::<Result<_, _>>()?,
        writes.collect::<Result<_, _>>()?,
    )
}

/// Readies `stream` for work of your own that reads the range, and gives its device address.
/// The work will come after earlier writes on other streams, and the memory will outlive it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_stream_reads(
    stream: Option<&stowmem_stream>,
    range: stowmem_range,
    out: *mut *const c_void,
) -> stowmem_status {
    let ready = |buffer: &stowmem_buffer| Ok(stream_of(stream)?.reads(buffer.view(range)?)?);
    // SAFETY: A3.
    guard(|| unsafe { give(out, || Ok(with(range.buffer, ready)? as *const c_void)) })
}

/// As `stowmem_stream_reads`, for work that writes. It will come after earlier reads too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_stream_writes(
    stream: Option<&stowmem_stream>,
    range: stowmem_range,
    out: *mut *mut c_void,
) -> stowmem_status {
    let ready =
        |buffer: &mut stowmem_buffer| Ok(stream_of(stream)?.writes(buffer.view_mut(range)?)?);
    // SAFETY: A3.
    guard(|| unsafe { give(out, || Ok(with_mut(range.buffer, ready)? as *mut c_void)) })
}

/// Queues the setting of every byte of the range to `byte`.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_stream_fill(
    stream: Option<&stowmem_stream>,
    to: stowmem_range,
    byte: u8,
) -> stowmem_status {
    guard(|| {
        let stream = stream_of(stream)?;
        with_mut(to.buffer, |buffer| {
            Ok(stream.fill(buffer.view_mut(to)?, byte)?)
        })
    })
}

/// Queues a copy between ranges of one length that don't overlap: within the device, between
/// it and a peer, or between it and memory that the host can touch.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_stream_copy(
    stream: Option<&stowmem_stream>,
    to: stowmem_range,
    from: stowmem_range,
) -> stowmem_status {
    guard(|| {
        let stream = stream_of(stream)?;
        if to.buffer != from.buffer {
            return with_views(&[from], &[to], |reads, mut writes| {
                Ok(stream.copy(writes.remove(0), reads[0])?)
            });
        }
        with_mut(to.buffer, |buffer| {
            let (to_bytes, from_bytes) = (buffer.view(to)?.len(), buffer.view(from)?.len());
            if to_bytes != from_bytes {
                Err(Error::LengthMismatch {
                    to_bytes,
                    from_bytes,
                })?;
            }
            // The least range that has both: in a sparse buffer, all of it must be backed.
            let offset = to.offset.min(from.offset);
            let bytes = to.offset.abs_diff(from.offset) + to_bytes;
            let both = buffer.view_mut(stowmem_range {
                offset,
                bytes,
                ..to
            })?;
            let start = from.offset - offset;
            Ok(stream.copy_within(both, start..start + to_bytes, to.offset - offset)?)
        })
    })
}

/// Copies from the host to the range after the stream's queued work, and blocks until it is there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_stream_upload(
    stream: Option<&stowmem_stream>,
    to: stowmem_range,
    from: *const c_void,
) -> stowmem_status {
    // SAFETY: A3.
    unsafe { upload_by(stream, to, from, |stream, to, from| stream.upload(to, from)) }
}

/// As `stowmem_stream_upload`, without waiting for the stream, if the backend has host memory for
/// the bytes to wait in. `from` is yours again when this returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_stream_queue_upload(
    stream: Option<&stowmem_stream>,
    to: stowmem_range,
    from: *const c_void,
) -> stowmem_status {
    // SAFETY: A3.
    unsafe {
        upload_by(stream, to, from, |stream, to, from| {
            stream.queue_upload(to, from)
        })
    }
}

/// # Safety
/// `from` is null, or has as many bytes as the range.
unsafe fn upload_by(
    stream: Option<&stowmem_stream>,
    to: stowmem_range,
    from: *const c_void,
    upload: fn(&Stream, ViewMut<'_>, &[u8]) -> Result<(), Error>,
) -> stowmem_status {
    guard(|| {
        with_mut(to.buffer, |buffer| {
            let to = buffer.view_mut(to)?;
            // SAFETY: the caller's promise.
            let from = unsafe { array(from.cast::<u8>(), to.len() as usize, "the source") }?;
            Ok(upload(stream_of(stream)?, to, from)?)
        })
    })
}

/// Copies the range to the host after the stream's queued work, and blocks until it is there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_stream_download(
    stream: Option<&stowmem_stream>,
    to: *mut c_void,
    from: stowmem_range,
) -> stowmem_status {
    guard(|| {
        with(from.buffer, |buffer| {
            let from = buffer.view(from)?;
            // SAFETY: A3, which for `to` means as many bytes as the range has.
            let to = unsafe { array_mut(to.cast::<u8>(), from.len() as usize, "the target") }?;
            Ok(stream_of(stream)?.download(to, from)?)
        })
    })
}

/// Queues `task(context)` on the host, usually on another thread, in the stream's order. It
/// must not call the driver, and `stowmem_malloc`, its like and every call on a handle give `STOWMEM_IN_CALLBACK`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_stream_run(
    stream: Option<&stowmem_stream>,
    task: stowmem_task,
    context: *mut c_void,
) -> stowmem_status {
    guard(|| {
        let (task, context) = (required(task, "the task")?, context.expose_provenance());
        // SAFETY: the caller asks for just this call, on whichever thread.
        let call = move || unsafe { task(std::ptr::with_exposed_provenance_mut(context)) };
        Ok(stream_of(stream)?.run(move || Callback::Sealed.run(call))?)
    })
}
