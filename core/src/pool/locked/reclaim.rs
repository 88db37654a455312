//! Asking other holders for their idle memory.

use super::LockedPool;
use crate::{Backend, Block, Budgeting, Error, Lock, Placement, Progress, Request};

/// A holder of idle memory that can be asked to give it back: see
/// [`LockedPool::alloc_reclaiming`]. Locked pools and closures are such holders.
pub trait Reclaim {
    /// Gives back what it can, and says how many bytes that was.
    fn reclaim(&self, progress: &mut dyn Progress) -> u64;
}

impl<F: Fn() -> u64> Reclaim for F {
    fn reclaim(&self, _: &mut dyn Progress) -> u64 {
        self()
    }
}

impl<P: Placement, B: Backend, C: Budgeting, L: Lock> Reclaim for LockedPool<P, B, C, L> {
    fn reclaim(&self, progress: &mut dyn Progress) -> u64 {
        self.trim_with(0, progress).unwrap_or(0)
    }
}

impl<P: Placement, B: Backend, C: Budgeting, L: Lock> LockedPool<P, B, C, L> {
    /// As [`LockedPool::alloc_with`], but on a shortage it asks `holders` for their
    /// idle memory, each at most once and with no lock held, until the request fits.
    ///
    /// A parent names its children here, and a child its siblings.
    pub fn alloc_reclaiming<'r>(
        &self,
        request: impl Into<Request<'r>>,
        progress: &mut dyn Progress,
        holders: &[&dyn Reclaim],
    ) -> Result<Block, Error> {
        let request = request.into();
        let mut outcome = self.alloc_with(request, progress);
        for holder in holders {
            if outcome.as_ref().is_err_and(Error::is_shortage) && holder.reclaim(progress) > 0 {
                outcome = self.alloc_with(request, progress);
            }
        }
        outcome
    }
}
