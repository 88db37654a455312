//! Promises that a pool keeps whatever its placement.

use crate::rig::{A, B, Done, Waits, device, on};
use stowmem_core::backend::Window;
use stowmem_core::internal::PoolInternals;
use stowmem_core::{
    Block, Buddy, BudgetCell, Budgets, Error, Fixed, Heap, Limit, LockedPool, MIB, Mark, Placement,
    Pool, Request, Router, SizeClasses, Stack, name,
};
use stowmem_sim::{Call, Fault, Sim};

type Room = Fixed<64, 64, 3>;

macro_rules! for_each_placement {
    ($(fn $test:ident($make:ident) $body:block)+) => {$(
        #[test]
        fn $test() {
            fn promise<P: Placement>($make: impl Fn() -> P) {
                println!("{}", std::any::type_name::<P>());
                $body
            }
            promise(Heap::<Room>::new);
            promise(Buddy::<Room>::new);
            promise(SizeClasses::<Room>::exact);
            promise(|| Stack::<Room>::new(MIB));
            promise(|| Router::new(512, SizeClasses::<Room>::exact(), Heap::<Room>::new()));
        }
    )+};
}

for_each_placement! {
    fn each_bad_request_has_its_own_error_and_changes_nothing(make) {
        let mut pool = Pool::new(make(), device(64 * MIB));
        let _block = pool.alloc(1000).unwrap();
        let before = pool.stats();
        assert_eq!(pool.alloc(0), Err(Error::ZeroSize));
        for align in [0, 3, u64::MAX] {
            assert_eq!(pool.alloc(Request::new(1).align(align)), Err(Error::BadAlignment { align }));
        }
        for requested_bytes in [u64::MAX, u64::MAX - 254] {
            assert_eq!(pool.alloc(requested_bytes), Err(Error::SizeOverflow { requested_bytes }));
        }
        assert!(matches!(pool.alloc(1 << 63), Err(Error::NeverFits { .. })));
        assert_eq!(pool.alloc(Request::new(1).tag(&"x".repeat(48))), Err(Error::NameTooLong { len: 48 }));
        assert_eq!(pool.stats(), before);
        pool.check().unwrap();
    }

    fn huge_requests_on_a_boundless_device_never_wrap_around(make) {
        let mut pool = Pool::new(make(), Sim::builder().pages(false).build().unwrap());
        for size in [1, 1 << 62, 1 << 63, (1 << 63) + 1, u64::MAX - 255] {
            for align in [1, 1 << 40, 1 << 63] {
                if let Ok(block) = pool.alloc(Request::new(size).align(align)) {
                    assert!(block.address() % align == 0 && block.address().checked_add(size).is_some());
                }
                pool.check().unwrap();
            }
        }
    }

    fn stale_and_foreign_handles_are_handed_back(make) {
        let (mut pool, mut other) = (Pool::new(make(), device(MIB)), Pool::new(make(), device(MIB)));
        let raw = pool.alloc(256).unwrap().into_raw();
        assert_eq!(other.free(Block::from_raw(raw)).unwrap_err().error, Error::ForeignHandle);
        let _twin = other.alloc(256).unwrap();
        let rejected = other.free(Block::from_raw(raw)).unwrap_err();
        assert_eq!(rejected.error, Error::ForeignHandle);
        pool.free(rejected.value).unwrap();
        assert_eq!(pool.free(Block::from_raw(raw)).unwrap_err().error, Error::StaleHandle);
        let successor = pool.alloc(256).unwrap();
        assert_eq!(successor.address(), Block::from_raw(raw).address());
        assert_eq!(pool.free(Block::from_raw(raw)).unwrap_err().error, Error::StaleHandle);
        assert_eq!(pool.stats().blocks.current, 1);
    }

    fn full_bookkeeping_is_an_error_and_freeing_needs_none(make) {
        let mut pool = Pool::new(make(), device(64 * MIB));
        let blocks: Vec<_> = std::iter::from_fn(|| pool.alloc(256).ok()).collect();
        assert!(blocks.len() > 32);
        assert!(matches!(pool.alloc(256), Err(Error::BookkeepingFull { .. })));
        // Neighbours on different timelines can't merge, and there is no table for timeline 9.
        let timelines = [A, B, stowmem_core::Timeline::new(9).unwrap()];
        for (block, timeline) in blocks.into_iter().zip(timelines.into_iter().cycle()) {
            pool.free_after(block, Mark::new(timeline, 1)).unwrap();
            pool.check().unwrap();
        }
        pool.trim_with(0, &mut Done).unwrap();
        assert_eq!(pool.backend().held_bytes(), 0);
    }

    fn a_failure_poisons_nothing(make) {
        let mut pool = Pool::new(make(), device(64 * MIB));
        assert!(matches!(pool.alloc(128 * MIB), Err(Error::NeverFits { .. })));
        assert!(pool.alloc(MIB).is_ok());
    }

    fn the_maximum_can_be_reached_after_a_small_start(make) {
        let cell: BudgetCell = BudgetCell::new(name!("most"), Limit::Bytes(1024));
        let mut pool = Pool::with_budgets(make(), device(64 * MIB), Budgets::held(cell.budget()));
        let small = pool.alloc(256).unwrap();
        pool.free(small).unwrap();
        let _all = pool.alloc(1024).unwrap();
        assert!(matches!(pool.alloc(1), Err(Error::OverLimit { budget, .. }) if budget == "most"));
        assert_eq!(pool.backend().peak_held_bytes(), 1024);
    }

    fn a_tiny_region_is_an_error_or_stays_in_bounds(make) {
        for size in [0, 1, 15, 17, 255, 256, 257, 511] {
            for base in [0, 1, 255, u64::MAX - 511, u64::MAX] {
                let mut pool = Pool::new(make(), Window::new(base, size));
                match pool.alloc(1) {
                    Ok(block) => assert!(block.address() >= base && block.address() - base + block.size() <= size),
                    Err(error) => assert!(error.is_out_of_memory() && (base > 0 || size < 256), "{error}"),
                }
                pool.check().unwrap();
            }
        }
    }

    fn busy_memory_is_neither_given_back_nor_given_to_another_timeline(make) {
        let mut pool = Pool::new(make(), device(MIB));
        let (mark, block) = (Mark::new(A, 1), pool.alloc(on(A, MIB)).unwrap());
        pool.free_after(block, mark).unwrap();
        assert_eq!(pool.trim(0), Ok(0));
        assert_eq!(pool.survey(&mut ()).waiting_bytes, MIB);
        assert_eq!(pool.survey(&mut Done).waiting_bytes, 0);
        assert_eq!(pool.alloc(on(B, MIB)), Err(Error::WouldBlock { mark }));

        let again = pool.try_alloc(&on(A, MIB)).unwrap();
        pool.free_after(again, mark).unwrap();
        let mut waits = Waits::default();
        let ordered = pool.alloc_with(on(B, MIB), &mut waits).unwrap();
        assert_eq!(waits.0, [mark]);
        pool.free_after(ordered, Mark::new(B, 1)).unwrap();
        assert_eq!(pool.trim_with(0, &mut Done), Ok(MIB));
    }

    fn idle_memory_is_not_stranded_on_a_timeline(make) {
        let mut pool = Pool::new(make(), device(MIB));
        let block = pool.alloc(on(A, MIB / 2)).unwrap();
        pool.free_after(block, Mark::new(A, 1)).unwrap();
        assert!(pool.alloc_with(on(B, MIB), &mut Done).is_ok());
    }

    fn a_drop_waits_for_busy_memory_and_gives_everything_back(make) {
        let (sim, cell) = (device(4 * MIB), BudgetCell::<stowmem_core::Spin>::new(name!("both"), Limit::Unlimited));
        let mut pool = Pool::with_budgets(make(), &sim, Budgets::both(cell.budget(), cell.budget()));
        let (_leaked, block) = (pool.alloc(256).unwrap(), pool.alloc(4096).unwrap());
        sim.work(stowmem_core::backend::RawStream::DEFAULT, block.address(), 4096);
        pool.free_after(block, Mark::new(A, 1)).unwrap();
        drop(pool);
        sim.assert_clean();
        assert_eq!(cell.budget().used_bytes(), 0);
    }

    fn a_backend_failure_restores_every_count(make) {
        let cell: BudgetCell = BudgetCell::new(name!("both"), Limit::Unlimited);
        let mut pool = Pool::with_budgets(make(), device(MIB), Budgets::both(cell.budget(), cell.budget()));
        pool.backend().inject(Fault::nth(0).of(Call::Acquire));
        assert!(matches!(pool.alloc(Request::new(256).tag("lost")), Err(Error::Backend(_))));
        assert_eq!((pool.stats(), pool.tags().count()), (Default::default(), 0));
        assert_eq!((cell.budget().used_bytes(), cell.budget().stats().peak_bytes), (0, 0));
        assert!(pool.alloc(256).is_ok());
    }

    fn a_dropped_child_hands_its_marks_to_its_parent_without_a_wait(make) {
        let parent: LockedPool<_, _> = LockedPool::new(Heap::<Room>::new(), device(MIB));
        let mark = Mark::new(A, 7);
        let mut child = Pool::new(make(), &parent);
        let block = child.alloc(on(A, MIB)).unwrap();
        child.free_after(block, mark).unwrap();
        drop(child);
        assert_eq!(parent.backend().host_waits(), 0);
        assert_eq!(parent.alloc(on(B, MIB)), Err(Error::WouldBlock { mark }));

        // The next child on that timeline gets the memory at once, and the mark with it.
        let mut heir = Pool::new(Buddy::<Room>::new(), &parent);
        let _block = heir.alloc(on(A, 256)).unwrap();
        assert_eq!(heir.alloc(on(B, 256)), Err(Error::WouldBlock { mark }));
    }

    fn a_child_never_passes_off_busy_memory_as_idle(make) {
        let parent: LockedPool<_, _> = LockedPool::new(Heap::<Room>::new(), Window::new(0, MIB));
        let mut child = Pool::new(make(), &parent);
        let blocks = [A, B].map(|timeline| child.alloc(on(timeline, MIB / 2)).unwrap());
        for (block, timeline) in blocks.into_iter().zip([A, B]) {
            child.free_after(block, Mark::new(timeline, 1)).unwrap();
        }
        drop(child);
        assert!(parent.alloc(256).is_err());
    }
}
