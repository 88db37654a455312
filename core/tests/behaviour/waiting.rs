//! Waiting for a budget, and accounts.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use stowmem_core::internal::Account;
use stowmem_core::{Budget, Error, Limit, Reservation, Waiting};

fn root(limit: u64) -> Budget<'static> {
    Budget::new("root", limit).unwrap()
}

#[derive(Default)]
struct Wakes(AtomicU32);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

struct Task(Waiting<'static>, Arc<Wakes>);

impl Task {
    fn new(budget: &Budget<'static>, bytes: u64) -> Self {
        Self(budget.reserve_async(bytes), Arc::default())
    }

    #[track_caller]
    fn waiting(budget: &Budget<'static>, bytes: u64) -> Self {
        let mut task = Self::new(budget, bytes);
        assert!(task.poll().is_pending());
        task
    }

    fn poll(&mut self) -> Poll<Result<Reservation<'static>, Error>> {
        let waker = Waker::from(self.1.clone());
        Pin::new(&mut self.0).poll(&mut Context::from_waker(&waker))
    }

    fn woken(&self) -> bool {
        self.1.0.load(Ordering::Relaxed) > 0
    }

    #[track_caller]
    fn served(mut self) -> Reservation<'static> {
        assert!(self.woken());
        match self.poll() {
            Poll::Ready(Ok(reservation)) => reservation,
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn waiters_are_served_in_order_as_soon_as_they_fit_and_nobody_overtakes() {
    let budget = root(10);
    let mut held = budget.reserve(8).unwrap();
    let [large, small] = [7, 1].map(|bytes| Task::waiting(&budget, bytes));
    assert_eq!((budget.waiters(), budget.headroom_bytes()), (2, 0));
    assert!(matches!(
        budget.reserve(1),
        Err(Error::OverLimit { used_bytes: 15, .. })
    ));
    held.shrink(4).unwrap();
    assert!(!large.woken() && !small.woken());
    held.shrink(1).unwrap();
    let large = large.served();
    assert_eq!((budget.used_bytes(), small.woken()), (10, false));
    drop(large);
    let _small = small.served();
    assert_eq!((budget.waiters(), budget.headroom_bytes()), (0, 6));
}

#[test]
fn a_wait_for_the_whole_limit_lasts_and_one_for_more_fails() {
    let budget = root(10);
    let _held = budget.reserve(1).unwrap();
    let mut hopeless = Task::new(&budget, 11);
    assert!(matches!(hopeless.poll(), Poll::Ready(Err(_))));
    assert_eq!(budget.stats().refusals, 1);

    let mut all = Task::waiting(&budget, 10);
    budget.set_limit(10);
    assert!(!all.woken() && all.poll().is_pending());
    budget.set_limit(9);
    assert!(all.woken());
    assert!(matches!(
        all.poll(),
        Poll::Ready(Err(Error::OverLimit { limit_bytes: 9, .. }))
    ));
    assert_eq!(budget.headroom_bytes(), 8);
}

#[test]
fn a_waiter_that_its_parent_holds_up_keeps_its_claim_below() {
    let outer = root(10);
    let inner = outer.child("inner", 9).unwrap();
    let [_mine, theirs] = [inner.reserve(2), inner.parent().unwrap().reserve(8)];
    let [first, second, third] = [3, 4, 1].map(|bytes| Task::waiting(&inner, bytes));
    assert_eq!((inner.waiters(), outer.waiters()), (1, 2));
    drop(theirs);
    assert!(!third.woken());
    let first = first.served();
    assert_eq!((inner.used_bytes(), outer.used_bytes()), (5, 9));
    let _second = second.served();
    drop(first);
    let _third = third.served();
    assert_eq!((inner.used_bytes(), inner.headroom_bytes()), (7, 2));
}

#[test]
fn a_refund_to_a_child_serves_whoever_waits_at_it_or_above() {
    for (at_child, at_root) in [(true, false), (false, true), (true, true)] {
        let outer = root(8);
        let inner = outer.child("inner", 6).unwrap();
        let held = inner.reserve(6).unwrap();
        let tasks = [(at_child, &inner), (at_root, &outer)]
            .map(|(waits, budget)| waits.then(|| Task::waiting(budget, 4)));
        drop(held);
        assert!(tasks.iter().flatten().all(Task::woken));
    }
}

#[test]
fn a_cancelled_wait_gives_up_its_place_and_its_bytes() {
    for served_first in [false, true] {
        let outer = root(10);
        let inner = outer.child("inner", 9).unwrap();
        let mut held = outer.reserve(8).unwrap();
        let [cancelled, next] = [5, 2].map(|bytes| Task::waiting(&inner, bytes));
        if served_first {
            held.shrink(3).unwrap();
        }
        drop(cancelled);
        drop((next.served(), held));
        assert_eq!((outer.used_bytes(), inner.headroom_bytes()), (0, 9));
    }
}

#[test]
fn an_account_is_paid_for_once_and_asks_its_parent_only_for_an_overdraft() {
    let outer = root(10);
    let account = Account::new(outer.reserve(6).unwrap(), "mine").unwrap();
    let mut drawn = account.budget().reserve(6).unwrap();
    assert_eq!((account.bytes(), outer.used_bytes()), (6, 6));
    assert!(drawn.grow(1).is_err());
    account.allow_overdraft(3);
    assert!(drawn.grow(4).is_err() && drawn.grow(3).is_ok());
    assert_eq!((account.overdrawn_bytes(), outer.used_bytes()), (3, 9));
    drawn.resize(2).unwrap();
    assert_eq!((account.overdrawn_bytes(), outer.used_bytes()), (0, 6));
    drop(account);
    assert_eq!(outer.used_bytes(), 2);
}

#[test]
fn a_waiter_on_an_account_needs_nothing_of_a_full_parent() {
    let outer = root(6);
    let account = Account::new(outer.reserve(6).unwrap(), "mine").unwrap();
    let drawn = account.budget().reserve(5).unwrap();
    let task = Task::waiting(account.budget(), 4);
    drop(drawn);
    let _served = task.served();
    assert_eq!((account.budget().used_bytes(), outer.used_bytes()), (4, 6));
}

#[test]
fn a_forced_charge_passes_every_limit_but_stops_short_of_half_the_range() {
    let outer = root(2);
    let inner = outer.child("inner", Limit::Bytes(1)).unwrap();
    let mut held = inner.reserve(1).unwrap();
    held.force_grow(u64::MAX / 2 - 1).unwrap();
    let overflow = Error::SizeOverflow { requested_bytes: 1 };
    assert_eq!(held.force_grow(1), Err(overflow));
    assert_eq!([held.bytes(), outer.used_bytes()], [u64::MAX / 2; 2]);
}

#[test]
fn the_budget_that_is_full_is_named_before_an_ancestor_that_could_just_fit() {
    let inner = root(4).child("inner", 4).unwrap();
    let _held = inner.reserve(1).unwrap();
    let refusal = inner.reserve(4);
    assert!(matches!(refusal, Err(Error::OverLimit { budget, .. }) if budget == "inner"));
}

#[test]
fn debug_output_names_the_budget_and_the_bytes() {
    let budget = root(1234);
    for text in [
        format!("{budget:?}"),
        format!("{:?}", budget.reserve(1234).unwrap()),
        format!("{:?}", budget.reserve_async(1234)),
    ] {
        assert!(text.contains("\"root\"") && text.contains("1234"), "{text}");
    }
}
