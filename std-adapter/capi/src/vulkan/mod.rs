//! Vulkan devices: opening or joining one, and the way from stowmem's memory and streams to its handles.

mod open;
mod resources;
mod work;

pub(crate) use open::{VulkanDriver, stowmem_vulkan_options};

use crate::args::{Growable, write};
use crate::device::{admitted, stowmem_device};
use crate::status::{Failure, STOWMEM_UNSUPPORTED, guard, stowmem_status};
use crate::stream::{stowmem_stream, stream_of};
use open::stowmem_vulkan_handles;
use std::ffi::c_void;
use stowmem::Stream;
use stowmem_vulkan::Vulkan;
use stowmem_vulkan::ash::vk::Handle;

// Each of Vulkan's handles points to a struct of such a name, so the header needs no `vulkan.h`,
// and its user no casts.
pub struct VkInstance_T(());
pub struct VkPhysicalDevice_T(());
pub struct VkDevice_T(());
pub struct VkQueue_T(());
pub struct VkCommandBuffer_T(());
pub struct VkSemaphore_T(());
pub struct VkBuffer_T(());
pub struct VkImage_T(());
pub struct VkDeviceMemory_T(());

fn to_c<T>(handle: impl Handle) -> *mut T {
    handle.as_raw() as *mut T
}

fn from_c<H: Handle, T>(handle: *mut T) -> H {
    H::from_raw(handle as u64)
}

fn not_vulkan() -> Failure {
    Failure::new(STOWMEM_UNSUPPORTED, "the device is not a Vulkan one")
}

fn vulkan_of(device: Option<&stowmem_device>) -> Result<&Vulkan, Failure> {
    admitted(device)?.driver.vulkan().ok_or_else(not_vulkan)
}

fn vulkan_stream(stream: Option<&stowmem_stream>) -> Result<(&Vulkan, &Stream), Failure> {
    let vulkan = stream.and_then(|stream| stream.driver.vulkan());
    let stream = stream_of(stream)?;
    Ok((vulkan.ok_or_else(not_vulkan)?, stream))
}

/// Where a byte lies, in Vulkan's terms. The handles live for as long as its allocation does.
#[repr(C)]
#[derive(Default)]
pub struct stowmem_vulkan_place {
    /// Set this to `sizeof` the struct.
    pub size: usize,
    /// A buffer that holds the byte's whole allocation, and its neighbours. It may be null in memory for a resource of yours.
    pub buffer: *mut VkBuffer_T,
    /// The byte's offset in `buffer`.
    pub offset: u64,
    /// The memory behind the byte. With pages, the rest of its allocation may lie in others.
    pub memory: *mut VkDeviceMemory_T,
    /// The byte's offset in `memory`.
    pub memory_offset: u64,
    /// What a shader reaches the byte by; 0 if the device lacks `bufferDeviceAddress`.
    pub device_address: u64,
}

// SAFETY: it is numbers and raw pointers in whole words, after its size.
unsafe impl Growable for stowmem_vulkan_place {}

/// Finds the handles behind `ptr`. On Vulkan, the pointers that stowmem gives are numbers of its
/// own: you may add offsets to them, and never dereference them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_vulkan_locate(
    device: Option<&stowmem_device>,
    ptr: *const c_void,
    out: *mut stowmem_vulkan_place,
) -> stowmem_status {
    guard(|| {
        let place = vulkan_of(device)?.locate(ptr as u64)?;
        let place = stowmem_vulkan_place {
            size: 0,
            buffer: to_c(place.buffer),
            offset: place.offset,
            memory: to_c(place.memory),
            memory_offset: place.memory_offset,
            device_address: place.device_address.unwrap_or(0),
        };
        // SAFETY: A3.
        unsafe { write(out, &place) }
    })
}

/// Gives the instance, the device and the queues. They live for as long as `device` is open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_vulkan_get_handles(
    device: Option<&stowmem_device>,
    out: *mut stowmem_vulkan_handles,
) -> stowmem_status {
    // SAFETY: A3.
    guard(|| unsafe { write(out, &vulkan_of(device)?.handles().into()) })
}
