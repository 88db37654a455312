//! The old path of the trace readers, for those who depend on this crate by git or by path.
//!
//! The package leaves this file out, so the published crate is a command and no library.

#![doc(hidden)]

pub use stowmem_trace as trace;
