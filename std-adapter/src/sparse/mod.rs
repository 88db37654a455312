//! Buffers whose addresses are reserved once, and backed range by range.
//!
//! S1. A buffer holds exactly the chunks that share a byte with a backed range,
//!     and its budget is charged for just those.
//! S2. Views reach only backed bytes, and borrow the buffer, so no safe call
//!     queues work on addresses that may lose their backing first.
//! S3. A call that fails or unwinds leaves the same ranges backed.

mod backing;
mod ranges;

pub(crate) use backing::Leaving;
pub(crate) use ranges::Ranges;

use crate::central::DevicePool;
use crate::record::Action;
use crate::request::Flags;
use crate::uses::Uses;
use crate::view::Span;
use crate::{Error, Request, Reservation, Stream, View, ViewMut};
use backing::{Chunks, Space, Taken, pages_of};
use std::fmt;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;
use stowmem_core::internal::{LentChunk, PoolInternals};
use stowmem_core::{Name, Progress};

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
    pub(crate) uses: Uses,
    /// `None` if no budget is charged.
    pub(crate) charge: Option<Reservation>,
    pub(crate) flags: Flags,
    space: Arc<Space>,
    len: u64,
    chunk_bytes: u64,
    tag: Option<Name>,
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
            return Err(Error::InvalidArgument(
                "a sparse buffer is aligned to one page at most",
            ));
        }
        let charge = self.budget_for(&request)?.map(|budget| budget.reserve(0));
        Ok(SparseBuffer {
            uses: Uses::new(self.clone()),
            charge: charge.transpose()?,
            flags: request.flags,
            tag: request.block.tag_name().map(Name::new).transpose()?,
            space: Arc::new(Space::reserve(self.backend(), size)?),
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
        self.uses.home.device()
    }

    /// How much backing comes or goes at a time.
    pub fn chunk_bytes(&self) -> u64 {
        self.chunk_bytes
    }

    /// The sum of the backed ranges' lengths.
    pub fn backed_bytes(&self) -> u64 {
        self.backed.bytes()
    }

    /// The backed ranges, in order, with neighbours merged.
    pub fn backed_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.backed.iter()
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
        let gaps = self.backed.gaps(&range);
        if gaps.is_empty() {
            return Ok(());
        }
        let first_byte = stream.first_byte(self.flags);
        if first_byte.is_some() {
            stream.refuse_blocking_fill(self.flags, &self.uses)?;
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
        self.uses.record(stream);
        if self.let_go(&range) {
            stream.record_event(true);
            stream.shared().central.lock().reap_chunks();
        }
        Ok(())
    }

    /// A backed range, by offsets in bytes.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`] or [`Error::NotBacked`].
    pub fn view(&self, range: impl RangeBounds<u64>) -> Result<View<'_>, Error> {
        Ok(View {
            span: self.backed_span(range)?,
            uses: &self.uses,
        })
    }

    /// A backed range to write, by offsets in bytes.
    ///
    /// # Errors
    /// As [`SparseBuffer::view`].
    pub fn view_mut(&mut self, range: impl RangeBounds<u64>) -> Result<ViewMut<'_>, Error> {
        Ok(ViewMut {
            span: self.backed_span(range)?,
            uses: &mut self.uses,
        })
    }

    /// As [`Buffer::record_use`](crate::Buffer::record_use), for releases too.
    pub fn record_use(&self, stream: &Stream) {
        self.uses.record(stream);
    }

    /// Takes all the backing, after the work queued so far on the streams that used it.
    pub(crate) fn release_all(&mut self) {
        if self.let_go(&(0..self.len)) {
            self.uses.home.shared().central.lock().reap_chunks();
        }
    }

    fn offsets(&self, range: impl RangeBounds<u64>) -> Result<Range<u64>, Error> {
        let whole = Span {
            address: 0,
            len: self.len,
        };
        let Span { address, len } = whole.narrow(range)?;
        Ok(address..address + len)
    }

    fn backed_span(&self, range: impl RangeBounds<u64>) -> Result<Span, Error> {
        let range = self.offsets(range)?;
        match self.backed.gaps(&range).pop() {
            Some(Range { start, end }) => Err(Error::NotBacked { start, end }),
            None => Ok(Span {
                address: self.address() + range.start,
                len: range.end - range.start,
            }),
        }
    }

    fn admit(&self, stream: &Stream, range: impl RangeBounds<u64>) -> Result<Range<u64>, Error> {
        if !stream.is_on_device_of(&self.uses.home) {
            return Err(Error::ForeignHandle);
        }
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
        let tag = self.tag;
        let budget = self.charge.as_ref().map(|charge| charge.budget().clone());
        let mut request = Request::new(lacking);
        request.flags = self.flags;
        request.budget = budget.as_ref();
        if let Some(tag) = &tag {
            request = request.tag(tag.as_str());
        }
        let failed = |error: &Error| stream.record_outcome(&request, Err(error));
        let charge = match budget {
            Some(_) => stream.charge(&request).inspect_err(failed)?,
            None => None,
        };
        let mut taken = Taken::new(&self.space, &self.uses, &wide);
        let Taken {
            revived,
            new,
            loose,
            ..
        } = &mut taken;
        let gather = |pool: &mut DevicePool, progress: &mut dyn Progress| {
            let got: u64 = revived.iter().chain(&*new).map(size_of).sum();
            pool.make_room(lacking - got, progress)?;
            let mut chunk = self.chunk_at(wide.start);
            while chunk.start < wide.end {
                let at = chunk.start;
                if !([&self.chunks, revived, new].iter()).any(|held| held.contains_key(&at)) {
                    let request = request.block.with_size(chunk.end - at);
                    new.insert(at, self.space.back(at, request, pool, progress, loose)?);
                }
                chunk = self.chunk_at(chunk.end);
            }
            Ok(())
        };
        if let Err(error) = stream.serve(&request, gather) {
            drop(taken);
            failed(&error);
            return Err(error);
        }
        let chunks = taken.keep();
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
        let tag = self.tag.as_ref().map(|tag| tag.as_str());
        for &offset in offsets {
            let len = self.chunk_at(offset).end - offset;
            (self.uses.home).record(action, self.address() + offset, len, tag);
        }
    }

    /// Takes `range` out of the backed ones, and lists the chunks that no other
    /// needs as leaving. Says whether there were any.
    fn let_go(&mut self, range: &Range<u64>) -> bool {
        if range.is_empty() {
            return false;
        }
        self.backed.remove(range);
        let offsets: Vec<u64> = (self.chunks.range(self.widen(range)))
            .map(|(&offset, _)| offset)
            .filter(|&offset| !self.backed.meets(&self.chunk_at(offset)))
            .collect();
        if offsets.is_empty() {
            return false;
        }
        self.record(Action::Free, &offsets);
        let unneeded = (offsets.iter()).filter_map(|offset| self.chunks.remove_entry(offset));
        let (unneeded, fences) = (unneeded.collect(), self.uses.last_fences());
        let central = &self.uses.home.shared().central;
        central.lock().leaving.add(&self.space, unneeded, fences);
        let held_bytes = self.held_bytes();
        if let Some(charge) = &mut self.charge {
            let shrunk = charge.resize(held_bytes);
            debug_assert!(shrunk.is_ok(), "S1: it was charged for more");
        }
        true
    }
}

impl Drop for SparseBuffer {
    fn drop(&mut self) {
        self.release_all();
    }
}

impl fmt::Debug for SparseBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (backed, len, address) = (self.backed_bytes(), self.len, self.address());
        write!(f, "SparseBuffer({backed} of {len} bytes at {address:#x})")
    }
}
