//! stowmem from C. `include/stowmem.h` is generated from this crate, by `generate-header.sh`.
//!
//! A1. No panic leaves an exported function: each body runs under `status::catch`.
//! A2. A call that fails changes nothing, and sets the thread's last error.
//! A3. Every pointer is null or valid, as the header's opening comment says. Null is
//!     refused unless the function gives it a meaning.
//! A4. A struct starts with its size and only grows at its end, with no padding. A field
//!     of 0 means the default, so that old callers and new libraries agree, and the reverse.
//! A5. Devices, streams and budgets are boxes, reached only through `device_of`, `stream_of`
//!     and `budget_of`. Every other handle is checked, as `handle.rs` says.

#![allow(non_camel_case_types, reason = "the names are C's")]
#![allow(clippy::missing_safety_doc, reason = "A3 is the one rule for all")]

mod args;
mod backend;
mod budget;
mod buffer;
mod callback;
mod conf;
mod device;
#[doc(hidden)]
pub mod embedding;
mod event;
mod graph;
mod handle;
mod malloc_family;
mod memory;
mod plan;
mod plugin;
mod process;
mod record;
mod scratch;
mod shortage;
mod sparse;
mod spill;
mod stats;
mod status;
mod stream;
mod trusted;
mod version;
mod vulkan;
mod waiting;
mod work;

#[doc(hidden)]
pub use conf::open_with_conf;
