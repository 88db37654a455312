//! The old path of the trace readers, for those who depend on this crate by git or by path, and
//! the command as a function, for the Python package.
//!
//! The package leaves this file out, so the published crate is a command and no library.

#![doc(hidden)]

pub use stowmem_trace as trace;

#[cfg(feature = "embedded")]
#[path = "main.rs"]
#[allow(dead_code, reason = "its `main` is the program's")]
mod program;
#[cfg(feature = "embedded")]
pub use command::main as run;
#[cfg(feature = "embedded")]
use program::*;
