//! What the Python package needs, which links this source as a Rust library so that it and
//! PyTorch's shim share their devices. None of it is stable, and C sees none of it.

use crate::conf::Conf;
use crate::status::{Failure, STOWMEM_OUT_OF_MEMORY, stowmem_clear_error, stowmem_last_error};
use std::ffi::CStr;
use std::sync::atomic::{AtomicPtr, Ordering};
use stowmem::Device;

/// The keys and values of `STOWMEM_CONF`.
pub type Settings = Vec<(String, String)>;

/// Stored with release, and loaded with acquire. A lock could be left held by a fork.
static PLUGIN_SETTINGS: AtomicPtr<Settings> = AtomicPtr::new(std::ptr::null_mut());

pub(crate) fn plugin_conf() -> Result<Conf, Failure> {
    // SAFETY: it is null, or a box that is never freed.
    let settings = unsafe { PLUGIN_SETTINGS.load(Ordering::Acquire).as_ref() };
    settings.map_or_else(Conf::from_environment, |pairs| Conf::from_pairs(pairs))
}

/// Gives the devices of `stowmem_malloc` that are yet to be opened these settings, in place of the environment's.
pub fn configure_plugin(settings: Settings) -> Result<(), String> {
    Conf::from_pairs(&settings).map_err(Failure::into_message)?;
    PLUGIN_SETTINGS.store(Box::leak(Box::new(settings)), Ordering::Release);
    Ok(())
}

/// One of the devices of `stowmem_malloc`.
pub fn plugin_device(ordinal: i32) -> Result<Device, String> {
    let handle = crate::plugin::device(ordinal).map_err(Failure::into_message)?;
    Ok(handle.device.clone())
}

/// Opens a device of its own.
pub fn open(settings: &Settings) -> Result<Device, String> {
    let handle = Conf::from_pairs(settings).and_then(|conf| conf.open(0));
    Ok(handle.map_err(Failure::into_message)?.device)
}

/// Makes `why` this thread's `stowmem_last_error`.
pub fn report_refusal(why: String) {
    Failure::new(STOWMEM_OUT_OF_MEMORY, why).report();
}

/// Gives this thread's `stowmem_last_error`, and clears it.
pub fn take_last_error() -> Option<String> {
    // SAFETY: the message is valid until it is cleared.
    let why = unsafe { CStr::from_ptr(stowmem_last_error()) };
    let why = (!why.is_empty()).then(|| why.to_string_lossy().into_owned());
    stowmem_clear_error();
    why
}
