//! The rows that a device's requests leave in its recording.

use super::refuser;
use crate::pool::Memory;
use crate::record::{Action, Recorder, Row};
use crate::{Device, Error, Request, Stream};
use std::io::{self, Write};

/// Records an event of `len` bytes at `address`, if the device is recording.
pub(crate) fn record(stream: &Stream, action: Action, address: u64, len: u64, tag: Option<&str>) {
    let device = stream.device_state();
    if let Some(recorder) = &device.recorder {
        let (span, held_bytes) = ((address, len), device.held.used_bytes());
        recorder.take(Row::now(action, span, tag, stream.raw(), held_bytes));
    }
}

/// Records a free of memory that is about to be given up.
pub(crate) fn record_free(stream: &Stream, memory: &Memory) {
    let Memory { block, len, .. } = memory;
    record(stream, Action::Free, block.address(), *len, None);
}

/// Records what came of a request. One that would only have had to wait has not failed.
pub(crate) fn record_outcome(stream: &Stream, request: &Request<'_>, outcome: Result<u64, &Error>) {
    if stream.device_state().recorder.is_none() || request.len() == 0 {
        return;
    }
    let action = match outcome {
        Ok(_) => Action::Allocate,
        Err(Error::WouldBlock { .. }) => return,
        Err(&error) => Action::Failure(error, capacity_by(stream, request, error)),
    };
    let (address, tag) = (outcome.unwrap_or(0), request.block.tag_name());
    record(stream, action, address, request.len(), tag);
}

/// The most bytes that could have been live, if `error` is for want of memory.
fn capacity_by(stream: &Stream, request: &Request<'_>, error: Error) -> Option<u64> {
    let charged = stream.budget_for(request).ok().flatten();
    let room = match error {
        Error::NeverFits { capacity_bytes, .. } => return Some(capacity_bytes),
        Error::OverLimit {
            used_bytes,
            limit_bytes,
            ..
        } if refuser(charged, &error).is_some() => limit_bytes.saturating_sub(used_bytes),
        // The limit on held bytes refused, or that of a tier which could have made room.
        Error::OverLimit { .. } => return Some(stream.device_state().ceiling_bytes()),
        Error::DeviceFull { free_bytes, .. } | Error::Fragmented { free_bytes, .. } => free_bytes,
        _ => return None,
    };
    Some(room.saturating_add(stream.device_state().handed_out_bytes()))
}

impl Device {
    /// Writes the events that [`Recording::latest`](crate::Recording::latest) has kept, as a log.
    ///
    /// # Errors
    /// `out`'s, or [`io::ErrorKind::Unsupported`] if the device keeps no events.
    pub fn write_recording(&self, out: impl Write) -> io::Result<()> {
        let kept = (self.device_state().recorder.as_ref()).and_then(Recorder::latest);
        let why = "the device keeps no events: build it with Recording::latest";
        (kept.ok_or_else(|| io::Error::new(io::ErrorKind::Unsupported, why))?).write(out)
    }

    /// Says whether everything recorded so far reached its file.
    ///
    /// # Errors
    /// That of the first write that failed. A log ends there; a dump is tried
    /// again at the next failure. The device itself is unaffected.
    pub fn check_recording(&self) -> io::Result<()> {
        (self.device_state().recorder.as_ref()).map_or(Ok(()), Recorder::check)
    }
}
