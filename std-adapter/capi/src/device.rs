//! Devices and their settings.

use crate::args::{Growable, give, give_handle, known_flags, read, required};
use crate::budget::{limit_of, stowmem_budget};
use crate::record::recording_of;
use crate::status::{Failure, guard, stowmem_status};
use std::ffi::{c_char, c_int};
use stowmem::cuda::{Cuda, Source};
use stowmem::host::Host;
use stowmem::{Device, Error};

/// A CUDA device, with virtual memory if it has that.
pub const STOWMEM_BACKEND_CUDA: u32 = 0;
/// A CUDA device on `cuMemAlloc` alone, as CUDA IPC and some RDMA libraries need.
pub const STOWMEM_BACKEND_CUDA_PLAIN: u32 = 1;
/// A CUDA device on `cuMemAllocAsync`, to share the driver's pool with its other users.
pub const STOWMEM_BACKEND_CUDA_ASYNC: u32 = 2;
/// The host's memory.
pub const STOWMEM_BACKEND_HOST: u32 = 3;

/// Grow past the slack, rather than make one stream wait for another.
pub const STOWMEM_DEVICE_WAIT_ONLY_WHEN_FULL: u32 = 1;
/// A slack of 0, which `slack_percent` can't say. Leave that field unset.
pub const STOWMEM_DEVICE_NO_SLACK: u32 = 2;
/// For debugging: fill new memory with 0xff and freed memory with 0xfe, in stream order.
pub const STOWMEM_DEVICE_POISON: u32 = 4;

/// One backend's memory, and the streams that use it.
pub struct stowmem_device {
    pub(crate) device: Device,
    cuda: Option<Cuda>,
}

/// A device's settings. A field of 0 means the default.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct stowmem_device_options {
    /// Set this to `sizeof` the struct.
    pub size: usize,
    /// A `STOWMEM_BACKEND_` value.
    pub backend: u32,
    /// Which CUDA device.
    pub ordinal: c_int,
    /// `STOWMEM_DEVICE_` flags, joined with `|`.
    pub flags: u32,
    /// How far the memory held may pass the peak of live bytes before idle memory is moved.
    pub slack_percent: u32,
    /// The most bytes to hold from the backend. The default is no limit.
    pub limit_bytes: u64,
    /// Is charged for the bytes held from the backend. Devices may share it.
    pub held_within: *const stowmem_budget,
    /// Is charged for every allocation. A request's own budget must be nested in it.
    pub budget: *const stowmem_budget,
    /// The file to record every event in. With `log_latest`, it is written only when a
    /// request fails. With neither, `STOWMEM_LOG` and `STOWMEM_LOG_LATEST` decide.
    pub log_path: *const c_char,
    /// How many of the latest events to keep in memory.
    pub log_latest: usize,
}

// SAFETY: it is numbers and raw pointers in whole words, after its size.
unsafe impl Growable for stowmem_device_options {}

fn index_of(ordinal: c_int) -> Result<usize, Failure> {
    usize::try_from(ordinal).map_err(|_| Failure::invalid(format!("device {ordinal} is negative")))
}

impl stowmem_device {
    pub(crate) fn add_peer(&self, peer: c_int) -> Result<(), Failure> {
        let cuda = (self.cuda.as_ref()).ok_or(Error::Unsupported("peers of the host"))?;
        Ok(cuda.add_peer(index_of(peer)?)?)
    }
}

impl stowmem_device_options {
    fn cuda(&self, source: Option<Source>) -> Result<Cuda, Failure> {
        let mut cuda = Cuda::builder(index_of(self.ordinal)?);
        if let Some(source) = source {
            cuda = cuda.source(source);
        }
        Ok(cuda.open()?)
    }

    /// # Safety
    /// The pointers are null or valid.
    pub(crate) unsafe fn open(&self) -> Result<stowmem_device, Failure> {
        let known =
            STOWMEM_DEVICE_WAIT_ONLY_WHEN_FULL | STOWMEM_DEVICE_NO_SLACK | STOWMEM_DEVICE_POISON;
        known_flags(self.flags.into(), known.into())?;
        let has_no_slack = self.flags & STOWMEM_DEVICE_NO_SLACK != 0;
        if has_no_slack && self.slack_percent != 0 {
            return Err(Failure::invalid(
                "slack_percent is set beside STOWMEM_DEVICE_NO_SLACK",
            ));
        }
        let cuda = match self.backend {
            STOWMEM_BACKEND_CUDA => Some(self.cuda(None)?),
            STOWMEM_BACKEND_CUDA_PLAIN => Some(self.cuda(Some(Source::Plain))?),
            STOWMEM_BACKEND_CUDA_ASYNC => Some(self.cuda(Some(Source::Async))?),
            STOWMEM_BACKEND_HOST => None,
            other => return Err(Failure::invalid(format!("unknown backend {other}"))),
        };
        let mut builder = (cuda.clone())
            .map_or_else(|| Device::builder(Host::new()), Device::builder)
            .poison(self.flags & STOWMEM_DEVICE_POISON != 0)
            .wait_only_when_full(self.flags & STOWMEM_DEVICE_WAIT_ONLY_WHEN_FULL != 0);
        if self.limit_bytes != 0 {
            builder = builder.limit(limit_of(self.limit_bytes));
        }
        if self.slack_percent != 0 || has_no_slack {
            builder = builder.slack_percent(self.slack_percent);
        }
        // SAFETY: the caller's promise.
        let (held_within, budget) = unsafe { (self.held_within.as_ref(), self.budget.as_ref()) };
        if let Some(budget) = held_within {
            builder = builder.held_within(&budget.0);
        }
        if let Some(budget) = budget {
            builder = builder.budget(&budget.0);
        }
        // SAFETY: the caller's promise.
        if let Some(recording) = unsafe { recording_of(self.log_path, self.log_latest) } {
            builder = builder.record(recording);
        }
        Ok(stowmem_device {
            device: builder.build()?,
            cuda,
        })
    }
}

pub(crate) fn device_of(device: Option<&stowmem_device>) -> Result<&Device, Failure> {
    Ok(&required(device, "the device")?.device)
}

/// Opens a device of its own, apart from those of `stowmem_malloc`. Null options
/// mean CUDA device 0. It takes no memory until the first request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_device_open(
    options: *const stowmem_device_options,
    out: *mut *mut stowmem_device,
) -> stowmem_status {
    // SAFETY: A3.
    guard(|| unsafe { give_handle(out, || read(options)?.open()) })
}

/// Gives up the handle; it is refused while allocations are live. The memory goes
/// back to the backend once the device's streams are closed too. Null is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_device_close(device: *mut stowmem_device) -> stowmem_status {
    guard(|| {
        if device.is_null() || crate::plugin::owns(device) {
            return Ok(());
        }
        // SAFETY: by A3 it is an open handle, and no static one, so it came from a box.
        unsafe {
            match (*device).device.stats().buffers {
                0 => drop(Box::from_raw(device)),
                live => {
                    return Err(Failure::invalid(format!(
                        "{live} allocations are still live"
                    )));
                }
            }
        }
        Ok(())
    })
}

/// Lets kernels on CUDA device `peer` use this device's memory, live allocations too.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_device_add_peer(
    device: Option<&stowmem_device>,
    peer: c_int,
) -> stowmem_status {
    guard(|| required(device, "the device")?.add_peer(peer))
}

/// Changes the most bytes to hold from the backend. After lowering it, trim.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_device_set_limit(
    device: Option<&stowmem_device>,
    limit_bytes: u64,
) -> stowmem_status {
    guard(|| device_of(device).map(|device| device.held_budget().set_limit(limit_of(limit_bytes))))
}

/// Blocks until all work queued on the device has ended.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_device_synchronize(device: Option<&stowmem_device>) -> stowmem_status {
    guard(|| Ok(device_of(device)?.synchronize()?))
}

/// Gives idle memory back until at most `target_bytes` are held, or none is idle. If
/// it must, it waits for work on freed memory. `given_back_bytes` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_device_trim(
    device: Option<&stowmem_device>,
    target_bytes: u64,
    given_back_bytes: *mut u64,
) -> stowmem_status {
    let mut unwanted = 0;
    let out = if given_back_bytes.is_null() {
        &raw mut unwanted
    } else {
        given_back_bytes
    };
    // SAFETY: A3.
    guard(|| unsafe { give(out, || Ok(device_of(device)?.trim(target_bytes)?)) })
}
