//! A waker is the user's code: it may call whatever made room for it, or panic.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::task::{Context, Wake, Waker};
use stowmem::core::backend::Window;
use stowmem::core::{Budgets, Growing, Heap, LockedPool};
use stowmem::internal::settle;
use stowmem::{Budget, Device, GraphPool, MIB, Request, StdLock, Tier, sim::Sim};

struct Inline<F>(F, AtomicU32);

impl<F: Fn()> Wake for Inline<F> {
    fn wake(self: Arc<Self>) {
        (self.0)();
        self.1.fetch_add(1, SeqCst);
    }
}

/// Waits for `bytes` of `budget` with a waker that runs `on_wake`, and has `make_room` wake it.
fn wakes(
    budget: &Budget,
    bytes: u64,
    on_wake: impl Fn() + Send + Sync + 'static,
    make_room: impl FnOnce(),
) {
    let inline = Arc::new(Inline(on_wake, AtomicU32::new(0)));
    let (waker, mut waiting) = (
        Waker::from(inline.clone()),
        pin!(budget.reserve_async(bytes)),
    );
    let mut poll = || waiting.as_mut().poll(&mut Context::from_waker(&waker));
    assert!(poll().is_pending());
    // A worker of the device's looks for room too. It has found none, and is at rest.
    settle(budget);
    assert_eq!(inline.1.load(SeqCst), 0);
    make_room();
    settle(budget);
    assert_eq!(inline.1.load(SeqCst), 1);
    assert!(poll().is_ready());
}

#[test]
fn a_waker_of_a_budget_on_held_bytes_may_allocate() {
    let held = Budget::new("held", 8 * MIB).unwrap();
    let device = Device::builder(Sim::new())
        .held_within(&held)
        .build()
        .unwrap();
    let stream = device.new_stream().unwrap();
    let buffer = stream.alloc(8 * MIB).unwrap();
    let allocate = move || drop(stream.alloc(MIB).unwrap());
    wakes(&held, 4 * MIB, allocate, || {
        drop(buffer);
        device.trim(0).unwrap();
    });
    device.trim(0).unwrap();
    assert_eq!(held.used_bytes(), 0);
}

#[test]
fn a_waker_may_call_the_locked_pool_that_made_room() {
    let out = Budget::new("out", 8 * MIB).unwrap();
    let (heap, budgets) = (Heap::<Growing>::new(), Budgets::handed_out(out.clone()));
    let pool = Arc::new(LockedPool::<_, _, _, StdLock>::with_budgets(
        heap,
        Window::new(0, 8 * MIB),
        budgets,
    ));
    let (block, same) = (pool.alloc(8 * MIB).unwrap(), pool.clone());
    let allocate = move || drop(same.scoped(MIB).unwrap());
    wakes(&out, 4 * MIB, allocate, || pool.free(block).unwrap());
}

#[test]
fn a_waker_may_call_the_graph_pool_that_made_room() {
    let budget = Budget::new("graphs", 8 * MIB).unwrap();
    let pool = GraphPool::with_budget(&Device::new(Sim::new()).unwrap(), &budget).unwrap();
    let graph = pool
        .capture(|stream| stream.alloc(8 * MIB).map(drop))
        .unwrap();
    wakes(
        &budget,
        4 * MIB,
        move || assert_eq!(pool.held_bytes(), 0),
        || drop(graph),
    );
}

#[test]
fn a_waker_may_pin_the_buffer_whose_eviction_made_room() {
    // The waiter is another tenant, so that no worker may evict for it.
    let server = Budget::new("server", 3 * MIB).unwrap();
    let [budget, waiter] = ["tenant", "waiter"].map(|name| server.child(name, 3 * MIB).unwrap());
    let device = Device::builder(Sim::new())
        .spill_to_host(8 * MIB)
        .build()
        .unwrap();
    let stream = device.new_stream().unwrap();
    let alloc = || {
        Arc::new(
            stream
                .alloc_spillable(Request::new(MIB).budget(&budget))
                .unwrap(),
        )
    };
    let (buffer, other, _kept) = (alloc(), alloc(), budget.reserve(MIB).unwrap());
    let (same, stream) = (buffer.clone(), stream.clone());
    let pin = move || {
        drop(same.pin(&stream).unwrap());
        assert_eq!(other.tier(), Some(Tier::Host));
    };
    wakes(&waiter, MIB, pin, || buffer.move_to(Tier::Host).unwrap());
}

#[test]
fn a_waker_that_panics_harms_neither_the_free_nor_the_other_waiters() {
    let budget = Budget::new("tenant", 2 * MIB).unwrap();
    let stream = Device::new(Sim::new()).unwrap().new_stream().unwrap();
    let buffer = stream.alloc(Request::new(2 * MIB).budget(&budget)).unwrap();
    let panics = Inline(|| panic!("a waker's own bug"), AtomicU32::new(0));
    let (waker, first) = (
        Waker::from(Arc::new(panics)),
        pin!(budget.reserve_async(MIB)),
    );
    assert!(first.poll(&mut Context::from_waker(&waker)).is_pending());
    wakes(&budget, MIB, || (), || drop(buffer));
}
