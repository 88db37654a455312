//! A budget's state, and every change to it.
//!
//! L1. A change holds the locks of a budget and all its ancestors, taken child
//!     first, so it happens to all of them at one moment or to none.
//! L2. A charge is checked at every level before it is added at any.
//! L3. A budget's use includes that of its children. An account counts there as
//!     its use or its prepaid bytes, whichever is more.
//! L4. Pending bytes are in use, but count towards no peak until they are settled.

use super::{Budget, BudgetStats, Limit};
use crate::sync::{Guarded, const_unless_loom};
use crate::{Block, Error, Lock, Name, Spin};

/// The place where a [`Budget`] lives when there is no global allocator.
///
/// ```
/// use stowmem_core::{BudgetCell, Limit, name};
/// static NPU: BudgetCell = BudgetCell::new(name!("npu"), Limit::Bytes(4096));
/// static AUDIO: BudgetCell = BudgetCell::within(&NPU, name!("audio"), Limit::Unlimited);
///
/// let reservation = AUDIO.budget().reserve(1024)?;
/// assert_eq!(NPU.budget().used_bytes(), reservation.bytes());
/// # Ok::<(), stowmem_core::Error>(())
/// ```
pub struct BudgetCell<'a, L: Lock = Spin> {
    pub(super) name: Name,
    pub(super) parent: Option<Budget<'a, L>>,
    pub(super) state: Guarded<L, State>,
}

pub(super) struct State {
    pub limit: Limit,
    pub used: u64,
    /// Kept for waiters: what they have claimed, or [`State::ALL`] while one is queued here.
    pub withheld: u64,
    /// What the parent was charged in advance, if this is an account.
    pub prepaid: u64,
    pending: u64,
    peak: u64,
    refusals: u64,
    #[cfg(feature = "alloc")]
    pub queue: super::queue::Queue,
    #[cfg(feature = "alloc")]
    pub holders: alloc::vec::Vec<alloc::sync::Weak<dyn super::Holder>>,
}

impl State {
    pub const ALL: u64 = u64::MAX;

    #[inline]
    pub fn headroom(&self) -> u64 {
        (self.limit.or_max().saturating_sub(self.used)).saturating_sub(self.withheld)
    }

    /// What can be charged with no more asked of the parent.
    #[inline]
    pub fn undrawn(&self) -> u64 {
        self.prepaid.saturating_sub(self.used)
    }

    #[inline]
    fn settled(&self) -> u64 {
        self.used.saturating_sub(self.pending)
    }

    #[inline]
    pub fn note_peak(&mut self) {
        self.peak = self.peak.max(self.settled());
    }

    pub fn reset_peak(&mut self) {
        self.peak = self.settled();
    }

    pub fn stats(&self) -> BudgetStats {
        BudgetStats {
            limit: self.limit,
            used_bytes: self.used,
            peak_bytes: self.peak,
            refusals: self.refusals,
        }
    }
}

impl<'a, L: Lock> BudgetCell<'a, L> {
    const_unless_loom! {
        /// A budget with no parent.
        pub fn new(name: Name, limit: Limit) -> Self {
            Self::under(None, name, limit)
        }
    }

    const_unless_loom! {
        /// A budget whose charges also count against `parent`.
        pub fn within(parent: &'a Self, name: Name, limit: Limit) -> Self {
            Self::under(Some(parent.budget()), name, limit)
        }
    }

    const_unless_loom! {
        pub(super) fn under(parent: Option<Budget<'a, L>>, name: Name, limit: Limit) -> Self {
            let state = State {
                limit,
                used: 0,
                withheld: 0,
                prepaid: 0,
                pending: 0,
                peak: 0,
                refusals: 0,
                #[cfg(feature = "alloc")]
                queue: super::queue::Queue::EMPTY,
                #[cfg(feature = "alloc")]
                holders: alloc::vec::Vec::new(),
            };
            Self { name, parent, state: Guarded::new(state) }
        }
    }

    /// The budget that lives here.
    pub const fn budget(&'a self) -> Budget<'a, L> {
        Budget(super::Link::Borrowed(self))
    }

    /// This budget, then its ancestors.
    pub(super) fn lineage(&self) -> impl Iterator<Item = &Self> {
        core::iter::successors(Some(self), |cell| cell.parent.as_ref().map(Budget::cell))
    }

    /// If `bytes` fit, runs `serve` under the locks, and charges them only if it succeeds.
    #[inline(always)]
    pub(crate) fn charge_if(
        &self,
        bytes: u64,
        serve: impl FnOnce() -> Option<Block>,
    ) -> Option<Block> {
        self.state.with(
            #[inline(always)]
            move |state| {
                if bytes > state.headroom() {
                    return None;
                }
                let served = match &self.parent {
                    None => serve()?,
                    Some(parent) => {
                        let above = bytes.saturating_sub(state.undrawn());
                        out_of_line(move || parent.cell().charge_if(above, serve))?.rebuilt()
                    }
                };
                state.used += bytes;
                state.note_peak();
                Some(served)
            },
        )
    }

    pub(crate) fn charge(&self, bytes: u64) -> Result<(), Error> {
        self.admit(bytes, &State::note_peak)
    }

    /// As [`BudgetCell::charge`], and again each time that holders have made room.
    pub(super) fn charge_reclaiming(&self, bytes: u64) -> Result<(), Error> {
        loop {
            match self.charge(bytes) {
                Err(refusal) if self.relieve(&refusal) => {}
                outcome => return outcome,
            }
        }
    }

    /// Charges for a call that may yet fail. [`BudgetCell::settle`] must follow.
    pub(crate) fn charge_pending(&self, bytes: u64) -> Result<(), Error> {
        self.admit(bytes, &|state| state.pending += bytes)
    }

    /// Charges past any limit and any waiter.
    pub(super) fn force(&self, bytes: u64) -> Result<(), Error> {
        self.state.with(|state| {
            // Half the range is left, so that claims can never overflow it.
            let used = state.used.checked_add(bytes);
            let used = used.filter(|&used| used <= u64::MAX / 2);
            let used = used.ok_or(Error::SizeOverflow {
                requested_bytes: bytes,
            })?;
            if let Some(parent) = &self.parent {
                parent.cell().force(bytes.saturating_sub(state.undrawn()))?;
            }
            state.used = used;
            state.note_peak();
            Ok(())
        })
    }

    /// Keeps or refunds a pending charge.
    pub(crate) fn settle(&self, bytes: u64, keep: bool) {
        if self.give_back(if keep { 0 } else { bytes }, bytes) {
            self.serve();
        }
    }

    #[inline(always)]
    pub(crate) fn refund(&self, bytes: u64) {
        if self.give_back(bytes, 0) {
            self.serve();
        }
    }

    /// Lowers the use and the pending bytes. Says whether anyone waits, here or above.
    #[inline(always)]
    pub(super) fn give_back(&self, bytes: u64, pending: u64) -> bool {
        self.state.with(
            #[inline(always)]
            move |state| self.lower(state, bytes, pending),
        )
    }

    /// As [`BudgetCell::give_back`], under this budget's lock.
    #[inline(always)]
    pub(super) fn lower(&self, state: &mut State, bytes: u64, pending: u64) -> bool {
        state.used -= bytes;
        if pending > 0 {
            state.pending -= pending;
            state.note_peak();
        }
        let waited_for_above = self.parent.as_ref().is_some_and(|parent| {
            let above = bytes.saturating_sub(state.undrawn());
            out_of_line(move || parent.cell().give_back(above, pending))
        });
        waited_for_above | (state.withheld == State::ALL)
    }

    /// Nobody can wait without an allocator.
    #[cfg(not(feature = "alloc"))]
    pub(super) fn serve(&self) {}

    /// Nor are there any holders.
    #[cfg(not(feature = "alloc"))]
    fn relieve(&self, _: &Error) -> bool {
        false
    }

    pub(super) fn headroom(&self) -> u64 {
        self.state.with(
            #[inline(always)]
            move |state| {
                let above = |parent: &Budget<'_, L>| parent.cell().headroom();
                let above = self.parent.as_ref().map_or(u64::MAX, above);
                state.headroom().min(above.saturating_add(state.undrawn()))
            },
        )
    }

    fn admit(&self, bytes: u64, then: &impl Fn(&mut State)) -> Result<(), Error> {
        self.state.with(|state| {
            if bytes > state.headroom() {
                // A limit that the request can never meet says more than one that is full now.
                let hopeless = |cell: &Self| {
                    cell.state.with(|above| {
                        let limit = above.limit.or_max();
                        (bytes > limit).then(|| cell.refuse(above, bytes, limit))
                    })
                };
                let limit = state.limit.or_max();
                let above = (bytes <= limit).then(|| self.lineage().skip(1).find_map(hopeless));
                return Err(above
                    .flatten()
                    .unwrap_or_else(|| self.refuse(state, bytes, limit)));
            }
            if let Some(parent) = &self.parent {
                parent
                    .cell()
                    .admit(bytes.saturating_sub(state.undrawn()), then)?;
            }
            state.used += bytes;
            then(state);
            Ok(())
        })
    }

    #[cold]
    pub(super) fn refuse(&self, state: &mut State, bytes: u64, limit_bytes: u64) -> Error {
        state.refusals += 1;
        let used_bytes = state.used;
        // What waiters get first is as good as used.
        #[cfg(feature = "alloc")]
        let used_bytes = used_bytes.saturating_add(state.queue.owed());
        Error::OverLimit {
            budget: self.name,
            requested_bytes: bytes,
            used_bytes,
            limit_bytes,
            idle_bytes: 0,
        }
    }
}

impl<L: Lock> core::fmt::Debug for BudgetCell<'_, L> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_tuple("BudgetCell").field(&self.name).finish()
    }
}

/// Breaks a recursion, so that its first level can be inlined.
#[inline(never)]
fn out_of_line<R>(call: impl FnOnce() -> R) -> R {
    call()
}
