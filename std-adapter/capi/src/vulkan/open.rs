//! Opening a Vulkan device, joining the caller's, or sharing one that is open.

use super::{VkDevice_T, VkInstance_T, VkPhysicalDevice_T, VkQueue_T, from_c, to_c, vulkan_of};
use crate::args::{Growable, array, known_flags, read, required};
use crate::callback::Callback;
use crate::device::stowmem_device;
use crate::status::Failure;
use crate::work::stowmem_task;
use std::ffi::{CStr, c_char, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use stowmem_vulkan::ash::{self, vk};
use stowmem_vulkan::{Handles, Use, Vulkan, VulkanBuilder};

/// The device's own memory, and the fastest for kernels. The host can't touch it.
pub const STOWMEM_VULKAN_USE_DEVICE: u32 = 0;
/// Memory that the host writes and the device reads.
pub const STOWMEM_VULKAN_USE_UPLOAD: u32 = 1;
/// Memory that the device writes and the host reads.
pub const STOWMEM_VULKAN_USE_DOWNLOAD: u32 = 2;

/// Fail to open unless the device has pages, which are sparse buffers.
pub const STOWMEM_VULKAN_PAGES: u32 = 1;
/// Use no pages. By default they are used if the device has addresses enough.
pub const STOWMEM_VULKAN_NO_PAGES: u32 = 2;

/// The device was made with `bufferDeviceAddress`.
pub const STOWMEM_VULKAN_HAS_DEVICE_ADDRESSES: u64 = 1;
/// It was made with `sparseBinding` and `sparseResidencyBuffer`, and the queues can bind.
pub const STOWMEM_VULKAN_HAS_SPARSE_BUFFERS: u64 = 2;

/// An instance and a device of Vulkan 1.2 or later, with `timelineSemaphore` on.
#[repr(C)]
#[derive(Default)]
pub struct stowmem_vulkan_handles {
    /// Set this to `sizeof` the struct.
    pub size: usize,
    /// The instance.
    pub instance: *mut VkInstance_T,
    /// One of its physical devices.
    pub physical_device: *mut VkPhysicalDevice_T,
    /// The device that was made from that.
    pub device: *mut VkDevice_T,
    /// Queues that can do compute or graphics. Use them only inside `stowmem_vulkan_with_queues`.
    pub queues: *const *mut VkQueue_T,
    /// How many there are.
    pub queue_count: u32,
    /// The family of them all.
    pub queue_family: u32,
    /// `STOWMEM_VULKAN_HAS_` flags, joined with `|`.
    pub features: u64,
}

// SAFETY: it is numbers and raw pointers in whole words, after its size.
unsafe impl Growable for stowmem_vulkan_handles {}

/// As `PFN_vkVoidFunction`.
pub type stowmem_vulkan_function = Option<unsafe extern "C" fn()>;

/// A Vulkan device's own settings. A field of 0 means the default.
#[repr(C)]
#[derive(Default, PartialEq)]
#[allow(
    unpredictable_function_pointer_comparisons,
    reason = "they are compared only with null"
)]
pub struct stowmem_vulkan_options {
    /// Set this to `sizeof` the struct.
    pub size: usize,
    /// A `STOWMEM_VULKAN_USE_` value, which decides the memory type.
    pub memory_use: u32,
    /// 0, `STOWMEM_VULKAN_PAGES` or `STOWMEM_VULKAN_NO_PAGES`.
    pub flags: u32,
    /// The most device memory to give out. The default is the size of its heap.
    pub capacity_bytes: u64,
    /// The most `VkDeviceMemory` objects to have. The default is seven eighths of the device's limit.
    pub max_allocations: u32,
    /// `VkBufferUsageFlags` for its buffers, beyond transfers and storage, uniform and indirect use.
    pub buffer_usage: u32,
    /// An open device whose `VkDevice` to share, for memory of another use. Set only `memory_use` beside it.
    pub same_as: *const stowmem_device,
    /// A device of yours to work on, in place of opening one by its ordinal.
    pub join: *const stowmem_vulkan_handles,
    /// With `join`: your `vkGetInstanceProcAddr`.
    pub get_instance_proc_addr: Option<
        unsafe extern "C" fn(
            instance: *mut VkInstance_T,
            name: *const c_char,
        ) -> stowmem_vulkan_function,
    >,
    /// With `join`, and optional: is called once stowmem is done with your device, on any thread,
    /// and may destroy it. If the device fails to open, it is not called.
    pub release: stowmem_task,
    /// Is passed to `release`.
    pub context: *mut c_void,
}

// SAFETY: it is numbers, raw pointers and nullable functions in whole words, after its size.
unsafe impl Growable for stowmem_vulkan_options {}

/// Calls `release` when the backend lets go of the caller's handles.
#[derive(Default)]
struct Owner {
    release: stowmem_task,
    context: usize,
    /// Until a device has been opened on them, they are still the caller's to destroy.
    has_handles: AtomicBool,
}

impl Drop for Owner {
    fn drop(&mut self) {
        if let Some(release) = self.release.filter(|_| *self.has_handles.get_mut()) {
            let context = std::ptr::with_exposed_provenance_mut(self.context);
            // SAFETY: the caller asked for this last call.
            Callback::Sealed.run(|| unsafe { release(context) });
        }
    }
}

#[derive(Clone)]
pub(crate) struct VulkanDriver {
    pub backend: Vulkan,
    owner: Arc<Owner>,
}

impl VulkanDriver {
    /// # Safety
    /// `options` and its pointers are null or valid, and its fields are true.
    pub unsafe fn open(
        options: *const stowmem_vulkan_options,
        index: usize,
    ) -> Result<Self, Failure> {
        // SAFETY: the caller's promise.
        let options = unsafe { read(options) }?;
        let purpose = match options.memory_use {
            STOWMEM_VULKAN_USE_DEVICE => Use::Device,
            STOWMEM_VULKAN_USE_UPLOAD => Use::Upload,
            STOWMEM_VULKAN_USE_DOWNLOAD => Use::Download,
            other => return Err(Failure::invalid(format!("unknown memory_use {other}"))),
        };
        let owner = Arc::new(Owner {
            release: options.release,
            context: options.context.expose_provenance(),
            has_handles: false.into(),
        });
        // SAFETY: the caller's promise.
        let backend = unsafe { options.backend(index, &owner) }?.for_use(purpose);
        Ok(Self { backend, owner })
    }

    pub fn take_handles(&self) {
        // The reference count that brings the drop about orders this before it.
        self.owner.has_handles.store(true, Ordering::Relaxed);
    }
}

impl stowmem_vulkan_options {
    /// # Safety
    /// As [`VulkanDriver::open`].
    unsafe fn backend(&self, index: usize, owner: &Arc<Owner>) -> Result<Vulkan, Failure> {
        let shared = Self {
            size: self.size,
            memory_use: self.memory_use,
            same_as: self.same_as,
            ..Self::default()
        };
        // SAFETY: the caller's promise, throughout.
        unsafe {
            match (self.same_as.as_ref(), self.join.is_null()) {
                (Some(device), _) if *self == shared => vulkan_of(Some(device)).cloned(),
                (Some(_), _) => Err(Failure::invalid(
                    "only memory_use may be set beside same_as",
                )),
                (None, true) if self.release.is_some() => {
                    Err(Failure::invalid("release is set, but join is not"))
                }
                (None, true) => Ok(self.builder()?.open(index)?),
                (None, false) => Ok(self.builder()?.join(self.handles()?, owner.clone())?),
            }
        }
    }

    /// # Safety
    /// `buffer_usage` is valid for the device.
    unsafe fn builder(&self) -> Result<VulkanBuilder, Failure> {
        let usage = vk::BufferUsageFlags::from_raw(self.buffer_usage);
        // SAFETY: the caller's promise.
        let mut builder = unsafe { Vulkan::builder().buffer_usage(usage) };
        if self.capacity_bytes != 0 {
            builder = builder.capacity(self.capacity_bytes);
        }
        if self.max_allocations != 0 {
            builder = builder.max_allocations(self.max_allocations);
        }
        match self.flags {
            0 => Ok(builder),
            STOWMEM_VULKAN_PAGES => Ok(builder.pages(true)),
            STOWMEM_VULKAN_NO_PAGES => Ok(builder.pages(false)),
            other => Err(Failure::invalid(format!("unknown Vulkan flags {other:#x}"))),
        }
    }

    /// # Safety
    /// `join` is valid, and its handles are null or live.
    unsafe fn handles(&self) -> Result<Handles, Failure> {
        let look_up = required(self.get_instance_proc_addr, "get_instance_proc_addr")?;
        // SAFETY: the caller's promise.
        let given = unsafe { read(self.join) }?;
        // SAFETY: the caller's promise.
        let queues = unsafe {
            array(
                given.queues,
                given.queue_count as usize,
                "the array of queues",
            )
        }?;
        let lacks_handle = given.instance.is_null()
            || given.physical_device.is_null()
            || given.device.is_null()
            || queues.iter().any(|queue| queue.is_null());
        required((!lacks_handle).then_some(()), "one of the handles to join")?;
        let known = STOWMEM_VULKAN_HAS_DEVICE_ADDRESSES | STOWMEM_VULKAN_HAS_SPARSE_BUFFERS;
        let features = known_flags(given.features, known)?;

        // SAFETY: the instance is live, and this is the function that finds its others.
        let find = |name: &CStr| unsafe { look_up(given.instance, name.as_ptr()) };
        if find(c"vkGetPhysicalDeviceProperties2").is_none() {
            return Err(Failure::invalid("the instance is older than Vulkan 1.2"));
        }
        let address = |name: &CStr| find(name).map_or(std::ptr::null(), |it| it as *const c_void);
        // SAFETY: the handles are live, and the functions are theirs.
        let (instance, device) = unsafe {
            let instance = ash::Instance::load_with(address, from_c(given.instance));
            let device = ash::Device::load(instance.fp_v1_0(), from_c(given.device));
            (instance, device)
        };
        let queues = Vec::from_iter(queues.iter().map(|&queue| from_c(queue)));
        let physical = from_c(given.physical_device);
        let mut handles = Handles::new(&instance, physical, &device, given.queue_family, &queues);
        handles.has_device_addresses = features & STOWMEM_VULKAN_HAS_DEVICE_ADDRESSES != 0;
        handles.has_sparse_buffers = features & STOWMEM_VULKAN_HAS_SPARSE_BUFFERS != 0;
        Ok(handles)
    }
}

impl From<&Handles> for stowmem_vulkan_handles {
    fn from(handles: &Handles) -> Self {
        let flag = |is_set: bool, flag| if is_set { flag } else { 0 };
        Self {
            size: 0,
            instance: to_c(handles.instance.handle()),
            physical_device: to_c(handles.physical_device),
            device: to_c(handles.device.handle()),
            queues: handles.queues.as_ptr().cast(),
            queue_count: handles.queues.len() as u32,
            queue_family: handles.queue_family,
            features: flag(
                handles.has_device_addresses,
                STOWMEM_VULKAN_HAS_DEVICE_ADDRESSES,
            ) | flag(
                handles.has_sparse_buffers,
                STOWMEM_VULKAN_HAS_SPARSE_BUFFERS,
            ),
        }
    }
}
