//! Checks for your own stowmem backend or stack of pools.
//!
//! [`contract`] tests that a backend keeps the promises of its traits.
//! [`model`] tests a pool against an independent model.

pub mod contract;
pub mod model;
