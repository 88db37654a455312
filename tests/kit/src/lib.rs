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
