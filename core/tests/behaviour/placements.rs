//! What is particular to the buddy, the stack and the size classes.

use crate::rig::{A, B, Done, Waits, device, on};
use stowmem_core::backend::Window;
use stowmem_core::internal::Bare;
use stowmem_core::internal::PoolInternals;
use stowmem_core::{
    BareHeap, Buddy, Error, Fixed, Heap, KIB, Limit, MIB, Mark, Pool, Request, SizeClasses, Stack,
};
use stowmem_sim::{Call, Fault};

type Room = Fixed<256, 16, 3>;

#[test]
fn a_buddy_rounds_to_powers_of_two_and_rejoins() {
    let mut buddy = Bare::new(Buddy::<Room>::new(), Window::new(0, 4096));
    let blocks = [1, 1025, 257, 256].map(|size| buddy.alloc(size).unwrap());
    let places = blocks
        .each_ref()
        .map(|block| (block.address(), block.size()));
    assert_eq!(places, [(0, 256), (2048, 2048), (512, 512), (256, 256)]);
    blocks
        .into_iter()
        .for_each(|block| buddy.free(block).unwrap());
    assert!(buddy.alloc(4096).is_ok());
}

#[test]
fn a_buddy_uses_every_granule_of_any_region() {
    for (base, size) in [
        (0, 513 * 16),
        (48, 1000),
        (7, 2049),
        ((1 << 63) - 100, 777),
        (u64::MAX - 999, 999),
    ] {
        let mut buddy = Bare::new(
            Buddy::<Fixed<600>>::new().granule(16),
            Window::new(base, size),
        );
        let mut addresses: Vec<_> =
            std::iter::from_fn(|| Some(buddy.alloc(1).ok()?.address())).collect();
        addresses.sort_unstable();
        let granules = base.div_ceil(16)..(base + size) / 16;
        assert_eq!(
            addresses,
            granules.map(|granule| granule * 16).collect::<Vec<_>>()
        );
        buddy.check().unwrap();
    }
}

#[test]
fn a_buddy_serves_both_the_whole_and_aligned_parts_of_an_unaligned_region() {
    let mut buddy = Bare::new(Buddy::<Room>::new(), Window::new(256, MIB));
    for (size, align) in [(MIB, 1), (4096, 4096), (256, 64 * KIB), (MIB, 1)] {
        let block = buddy.alloc(Request::new(size).align(align)).unwrap();
        assert_eq!(block.address() % align, 0);
        buddy.free(block).unwrap();
    }
}

#[test]
fn a_buddy_tells_fragmented_from_full() {
    let mut buddy = Bare::new(Buddy::<Room>::new(), Window::new(0, 1024));
    let [_first, second, third, _last] = [256; 4].map(|size| buddy.alloc(size).unwrap());
    assert_eq!(
        buddy.alloc(1),
        Err(Error::DeviceFull {
            requested_bytes: 256,
            free_bytes: 0
        })
    );
    [second, third]
        .into_iter()
        .for_each(|block| buddy.free(block).unwrap());
    let fragmented = Error::Fragmented {
        requested_bytes: 512,
        free_bytes: 512,
        largest_free_bytes: 256,
    };
    assert_eq!(buddy.alloc(512), Err(fragmented));
}

#[test]
fn bad_settings_are_errors_at_the_first_request() {
    for align in [0, 3, u64::MAX] {
        let bad = Some(Error::BadAlignment { align });
        assert_eq!(
            Bare::new(Buddy::<Room>::new().granule(align), device(MIB))
                .alloc(9)
                .err(),
            bad
        );
        assert_eq!(
            Bare::new(Stack::<Room>::new(MIB).granule(align), device(MIB))
                .alloc(9)
                .err(),
            bad
        );
        assert_eq!(
            Bare::new(SizeClasses::<Room>::exact().granule(align), device(MIB))
                .alloc(9)
                .err(),
            bad
        );
        let mut heap = Pool::new(Heap::<Room>::new().granule(align), device(MIB));
        assert_eq!(heap.alloc(9).err(), bad);
        assert_eq!(
            BareHeap::<Room>::with_granule(align)
                .add_range(0, MIB)
                .err(),
            bad
        );
        let classes =
            Bare::new(SizeClasses::<Room>::per_doubling(align as u32), device(MIB)).alloc(9);
        assert!(matches!(classes, Err(Error::InvalidArgument(_))));
    }
}

#[test]
fn a_block_freed_out_of_order_is_reclaimed_with_the_one_above() {
    let mut pool = Pool::new(Stack::<Room>::new(4 * MIB), device(64 * MIB));
    let [first, second] = [MIB; 2].map(|size| pool.alloc(size).unwrap());
    pool.free(first).unwrap();
    assert_eq!(pool.placement().stats().left_bytes, 2 * MIB);
    pool.free(second).unwrap();
    assert_eq!(pool.placement().stats().left_bytes, 4 * MIB);
}

#[test]
fn a_stack_overflows_to_the_backend_and_keeps_both_high_water_marks() {
    let mut pool = Pool::new(Stack::<Room>::new(4096), device(16 * KIB));
    let inside = |pool: &mut Pool<_, _>, _: &_| {
        assert!(matches!(
            pool.alloc(13 * KIB),
            Err(Error::DeviceFull { .. })
        ));
        pool.scoped(2048, |pool, _| pool.stats().held_bytes.current)
            .unwrap()
    };
    assert_eq!(pool.scoped(3000, inside), Ok(6144));
    assert_eq!(pool.backend().held_bytes(), 4096);
    pool.trim(0).unwrap();
    assert_eq!(
        pool.placement().stats().to_string(),
        "stack: 4096 of 4096 bytes left, peak use 3072; overflow: 0 bytes, peak 2048"
    );
}

#[test]
fn a_stack_of_no_capacity_overflows_every_request() {
    let mut pool = Pool::new(Stack::<Room>::new(0), device(MIB));
    let _blocks = [1; 3].map(|size| pool.alloc(size).unwrap());
    assert_eq!(
        (
            pool.backend().calls(Call::Acquire),
            pool.placement().stats().overflow_bytes
        ),
        (3, 768)
    );
}

#[test]
fn a_borrowed_region_is_aligned_and_never_given_back() {
    // SAFETY: nothing touches the memory.
    let stack = unsafe { Stack::<Room>::borrowed(0x1010, 4096) };
    let mut pool = Pool::new(stack, Window::new(0, 0));
    let blocks = [1, 300, 3000].map(|size| pool.alloc(size).unwrap());
    assert_eq!(
        blocks.each_ref().map(|block| block.address()),
        [0x1100, 0x1200, 0x1400]
    );
    assert!(pool.alloc(1).unwrap_err().is_shortage());
    blocks
        .into_iter()
        .for_each(|block| pool.free(block).unwrap());
    assert_eq!((pool.trim(0), pool.stats().held_bytes.total), (Ok(0), 0));
    assert_eq!(pool.alloc(1).unwrap().address(), 0x1100);
    pool.check().unwrap();
}

#[test]
fn a_stack_waits_only_for_the_timelines_that_used_the_range() {
    let mut pool = Pool::new(Stack::<Room>::new(4096), Window::new(0, 4096));
    let [low, high] = [A, B].map(|timeline| pool.alloc(on(timeline, 1024)).unwrap());
    pool.free_after(high, Mark::new(B, 2)).unwrap();
    pool.free_after(low, Mark::new(A, 1)).unwrap();
    let mut waits = Waits::default();
    assert_eq!(pool.alloc_with(1024, &mut waits).unwrap().address(), 0);
    assert_eq!(waits.0, [Mark::new(A, 1)]);
    assert!(pool.try_alloc(&on(A, 1024)).is_none() && pool.try_alloc(&on(B, 1024)).is_some());
}

#[test]
fn size_classes_reuse_the_newest_block_with_no_backend_call() {
    let mut pool = Pool::new(SizeClasses::<Room>::exact().granule(1), device(MIB));
    let blocks = [10, 200, 200].map(|size| pool.alloc(size).unwrap());
    let [first, _, third] = blocks.each_ref().map(|block| block.address());
    blocks
        .into_iter()
        .for_each(|block| pool.free(block).unwrap());
    let calls = pool.backend().total_calls();
    assert_eq!(
        [10, 200].map(|size| pool.alloc(size).unwrap().address()),
        [first, third]
    );
    assert_eq!(pool.backend().total_calls(), calls);
}

#[test]
fn classes_are_even_steps_between_powers_of_two() {
    let pool = Pool::new(SizeClasses::<Room>::per_doubling(4), device(MIB));
    let sizes = [1, 257, 4096, 4097, 5121, 8191].map(|size| pool.size_for(&size.into()).unwrap());
    assert_eq!(sizes, [256, 512, 4096, 5120, 6144, 8192]);
}

#[test]
fn the_idle_limit_holds_after_every_free_and_refuses_nothing() {
    for limit in [0, 256, 10_000] {
        let mut rng = fastrand::Rng::with_seed(limit);
        let mut pool = Pool::new(
            SizeClasses::<Room>::exact().idle_limit(Limit::Bytes(limit)),
            device(64 * MIB),
        );
        let blocks: Vec<_> = (0..200)
            .map(|_| pool.alloc(1 << rng.u32(..15)).unwrap())
            .collect();
        let mut most_idle = 0;
        for block in blocks {
            pool.free(block).unwrap();
            most_idle = most_idle.max(pool.stats().idle_bytes());
        }
        assert!(
            (limit / 2..=limit).contains(&most_idle),
            "{most_idle} of {limit}"
        );
    }
}

#[test]
fn a_full_cache_follows_a_workload_that_changes() {
    let mut pool = Pool::new(
        SizeClasses::<Room>::exact().idle_limit(Limit::Bytes(4096)),
        device(MIB),
    );
    for size in [4096, 1024, 1024, 1024] {
        pool.scoped(size, |_, _| ()).unwrap();
    }
    assert_eq!(pool.backend().calls(Call::Acquire), 2);
}

#[test]
fn blocks_past_the_idle_limit_go_back_once_they_can() {
    let mut pool = Pool::new(
        SizeClasses::<Room>::exact().idle_limit(Limit::Bytes(0)),
        device(MIB),
    );
    let [busy, refused] = [256, 512].map(|size| pool.alloc(size).unwrap());
    pool.free_after(busy, Mark::new(A, 1)).unwrap();
    pool.backend().inject(Fault::nth(0).of(Call::Release));
    pool.free(refused).unwrap();
    assert_eq!(pool.stats().idle_bytes(), 768);
    let _block = pool.alloc_with(1024, &mut Done).unwrap();
    assert_eq!(pool.stats().idle_bytes(), 0);
}

#[test]
fn size_classes_flush_and_retry_before_they_fail() {
    let mut pool = Pool::new(SizeClasses::<Room>::exact(), device(MIB));
    pool.scoped(MIB - 256, |_, _| ()).unwrap();
    let _all = pool.alloc(MIB).unwrap();
    assert!(matches!(pool.alloc(1), Err(Error::DeviceFull { .. })));
}
