//! The host as a stowmem device.
//!
//! [`Host`] gives out mapped memory that is committed when it is touched and goes
//! back to the system when it is released. Its streams are worker threads. Only on Linux
//! does it have pages.
//!
//! Three kinds of file stand below it: a [`SwapFile`] of a fixed length, a
//! [`SwapSpace`] that is allocated from, and a read-only [`WeightFile`].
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
mod streams;
mod swap;

pub use host::{Host, HostBuilder};
pub use swap::{
    Checksum, Extent, FileBytes, IoCall, SwapBuffer, SwapError, SwapErrorKind, SwapFile, SwapSpace,
    WeightFile,
};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// No user code that can unwind runs under our locks, so poison means nothing.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
