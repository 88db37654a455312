//! The devices under PyTorch, whose settings are those of `STOWMEM_CONF`.

use crate::device::{Device, Place};
use crate::error::{Failure, Result};
use crate::heap::address_or_null;
use crate::{lock, tagged::thread_tag};
use pyo3::prelude::*;
use std::collections::btree_map::{BTreeMap, Entry};
use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use stowmem_capi_rlib::embedding::{self, Settings};

/// The devices of `stowmem_malloc`, which PyTorch's shim allocates from.
static CUDA_DEVICES: Mutex<BTreeMap<u8, Device>> = Mutex::new(BTreeMap::new());
static CUDA_POISONS: AtomicBool = AtomicBool::new(false);

fn poisons(settings: &Settings) -> bool {
    settings.contains(&("poison".into(), "true".into()))
}

#[pyfunction]
pub fn open_host(settings: Settings) -> Result<Device> {
    Device::of(Place::Host, poisons(&settings), move |_| {
        embedding::open(&settings).map_err(Failure::Invalid)
    })
}

#[pyfunction]
pub fn configure_cuda(settings: Settings) -> Result<()> {
    CUDA_POISONS.store(poisons(&settings), Ordering::Relaxed);
    embedding::configure_plugin(settings).map_err(Failure::Invalid)
}

fn shared_cuda_device(ordinal: u8) -> Result<Device> {
    let open = move |_| embedding::plugin_device(ordinal.into()).map_err(Failure::Invalid);
    Ok(match lock(&CUDA_DEVICES).entry(ordinal) {
        Entry::Occupied(entry) => entry.get().clone(),
        Entry::Vacant(entry) => {
            let poisons = CUDA_POISONS.load(Ordering::Relaxed);
            let device = Device::of(Place::Cuda(ordinal), poisons, open)?;
            entry.insert(device).clone()
        }
    })
}

#[pyfunction]
pub fn cuda_device(py: Python<'_>, ordinal: u8) -> Result<Device> {
    py.detach(|| shared_cuda_device(ordinal))
}

/// With [`stowmem_tagged_free`], the pluggable allocator behind the `MemPool` of a tag.
#[unsafe(no_mangle)]
extern "C" fn stowmem_tagged_malloc(bytes: u64, ordinal: c_int, _stream: u64) -> u64 {
    let alloc = || {
        let tag = thread_tag().ok_or_else(|| Failure::invalid("this thread has no tag"))?;
        shared_cuda_device(ordinal as u8)?
            .slabs()?
            .alloc(tag, bytes)
    };
    address_or_null(alloc())
}

#[unsafe(no_mangle)]
extern "C" fn stowmem_tagged_free(address: u64, _bytes: u64, ordinal: c_int, _stream: u64) {
    let free = || {
        let device = shared_cuda_device(ordinal as u8)?;
        // PyTorch counts on this wait, which `cudaFree` makes. If it fails, the memory stays taken.
        device.get()?.synchronize()?;
        device.slabs().map(|slabs| slabs.free(address))
    };
    let _ = free();
}
