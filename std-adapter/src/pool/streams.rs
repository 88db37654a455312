//! The pool's side of streams: giving them timelines, and waiting for their work.
//!
//! It knows a stream's handle only as some `S`. None is dropped under the lock, since the last one takes it.

use super::timelines::Slot;
use super::{Caller, SharedPool};
use crate::sys::refuse_in_task;
use crate::timeline::{Fence, StreamTimeline};
use crate::{Error, RawStream};
use std::any::Any;
use std::sync::Arc;

impl SharedPool {
    /// Gives a stream its timeline: the one that it had before, if it is the caller's and so has a
    /// `foreign_id`. Unless it still has a handle, `make` makes one, given the stream's number.
    pub fn enrol<S: Any + Send + Sync>(
        &self,
        raw: RawStream,
        foreign_id: Option<u64>,
        is_trusted: bool,
        make: impl FnOnce(&Slot, u64) -> S,
    ) -> Result<Arc<S>, Error> {
        loop {
            let mut state = self.lock();
            let timelines = &mut state.timelines;
            let known = foreign_id.and_then(|id| timelines.by_id.get(&id).copied());
            if let Some(stream) = known.and_then(|index| timelines.slots[index].stream()) {
                return Ok(stream);
            }
            if let Some(index) =
                known.map_or_else(|| timelines.open(&self.backend), |it| Ok(Some(it)))?
            {
                timelines.by_id.extend(foreign_id.map(|id| (id, index)));
                let slot = &mut timelines.slots[index];
                (slot.foreign, slot.is_trusted) = (foreign_id.map(|id| (raw, id)), is_trusted);
                slot.timeline
                    .set_handle(foreign_id.is_none().then_some(raw));
                let stream = Arc::new(make(slot, timelines.enrolled));
                slot.stream = Arc::downgrade(&stream) as _;
                timelines.enrolled += 1;
                return Ok(stream);
            }
            timelines.abandon();
            drop(state);
            self.synchronize()?;
        }
    }

    /// Stops touching a stream whose last handle has gone, unless it has been given a new one already.
    pub fn retire(&self, timeline: &StreamTimeline, is_ours: bool) {
        let (mut state, index) = (self.lock(), timeline.id.index());
        if is_ours {
            timeline.end();
            state.drain_cache(index);
        } else if state.timelines.slots[index].stream.strong_count() == 0 {
            timeline.let_go();
        }
    }

    /// Blocks until all work queued on the device has ended.
    pub fn synchronize(&self) -> Result<(), Error> {
        let Some(streams) = self.backend.streams() else {
            return Ok(());
        };
        refuse_in_task()?;
        let state = self.lock();
        let close = |slot: &Slot| Fence::at(&slot.timeline, slot.timeline.advance());
        let closed: Vec<_> = state.timelines.slots.iter().map(close).collect();
        let gate = state.timelines.gate.clone();
        drop(state);
        gate.sync_device(streams)?;
        closed
            .iter()
            .for_each(|fence| fence.timeline.note_finished(fence.epoch));
        Ok(())
    }

    /// Blocks until `fence` has finished. If that takes a wait for this whole
    /// device, every timeline learns of it.
    pub fn wait(&self, fence: &Fence, caller: Option<Caller>) -> Result<(), Error> {
        let is_ours = || self.lock().timelines.owns(fence);
        let passed = caller.filter(|it| it.timeline == fence.timeline.id && is_ours());
        if (fence.timeline).wait_by_event(fence.epoch, passed.map(|it| it.raw))? {
            Ok(())
        } else if is_ours() {
            self.synchronize()
        } else {
            fence.wait()
        }
    }

    pub fn wait_for_all(&self, fences: &[Fence]) -> Result<(), Error> {
        fences.iter().try_for_each(|fence| self.wait(fence, None))
    }
}
