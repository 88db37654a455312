//! Makes the driver look like a harder one, by standing between the backend and a few of its calls.
//!
//! It has a phone's two memory types, a coherent one and a cached one that is not. Both are the
//! real driver's first coherent type.

use ash::vk::{self, MemoryPropertyFlags as Flags};
use std::sync::{Mutex, MutexGuard, PoisonError};
use stowmem_vulkan::Handles;
use stowmem_vulkan_tests::{Rig, on_device};

/// Its `bufferImageGranularity`: the largest that Vulkan allows.
pub const IMAGE_PAGE: u64 = 128 << 10;

/// What the driver pretends, and what it has seen.
#[derive(Default)]
pub struct Driver {
    /// What allocations and submissions fail with.
    pub failure: Option<vk::Result>,
    /// The heap's budget, of which nobody else uses any.
    pub budget_bytes: Option<u64>,
    /// The size of each allocation so far. None is taken off the budget's usage when it is freed.
    pub allocations: Vec<u64>,
    /// Whether it asks for dedicated memory for images, and how many times it was given that.
    pub wants_dedicated: bool,
    pub dedicated: usize,
    /// The offset and size of each range.
    pub flushed: Vec<(u64, u64)>,
    pub invalidated: Vec<(u64, u64)>,
    real_type: u32,
}

static DRIVER: Mutex<Option<Driver>> = Mutex::new(None);
static REAL: Mutex<Option<Handles>> = Mutex::new(None);

/// A test that fails spoils nothing for the next.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn driver<T>(call: impl FnOnce(&mut Driver) -> T) -> T {
    call(lock(&DRIVER).get_or_insert_default())
}

fn real<T>(call: impl FnOnce(&Handles) -> T) -> T {
    call(lock(&REAL).as_ref().unwrap())
}

pub fn on_pretended_device(test: impl FnOnce(&Rig)) {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = lock(&ONE_AT_A_TIME);
    on_device(|rig| {
        (*lock(&DRIVER), *lock(&REAL)) = (None, Some(rig.handles.clone()));
        let Handles {
            instance, device, ..
        } = &mut rig.handles;
        let (mut first, mut second) = (instance.fp_v1_0().clone(), instance.fp_v1_1().clone());
        first.get_physical_device_memory_properties = memory_types;
        second.get_physical_device_properties2 = properties;
        second.get_physical_device_memory_properties2 = budget;
        *instance = ash::Instance::from_parts_1_3(
            instance.handle(),
            first,
            second,
            instance.fp_v1_3().clone(),
        );
        let calls = ash::DeviceFnV1_0 {
            allocate_memory,
            queue_submit,
            get_buffer_memory_requirements,
            flush_mapped_memory_ranges,
            invalidate_mapped_memory_ranges,
            ..device.fp_v1_0().clone()
        };
        let (second, third, fourth) = (
            device.fp_v1_1().clone(),
            device.fp_v1_2().clone(),
            device.fp_v1_3().clone(),
        );
        let second = ash::DeviceFnV1_1 {
            get_image_memory_requirements2,
            ..second
        };
        *device = ash::Device::from_parts_1_3(device.handle(), calls, second, third, fourth);
        test(rig);
    });
}

unsafe extern "system" fn memory_types(
    physical: vk::PhysicalDevice,
    out: *mut vk::PhysicalDeviceMemoryProperties,
) {
    // SAFETY: here and below, the backend's arguments are as Vulkan asks.
    let table = real(|it| unsafe { it.instance.get_physical_device_memory_properties(physical) });
    let is_coherent = |it: &vk::MemoryType| it.property_flags.contains(Flags::HOST_COHERENT);
    let index = table.memory_types.iter().position(is_coherent).unwrap();
    driver(|it| it.real_type = index as u32);
    let kind = |flag| {
        vk::MemoryType::default().property_flags(Flags::DEVICE_LOCAL | Flags::HOST_VISIBLE | flag)
    };
    let phone = vk::PhysicalDeviceMemoryProperties::default()
        .memory_heaps(&[table.memory_heaps[table.memory_types[index].heap_index as usize]])
        .memory_types(&[Flags::HOST_COHERENT, Flags::HOST_CACHED].map(kind));
    // SAFETY: as above.
    unsafe { out.write(phone) };
}

unsafe extern "system" fn properties(
    physical: vk::PhysicalDevice,
    out: *mut vk::PhysicalDeviceProperties2<'_>,
) {
    // SAFETY: as above.
    real(|it| unsafe {
        it.instance
            .get_physical_device_properties2(physical, &mut *out);
        (*out).properties.limits.buffer_image_granularity = IMAGE_PAGE;
    });
}

unsafe extern "system" fn get_image_memory_requirements2(
    _: vk::Device,
    info: *const vk::ImageMemoryRequirementsInfo2<'_>,
    out: *mut vk::MemoryRequirements2<'_>,
) {
    // SAFETY: as above, and the backend always asks about dedicated memory.
    unsafe {
        real(|it| it.device.get_image_memory_requirements2(&*info, &mut *out));
        (*out).memory_requirements.memory_type_bits = 0b11;
        let dedication = &mut *(*out).p_next.cast::<vk::MemoryDedicatedRequirements<'_>>();
        dedication.prefers_dedicated_allocation |= driver(|it| u32::from(it.wants_dedicated));
    }
}

unsafe extern "system" fn budget(
    _: vk::PhysicalDevice,
    out: *mut vk::PhysicalDeviceMemoryProperties2<'_>,
) {
    // SAFETY: the backend asks this only for the budget.
    let out = unsafe {
        &mut *(*out)
            .p_next
            .cast::<vk::PhysicalDeviceMemoryBudgetPropertiesEXT<'_>>()
    };
    (out.heap_budget[0], out.heap_usage[0]) = driver(|it| {
        (
            it.budget_bytes.unwrap_or(u64::MAX),
            it.allocations.iter().sum(),
        )
    });
}

unsafe extern "system" fn get_buffer_memory_requirements(
    _: vk::Device,
    buffer: vk::Buffer,
    out: *mut vk::MemoryRequirements,
) {
    // SAFETY: as above.
    real(|it| unsafe {
        out.write(
            it.device
                .get_buffer_memory_requirements(buffer)
                .memory_type_bits(0b11),
        )
    });
}

unsafe extern "system" fn allocate_memory(
    device: vk::Device,
    info: *const vk::MemoryAllocateInfo<'_>,
    callbacks: *const vk::AllocationCallbacks<'_>,
    out: *mut vk::DeviceMemory,
) -> vk::Result {
    driver(|driver| {
        // SAFETY: as above.
        driver.failure.unwrap_or_else(|| unsafe {
            let info = (*info).memory_type_index(driver.real_type);
            driver.allocations.push(info.allocation_size);
            let chain = std::iter::successors(
                info.p_next.cast::<vk::BaseInStructure<'_>>().as_ref(),
                |it| it.p_next.as_ref(),
            );
            driver.dedicated += chain
                .filter(|it| it.s_type == vk::StructureType::MEMORY_DEDICATED_ALLOCATE_INFO)
                .count();
            real(|it| (it.device.fp_v1_0().allocate_memory)(device, &info, callbacks, out))
        })
    })
}

unsafe extern "system" fn queue_submit(
    queue: vk::Queue,
    count: u32,
    work: *const vk::SubmitInfo<'_>,
    fence: vk::Fence,
) -> vk::Result {
    // SAFETY: as above.
    let submit =
        || real(|it| unsafe { (it.device.fp_v1_0().queue_submit)(queue, count, work, fence) });
    driver(|it| it.failure).unwrap_or_else(submit)
}

unsafe extern "system" fn flush_mapped_memory_ranges(
    device: vk::Device,
    count: u32,
    range: *const vk::MappedMemoryRange<'_>,
) -> vk::Result {
    // SAFETY: as above.
    unsafe {
        driver(|it| it.flushed.push(((*range).offset, (*range).size)));
        real(|it| (it.device.fp_v1_0().flush_mapped_memory_ranges)(device, count, range))
    }
}

unsafe extern "system" fn invalidate_mapped_memory_ranges(
    device: vk::Device,
    count: u32,
    range: *const vk::MappedMemoryRange<'_>,
) -> vk::Result {
    // SAFETY: as above.
    unsafe {
        driver(|it| it.invalidated.push(((*range).offset, (*range).size)));
        real(|it| (it.device.fp_v1_0().invalidate_mapped_memory_ranges)(device, count, range))
    }
}
