//! A heap's pool behind a lock that is let go for every call that gets, maps or gives back memory.
//!
//! It can also lend chunks whole, for the borrower to map at addresses of their own. A lent chunk
//! counts as held, requested and handed out, in the accounts, the budgets and its tag, but not as a block.

#![allow(unsafe_code, reason = "the borrower promises to have unmapped a chunk")]

use super::budgeting::{Charges, refund};
use super::{Budgeting, Identity, Pool};
use crate::backend::Chunk;
use crate::block::TagId;
use crate::heap::{HeapAccess, SlowPath, Turn};
use crate::placement::Freed;
use crate::supply::{BackendCalls, Supply};
use crate::{Backend, Block, Error, Heap, Mark, Progress, Rejected, Request, Storage};

type PoolOf<L> =
    Pool<Heap<<L as PoolLock>::Storage>, <L as PoolLock>::Backend, <L as PoolLock>::Budgets>;

/// A held lock on a pool. A pool that has no lock is one too, beside its progress.
#[allow(missing_docs, reason = "the types are the pool's own parameters")]
pub trait PoolLock {
    type Storage: Storage;
    type Backend: Backend;
    type Budgets: Budgeting;
    /// Whether others can use the pool during [`PoolLock::unlocked`]. Its storage must then grow.
    const IS_SHARED: bool;

    /// The pool.
    fn pool(&self) -> &PoolOf<Self>;

    /// The pool, and how far its timelines have come.
    fn parts(&mut self) -> (&mut PoolOf<Self>, &mut dyn Progress);

    /// Whether a heap of many holes may report a shortage without searching them all, since the caller can evict.
    fn may_hurry(&self) -> bool {
        false
    }

    /// Takes the right to call the backend.
    ///
    /// # Errors
    /// [`Error::WouldBlock`] with an idle mark, if that would take a wait.
    fn take_turn(&mut self, turn: Turn) -> Result<(), Error>;

    /// Lets go of the lock, runs `call` on the pool's backend, and takes the lock again.
    ///
    /// # Errors
    /// That of `call`.
    fn unlocked<T>(
        &mut self,
        call: impl FnOnce(&dyn Backend, &mut dyn Progress) -> Result<T, Error>,
    ) -> Result<T, Error>;
}

impl<S: Storage, B: Backend, C: Budgeting> PoolLock
    for (&mut Pool<Heap<S>, B, C>, &mut dyn Progress)
{
    type Storage = S;
    type Backend = B;
    type Budgets = C;
    const IS_SHARED: bool = false;

    fn pool(&self) -> &PoolOf<Self> {
        self.0
    }

    fn parts(&mut self) -> (&mut PoolOf<Self>, &mut dyn Progress) {
        (self.0, self.1)
    }

    fn take_turn(&mut self, _: Turn) -> Result<(), Error> {
        Ok(())
    }

    fn unlocked<T>(
        &mut self,
        call: impl FnOnce(&dyn Backend, &mut dyn Progress) -> Result<T, Error>,
    ) -> Result<T, Error> {
        call(&self.0.source.backend, self.1)
    }
}

impl<L: PoolLock> HeapAccess for &mut L {
    type Storage = L::Storage;
    const IS_SHARED: bool = L::IS_SHARED;

    fn view(&self) -> (&Heap<L::Storage>, &dyn Supply) {
        (&self.pool().placement, &self.pool().source)
    }

    fn parts(&mut self) -> (&mut Heap<L::Storage>, &mut dyn Supply, &mut dyn Progress) {
        let (pool, progress) = L::parts(self);
        (&mut pool.placement, &mut pool.source, progress)
    }

    fn take_turn(&mut self, turn: Turn) -> Result<(), Error> {
        L::take_turn(self, turn)
    }

    fn is_quiet(&self) -> bool {
        self.pool().source.accounts.callers_away == 0
    }

    fn call_backend<T>(
        &mut self,
        call: impl FnOnce(&dyn Backend, &mut dyn Progress) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let away = u32::from(L::IS_SHARED);
        L::parts(self).0.source.accounts.callers_away += away;
        let outcome = self.unlocked(call);
        L::parts(self).0.source.accounts.callers_away -= away;
        outcome
    }
}

/// Backing that is out of its pool: see [`SharedCalls::lend_chunk`].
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

/// The calls of a [`Pool`] that may reach its backend. Besides the errors that they name,
/// each can give that of [`PoolLock::take_turn`].
#[allow(
    clippy::missing_errors_doc,
    reason = "each method names the one that it follows"
)]
pub trait SharedCalls: PoolLock + Sized {
    /// As [`Pool::alloc_with`].
    fn alloc(&mut self, request: Request<'_>) -> Result<Block, Error> {
        let pool = self.parts().0;
        if let Some(block) = pool.alloc_fast(&request) {
            return Ok(block);
        }
        let size = pool.size_for(&request)?;
        pool.tags.prepare(request.tag_name())?;
        pool.charge_pending(size, size)?;
        let served = searching(self).alloc(&request, size, 0);
        let pool = self.parts().0;
        let block = pool.settle(size, served)?;
        let tag = pool.enter_tag(&request);
        pool.placement.retag(&block, tag);
        pool.note_out(request.size(), size, 1, tag);
        Ok(block)
    }

    /// As [`Pool::resize`].
    fn resize(&mut self, block: &mut Block, size: u64, mark: Mark) -> Result<(), Error> {
        let pool = self.pool();
        let (was, old_size) = (pool.placement.tenant_of(block)?, block.size);
        let new_size = pool.size_for(&Request::new(size))?;
        let charge = new_size.saturating_sub(old_size);
        pool.charge_pending(new_size, charge)?;
        let resized = SlowPath::new(&mut *self).resize(block, size, mark);
        let pool = self.parts().0;
        pool.settle(charge, resized)?;
        let old = (was.requested_bytes, old_size, 1);
        pool.note_change(old, (size, new_size, 1), was.tag);
        Ok(())
    }

    /// As [`Pool::trim_with`]. It adds the bytes given back to `sum`, even if it fails.
    fn trim(&mut self, target_bytes: u64, sum: &mut u64) -> Result<(), Error> {
        let mut slow_path = SlowPath::new(&mut *self);
        let trimmed = slow_path.trim(target_bytes);
        *sum += slow_path.given_back_bytes();
        self.parts().0.source.accounts.note_trimmed();
        trimmed
    }

    /// Gives idle memory back until `bytes` more can be held, so that a caller who needs several
    /// chunks learns of a shortage before taking any. If the live bytes alone leave no room,
    /// nothing is given back. It fails as [`Pool::alloc_with`] does.
    fn make_room(&mut self, bytes: u64) -> Result<(), Error> {
        let mut slow_path = searching(self);
        let capacity_bytes = slow_path.capacity_bytes();
        if bytes > capacity_bytes {
            return Err(Error::NeverFits {
                requested_bytes: bytes,
                capacity_bytes,
            });
        }
        if bytes > 0 {
            slow_path.ask_for_room()?;
        }
        let lacking = bytes.saturating_sub(slow_path.spare_bytes());
        if lacking == 0 {
            return Ok(());
        }
        if lacking <= slow_path.idle_bytes() {
            slow_path.trim(slow_path.held_bytes() - lacking)?;
            if bytes <= slow_path.spare_bytes() {
                return Ok(());
            }
            slow_path.refuse_if_waiting()?;
            slow_path.note_futile_search();
        }
        let full = Error::DeviceFull {
            requested_bytes: bytes,
            free_bytes: slow_path.spare_bytes(),
        };
        Err(self.pool().source.refusal(bytes).unwrap_or(full))
    }

    /// Takes one chunk of the request's size, rounded up to pages, and under its tag. Idle memory is
    /// given back to make room for it. It fails as [`Pool::alloc_with`] does, or for want of pages.
    fn lend_chunk(&mut self, request: Request<'_>) -> Result<LentChunk, Error> {
        let pool = self.parts().0;
        let pages = pool.source.backend.pages();
        let size = request.rounded_size(pages.ok_or(Error::Unsupported("pages"))?.page_size())?;
        pool.tags.prepare(request.tag_name())?;
        if size > SlowPath::new(&mut *self).spare_bytes() {
            self.make_room(size)?;
        }
        self.pool().charge_pending(size, size)?;
        let made = create_in_place_of_idle(self, size);
        let pool = self.parts().0;
        let chunk = pool.settle(size, made)?;
        let tag = pool.enter_tag(&request);
        pool.note_out(size, size, 0, tag);
        pool.source.accounts.lent[usize::from(tag != 0)] += size;
        let lender = pool.claim_identity();
        Ok(LentChunk { chunk, tag, lender })
    }

    /// Gives a lent chunk back to the backend, or fails with [`Error::ForeignHandle`] or the backend's error.
    ///
    /// # Safety
    /// It is mapped nowhere, and is not used again.
    #[allow(
        clippy::result_large_err,
        reason = "there may be no allocator to box it on"
    )]
    unsafe fn return_chunk(&mut self, lent: LentChunk) -> Result<(), Rejected<LentChunk>> {
        let outcome = if lent.lender == self.pool().identity {
            SlowPath::new(&mut *self).destroy_chunk(lent.chunk)
        } else {
            Err(Error::ForeignHandle)
        };
        if let Err(error) = outcome {
            return Err(Rejected::new(lent, error));
        }
        let (pool, size, tag) = (self.parts().0, lent.chunk.size, lent.tag);
        let freed = Freed {
            requested_bytes: size,
            tag,
        };
        pool.note_back(freed, size, 0);
        pool.source.accounts.lent[usize::from(tag != 0)] -= size;
        refund(pool.source.budgets.on_handed_out(), size);
        Ok(())
    }
}

impl<L: PoolLock> SharedCalls for L {}

fn searching<L: PoolLock>(lock: &mut L) -> SlowPath<&mut L> {
    let may_hurry = lock.may_hurry();
    let mut slow_path = SlowPath::new(lock);
    if may_hurry {
        slow_path.allow_haste();
    }
    slow_path
}

/// Others use the device too, so it can be full sooner than its capacity says.
fn create_in_place_of_idle(lock: &mut impl PoolLock, size: u64) -> Result<Chunk, Error> {
    loop {
        let full = match SlowPath::new(&mut *lock).create_chunk(size) {
            Err(full @ (Error::DeviceFull { .. } | Error::OutOfHandles { .. })) => full,
            outcome => return outcome,
        };
        let (held_bytes, mut given_back) = (lock.pool().source.held_bytes(), 0);
        lock.trim(held_bytes.saturating_sub(size), &mut given_back)?;
        if given_back == 0 {
            SlowPath::new(lock).refuse_if_waiting()?;
            return Err(full);
        }
    }
}

impl<S: Storage, B: Backend, C: Budgeting> Pool<Heap<S>, B, C> {
    /// Numbers the tag of a request that has been served. It was prepared once, but others may
    /// have changed the table since. If the host has no room left for it, the block goes untagged.
    fn enter_tag(&mut self, request: &Request<'_>) -> TagId {
        self.tags.prepare(request.tag_name()).map_or(0, |tagging| {
            self.tags.commit(tagging);
            tagging.id
        })
    }
}
