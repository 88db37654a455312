//! Buffers whose addresses are reserved once, and backed range by range.
//!
//! S1. A buffer holds exactly the chunks that share a byte with a backed range,
//!     and its budget is charged for just those.
//! S2. Views reach only backed bytes, and borrow the buffer, so no safe call
//!     queues work on addresses that may lose their backing first.
//! S3. A call that fails or unwinds leaves the same ranges backed.

mod ranges;

use crate::device::{AccessTracker, Flags, OwnedRequest, Span, record, record_outcome, serve};
use crate::pool::{AddressRange, Chunks, pages_of};
use crate::record::Action;
use crate::{Error, Request, Reservation, Stream, View, ViewMut};
pub(crate) use ranges::Ranges;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;
use stowmem_core::internal::LentChunk;

/// A long range of device addresses, of which only the backed parts cost memory.
/// Its address never changes.
///
/// ```
/// use stowmem::{Device, GIB, MIB, host::Host};
/// let device = Device::builder(Host::new()).limit(8 * MIB).build()?;
/// let stream = device.new_stream()?;
///
/// let mut cache = stream.alloc_sparse(64 * GIB)?;
/// cache.back(&stream, ..3 * MIB)?;
/// stream.fill(cache.view_mut(..3 * MIB)?, 7)?;
/// cache.release(&stream, ..2 * MIB)?;
/// assert_eq!(cache.backed_bytes(), MIB);
/// # Ok::<(), stowmem::Error>(())
/// ```
pub struct SparseBuffer {
    pub(crate) tracker: AccessTracker,
    /// `None` if no budget is charged.
    pub(crate) charge: Option<Reservation>,
    pub(crate) flags: Flags,
    space: Arc<AddressRange>,
    len: u64,
    chunk_bytes: u64,
    /// For its tag and its budget.
    request: OwnedRequest,
    backed: Ranges,
    chunks: Chunks,
}

impl Stream {
    /// Reserves addresses for the request's length, and backs none of them. Its
    /// tag, budget, `zeroed` and `never_block` apply each time that a range is backed.
    ///
    /// # Errors
    /// [`Error::Unsupported`] on a backend with no pages, [`Error::ZeroSize`], an
    /// alignment over the page size, or the backend's if it has too few addresses.
    pub fn alloc_sparse<'r>(&self, request: impl Into<Request<'r>>) -> Result<SparseBuffer, Error> {
        self.alloc_sparse_in_chunks(request, 0)
    }

    /// As [`Stream::alloc_sparse`], with backing that comes and goes `chunk_bytes`
    /// at a time, rounded up to pages. Larger chunks take fewer driver calls.
    ///
    /// # Errors
    /// As [`Stream::alloc_sparse`].
    pub fn alloc_sparse_in_chunks<'r>(
        &self,
        request: impl Into<Request<'r>>,
        chunk_bytes: u64,
    ) -> Result<SparseBuffer, Error> {
        let request = request.into();
        if self.is_for_capture() {
            return Err(Error::Capturing);
        }
        let attached = self.attached_for(&request);
        let request = request.or_budget(attached.as_ref());
        let page_size = pages_of(self.backend())?.page_size();
        let size = request.block.rounded_size(page_size)?;
        if request.block.alignment() > page_size {
            let why = "a sparse buffer is aligned to one page at most";
            return Err(Error::InvalidArgument(why));
        }
        let budget = self.budget_for(&request)?;
        Ok(SparseBuffer {
            tracker: AccessTracker::new(self.clone()),
            charge: budget.map(|budget| budget.reserve(0)).transpose()?,
            flags: request.flags,
            request: OwnedRequest::new(&request.or_budget(budget))?,
            space: Arc::new(AddressRange::reserve(self.backend(), size)?),
            len: request.len(),
            chunk_bytes: chunk_bytes.clamp(1, size).next_multiple_of(page_size),
            backed: Ranges::default(),
            chunks: Chunks::new(),
        })
    }
}

impl SparseBuffer {
    /// The device address of the first byte, backed or not.
    pub fn address(&self) -> u64 {
        self.space.address
    }

    /// The length that was asked for, which is never 0.
    #[allow(clippy::len_without_is_empty, reason = "it is never empty")]
    pub fn len(&self) -> u64 {
        self.len
    }

    /// The device whose memory it is.
    pub fn device(&self) -> crate::Device {
        self.tracker.home.device()
    }

    /// How much backing comes or goes at a time.
    pub fn chunk_bytes(&self) -> u64 {
        self.chunk_bytes
    }

    /// The sum of the backed ranges' lengths.
    pub fn backed_bytes(&self) -> u64 {
        self.backed.bytes
    }

    /// The backed ranges, in order, with neighbours merged.
    pub fn backed_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.backed.set.iter().cloned()
    }

    /// The bytes of the chunks behind them, which is what its budget is charged.
    pub fn held_bytes(&self) -> u64 {
        // Only the last chunk can be short.
        self.chunks.last_key_value().map_or(0, |(_, last)| {
            (self.chunks.len() as u64 - 1) * self.chunk_bytes + last.chunk().size
        })
    }

    /// Backs a range, for work queued from now on. What is backed already keeps
    /// its contents. When memory is short this does all that [`Stream::alloc`] does.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`], [`Error::ForeignHandle`] for another device's
    /// stream, or as [`Stream::alloc`]. Then nothing more is backed.
    pub fn back(&mut self, stream: &Stream, range: impl RangeBounds<u64>) -> Result<(), Error> {
        let range = self.admit(stream, range)?;
        let gaps: Vec<_> = self.backed.set.gaps(&range).collect();
        if gaps.is_empty() {
            return Ok(());
        }
        let first_byte = stream.first_byte(self.flags);
        if first_byte.is_some() {
            stream.refuse_blocking_fill(self.flags, &self.tracker)?;
        }
        self.hold_chunks(stream, &range)?;
        self.backed.insert(range);
        let Some(byte) = first_byte else {
            return Ok(());
        };
        let fill = |gap: &Range<u64>| stream.fill(self.view_mut(gap.clone())?, byte);
        gaps.iter().try_for_each(fill).inspect_err(|_| {
            for gap in &gaps {
                self.let_go(gap);
            }
        })
    }

    /// As [`SparseBuffer::back`], but it never waits for a stream or a disk.
    ///
    /// # Errors
    /// As [`SparseBuffer::back`], and [`Error::WouldBlock`] in place of a wait or a spill.
    pub fn try_back(&mut self, stream: &Stream, range: impl RangeBounds<u64>) -> Result<(), Error> {
        let flags = self.flags;
        self.flags |= Flags::NEVER_BLOCK;
        let outcome = self.back(stream, range);
        self.flags = flags;
        outcome
    }

    /// Takes the backing from a range, after the work queued so far on `stream`
    /// and on the others that used the buffer. It never blocks, and the budget is
    /// refunded at once. Parts that are not backed are ignored.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`], or [`Error::ForeignHandle`] for another device's stream.
    pub fn release(&mut self, stream: &Stream, range: impl RangeBounds<u64>) -> Result<(), Error> {
        let range = self.admit(stream, range)?;
        self.tracker.record(stream);
        if self.let_go(&range) {
            stream.record_event(true);
            stream.pool().reap();
        }
        Ok(())
    }

    /// A backed range, by offsets in bytes.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`] or [`Error::NotBacked`].
    pub fn view(&self, range: impl RangeBounds<u64>) -> Result<View<'_>, Error> {
        Ok(View::new(&self.tracker, self.backed_span(range)?))
    }

    /// A backed range to write, by offsets in bytes.
    ///
    /// # Errors
    /// As [`SparseBuffer::view`].
    pub fn view_mut(&mut self, range: impl RangeBounds<u64>) -> Result<ViewMut<'_>, Error> {
        let span = self.backed_span(range)?;
        Ok(ViewMut::new(&mut self.tracker, span))
    }

    /// As [`Buffer::record_use`](crate::Buffer::record_use), for releases too.
    pub fn record_use(&self, stream: &Stream) {
        self.tracker.record(stream);
    }

    /// Takes all the backing, after the work queued so far on the streams that used it.
    pub(crate) fn release_all(&mut self) {
        if self.let_go(&(0..self.len)) {
            self.tracker.home.pool().reap();
        }
    }

    fn offsets(&self, range: impl RangeBounds<u64>) -> Result<Range<u64>, Error> {
        let Span { address, len } = Span::new(0, self.len).narrow(range)?;
        Ok(address..address + len)
    }

    fn backed_span(&self, range: impl RangeBounds<u64>) -> Result<Span, Error> {
        let range = self.offsets(range)?;
        match self.backed.set.gaps(&range).next() {
            Some(Range { start, end }) => Err(Error::NotBacked { start, end }),
            None => Ok(Span::new(
                self.address() + range.start,
                range.end - range.start,
            )),
        }
    }

    fn admit(&self, stream: &Stream, range: impl RangeBounds<u64>) -> Result<Range<u64>, Error> {
        stream.require_same_device(&self.tracker.home)?;
        stream.enter()?;
        self.offsets(range)
    }

    /// The offsets of the chunk that starts at `offset`.
    fn chunk_at(&self, offset: u64) -> Range<u64> {
        offset..offset.saturating_add(self.chunk_bytes).min(self.space.size)
    }

    /// `range`, which is not empty, widened to whole chunks.
    fn widen(&self, range: &Range<u64>) -> Range<u64> {
        let floor = |offset: u64| offset - offset % self.chunk_bytes;
        floor(range.start)..self.chunk_at(floor(range.end - 1)).end
    }

    /// Gets every chunk that `range` lacks, or none.
    fn hold_chunks(&mut self, stream: &Stream, range: &Range<u64>) -> Result<(), Error> {
        let wide = self.widen(range);
        let size_of = |(_, lent): (&u64, &LentChunk)| lent.chunk().size;
        let lacking =
            wide.end - wide.start - self.chunks.range(wide.clone()).map(size_of).sum::<u64>();
        if lacking == 0 {
            return Ok(());
        }
        let request = self.request.get().with_len(lacking).with_flags(self.flags);
        let failed = |error: &Error| record_outcome(stream, &request, Err(error));
        let charge = stream.charge(&request).inspect_err(failed)?;
        let mut revived = Revived(self, Chunks::new());
        let served = serve(stream, &request, |pool| {
            pool.revive(&self.space, &wide, &mut revived.1)?;
            let starts = std::iter::successors(Some(wide.start), |at| Some(self.chunk_at(*at).end));
            let vacant = (starts.take_while(|&at| at < wide.end))
                .filter(|at| !self.chunks.contains_key(at) && !revived.1.contains_key(at));
            let places = vacant.map(|at| self.chunk_at(at));
            (revived.1).extend(pool.back(&self.space, places, request.block)?);
            Ok(std::mem::take(&mut revived.1))
        });
        drop(revived);
        let chunks = served.inspect_err(failed)?;
        self.record(Action::Allocate, chunks.keys());
        self.chunks.extend(chunks);
        if let Some((all, more)) = self.charge.as_mut().zip(charge) {
            let merged = all.merge(more);
            debug_assert!(merged.is_ok(), "both are of the buffer's budget");
        }
        Ok(())
    }

    /// In a recording, each chunk is a block.
    fn record<'o>(&self, action: Action, offsets: impl IntoIterator<Item = &'o u64>) {
        let tag = self.request.get().block.tag_name();
        for &offset in offsets {
            let len = self.chunk_at(offset).end - offset;
            let address = self.address() + offset;
            record(&self.tracker.home, action, address, len, tag);
        }
    }

    /// Takes `range` out of the backed ones, and lists the chunks that no other
    /// needs as released. Says whether there were any.
    fn let_go(&mut self, range: &Range<u64>) -> bool {
        if range.is_empty() {
            return false;
        }
        self.backed.remove(range);
        let offsets: Vec<u64> = (self.chunks.range(self.widen(range)))
            .map(|(&offset, _)| offset)
            .filter(|&offset| !self.backed.set.overlaps(&self.chunk_at(offset)))
            .collect();
        if offsets.is_empty() {
            return false;
        }
        self.record(Action::Free, &offsets);
        let unneeded = (offsets.iter()).filter_map(|offset| self.chunks.remove_entry(offset));
        let (unneeded, fences) = (unneeded.collect(), self.tracker.last_fences());
        (self.tracker.home.pool()).release_chunks(&self.space, unneeded, &fences);
        let held_bytes = self.held_bytes();
        if let Some(charge) = &mut self.charge {
            let shrunk = charge.resize(held_bytes);
            debug_assert!(shrunk.is_ok(), "S1: it was charged for more");
        }
        true
    }
}

/// Released chunks that a buffer has taken back, which may still have work on them. Unless
/// it keeps them they are released again: after an error, or a panic in the user's handler.
struct Revived<'a>(&'a SparseBuffer, Chunks);

impl Drop for Revived<'_> {
    fn drop(&mut self) {
        let (SparseBuffer { tracker, space, .. }, chunks) = (self.0, std::mem::take(&mut self.1));
        if !chunks.is_empty() {
            (tracker.home.pool()).release_chunks(space, chunks, &tracker.fences());
            tracker.home.pool().reap();
        }
    }
}

impl Drop for SparseBuffer {
    fn drop(&mut self) {
        self.release_all();
    }
}

debug_as!(
    SparseBuffer,
    |it| "SparseBuffer({} of {} bytes at {:#x})",
    it.backed_bytes(),
    it.len,
    it.address()
);
