//! Recordings, which the `stowmem` command replays and draws.

use crate::args::{path_of, required};
use crate::device::{device_of, stowmem_device};
use crate::process::process;
use crate::status::{Failure, STOWMEM_SYSTEM, STOWMEM_UNSUPPORTED, guard, stowmem_status};
use std::ffi::c_char;
use stowmem::Recording;

/// # Safety
/// `path` is null or a C string.
pub(crate) unsafe fn recording_of(
    path: *const c_char,
    latest: usize,
) -> Result<Option<Recording>, Failure> {
    // SAFETY: the caller's promise.
    let path = unsafe { path_of(path) };
    path.map_or(Ok(()), |path| process().claim_recording(path))?;
    Ok(match (path, latest) {
        (None, 0) => None,
        (None, _) => Some(Recording::latest(latest)),
        (Some(path), 0) => Some(Recording::to_file(path)),
        (Some(path), _) => Some(Recording::dump_on_failure(latest, path)),
    })
}

/// Replaces the file at `path` with the events that `log_latest` has kept.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_device_write_recording(
    device: Option<&stowmem_device>,
    path: *const c_char,
) -> stowmem_status {
    guard(|| {
        // SAFETY: A3.
        let path = required(unsafe { path_of(path) }, "the path")?;
        process().refuse_inherited_recording(path)?;
        // Made first, so that a refusal leaves the file as it was. Writing to memory can't fail.
        let mut log = Vec::new();
        device_of(device)?.write_recording(&mut log).map_err(|_| {
            Failure::new(
                STOWMEM_UNSUPPORTED,
                "the device keeps no events: set log_latest",
            )
        })?;
        std::fs::write(path, log)
            .map_err(|error| Failure::new(STOWMEM_SYSTEM, format!("{}: {error}", path.display())))
    })
}

/// Says whether everything recorded so far reached its file. A failed write never fails an allocation.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_device_check_recording(
    device: Option<&stowmem_device>,
) -> stowmem_status {
    guard(|| {
        device_of(device)?.check_recording().map_err(|error| {
            Failure::new(
                STOWMEM_SYSTEM,
                format!("the recording could not be written: {error}"),
            )
        })
    })
}
