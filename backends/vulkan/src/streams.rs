//! The table of streams and events, by handle.
//!
//! H1. A handle is never reused, so a dead one is an error.
//! H2. An event is a point on a stream's timeline: recording one calls no driver.
//! H3. Callers take ruin from a wait or a query to mean that nothing runs any more, and may free
//!     what they lent to a task, of any backend's. So those report it only once no task runs.

use crate::lock;
use crate::stream::{Stream, Work};
use crate::timeline::{Point, Timeline};
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Arc, Mutex};
use stowmem_core::Error;
use stowmem_core::backend::{EventKind, RawEvent, RawStream, StreamStatus, Streams, TaskFn};

const NO_STREAM: Error = Error::InvalidArgument("not a live stream");
const NO_EVENT: Error = Error::InvalidArgument("not a live event");

/// Names that no device has now. A family's name is `'static`, so each is made once and reused.
static FREE_FAMILIES: Mutex<Vec<&'static str>> = Mutex::new(Vec::new());

pub(crate) struct Scheduler {
    /// Shared by the backends of one `VkDevice`, and by no other.
    pub family: &'static str,
    binds: Arc<Timeline>,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    last_stream: u64,
    last_event: u64,
    streams: BTreeMap<u64, Arc<Stream>>,
    /// Destroyed streams whose work may not have ended.
    orphans: Vec<Arc<Stream>>,
    events: BTreeMap<u64, Option<Point>>,
}

impl Table {
    fn all_streams(&self) -> impl Iterator<Item = &Arc<Stream>> {
        self.streams.values().chain(&self.orphans)
    }
}

impl Scheduler {
    pub fn new(binds: &Arc<Timeline>) -> Result<Self, Error> {
        let default = Stream::new(binds, binds.context.handles.queues[0])?;
        let mut table = Table::default();
        (table.streams).insert(RawStream::DEFAULT.0, Arc::new(default));
        let family = lock(&FREE_FAMILIES).pop();
        Ok(Self {
            family: family.unwrap_or_else(new_family),
            binds: binds.clone(),
            table: Mutex::new(table),
        })
    }

    pub fn stream(&self, stream: RawStream) -> Result<Arc<Stream>, Error> {
        let table = lock(&self.table);
        table.streams.get(&stream.0).cloned().ok_or(NO_STREAM)
    }

    fn point(&self, event: RawEvent) -> Result<Option<Point>, Error> {
        self.binds.context.refuse_if_ruined()?;
        let table = lock(&self.table);
        table.events.get(&event.0).cloned().ok_or(NO_EVENT)
    }

    /// H3.
    fn blocking(&self, wait: impl FnOnce() -> Result<(), Error>) -> Result<(), Error> {
        wait().inspect_err(|_| self.binds.context.drain_if_ruined())
    }

    /// H3.
    fn polling(&self, query: impl FnOnce() -> Result<bool, Error>) -> Result<bool, Error> {
        match query() {
            Err(error) if error.is_ruin() && self.binds.context.is_running_tasks() => Ok(false),
            outcome => outcome,
        }
    }

    fn reap_orphans(&self) {
        let has_ended = |stream: &mut Arc<Stream>| stream.tail().is_finished() == Ok(true);
        // They are dropped after the lock, since each waits for its worker.
        let _ended = Vec::from_iter(lock(&self.table).orphans.extract_if(.., has_ended));
    }
}

fn new_family() -> &'static str {
    static COUNT: Mutex<u64> = Mutex::new(0);
    let mut count = lock(&COUNT);
    *count += 1;
    format!("vulkan {count}").leak()
}

/// Waits for all work, after which the device's memory may go.
impl Drop for Scheduler {
    fn drop(&mut self) {
        if self
            .sync_device()
            .and_then(|()| self.binds.tail().wait())
            .is_err()
        {
            (lock(&self.table).all_streams()).for_each(|stream| stream.stop_worker());
            self.binds.context.drain_queues();
        }
        lock(&FREE_FAMILIES).push(self.family);
    }
}

// SAFETY: each step of a stream waits for the one before, and a point is reported finished
// only once the driver says that its semaphore has reached it.
unsafe impl Streams for Scheduler {
    /// A Vulkan queue's priority is fixed when its device is made, so `priority` is ignored.
    fn create_stream(&self, _priority: i32) -> Result<RawStream, Error> {
        let queues = &self.binds.context.handles.queues;
        let mut table = lock(&self.table);
        let handle = table.last_stream + 1;
        let stream = Stream::new(&self.binds, queues[handle as usize % queues.len()])?;
        table.streams.insert(handle, Arc::new(stream));
        table.last_stream = handle;
        Ok(RawStream(handle))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<(), Error> {
        if stream == RawStream::DEFAULT {
            return Err(Error::InvalidArgument(
                "the default stream can't be destroyed",
            ));
        }
        let mut table = lock(&self.table);
        let stream = table.streams.remove(&stream.0).ok_or(NO_STREAM)?;
        table.orphans.push(stream);
        drop(table);
        self.reap_orphans();
        Ok(())
    }

    unsafe fn stream_status(&self, stream: RawStream) -> Result<StreamStatus, Error> {
        self.stream(stream).map(|_| StreamStatus::Running(stream.0))
    }

    unsafe fn query_stream(&self, stream: RawStream) -> Result<bool, Error> {
        self.polling(|| self.stream(stream)?.tail().is_finished())
    }

    unsafe fn sync_stream(&self, stream: RawStream) -> Result<(), Error> {
        self.blocking(|| self.stream(stream)?.tail().wait())
    }

    fn sync_device(&self) -> Result<(), Error> {
        let tails = Vec::from_iter(lock(&self.table).all_streams().map(|it| it.tail()));
        self.blocking(|| tails.iter().try_for_each(Point::wait))?;
        self.reap_orphans();
        Ok(())
    }

    fn create_event(&self, _kind: EventKind) -> Result<RawEvent, Error> {
        let mut table = lock(&self.table);
        table.last_event += 1;
        let handle = table.last_event;
        table.events.insert(handle, None);
        Ok(RawEvent(handle))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<(), Error> {
        let point = lock(&self.table).events.remove(&event.0);
        point.map(drop).ok_or(NO_EVENT)
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<(), Error> {
        let tail = self.stream(stream)?.tail();
        *lock(&self.table).events.get_mut(&event.0).ok_or(NO_EVENT)? = Some(tail);
        Ok(())
    }

    unsafe fn query_event(&self, event: RawEvent) -> Result<bool, Error> {
        self.polling(|| self.point(event)?.map_or(Ok(true), |it| it.is_finished()))
    }

    unsafe fn sync_event(&self, event: RawEvent) -> Result<(), Error> {
        self.blocking(|| self.point(event)?.map_or(Ok(()), |it| it.wait()))
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<(), Error> {
        let stream = self.stream(stream)?;
        let is_news = |point: &Point| {
            !point.is_known_finished() && !Arc::ptr_eq(&point.timeline, &stream.tail().timeline)
        };
        match self.point(event)?.filter(is_news) {
            Some(point) => stream.push(Work::Wait(point)).map(drop),
            None => Ok(()),
        }
    }

    fn event_family(&self) -> Option<&'static str> {
        Some(self.family)
    }

    unsafe fn enqueue(
        &self,
        stream: RawStream,
        task: TaskFn,
        data: *mut c_void,
    ) -> Result<(), Error> {
        self.stream(stream)?.push(Work::Task(task, data)).map(drop)
    }
}
