//! Streams, and the events that order them.

use super::queue::{Job, Point, Queue};
use super::{
    CAPTURED_EVENT, CAPTURING, Event, NO_EVENT, NO_STREAM, Scheduler, Stream, point_elsewhere,
};
use crate::lock;
use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use stowmem_core::Error;
use stowmem_core::backend::{EventKind, RawEvent, RawStream, StreamStatus, Streams, TaskFn};

// SAFETY: a queue runs its jobs in order (Q2), and counts each only after it has run.
unsafe impl Streams for Scheduler {
    fn create_stream(&self, _priority: i32) -> Result<RawStream, Error> {
        let stream = Stream {
            queue: Queue::new(self.memories.clone()),
            capture: None,
        };
        let mut table = lock(&self.table);
        let handle = table.new_handle();
        table.streams.insert(handle, stream);
        Ok(RawStream(handle))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<(), Error> {
        if stream == RawStream::DEFAULT {
            return Err(Error::InvalidArgument(
                "the default stream can't be destroyed",
            ));
        }
        let mut table = lock(&self.table);
        let queue = table.uncaptured(stream)?.queue.clone();
        queue.close();
        table.streams.remove(&stream.0);
        table.orphans.push(queue.tail());
        table.orphans.retain(|point| !point.is_finished());
        Ok(())
    }

    unsafe fn stream_status(&self, stream: RawStream) -> Result<StreamStatus, Error> {
        Ok(match lock(&self.table).stream(stream)?.capture {
            Some(_) => StreamStatus::Capturing,
            None => StreamStatus::Running(stream.0),
        })
    }

    unsafe fn query_stream(&self, stream: RawStream) -> Result<bool, Error> {
        Ok(self.stream_point(stream)?.is_finished())
    }

    unsafe fn sync_stream(&self, stream: RawStream) -> Result<(), Error> {
        self.stream_point(stream)?.wait()
    }

    fn sync_device(&self) -> Result<(), Error> {
        let table = lock(&self.table);
        if !table.captures.is_empty() {
            return Err(CAPTURING);
        }
        let work = table.all_work();
        drop(table);
        work.iter().try_for_each(Point::wait)
    }

    fn create_event(&self, kind: EventKind) -> Result<RawEvent, Error> {
        // Relaxed: only uniqueness matters.
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let handle = NEXT.fetch_add(1, Ordering::Relaxed);
        lock(&self.table).events.insert(
            handle,
            Event {
                is_timed: kind == EventKind::Timing,
                ..Event::default()
            },
        );
        Ok(RawEvent(handle))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<(), Error> {
        lock(&self.table)
            .events
            .remove(&event.0)
            .map(drop)
            .ok_or(NO_EVENT)
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<(), Error> {
        let table = &mut *lock(&self.table);
        let stream = table.streams.get(&stream.0).ok_or(NO_STREAM)?;
        let event = table.events.get_mut(&event.0).ok_or(NO_EVENT)?;
        let time = (event.is_timed && stream.capture.is_none()).then(Arc::<OnceLock<_>>::default);
        if let Some(time) = &time {
            stream.queue.submit(Job::Stamp(time.clone()))?;
        }
        event.time = time;
        event.point = Some(stream.queue.tail());
        event.capture = stream.capture;
        Ok(())
    }

    unsafe fn query_event(&self, event: RawEvent) -> Result<bool, Error> {
        Ok(self
            .event_point(event)?
            .is_none_or(|point| point.is_finished()))
    }

    unsafe fn sync_event(&self, event: RawEvent) -> Result<(), Error> {
        self.event_point(event)?
            .map_or(Ok(()), |point| point.wait())
    }

    unsafe fn wait_event(&self, handle: RawStream, event: RawEvent) -> Result<(), Error> {
        let mut table = lock(&self.table);
        let (point, theirs) = match table.events.get(&event.0) {
            Some(event) => (event.point.clone(), event.capture),
            None => {
                drop(table);
                let point = point_elsewhere(event)?;
                table = lock(&self.table);
                (point, None)
            }
        };
        let can_join = theirs.is_some_and(|capture| table.captures.contains_key(&capture));
        let stream = table.stream(handle)?;
        match (point, theirs, stream.capture) {
            (Some(point), None, None) if !point.is_finished() => {
                stream.queue.submit(Job::Wait(point))
            }
            (None, ..) => Ok(()),
            (_, theirs, ours) if theirs == ours => Ok(()),
            (.., Some(_)) => Err(CAPTURING),
            _ if can_join && handle != RawStream::DEFAULT => {
                stream.capture = theirs;
                Ok(())
            }
            _ => Err(CAPTURED_EVENT),
        }
    }

    fn event_family(&self) -> Option<&'static str> {
        Some("host")
    }

    unsafe fn elapsed(&self, start: RawEvent, end: RawEvent) -> Result<Duration, Error> {
        let table = lock(&self.table);
        let time_of = |event| {
            let time = table
                .event(event)?
                .time
                .as_ref()
                .and_then(|time| time.get().copied());
            time.ok_or(Error::InvalidArgument("not a finished timing event"))
        };
        Ok(time_of(end)?.saturating_duration_since(time_of(start)?))
    }

    unsafe fn enqueue(
        &self,
        stream: RawStream,
        task: TaskFn,
        data: *mut c_void,
    ) -> Result<(), Error> {
        self.submit(stream, Job::Task { task, data })
    }
}
