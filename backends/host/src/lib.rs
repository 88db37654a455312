//! The host as a stowmem device.
//!
//! [`Host`] gives out `mmap` memory that is committed when it is touched and goes
//! back to the system when it is released. Its streams are worker threads.
//!
//! ```
//! use stowmem_core::{Backend, MIB, backend::HostAccess};
//! use stowmem_host::Host;
//!
//! let host = Host::builder().capacity(64 * MIB).build()?;
//! let region = host.acquire(MIB.into())?;
//! // SAFETY: the region is ours, and is not used after its release.
//! unsafe {
//!     host.pointer(region.address).write(7);
//!     host.release(region)?;
//! }
//! # Ok::<(), stowmem_core::Error>(())
//! ```

mod extents;
mod host;
mod memory;
mod os;
mod queue;
mod streams;

pub use host::{Host, HostBuilder};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// No user code that can unwind runs under our locks, so poison means nothing.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
