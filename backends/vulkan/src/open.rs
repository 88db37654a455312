//! Opening a device, or joining the user's.

use crate::context::{Context, extensions_of, failure, is_among};
use crate::{Handles, Vulkan};
use ash::vk;
use stowmem_core::{BackendError, BackendErrorKind, Error};

/// Streams on one queue may hold each other up. Few devices run more than this many at once.
const MOST_QUEUES: u32 = 4;

/// Settings for a [`Vulkan`] backend. See [`Vulkan::builder`].
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct VulkanBuilder {
    pub(crate) capacity: Option<u64>,
    pub(crate) pages: Option<bool>,
    pub(crate) max_allocations: Option<u32>,
    pub(crate) buffer_usage: vk::Flags,
}

impl VulkanBuilder {
    /// The most device memory that it gives out. By default, the size of the heap.
    pub fn capacity(mut self, bytes: u64) -> Self {
        self.capacity = Some(bytes);
        self
    }

    /// Insists on pages, which are sparse buffers, or on none. By default it has them if the
    /// device's sparse addresses would hold the capacity eight times.
    pub fn pages(mut self, offered: bool) -> Self {
        self.pages = Some(offered);
        self
    }

    /// The most `VkDeviceMemory` objects that it has at a time. By default, seven eighths of
    /// the device's limit, which leaves the rest to you.
    pub fn max_allocations(mut self, count: u32) -> Self {
        self.max_allocations = Some(count);
        self
    }

    /// Adds to what its `VkBuffer`s may be used for: transfers, and storage, uniform and
    /// indirect buffers.
    ///
    /// # Safety
    /// The flags are valid for the device, with the features that it is made with.
    pub unsafe fn buffer_usage(mut self, usage: vk::BufferUsageFlags) -> Self {
        self.buffer_usage |= usage.as_raw();
        self
    }

    /// Opens a device. Discrete GPUs are numbered first, then integrated ones, then the rest.
    ///
    /// # Errors
    /// As [`Vulkan::open`], and [`Error::Unsupported`] if it has no pages and they were insisted on.
    pub fn open(self, index: usize) -> Result<Vulkan, Error> {
        let mut owned = Owned::new()?;
        let physical = owned.physical_devices()?.get(index).copied();
        let physical = physical.ok_or(unavailable("there is no device with that number"))?;
        let handles = owned.create_device(physical, self.pages != Some(false))?;
        // SAFETY: the device was made as that asks, and nobody else has it.
        unsafe { self.join(handles, owned) }
    }

    /// Works on a device of yours. `owner` is dropped after the backend's last use of it.
    ///
    /// # Safety
    /// The handles are live for as long as `owner` is, and their fields are true. The instance
    /// and the device are of Vulkan 1.2 or later, with `timelineSemaphore` on, and the queues
    /// can do compute or graphics. You use those queues only inside [`Vulkan::with_queues`].
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] with no queue, or as [`VulkanBuilder::open`].
    pub unsafe fn join(
        self,
        handles: Handles,
        owner: impl Send + Sync + 'static,
    ) -> Result<Vulkan, Error> {
        if handles.queues.is_empty() {
            return Err(Error::InvalidArgument("the backend needs a queue"));
        }
        // SAFETY: the caller's promise.
        Vulkan::new(unsafe { Context::new(handles, Box::new(owner)) }?, &self)
    }
}

fn unavailable(cause: &'static str) -> Error {
    BackendError::new(BackendErrorKind::Unavailable, "opening Vulkan", 0, cause).into()
}

/// What `open` made, which a drop destroys.
struct Owned {
    instance: ash::Instance,
    device: Option<ash::Device>,
    _loader: ash::Entry,
}

impl Owned {
    fn new() -> Result<Self, Error> {
        // SAFETY: the system's library of this name is trusted to be Vulkan's loader.
        let loader = unsafe { ash::Entry::load() }.map_err(|_| {
            unavailable("no Vulkan loader was found (libvulkan.so.1, or vulkan-1.dll on Windows)")
        })?;
        // SAFETY: it only lists.
        let offered = unsafe { loader.enumerate_instance_extension_properties(None) };
        let application = vk::ApplicationInfo::default()
            .engine_name(c"stowmem")
            .api_version(vk::API_VERSION_1_2);
        let mut info = vk::InstanceCreateInfo::default().application_info(&application);
        // Without this the loader hides MoltenVK.
        let portability = ash::khr::portability_enumeration::NAME;
        let names = [portability.as_ptr()];
        if is_among(&offered.unwrap_or_default(), portability) {
            info = (info.enabled_extension_names(&names))
                .flags(vk::InstanceCreateFlags::ENUMERATE_PORTABILITY_KHR);
        }
        // SAFETY: it asks only for what is offered, and the loader outlives the instance.
        let instance = unsafe { loader.create_instance(&info, None) };
        Ok(Self {
            instance: instance.map_err(|code| failure("vkCreateInstance", code))?,
            device: None,
            _loader: loader,
        })
    }

    fn properties(&self, physical: vk::PhysicalDevice) -> vk::PhysicalDeviceProperties {
        // SAFETY: the only physical devices in this module are this instance's.
        unsafe { self.instance.get_physical_device_properties(physical) }
    }

    fn physical_devices(&self) -> Result<Vec<vk::PhysicalDevice>, Error> {
        // SAFETY: the instance is live.
        let mut devices = unsafe { self.instance.enumerate_physical_devices() }
            .map_err(|code| failure("vkEnumeratePhysicalDevices", code))?;
        devices.sort_by_key(|&physical| match self.properties(physical).device_type {
            vk::PhysicalDeviceType::DISCRETE_GPU => 0,
            vk::PhysicalDeviceType::INTEGRATED_GPU => 1,
            vk::PhysicalDeviceType::CPU => 3,
            _ => 2,
        });
        Ok(devices)
    }

    fn create_device(
        &mut self,
        physical: vk::PhysicalDevice,
        wants_sparse: bool,
    ) -> Result<Handles, Error> {
        if self.properties(physical).api_version < vk::API_VERSION_1_2 {
            return Err(unavailable("the device is older than Vulkan 1.2"));
        }
        let instance = &self.instance;
        let mut newer = vk::PhysicalDeviceVulkan12Features::default();
        let mut features = vk::PhysicalDeviceFeatures2::default().push_next(&mut newer);
        // SAFETY: the device is this instance's, and of Vulkan 1.2.
        let (families, has) = unsafe {
            instance.get_physical_device_features2(physical, &mut features);
            let families = instance.get_physical_device_queue_family_properties(physical);
            (families, extensions_of(instance, physical)?)
        };
        let features = features.features;
        let binds = |it: &vk::QueueFamilyProperties| {
            wants_sparse && it.queue_flags.contains(vk::QueueFlags::SPARSE_BINDING)
        };
        let (family, properties) = ((0..).zip(&families))
            .filter(|(_, it)| it.queue_flags.contains(vk::QueueFlags::COMPUTE))
            .min_by_key(|(_, it)| (!binds(it), MOST_QUEUES.saturating_sub(it.queue_count)))
            .ok_or(unavailable("the device has no compute queue"))?;
        let sparse = binds(properties) && features.sparse_residency_buffer == vk::TRUE;
        let addresses = newer.buffer_device_address == vk::TRUE;

        let priorities = vec![1.0; properties.queue_count.min(MOST_QUEUES) as usize];
        let queues = [vk::DeviceQueueCreateInfo::default()
            .queue_family_index(family)
            .queue_priorities(&priorities)];
        let extensions = [
            ash::ext::memory_budget::NAME,
            ash::khr::portability_subset::NAME,
        ];
        let extensions = extensions.into_iter().filter(|name| has(name));
        let extensions = Vec::from_iter(extensions.map(|name| name.as_ptr()));
        let features = vk::PhysicalDeviceFeatures::default()
            .sparse_binding(sparse)
            .sparse_residency_buffer(sparse);
        let mut newer = vk::PhysicalDeviceVulkan12Features::default()
            .timeline_semaphore(true)
            .buffer_device_address(addresses);
        let info = vk::DeviceCreateInfo::default()
            .queue_create_infos(&queues)
            .enabled_extension_names(&extensions)
            .enabled_features(&features)
            .push_next(&mut newer);
        // SAFETY: it asks only for what the device has, or Vulkan 1.2 requires.
        let device = unsafe { instance.create_device(physical, &info, None) };
        let device = (self.device).insert(device.map_err(|code| failure("vkCreateDevice", code))?);
        // SAFETY: the device was made with these queues.
        let queue = |index| unsafe { device.get_device_queue(family, index) };
        let queues = Vec::from_iter((0..priorities.len() as u32).map(queue));
        Ok(Handles {
            has_device_addresses: addresses,
            has_sparse_buffers: sparse,
            ..Handles::new(instance, physical, device, family, &queues)
        })
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: all that the backend made from them held the context, which held this.
        unsafe {
            if let Some(device) = &self.device {
                device.destroy_device(None);
            }
            self.instance.destroy_instance(None);
        }
    }
}
