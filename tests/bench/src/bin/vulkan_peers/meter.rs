//! Counts the memory that an allocator takes, by standing between it and the driver.

use std::collections::BTreeMap;
use std::sync::{Mutex, OnceLock};
use stowmem::vulkan::ash::{self, vk};

/// What has been taken since the last [`take_reading`].
pub struct Reading {
    pub allocate_calls: u64,
    pub peak_bytes: u64,
    held_bytes: u64,
    sizes: BTreeMap<vk::DeviceMemory, u64>,
}

const NOTHING: Reading = Reading {
    allocate_calls: 0,
    peak_bytes: 0,
    held_bytes: 0,
    sizes: BTreeMap::new(),
};
static READING: Mutex<Reading> = Mutex::new(NOTHING);
static DRIVER: OnceLock<ash::DeviceFnV1_0> = OnceLock::new();

/// The same device, with its memory counted. A process can meter only one.
pub fn metered(device: &ash::Device) -> ash::Device {
    let calls = ash::DeviceFnV1_0 {
        allocate_memory,
        free_memory,
        ..DRIVER.get_or_init(|| device.fp_v1_0().clone()).clone()
    };
    ash::Device::from_parts_1_3(
        device.handle(),
        calls,
        device.fp_v1_1().clone(),
        device.fp_v1_2().clone(),
        device.fp_v1_3().clone(),
    )
}

/// Call it once the allocator is gone.
pub fn take_reading() -> Reading {
    let reading = std::mem::replace(&mut *READING.lock().unwrap(), NOTHING);
    assert_eq!(reading.held_bytes, 0, "an allocator leaked");
    reading
}

unsafe extern "system" fn allocate_memory(
    device: vk::Device,
    info: *const vk::MemoryAllocateInfo<'_>,
    callbacks: *const vk::AllocationCallbacks<'_>,
    memory: *mut vk::DeviceMemory,
) -> vk::Result {
    // SAFETY: the allocator's arguments are as Vulkan asks.
    let result = unsafe { (DRIVER.wait().allocate_memory)(device, info, callbacks, memory) };
    let mut reading = READING.lock().unwrap();
    reading.allocate_calls += 1;
    if result == vk::Result::SUCCESS {
        // SAFETY: as above, and the driver has written the handle.
        let (memory, size) = unsafe { (*memory, (*info).allocation_size) };
        reading.sizes.insert(memory, size);
        reading.held_bytes += size;
        reading.peak_bytes = reading.peak_bytes.max(reading.held_bytes);
    }
    result
}

unsafe extern "system" fn free_memory(
    device: vk::Device,
    memory: vk::DeviceMemory,
    callbacks: *const vk::AllocationCallbacks<'_>,
) {
    let mut reading = READING.lock().unwrap();
    reading.held_bytes -= reading.sizes.remove(&memory).unwrap_or(0);
    // SAFETY: the allocator's arguments are as Vulkan asks.
    unsafe { (DRIVER.wait().free_memory)(device, memory, callbacks) };
}
