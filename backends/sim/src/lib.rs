//! A simulated device for testing allocators and the runtimes above them.
//!
//! [`Sim`] has a capacity, pages, streams that lag, capture and injected faults,
//! and it records each [`Violation`] of the backend rules by its caller. It needs
//! only `alloc`, and starts no threads. With `--cfg loom` its lock is loom's, so
//! it must be built inside a model.
//!
//! ```
//! use stowmem_core::{Backend, MIB, backend::RawStream};
//! use stowmem_sim::{Rule, Sim};
//!
//! let sim = Sim::builder().capacity(64 * MIB).build()?;
//! let region = sim.acquire(MIB.into())?;
//! sim.work(RawStream::DEFAULT, region.address, region.size);
//! // SAFETY: the simulator tolerates this mistake, and reports it.
//! unsafe { sim.release(region)? };
//! assert_eq!(sim.violations()[0].rule, Rule::RemovedUnderWork);
//! # Ok::<(), stowmem_core::Error>(())
//! ```

#![no_std]

extern crate alloc;

mod builder;
mod calls;
mod capture;
mod contents;
mod control;
mod handles;
mod host_memory;
mod memory;
mod queues;
mod spans;
mod state;
mod traits;
mod violation;

pub use builder::SimBuilder;
pub use calls::{Call, Fault};
pub use control::{Outstanding, Sim};
pub use violation::{Rule, Violation};
