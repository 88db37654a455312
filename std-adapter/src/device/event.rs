//! Events.
//!
//! They order the work that the caller queues. Buffers need none of them: their
//! uses are ordered by [`Stream::reads`] and [`Stream::writes`].

use crate::sys::{AnyBackend, refuse_in_task};
use crate::{Device, Error, Stream};
use std::sync::Arc;
use std::time::Duration;
use stowmem_core::backend::{EventKind, RawEvent, Streams};

/// A point in a stream's work. It reads as finished until it is first recorded,
/// and is destroyed when it is dropped.
pub struct Event {
    pub(super) backend: AnyBackend,
    /// `None` on a backend with no streams, whose work ends before its call returns.
    raw: Option<RawEvent>,
    kind: EventKind,
}

impl Device {
    /// Makes an event for this device's streams to record.
    ///
    /// # Errors
    /// The backend's.
    pub fn new_event(&self, kind: EventKind) -> Result<Event, Error> {
        let backend = self.device_state().backend.clone();
        let raw = backend.streams().map(|streams| streams.create_event(kind));
        Ok(Event {
            raw: raw.transpose()?,
            backend,
            kind,
        })
    }
}

impl Event {
    /// Makes the event stand for the work queued on `stream` so far. Earlier waits
    /// for it are unchanged.
    ///
    /// # Errors
    /// [`Error::ForeignHandle`] for another device's stream, [`Error::Capturing`], or the backend's.
    pub fn record(&self, stream: &Stream) -> Result<(), Error> {
        if !Arc::ptr_eq(&self.backend, stream.backend()) {
            return Err(Error::ForeignHandle);
        }
        stream.enter_uncaptured()?;
        // SAFETY: the event is live, and so is a stream during a call that passes it.
        self.call((), |streams, raw| unsafe {
            streams.record_event(raw, stream.raw())
        })
    }

    /// Whether its work has ended. Never blocks.
    ///
    /// # Errors
    /// The backend's.
    pub fn is_finished(&self) -> Result<bool, Error> {
        // SAFETY: the event is live.
        self.call(true, |streams, raw| unsafe { streams.query_event(raw) })
    }

    /// Blocks until its work has ended.
    ///
    /// # Errors
    /// The backend's.
    pub fn synchronize(&self) -> Result<(), Error> {
        refuse_in_task()?;
        // SAFETY: the event is live.
        self.call((), |streams, raw| unsafe { streams.sync_event(raw) })
    }

    /// The time from `start` to this event. It waits for both.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] unless both are [`EventKind::Timing`] events,
    /// [`Error::ForeignHandle`] unless they are one device's, or the backend's, as
    /// for an event that was never recorded.
    pub fn elapsed_since(&self, start: &Self) -> Result<Duration, Error> {
        if (start.kind, self.kind) != (EventKind::Timing, EventKind::Timing) {
            return Err(Error::InvalidArgument("only timing events note the time"));
        }
        if !Arc::ptr_eq(&self.backend, &start.backend) {
            return Err(Error::ForeignHandle);
        }
        let (Some(streams), Some(from), Some(to)) = (self.backend.streams(), start.raw, self.raw)
        else {
            return Err(Error::Unsupported("timing events"));
        };
        start.synchronize()?;
        self.synchronize()?;
        // SAFETY: both events are live, and this backend's.
        unsafe { streams.elapsed(from, to) }
    }

    /// What the event is for.
    pub fn kind(&self) -> EventKind {
        self.kind
    }

    /// The backend's handle, if it has streams: on CUDA, a `CUevent`.
    pub fn raw(&self) -> Option<RawEvent> {
        self.raw
    }

    fn call<T>(
        &self,
        with_no_streams: T,
        call: impl FnOnce(&dyn Streams, RawEvent) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let handles = self.backend.streams().zip(self.raw);
        handles.map_or(Ok(with_no_streams), |(streams, raw)| call(streams, raw))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is live, and is not used again. A drop has nobody to report to.
        let _ = self.call((), |streams, raw| unsafe { streams.destroy_event(raw) });
    }
}

debug_as!(Event, |it| "Event({:?})", it.kind);
