//! What the model needs of the pool that it checks.

use stowmem_core::backend::Capabilities;
use stowmem_core::{
    Backend, Block, BlockInfo, Corruption, Error, Limits, Lock, LockedPool, Mark, Placement, Pool,
    Progress, Rejected, Request, Stats,
};

/// A [`Pool`] or a [`LockedPool`], over anything. Each method is the pool's own.
#[allow(
    missing_docs,
    reason = "each method is named for the one that it calls"
)]
pub trait Subject {
    fn alloc_with(
        &mut self,
        request: Request<'_>,
        progress: &mut dyn Progress,
    ) -> Result<Block, Error>;
    fn free_after(&mut self, block: Block, mark: Mark) -> Result<(), Rejected<Block>>;
    fn trim_with(&mut self, target_bytes: u64, progress: &mut dyn Progress) -> Result<u64, Error>;
    fn reset_peaks(&mut self);
    fn stats(&self) -> Stats;
    fn walk(&self, visit: &mut dyn FnMut(BlockInfo));
    fn check(&self) -> Result<(), Corruption>;
    fn backend_capabilities(&self) -> Capabilities;
}

macro_rules! subject {
    ($pool:ident $(, $lock:ident)?) => {
        impl<P: Placement, B: Backend, C: Limits $(, $lock: Lock)?> Subject for $pool<P, B, C $(, $lock)?> {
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
            fn stats(&self) -> Stats {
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
