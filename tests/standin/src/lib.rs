//! A strict stand-in for the CUDA driver. It is not a GPU, and runs no kernels.
//!
//! The real CUDA backend loads it in place of `libcuda.so`. It has two devices with
//! real memory behind addresses that the host can't touch, streams that lag,
//! events, host functions, graphs and pinned memory. Every [`Rule`] that a caller
//! breaks is recorded, and fails the test or the program.
//!
//! Races and early frees are judged by what the caller has ordered or been told, not
//! by what happened to finish first, so the verdict doesn't depend on timing.
//!
//! ```no_run
//! // The whole body of a `#[test]`:
//! stowmem_standin::run(|standin| {
//!     standin.set_capacity(0, 64 << 20);
//!     // Open CUDA device 0 as usual, and use it.
//!     assert_eq!(standin.held_bytes(0), 0);
//! });
//! ```
//!
//! Other programs run on it through [`command`], or
//! `cargo run -p stowmem-standin -- PROGRAM [ARGUMENT]...`. For them,
//! `STANDIN_DEVICE_BYTES` and `STANDIN_LAG_US` replace the defaults of 1 GiB and 200 µs.

#![cfg(target_os = "linux")]

mod control;
mod driver;
mod launch;
mod rule;

pub use control::{Fault, Feature, Live, Stall, Standin};
pub use launch::{command, run};
pub use rule::{Rule, Violation};

/// The name that its devices give, so that they are never taken for GPUs.
pub const DEVICE_NAME: &str = "stand-in";
