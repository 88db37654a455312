//! What only a pool over a heap can do: groups, partial frees and resizing in place.

use super::budgeting::refund;
use super::{Budgeting, Pool, SharedCalls};
use crate::backend::Region;
use crate::{Backend, Block, Error, Heap, Mark, Name, Progress, Rejected, Request, Storage};
use core::ops::Range;

/// What the `stowmem` crate asks of a pool, to make a block like another.
pub trait TagOf {
    /// The tag of a block that is live here, if it has one.
    fn tag_of(&self, block: &Block) -> Option<Name>;
}

impl<S: Storage, B: Backend, C: Budgeting> TagOf for Pool<Heap<S>, B, C> {
    fn tag_of(&self, block: &Block) -> Option<Name> {
        let tenant = self.placement.tenant_of(block).ok()?;
        Some(self.tags.get(tenant.tag)?.tag)
    }
}

impl<S: Storage, B: Backend, C: Budgeting> Pool<Heap<S>, B, C> {
    /// The region that holds `address`, as the backend gave it. `None` if it is in no region: a heap
    /// on pages has none. The time is linear in the number of regions.
    pub fn region_of(&self, address: u64) -> Option<Region> {
        self.placement.region_of(address)
    }

    /// Allocates adjacent blocks of the given sizes, all or none, and passes them
    /// to `each` in order. Each has the request's alignment and tag, and
    /// is freed on its own. The request's own size is ignored. They are for use on
    /// `mark`'s timeline, and padding between them is freed under `mark`.
    ///
    /// # Errors
    /// As [`Pool::alloc_with`]. No sizes, or a size of 0, is [`Error::ZeroSize`].
    pub fn alloc_group(
        &mut self,
        sizes: &[u64],
        request: Request<'_>,
        mark: Mark,
        progress: &mut dyn Progress,
        each: impl FnMut(Block),
    ) -> Result<(), Error> {
        let step = request.alignment().max(self.placement.granule_bytes());
        let total = sizes.iter().try_fold(0u64, |total, &size| {
            let padded = request.with_size(size).rounded_size(step)?;
            total.checked_add(padded).ok_or(Error::SizeOverflow {
                requested_bytes: size,
            })
        })?;
        let ranges = sizes.iter().scan(0, |next, &size| {
            let start = core::mem::replace(next, *next + size.next_multiple_of(step));
            Some(start..start + size)
        });
        let whole = self.alloc_with(request.with_size(total).on(mark.timeline()), progress)?;
        self.keep_ranges(whole, ranges, mark, each)
            .map_err(|Rejected { value, error }| {
                let _ = self.free_after(value, mark);
                error
            })
    }

    /// Frees a block under `mark` but for the given ranges of it, which `kept`
    /// gets as blocks.
    ///
    /// # Errors
    /// The ranges are offsets that start at multiples of the granule, rise, and
    /// neither overlap nor are empty. On an error the block is handed back whole.
    pub fn keep(
        &mut self,
        block: Block,
        ranges: &[Range<u64>],
        mark: Mark,
        kept: impl FnMut(Block),
    ) -> Result<(), Rejected<Block>> {
        self.keep_ranges(block, ranges.iter().cloned(), mark, kept)
    }

    fn keep_ranges(
        &mut self,
        block: Block,
        ranges: impl Iterator<Item = Range<u64>> + Clone,
        mark: Mark,
        mut kept: impl FnMut(Block),
    ) -> Result<(), Rejected<Block>> {
        let (mut requested, mut size, mut blocks) = (0, 0, 0);
        let outcome = self
            .placement
            .keep(&block, ranges, mark, &mut |piece, requested_bytes| {
                (requested, size, blocks) =
                    (requested + requested_bytes, size + piece.size, blocks + 1);
                kept(piece);
            });
        let freed = match outcome {
            Ok(freed) => freed,
            Err(error) => return Err(Rejected::new(block, error)),
        };
        self.note_change(
            (freed.requested_bytes, block.size, 1),
            (requested, size, blocks),
            freed.tag,
        );
        Ok(())
    }

    /// Grows or shrinks a block where it is, for use on `mark`'s timeline. A tail
    /// that is cut off is freed under `mark`.
    ///
    /// # Errors
    /// [`Error::NoRoomToGrow`], or as [`Pool::alloc_with`]. The block is unchanged.
    pub fn resize(
        &mut self,
        block: &mut Block,
        size: u64,
        mark: Mark,
        progress: &mut dyn Progress,
    ) -> Result<(), Error> {
        (self, progress).resize(block, size, mark)
    }

    /// Moves the accounts from one (requested bytes, size, blocks) to another.
    /// Growth is already charged.
    pub(super) fn note_change(
        &mut self,
        old: (u64, u64, u64),
        new: (u64, u64, u64),
        tag: crate::block::TagId,
    ) {
        let less = |a: (u64, u64, u64), b: (u64, u64, u64)| {
            (
                a.0.saturating_sub(b.0),
                a.1.saturating_sub(b.1),
                a.2.saturating_sub(b.2),
            )
        };
        let (lost, gained) = (less(old, new), less(new, old));
        self.note_back(
            crate::placement::Freed {
                requested_bytes: lost.0,
                tag,
            },
            lost.1,
            lost.2,
        );
        self.note_out(gained.0, gained.1, gained.2, tag);
        refund(self.source.budgets.on_handed_out(), lost.1);
    }
}
