//! Scratch stacks and size classes on a device.

use crate::{ends, on_sim, streams_of};
use std::panic::{AssertUnwindSafe, catch_unwind};
use stowmem::backend::Streams;
use stowmem::sim::Sim;
use stowmem::{Budget, ClassPool, Device, Error, KIB, MIB, Request, ScratchStack};

#[test]
fn a_stack_takes_frees_in_any_order_and_overflows_under_its_budget() {
    on_sim(16 * MIB, |_, device, a, _| {
        let budget = Budget::new("scratch", 5 * MIB).unwrap();
        let region = Request::new(2 * MIB).tag("scratch").budget(&budget);
        let stack = ScratchStack::new(device, region).unwrap();
        let [first, second, over] = [MIB, MIB, 3 * MIB].map(|len| stack.alloc(&a, len).unwrap());
        assert_eq!(second.address(), first.address() + MIB);
        assert_eq!(device.tags()[0].handed_out_bytes.current, 5 * MIB);
        assert!(matches!(stack.alloc(&a, 1), Err(Error::OverLimit { .. })));
        drop((first, over));
        assert_eq!(
            (stack.usage().left_bytes, budget.used_bytes()),
            (0, 2 * MIB)
        );
        drop(second);
        let usage = stack.usage();
        assert_eq!(
            (usage.left_bytes, usage.overflow_peak_bytes),
            (2 * MIB, 3 * MIB)
        );
        let charged_twice = stack.alloc(&a, Request::new(1).budget(&budget));
        assert!(matches!(charged_twice, Err(Error::InvalidArgument(_))));
        drop(stack);
        assert_eq!(budget.used_bytes(), 0);
    });
}

#[test]
fn a_stream_waits_on_the_device_for_the_last_user_of_a_stack() {
    on_sim(2 * MIB, |sim, device, a, b| {
        let stack = ScratchStack::new(device, 2 * MIB).unwrap();
        for stream in [&a, &b, &a] {
            let piece = stack.alloc(stream, 2 * MIB).unwrap();
            sim.work(stream.raw(), piece.address(), piece.len());
        }
        assert_eq!(sim.host_waits(), 0);
    });
}

#[test]
fn classes_give_the_newest_block_and_their_idle_memory_serves_the_device() {
    on_sim(4 * MIB, |sim, device, a, b| {
        let pool = ClassPool::builder(device).build().unwrap();
        let pieces = [10, 600, 600].map(|len| pool.alloc(&a, len).unwrap());
        let addresses = pieces.each_ref().map(|piece| piece.address());
        drop(pieces);
        let allocations = device.stats().allocations;
        let again = [10, 600].map(|len| pool.alloc(&a, len).unwrap().address());
        assert_eq!(again, [addresses[0], addresses[2]]);
        assert_eq!(device.stats().allocations, allocations);

        let piece = pool.alloc(&a, Request::new(2 * MIB).zeroed()).unwrap();
        assert_eq!(ends(&b, &piece), [0; 2]);
        sim.read_only_work(b.raw(), piece.address(), piece.len());
        drop(piece);
        let all = a.alloc(4 * MIB).unwrap();
        sim.work(a.raw(), all.address(), all.len());
        assert_eq!(pool.stats().held_bytes.current, 0);
    });
}

#[test]
fn an_idle_limit_bounds_what_classes_keep() {
    on_sim(4 * MIB, |_, device, a, _| {
        let pool = ClassPool::builder(device)
            .per_doubling(4)
            .idle_limit(8 * KIB)
            .build()
            .unwrap();
        drop([(); 5].map(|()| pool.alloc(&a, 4000).unwrap()));
        assert_eq!(device.stats().handed_out_bytes, 8 * KIB);
        device.trim(0).unwrap();
        assert_eq!(device.stats().held_bytes, 0);
        assert!(ClassPool::builder(device).per_doubling(3).build().is_err());
    });
}

#[test]
fn a_panic_while_a_pool_gives_memory_back_frees_none_under_work() {
    /// Keeps a stream alive, and is dropped with the last buffer that was allocated on it.
    struct Owner;
    impl Drop for Owner {
        fn drop(&mut self) {
            assert!(std::thread::panicking(), "an owner's own bug");
        }
    }

    let sim = Sim::builder().capacity(2 * MIB).build().unwrap();
    let device = Device::new(sim.clone()).unwrap();
    let [a, b] = streams_of(&device);
    let pool = ClassPool::builder(&device).build().unwrap();
    let pieces = [(); 2].map(|()| {
        let adopted = unsafe { device.adopt_stream(sim.create_stream(0).unwrap(), Owner) };
        let piece = pool.alloc(&adopted.unwrap(), MIB).unwrap();
        sim.work(b.raw(), b.reads(&piece).unwrap(), MIB);
        piece
    });
    drop(pieces);
    assert!(catch_unwind(AssertUnwindSafe(|| drop(pool))).is_err());

    let next = a.alloc(MIB).unwrap();
    sim.work(a.raw(), next.address(), MIB);
    sim.assert_no_violations();
}
