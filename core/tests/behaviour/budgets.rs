//! What budgets and reservations promise.

use std::sync::atomic::{AtomicBool, Ordering};
use stowmem_core::{Budget, BudgetCell, Error, Limit, Unshared, name};

fn root(limit: impl Into<Limit>) -> Budget<'static> {
    Budget::new("root", limit).unwrap()
}

fn refuser(budget: &Budget<'_>, bytes: u64) -> String {
    match budget.reserve(bytes) {
        Err(Error::OverLimit { budget, .. }) => budget.to_string(),
        other => panic!("{other:?}"),
    }
}

#[test]
fn the_limit_can_be_reached_exactly_and_zero_means_none() {
    let budget = root(10);
    let _all = budget.reserve(10).unwrap();
    assert_eq!(refuser(&budget, 1), "root");
    assert_eq!(refuser(&root(0), 1), "root");
    assert_eq!(root(0).reserve(0).unwrap().bytes(), 0);
}

#[test]
fn a_refusal_names_the_budget_and_charges_no_level() {
    let outer = root(2);
    let inner = outer.child("inner", 5).unwrap();
    assert_eq!(refuser(&inner, 4), "root");
    assert_eq!(refuser(&inner, 6), "inner");
    for budget in [&outer, &inner] {
        let stats = budget.stats();
        assert_eq!(
            (stats.used_bytes, stats.peak_bytes, stats.refusals),
            (0, 0, 1)
        );
    }
    assert_eq!(inner.headroom_bytes(), 2);
}

#[test]
fn a_request_that_an_ancestor_can_never_meet_is_not_called_a_shortage() {
    let inner = root(4).child("inner", 6).unwrap();
    let _held = inner.reserve(3).unwrap();
    assert!(!inner.reserve(5).unwrap_err().is_shortage());
    assert!(inner.reserve(4).unwrap_err().is_shortage());
}

#[test]
fn charges_never_wrap_around() {
    let budget = root(Limit::Unlimited);
    let mut all = budget.reserve(u64::MAX).unwrap();
    assert!(all.grow(1).is_err());
    assert_eq!(budget.used_bytes(), u64::MAX);
}

#[test]
fn lowering_a_limit_only_stops_new_charges() {
    let budget = root(100);
    let mut held = budget.reserve(80).unwrap();
    budget.set_limit(50);
    assert_eq!(refuser(&budget, 1), "root");
    assert_eq!(held.split(30).unwrap().bytes(), 30);
    held.resize(40).unwrap();
    assert_eq!(budget.headroom_bytes(), 10);
    assert_eq!(budget.stats().peak_bytes, 80);
    budget.reset_peak();
    assert_eq!(
        budget.to_string(),
        "budget \"root\": 40 of 50 bytes in use, peak 40"
    );
}

#[test]
fn reservations_split_and_merge_without_losing_a_byte() {
    let budget = root(100);
    let mut first = budget.reserve(60).unwrap();
    assert!(first.split(61).is_err() && first.shrink(61).is_err() && first.grow(41).is_err());
    let mut second = first.split(20).unwrap();
    second.grow(40).unwrap();
    first.merge(second).unwrap();
    let foreign = first.merge(root(9).reserve(9).unwrap()).unwrap_err().value;
    assert_eq!(
        (first.bytes(), foreign.bytes(), budget.used_bytes()),
        (100, 9, 100)
    );
    drop(first);
    assert_eq!(budget.used_bytes(), 0);
}

#[test]
fn borrowed_and_shared_budgets_nest_in_each_other() {
    let cell = BudgetCell::<Unshared>::new(name!("cell"), Limit::Bytes(8));
    let child = cell.budget().child("child", Limit::Unlimited).unwrap();
    let _held = child.reserve(8).unwrap();
    assert!(cell.budget().reserve(1).is_err());
    assert!(child.is_within(&cell.budget()) && !cell.budget().is_within(&child));
}

#[test]
fn long_names_and_endless_nesting_are_refused() {
    assert_eq!(
        root(1).child(&"x".repeat(48), 1),
        Err(Error::NameTooLong { len: 48 })
    );
    let chain = std::iter::successors(Some(root(1)), |budget| budget.child("deeper", 1).ok());
    assert_eq!(chain.take(1000).count(), 64);
}

#[test]
fn a_doomed_request_never_fails_a_valid_one() {
    let outer = root(10);
    let inner = outer.child("inner", 20).unwrap();
    let done = AtomicBool::new(false);
    let failures = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                assert!(inner.reserve(15).is_err());
            }
        });
        let failures = (0..20_000).filter(|_| inner.reserve(10).is_err()).count();
        done.store(true, Ordering::Relaxed);
        failures
    });
    assert_eq!((failures, inner.stats().peak_bytes), (0, 10));
}
