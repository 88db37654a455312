//! Streams, events, copies and graphs, by handle.
//!
//! S1. A handle is never reused, so a dead one is an error.
//! S2. No thread blocks, and no task runs, with the table locked.
//! S3. A stream that waits for a captured event joins that capture. A graph runs
//!     on one stream, in the order captured.
//! S4. Events are numbered across all schedulers, so a stream can wait for another's.

use crate::host::Memories;
use crate::queue::{Job, Point, Queue, is_on_worker};
use crate::{lock, os};
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};
use stowmem_core::Error;
use stowmem_core::backend::{
    Copies, EventKind, Graphs, RawEvent, RawGraph, RawStream, StreamStatus, Streams, TaskFn,
};

const NO_STREAM: Error = Error::InvalidArgument("not a live stream");
const NO_EVENT: Error = Error::InvalidArgument("not a live event");
const NO_GRAPH: Error = Error::InvalidArgument("not a live graph");
const CAPTURING: Error =
    Error::InvalidArgument("the call is not allowed while a stream is captured");
const CAPTURED_EVENT: Error = Error::InvalidArgument("the event was recorded in a capture");

/// The table of every scheduler. No table is locked while this is.
static TABLES: Mutex<Vec<Weak<Mutex<Table>>>> = Mutex::new(Vec::new());

/// The work that another scheduler's event stands for.
fn point_elsewhere(event: RawEvent) -> Result<Option<Point>, Error> {
    let tables = lock(&TABLES).clone();
    let found = tables.iter().filter_map(Weak::upgrade).find_map(|table| {
        let table = lock(&table);
        table.events.get(&event.0).map(Event::work)
    });
    found.unwrap_or(Err(NO_EVENT))
}

struct Stream {
    queue: Arc<Queue>,
    capture: Option<u64>,
}

#[derive(Default)]
struct Event {
    is_timed: bool,
    point: Option<Point>,
    time: Option<Arc<OnceLock<Instant>>>,
    capture: Option<u64>,
}

impl Event {
    fn work(&self) -> Result<Option<Point>, Error> {
        match self.capture {
            Some(_) => Err(CAPTURED_EVENT),
            None => Ok(self.point.clone()),
        }
    }
}

struct Capture {
    origin: RawStream,
    jobs: Vec<Job>,
}

#[derive(Default)]
struct Table {
    last_handle: u64,
    streams: BTreeMap<u64, Stream>,
    /// The work of destroyed streams.
    orphans: Vec<Point>,
    events: BTreeMap<u64, Event>,
    captures: BTreeMap<u64, Capture>,
    graphs: BTreeMap<u64, Arc<[Job]>>,
}

impl Table {
    fn new_handle(&mut self) -> u64 {
        self.last_handle += 1;
        self.last_handle
    }

    fn stream(&mut self, stream: RawStream) -> Result<&mut Stream, Error> {
        self.streams.get_mut(&stream.0).ok_or(NO_STREAM)
    }

    fn uncaptured(&mut self, stream: RawStream) -> Result<&mut Stream, Error> {
        Some(self.stream(stream)?)
            .filter(|stream| stream.capture.is_none())
            .ok_or(CAPTURING)
    }

    fn event(&self, event: RawEvent) -> Result<&Event, Error> {
        self.events.get(&event.0).ok_or(NO_EVENT)
    }

    fn all_work(&self) -> Vec<Point> {
        let live = self.streams.values().map(|stream| stream.queue.tail());
        live.chain(self.orphans.iter().cloned()).collect()
    }
}

pub(crate) struct Scheduler {
    table: Arc<Mutex<Table>>,
    memories: Arc<Memories>,
}

impl Scheduler {
    pub(crate) fn new(memories: Arc<Memories>) -> Self {
        let mut table = Table::default();
        let default = Stream {
            queue: Queue::new(memories.clone()),
            capture: None,
        };
        table.streams.insert(RawStream::DEFAULT.0, default);
        let table = Arc::new(Mutex::new(table));
        let mut tables = lock(&TABLES);
        tables.retain(|table| table.strong_count() > 0);
        tables.push(Arc::downgrade(&table));
        Self { table, memories }
    }

    fn submit(&self, stream: RawStream, job: Job) -> Result<(), Error> {
        let mut table = lock(&self.table);
        let stream = table.stream(stream)?;
        let (queue, capture) = (stream.queue.clone(), stream.capture);
        if let Some(capture) = capture.and_then(|capture| table.captures.get_mut(&capture)) {
            capture.jobs.push(job);
            return Ok(());
        }
        drop(table);
        queue.submit(job)
    }

    fn stream_point(&self, stream: RawStream) -> Result<Point, Error> {
        Ok(lock(&self.table).uncaptured(stream)?.queue.tail())
    }

    fn event_point(&self, event: RawEvent) -> Result<Option<Point>, Error> {
        lock(&self.table).event(event)?.work()
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        let table = lock(&self.table);
        let work = table.all_work();
        table
            .streams
            .values()
            .for_each(|stream| stream.queue.close());
        drop(table);
        // A task that drops the device can't wait. The queues keep the memory alive.
        if !is_on_worker() {
            work.iter().for_each(Point::block);
        }
    }
}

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

    unsafe fn status(&self, stream: RawStream) -> Result<StreamStatus, Error> {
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

    unsafe fn record(&self, event: RawEvent, stream: RawStream) -> Result<(), Error> {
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

// SAFETY: each is one job on its stream, over memory that started as zeros.
unsafe impl Copies for Scheduler {
    unsafe fn fill(&self, stream: RawStream, to: u64, byte: u8, size: u64) -> Result<(), Error> {
        self.submit(
            stream,
            Job::Fill {
                to: os::pointer(to).as_ptr(),
                byte,
                len: size as usize,
            },
        )
    }

    unsafe fn upload(
        &self,
        stream: RawStream,
        to: u64,
        from: *const u8,
        size: u64,
    ) -> Result<(), Error> {
        self.submit(
            stream,
            Job::Copy {
                to: os::pointer(to).as_ptr(),
                from,
                len: size as usize,
            },
        )
    }

    unsafe fn download(
        &self,
        stream: RawStream,
        to: *mut u8,
        from: u64,
        size: u64,
    ) -> Result<(), Error> {
        self.submit(
            stream,
            Job::Copy {
                to,
                from: os::pointer(from).as_ptr(),
                len: size as usize,
            },
        )
    }

    unsafe fn copy(&self, stream: RawStream, to: u64, from: u64, size: u64) -> Result<(), Error> {
        // SAFETY: a device address is a host address, and the caller's promise is the same.
        unsafe { self.upload(stream, to, os::pointer(from).as_ptr(), size) }
    }

    fn family(&self) -> Option<&'static str> {
        Some("host")
    }
}

// SAFETY: captured jobs are only stored, and a launch queues them as one job.
unsafe impl Graphs for Scheduler {
    unsafe fn begin_capture(&self, stream: RawStream) -> Result<(), Error> {
        if stream == RawStream::DEFAULT {
            return Err(Error::InvalidArgument(
                "the default stream can't be captured",
            ));
        }
        let mut table = lock(&self.table);
        let handle = table.new_handle();
        table.uncaptured(stream)?.capture = Some(handle);
        table.captures.insert(
            handle,
            Capture {
                origin: stream,
                jobs: Vec::new(),
            },
        );
        Ok(())
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawGraph, Error> {
        let mut table = lock(&self.table);
        let began_here = table
            .captures
            .iter()
            .find(|(_, capture)| capture.origin == stream);
        let (handle, capture) = began_here
            .map(|(&handle, _)| handle)
            .and_then(|handle| table.captures.remove_entry(&handle))
            .ok_or(Error::InvalidArgument("no capture began on the stream"))?;
        for member in table.streams.values_mut() {
            member.capture.take_if(|capture| *capture == handle);
        }
        table.graphs.insert(handle, capture.jobs.into());
        Ok(RawGraph(handle))
    }

    unsafe fn launch(&self, graph: RawGraph, stream: RawStream) -> Result<(), Error> {
        let jobs = lock(&self.table)
            .graphs
            .get(&graph.0)
            .cloned()
            .ok_or(NO_GRAPH)?;
        self.submit(stream, Job::Graph(jobs))
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<(), Error> {
        lock(&self.table)
            .graphs
            .remove(&graph.0)
            .map(drop)
            .ok_or(NO_GRAPH)
    }
}
