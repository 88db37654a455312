//! Pools on pools, routers, and pools shared between threads.

use crate::rig::{A, B, Done, device, on};
use std::cell::Cell;
use stowmem_core::backend::{RawStream, Window};
use stowmem_core::{
    Backend, Buddy, BudgetCell, Budgets, Error, Fixed, Heap, KIB, Limit, LockedPool, MIB, Mark,
    Placement, Pool, Request, Router, SizeClasses, Stack, Unshared, name,
};

type Room = Fixed<64, 16, 3>;

fn locked<P: Placement, B: Backend>(placement: P, backend: B) -> LockedPool<P, B, (), Unshared> {
    LockedPool::new(placement, backend)
}

#[test]
fn a_static_pool_serves_threads_within_a_static_budget() {
    static LIMIT: BudgetCell = BudgetCell::new(name!("threads"), Limit::Bytes(4 * KIB));
    static POOL: LockedPool<Buddy<Room>, Window, Budgets> = LockedPool::with_budgets(
        Buddy::new(),
        Window::new(1 << 40, MIB),
        Budgets::handed_out(LIMIT.budget()),
    );
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for _ in 0..500 {
                    assert!(POOL.alloc(8 * KIB).is_err());
                    drop(POOL.scoped(KIB).unwrap());
                }
            });
        }
    });
    assert_eq!(
        (POOL.stats().blocks.total, LIMIT.budget().used_bytes()),
        (2000, 0)
    );
    POOL.check().unwrap();
}

#[test]
fn a_scoped_block_goes_back_under_its_mark() {
    let pool = locked(Stack::<Room>::new(MIB), Window::new(0, MIB));
    let mut scratch = pool.scoped(on(A, MIB)).unwrap();
    scratch.free_after(Mark::new(A, 1));
    drop(scratch);
    assert_eq!(
        pool.alloc(on(B, 1)),
        Err(Error::WouldBlock {
            mark: Mark::new(A, 1)
        })
    );
}

#[test]
fn a_parent_or_a_sibling_can_ask_for_idle_memory() {
    let parent = locked(Heap::<Room>::new(), device(MIB));
    let (one, two) = (
        locked(SizeClasses::<Room>::exact(), &parent),
        locked(Buddy::<Room>::new(), &parent),
    );
    drop(one.scoped(MIB).unwrap());
    assert!(two.alloc(MIB).is_err());
    two.free(two.alloc_reclaiming(MIB, &mut (), &[&one]).unwrap())
        .unwrap();
    assert!(parent.alloc(MIB).is_err());
    assert!(parent.alloc_reclaiming(MIB, &mut (), &[&one, &two]).is_ok());
}

#[test]
fn a_handler_runs_unlocked_once_and_only_on_a_shortage() {
    let pool = locked(Heap::<Room>::new(), device(MIB));
    let _all = pool.alloc(MIB).unwrap();
    let calls = Cell::new(0);
    let boastful = || {
        calls.set(calls.get() + 1);
        pool.stats().held_bytes.current
    };
    for size in [1, 0, 2 * MIB] {
        assert!(pool.alloc_reclaiming(size, &mut (), &[&boastful]).is_err());
    }
    assert_eq!(calls.get(), 1);
}

#[test]
fn a_parent_learns_from_its_child_what_has_finished() {
    let parent = locked(Heap::<Room>::new(), device(MIB));
    let mut child = Pool::new(
        SizeClasses::<Room>::exact().idle_limit(Limit::Bytes(0)),
        &parent,
    );
    let (mark, block) = (Mark::new(A, 1), child.alloc(on(A, MIB)).unwrap());
    child.free_after(block, mark).unwrap();
    assert_eq!(child.stats().held_bytes.current, 0);
    assert_eq!(child.alloc(on(B, MIB)), Err(Error::WouldBlock { mark }));
    assert!(child.alloc_with(on(B, MIB), &mut Done).is_ok());
}

#[test]
fn a_locked_pool_that_has_moved_offers_its_devices_copies() {
    let pool = locked(Heap::<Room>::new(), device(MIB));
    let region = pool.acquire(Request::new(4)).unwrap();
    let pool = Box::new(pool);
    // SAFETY: the region is out, and nothing else uses it.
    unsafe {
        pool.copies()
            .unwrap()
            .fill(RawStream::DEFAULT, region.address, 7, 4)
    }
    .unwrap();
    pool.streams().unwrap().sync_device().unwrap();
    assert_eq!(pool.backend().peek(region.address, 4), Some(vec![7; 4]));
    assert!(pool.pages().is_none() && pool.alloc(4).is_ok());
}

#[test]
fn a_router_of_placements_moves_idle_memory_between_its_sides() {
    let router = Router::new(4 * KIB, SizeClasses::<Room>::exact(), Buddy::<Room>::new());
    let mut pool = Pool::new(router, device(MIB));
    for (size, rounded) in [
        (3 * KIB, 3 * KIB),
        (MIB, MIB),
        (4 * KIB, 4 * KIB),
        (5 * KIB, 8 * KIB),
    ] {
        assert_eq!(pool.scoped(size, |_, block| block.size()), Ok(rounded));
    }
}

#[test]
fn a_router_of_pools_gives_each_region_back_to_its_own_side() {
    let small = locked(Buddy::<Room>::new(), Window::new(0, MIB));
    let large = locked(Heap::<Room>::new(), Window::new(MIB, MIB));
    let router = Router::new(3000, &small, &large);
    // The buddy would round the second past the threshold.
    for (size, is_small) in [(2048, true), (2049, false), (3000, false), (3001, false)] {
        let region = router.acquire(Request::new(size)).unwrap();
        assert_eq!(region.address < MIB, is_small, "{size}");
        // SAFETY: the region is the router's, and was never used.
        unsafe { router.release(region) }.unwrap();
    }
    assert_eq!(
        (small.stats().blocks.current, large.stats().blocks.current),
        (0, 0)
    );
}
