//! What the tiers below have had no room for. Each refusal takes a survey of them, so nothing as long is tried after one.

use super::tiers::SpillOwner;
use std::sync::Arc;

/// Owners, each with a length from which its buffers are refused.
#[derive(Default)]
pub(super) struct Refusals(Vec<(SpillOwner, u64)>);

impl Refusals {
    pub fn add(&mut self, owner: &SpillOwner, len: u64) {
        self.0.push((owner.clone(), len));
    }

    pub fn cover(&self, owner: &SpillOwner, len: u64) -> bool {
        (self.0.iter()).any(|it| Arc::ptr_eq(&it.0.0, &owner.0) && it.1 <= len)
    }
}
