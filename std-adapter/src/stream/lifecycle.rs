//! How a stream comes and goes: made, borrowed or adopted, and given a timeline.

use super::{Origin, Stream, StreamInner};
use crate::central::Central;
use crate::detour::{Detour, Detours};
use crate::device::Shared;
use crate::internal::StreamInternals;
use crate::line::{Fence, Line};
use crate::lines::Slot;
use crate::sync::Mutex;
use crate::{Device, Error, RawStream};
use std::any::Any;
use std::sync::{Arc, OnceLock};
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
        let streams = self.shared().backend.streams();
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
    /// passed the result or a clone of it. Dropping them needs no live stream.
    ///
    /// # Errors
    /// [`Error::Capturing`], or the backend's.
    pub unsafe fn borrow_stream(&self, raw: RawStream) -> Result<Stream, Error> {
        let streams = self
            .shared()
            .backend
            .streams()
            .ok_or(Error::Unsupported("streams"))?;
        // SAFETY: the caller promises a live handle.
        match unsafe { streams.stream_status(raw) }? {
            StreamStatus::Running(0) => Ok(self.0.clone()),
            StreamStatus::Running(id) => self.enrol(raw, Origin::Foreign { id }, 0),
            _ => Err(Error::Capturing),
        }
    }

    /// A handle to a stream that the caller made, and that `owner` keeps alive.
    /// `owner` is dropped with the last handle and buffer.
    ///
    /// # Safety
    /// `raw` is a live stream of this device, the same one on every thread, for
    /// as long as `owner` lives. Nobody captures it but through this device.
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
            stream.line().set_handle(Some(raw));
        }
        drop(kept);
        Ok(stream)
    }

    /// Stands for whichever streams we were not told of. Nothing may be queued on it, and it
    /// never has an event, so its work is known to have ended only by a wait for the device.
    pub(crate) fn unknown_stream(&self) -> Result<Stream, Error> {
        // No stream of the caller's has the default stream's id.
        self.enrol(RawStream::DEFAULT, Origin::Foreign { id: 0 }, 0)
    }

    /// A handle to the stream of `line`, for a buffer to keep. If we have destroyed
    /// that stream, the default one takes over from it.
    pub(crate) fn stream_of(&self, line: &Arc<Line>) -> Result<Stream, Error> {
        let central = self.shared().central.lock();
        let slot = &central.lines.slots[line.timeline.index()];
        let (alive, foreign) = (slot.stream.upgrade().map(Stream), slot.foreign);
        drop(central);
        let stream = match (alive, foreign) {
            (Some(stream), _) => stream,
            (None, Some((raw, id))) => self.enrol(raw, Origin::Foreign { id }, 0)?,
            (None, None) => self.0.clone(),
        };
        if Arc::ptr_eq(stream.line(), line) {
            return Ok(stream);
        }
        self.0.order_after(&Fence::now(line))?;
        Ok(self.0.clone())
    }

    /// Gives a stream its timeline: the one that it had before, if it is the caller's.
    fn enrol(&self, raw: RawStream, origin: Origin, priority: i32) -> Result<Stream, Error> {
        let shared = &self.0.0.shared;
        let id = if let Origin::Foreign { id } = origin {
            Some(id)
        } else {
            None
        };
        loop {
            let mut central = shared.central.lock();
            let lines = &mut central.lines;
            let known = id.and_then(|id| lines.by_id.get(&id).copied());
            if let Some(stream) = known.and_then(|index| lines.slots[index].stream.upgrade()) {
                drop(central);
                return Ok(Stream(stream));
            }
            let index = if known.is_some() {
                known
            } else {
                lines.open(&shared.backend)?
            };
            if let Some(index) = index {
                lines.by_id.extend(id.map(|id| (id, index)));
                lines.enrolled += 1;
                let slot = &mut lines.slots[index];
                slot.foreign = id.map(|id| (raw, id));
                slot.line.set_handle(id.is_none().then_some(raw));
                return Ok(Stream::on(
                    slot,
                    shared.clone(),
                    raw,
                    origin,
                    (lines.enrolled, priority),
                    Some(self.clone()),
                ));
            }
            let Central { lines, raw, .. } = &mut *central;
            lines.abandon(raw.timelines());
            drop(central);
            shared.synchronize()?;
        }
    }
}

impl Stream {
    pub(crate) fn default_of(shared: Arc<Shared>) -> Result<Self, Error> {
        let mut central = shared.central.lock();
        central.lines.open(&shared.backend)?;
        central.lines.slots[0]
            .line
            .set_handle(Some(RawStream::DEFAULT));
        Ok(Self::on(
            &mut central.lines.slots[0],
            shared.clone(),
            RawStream::DEFAULT,
            Origin::Default,
            (0, 0),
            None,
        ))
    }

    fn on(
        slot: &mut Slot,
        shared: Arc<Shared>,
        raw: RawStream,
        origin: Origin,
        (id, priority): (u64, i32),
        device: Option<Device>,
    ) -> Self {
        let mut detours = Detour::empty();
        detours.set(Detour::FOREIGN, matches!(origin, Origin::Foreign { .. }));
        detours.set(Detour::BUDGET, shared.budget.is_some());
        detours.set(Detour::POISON, shared.poison);
        detours.set(Detour::RECORD, shared.recorder.is_some());
        if matches!(origin, Origin::Graph) {
            detours = Detour::GRAPH;
        }
        let inner = Arc::new(StreamInner {
            line: slot.line.clone(),
            cache: slot.cache.clone(),
            shared,
            detours: Detours::new(detours),
            origin,
            attached: Mutex::default(),
            graph_pool: OnceLock::new(),
            raw,
            id,
            priority,
            owner: Mutex::default(),
            device,
        });
        slot.stream = Arc::downgrade(&inner);
        Self(inner)
    }
}

impl StreamInternals for Stream {
    unsafe fn disown(&self) {
        let mut kept = self.0.owner.lock();
        let owner = kept.take();
        if owner.is_some() {
            self.line().let_go();
        }
        drop(kept);
    }
}

impl Drop for StreamInner {
    fn drop(&mut self) {
        let ours = matches!(self.origin, Origin::Ours | Origin::Graph);
        if !ours && self.owner.get_mut().is_none() {
            return;
        }
        let mut central = self.shared.central.lock();
        let index = self.line.timeline.index();
        let slot = &central.lines.slots[index];
        // A stream of the caller's may have been given a new handle already.
        if slot.stream.strong_count() > 0 {
            return;
        }
        if !ours {
            self.line.let_go();
        } else {
            self.line.end();
            central.drain_cache(index);
            drop(central);
            // SAFETY: the stream is ours, and its line no longer touches it. A drop has nobody to report to.
            let _ = self
                .shared
                .backend
                .streams()
                .map(|streams| unsafe { streams.destroy_stream(self.raw) });
        }
    }
}
