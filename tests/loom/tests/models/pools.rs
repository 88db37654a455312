//! The core's budgets and locked pools, with two threads and no bound on preemptions.

use loom::thread;
use std::sync::Arc;
use stowmem_core::backend::Window;
use stowmem_core::{Budget, Budgets, Growing, LockedPool, Stack};

#[test]
fn a_request_that_a_parent_refuses_never_fails_a_valid_one() {
    loom::model(|| {
        let outer: Budget = Budget::new("outer", 10).unwrap();
        let inner = outer.child("inner", 20).unwrap();
        let racer = inner.clone();
        let doomed = thread::spawn(move || racer.reserve(15).is_err());
        let _valid = inner.reserve(10).unwrap();
        assert!(doomed.join().unwrap());
        assert_eq!(inner.stats().peak_bytes, 10);
    });
}

#[test]
fn of_two_pools_that_race_for_a_budget_just_one_wins() {
    loom::model(|| {
        let budget: Budget = Budget::new("shared", 256).unwrap();
        let [ours, theirs] = [0, 4096].map(|base| {
            let (stack, budgets) = (
                Stack::<Growing>::new(4096),
                Budgets::handed_out(budget.clone()),
            );
            Arc::new(LockedPool::<_, _, _>::with_budgets(
                stack,
                Window::new(base, 4096),
                budgets,
            ))
        });
        let racer = theirs.clone();
        let they_won = thread::spawn(move || racer.alloc(256).is_ok());
        assert_ne!(ours.alloc(256).is_ok(), they_won.join().unwrap());
        assert_eq!(budget.stats().peak_bytes, 256);
        drop((ours, theirs));
        assert_eq!(budget.used_bytes(), 0);
    });
}
