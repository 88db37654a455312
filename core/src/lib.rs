//! The `no_std` core of stowmem, a device-memory allocator.
//!
//! A *placement* does arithmetic on addresses and never touches the memory. A
//! [`Backend`] gets and returns memory. A *pool* joins the two, and adds limits
//! and statistics. Most programs with threads and streams want the `stowmem`
//! crate, which is built on this one.

#![no_std]
#![deny(unsafe_code)]

#[cfg(feature = "alloc")]
extern crate alloc;

pub mod backend;
mod bare;
mod block;
mod buddy;
mod budget;
mod classes;
mod error;
mod heap;
#[doc(hidden)]
pub mod internal;
mod mark;
mod name;
mod owner;
mod placement;
pub mod plan;
mod pool;
mod request;
mod reuse;
mod router;
mod stack;
mod storage;
mod supply;
mod sync;

pub use backend::Backend;
pub use block::{Block, BlockInfo, BlockState, RawBlock};
pub use buddy::Buddy;
#[cfg(feature = "alloc")]
pub use budget::Waiting;
pub use budget::{Budget, BudgetCell, BudgetStats, Limit, Reservation};
pub use classes::SizeClasses;
pub use error::{BackendError, BackendErrorKind, Corruption, Error, Rejected};
pub use heap::{BareHeap, Heap};
pub use mark::{Mark, Progress, Timeline};
pub use name::Name;
pub use placement::Placement;
pub use pool::{
    Budgeting, Budgets, Counter, LockedPool, Pool, PoolStats, Reclaim, ScopedBlock, StatsScope,
    Survey, TagStats,
};
pub use request::Request;
pub use router::Router;
pub use stack::{Stack, StackStats};
#[cfg(feature = "alloc")]
pub use storage::Growing;
pub use storage::{Fixed, Storage};
pub use sync::{Lock, Spin, Unshared};

/// 1,024 bytes.
pub const KIB: u64 = 1 << 10;
/// 1,024 KiB.
pub const MIB: u64 = 1 << 20;
/// 1,024 MiB.
pub const GIB: u64 = 1 << 30;
