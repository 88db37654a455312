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

#![allow(
    clippy::missing_const_for_thread_local,
    reason = "loom takes no const block"
)]

// The modules are layers, lowest first, and each uses only those before it: CI compiles them so.
//
// Locks are taken in this order: a device's parked buffers, a buffer's readers, the device's own
// lock, a stream's cache, a timeline's events. None that a fast path takes is held across a host
// wait, the user's handler, or a backend call that gets, maps or gives back memory.

#[macro_use]
mod sys;
pub use sys::{Pending, StdLock};
mod timeline;

mod record;
pub use record::Recording;
mod pool;
pub use pool::{DeviceStats, ScopeStats};
mod device;
pub use device::{
    Buffer, CaptureNotice, Device, Event, Plain, Request, Shortage, StatsScope, Stream, View,
    ViewMut,
};
mod work;
pub use work::Array;

mod sparse;
pub use sparse::SparseBuffer;
mod spill;
pub use spill::{
    Contents, Eviction, PinMut, PinRef, PinSet, Pins, SparsePinMut, SparsePinRef, SpillOwner,
    SpillStats, Spillable, SpillableSparse, Tier, TierStats,
};
mod graph;
pub use graph::{AnnouncedCapture, Graph, GraphPool, Launch};
mod subpool;
pub use subpool::{ClassPool, ClassPoolBuilder, Piece, ScratchStack};
mod waiting;
pub use waiting::{Attachment, Wait};
mod builder;
pub use builder::DeviceBuilder;
mod interop;
#[cfg(feature = "allocator-api2")]
pub use interop::collections::HostAllocator;
#[cfg(feature = "cudarc")]
pub use interop::cudarc;
#[doc(hidden)]
pub use interop::internal;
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
/// What spilling to files takes, with no host backend.
#[cfg(feature = "files")]
pub use stowmem_host::{SwapError, SwapErrorKind, SwapSpace, WeightFile};
/// The simulated backend, for tests.
#[cfg(feature = "sim")]
pub use stowmem_sim as sim;
/// The Vulkan backend.
#[cfg(feature = "vulkan")]
pub use stowmem_vulkan as vulkan;

/// A named limit on bytes that threads and devices can share. Its methods are
/// [the core's](stowmem_core::Budget).
pub type Budget = stowmem_core::Budget<'static, StdLock>;
/// A share of a [`Budget`], held until it is dropped. Its methods are
/// [the core's](stowmem_core::Reservation).
pub type Reservation = stowmem_core::Reservation<'static, StdLock>;
/// The future of [`Budget::reserve_async`](stowmem_core::Budget::reserve_async).
pub type Waiting = stowmem_core::Waiting<'static, StdLock>;
