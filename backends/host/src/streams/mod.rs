//! The table of streams, events and graphs, by handle.
//!
//! S1. A handle is never reused, so a dead one is an error.
//! S2. No thread blocks, and no task runs, with the table locked.
//! S3. A stream that waits for a captured event joins that capture. A graph runs
//!     on one stream, in the order captured.
//! S4. Events are numbered across all schedulers, so a stream can wait for another's.

mod copies;
mod graphs;
mod ordering;
mod queue;

use crate::host::Memories;
use crate::lock;
use queue::{Job, Point, Queue, is_on_worker};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Instant;
use stowmem_core::Error;
use stowmem_core::backend::{RawEvent, RawStream};

const NO_STREAM: Error = Error::InvalidArgument("not a live stream");
const NO_EVENT: Error = Error::InvalidArgument("not a live event");
const CAPTURING: Error =
    Error::InvalidArgument("the call is not allowed while a stream is captured");
const CAPTURED_EVENT: Error = Error::InvalidArgument("the event was recorded in a capture");

type Tables = Mutex<Vec<Weak<Mutex<Table>>>>;

/// The table of every scheduler of this process. No table is locked while this is. The child of
/// a fork starts a list of its own, since the parent's, or a table in it, may be locked for good.
fn tables() -> &'static Tables {
    static LATEST: AtomicPtr<(u32, Tables)> = AtomicPtr::new(std::ptr::null_mut());
    let this_process = std::process::id();
    loop {
        let latest = LATEST.load(Ordering::Acquire);
        // SAFETY: it is null, or a box that was stored with release below and is never freed.
        match unsafe { latest.as_ref() } {
            Some((process, tables)) if *process == this_process => return tables,
            _ => {}
        }
        let own = Box::into_raw(Box::new((this_process, Tables::default())));
        if (LATEST.compare_exchange(latest, own, Ordering::Release, Ordering::Relaxed)).is_err() {
            // SAFETY: another thread came first, so nobody else has this box.
            drop(unsafe { Box::from_raw(own) });
        }
    }
}

/// The work that another scheduler's event stands for.
fn point_elsewhere(event: RawEvent) -> Result<Option<Point>, Error> {
    let tables = lock(tables()).clone();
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
        let mut tables = lock(tables());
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
