//! A budget's state, and every change to it.
//!
//! L1. A change holds the locks of a budget and all its ancestors, taken child
//!     first, so it happens to all of them at one moment or to none.
//! L2. A charge is checked at every level before it is added at any.
//! L3. A budget's use includes that of its descendants.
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
    used: u64,
    pending: u64,
    peak: u64,
    refusals: u64,
}

impl State {
    #[inline]
    pub fn headroom(&self) -> u64 {
        self.limit.or_max().saturating_sub(self.used)
    }

    #[inline]
    fn note_peak(&mut self) {
        self.peak = self.peak.max(self.used - self.pending);
    }

    pub fn reset_peak(&mut self) {
        self.peak = self.used - self.pending;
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
            let state = State { limit, used: 0, pending: 0, peak: 0, refusals: 0 };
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
                        out_of_line(move || parent.cell().charge_if(bytes, serve))?.rebuilt()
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

    /// Charges for a call that may yet fail. [`BudgetCell::settle`] must follow.
    pub(crate) fn charge_pending(&self, bytes: u64) -> Result<(), Error> {
        self.admit(bytes, &|state| state.pending += bytes)
    }

    /// Keeps or refunds a pending charge.
    pub(crate) fn settle(&self, bytes: u64, keep: bool) {
        self.update(move |state| {
            state.pending -= bytes;
            state.used -= if keep { 0 } else { bytes };
            state.note_peak();
        });
    }

    #[inline(always)]
    pub(crate) fn refund(&self, bytes: u64) {
        self.update(move |state| state.used -= bytes);
    }

    #[inline(always)]
    fn update(&self, change: impl Fn(&mut State) + Copy) {
        self.state.with(
            #[inline(always)]
            move |state| {
                if let Some(parent) = &self.parent {
                    out_of_line(move || parent.cell().update(change));
                }
                change(state);
            },
        );
    }

    fn admit(&self, bytes: u64, then: &impl Fn(&mut State)) -> Result<(), Error> {
        self.state.with(|state| {
            if bytes > state.headroom() {
                // A limit that the request can never meet says more than one that is full now.
                let hopeless = |cell: &Self| {
                    cell.state.with(|above| {
                        (bytes > above.limit.or_max()).then(|| cell.refuse(above, bytes))
                    })
                };
                let above = (bytes <= state.limit.or_max())
                    .then(|| self.lineage().skip(1).find_map(hopeless));
                return Err(above.flatten().unwrap_or_else(|| self.refuse(state, bytes)));
            }
            if let Some(parent) = &self.parent {
                parent.cell().admit(bytes, then)?;
            }
            state.used += bytes;
            then(state);
            Ok(())
        })
    }

    #[cold]
    fn refuse(&self, state: &mut State, bytes: u64) -> Error {
        state.refusals += 1;
        Error::OverLimit {
            budget: self.name,
            requested_bytes: bytes,
            used_bytes: state.used,
            limit_bytes: state.limit.or_max(),
        }
    }
}

/// Breaks a recursion, so that its first level can be inlined.
#[inline(never)]
fn out_of_line<R>(call: impl FnOnce() -> R) -> R {
    call()
}
