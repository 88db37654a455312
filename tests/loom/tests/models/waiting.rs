//! Waiting, waking and cancelling. A lost wake is a deadlock, which loom reports.

use std::task::{Context, Poll, Waker};
use stowmem::{Budget, Error, GraphPool, KIB, MIB, Request, Wait};
use stowmem_loom::{check, on_device, spawn};

fn poll_once<F: Future + Unpin>(future: &mut F) -> Poll<F::Output> {
    std::pin::Pin::new(future).poll(&mut Context::from_waker(Waker::noop()))
}

fn assert_drained(budget: &Budget, limit: u64) {
    let left = (
        budget.used_bytes(),
        budget.waiters(),
        budget.headroom_bytes(),
    );
    assert_eq!(left, (0, 0, limit));
    assert!(budget.stats().peak_bytes <= limit);
}

#[test]
fn a_free_in_one_child_wakes_the_waiters_of_both() {
    check(|| {
        let parent = Budget::new("parent", 2).unwrap();
        let [a, b] = ["a", "b"].map(|name| parent.child(name, 2).unwrap());
        let held = a.reserve(2).unwrap();
        let wait = |budget: Budget| spawn(move || drop(budget.reserve_async(2).wait().unwrap()));
        let waiters = [wait(a.clone()), wait(b.clone())];
        drop(held);
        waiters
            .into_iter()
            .for_each(|waiter| waiter.join().unwrap());
        [a, b, parent]
            .iter()
            .for_each(|budget| assert_drained(budget, 2));
    });
}

#[test]
fn a_cancel_that_races_a_grant_passes_the_turn_on() {
    check(|| {
        let parent = Budget::new("parent", 2).unwrap();
        let child = parent.child("child", 2).unwrap();
        let held = parent.reserve(1).unwrap();
        let (mut first, mut second) = (child.reserve_async(2), child.reserve_async(2));
        assert!(poll_once(&mut first).is_pending() && poll_once(&mut second).is_pending());
        let others = [spawn(move || drop(first)), spawn(move || drop(held))];
        drop(second.wait().unwrap());
        others.into_iter().for_each(|other| other.join().unwrap());
        [child, parent]
            .iter()
            .for_each(|budget| assert_drained(budget, 2));
    });
}

#[test]
fn nobody_gets_in_between_a_free_and_its_waiter() {
    check(|| {
        let budget = Budget::new("budget", 2).unwrap();
        let held = budget.reserve(2).unwrap();
        let mut waiter = budget.reserve_async(2);
        assert!(poll_once(&mut waiter).is_pending());
        let freer = spawn(move || drop(held));
        assert!(budget.reserve(1).is_err());
        drop(waiter.wait().unwrap());
        freer.join().unwrap();
        assert_drained(&budget, 2);
    });
}

#[test]
fn a_waiter_on_an_account_survives_its_closing() {
    check(|| {
        let parent = Budget::new("parent", 2).unwrap();
        let account =
            stowmem::core::internal::Account::new(parent.reserve(2).unwrap(), "account").unwrap();
        let drawn = account.budget().clone();
        let held = drawn.reserve(1).unwrap();
        let others = [spawn(move || drop(account)), spawn(move || drop(held))];
        let all = drawn.reserve_async(2).wait().unwrap();
        assert_eq!(parent.used_bytes(), 2);
        drop(all);
        others.into_iter().for_each(|other| other.join().unwrap());
        assert_drained(&parent, 2);
    });
}

#[test]
fn an_allocation_that_waits_gets_the_memory_of_a_free_with_work_on_it() {
    check(|| {
        on_device(
            2 * MIB,
            |it| it,
            |sim, device| {
                let budget = Budget::new("budget", 2 * MIB).unwrap();
                let request = Request::new(2 * MIB).budget(&budget);
                let (a, b) = (device.new_stream().unwrap(), device.new_stream().unwrap());
                let held = a.alloc(request).unwrap();
                sim.work(a.raw(), held.address(), held.len());
                let freer = spawn(move || drop(held));
                let buffer = b.alloc_async(request).wait().unwrap();
                sim.work(b.raw(), buffer.address(), buffer.len());
                freer.join().unwrap();
            },
        );
    });
}

#[test]
fn a_wait_for_the_device_never_spoils_a_capture() {
    check(|| {
        on_device(
            8 * MIB,
            |it| it,
            |_, device| {
                let (pool, other) = (GraphPool::new(device).unwrap(), device.clone());
                let waiter = spawn(move || other.synchronize());
                let work =
                    |stream: &stowmem::Stream| stream.alloc(Request::new(KIB).zeroed()).map(drop);
                drop(pool.capture(work).unwrap());
                assert!(matches!(
                    waiter.join().unwrap(),
                    Ok(()) | Err(Error::Capturing)
                ));
            },
        );
    });
}
