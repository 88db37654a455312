//! Blocks that free themselves.

use super::LockedPool;
use crate::{Backend, Block, Budgeting, Error, Lock, Mark, Placement, Request, Spin};
use core::fmt;

impl<P: Placement, B: Backend, C: Budgeting, L: Lock> LockedPool<P, B, C, L> {
    /// Allocates a block that is freed when its guard is dropped.
    ///
    /// # Errors
    /// As [`LockedPool::alloc`].
    pub fn scoped<'r>(
        &self,
        request: impl Into<Request<'r>>,
    ) -> Result<ScopedBlock<'_, P, B, C, L>, Error> {
        Ok(ScopedBlock {
            block: self.alloc(request)?,
            pool: self,
            mark: Mark::IDLE,
        })
    }
}

/// A block that goes back to its [`LockedPool`] when this is dropped.
#[must_use = "the block is freed when this is dropped"]
pub struct ScopedBlock<'p, P: Placement, B: Backend, C: Budgeting = (), L: Lock = Spin> {
    pool: &'p LockedPool<P, B, C, L>,
    block: Block,
    mark: Mark,
}

impl<P: Placement, B: Backend, C: Budgeting, L: Lock> ScopedBlock<'_, P, B, C, L> {
    /// Says which work may still use the block when it is freed.
    pub fn free_after(&mut self, mark: Mark) {
        self.mark = mark;
    }
}

impl<P: Placement, B: Backend, C: Budgeting, L: Lock> core::ops::Deref
    for ScopedBlock<'_, P, B, C, L>
{
    type Target = Block;

    fn deref(&self) -> &Block {
        &self.block
    }
}

impl<P: Placement, B: Backend, C: Budgeting, L: Lock> Drop for ScopedBlock<'_, P, B, C, L> {
    fn drop(&mut self) {
        let freed = self.pool.free_after(Block { ..self.block }, self.mark);
        debug_assert!(freed.is_ok(), "only the guard can free its block");
    }
}

impl<P: Placement, B: Backend, C: Budgeting, L: Lock> fmt::Debug for ScopedBlock<'_, P, B, C, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.block.fmt(f)
    }
}
