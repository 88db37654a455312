//! Other people's interfaces: bare addresses as C has them, Rust's collections, and cudarc.

#[cfg(feature = "allocator-api2")]
pub(crate) mod collections;
#[cfg(feature = "cudarc")]
pub mod cudarc;
pub mod internal;
mod raw;
