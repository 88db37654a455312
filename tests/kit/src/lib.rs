//! Checks for your own stowmem backend or stack of pools.
//!
//! [`contract`] tests that a backend keeps the promises of its traits.
//! [`model`] tests a pool against an independent model.
//! [`check_backend`] does both for a backend.

mod backend;
pub mod contract;
mod failure;
pub mod model;

pub use backend::{check_backend, fuzz_backend};
pub use failure::Failure;

use stowmem_core::Error;

/// Whether a backend refused an alignment that it may refuse. A heap asks for 256 by itself.
fn is_past_largest_alignment(error: Error) -> bool {
    matches!(error, Error::BadAlignment { align } if align > 256 && align.is_power_of_two())
}
