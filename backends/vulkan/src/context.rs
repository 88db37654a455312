//! A device's handles and limits, and what its failures mean.
//!
//! C1. Once the device is lost, all that would give it work or memory fails as ruin.
//! C2. A queue is used only under `queue_lock`.
//! C3. After ruin a wait fails, though earlier work may still run. So memory and buffers then
//!     wait for the queues and the host's tasks before they go.
//! C4. A host task runs under a share of `tasks`, and starts only if it sees no ruin there.

use crate::lock;
use ash::prelude::VkResult;
use ash::vk;
use std::ffi::CStr;
use std::sync::{Mutex, MutexGuard, OnceLock, RwLock, TryLockError};
use stowmem_core::{BackendError, BackendErrorKind, Error};

/// An instance, a device and its queues: those that [`Vulkan::handles`](crate::Vulkan::handles)
/// shows, or yours for [`VulkanBuilder::join`](crate::VulkanBuilder::join).
#[derive(Clone)]
#[non_exhaustive]
#[allow(missing_docs, reason = "fields are named for what they hold")]
pub struct Handles {
    pub instance: ash::Instance,
    pub physical_device: vk::PhysicalDevice,
    pub device: ash::Device,
    pub queue_family: u32,
    /// Queues of that family. Streams are dealt out among them.
    pub queues: Vec<vk::Queue>,
    /// Whether the device was made with `bufferDeviceAddress`.
    pub has_device_addresses: bool,
    /// Whether it was made with `sparseBinding` and `sparseResidencyBuffer`, and the queues can bind.
    pub has_sparse_buffers: bool,
}

impl Handles {
    /// The handles of a device with neither optional feature. Set the fields of those that it has.
    pub fn new(
        instance: &ash::Instance,
        physical_device: vk::PhysicalDevice,
        device: &ash::Device,
        queue_family: u32,
        queues: &[vk::Queue],
    ) -> Self {
        Self {
            instance: instance.clone(),
            physical_device,
            device: device.clone(),
            queue_family,
            queues: queues.to_vec(),
            has_device_addresses: false,
            has_sparse_buffers: false,
        }
    }
}

impl std::fmt::Debug for Handles {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Handles")
            .field("device", &self.device.handle())
            .field("queues", &self.queues)
            .finish_non_exhaustive()
    }
}

pub(crate) struct Context {
    pub handles: Handles,
    pub name: String,
    pub limits: vk::PhysicalDeviceLimits,
    pub memory: vk::PhysicalDeviceMemoryProperties,
    pub largest_allocation: u64,
    pub largest_buffer: u64,
    has_budget: bool,
    queue_lock: Mutex<()>,
    tasks: RwLock<()>,
    ruin: OnceLock<Error>,
    /// Keeps the handles alive.
    _owner: Box<dyn Send + Sync>,
}

impl Context {
    /// # Safety
    /// The handles are as [`VulkanBuilder::join`](crate::VulkanBuilder::join) says.
    pub unsafe fn new(handles: Handles, owner: Box<dyn Send + Sync>) -> Result<Self, Error> {
        let (instance, physical) = (&handles.instance, handles.physical_device);
        // SAFETY: the caller's promise.
        let has = unsafe { extensions_of(instance, physical) }?;
        let mut allocations = vk::PhysicalDeviceMaintenance3Properties::default();
        let mut buffers = vk::PhysicalDeviceMaintenance4Properties::default();
        let mut all = vk::PhysicalDeviceProperties2::default().push_next(&mut allocations);
        if has(ash::khr::maintenance4::NAME) {
            all = all.push_next(&mut buffers);
        }
        // SAFETY: the caller's promise, and the device knows each structure in the chain.
        let memory = unsafe {
            instance.get_physical_device_properties2(physical, &mut all);
            instance.get_physical_device_memory_properties(physical)
        };
        let properties = all.properties;
        let name = properties.device_name_as_c_str().unwrap_or_default();
        let largest_buffer = match buffers.max_buffer_size {
            0 => allocations.max_memory_allocation_size,
            bytes => bytes,
        };
        Ok(Self {
            name: name.to_string_lossy().into_owned(),
            limits: properties.limits,
            memory,
            largest_allocation: allocations.max_memory_allocation_size,
            largest_buffer,
            has_budget: has(ash::ext::memory_budget::NAME),
            queue_lock: Mutex::default(),
            tasks: RwLock::default(),
            ruin: OnceLock::new(),
            handles,
            _owner: owner,
        })
    }

    pub fn device(&self) -> &ash::Device {
        &self.handles.device
    }

    /// C2.
    pub fn lock_queues(&self) -> MutexGuard<'_, ()> {
        lock(&self.queue_lock)
    }

    /// C1.
    pub fn refuse_if_ruined(&self) -> Result<(), Error> {
        self.ruin.get().copied().map_or(Ok(()), Err)
    }

    /// Ends the device for good, because work that was accepted will never run.
    pub fn ruin(&self, mut error: Error) -> Error {
        if let Error::Backend(error) = &mut error {
            error.kind = BackendErrorKind::Ruined;
        }
        *self.ruin.get_or_init(|| error)
    }

    /// C4.
    pub fn run_task(&self, task: impl FnOnce()) -> Result<(), Error> {
        let _running = self.tasks.read();
        self.refuse_if_ruined().map(|()| task())
    }

    pub fn is_running_tasks(&self) -> bool {
        matches!(self.tasks.try_write(), Err(TryLockError::WouldBlock))
    }

    /// Blocks until the queues run nothing. This returns even on a lost device.
    pub fn drain_queues(&self) {
        let _queues = self.lock_queues();
        for &queue in &self.handles.queues {
            // SAFETY: the queue is locked. If the call fails, there is nothing more to try.
            let _ = unsafe { self.device().queue_wait_idle(queue) };
        }
    }

    /// C3.
    pub fn drain_if_ruined(&self) {
        if self.ruin.get().is_some() {
            drop(self.tasks.write());
            self.drain_queues();
        }
    }

    pub fn check<T>(&self, call: &'static str, result: VkResult<T>) -> Result<T, Error> {
        result.map_err(|code| match code {
            vk::Result::ERROR_DEVICE_LOST => self.ruin(failure(call, code)),
            _ => failure(call, code),
        })
    }

    /// What `VK_EXT_memory_budget` would let this process add to a heap now.
    pub fn budget_left(&self, heap: usize) -> Option<u64> {
        if !self.has_budget {
            return None;
        }
        let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let mut all = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
        // SAFETY: the handles are live, and the device knows the structure.
        unsafe {
            (self.handles.instance)
                .get_physical_device_memory_properties2(self.handles.physical_device, &mut all);
        }
        Some(budget.heap_budget[heap].saturating_sub(budget.heap_usage[heap]))
    }
}

/// Gives a test of whether the device offers an extension.
///
/// # Safety
/// The device is one of the instance's, which is live.
pub(crate) unsafe fn extensions_of(
    instance: &ash::Instance,
    physical: vk::PhysicalDevice,
) -> Result<impl Fn(&CStr) -> bool + use<>, Error> {
    // SAFETY: the caller's promise.
    let offered = unsafe { instance.enumerate_device_extension_properties(physical) }
        .map_err(|code| failure("vkEnumerateDeviceExtensionProperties", code))?;
    Ok(move |name: &CStr| is_among(&offered, name))
}

pub(crate) fn is_among(extensions: &[vk::ExtensionProperties], name: &CStr) -> bool {
    (extensions.iter()).any(|it| it.extension_name_as_c_str().is_ok_and(|it| it == name))
}

pub(crate) fn failure(call: &'static str, code: vk::Result) -> Error {
    use BackendErrorKind::{Failed, Unavailable};
    let (kind, cause) = match code {
        vk::Result::ERROR_OUT_OF_HOST_MEMORY => (Failed, "the host is out of memory"),
        vk::Result::ERROR_OUT_OF_DEVICE_MEMORY => (Failed, "the device is out of memory"),
        vk::Result::ERROR_MEMORY_MAP_FAILED => (Failed, "the memory could not be mapped"),
        vk::Result::ERROR_TOO_MANY_OBJECTS => (Failed, "too many such objects exist"),
        vk::Result::ERROR_DEVICE_LOST => (Failed, "the device was lost"),
        vk::Result::ERROR_INCOMPATIBLE_DRIVER => (Unavailable, "no Vulkan driver was found"),
        vk::Result::ERROR_INITIALIZATION_FAILED => (Unavailable, "no driver has a working device"),
        vk::Result::ERROR_LAYER_NOT_PRESENT => {
            (Unavailable, "a layer that is asked for is missing")
        }
        _ => (Failed, "the driver refused"),
    };
    BackendError::new(kind, call, code.as_raw(), cause).into()
}
