//! A locked pool does what a pool does, and describes itself as a backend.

use crate::rig::{A, B, device, on};
use std::cell::Cell;
use std::ptr::NonNull;
use stowmem_core::backend::{Capabilities, HostAccess, RawStream, Region, Window};
use stowmem_core::internal::PoolInternals;
use stowmem_core::{
    Backend, Budget, Budgets, Error, Growing, Heap, KIB, LockedPool, MIB, Mark, Pool, Request,
    Router, Stack,
};
use stowmem_sim::Sim;

fn locked(capacity: u64) -> LockedPool<Heap<Growing>, Sim> {
    LockedPool::new(Heap::new(), device(capacity))
}

#[test]
fn a_locked_pool_reshapes_blocks_and_accounts_for_them() {
    let pool = locked(MIB);
    let scope = pool.begin_scope();
    let (request, mut blocks) = (Request::new(0).tag("group"), Vec::new());
    pool.alloc_group(&[KIB; 2], request, Mark::IDLE, &mut (), |b| blocks.push(b))
        .unwrap();
    let mut last = blocks.pop().unwrap();
    pool.resize(&mut last, 4 * KIB, Mark::IDLE, &mut ())
        .unwrap();
    pool.keep(last, &[0..256, 512..768], Mark::IDLE, |b| blocks.push(b))
        .unwrap();
    assert_eq!(
        pool.end_scope(scope).unwrap().handed_out_bytes.peak,
        5 * KIB
    );

    let mut sizes = Vec::new();
    pool.walk(|block| sizes.push(block.size));
    assert_eq!(sizes, [KIB, 256, 256, 256, MIB - 1792]);
    assert_eq!(pool.survey(&mut ()).free_blocks, 2);

    pool.free(blocks.remove(0)).unwrap();
    pool.reset_peaks();
    let mut tags = Vec::new();
    pool.tags(|tag| tags.push((tag.to_string(), tag.blocks.peak)));
    let line = "\"group\": 512 bytes in 2 blocks (peak 512, total 5120)";
    assert_eq!(tags, [(line.into(), 2)]);
    assert!(pool.to_string().contains(line));
    assert_eq!(
        format!("{pool:?}"),
        format!("LockedPool({:?})", pool.stats())
    );

    blocks.into_iter().for_each(|b| pool.free(b).unwrap());
    assert!(!pool.to_string().contains("group"));
    assert_eq!(pool.trim(0), Ok(MIB));
}

#[test]
fn a_locked_pool_pays_from_a_reservation_and_refunds_its_budget_when_dropped() {
    let budget: Budget = Budget::new("out", 2 * KIB).unwrap();
    let budgets = Budgets::handed_out(budget.clone());
    let pool: LockedPool<_, _, _> =
        LockedPool::with_budgets(Stack::<Growing>::new(MIB), Window::new(0, MIB), budgets);
    let mut mine = budget.reserve(2 * KIB).unwrap();
    let [block, _leaked] = [KIB; 2].map(|size| pool.alloc_reserved(size, &mut mine, &mut ()));
    pool.free_reserved(block.unwrap(), Mark::IDLE, &mut mine)
        .unwrap();
    assert_eq!(mine.bytes(), KIB);
    drop(pool);
    assert_eq!(budget.used_bytes(), KIB);
}

#[test]
fn a_budget_can_be_reached_exactly_on_the_fast_path() {
    let budget: Budget = Budget::new("out", KIB).unwrap();
    let budgets = Budgets::handed_out(budget.child("child", KIB).unwrap());
    let mut pool = Pool::with_budgets(Stack::<Growing>::new(MIB), Window::new(0, MIB), budgets);
    pool.scoped(KIB, |_, _| ()).unwrap();
    assert!(pool.try_alloc(&KIB.into()).is_some());
    assert_eq!(budget.used_bytes(), KIB);
}

#[test]
fn a_request_larger_than_the_device_never_fits_whatever_its_budget_says() {
    let budget: Budget = Budget::new("out", 0).unwrap();
    let budgets = Budgets::handed_out(budget);
    let mut pool = Pool::with_budgets(Stack::<Growing>::new(MIB), Window::new(0, 0), budgets);
    let never = Error::NeverFits {
        requested_bytes: KIB,
        capacity_bytes: 0,
    };
    assert_eq!(pool.alloc(KIB), Err(never));
}

#[test]
fn a_holder_that_gives_nothing_back_causes_no_retry() {
    let pool = locked(MIB);
    let _theirs = pool.backend().acquire(Request::new(MIB)).unwrap();
    let calls = Cell::new(0);
    let empty = || {
        calls.set(pool.backend().total_calls());
        0
    };
    assert!(pool.alloc_reclaiming(KIB, &mut (), &[&empty]).is_err());
    assert_eq!(pool.backend().total_calls(), calls.get());
}

#[test]
fn a_locked_pool_offers_what_its_device_does() {
    let pool = locked(MIB);
    assert_eq!((pool.capacity(), pool.granule()), (Some(MIB), 256));
    assert!(pool.graphs().is_some() && pool.host_memory().is_some());
}

#[test]
fn a_router_has_the_memory_of_both_sides_and_the_abilities_that_they_share() {
    let (small, large, window) = (locked(MIB), locked(2 * MIB), Window::new(0, MIB));
    let pools = Router::new(KIB, &small, &large);
    assert_eq!((pools.capacity(), pools.granule()), (Some(3 * MIB), 256));
    assert_eq!(pools.capabilities(), Capabilities::MARKS);
    let mixed = Router::new(KIB, &small, &window);
    assert_eq!((mixed.capacity(), mixed.granule()), (Some(2 * MIB), 1));
    assert_eq!(mixed.capabilities(), Capabilities::NONE);
}

#[test]
fn a_region_that_rounding_sends_to_a_routers_large_side_goes_back_there() {
    let exact = Sim::builder().granule(1).build().unwrap();
    // The first rounds a request up to its granularity, and the second to its whole size.
    let sides: [&dyn Backend; 2] = [&locked(MIB), &Window::new(0, MIB)];
    for small in sides {
        let router = Router::new(1000, small, &exact);
        let region = router.acquire(Request::new(900)).unwrap();
        assert_eq!(exact.held_bytes(), 1001);
        // SAFETY: the region is the router's, and was never used.
        unsafe { router.release(region) }.unwrap();
        exact.assert_clean();
    }
}

#[test]
fn a_router_of_placements_has_the_finer_granule_and_all_that_either_borrowed() {
    // SAFETY: nothing touches the memory.
    let [small, large] = [(KIB, KIB), (MIB, 2 * KIB)]
        .map(|(address, size)| unsafe { Stack::<Growing>::borrowed(address, size) });
    let router = Router::new(KIB, small.granule(64), large);
    let pool: LockedPool<_, _> = LockedPool::new(router, Window::new(0, 0));
    assert_eq!((pool.capacity(), pool.granule()), (Some(3 * KIB), 64));
}

#[test]
fn a_child_that_no_one_mark_covers_waits_for_the_device_and_gives_everything_back() {
    let parent = locked(MIB);
    let mut child = Pool::new(Stack::<Growing>::new(MIB), &parent);
    for block in [A, B].map(|timeline| (child.alloc(on(timeline, KIB)).unwrap(), timeline)) {
        parent
            .backend()
            .work(RawStream::DEFAULT, block.0.address(), KIB);
        child.free_after(block.0, Mark::new(block.1, 1)).unwrap();
    }
    drop(child);
    assert_eq!((parent.backend().pending(), parent.trim(0)), (0, Ok(MIB)));
}

#[test]
fn a_pool_with_only_busy_memory_waits_for_its_device_when_dropped() {
    let sim = device(MIB);
    let mut pool = Pool::new(Heap::<Growing>::new(), &sim);
    let block = pool.alloc(KIB).unwrap();
    sim.work(RawStream::DEFAULT, block.address(), KIB);
    pool.free_after(block, Mark::new(A, 1)).unwrap();
    drop(pool);
    sim.assert_clean();
}

#[test]
fn a_region_that_no_work_ever_used_is_idle_on_any_timeline() {
    let pool: LockedPool<_, _> = LockedPool::new(
        Stack::<stowmem_core::Fixed<4, 4, 1>>::new(MIB),
        Window::new(0, MIB),
    );
    assert_eq!(pool.acquire(on(B, KIB)).unwrap().mark, Mark::IDLE);
}

#[test]
fn a_locked_pool_offers_the_hosts_access_to_its_backend() {
    struct Mapped;
    // SAFETY: it gives out no memory.
    unsafe impl Backend for Mapped {
        fn acquire(&self, _: Request<'_>) -> Result<Region, Error> {
            Err(Error::Unsupported("memory"))
        }
        unsafe fn release(&self, _: Region) -> Result<(), Error> {
            Err(Error::ForeignHandle)
        }
        fn host_access(&self) -> Option<&dyn HostAccess> {
            Some(self)
        }
    }
    // SAFETY: no address is ever out.
    unsafe impl HostAccess for Mapped {
        fn pointer(&self, _: u64) -> NonNull<u8> {
            NonNull::dangling()
        }
    }
    let pool: LockedPool<_, _> = LockedPool::new(Stack::<Growing>::new(0), Mapped);
    assert!(pool.host_access().is_some() && locked(MIB).host_access().is_none());
}
