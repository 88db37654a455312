//! Devices and their settings.

use crate::args::{Growable, give_handle, give_if_wanted, known_flags, path_of, read, required};
use crate::backend::{CustomBackend, stowmem_backend};
use crate::budget::{limit_of, optional_budget, stowmem_budget};
use crate::callback::refuse_in_handler;
use crate::process::{Birth, process};
use crate::record::recording_of;
use crate::shortage::HandlerSlot;
use crate::status::{Failure, guard, stowmem_status};
use crate::vulkan::{VulkanDriver, stowmem_vulkan_options};
use std::ffi::{c_char, c_int};
use std::sync::{Arc, OnceLock};
use stowmem::backend::HostAccess;
use stowmem::cuda::{Cuda, Source};
use stowmem::host::Host;
use stowmem::{Backend, Device, DeviceBuilder, Error};
use stowmem_vulkan::Vulkan;

/// A CUDA device, with virtual memory if it has that.
pub const STOWMEM_BACKEND_CUDA: u32 = 0;
/// A CUDA device on `cuMemAlloc` alone, as CUDA IPC and some RDMA libraries need.
pub const STOWMEM_BACKEND_CUDA_PLAIN: u32 = 1;
/// A CUDA device on `cuMemAllocAsync`, to share the driver's pool with its other users.
pub const STOWMEM_BACKEND_CUDA_ASYNC: u32 = 2;
/// The host's memory.
pub const STOWMEM_BACKEND_HOST: u32 = 3;
/// The backend of yours that `custom` points to.
pub const STOWMEM_BACKEND_CUSTOM: u32 = 4;
/// A Vulkan device, with the settings that `vulkan` points to.
pub const STOWMEM_BACKEND_VULKAN: u32 = 5;

/// Grow past the slack, rather than make one stream wait for another. That is the default.
pub const STOWMEM_DEVICE_WAIT_ONLY_WHEN_FULL: u32 = 1;
/// A slack of 0, which `slack_percent` can't say. Leave that field unset.
pub const STOWMEM_DEVICE_NO_SLACK: u32 = 2;
/// For debugging: fill new memory with 0xff and freed memory with 0xfe, in stream order.
pub const STOWMEM_DEVICE_POISON: u32 = 4;

/// Ask the driver nothing about borrowed streams. You promise that each lives until the memory
/// that it allocated has been freed and the work on that has ended, and that you announce
/// captures with `stowmem_device_announce_capture`.
pub const STOWMEM_DEVICE_TRUST_STREAMS: u32 = 8;
/// Past the slack, make one stream wait for another's freed memory rather than grow.
pub const STOWMEM_DEVICE_WAIT_TO_SAVE_MEMORY: u32 = 16;

/// One backend's memory, and the streams that use it.
pub struct stowmem_device {
    pub(crate) device: Device,
    /// A device's pool of host memory has none.
    pub(crate) handler: Option<HandlerSlot>,
    /// Whether it is one of those behind `stowmem_malloc`, which are never closed.
    pub(crate) is_plugin: bool,
    /// The device's pool of host memory, once it is opened. The device's handle and each of the
    /// pool's share it, and any one of them keeps that memory valid.
    host_pool: Arc<OnceLock<Device>>,
    birth: Birth,
    pub(crate) driver: Driver,
}

/// What a device was opened on.
#[derive(Clone)]
pub(crate) enum Driver {
    Cuda(Cuda),
    Host,
    Custom(Arc<CustomBackend>),
    Vulkan(VulkanDriver),
    /// Another device's host memory, or a graph pool's.
    Pool,
}

impl Driver {
    pub fn is_host(&self) -> bool {
        matches!(self, Self::Host)
    }

    /// Whether the host can write the memory that its streams queue work on. A pool queues none.
    pub fn has_coherent_memory(&self) -> bool {
        let access = match self {
            Self::Host => return true,
            Self::Custom(custom) => custom.host_access(),
            Self::Vulkan(driver) => driver.backend.host_access(),
            Self::Cuda(_) | Self::Pool => None,
        };
        access.is_some_and(HostAccess::is_coherent)
    }

    pub fn vulkan(&self) -> Option<&Vulkan> {
        match self {
            Self::Vulkan(driver) => Some(&driver.backend),
            _ => None,
        }
    }
}

/// A device's settings. A field of 0 means the default.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct stowmem_device_options {
    /// Set this to `sizeof` the struct.
    pub size: usize,
    /// A `STOWMEM_BACKEND_` value.
    pub backend: u32,
    /// Which CUDA or Vulkan device. Vulkan's discrete GPUs come first.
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
    /// The most host memory, pinned on CUDA, that spillable buffers may move to, or
    /// `STOWMEM_UNLIMITED`. The default is none.
    pub spill_to_host_bytes: u64,
    /// A folder for a private scratch file, which they move to when that has no room.
    pub spill_to_dir: *const c_char,
    /// The most bytes in that file. The default is no limit.
    pub spill_file_limit_bytes: u64,
    /// For `STOWMEM_BACKEND_CUSTOM`. If the device fails to open, `destroy` is not called.
    pub custom: *const stowmem_backend,
    /// For `STOWMEM_BACKEND_VULKAN`. Null means the defaults.
    pub vulkan: *const stowmem_vulkan_options,
    /// The bytes of a CUDA device to leave free, for cuBLAS, NCCL and the like.
    pub headroom_bytes: u64,
}

// SAFETY: it is numbers and raw pointers in whole words, after its size.
unsafe impl Growable for stowmem_device_options {}

fn index_of(ordinal: c_int) -> Result<usize, Failure> {
    usize::try_from(ordinal).map_err(|_| Failure::invalid(format!("device {ordinal} is negative")))
}

impl stowmem_device {
    fn new(device: Device, driver: Driver, handler: Option<HandlerSlot>) -> Self {
        Self {
            device,
            handler,
            is_plugin: false,
            host_pool: Arc::default(),
            birth: Birth::now(),
            driver,
        }
    }

    /// The allocations that only this handle keeps valid.
    fn dependents(&self) -> u64 {
        let is_last = Arc::strong_count(&self.host_pool) == 1;
        let host_pool = self.host_pool.get().filter(|_| is_last);
        let own = (!matches!(self.driver, Driver::Pool)).then_some(&self.device);
        (own.iter().chain(&host_pool))
            .map(|it| it.stats().buffers)
            .sum()
    }

    pub(crate) fn add_peer(&self, peer: c_int) -> Result<(), Failure> {
        match &self.driver {
            Driver::Cuda(cuda) => Ok(cuda.add_peer(index_of(peer)?)?),
            _ => Err(Error::Unsupported("peers of any device but CUDA's").into()),
        }
    }
}

impl stowmem_device_options {
    fn cuda(&self, source: Option<Source>) -> Result<(DeviceBuilder, Driver), Failure> {
        process().claim_driver()?;
        let mut cuda = Cuda::builder(index_of(self.ordinal)?).headroom(self.headroom_bytes);
        if let Some(source) = source {
            cuda = cuda.source(source);
        }
        let cuda = cuda.open()?;
        Ok((Device::builder(cuda.clone()), Driver::Cuda(cuda)))
    }

    /// # Safety
    /// `custom` and `vulkan` are null or valid.
    unsafe fn open_backend(&self) -> Result<(DeviceBuilder, Driver), Failure> {
        match self.backend {
            _ if !self.vulkan.is_null() && self.backend != STOWMEM_BACKEND_VULKAN => Err(
                Failure::invalid("vulkan is set, but backend is not STOWMEM_BACKEND_VULKAN"),
            ),
            STOWMEM_BACKEND_HOST.. if self.headroom_bytes != 0 => Err(Failure::invalid(
                "headroom is set, but the backend is not CUDA",
            )),
            STOWMEM_BACKEND_CUSTOM => {
                // SAFETY: the caller's promise.
                let custom = Arc::new(unsafe { CustomBackend::new(self.custom) }?);
                Ok((Device::builder(custom.clone()), Driver::Custom(custom)))
            }
            _ if !self.custom.is_null() => Err(Failure::invalid(
                "custom is set, but backend is not STOWMEM_BACKEND_CUSTOM",
            )),
            STOWMEM_BACKEND_CUDA => self.cuda(None),
            STOWMEM_BACKEND_CUDA_PLAIN => self.cuda(Some(Source::Plain)),
            STOWMEM_BACKEND_CUDA_ASYNC => self.cuda(Some(Source::Async)),
            STOWMEM_BACKEND_VULKAN => {
                process().claim_driver()?;
                // SAFETY: the caller's promise.
                let driver = unsafe { VulkanDriver::open(self.vulkan, index_of(self.ordinal)?) }?;
                Ok((
                    Device::builder(driver.backend.clone()),
                    Driver::Vulkan(driver),
                ))
            }
            STOWMEM_BACKEND_HOST => Ok((Device::builder(Host::new()), Driver::Host)),
            other => Err(Failure::invalid(format!("unknown backend {other}"))),
        }
    }

    /// # Safety
    /// `spill_to_dir` is null or a C string.
    unsafe fn add_tiers(&self, mut builder: DeviceBuilder) -> Result<DeviceBuilder, Failure> {
        if self.spill_to_host_bytes != 0 {
            builder = builder.spill_to_host(limit_of(self.spill_to_host_bytes));
        }
        // SAFETY: the caller's promise.
        let dir = unsafe { path_of(self.spill_to_dir) };
        match (dir, self.spill_file_limit_bytes) {
            (None, 0) => Ok(builder),
            (None, _) => Err(Failure::invalid(
                "the scratch file has a limit, but spill_to_dir is not set",
            )),
            (Some(dir), 0) => Ok(builder.spill_to_dir(dir)),
            (Some(dir), bytes) => Ok(builder.spill_to_dir(dir).spill_file_limit(limit_of(bytes))),
        }
    }

    /// # Safety
    /// The pointers are null or valid.
    pub(crate) unsafe fn open(&self) -> Result<stowmem_device, Failure> {
        let known = STOWMEM_DEVICE_WAIT_ONLY_WHEN_FULL
            | STOWMEM_DEVICE_NO_SLACK
            | STOWMEM_DEVICE_POISON
            | STOWMEM_DEVICE_TRUST_STREAMS
            | STOWMEM_DEVICE_WAIT_TO_SAVE_MEMORY;
        known_flags(self.flags.into(), known.into())?;
        let waiting = STOWMEM_DEVICE_WAIT_ONLY_WHEN_FULL | STOWMEM_DEVICE_WAIT_TO_SAVE_MEMORY;
        if self.flags & waiting == waiting {
            return Err(Failure::invalid(
                "STOWMEM_DEVICE_WAIT_TO_SAVE_MEMORY is set beside STOWMEM_DEVICE_WAIT_ONLY_WHEN_FULL",
            ));
        }
        let has_no_slack = self.flags & STOWMEM_DEVICE_NO_SLACK != 0;
        if has_no_slack && self.slack_percent != 0 {
            return Err(Failure::invalid(
                "slack_percent is set beside STOWMEM_DEVICE_NO_SLACK",
            ));
        }
        // SAFETY: the caller's promise.
        let (builder, driver) = unsafe { self.open_backend() }?;
        let handler = HandlerSlot::default();
        let asked = handler.clone();
        // SAFETY: the caller's promise.
        let mut builder = unsafe { self.add_tiers(builder) }?
            .on_shortage(move |shortage| asked.ask(shortage))
            .poison(self.flags & STOWMEM_DEVICE_POISON != 0)
            .wait_only_when_full(self.flags & STOWMEM_DEVICE_WAIT_TO_SAVE_MEMORY == 0);
        if self.flags & STOWMEM_DEVICE_TRUST_STREAMS != 0 {
            // SAFETY: the flag makes the same promises.
            builder = unsafe { builder.trust_streams() };
        }
        if self.limit_bytes != 0 {
            builder = builder.limit(limit_of(self.limit_bytes));
        }
        if self.slack_percent != 0 || has_no_slack {
            builder = builder.slack_percent(self.slack_percent);
        }
        // SAFETY: the caller's promise.
        let (held_within, budget) = unsafe { (self.held_within.as_ref(), self.budget.as_ref()) };
        if let Some(budget) = optional_budget(held_within)? {
            builder = builder.held_within(budget);
        }
        if let Some(budget) = optional_budget(budget)? {
            builder = builder.budget(budget);
        }
        // SAFETY: the caller's promise.
        if let Some(recording) = unsafe { recording_of(self.log_path, self.log_latest) }? {
            builder = builder.record(recording);
        }
        let device = builder.build()?;
        match &driver {
            Driver::Custom(custom) => custom.take_context(),
            Driver::Vulkan(vulkan) => vulkan.take_handles(),
            _ => {}
        }
        Ok(stowmem_device::new(device, driver, Some(handler)))
    }
}

pub(crate) fn admitted(device: Option<&stowmem_device>) -> Result<&stowmem_device, Failure> {
    let device = required(device, "the device")?;
    device.birth.admit().map(|()| device)
}

pub(crate) fn device_of(device: Option<&stowmem_device>) -> Result<&Device, Failure> {
    Ok(&admitted(device)?.device)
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

/// Opens the pool of host memory that the device copies to and from without blocking: pinned
/// memory, on CUDA. Its buffers go into `stowmem_stream_copy` on the first device's streams.
///
/// Every call gives a handle to the same pool. Its live allocations refuse only the closing of the
/// last among those handles and the device's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_device_open_host_memory(
    device: Option<&stowmem_device>,
    out: *mut *mut stowmem_device,
) -> stowmem_status {
    let open = || {
        let owner = admitted(device)?;
        let pool = owner.device.host_memory()?;
        owner.host_pool.get_or_init(|| pool.clone());
        Ok(stowmem_device {
            host_pool: owner.host_pool.clone(),
            ..stowmem_device::new(pool, Driver::Pool, None)
        })
    };
    // SAFETY: A3.
    guard(|| unsafe { give_handle(out, open) })
}

/// Gives up the handle; it is refused while allocations are live. The memory goes
/// back to the backend once the device's streams are closed too. Null is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_device_close(device: *mut stowmem_device) -> stowmem_status {
    guard(|| {
        // SAFETY: A3.
        let Some(handle) = unsafe { device.as_ref() }.filter(|handle| !handle.is_plugin) else {
            return Ok(());
        };
        let live = admitted(Some(handle))?.dependents();
        refuse_in_handler()?;
        if live > 0 {
            return Err(Failure::invalid(format!(
                "{live} allocations are still live"
            )));
        }
        if let Some(handler) = &handle.handler {
            handler.set(None, std::ptr::null_mut());
        }
        // SAFETY: it is an open handle that the caller owns, so it came from a box.
        drop(unsafe { Box::from_raw(device) });
        Ok(())
    })
}

/// Lets kernels on CUDA device `peer` use this device's memory, live allocations too.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_device_add_peer(
    device: Option<&stowmem_device>,
    peer: c_int,
) -> stowmem_status {
    guard(|| admitted(device)?.add_peer(peer))
}

/// Changes the most bytes to hold from the backend. Lowering it gives memory back as a trim does.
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

/// Gives back idle memory, and then evicts, until at most `target_bytes` are held or no more can go. If
/// it must, it waits for work on freed memory. `given_back_bytes` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_device_trim(
    device: Option<&stowmem_device>,
    target_bytes: u64,
    given_back_bytes: *mut u64,
) -> stowmem_status {
    let trim = || Ok(device_of(device)?.trim(target_bytes)?);
    // SAFETY: A3.
    guard(|| unsafe { give_if_wanted(given_back_bytes, trim) })
}

/// As `stowmem_device_trim`, but it evicts nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_device_trim_idle(
    device: Option<&stowmem_device>,
    target_bytes: u64,
    given_back_bytes: *mut u64,
) -> stowmem_status {
    let trim = || Ok(device_of(device)?.trim_idle(target_bytes)?);
    // SAFETY: A3.
    guard(|| unsafe { give_if_wanted(given_back_bytes, trim) })
}
