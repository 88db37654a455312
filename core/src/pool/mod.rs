//! Pools: a placement joined to a backend, with limits and accounts.
//!
//! P1. The accounts agree with a walk of the placement.
//! P2. Each budget is charged just what its account says.
//! P3. A call that fails hands nothing out and takes nothing back. It may have
//!     returned idle memory to the backend in looking for room.

mod budgeting;
mod gauge;
mod locked;
mod report;
mod reshape;
mod shared;
mod source;
mod tags;

pub use budgeting::{Budgeting, Budgets};
pub use gauge::Counter;
pub use locked::{LockedPool, Reclaim, ScopedBlock};
pub use report::{PoolStats, StatsScope, Survey};
pub use reshape::TagOf;
pub use shared::{LentChunk, PoolLock, SharedCalls};
pub use tags::TagStats;

use crate::block::TagId;
use crate::owner::Owner;
use crate::placement::Freed;
use crate::reuse::keeps_marks;
use crate::supply::Supply;
use crate::{
    Backend, Block, BlockState, Error, Lock, Mark, Placement, Progress, Rejected, Request,
    Reservation,
};
use budgeting::refund;
pub(crate) use source::Source;
use tags::Tags;

/// What tells a pool's scopes and chunks from another's: its number, and its lap's first serial.
type Identity = (Owner, u64);

/// Hands out blocks of a [`Backend`]'s memory, where its [`Placement`] says.
///
/// Dropping it gives all its memory back, handed out or not. If freed blocks
/// still carry marks and the backend has streams, it waits for the device first,
/// unless the backend is a pool that can take the marks over. If that wait fails,
/// the memory is leaked.
pub struct Pool<P: Placement, B: Backend, C: Budgeting = ()> {
    placement: P,
    source: Source<B, C>,
    tags: Tags<P::Storage>,
    identity: Identity,
    open_scopes: u64,
}

impl<P: Placement, B: Backend> Pool<P, B> {
    /// A pool with no limit but the backend's. It holds nothing until it is first used.
    pub const fn new(placement: P, backend: B) -> Self {
        Self::with_budgets(placement, backend, ())
    }
}

impl<P: Placement, B: Backend, C: Budgeting> Pool<P, B, C> {
    /// A pool that charges [`Budgets`].
    pub const fn with_budgets(placement: P, backend: B, budgets: C) -> Self {
        Self {
            placement,
            source: Source::new(backend, budgets),
            tags: Tags::EMPTY,
            identity: (Owner::UNSET, 0),
            open_scopes: 0,
        }
    }

    /// The backend.
    pub fn backend(&self) -> &B {
        &self.source.backend
    }

    /// The placement, for figures of its own.
    pub fn placement(&self) -> &P {
        &self.placement
    }

    /// The size of the block that would serve `request`, which is what budgets are charged.
    ///
    /// # Errors
    /// [`Error::ZeroSize`], [`Error::BadAlignment`] or [`Error::SizeOverflow`].
    #[inline]
    pub fn size_for(&self, request: &Request<'_>) -> Result<u64, Error> {
        self.placement.size_for(request)
    }

    /// Allocates, taking no marked work as finished.
    ///
    /// # Errors
    /// Says what is wrong with the request, or what there is too little of.
    #[inline(always)]
    pub fn alloc<'r>(&mut self, request: impl Into<Request<'r>>) -> Result<Block, Error> {
        self.alloc_with(request, &mut ())
    }

    /// Allocates, asking `progress` about blocks that other timelines freed.
    ///
    /// # Errors
    /// As [`Pool::alloc`]. [`Error::WouldBlock`] names work to wait for.
    #[inline(always)]
    pub fn alloc_with<'r>(
        &mut self,
        request: impl Into<Request<'r>>,
        progress: &mut dyn Progress,
    ) -> Result<Block, Error> {
        let request = request.into();
        match self.alloc_fast(&request) {
            Some(block) => Ok(block),
            None => Ok(self.alloc_slowly(request.rebuilt(), 0, progress)?.rebuilt()),
        }
    }

    /// The fast path. On `None` nothing has changed.
    #[inline(always)]
    fn alloc_fast(&mut self, request: &Request<'_>) -> Option<Block> {
        let size = self.placement.size_for(request).ok()?;
        let tag = match request.tag_name() {
            None => 0,
            Some(name) => self.tags.find(name)?,
        };
        let (placement, request) = (&mut self.placement, request.rebuilt());
        let block = match self.source.budgets.on_handed_out() {
            None => placement.take(&request, size, tag)?,
            Some(budget) => (budget.cell())
                .charge_if(
                    size,
                    #[inline(always)]
                    move || placement.take(&request, size, tag),
                )?
                .rebuilt(),
        };
        self.note_out(request.size(), size, 1, tag);
        Some(block)
    }

    /// `prepaid` bytes of the block's size are already charged.
    #[cold]
    #[inline(never)]
    fn alloc_slowly(
        &mut self,
        request: Request<'_>,
        prepaid: u64,
        progress: &mut dyn Progress,
    ) -> Result<Block, Error> {
        let size = self.placement.size_for(&request)?;
        let tagging = self.tags.prepare(request.tag_name())?;
        self.charge_pending(size, size - prepaid)?;
        let served = match self.placement.take(&request, size, tagging.id) {
            Some(block) => Ok(block),
            None => {
                (self.placement).take_slowly(&request, size, tagging.id, &mut self.source, progress)
            }
        };
        let block = self.settle(size - prepaid, served)?;
        debug_assert_eq!(block.size, size);
        self.tags.commit(tagging);
        self.note_out(request.size(), size, 1, tagging.id);
        Ok(block)
    }

    /// Starts on a request that needs `size` bytes in one piece, and hands out `charge`
    /// more than before. [`Pool::settle`] must follow.
    fn charge_pending(&self, size: u64, charge: u64) -> Result<(), Error> {
        // Refused first, so that it takes no share of a budget even for a moment.
        if let Some(capacity_bytes) = self.capacity().filter(|&bytes| size > bytes) {
            return Err(Error::NeverFits {
                requested_bytes: size,
                capacity_bytes,
            });
        }
        let budget = self.source.budgets.on_handed_out();
        budget.map_or(Ok(()), |budget| budget.cell().charge_pending(charge))
    }

    /// Keeps a pending charge if its request was `served`, and otherwise refunds it.
    fn settle<T>(&self, charge: u64, served: Result<T, Error>) -> Result<T, Error> {
        if let Some(budget) = self.source.budgets.on_handed_out() {
            budget.cell().settle(charge, served.is_ok());
        }
        served.map_err(|error| self.source.accounts.explain(error))
    }

    fn claim_identity(&mut self) -> Identity {
        self.identity.0.claim(&mut self.identity.1);
        self.identity
    }

    fn capacity(&self) -> Option<u64> {
        Some(
            self.source
                .backend
                .capacity()?
                .max(self.placement.borrowed_bytes()),
        )
    }

    #[inline(always)]
    fn note_out(&mut self, requested: u64, size: u64, blocks: u64, tag: TagId) {
        self.source.accounts.requested.rise(requested);
        self.source.accounts.handed_out.rise(size);
        self.source.accounts.blocks.rise(blocks);
        if tag != 0 {
            self.tags.rise(tag, size, blocks);
        }
    }

    #[inline(always)]
    fn note_back(&mut self, freed: Freed, size: u64, blocks: u64) {
        self.source.accounts.requested.fall(freed.requested_bytes);
        self.source.accounts.handed_out.fall(size);
        self.source.accounts.blocks.fall(blocks);
        if freed.tag != 0 {
            self.tags.fall(freed.tag, size, blocks);
        }
    }

    /// Lends a block to `work`, and frees it afterwards.
    ///
    /// # Errors
    /// As [`Pool::alloc`], and then `work` is not run.
    #[inline]
    pub fn scoped<'r, R>(
        &mut self,
        request: impl Into<Request<'r>>,
        work: impl FnOnce(&mut Self, &Block) -> R,
    ) -> Result<R, Error> {
        let block = self.alloc(request)?;
        let outcome = work(self, &block);
        self.free(block)?;
        Ok(outcome)
    }

    /// Takes back a block that no work uses. It never needs new bookkeeping.
    ///
    /// # Errors
    /// [`Error::StaleHandle`] or [`Error::ForeignHandle`], with the block.
    #[inline(always)]
    pub fn free(&mut self, block: Block) -> Result<(), Rejected<Block>> {
        self.free_after(block, Mark::IDLE)
    }

    /// Takes back a block that work up to `mark` may still use. Until that work
    /// ends, only requests on its timeline get the memory.
    ///
    /// The work includes what was queued on the request's timeline before the
    /// block was allocated, since that may have been using the same memory.
    ///
    /// # Errors
    /// As [`Pool::free`].
    #[inline(always)]
    pub fn free_after(&mut self, block: Block, mark: Mark) -> Result<(), Rejected<Block>> {
        let size = self.take_back(block, mark)?;
        refund(self.source.budgets.on_handed_out(), size);
        Ok(())
    }

    /// Frees a block, and gives the bytes that are still charged for it.
    #[inline(always)]
    fn take_back(&mut self, block: Block, mark: Mark) -> Result<u64, Rejected<Block>> {
        match self.placement.put_fast(&block, mark) {
            Some(freed) => {
                self.note_back(freed, block.size, 1);
                Ok(block.size)
            }
            None => self.take_back_slowly(block.rebuilt(), mark),
        }
    }

    #[cold]
    #[inline(never)]
    fn take_back_slowly(&mut self, block: Block, mark: Mark) -> Result<u64, Rejected<Block>> {
        match self.placement.put(&block, mark, &mut self.source) {
            Ok(freed) => {
                self.note_back(freed, block.size, 1);
                Ok(block.size)
            }
            Err(error) => Err(Rejected::new(block, error)),
        }
    }

    /// Gives idle memory back until the pool holds at most `target_bytes`, or
    /// has no more to give. Returns the bytes given back.
    ///
    /// # Errors
    /// The backend's, or [`Error::BookkeepingFull`] if a paged heap has no room to
    /// note a new gap. What was not given back is still held, and usable.
    pub fn trim(&mut self, target_bytes: u64) -> Result<u64, Error> {
        self.trim_with(target_bytes, &mut ())
    }

    /// As [`Pool::trim`], and also gives back memory whose work has finished.
    ///
    /// # Errors
    /// As [`Pool::trim`].
    pub fn trim_with(
        &mut self,
        target_bytes: u64,
        progress: &mut dyn Progress,
    ) -> Result<u64, Error> {
        let before = self.source.accounts.held.current();
        self.placement
            .trim(target_bytes, &mut self.source, progress)?;
        self.source.accounts.note_trimmed();
        Ok(before.saturating_sub(self.source.accounts.held.current()))
    }
}

impl<P: Placement, B: Backend, L: Lock> Pool<P, B, Budgets<'_, L>> {
    /// Allocates, paying from a reservation of the budget on bytes handed out.
    /// The budget is asked only for what the reservation lacks.
    ///
    /// # Errors
    /// As [`Pool::alloc_with`], or [`Error::InvalidArgument`] for another
    /// budget's reservation. The reservation is unchanged.
    pub fn alloc_reserved<'r>(
        &mut self,
        request: impl Into<Request<'r>>,
        reservation: &mut Reservation<'_, L>,
        progress: &mut dyn Progress,
    ) -> Result<Block, Error> {
        let request = request.into();
        self.accept(reservation)?;
        let prepaid = self.size_for(&request)?.min(reservation.bytes);
        let block = self.alloc_slowly(request, prepaid, progress)?;
        reservation.bytes -= prepaid;
        Ok(block)
    }

    /// As [`Pool::free_after`], but the block's bytes go to `reservation`, so
    /// that nobody else can take them.
    ///
    /// # Errors
    /// As [`Pool::free`], or [`Error::InvalidArgument`] for another budget's reservation.
    pub fn free_reserved(
        &mut self,
        block: Block,
        mark: Mark,
        reservation: &mut Reservation<'_, L>,
    ) -> Result<(), Rejected<Block>> {
        if let Err(error) = self.accept(reservation) {
            return Err(Rejected::new(block, error));
        }
        reservation.bytes += self.take_back(block, mark)?;
        Ok(())
    }

    fn accept(&self, reservation: &Reservation<'_, L>) -> Result<(), Error> {
        use budgeting::Charges;
        if self.source.budgets.on_handed_out() == Some(reservation.budget()) {
            return Ok(());
        }
        Err(Error::InvalidArgument(
            "the reservation is not of the pool's budget on bytes handed out",
        ))
    }
}

impl<P: Placement, B: Backend, C: Budgeting> Drop for Pool<P, B, C> {
    fn drop(&mut self) {
        dismantle(&mut self.placement, &mut self.source);
        refund(
            self.source.budgets.on_handed_out(),
            self.source.accounts.handed_out.current(),
        );
        // What the backend refused is no longer this pool's to answer for.
        refund(
            self.source.budgets.on_held(),
            self.source.accounts.held.current(),
        );
    }
}

/// What the `stowmem` crate needs of a [`Pool`], beyond its public methods.
pub trait PoolInternals {
    /// The fast path alone: it calls no backend. On `None` nothing has changed,
    /// and [`Pool::alloc`] will try harder or say what is wrong.
    fn try_alloc(&mut self, request: &Request<'_>) -> Option<Block>;
}

impl<P: Placement, B: Backend, C: Budgeting> PoolInternals for Pool<P, B, C> {
    #[inline(always)]
    fn try_alloc(&mut self, request: &Request<'_>) -> Option<Block> {
        self.alloc_fast(request)
    }
}

/// Gives all memory back, first waiting for any work whose marks can't go with it.
pub(crate) fn dismantle(placement: &mut impl Placement, supply: &mut dyn Supply) {
    if let Some(streams) = supply.backend().streams() {
        let (mut work, mut live) = (Some(Mark::IDLE), false);
        placement.walk_blocks(&mut |block, _| match block.state {
            BlockState::Free { mark } => work = work.and_then(|work| work.join(mark)),
            BlockState::Live { .. } => live = true,
        });
        let passes_on = keeps_marks(supply.backend()) && !live;
        // A ruined device runs nothing more. After any other failure the work may yet run.
        if !work.is_some_and(|work| work.is_idle() || passes_on)
            && streams.sync_device().is_err_and(|error| !error.is_ruin())
        {
            return;
        }
    }
    placement.release_all(supply);
}

#[cfg(test)]
#[cfg(not(loom))]
mod corruption;
