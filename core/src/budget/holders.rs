//! Whoever has memory under a budget that it could give back: in practice, a device.
//!
//! A budget appeals to them when it refuses a reservation or is lowered under its use, and wakes
//! them while it holds up a waiter. No budget's lock is held when they are called.

use super::{Budget, BudgetCell};
use crate::{Error, Lock};
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::any::Any;
use core::task::Waker;

/// Tells a budget from all others, for as long as it lives.
pub type BudgetId = usize;

/// What a budget that is short asks of its holders.
#[derive(Clone, Debug)]
pub struct Appeal {
    /// How short it is.
    pub bytes: u64,
    /// The [path](BudgetInternals::path) of the budget that wants them; empty if none does.
    pub requester: Vec<BudgetId>,
    /// Whether fewer bytes are worth evicting for.
    pub takes_less: bool,
    /// Whether holders may wait for streams and disks.
    pub may_block: bool,
    /// Whether it is for bringing back what was spilled, which full tiers must not prevent.
    pub may_borrow: bool,
}

/// See the module. Each method that returns a `bool` says whether the budget is worth another look.
pub trait Holder: Any + Send + Sync {
    /// Gives back memory that nobody is using.
    fn give_idle(&self, appeal: &Appeal) -> bool;

    /// What it could evict. It may stop counting once that is enough.
    fn evictable_bytes(&self, appeal: &Appeal) -> u64;

    /// Evicts buffers.
    fn evict(&self, appeal: &Appeal) -> bool;

    /// To be woken when [`BudgetInternals::waiters_appeal`] may have changed.
    fn into_waker(self: Arc<Self>) -> Waker;
}

impl Appeal {
    fn new(bytes: u64, requester: Vec<BudgetId>) -> Self {
        Self {
            bytes,
            takes_less: requester.is_empty(),
            requester,
            may_block: true,
            may_borrow: false,
        }
    }

    /// Asks for idle memory, and failing that for evictions.
    pub fn put_to(&self, holders: &[Arc<dyn Holder>]) -> bool {
        holders.iter().any(|it| it.give_idle(self)) || self.evict_from(holders)
    }

    /// What `holders` could evict between them.
    pub fn evictable_from(&self, holders: &[Arc<dyn Holder>]) -> u64 {
        (holders.iter()).fold(0, |sum, it| it.evictable_bytes(self).saturating_add(sum))
    }

    /// Has one of `holders` evict, unless all of them together would fall short.
    pub fn evict_from(&self, holders: &[Arc<dyn Holder>]) -> bool {
        let is_shared = holders.len() > 1 && self.evictable_from(holders) >= self.bytes;
        let share = Self {
            takes_less: self.takes_less || is_shared,
            ..self.clone()
        };
        holders.iter().any(|it| it.evict(&share))
    }
}

/// What the `stowmem` crate needs of a [`Budget`], beyond its public methods.
pub trait BudgetInternals {
    /// Its identity.
    fn id(&self) -> BudgetId;

    /// The identities of its ancestors, from the root down, and then its own.
    fn path(&self) -> Vec<BudgetId>;

    /// Whether its parent is charged for more than it uses, so that a refund goes no further.
    fn is_prepaid(&self) -> bool;

    /// Lists a holder for as long as it lives.
    fn add_holder(&self, holder: Weak<dyn Holder>);

    /// Its own holders, and not those of its ancestors.
    fn holders(&self) -> Vec<Arc<dyn Holder>>;

    /// What the first in its line lacks.
    fn waiters_appeal(&self) -> Option<Appeal>;
}

impl<L: Lock> BudgetInternals for Budget<'_, L> {
    fn id(&self) -> BudgetId {
        self.cell().id()
    }

    fn path(&self) -> Vec<BudgetId> {
        self.cell().path()
    }

    fn is_prepaid(&self) -> bool {
        (self.cell().state).with(|state| state.prepaid > 0 && state.used <= state.prepaid)
    }

    fn add_holder(&self, holder: Weak<dyn Holder>) {
        self.cell().state.with(|state| {
            state.holders.retain(|it| it.strong_count() > 0);
            state.holders.push(holder);
        });
    }

    fn holders(&self) -> Vec<Arc<dyn Holder>> {
        self.cell().holders()
    }

    fn waiters_appeal(&self) -> Option<Appeal> {
        let (bytes, requester) = self.cell().state.with(|state| state.first_waiter())?;
        Some(Appeal::new(bytes, requester))
    }
}

impl<L: Lock> BudgetCell<'_, L> {
    fn id(&self) -> BudgetId {
        core::ptr::from_ref(self).addr()
    }

    pub(super) fn path(&self) -> Vec<BudgetId> {
        let mut path: Vec<_> = self.lineage().map(Self::id).collect();
        path.reverse();
        path
    }

    fn holders(&self) -> Vec<Arc<dyn Holder>> {
        (self.state).with(|state| state.holders.iter().filter_map(Weak::upgrade).collect())
    }

    /// Appeals to the holders of the budget that gave `refusal`, and says whether they made room.
    #[cold]
    pub(super) fn relieve(&self, refusal: &Error) -> bool {
        let Error::OverLimit {
            budget,
            limit_bytes,
            ..
        } = *refusal
        else {
            return false;
        };
        let has_refused = |cell: &&Self| {
            cell.name == budget && cell.state.with(|state| state.limit == limit_bytes.into())
        };
        let holders = self.lineage().filter(has_refused).map(Self::holders);
        let mut holders = holders.filter(|it| refusal.is_shortage() && !it.is_empty());
        holders.any(|it| Appeal::new(excess_bytes(refusal), self.path()).put_to(&it))
    }

    /// Has its holders give back what they can of its use beyond its limit.
    pub(super) fn shed_excess(&self) {
        let excess = || (self.state).with(|state| state.used.saturating_sub(state.limit.or_max()));
        while let bytes @ 1.. = excess()
            && Appeal::new(bytes, Vec::new()).put_to(&self.holders())
        {}
    }
}

/// The bytes by which a budget refused, beyond those that are idle; at least 1.
pub fn excess_bytes(refusal: &Error) -> u64 {
    let Error::OverLimit {
        requested_bytes,
        used_bytes,
        limit_bytes,
        idle_bytes,
        ..
    } = *refusal
    else {
        return 1;
    };
    let wanted = (used_bytes.saturating_sub(idle_bytes)).saturating_add(requested_bytes);
    wanted.saturating_sub(limit_bytes).max(1)
}
