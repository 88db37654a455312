use allocator_api2::alloc::{Allocator, Layout};
use allocator_api2::vec::Vec;
use hashbrown::HashMap;
use std::hash::RandomState;
use stowmem::{Budget, Device, Error, HostAllocator, MIB, cuda::Cuda};
use stowmem_host::Host;

fn host(limit: u64) -> Device {
    Device::builder(Host::new()).limit(limit).build().unwrap()
}

#[test]
fn a_map_stops_at_its_budget_and_keeps_its_entries() {
    let (device, budget) = (host(64 * MIB), Budget::new("join", MIB).unwrap());
    let allocator = HostAllocator::new(&device).unwrap().budget(&budget);
    let allocator = allocator.tag("table").unwrap();
    let mut map = HashMap::with_hasher_in(RandomState::new(), allocator.clone());
    while map.try_reserve(1).is_ok() {
        map.insert(map.len() as u64, map.len() as u64 * 3);
    }
    assert!(map.len() > 20_000 && map.iter().all(|(key, value)| key * 3 == *value));
    let refusal = allocator.last_refusal();
    assert!(matches!(refusal, Some(Error::OverLimit { budget, .. }) if budget == "join"));
    assert_eq!(device.tags()[0].blocks.current, 1);
    std::thread::spawn(move || drop(map)).join().unwrap();
    assert_eq!((budget.used_bytes(), device.stats().buffers), (0, 0));
}

#[test]
fn any_layout_is_honoured_or_refused() {
    let device = host(64 * MIB);
    let allocator = HostAllocator::new(&device).unwrap();
    for (size, align) in [(0, 1), (0, 4096), (1, 1), (300, 8), (10, 1 << 22)] {
        let layout = Layout::from_size_align(size, align).unwrap();
        let bytes = allocator.allocate(layout).unwrap();
        assert_eq!((bytes.len(), bytes.addr().get() % align), (size, 0));
        // SAFETY: it was just allocated, with this layout.
        unsafe { allocator.deallocate(bytes.cast(), layout) };
    }
    let huge = Layout::from_size_align(isize::MAX as usize, 1).unwrap();
    assert!(allocator.allocate(huge).is_err());
    assert_eq!(device.stats().buffers, 0);
}

#[test]
fn a_later_buffer_never_sees_what_a_collection_left() {
    let device = host(2 * MIB);
    let mut padded = Vec::with_capacity_in(1 << 17, HostAllocator::new(&device).unwrap());
    padded.resize(1 << 17, (1_u8, 1_u64));
    drop(padded);
    let buffer = device.default_stream().alloc(2 * MIB).unwrap();
    assert!(
        buffer
            .as_slice::<u64>()
            .unwrap()
            .iter()
            .all(|&word| word == 0)
    );
}

#[test]
fn a_gpu_is_refused_and_its_pinned_pool_is_not() {
    stowmem_standin::run(|standin| {
        let device = Device::new(Cuda::open(0).unwrap()).unwrap();
        assert!(matches!(
            HostAllocator::new(&device),
            Err(Error::Unsupported(_))
        ));
        let mut pinned = Vec::new_in(HostAllocator::new(&device.host_memory().unwrap()).unwrap());
        pinned.extend(0..1000_u64);
        assert_eq!(pinned.iter().sum::<u64>(), 499_500);
        assert!(standin.pinned_bytes() >= 8000);
    });
}
