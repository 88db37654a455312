//! Adjacent buffers, and changing a buffer where it stands.
//!
//! R1. A stream is ordered after all of a buffer's work before it changes the buffer,
//!     so its own mark covers whatever is freed.
//! R2. A changed block has no class. Its padding leaves the caches' accounts, and its
//!     rows are recorded, under the device's lock that the change is made under.

use super::{Step, reclaiming, record, record_free, serve};
use crate::pool::{GRANULE, Memory, Session};
use crate::record::Action;
use crate::{Buffer, Error, Rejected, Request, Stream};
use std::ops::Range;
use stowmem_core::Block;
use stowmem_core::internal::SharedCalls;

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
        let mut whole = self.alloc(like.with_len(next))?;
        self.cut(&mut whole, &ranges, like.block.tag_name())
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
        let Memory {
            block,
            len,
            class,
            align_log2,
        } = buffer.memory.take().ok_or(EMPTY)?;
        // A second handle to the block, so that the buffer is whole if this fails.
        let (mut blocks, whole) = (Vec::new(), block.into_raw());
        let block = Block::from_raw(whole);
        let old = buffer.memory.insert(Memory {
            block,
            len,
            class,
            align_log2,
        });
        self.pool().with_pool(|pool| {
            let (whole, mark) = (Block::from_raw(whole), self.timeline().mark());
            pool.keep(whole, ranges, mark, |it| blocks.push(it))?;
            self.note_gone(old, old.padding_bytes());
            for (block, range) in blocks.iter().zip(ranges) {
                let len = range.end - range.start;
                record(self, Action::Allocate, block.address(), len, tag);
            }
            Ok::<_, Error>(())
        })?;
        buffer.memory = None;
        let pieces = blocks.into_iter().zip(ranges).map(|(block, range)| {
            // The ranges lie apart within the length that was charged, so this can't fail.
            let charge = (buffer.charge.as_mut()).and_then(|all| all.split(block.size()).ok());
            let align_log2 = align_log2.min(block.address().trailing_zeros() as u8);
            let memory = Memory {
                align_log2,
                ..Memory::exact(block, range.end - range.start)
            };
            Buffer::new(self.clone(), Some(memory), charge)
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
            .map(|budget| {
                reclaiming(Step::IdlePools, self, &request, || {
                    budget.try_reserve(more_bytes)
                })
            })
            .transpose()?;
        let mut attempt = |pool: &mut Session<'_>| {
            let padding_bytes = memory.padding_bytes();
            pool.resize(&mut memory.block, len, self.timeline().mark())?;
            self.note_gone(memory, padding_bytes);
            (memory.len, memory.class) = (len, None);
            record(self, Action::Allocate, memory.block.address(), len, None);
            Ok(())
        };
        match serve(self, &request, &mut attempt) {
            // The neighbour may be a buffer that was freed, and has yet to reach the pool.
            Err(Error::NoRoomToGrow { .. }) if self.pool().drain_caches() => {
                serve(self, &request, &mut attempt)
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
        self.require_same_device(&buffer.tracker.home)?;
        self.enter_uncaptured()?;
        self.writes(buffer).map(drop)
    }

    /// R2.
    fn note_gone(&self, old: &Memory, padding_bytes: u64) {
        record_free(self, old);
        self.0.cache.lock().forget_padding(padding_bytes);
    }
}
