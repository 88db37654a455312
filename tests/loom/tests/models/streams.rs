//! Threads, streams, caches, budgets, trim and the handler.

use stowmem::{Budget, KIB, MIB, Request};
use stowmem_loom::{check, on_device, spawn};

#[test]
fn racing_requests_never_pass_a_budget() {
    check(|| {
        on_device(
            8 * MIB,
            |it| it,
            |_, device| {
                let parent = Budget::new("parent", 3 * KIB).unwrap();
                let ask = |name| {
                    let budget = parent.child(name, 2 * KIB).unwrap();
                    let stream = device.new_stream().unwrap();
                    move || stream.alloc(Request::new(2 * KIB).budget(&budget))
                };
                let (first, second) = (ask("first"), ask("second"));
                let other = spawn(first);
                let outcomes = [second(), other.join().unwrap()];
                assert_eq!(outcomes.iter().flatten().count(), 1, "just one fits");
                assert_eq!(parent.stats().peak_bytes, 2 * KIB);
                drop(outcomes);
                assert_eq!(parent.used_bytes(), 0);
            },
        );
    });
}
