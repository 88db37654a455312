//! A device-memory allocator for people who write their own runtimes.
//!
//! A [`Device`] manages one backend's memory. Its [`Stream`]s hand out
//! [`Buffer`]s, which are freed in stream order when they are dropped.
//!
//! ```
//! use stowmem::{Device, MIB, host::Host};
//!
//! let device = Device::builder(Host::new()).limit(64 * MIB).build()?;
//! let stream = device.new_stream()?;
//!
//! let mut buffer = stream.alloc(4 * MIB)?;
//! stream.fill(&mut buffer, 7)?;
//! assert_eq!(buffer.as_slice::<u8>()?[0], 7);
//! # Ok::<(), stowmem::Error>(())
//! ```

// Locks are taken in this order: a device's parked buffers, a buffer's readers,
// the device's `central`, a stream's cache, a line's events. None that a fast
// path takes is held across a host wait or the user's handler.

mod address_map;
mod allocate;
mod buffer;
mod builder;
mod cache;
mod central;
#[cfg(feature = "allocator-api2")]
mod collections;
#[cfg(feature = "cudarc")]
pub mod cudarc;
mod deferred;
mod detour;
mod device;
mod event;
mod graph;
mod host_memory;
#[doc(hidden)]
pub mod internal;
mod line;
mod lines;
mod measure;
mod poison;
mod quick;
mod raw;
mod raw_table;
mod record;
mod request;
mod reshape;
mod shortage;
mod sparse;
mod spill;
mod staging;
mod stats;
mod stream;
mod subpool;
mod sync;
mod task;
mod transfer;
mod uses;
mod view;
mod waiting;
mod wakers;
mod workers;

pub use buffer::Buffer;
pub use builder::DeviceBuilder;
#[cfg(feature = "allocator-api2")]
pub use collections::HostAllocator;
pub use device::Device;
pub use event::Event;
pub use graph::{Graph, GraphPool, Launch};
pub use host_memory::Plain;
pub use measure::{ScopeStats, StatsScope};
pub use record::Recording;
pub use request::Request;
pub use shortage::Shortage;
pub use sparse::SparseBuffer;
pub use spill::{
    Contents, Eviction, PinMut, PinRef, PinSet, Pins, SpillOwner, SpillStats, Spillable, Tier,
    TierStats,
};
pub use stats::DeviceStats;
pub use stream::Stream;
pub use subpool::{ClassPool, ClassPoolBuilder, Piece, ScratchStack};
pub use sync::StdLock;
pub use view::{View, ViewMut};
pub use waiting::{Attachment, Wait};
pub use workers::Pending;

/// Placements, pools and the backend traits, for use without streams or `std`.
pub use stowmem_core as core;
pub use stowmem_core::backend::{self, EventKind, RawEvent, RawGraph, RawStream};
pub use stowmem_core::{
    Backend, BackendError, BackendErrorKind, BlockInfo, BlockState, BudgetStats, Corruption,
    Counter, Error, GIB, KIB, Limit, MIB, Name, PoolStats, Rejected, StackStats, TagStats,
};
/// The CUDA backend.
#[cfg(feature = "cuda")]
pub use stowmem_cuda as cuda;
/// The host backend and the swap file.
#[cfg(feature = "host")]
pub use stowmem_host as host;
/// The simulated backend, for tests.
#[cfg(feature = "sim")]
pub use stowmem_sim as sim;

/// A named limit on bytes that threads and devices can share. Its methods are
/// [the core's](stowmem_core::Budget).
pub type Budget = stowmem_core::Budget<'static, StdLock>;
/// A share of a [`Budget`], held until it is dropped. Its methods are
/// [the core's](stowmem_core::Reservation).
pub type Reservation = stowmem_core::Reservation<'static, StdLock>;
/// The future of [`Budget::reserve_async`](stowmem_core::Budget::reserve_async).
pub type Waiting = stowmem_core::Waiting<'static, StdLock>;
