//! Buffers that leave the device when it is short, and come back when they are pinned.
//!
//! X1. A buffer's contents are in at least one tier or in borrowed memory, unless they are still its
//!     origin's: zeros, or a range of a weight file. All its copies are equal.
//! X2. Only the holder of a buffer's `Claim` moves it, and a copy is released
//!     only after its successor is known good.
//! X3. A pinned buffer stays on the device.
//! X4. Locks are taken in this order: a buffer's state, the registry, then the
//!     rest of the device's. None is held across file I/O or a host wait.
//! X5. A claim that is `Moving` waits for no other. One that is `Seeking` waits only
//!     for those, or takes more claims in the registry's order. Neither calls the
//!     user's handler. So waits form no cycle.
//! X6. Giving up a copy waits for no stream and no disk, so any thread may drop a buffer.
//!
//! To make room, `evict` takes a `survey` of a few buffers from the `queues`. `policy` and
//! `forecast` say what each would cost, and `plan` picks those that lie well together.

mod borrowing;
mod buffer;
mod copies;
mod copy_streams;
mod entry;
mod evict;
mod extents;
#[cfg(feature = "files")]
mod file;
mod file_frees;
mod file_io;
mod forecast;
mod group;
mod moves;
mod pin;
mod plan;
mod policy;
mod prefetch;
mod queues;
mod refusals;
mod registry;
mod resident;
mod sleep;
mod sparse;
mod sparse_sleep;
mod stats;
mod survey;
mod tiers;

pub use buffer::Spillable;
pub use group::{PinSet, Pins};
pub use pin::{PinMut, PinRef};
pub use policy::Eviction;
pub use registry::Tier;
pub use sleep::Contents;
pub(crate) use sleep::Sleeper;
pub use sparse::{SparsePinMut, SparsePinRef, SpillableSparse};
pub use stats::{SpillStats, TierStats};
pub use tiers::SpillOwner;
pub(crate) use tiers::{SpillSettings, Tiers};
