//! Which streams have used some memory, so that conflicting work is ordered and
//! the memory outlives all of it.
//!
//! U1. All earlier work on the memory, its last tenant's too, comes before the
//!     writer's queue or is on one of the readers.
//! U2. An ordered reader's queue comes after the last write.
//! U3. The caller may queue work that we don't see on the allocating stream, and on
//!     any whose use they recorded, until the memory is freed.
//! U4. They can't while they have not been given its address. Until then a write of ours is
//!     followed by an event, and readers wait for that and not for the writer's later work.

use super::Wakefulness;
use crate::sys::Mutex;
use crate::timeline::Fence;
use crate::{Error, Stream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// In place of an epoch: the last write may be anywhere in the writer's queue.
const UNKNOWN: u64 = 0;
/// The same, for good, since the caller has the address.
const EXPOSED: u64 = u64::MAX;

pub(crate) struct AccessTracker {
    /// The stream that allocated the memory, which keeps its device alive.
    pub home: Stream,
    /// The stream that wrote last, unless that is `home`.
    writer: Option<Stream>,
    readers: Mutex<Vec<Reader>>,
    /// The writer's epoch that covers the last write (U4). Relaxed: whoever queues work on
    /// an address orders that against other threads' reads themselves.
    written_by: AtomicU64,
    /// If the memory can be put to sleep while it is borrowed.
    pub wakefulness: Option<Arc<dyn Wakefulness>>,
}

#[derive(Clone)]
struct Reader {
    stream: Stream,
    ordered: bool,
    recorded: bool,
}

impl AccessTracker {
    #[inline]
    pub fn new(home: Stream) -> Self {
        Self {
            home,
            writer: None,
            readers: Mutex::new(Vec::new()),
            wakefulness: None,
            written_by: AtomicU64::new(EXPOSED),
        }
    }

    /// For memory that calls [`AccessTracker::expose`] wherever it gives its address out.
    #[inline]
    pub fn unexposed(home: Stream) -> Self {
        let mut tracker = Self::new(home);
        *tracker.written_by.get_mut() = UNKNOWN;
        tracker
    }

    #[inline]
    pub fn expose(&self) {
        // Threads that share a buffer would otherwise fight over its cache line.
        if self.written_by.load(Relaxed) != EXPOSED {
            self.written_by.store(EXPOSED, Relaxed);
        }
    }

    /// Says that the write which the writer was readied for has been queued, during a call that passed it.
    pub fn note_written(&mut self) {
        let writer = self.writer();
        if self.written_by.load(Relaxed) == UNKNOWN && writer.enter_uncaptured().is_ok() {
            *self.written_by.get_mut() = writer
                .timeline()
                .close(Some(writer.raw()))
                .unwrap_or(UNKNOWN);
        }
    }

    fn last_write(&self) -> Fence {
        match self.written_by.load(Relaxed) {
            UNKNOWN | EXPOSED => Fence::now(self.writer().timeline()),
            epoch => Fence::at(self.writer().timeline(), epoch),
        }
    }

    #[inline]
    fn writer(&self) -> &Stream {
        self.writer.as_ref().unwrap_or(&self.home)
    }

    /// The allocating stream, if no other has used the memory.
    #[inline]
    pub fn only(&mut self) -> Option<&Stream> {
        let alone = self.readers.get_mut().is_empty() && self.writer.is_none();
        alone.then_some(&self.home)
    }

    /// What a free must come after.
    pub fn last_fences(&self) -> Vec<Fence> {
        let mut fences = self.fences();
        if !fences.iter().any(|it| it.is_on(self.home.timeline())) {
            fences.push(Fence::now(self.home.timeline()));
        }
        fences
    }

    /// Covers all the work so far.
    pub fn fences(&self) -> Vec<Fence> {
        let readers = self.readers.lock();
        let streams = readers.iter().map(|it| &it.stream).chain([self.writer()]);
        streams
            .map(|stream| Fence::now(stream.timeline()))
            .collect()
    }

    /// Notes a use that the caller has ordered themselves.
    pub fn record(&self, stream: &Stream) {
        self.expose();
        if self.writer.is_some() || *stream != self.home {
            self.note(stream, |reader| reader.recorded = true);
        }
    }

    /// The same uses, for a part of the memory that is tracked apart from now on.
    pub fn fork(&self) -> Self {
        self.expose();
        Self {
            home: self.home.clone(),
            writer: self.writer.clone(),
            readers: Mutex::new(self.readers.lock().clone()),
            wakefulness: None,
            written_by: AtomicU64::new(EXPOSED),
        }
    }

    /// Notes the uses of a part of the memory that was tracked apart.
    pub fn absorb(&self, part: &Self) {
        let readers = part.readers.lock().clone();
        let streams = readers.iter().map(|it| &it.stream).chain([part.writer()]);
        streams.for_each(|stream| self.record(stream));
    }

    fn note(&self, stream: &Stream, change: impl FnOnce(&mut Reader)) {
        let mut readers = self.readers.lock();
        let known = readers.iter().position(|reader| reader.stream == *stream);
        let index = known.unwrap_or_else(|| {
            readers.push(Reader {
                stream: stream.clone(),
                ordered: false,
                recorded: false,
            });
            readers.len() - 1
        });
        change(&mut readers[index]);
        drop(readers);
        self.note_change_of_streams();
    }

    fn note_change_of_streams(&self) {
        self.wakefulness.iter().for_each(|it| it.follow(self));
    }

    /// Forgets the reads so far, which a write has come after.
    fn forget_reads(&mut self) {
        self.readers.get_mut().retain_mut(|reader| {
            reader.ordered = false;
            reader.recorded
        });
    }

    #[inline]
    pub fn refuse_temporary(&self) -> Result<(), Error> {
        if self.home.is_a_pools_own() {
            let why = "a graph's temporary can be used only in a capture of its pool";
            return Err(Error::InvalidArgument(why));
        }
        Ok(())
    }

    /// Readies `stream` to read.
    pub fn read_on(&self, stream: &Stream) -> Result<(), Error> {
        self.refuse_temporary()?;
        let is_ordered = |reader: &Reader| reader.ordered && reader.stream == *stream;
        if stream == self.writer() || self.readers.lock().iter().any(is_ordered) {
            return Ok(());
        }
        stream.order_after(&self.last_write())?;
        self.note(stream, |reader| reader.ordered = true);
        Ok(())
    }

    /// Readies `stream` to write.
    pub fn write_on(&mut self, stream: &Stream) -> Result<(), Error> {
        self.refuse_temporary()?;
        let written_by = self.written_by.get_mut();
        if *written_by != EXPOSED {
            *written_by = UNKNOWN;
        }
        if self.readers.get_mut().is_empty() && stream == self.writer() {
            return Ok(());
        }
        self.fences()
            .iter()
            .try_for_each(|fence| stream.order_after(fence))?;
        self.forget_reads();
        self.writer = (*stream != self.home).then(|| stream.clone());
        self.note_change_of_streams();
        Ok(())
    }

    /// Whether readying `stream` could take a wait on the host.
    pub fn would_block(&self, stream: &Stream) -> bool {
        self.fences().iter().any(|fence| {
            let can_follow = stream.shares_events_with(&fence.timeline.backend).is_some()
                && fence.timeline.can_signal(fence.epoch);
            !(fence.is_on(stream.timeline()) || can_follow || fence.is_finished())
        })
    }

    /// Blocks until the host can read. A use that the caller recorded may be a write.
    pub fn wait_for_writes(&self) -> Result<(), Error> {
        let recorded = |reader: &Reader| {
            reader
                .recorded
                .then(|| Fence::now(reader.stream.timeline()))
        };
        let fences: Vec<_> = self.readers.lock().iter().filter_map(recorded).collect();
        fences.iter().try_for_each(Fence::wait)?;
        self.last_write().wait()
    }

    /// Blocks until the host can write.
    pub fn wait_for_all(&mut self) -> Result<(), Error> {
        self.fences().iter().try_for_each(Fence::wait)?;
        self.forget_reads();
        self.note_change_of_streams();
        Ok(())
    }
}
