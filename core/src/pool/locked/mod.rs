//! A pool behind a lock, which makes it shareable and a backend for other pools.
//!
//! K1. The inner pool is reached only through `with`, which points its backend at ours.
//! K2. `latest[t]`, if there is one, covers every mark of timeline `t` on a free block.

#![allow(
    unsafe_code,
    reason = "a locked pool is a backend, and lends its own to the pool inside"
)]

mod backend;
mod reclaim;
mod scoped;

pub use reclaim::Reclaim;
pub use scoped::ScopedBlock;

use super::{Budgeting, Budgets, Pool, PoolStats, StatsScope, Survey, TagStats};
use crate::backend::{Backend, Lent};
use crate::storage::{Table, Tables};
use crate::sync::{Guarded, const_unless_loom};
use crate::{
    Block, BlockInfo, BlockState, Corruption, Error, Heap, Lock, Mark, Placement, Progress,
    Rejected, Request, Reservation, Spin, Storage, Timeline,
};
use core::fmt;
use core::mem::ManuallyDrop;
use core::ops::Range;

/// A [`Pool`] that threads and interrupts can share, and that can be a `static`.
///
/// It is also a [`Backend`] that keeps marks, so other pools can draw on it. Its
/// methods are those of [`Pool`], and run their callbacks under the lock: a
/// callback must not call this pool. Nor must the wakers of those who wait for its
/// budgets, unless the lock holds them back: see [`Lock::wake`].
///
/// ```
/// use stowmem_core::backend::Window;
/// use stowmem_core::{Fixed, Heap, LockedPool, MIB, Pool, Stack};
///
/// static HEAP: LockedPool<Heap<Fixed<64>>, Window> =
///     LockedPool::new(Heap::new(), Window::new(0x8_0000_0000, 64 * MIB));
///
/// let mut scratch = Pool::new(Stack::<Fixed<16>>::new(4 * MIB), &HEAP);
/// scratch.scoped(1000, |_, block| assert!(block.address() >= 0x8_0000_0000))?;
/// assert_eq!(HEAP.stats().handed_out_bytes.current, 4 * MIB);
/// # Ok::<(), stowmem_core::Error>(())
/// ```
pub struct LockedPool<P: Placement, B: Backend, C: Budgeting = (), L: Lock = Spin> {
    inner: Guarded<L, Inner<P, B, C>>,
    // Outside the lock, so that its streams and copies can be lent to callers.
    backend: B,
}

struct Inner<P: Placement, B: Backend, C: Budgeting> {
    pool: ManuallyDrop<Pool<P, Lent<B>, C>>,
    latest: <P::Storage as Tables>::Timelines<Mark>,
    ever_marked: bool,
}

impl<P: Placement, B: Backend, C: Budgeting> Inner<P, B, C> {
    #[inline]
    fn note(&mut self, mark: Mark) {
        if !mark.is_idle() {
            self.ever_marked = true;
            if let Some(latest) = self.latest.get_mut(mark.timeline().index()) {
                *latest = latest.join(mark).unwrap_or(mark);
            }
        }
    }

    /// Starts to follow a timeline's marks, unless no block ever had one.
    fn follow(&mut self, timeline: Timeline) -> Result<(), Error> {
        let missing = (timeline.index() + 1).saturating_sub(self.latest.len());
        if missing == 0 || !self.ever_marked {
            return Ok(());
        }
        self.latest.ensure_room(missing, "timelines")?;
        for _ in 0..missing {
            self.latest.insert_at(self.latest.len(), Mark::IDLE);
        }
        self.pool.walk(|block| {
            if let BlockState::Free { mark } = block.state
                && let Some(latest) = self.latest.get_mut(mark.timeline().index())
            {
                *latest = latest.join(mark).unwrap_or(mark);
            }
        });
        Ok(())
    }
}

impl<P: Placement, B: Backend, L: Lock> LockedPool<P, B, (), L> {
    const_unless_loom! {
        /// As [`Pool::new`].
        pub fn new(placement: P, backend: B) -> Self {
            Self::with_budgets(placement, backend, ())
        }
    }
}

#[allow(
    clippy::missing_errors_doc,
    reason = "each method names the one that it wraps"
)]
impl<P: Placement, B: Backend, C: Budgeting, L: Lock> LockedPool<P, B, C, L> {
    const_unless_loom! {
        /// As [`Pool::with_budgets`].
        pub fn with_budgets(placement: P, backend: B, budgets: C) -> Self {
            let pool = ManuallyDrop::new(Pool::with_budgets(placement, Lent::UNSET, budgets));
            Self { inner: Guarded::new(Inner { pool, latest: Table::EMPTY, ever_marked: false }), backend }
        }
    }

    /// Runs `section`, which leaves free blocks with no new mark but `mark` and its backend's.
    #[inline]
    fn with<R>(&self, mark: Mark, section: impl FnOnce(&mut Inner<P, B, C>) -> R) -> R {
        self.inner.with(|inner| {
            // SAFETY: by K1 the pool is used only within this call, while `self` is borrowed.
            unsafe { inner.pool.source.backend.point_at(&self.backend) };
            inner.note(mark);
            let inherited = core::mem::take(&mut inner.pool.source.accounts.inherited);
            inner.note(inherited);
            section(inner)
        })
    }

    #[inline]
    fn pool<R>(&self, section: impl FnOnce(&mut Pool<P, Lent<B>, C>) -> R) -> R {
        self.with(Mark::IDLE, |inner| section(&mut inner.pool))
    }

    /// The backend.
    pub fn backend(&self) -> &B {
        &self.backend
    }

    /// Looks at the placement, for figures of its own.
    pub fn placement<R>(&self, look: impl FnOnce(&P) -> R) -> R {
        self.pool(|pool| look(pool.placement()))
    }

    /// As [`Pool::alloc`].
    #[inline]
    pub fn alloc<'r>(&self, request: impl Into<Request<'r>>) -> Result<Block, Error> {
        self.alloc_with(request, &mut ())
    }

    /// As [`Pool::alloc_with`].
    #[inline]
    pub fn alloc_with<'r>(
        &self,
        request: impl Into<Request<'r>>,
        progress: &mut dyn Progress,
    ) -> Result<Block, Error> {
        let request = request.into();
        self.pool(|pool| pool.alloc_with(request, progress))
    }

    /// As [`Pool::free`].
    #[inline]
    pub fn free(&self, block: Block) -> Result<(), Rejected<Block>> {
        self.free_after(block, Mark::IDLE)
    }

    /// As [`Pool::free_after`].
    #[inline]
    pub fn free_after(&self, block: Block, mark: Mark) -> Result<(), Rejected<Block>> {
        self.with(mark, |inner| inner.pool.free_after(block, mark))
    }

    /// As [`Pool::trim`].
    pub fn trim(&self, target_bytes: u64) -> Result<u64, Error> {
        self.trim_with(target_bytes, &mut ())
    }

    /// As [`Pool::trim_with`].
    pub fn trim_with(&self, target_bytes: u64, progress: &mut dyn Progress) -> Result<u64, Error> {
        self.pool(|pool| pool.trim_with(target_bytes, progress))
    }

    /// As [`Pool::stats`].
    pub fn stats(&self) -> PoolStats {
        self.pool(|pool| pool.stats())
    }

    /// As [`Pool::reset_peaks`].
    pub fn reset_peaks(&self) {
        self.pool(Pool::reset_peaks);
    }

    /// As [`Pool::begin_scope`].
    pub fn begin_scope(&self) -> StatsScope {
        self.pool(Pool::begin_scope)
    }

    /// As [`Pool::end_scope`].
    #[allow(
        clippy::result_large_err,
        reason = "there may be no allocator to box it on"
    )]
    pub fn end_scope(&self, scope: StatsScope) -> Result<PoolStats, Rejected<StatsScope>> {
        self.pool(|pool| pool.end_scope(scope))
    }

    /// Visits what [`Pool::tags`] gives.
    pub fn tags(&self, visit: impl FnMut(TagStats)) {
        self.pool(|pool| pool.tags().for_each(visit));
    }

    /// As [`Pool::walk`].
    pub fn walk(&self, visit: impl FnMut(BlockInfo)) {
        self.pool(|pool| pool.walk(visit));
    }

    /// As [`Pool::survey`].
    pub fn survey(&self, progress: &mut dyn Progress) -> Survey {
        self.pool(|pool| pool.survey(progress))
    }

    /// As [`Pool::bookkeeping_bytes`].
    pub fn bookkeeping_bytes(&self) -> usize {
        self.pool(|pool| pool.bookkeeping_bytes())
    }

    /// As [`Pool::check`].
    pub fn check(&self) -> Result<(), Corruption> {
        self.pool(|pool| pool.check())
    }
}

impl<P: Placement, B: Backend, M: Lock, L: Lock> LockedPool<P, B, Budgets<'_, M>, L> {
    /// As [`Pool::alloc_reserved`].
    pub fn alloc_reserved<'r>(
        &self,
        request: impl Into<Request<'r>>,
        reservation: &mut Reservation<'_, M>,
        progress: &mut dyn Progress,
    ) -> Result<Block, Error> {
        let request = request.into();
        self.pool(|pool| pool.alloc_reserved(request, reservation, progress))
    }

    /// As [`Pool::free_reserved`].
    pub fn free_reserved(
        &self,
        block: Block,
        mark: Mark,
        reservation: &mut Reservation<'_, M>,
    ) -> Result<(), Rejected<Block>> {
        self.with(mark, |inner| {
            inner.pool.free_reserved(block, mark, reservation)
        })
    }
}

impl<S: Storage, B: Backend, C: Budgeting, L: Lock> LockedPool<Heap<S>, B, C, L> {
    /// As [`Pool::alloc_group`].
    pub fn alloc_group(
        &self,
        sizes: &[u64],
        request: Request<'_>,
        mark: Mark,
        progress: &mut dyn Progress,
        each: impl FnMut(Block),
    ) -> Result<(), Error> {
        self.with(mark, |inner| {
            inner.pool.alloc_group(sizes, request, mark, progress, each)
        })
    }

    /// As [`Pool::keep`].
    pub fn keep(
        &self,
        block: Block,
        ranges: &[Range<u64>],
        mark: Mark,
        kept: impl FnMut(Block),
    ) -> Result<(), Rejected<Block>> {
        self.with(mark, |inner| inner.pool.keep(block, ranges, mark, kept))
    }

    /// As [`Pool::resize`].
    pub fn resize(
        &self,
        block: &mut Block,
        size: u64,
        mark: Mark,
        progress: &mut dyn Progress,
    ) -> Result<(), Error> {
        self.with(mark, |inner| inner.pool.resize(block, size, mark, progress))
    }
}

impl<P: Placement, B: Backend, C: Budgeting, L: Lock> Drop for LockedPool<P, B, C, L> {
    fn drop(&mut self) {
        // SAFETY: the pool is never used again.
        self.with(Mark::IDLE, |inner| unsafe {
            ManuallyDrop::drop(&mut inner.pool)
        });
    }
}

/// As for [`Pool`].
impl<P: Placement, B: Backend, C: Budgeting, L: Lock> fmt::Display for LockedPool<P, B, C, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.pool(|pool| fmt::Display::fmt(pool, f))
    }
}

impl<P: Placement, B: Backend, C: Budgeting, L: Lock> fmt::Debug for LockedPool<P, B, C, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LockedPool").field(&self.stats()).finish()
    }
}
