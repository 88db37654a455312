//! Owned `VkDeviceMemory` and `VkBuffer`s, and the limits that memory is counted against.
//!
//! A1. Memory is counted before the driver is asked, so threads that race keep the limits too.
//! A2. Nothing is allocated past a heap's budget. Drivers allow that, and then page silently.

use crate::context::Context;
use crate::{VulkanBuilder, lock};
use ash::vk;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use stowmem_core::Error;

/// Asking for the budget takes a system call, so an answer serves allocations for this long.
const BUDGET_LASTS: Duration = Duration::from_millis(10);

const NO_MORE_OBJECTS: Error = Error::OutOfHandles {
    what: "VkDeviceMemory objects",
};

/// What the backend's memory of every use has in common.
pub(crate) struct Allocator {
    pub context: Arc<Context>,
    pub max_allocations: u32,
    buffer_usage: vk::BufferUsageFlags,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    allocations: u32,
    heaps: [Heap; vk::MAX_MEMORY_HEAPS],
}

#[derive(Default)]
struct Heap {
    held_bytes: u64,
    /// The most that may be held, and when that was worked out.
    ceiling: Option<(u64, Instant)>,
}

impl Allocator {
    pub fn new(context: &Arc<Context>, settings: &VulkanBuilder) -> Arc<Self> {
        use vk::BufferUsageFlags as Usage;
        let mut buffer_usage = Usage::from_raw(settings.buffer_usage)
            | (Usage::TRANSFER_SRC | Usage::TRANSFER_DST)
            | (Usage::STORAGE_BUFFER | Usage::UNIFORM_BUFFER | Usage::INDIRECT_BUFFER);
        if context.handles.has_device_addresses {
            buffer_usage |= Usage::SHADER_DEVICE_ADDRESS;
        }
        let limit = context.limits.max_memory_allocation_count;
        let max_allocations = settings.max_allocations.unwrap_or(limit - limit / 8);
        Arc::new(Self {
            context: context.clone(),
            max_allocations: max_allocations.min(limit),
            buffer_usage,
            counts: Mutex::default(),
        })
    }

    pub fn allocations_left(&self) -> u32 {
        self.max_allocations - lock(&self.counts).allocations
    }

    /// The bytes that a type's heap could give now. It asks afresh, since a heap may refuse on this answer.
    pub fn room(&self, memory_type: u32) -> u64 {
        self.room_in(&mut lock(&self.counts), self.heap_of(memory_type), u64::MAX)
    }

    pub fn heap_of(&self, memory_type: u32) -> usize {
        self.context.memory.memory_types[memory_type as usize].heap_index as usize
    }

    /// An old answer is never the ground for refusing `wanted` bytes.
    fn room_in(&self, counts: &mut Counts, index: usize, wanted: u64) -> u64 {
        let heap = &mut counts.heaps[index];
        let known = heap
            .ceiling
            .filter(|(_, when)| when.elapsed() < BUDGET_LASTS);
        let known = known.map(|(ceiling, _)| ceiling.saturating_sub(heap.held_bytes));
        known.filter(|&room| room >= wanted).unwrap_or_else(|| {
            let unheld = self.context.memory.memory_heaps[index].size - heap.held_bytes;
            let room = (self.context.budget_left(index)).map_or(unheld, |left| left.min(unheld));
            heap.ceiling = Some((heap.held_bytes + room, Instant::now()));
            room
        })
    }

    /// `dedicated` names the one resource that the memory is for, if there is one.
    pub fn allocate(
        self: &Arc<Self>,
        memory_type: u32,
        size: u64,
        mut dedicated: Option<vk::MemoryDedicatedAllocateInfo<'static>>,
    ) -> Result<Allocation, Error> {
        self.context.refuse_if_ruined()?;
        refuse_over(size, self.context.largest_allocation)?;
        let mut allocation = self.count(self.heap_of(memory_type), size)?;
        let mut info = vk::MemoryAllocateInfo::default()
            .allocation_size(size)
            .memory_type_index(memory_type);
        let mut addressable =
            vk::MemoryAllocateFlagsInfo::default().flags(vk::MemoryAllocateFlags::DEVICE_ADDRESS);
        if self.context.handles.has_device_addresses {
            info = info.push_next(&mut addressable);
        }
        if let Some(dedicated) = &mut dedicated {
            info = info.push_next(dedicated);
        }
        // SAFETY: the type is the device's, and the size and the count are within its limits.
        let memory = unsafe { self.context.device().allocate_memory(&info, None) };
        if memory == Err(vk::Result::ERROR_TOO_MANY_OBJECTS) {
            return Err(NO_MORE_OBJECTS);
        }
        allocation.memory = self.check("vkAllocateMemory", size, memory)?;
        Ok(allocation)
    }

    /// A1, A2.
    fn count(self: &Arc<Self>, heap: usize, size: u64) -> Result<Allocation, Error> {
        let mut counts = lock(&self.counts);
        if counts.allocations == self.max_allocations {
            return Err(NO_MORE_OBJECTS);
        }
        let free_bytes = self.room_in(&mut counts, heap, size);
        if size > free_bytes {
            return Err(Error::DeviceFull {
                requested_bytes: size,
                free_bytes,
            });
        }
        counts.allocations += 1;
        counts.heaps[heap].held_bytes += size;
        Ok(Allocation {
            allocator: self.clone(),
            memory: vk::DeviceMemory::null(),
            heap,
            size,
        })
    }

    /// As [`Context::check`], for a call that a full device refuses.
    pub fn check<T>(
        &self,
        call: &'static str,
        requested_bytes: u64,
        result: Result<T, vk::Result>,
    ) -> Result<T, Error> {
        match result {
            Err(
                vk::Result::ERROR_OUT_OF_DEVICE_MEMORY
                | vk::Result::ERROR_OUT_OF_HOST_MEMORY
                | vk::Result::ERROR_TOO_MANY_OBJECTS
                | vk::Result::ERROR_MEMORY_MAP_FAILED,
            ) => Err(Error::DeviceFull {
                requested_bytes,
                free_bytes: 0,
            }),
            result => self.context.check(call, result),
        }
    }

    /// A buffer with no memory, of a size that is not 0.
    pub fn create_buffer(&self, size: u64, flags: vk::BufferCreateFlags) -> Result<Buffer, Error> {
        self.context.refuse_if_ruined()?;
        refuse_over(size, self.context.largest_buffer)?;
        let info = vk::BufferCreateInfo::default()
            .flags(flags)
            .size(size)
            .usage(self.buffer_usage);
        // SAFETY: the size is within the limit, and the usage and flags are the device's.
        let handle = unsafe { self.context.device().create_buffer(&info, None) };
        Ok(Buffer {
            handle: self.check("vkCreateBuffer", size, handle)?,
            context: self.context.clone(),
        })
    }
}

pub(crate) fn refuse_over(requested_bytes: u64, capacity_bytes: u64) -> Result<(), Error> {
    if requested_bytes > capacity_bytes {
        return Err(Error::NeverFits {
            requested_bytes,
            capacity_bytes,
        });
    }
    Ok(())
}

/// Memory that is freed on drop, by when its work has ended.
pub(crate) struct Allocation {
    allocator: Arc<Allocator>,
    pub memory: vk::DeviceMemory,
    heap: usize,
    pub size: u64,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.allocator.context.drain_if_ruined();
        // SAFETY: the memory is this value's, or null, and no work uses it.
        unsafe { (self.allocator.context.device()).free_memory(self.memory, None) };
        let mut counts = lock(&self.allocator.counts);
        counts.allocations -= 1;
        counts.heaps[self.heap].held_bytes -= self.size;
    }
}

/// A buffer that is destroyed on drop, by when its work has ended.
pub(crate) struct Buffer {
    context: Arc<Context>,
    pub handle: vk::Buffer,
}

impl Buffer {
    pub fn requirements(&self) -> vk::MemoryRequirements {
        // SAFETY: the buffer is live.
        unsafe { (self.context.device()).get_buffer_memory_requirements(self.handle) }
    }

    /// # Safety
    /// The buffer is sparse, or bound to memory.
    pub unsafe fn device_address(&self) -> Option<u64> {
        let info = vk::BufferDeviceAddressInfo::default().buffer(self.handle);
        // SAFETY: the caller's promise. With the feature, every buffer has the usage.
        let address = || unsafe { self.context.device().get_buffer_device_address(&info) };
        self.context.handles.has_device_addresses.then(address)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.context.drain_if_ruined();
        // SAFETY: the buffer is this value's, and no work uses it.
        unsafe { self.context.device().destroy_buffer(self.handle, None) };
    }
}
