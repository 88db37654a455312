//! One stream's timeline: turns epochs into events, and not one per free.
//!
//! N1. The open epoch covers all work queued so far, and whatever is queued
//!     until it is closed.
//! N2. An epoch is closed before its event is recorded, so the event covers it.
//!     Events are kept oldest first, and each covers all earlier epochs too.
//! N3. `finished` never passes an epoch whose work may be running.
//! N4. The stream's handle is touched only while we keep it alive (`handle`), or
//!     during a call that passed it (`passed`). Otherwise a wait for an epoch
//!     with no event is a wait for the whole device.

mod capture_gate;
mod deferred;

use crate::sys::{AnyBackend, AtomicBool, AtomicU64, Mutex, Ordering, Panics, refuse_in_task};
pub(crate) use capture_gate::CaptureGate;
pub(crate) use deferred::{Deferred, Key};
use std::collections::VecDeque;
use std::sync::Arc;
use stowmem_core::backend::{EventKind, RawEvent, RawStream, Streams};
use stowmem_core::{Error, Mark, Timeline};

/// The most events that a timeline has in flight. Past it, the newest is recorded again.
const MAX_EVENTS: usize = 64;

pub(crate) struct StreamTimeline {
    pub id: Timeline,
    pub backend: AnyBackend,
    pub panics: Panics,
    /// The device's.
    pub gate: Arc<CaptureGate>,
    /// Relaxed: the backend orders a record against queued work, and with it the
    /// increment before the one against the load after the other.
    open: AtomicU64,
    /// Stored with release once the backend has seen the work end, and loaded
    /// with acquire by whoever goes on to reuse the memory.
    finished: AtomicU64,
    /// Set once no more work can be marked, and the open epoch is the last. Stored
    /// with release after that epoch is, and loaded with acquire before it.
    ended: AtomicBool,
    events: Mutex<Events>,
}

#[derive(Default)]
struct Events {
    handle: Option<RawStream>,
    in_flight: VecDeque<(u64, RawEvent)>,
    /// Never destroyed before the timeline is, since a waiter may still hold one.
    spare: Vec<RawEvent>,
}

impl Events {
    /// Whether it is worth a question to the backend to get one back.
    fn is_running_out(&self) -> bool {
        self.spare.is_empty() && self.in_flight.len() >= MAX_EVENTS / 4
    }
}

impl StreamTimeline {
    /// A timeline whose first epoch follows `finished`.
    pub fn new(backend: &AnyBackend, gate: &Arc<CaptureGate>, id: Timeline, finished: u64) -> Self {
        // With no streams nothing is ever queued, and epoch 0 says so.
        let ordered = backend.streams().is_some();
        Self {
            id,
            backend: backend.clone(),
            panics: Panics::default(),
            gate: gate.clone(),
            open: AtomicU64::new(if ordered { finished + 1 } else { 0 }),
            ended: AtomicBool::new(false),
            finished: AtomicU64::new(finished),
            events: Mutex::default(),
        }
    }

    #[inline]
    pub fn open_epoch(&self) -> u64 {
        self.open.load(Ordering::Relaxed)
    }

    /// Covers all work queued so far.
    #[inline]
    pub fn mark(&self) -> Mark {
        Mark::new(self.id, self.open_epoch())
    }

    /// Whether `epoch` is already known to have finished.
    pub fn has_finished(&self, epoch: u64) -> bool {
        epoch <= self.finished.load(Ordering::Acquire)
    }

    pub fn note_finished(&self, epoch: u64) {
        // Not `fetch_max`: ThreadSanitizer doesn't see its release, and reports races.
        let later = |finished| (epoch > finished).then_some(epoch);
        let _ = (self.finished).fetch_update(Ordering::Release, Ordering::Relaxed, later);
    }

    /// Closes the open epoch with no event, and gives it. For a caller who is
    /// about to wait for the whole stream or device.
    pub fn advance(&self) -> u64 {
        if self.backend.streams().is_none() || self.has_ended() {
            self.open_epoch()
        } else {
            self.open.fetch_add(1, Ordering::Relaxed)
        }
    }

    /// Says that the timeline gets no more work, and that its stream may not be touched
    /// after this. With no last event, its work is waited for with the whole device.
    pub fn end(&self) {
        let mut events = self.events.lock();
        let last = self.backend.streams().and_then(|streams| {
            let recorded = self.event_for(&mut events, streams, self.open_epoch(), None);
            recorded.ok().flatten()
        });
        self.ended.store(true, Ordering::Release);
        events.handle = None;
        if let Some((covered, _)) = last.and(events.in_flight.back_mut()) {
            *covered = self.open_epoch();
        }
    }

    pub fn has_ended(&self) -> bool {
        self.ended.load(Ordering::Acquire)
    }

    /// Says whether the stream's handle may be touched at any time from now on.
    pub fn set_handle(&self, handle: Option<RawStream>) {
        self.events.lock().handle = handle;
    }

    /// Records a last event on a stream that we kept alive, and touches it unasked no more.
    pub fn let_go(&self) {
        // With no last event, its work is waited for with the whole device.
        let _ = self.close(None);
        self.set_handle(None);
    }

    /// Closes the open epoch with an event, if the stream can be touched. Gives the epoch.
    pub fn close(&self, passed: Option<RawStream>) -> Result<u64, Error> {
        let epoch = self.open_epoch();
        if let Some(streams) = self.backend.streams() {
            self.event_for(&mut self.events.lock(), streams, epoch, passed)?;
        }
        Ok(epoch)
    }

    /// The earliest event that covers `epoch`, recorded now if need be and if allowed.
    fn event_for(
        &self,
        events: &mut Events,
        streams: &dyn Streams,
        epoch: u64,
        passed: Option<RawStream>,
    ) -> Result<Option<(u64, RawEvent)>, Error> {
        if let Some(&covering) = events.in_flight.iter().find(|it| it.0 >= epoch) {
            return Ok(Some(covering));
        }
        let Some(stream) = passed.or(events.handle) else {
            return Ok(None);
        };
        while let Some(&(epoch, event)) = events.in_flight.front()
            // SAFETY: a timeline's events live as long as it does.
            && (self.has_finished(epoch) || (events.is_running_out() && unsafe { streams.query_event(event) }?))
        {
            self.note_finished(epoch);
            events.in_flight.pop_front();
            events.spare.push(event);
        }
        if events.spare.is_empty() && events.in_flight.len() >= MAX_EVENTS {
            (events.spare).extend(events.in_flight.pop_back().map(|it| it.1));
        }
        let create = || streams.create_event(EventKind::Ordering);
        let event = events.spare.pop().map_or_else(create, Ok)?;
        let covered = self.advance();
        // SAFETY: the event is this timeline's, and by N4 the stream is live.
        if let Err(error) = unsafe { streams.record_event(event, stream) } {
            events.spare.push(event);
            return Err(error);
        }
        events.in_flight.push_back((covered, event));
        Ok(Some((covered, event)))
    }

    /// Asks the backend whether `epoch` has finished, without blocking.
    pub fn poll(&self, epoch: u64, passed: Option<RawStream>) -> Result<bool, Error> {
        if let Some(streams) = self.backend.streams().filter(|_| !self.has_finished(epoch)) {
            let mut events = self.events.lock();
            if let Some((covered, event)) = self.event_for(&mut events, streams, epoch, passed)?
                // SAFETY: a timeline's events live as long as it does.
                && unsafe { streams.query_event(event) }?
            {
                self.note_finished(covered);
            }
        }
        Ok(self.has_finished(epoch))
    }

    /// Whether there is an event for `epoch`, or one could be recorded.
    pub fn can_signal(&self, epoch: u64) -> bool {
        let events = self.events.lock();
        events.handle.is_some() || events.in_flight.back().is_some_and(|it| it.0 >= epoch)
    }

    /// Makes `stream`, a live one of `waiter`, wait for `epoch`. Gives the epoch
    /// that it now comes after, or `None` if there is no event to wait for.
    /// `waiter` is this timeline's backend, or shares events with it.
    pub fn signal(
        &self,
        epoch: u64,
        passed: Option<RawStream>,
        (waiter, stream): (&dyn Streams, RawStream),
    ) -> Result<Option<u64>, Error> {
        let Some(streams) = self.backend.streams() else {
            return Ok(Some(epoch));
        };
        let mut events = self.events.lock();
        if self.has_finished(epoch) {
            return Ok(Some(epoch));
        }
        let Some((covered, event)) = self.event_for(&mut events, streams, epoch, passed)? else {
            return Ok(None);
        };
        // SAFETY: the event is this timeline's, and the caller vouches for the stream.
        unsafe { waiter.wait_event(stream, event) }?;
        Ok(Some(covered))
    }

    /// Blocks until `epoch` has finished, if there is an event to wait for. Says whether there was.
    pub fn wait_by_event(&self, epoch: u64, passed: Option<RawStream>) -> Result<bool, Error> {
        let Some(streams) = self.backend.streams() else {
            return Ok(true);
        };
        if self.has_finished(epoch) {
            return Ok(true);
        }
        refuse_in_task()?;
        let mut events = self.events.lock();
        // Its event may have been retired meanwhile.
        if self.has_finished(epoch) {
            return Ok(true);
        }
        let Some((covered, event)) = self.event_for(&mut events, streams, epoch, passed)? else {
            return Ok(false);
        };
        drop(events);
        // SAFETY: a timeline's events live as long as it does. If this one is recorded
        // again meanwhile, that is on the same stream, and covers more.
        unsafe { streams.sync_event(event) }?;
        self.note_finished(covered);
        Ok(true)
    }

    /// Blocks until all the work so far has finished. `passed` is its stream, which is live.
    pub fn sync(&self, passed: RawStream) -> Result<(), Error> {
        let Some(streams) = self.backend.streams() else {
            return Ok(());
        };
        refuse_in_task()?;
        let epoch = self.advance();
        // SAFETY: by N4 the stream is live.
        unsafe { streams.sync_stream(passed) }?;
        self.note_finished(epoch);
        Ok(())
    }

    /// Blocks until `epoch` has finished.
    pub fn wait(&self, epoch: u64, passed: Option<RawStream>) -> Result<(), Error> {
        if !self.wait_by_event(epoch, passed)? {
            let covered = self.advance();
            self.backend
                .streams()
                .map_or(Ok(()), |streams| self.gate.sync_device(streams))?;
            self.note_finished(covered);
        }
        Ok(())
    }
}

impl Drop for StreamTimeline {
    fn drop(&mut self) {
        let Some(streams) = self.backend.streams() else {
            return;
        };
        let events = self.events.get_mut();
        let in_flight = events.in_flight.drain(..).map(|(_, event)| event);
        for event in in_flight.chain(events.spare.drain(..)) {
            // SAFETY: the event is this timeline's, and nobody can be using the timeline.
            // A drop has nobody to report to.
            let _ = unsafe { streams.destroy_event(event) };
        }
    }
}

/// A point in some stream's work, on any device. It does not keep the stream alive.
#[derive(Clone)]
pub(crate) struct Fence {
    pub timeline: Arc<StreamTimeline>,
    pub epoch: u64,
}

impl Fence {
    /// Covers all work queued on `timeline` so far.
    pub fn now(timeline: &Arc<StreamTimeline>) -> Self {
        Self::at(timeline, timeline.open_epoch())
    }

    pub fn at(timeline: &Arc<StreamTimeline>, epoch: u64) -> Self {
        let timeline = timeline.clone();
        Self { timeline, epoch }
    }

    pub fn is_on(&self, timeline: &Arc<StreamTimeline>) -> bool {
        Arc::ptr_eq(&self.timeline, timeline)
    }

    /// Whether the work is already known to have ended.
    pub fn has_finished(&self) -> bool {
        self.timeline.has_finished(self.epoch)
    }

    /// Whether the work has ended. If the backend can't say, it hasn't.
    pub fn is_finished(&self) -> bool {
        self.timeline.poll(self.epoch, None).unwrap_or(false)
    }

    pub fn wait(&self) -> Result<(), Error> {
        self.timeline.wait(self.epoch, None)
    }

    pub fn mark(&self) -> Mark {
        Mark::new(self.timeline.id, self.epoch)
    }
}
