//! Offsets for buffers whose sizes and lifetimes are known ahead of time.
//!
//! [`greedy`] needs no heap. With the `alloc` feature, a `Planner` searches for the best plan and
//! `check` verifies any. An [`Arena`] binds a plan to memory.
//!
//! P1. Two buffers never have the same byte of a bank in use at the same moment.
//! P2. Every buffer lies whole in a bank that it allows, aligned, and at its fixed offset.
//! P3. A problem and a number of steps give the same plan on every machine.
//! P4. What is called proved is true of every possible plan.

mod arena;
mod buffer;
#[cfg(feature = "alloc")]
mod check;
mod error;
mod greedy;
mod slot;
#[cfg(feature = "alloc")]
mod solve;

pub use arena::{Arena, Memory};
pub use buffer::{Buffer, Gap, Stretch};
#[cfg(feature = "alloc")]
pub use check::check;
pub use error::{Fault, Misfit, PlanError};
pub use greedy::greedy;
pub use slot::{Slot, Summary, request};
#[cfg(feature = "alloc")]
pub use solve::{Plan, Planner, Status};

/// The capacities of a problem with one bank, of any size.
pub const UNBOUNDED: &[u64] = &[u64::MAX];
/// The most banks that a problem can have.
pub const MAX_BANKS: usize = 32;
/// The most buffers and gaps, so that 32 bits can index whatever is made of them.
const MAX_BUFFERS: usize = 1 << 28;
