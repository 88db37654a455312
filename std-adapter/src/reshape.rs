//! Adjacent buffers, and changing a buffer where it stands.
//!
//! R1. A stream is ordered after all of a buffer's work before it changes the buffer,
//!     so its own mark covers whatever is freed.
//! R2. A changed block has no class. Its padding leaves the caches' accounts, and its
//!     rows are recorded, under the device's lock that the change is made under.

use crate::buffer::Memory;
use crate::cache::GRANULE;
use crate::central::DevicePool;
use crate::record::Action;
use crate::{Buffer, Error, Rejected, Request, Stream};
use std::ops::Range;
use stowmem_core::{Block, Progress};

const EMPTY: Error = Error::InvalidArgument("an empty buffer has no place to keep or grow from");

impl Stream {
    /// Allocates adjacent buffers of these lengths, in order, all or none. Each has the
    /// alignment, tag and budget of `like`, whose own length is ignored, and is freed on its own.
    ///
    /// # Errors
    /// As [`Stream::alloc`]. No lengths, or one of 0, is [`Error::ZeroSize`].
    pub fn alloc_group(&self, lens: &[u64], like: Request<'_>) -> Result<Vec<Buffer>, Error> {
        self.enter_uncaptured()?;
        let mut next = 0u64;
        let place = |&len: &u64| {
            let step = like.block.alignment().max(GRANULE);
            like.block.with_size(len).rounded_size(GRANULE)?;
            let start = next.checked_next_multiple_of(step);
            let range = start.and_then(|start| Some(start..start.checked_add(len)?));
            let range = range.ok_or(Error::SizeOverflow {
                requested_bytes: len,
            })?;
            next = range.end;
            Ok(range)
        };
        let ranges = lens.iter().map(place).collect::<Result<Vec<_>, Error>>()?;
        if ranges.is_empty() {
            return Err(Error::ZeroSize);
        }
        let block = like.block.with_size(next);
        let mut whole = self.alloc(Request { block, ..like })?;
        self.cut(&mut whole, &ranges, block.tag_name())
    }

    /// Frees a buffer but for some ranges of it, which stay in place with their contents,
    /// tag and budget, as buffers of this stream.
    ///
    /// # Errors
    /// The ranges must start at multiples of 256, rise, and neither overlap nor be
    /// empty. On any error the buffer is handed back whole.
    #[allow(
        clippy::result_large_err,
        reason = "the buffer is no larger on its way back"
    )]
    pub fn keep(
        &self,
        mut buffer: Buffer,
        ranges: &[Range<u64>],
    ) -> Result<Vec<Buffer>, Rejected<Buffer>> {
        let kept = self.cut(&mut buffer, ranges, None);
        kept.map_err(|error| Rejected::new(buffer, error))
    }

    /// Leaves `buffer` empty if it succeeds. `tag` is for the recording.
    fn cut(
        &self,
        buffer: &mut Buffer,
        ranges: &[Range<u64>],
        tag: Option<&str>,
    ) -> Result<Vec<Buffer>, Error> {
        for range in ranges {
            buffer.view(range.clone())?;
        }
        self.take_over(buffer)?;
        let Memory { block, len, class } = buffer.memory.take().ok_or(EMPTY)?;
        let (mut blocks, whole) = (Vec::new(), block.into_raw());
        let mut central = self.shared().central.lock();
        let mark = self.line().mark();
        let kept = (central.pool).keep(Block::from_raw(whole), ranges, mark, |it| blocks.push(it));
        let block = Block::from_raw(whole);
        let old = Memory { block, len, class };
        if let Err(rejected) = kept {
            buffer.memory = Some(old);
            return Err(rejected.error);
        }
        self.note_gone(&old, old.padding_bytes());
        let pieces = blocks.into_iter().zip(ranges).map(|(block, range)| {
            let (len, class) = (range.end - range.start, None);
            self.record(Action::Allocate, block.address(), len, tag);
            // The ranges lie apart within the length that was charged, so this can't fail.
            let charge = (buffer.charge.as_mut()).and_then(|all| all.split(block.size()).ok());
            Buffer::new(self.clone(), Some(Memory { block, len, class }), charge)
        });
        Ok(pieces.collect())
    }

    /// Grows or shrinks a buffer where it is, keeping its contents, tag and budget.
    /// New bytes may hold old data.
    ///
    /// # Errors
    /// [`Error::NoRoomToGrow`] if a neighbour is in the way, [`Error::ZeroSize`],
    /// or as [`Stream::alloc`]. The buffer is unchanged.
    pub fn resize(&self, buffer: &mut Buffer, len: u64) -> Result<(), Error> {
        let bytes = Request::new(len).block.rounded_size(GRANULE)?;
        self.take_over(buffer)?;
        let budget = (buffer.charge.as_ref()).map(|charge| charge.budget().clone());
        let request = Request {
            budget: budget.as_ref(),
            ..Request::new(len.saturating_sub(buffer.len()))
        };
        let more_bytes = bytes.saturating_sub(buffer.charged_bytes());
        let memory = buffer.memory.as_mut().ok_or(EMPTY)?;
        let more = (budget.as_ref())
            .map(|budget| self.with_relief(&request, || budget.reserve(more_bytes)))
            .transpose()?;
        let mut attempt = |pool: &mut DevicePool, progress: &mut dyn Progress| {
            let padding_bytes = memory.padding_bytes();
            pool.resize(&mut memory.block, len, self.line().mark(), progress)?;
            self.note_gone(memory, padding_bytes);
            (memory.len, memory.class) = (len, None);
            self.record(Action::Allocate, memory.block.address(), len, None);
            Ok(())
        };
        match self.serve(&request, &mut attempt) {
            // The neighbour may be a buffer that was freed, and has yet to reach the pool.
            Err(Error::NoRoomToGrow { .. }) if self.shared().central.lock().drain_caches() => {
                self.serve(&request, &mut attempt)
            }
            outcome => outcome,
        }?;
        if let Some((charge, more)) = buffer.charge.as_mut().zip(more) {
            charge.merge(more)?;
            charge.resize(bytes)?;
        }
        Ok(())
    }

    /// R1.
    fn take_over(&self, buffer: &mut Buffer) -> Result<(), Error> {
        self.require_own(&buffer.uses)?;
        self.enter_uncaptured()?;
        self.writes(buffer).map(drop)
    }

    /// R2.
    fn note_gone(&self, old: &Memory, padding_bytes: u64) {
        self.record_free(old);
        let mut cache = self.0.cache.lock();
        cache.padding_bytes = cache.padding_bytes.wrapping_sub(padding_bytes);
    }
}

impl Memory {
    /// What its class added to its length.
    fn padding_bytes(&self) -> u64 {
        self.class.map_or(0, |_| self.block.size() - self.len)
    }
}
