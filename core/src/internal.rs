//! What only stowmem's own crates need. **None of it is stable:** any release may
//! change it, so those crates depend on one exact version of this one.

pub use crate::bare::Bare;
pub use crate::heap::Turn;
pub use crate::pool::{LentChunk, PoolInternals, PoolLock, SharedCalls, TagOf};
use crate::{Error, Name};
#[cfg(feature = "alloc")]
pub use crate::{
    budget::{Account, Appeal, BudgetId, BudgetInternals, Holder, excess_bytes},
    heap::nearby::{Nearby, Neighbours, Plot, handle_of},
};

/// Settings of the heap's policy.
pub trait HeapTuning {
    /// Keeps blocks under this size apart from larger ones.
    #[must_use]
    fn small_below(self, bytes: u64) -> Self;
}

/// Makes an [`Error::AllPinned`].
pub const fn all_pinned(budget: Name, requested_bytes: u64, pinned_bytes: u64) -> Error {
    Error::AllPinned {
        budget,
        requested_bytes,
        pinned_bytes,
    }
}

/// Makes an [`Error::SpillFull`].
pub const fn spill_full(what: &'static str, requested_bytes: u64) -> Error {
    Error::SpillFull {
        what,
        requested_bytes,
    }
}

/// Makes an [`Error::NotGiven`].
pub const fn not_given(address: u64, len: u64, written: bool) -> Error {
    Error::NotGiven {
        address,
        len,
        written,
    }
}
