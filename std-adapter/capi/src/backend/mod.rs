//! A backend that the caller wrote in C.

mod memory;
mod queues;
mod table;

pub(crate) use memory::CustomBackend;
pub(crate) use table::stowmem_backend;

use crate::args::array_mut;
use crate::status::{Failure, STOWMEM_BROKEN_CONTRACT, guard, stowmem_status};
use std::ffi::c_char;

/// Runs the contract suite on a backend that nobody else is using, from several threads too, and
/// then puts a heap on it and checks that against a model. The backend needs room for 1 MiB and
/// for sixteen granules or pages; one of up to 256 MiB is also filled. `destroy` is not called.
///
/// A broken promise is `STOWMEM_BROKEN_CONTRACT`, and the last error names it. On success `report`
/// gets a C string, cut to `capacity`, of what held and what was skipped. With 0 it may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_backend_check(
    backend: *const stowmem_backend,
    report: *mut c_char,
    capacity: usize,
) -> stowmem_status {
    guard(|| {
        // SAFETY: A3, which for `report` means `capacity` bytes.
        let report = unsafe { array_mut(report.cast::<u8>(), capacity, "the report") }?;
        report.fill(0);
        // SAFETY: A3. The functions are the caller's to vouch for.
        let backend = unsafe { CustomBackend::new(backend) }?;
        let held = stowmem_testkit::contract::check_shared(&backend)
            .and_then(|held| stowmem_testkit::check_backend(&backend).and(Ok(held)))
            .map_err(|broken| Failure::new(STOWMEM_BROKEN_CONTRACT, broken.to_string()))?
            .to_string();
        let len = held.len().min(capacity.saturating_sub(1));
        report[..len].copy_from_slice(&held.as_bytes()[..len]);
        Ok(())
    })
}
