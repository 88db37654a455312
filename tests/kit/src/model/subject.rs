//! What the model needs of the pool that it checks.

use stowmem_core::backend::Capabilities;
use stowmem_core::{
    Backend, Block, BlockInfo, Budgeting, Corruption, Error, Lock, LockedPool, Mark, Placement,
    Pool, PoolStats, Progress, Rejected, Request,
};

/// A [`Pool`] or a [`LockedPool`], over anything.
///
/// It is sealed. What it inherits is for this crate alone, and may change in any release.
pub trait Subject: Calls {}

/// The pool's own methods. Not nameable outside the crate, which seals [`Subject`].
pub trait Calls {
    fn alloc_with(
        &mut self,
        request: Request<'_>,
        progress: &mut dyn Progress,
    ) -> Result<Block, Error>;
    fn free_after(&mut self, block: Block, mark: Mark) -> Result<(), Rejected<Block>>;
    fn trim_with(&mut self, target_bytes: u64, progress: &mut dyn Progress) -> Result<u64, Error>;
    fn reset_peaks(&mut self);
    fn stats(&self) -> PoolStats;
    fn walk(&self, visit: &mut dyn FnMut(BlockInfo));
    fn check(&self) -> Result<(), Corruption>;
    fn backend_capabilities(&self) -> Capabilities;
}

macro_rules! subject {
    ($pool:ident $(, $lock:ident)?) => {
        impl<P: Placement, B: Backend, C: Budgeting $(, $lock: Lock)?> Subject for $pool<P, B, C $(, $lock)?> {}

        impl<P: Placement, B: Backend, C: Budgeting $(, $lock: Lock)?> Calls for $pool<P, B, C $(, $lock)?> {
            fn alloc_with(&mut self, request: Request<'_>, progress: &mut dyn Progress) -> Result<Block, Error> {
                $pool::alloc_with(self, request, progress)
            }
            fn free_after(&mut self, block: Block, mark: Mark) -> Result<(), Rejected<Block>> {
                $pool::free_after(self, block, mark)
            }
            fn trim_with(&mut self, target_bytes: u64, progress: &mut dyn Progress) -> Result<u64, Error> {
                $pool::trim_with(self, target_bytes, progress)
            }
            fn reset_peaks(&mut self) {
                $pool::reset_peaks(self);
            }
            fn stats(&self) -> PoolStats {
                $pool::stats(self)
            }
            fn walk(&self, visit: &mut dyn FnMut(BlockInfo)) {
                $pool::walk(self, visit);
            }
            fn check(&self) -> Result<(), Corruption> {
                $pool::check(self)
            }
            fn backend_capabilities(&self) -> Capabilities {
                self.backend().capabilities()
            }
        }
    };
}

subject!(Pool);
subject!(LockedPool, L);
