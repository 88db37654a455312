//! Chunks that a pool lends out whole, for the borrower to map at addresses of their own.
//!
//! A lent chunk counts as held, requested and handed out, in the accounts, the
//! budgets and its tag, but not as a block.

#![allow(unsafe_code, reason = "the borrower promises to have unmapped a chunk")]

use super::budgeting::{charged, refund};
use super::{Budgeting, Identity, Pool, Source};
use crate::backend::Chunk;
use crate::block::TagId;
use crate::placement::{Freed, Supply};
use crate::{Backend, Block, BlockState, Error, Placement, Progress, Rejected, Request};

/// Backing that is out of its pool: see [`PoolInternals::lend_chunk`].
#[derive(Debug)]
#[must_use = "a dropped chunk never goes back to the backend"]
pub struct LentChunk {
    chunk: Chunk,
    tag: TagId,
    lender: Identity,
}

impl LentChunk {
    /// What to pass to [`Pages::map`](crate::backend::Pages::map).
    pub const fn chunk(&self) -> Chunk {
        self.chunk
    }
}

/// What the `stowmem` crate needs of a [`Pool`], beyond its public methods.
pub trait PoolInternals {
    /// The fast path alone: it calls no backend. On `None` nothing has changed,
    /// and [`Pool::alloc`] will try harder or say what is wrong.
    fn try_alloc(&mut self, request: &Request<'_>) -> Option<Block>;

    /// Gives idle memory back until `bytes` more can be held, so that a caller
    /// who needs several chunks learns of a shortage before taking any.
    ///
    /// # Errors
    /// As [`Pool::alloc_with`]. If the live bytes alone leave no room, nothing is given back.
    fn make_room(&mut self, bytes: u64, progress: &mut dyn Progress) -> Result<(), Error>;

    /// Takes one chunk of the request's size, rounded up to pages, and under its
    /// tag. Idle memory is given back to make room for it.
    ///
    /// # Errors
    /// [`Error::Unsupported`] without pages, or as [`Pool::alloc_with`].
    fn lend_chunk(
        &mut self,
        request: Request<'_>,
        progress: &mut dyn Progress,
    ) -> Result<LentChunk, Error>;

    /// Gives a lent chunk back to the backend.
    ///
    /// # Safety
    /// It is mapped nowhere, and is not used again.
    ///
    /// # Errors
    /// [`Error::ForeignHandle`] or the backend's, with the chunk.
    #[allow(
        clippy::result_large_err,
        reason = "there may be no allocator to box it on"
    )]
    unsafe fn return_chunk(&mut self, lent: LentChunk) -> Result<(), Rejected<LentChunk>>;
}

impl<P: Placement, B: Backend, C: Budgeting> PoolInternals for Pool<P, B, C> {
    #[inline(always)]
    fn try_alloc(&mut self, request: &Request<'_>) -> Option<Block> {
        self.alloc_quickly(request)
    }

    fn make_room(&mut self, bytes: u64, progress: &mut dyn Progress) -> Result<(), Error> {
        let capacity_bytes = self.backend.capacity().unwrap_or(u64::MAX);
        if bytes > capacity_bytes {
            return Err(Error::NeverFits {
                requested_bytes: bytes,
                capacity_bytes,
            });
        }
        let idle_bytes = self.stats().idle_bytes();
        let lacking = bytes.saturating_sub(self.spare_bytes());
        if lacking == 0 {
            return Ok(());
        }
        if lacking <= idle_bytes {
            self.trim_with(self.accounts.held.current() - lacking, progress)?;
            if bytes <= self.spare_bytes() {
                return Ok(());
            }
            self.refuse_if_waiting(progress)?;
        }
        let full = Error::DeviceFull {
            requested_bytes: bytes,
            free_bytes: self.spare_bytes(),
        };
        let supply = source!(self);
        Err(supply.refusal(bytes).unwrap_or(full))
    }

    fn lend_chunk(
        &mut self,
        request: Request<'_>,
        progress: &mut dyn Progress,
    ) -> Result<LentChunk, Error> {
        let pages = self.backend.pages().ok_or(Error::Unsupported("pages"))?;
        let size = request.rounded_size(pages.page_size())?;
        let tagging = self.tags.prepare(request.tag_name())?;
        self.make_room(size, progress)?;
        let chunk = loop {
            let budget = self.budgets.on_handed_out();
            match charged(budget, size, || (source!(self)).create_chunk(size)) {
                // Others use the device too, so it can be full sooner than its capacity says.
                Err(full @ Error::DeviceFull { .. }) => {
                    let target = self.accounts.held.current().saturating_sub(size);
                    if self.trim_with(target, progress)? == 0 {
                        self.refuse_if_waiting(progress)?;
                        return Err(full);
                    }
                }
                outcome => break outcome?,
            }
        };
        self.tags.commit(tagging);
        self.note_out(size, size, 0, tagging.id);
        self.accounts.lent[usize::from(tagging.id != 0)] += size;
        Ok(LentChunk {
            chunk,
            tag: tagging.id,
            lender: self.claim_identity(),
        })
    }

    unsafe fn return_chunk(&mut self, lent: LentChunk) -> Result<(), Rejected<LentChunk>> {
        let outcome = if lent.lender == self.identity {
            (source!(self)).destroy_chunk(lent.chunk)
        } else {
            Err(Error::ForeignHandle)
        };
        if let Err(error) = outcome {
            return Err(Rejected::new(lent, error));
        }
        let (size, tag) = (lent.chunk.size, lent.tag);
        let freed = Freed {
            requested_bytes: size,
            tag,
        };
        self.note_back(freed, size, 0);
        self.accounts.lent[usize::from(tag != 0)] -= size;
        refund(self.budgets.on_handed_out(), size);
        Ok(())
    }
}

impl<P: Placement, B: Backend, C: Budgeting> Pool<P, B, C> {
    fn spare_bytes(&mut self) -> u64 {
        let capacity = self.backend.capacity().unwrap_or(u64::MAX);
        let supply = source!(self);
        (capacity.saturating_sub(supply.held_bytes())).min(supply.headroom_bytes())
    }

    /// Names the work on the largest free block that is not yet idle, if there is one.
    fn refuse_if_waiting(&self, progress: &mut dyn Progress) -> Result<(), Error> {
        let (mut largest, mut outcome) = (0, Ok(()));
        self.placement.walk_blocks(&mut |block, _| {
            if let BlockState::Free { mark } = block.state
                && block.size > largest
                && !mark.is_over(progress)
            {
                (largest, outcome) = (block.size, Err(Error::WouldBlock { mark }));
            }
        });
        outcome
    }
}
