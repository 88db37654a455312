//! What only stowmem's own crates need. **None of it is stable:** any release may
//! change it, so those crates depend on one exact version of this one.

pub use crate::bare::Bare;
#[cfg(feature = "alloc")]
pub use crate::budget::Account;
pub use crate::pool::LentChunk;

/// Settings of the heap's policy.
pub trait HeapTuning {
    /// Keeps blocks under this size apart from larger ones.
    #[must_use]
    fn small_below(self, bytes: u64) -> Self;
}
