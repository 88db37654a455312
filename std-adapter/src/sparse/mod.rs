//! Buffers whose addresses are reserved once, and backed range by range.
//!
//! S1. A backing holds exactly the chunks that share a byte with a backed range,
//!     and its budget is charged for just those.
//! S2. Views reach only backed bytes, and borrow the buffer, so no safe call
//!     queues work on addresses that may lose their backing first.
//! S3. A call that fails or unwinds leaves the same ranges backed.
//! S4. A backing's lock comes before the device's, and is not held across a wait or a spill.

mod backing;
mod lender;
mod ranges;
mod shared;

use crate::device::{
    AccessTracker, Flags, OwnedRequest, Span, Step, hurrying, reclaiming, record_outcome,
};
use crate::pool::{AddressRange, pages_of};
use crate::sys::{Mutex, WakerDelay};
use crate::{Budget, Error, Request, Stream, View, ViewMut};
use backing::Backing;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;
use stowmem_core::Mark;
pub(crate) use {lender::Lender, ranges::Ranges, shared::SharedPages};

/// A long range of device addresses, of which only the backed parts cost memory.
/// Its address never changes. One with a tag [sleeps](crate::Device::sleep) with it.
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

    pub(crate) flags: Flags,
    /// For its tag and its budget.
    pub(crate) request: OwnedRequest,
    pub(crate) shares_pages: bool,
    place: Place,
    len: u64,
}

/// Where a buffer's addresses are.
#[derive(Clone)]
struct Place {
    backing: Arc<Mutex<Backing>>,
    address: u64,
    /// Its offset in the backing's reservation.
    start: u64,
    chunk_bytes: u64,
}

impl Place {
    fn reserve(stream: &Stream, size: u64, chunk_bytes: u64) -> Result<Self, Error> {
        let space = AddressRange::reserve(stream.backend(), size)?;
        Ok(Self {
            address: space.address,
            backing: Arc::new(Mutex::new(Backing::new(Arc::new(space), chunk_bytes))),
            start: 0,
            chunk_bytes,
        })
    }
}

impl Stream {
    /// As `alloc_sparse_in_chunks`, for a buffer that doesn't sleep by itself.
    pub(crate) fn reserve_sparse(
        &self,
        request: Request<'_>,
        chunk_bytes: u64,
    ) -> Result<SparseBuffer, Error> {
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
        let chunk_bytes = chunk_bytes.clamp(1, size).next_multiple_of(page_size);
        SparseBuffer::new(self, &request, Place::reserve(self, size, chunk_bytes)?)
    }
}

impl SparseBuffer {
    fn new(stream: &Stream, request: &Request<'_>, place: Place) -> Result<Self, Error> {
        let budget = stream.budget_for(request)?;
        Ok(Self {
            tracker: AccessTracker::new(stream.clone()),

            flags: request.flags,
            request: OwnedRequest::new(&request.or_budget(budget))?,
            shares_pages: false,
            place,
            len: request.len(),
        })
    }

    fn with_backing<T>(&self, section: impl FnOnce(&mut Backing) -> T) -> T {
        let _delay = WakerDelay::new();
        section(&mut self.place.backing.lock())
    }

    /// The device address of the first byte, backed or not.
    pub fn address(&self) -> u64 {
        self.place.address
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
        self.place.chunk_bytes
    }

    /// The sum of the backed ranges' lengths.
    pub fn backed_bytes(&self) -> u64 {
        self.with_backing(|it| it.backed.bytes)
    }

    /// The backed ranges, in order, with neighbours merged.
    pub fn backed_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        (self.with_backing(|it| it.backed.set.iter().cloned().collect::<Vec<_>>())).into_iter()
    }

    /// The bytes of the chunks behind them, which is what its budget is charged. It is 0 while it sleeps.
    pub fn held_bytes(&self) -> u64 {
        self.with_backing(|it| it.held_bytes())
    }

    /// Backs a range, for work queued from now on. What is backed already keeps
    /// its contents. When memory is short this does all that [`Stream::alloc`] does.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`], [`Error::ForeignHandle`] for another device's
    /// stream, or as [`Stream::alloc`]. Then nothing more is backed.
    pub fn back(&mut self, stream: &Stream, range: impl RangeBounds<u64>) -> Result<(), Error> {
        self.back_with(self.flags, stream, [range])
    }

    /// As [`SparseBuffer::back`], for all or none of `ranges`, which rise, and with `flags` in place of its own.
    pub(crate) fn back_with(
        &mut self,
        flags: Flags,
        stream: &Stream,
        ranges: impl IntoIterator<Item = impl RangeBounds<u64>>,
    ) -> Result<(), Error> {
        let ranges = ranges.into_iter().map(|range| self.admit(stream, range));
        let ranges: Vec<_> = ranges.collect::<Result<_, _>>()?;
        let refusal = Error::WouldBlock { mark: Mark::IDLE };
        let _awake =
            (self.tracker).keep_awake(flags.contains(Flags::NEVER_BLOCK).then_some(refusal))?;
        let (gaps, chunk_bytes) = self.with_backing(|it| {
            let gaps = ranges.iter().flat_map(|range| it.backed.set.gaps(range));
            let gaps: Vec<_> = gaps.collect();
            let bytes = it.lacking_bytes(&gaps);
            (gaps, bytes)
        });
        if gaps.is_empty() {
            return Ok(());
        }
        let first_byte = stream.first_byte(flags);
        if first_byte.is_some() {
            stream.refuse_blocking_fill(flags, &self.tracker)?;
        }
        let mut undo = Undo(self, &gaps);
        undo.0.hold_chunks(stream, flags, &gaps, chunk_bytes)?;
        if let Some(byte) = first_byte {
            let start = undo.0.place.start;
            for gap in &gaps {
                stream.fill(undo.0.view_mut(gap.start - start..gap.end - start)?, byte)?;
            }
        }
        undo.1 = &[];
        Ok(())
    }

    /// As [`SparseBuffer::back`], but it never waits for a stream or a disk.
    ///
    /// # Errors
    /// As [`SparseBuffer::back`], and [`Error::WouldBlock`] in place of a wait or a spill.
    pub fn try_back(&mut self, stream: &Stream, range: impl RangeBounds<u64>) -> Result<(), Error> {
        self.back_with(self.flags | Flags::NEVER_BLOCK, stream, [range])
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
        self.tracker.end_loans();
        let span = self.backed_span(range)?;
        Ok(ViewMut::new(&mut self.tracker, span))
    }

    /// As [`Buffer::record_use`](crate::Buffer::record_use), for releases too.
    pub fn record_use(&self, stream: &Stream) {
        self.tracker.record(stream);
    }

    /// Takes all the backing, after the work queued so far on the streams that used it.
    pub(crate) fn release_all(&mut self) {
        if self.let_go(&(self.place.start..self.place.start + self.len)) {
            self.tracker.home.pool().reap();
        }
    }

    /// Gives offsets in the reservation.
    fn offsets(&self, range: impl RangeBounds<u64>) -> Result<Range<u64>, Error> {
        let Span { address, len } = Span::new(self.place.start, self.len).narrow(range)?;
        Ok(address..address + len)
    }

    fn backed_span(&self, range: impl RangeBounds<u64>) -> Result<Span, Error> {
        let range = self.offsets(range)?;
        let address = self.address() + (range.start - self.place.start);
        match self.with_backing(|it| it.backed.set.gaps(&range).next()) {
            Some(Range { start, end }) => Err(Error::NotBacked { start, end }),
            None => Ok(Span::new(address, range.end - range.start)),
        }
    }

    fn admit(
        &mut self,
        stream: &Stream,
        range: impl RangeBounds<u64>,
    ) -> Result<Range<u64>, Error> {
        self.tracker.end_loans();
        stream.require_same_device(&self.tracker.home)?;
        stream.enter()?;
        self.offsets(range)
    }

    /// Charges for `gaps`, which lack `chunk_bytes` of chunks, counts them as backed, and gets those.
    fn hold_chunks(
        &mut self,
        stream: &Stream,
        flags: Flags,
        gaps: &[Range<u64>],
        chunk_bytes: u64,
    ) -> Result<(), Error> {
        let mark_backed =
            |budget: Option<&Budget>| self.with_backing(|it| it.mark_backed(gaps, budget));
        if chunk_bytes == 0 && !self.shares_pages {
            return mark_backed(None);
        }
        let like = self.request.get().with_flags(flags | Flags::WHOLE_PAGES);
        // A neighbour may yet take the page that they share away.
        let request = like.with_len(if chunk_bytes == 0 {
            self.chunk_bytes()
        } else {
            chunk_bytes
        });
        let failed = |error: &Error| record_outcome(stream, &request, Err(error));
        let charged = stream.charge_by(&request, |budget, _| mark_backed(Some(budget)));
        (charged.inspect_err(failed)?).map_or_else(|| mark_backed(None), Ok)?;
        let (caller, may_wait) = (stream.as_caller(), request.waits_for_turn());
        hurrying(stream, &request, |request, haste| {
            let attempt = |backing: &mut Backing| {
                (stream.pool()).serve(caller, may_wait, |pool| {
                    haste.attempt(pool, |pool| backing.hold(pool, stream, request, gaps))
                })
            };
            reclaiming(Step::QueuedWork, stream, request, || {
                self.with_backing(attempt)
            })
        })
        .inspect_err(failed)
    }

    /// As [`Backing::let_go`].
    fn let_go(&self, range: &Range<u64>) -> bool {
        let (home, request) = (&self.tracker.home, self.request.get());
        self.with_backing(|it| it.let_go(range, self.tracker.last_fences(), home, &request))
    }
}

/// Lets go of ranges that were being backed, after an error or a panic in the user's handler (S3).
struct Undo<'a>(&'a mut SparseBuffer, &'a [Range<u64>]);

impl Drop for Undo<'_> {
    fn drop(&mut self) {
        if (self.1.iter()).fold(false, |any, gap| self.0.let_go(gap) | any) {
            self.0.tracker.home.pool().reap();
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
