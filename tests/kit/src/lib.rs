//! Checks for your own stowmem backend or stack of pools.
//!
//! [`contract`] tests that a backend keeps the promises of its traits.

pub mod contract;
