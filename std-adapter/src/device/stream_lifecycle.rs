//! How a stream comes and goes: made, borrowed or adopted, and given a timeline.

use super::{DeviceState, Origin, SlowPathReasons, StreamInner};
use crate::sys::{AtomicU32, Mutex};
use crate::timeline::{Fence, StreamTimeline};
use crate::{Device, Error, RawStream, Stream};
use std::any::Any;
use std::sync::Arc;
use stowmem_core::backend::StreamStatus;

impl Device {
    /// Makes a stream of normal priority.
    ///
    /// # Errors
    /// The backend's, or [`Error::BookkeepingFull`] with 4,096 streams alive.
    pub fn new_stream(&self) -> Result<Stream, Error> {
        self.new_stream_with_priority(0)
    }

    /// Makes a stream. A lower `priority` is more urgent, 0 is normal, and it is
    /// clamped to what the device has.
    ///
    /// # Errors
    /// As [`Device::new_stream`].
    pub fn new_stream_with_priority(&self, priority: i32) -> Result<Stream, Error> {
        self.make_stream(Origin::Ours, priority)
    }

    pub(crate) fn make_stream(&self, origin: Origin, priority: i32) -> Result<Stream, Error> {
        let streams = self.device_state().backend.streams();
        let raw = streams.map_or(Ok(RawStream::DEFAULT), |streams| {
            streams.create_stream(priority)
        })?;
        self.enrol(raw, origin, priority).inspect_err(|_| {
            // SAFETY: it was just made, and nobody else has it. The first error is the one to report.
            let _ = streams.map(|streams| unsafe { streams.destroy_stream(raw) });
        })
    }

    /// A handle to a stream that the caller made, and may destroy at any time.
    ///
    /// The stream is touched only during calls that are passed this handle. When
    /// another needs memory that it freed since its last event, the whole device
    /// is waited for: [`Device::adopt_stream`] and [`Stream::free`] avoid that.
    ///
    /// # Safety
    /// `raw` is a live stream of this device now, and during every call that is
    /// passed the result or a clone of it. Dropping them needs no live stream. On a device that
    /// [trusts streams](crate::DeviceBuilder::trust_streams), you keep the promises made there too.
    ///
    /// # Errors
    /// [`Error::Capturing`] unless that was [announced](crate::GraphPool::announce), or the backend's.
    pub unsafe fn borrow_stream(&self, raw: RawStream) -> Result<Stream, Error> {
        let streams = self.0.streams()?;
        // SAFETY: the caller promises a live handle.
        match unsafe { streams.stream_status(raw) }? {
            StreamStatus::Running(0) => Ok(self.0.clone()),
            StreamStatus::Running(id) => self.enrol(raw, Origin::Foreign { id }, 0),
            _ => self.announced_stream(raw).ok_or(Error::Capturing),
        }
    }

    /// A handle to a stream that the caller made, and that `owner` keeps alive.
    /// `owner` is dropped with the last handle and buffer.
    ///
    /// # Safety
    /// `raw` is a live stream of this device, the same one on every thread, for
    /// as long as `owner` lives. Nobody captures it but through a [`GraphPool`](crate::GraphPool).
    ///
    /// # Errors
    /// As [`Device::borrow_stream`].
    pub unsafe fn adopt_stream(
        &self,
        raw: RawStream,
        owner: impl Any + Send + Sync,
    ) -> Result<Stream, Error> {
        // SAFETY: the stream lives as long as `owner`, which the handle is about to
        // hold unless it already holds another that does the same.
        let stream = unsafe { self.borrow_stream(raw) }?;
        let mut kept = stream.0.owner.lock();
        if matches!(stream.0.origin, Origin::Foreign { .. }) && kept.is_none() {
            *kept = Some(Box::new(owner));
            (stream.timeline()).set_handle((!stream.is_for_capture()).then_some(raw));
            stream.toggle(SlowPathReasons::BORROWED);
        }
        drop(kept);
        Ok(stream)
    }

    /// Says that [trusted](crate::DeviceBuilder::trust_streams) streams may be captured, by captures of
    /// your own, until the result is dropped. Meanwhile they are treated as borrowed ones are, and a call
    /// that would wait for the whole device gives [`Error::Capturing`]. To capture an adopted
    /// stream or one of ours, use [`GraphPool::announce`](crate::GraphPool::announce).
    #[must_use = "the announcement ends when it is dropped"]
    pub fn announce_capture(&self) -> CaptureNotice {
        self.0.count_capture();
        CaptureNotice(self.clone())
    }

    /// Stands for whichever streams we were not told of. Nothing may be queued on it, and it
    /// never has an event, so its work is known to have ended only by a wait for the device.
    pub(crate) fn unknown_stream(&self) -> Result<Stream, Error> {
        // No stream of the caller's has the default stream's id.
        self.enrol(RawStream::DEFAULT, Origin::Foreign { id: 0 }, 0)
    }

    /// A handle to the stream of `timeline`, for a buffer to keep. If we have destroyed
    /// that stream, the default one takes over from it.
    pub(crate) fn stream_of(&self, timeline: &Arc<StreamTimeline>) -> Result<Stream, Error> {
        let (alive, foreign) = self.pool().with_timelines(|all| {
            let slot = &all.slots[timeline.id.index()];
            (slot.stream().map(Stream), slot.foreign)
        });
        let stream = match (alive, foreign) {
            (Some(stream), _) => stream,
            (None, Some((raw, id))) => self.enrol(raw, Origin::Foreign { id }, 0)?,
            (None, None) => self.0.clone(),
        };
        if Arc::ptr_eq(stream.timeline(), timeline) {
            return Ok(stream);
        }
        self.0.order_after(&Fence::now(timeline))?;
        Ok(self.0.clone())
    }

    fn enrol(&self, raw: RawStream, origin: Origin, priority: i32) -> Result<Stream, Error> {
        enrol(&self.0.0.device_state, Some(self), raw, origin, priority)
    }

    /// Makes a device of its state, by giving it its default stream.
    pub(crate) fn around(state: DeviceState) -> Result<Self, Error> {
        let state = Arc::new(state);
        let stream = enrol(&state, None, RawStream::DEFAULT, Origin::Default, 0)?;
        let stake = stream.stake_in(&state.held);
        *state.held_stake.lock() = Some(stake);
        Ok(Self(stream))
    }
}

impl Stream {
    /// Counts a capture that is about to begin, and returns once nobody can be touching a trusted stream unasked.
    pub(crate) fn count_capture(&self) {
        self.timeline().gate.enter();
        // Whoever has the lock may have seen no capture, and be recording an event.
        self.pool().with_timelines(|_| ());
    }
}

/// See [`Device::announce_capture`].
#[derive(Debug)]
pub struct CaptureNotice(Device);

impl Drop for CaptureNotice {
    fn drop(&mut self) {
        self.0.0.timeline().gate.leave();
    }
}

fn enrol(
    state: &Arc<DeviceState>,
    device: Option<&Device>,
    raw: RawStream,
    origin: Origin,
    priority: i32,
) -> Result<Stream, Error> {
    let (mut reasons, mut foreign_id) = (SlowPathReasons::empty(), None);
    reasons.set(SlowPathReasons::BUDGET, state.budget.is_some());
    reasons.set(SlowPathReasons::POISON, state.poison);
    reasons.set(SlowPathReasons::RECORD, state.recorder.is_some());
    match origin {
        Origin::Foreign { id } => {
            (reasons, foreign_id) = (reasons | SlowPathReasons::BORROWED, Some(id))
        }
        Origin::Graph => reasons = SlowPathReasons::GRAPH,
        Origin::Default | Origin::Ours => {}
    }
    let is_per_thread = (state.backend.streams()).is_some_and(|it| it.is_per_thread(raw));
    // The id 0 stands for streams that we were not told of.
    let is_trusted = state.trusts_streams && foreign_id.is_some_and(|id| id != 0) && !is_per_thread;
    let inner = state
        .pool
        .enrol(raw, foreign_id, is_trusted, |slot, id| StreamInner {
            is_trusted,
            timeline: slot.timeline.clone(),
            cache: slot.cache.clone(),
            device_state: state.clone(),
            slow_path_reasons: AtomicU32::new(reasons.bits()),
            origin,
            attached: Mutex::default(),
            capture: Mutex::default(),
            raw,
            id,
            priority,
            owner: Mutex::default(),
            device: device.cloned(),
        });
    inner.map(Stream)
}

/// Ends a stream's adoption, and drops its owner.
pub(crate) fn disown(stream: &Stream) {
    let mut kept = stream.0.owner.lock();
    let owner = kept.take();
    if owner.is_some() {
        stream.toggle(SlowPathReasons::BORROWED);
        stream.timeline().let_go();
    }
    drop(kept);
}

impl Drop for StreamInner {
    fn drop(&mut self) {
        let is_ours = matches!(self.origin, Origin::Ours | Origin::Graph);
        if is_ours || self.owner.get_mut().is_some() {
            self.device_state.pool.retire(&self.timeline, is_ours);
        }
        if let Some(streams) = self.device_state.backend.streams().filter(|_| is_ours) {
            // SAFETY: the stream is ours, and its timeline no longer touches it. A drop has nobody to report to.
            let _ = unsafe { streams.destroy_stream(self.raw) };
        }
    }
}
