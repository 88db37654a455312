//! Each allocator with its default settings, asked for a `VkDeviceMemory` and an offset.

use crate::Outcome;
use crate::workload::UNIT;
use gpu_allocator::vulkan as gpu;
use std::hint::black_box;
use stowmem::vulkan::ash::vk;
use stowmem::vulkan::{Handles, Vulkan, VulkanBuilder};
use stowmem::{Buffer, Device, Stream};
use vk_mem::Alloc;

pub trait Contender {
    type Block;
    fn alloc(&mut self, size: u64) -> Outcome<Self::Block>;
    fn free(&mut self, block: Self::Block) -> Outcome<()>;
}

fn requirements(size: u64) -> vk::MemoryRequirements {
    vk::MemoryRequirements {
        size,
        alignment: UNIT,
        memory_type_bits: u32::MAX,
    }
}

pub struct Stowmem {
    vulkan: Vulkan,
    stream: Stream,
}

impl Stowmem {
    /// # Safety
    /// The device outlives the result, and nobody else uses its queues meanwhile.
    pub unsafe fn new(handles: &Handles, settings: VulkanBuilder) -> Outcome<Self> {
        // SAFETY: the caller's promise.
        let vulkan = unsafe { settings.join(handles.clone(), ()) }?;
        let stream = Device::new(vulkan.clone())?.new_stream()?;
        Ok(Self { vulkan, stream })
    }
}

impl Contender for Stowmem {
    type Block = Buffer;

    fn alloc(&mut self, size: u64) -> Outcome<Buffer> {
        let buffer = self.stream.alloc(size)?;
        black_box(self.vulkan.locate(buffer.address())?);
        Ok(buffer)
    }

    fn free(&mut self, buffer: Buffer) -> Outcome<()> {
        drop(buffer);
        Ok(())
    }
}

pub fn gpu_allocator(handles: &Handles) -> Outcome<gpu::Allocator> {
    Ok(gpu::Allocator::new(&gpu::AllocatorCreateDesc {
        instance: handles.instance.clone(),
        device: handles.device.clone(),
        physical_device: handles.physical_device,
        debug_settings: Default::default(),
        buffer_device_address: handles.has_device_addresses,
        allocation_sizes: Default::default(),
    })?)
}

impl Contender for gpu::Allocator {
    type Block = gpu::Allocation;

    fn alloc(&mut self, size: u64) -> Outcome<gpu::Allocation> {
        Ok(self.allocate(&gpu::AllocationCreateDesc {
            name: "",
            requirements: requirements(size),
            location: gpu_allocator::MemoryLocation::GpuOnly,
            linear: true,
            allocation_scheme: gpu::AllocationScheme::GpuAllocatorManaged,
        })?)
    }

    fn free(&mut self, block: gpu::Allocation) -> Outcome<()> {
        Ok(gpu::Allocator::free(self, block)?)
    }
}

/// # Safety
/// The device outlives the result.
pub unsafe fn vma(handles: &Handles) -> Outcome<vk_mem::Allocator> {
    let (instance, device) = (&handles.instance, &handles.device);
    let mut info = vk_mem::AllocatorCreateInfo::new(instance, device, handles.physical_device);
    info.vulkan_api_version = vk::API_VERSION_1_2;
    let addresses = vk_mem::AllocatorCreateFlags::BUFFER_DEVICE_ADDRESS;
    info.flags.set(addresses, handles.has_device_addresses);
    // SAFETY: the caller's promise.
    Ok(unsafe { vk_mem::Allocator::new(info) }?)
}

impl Contender for vk_mem::Allocator {
    type Block = vk_mem::Allocation;

    fn alloc(&mut self, size: u64) -> Outcome<vk_mem::Allocation> {
        let info = vk_mem::AllocationCreateInfo {
            preferred_flags: vk::MemoryPropertyFlags::DEVICE_LOCAL,
            ..Default::default()
        };
        // SAFETY: the size is not 0, and the alignment is a power of two.
        let block = unsafe { self.allocate_memory(&requirements(size), &info) }?;
        black_box(self.get_allocation_info(&block));
        Ok(block)
    }

    fn free(&mut self, mut block: vk_mem::Allocation) -> Outcome<()> {
        // SAFETY: it is this allocator's, and no work uses it.
        unsafe { self.free_memory(&mut block) };
        Ok(())
    }
}
