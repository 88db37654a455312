//! Memory goes back to a backend once, and never under work, whatever fails or panics on the way.

use crate::rig::{A, device, on};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use stowmem_core::backend::RawStream;
use stowmem_core::{
    Buddy, Budget, Budgets, Growing, Heap, LockedPool, MIB, Mark, Placement, Pool, SizeClasses,
    Stack,
};
use stowmem_sim::{Call, Fault};

struct Panics;

impl Wake for Panics {
    fn wake(self: Arc<Self>) {
        panic!("a waker's own bug");
    }
}

/// Has `make_room` wake a waiter for all of `budget`, whose waker panics.
fn unwinds<T>(budget: &Budget<'static>, make_room: impl FnOnce() -> T) {
    let waker = Waker::from(Arc::new(Panics));
    let waiting = pin!(budget.reserve_async(4 * MIB));
    assert!(waiting.poll(&mut Context::from_waker(&waker)).is_pending());
    assert!(catch_unwind(AssertUnwindSafe(make_room)).is_err());
}

fn forgets_what_it_gave_back<P: Placement>(make: impl Fn() -> P) {
    let (sim, budget) = (device(8 * MIB), Budget::new("all", 4 * MIB).unwrap());
    let mut pool = Pool::with_budgets(make(), &sim, Budgets::held(budget.clone()));
    pool.scoped(MIB, |_, _| ()).unwrap();
    unwinds(&budget, || pool.trim(0));
    let block = pool.alloc(MIB).unwrap();
    assert!(sim.is_backed(block.address(), block.size()));
    pool.check().unwrap();
    drop(pool);
    sim.assert_clean();

    // Here it is the backend that unwinds, after it has taken the region back.
    let budgets = Budgets::handed_out(budget.clone());
    let parent = LockedPool::<_, _, _>::with_budgets(Heap::<Growing>::new(), &sim, budgets);
    let mut child = Pool::new(make(), &parent);
    child.scoped(MIB, |_, _| ()).unwrap();
    unwinds(&budget, || child.trim(0));
    let _block = child.alloc(MIB).unwrap();
    assert_eq!(parent.stats().blocks.current, 1);
}

#[test]
fn a_waker_that_panics_leaves_no_pool_with_memory_that_it_gave_back() {
    forgets_what_it_gave_back(Heap::<Growing>::new);
    forgets_what_it_gave_back(Buddy::<Growing>::new);
    forgets_what_it_gave_back(SizeClasses::<Growing>::exact);
    forgets_what_it_gave_back(|| Stack::<Growing>::new(2 * MIB));
}

#[test]
fn a_dropped_pool_whose_wait_fails_leaves_its_memory_with_the_work() {
    let sim = device(8 * MIB);
    let mut pool = Pool::new(SizeClasses::<Growing>::exact(), &sim);
    let block = pool.alloc(on(A, MIB)).unwrap();
    sim.work(RawStream::DEFAULT, block.address(), block.size());
    pool.free_after(block, Mark::new(A, 1)).unwrap();
    sim.inject(Fault::nth(0).of(Call::SyncDevice));
    drop(pool);
    sim.assert_no_violations();
    assert_eq!(sim.held_bytes(), MIB);
}
