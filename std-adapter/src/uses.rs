//! Which streams have used some memory, so that conflicting work is ordered and
//! the memory outlives all of it.
//!
//! U1. All earlier work on the memory, its last tenant's too, comes before the
//!     writer's queue or is on one of the readers.
//! U2. An ordered reader's queue comes after the last write.

use crate::line::Fence;
use crate::sync::Mutex;
use crate::{Error, Stream};

pub(crate) struct Uses {
    /// The stream that allocated the memory, which keeps its device alive.
    pub home: Stream,
    /// The stream that wrote last, unless that is `home`.
    writer: Option<Stream>,
    readers: Mutex<Vec<Reader>>,
}

struct Reader {
    stream: Stream,
    ordered: bool,
}

impl Uses {
    #[inline]
    pub fn new(home: Stream) -> Self {
        Self {
            home,
            writer: None,
            readers: Mutex::new(Vec::new()),
        }
    }

    #[inline]
    fn writer(&self) -> &Stream {
        self.writer.as_ref().unwrap_or(&self.home)
    }

    /// The one stream that all the work is on, if there is one and it is on the memory's device.
    #[inline]
    pub fn only(&mut self) -> Option<&Stream> {
        let alone = self.readers.get_mut().is_empty()
            && self
                .writer
                .as_ref()
                .is_none_or(|writer| writer.is_on_device_of(&self.home));
        alone.then(|| self.writer())
    }

    /// Covers all the work so far.
    pub fn fences(&self) -> Vec<Fence> {
        let readers = self.readers.lock();
        let streams = readers
            .iter()
            .map(|reader| &reader.stream)
            .chain([self.writer()]);
        streams.map(|stream| Fence::now(stream.line())).collect()
    }

    /// Notes a use that the caller has ordered themselves.
    pub fn record(&self, stream: &Stream) {
        let mut readers = self.readers.lock();
        if stream != self.writer() && !readers.iter().any(|reader| reader.stream == *stream) {
            readers.push(Reader {
                stream: stream.clone(),
                ordered: false,
            });
        }
    }

    /// Readies `stream` to read.
    pub fn read_on(&self, stream: &Stream) -> Result<(), Error> {
        self.refuse_temporary()?;
        let is_ordered = |reader: &Reader| reader.ordered && reader.stream == *stream;
        if stream == self.writer() || self.readers.lock().iter().any(is_ordered) {
            return Ok(());
        }
        stream.order_after(&Fence::now(self.writer().line()))?;
        let mut readers = self.readers.lock();
        match readers.iter_mut().find(|reader| reader.stream == *stream) {
            Some(reader) => reader.ordered = true,
            None => readers.push(Reader {
                stream: stream.clone(),
                ordered: true,
            }),
        }
        Ok(())
    }

    /// Readies `stream` to write.
    pub fn write_on(&mut self, stream: &Stream) -> Result<(), Error> {
        self.refuse_temporary()?;
        if self.readers.get_mut().is_empty() && stream == self.writer() {
            return Ok(());
        }
        self.fences()
            .iter()
            .try_for_each(|fence| stream.order_after(fence))?;
        self.readers.get_mut().clear();
        self.writer = (*stream != self.home).then(|| stream.clone());
        Ok(())
    }

    /// Blocks until the host can read. A use that the caller recorded may be a write.
    pub fn wait_for_writes(&self) -> Result<(), Error> {
        let unordered =
            |reader: &Reader| (!reader.ordered).then(|| Fence::now(reader.stream.line()));
        let fences: Vec<_> = self.readers.lock().iter().filter_map(unordered).collect();
        fences.iter().try_for_each(Fence::wait)?;
        let line = self.writer().line();
        line.wait(line.open_epoch(), None)
    }

    /// Blocks until the host can write.
    pub fn wait_for_all(&mut self) -> Result<(), Error> {
        self.fences().iter().try_for_each(Fence::wait)?;
        self.readers.get_mut().clear();
        Ok(())
    }
}
