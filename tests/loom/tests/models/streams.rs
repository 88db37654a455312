//! Threads, streams, caches, budgets, trim and the handler.

use loom::sync::Mutex;
use std::sync::Arc;
use stowmem::sim::Sim;
use stowmem::{Budget, Buffer, Device, Error, KIB, MIB, Request, Shortage, Stream};
use stowmem_loom::{check, on_device, spawn};

const PAGE: u64 = 2 * MIB;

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

/// Allocates, and queues work that writes all of it. The simulator reports a race.
fn work(sim: &Sim, stream: &Stream, len: u64) -> Result<Buffer, Error> {
    let buffer = stream.alloc(len)?;
    sim.work(stream.raw(), buffer.address(), len);
    Ok(buffer)
}

/// Runs `model` with two streams of a device that has one page.
fn with_two_streams(model: fn(&Sim, &Device, Stream, Stream)) {
    check(move || {
        on_device(
            PAGE,
            |it| it,
            |sim, device| {
                let [a, b] = [(); 2].map(|()| device.new_stream().unwrap());
                model(sim, device, a, b);
            },
        );
    });
}

#[test]
fn a_free_on_another_thread_outlives_the_work_on_every_stream() {
    with_two_streams(|sim, _, a, b| {
        let (buffer, theirs) = (work(sim, &a, PAGE).unwrap(), sim.clone());
        let reader = spawn(move || theirs.read_only_work(b.raw(), b.reads(&buffer).unwrap(), PAGE));
        let early = work(sim, &a, PAGE);
        reader.join().unwrap();
        early.or_else(|_| work(sim, &a, PAGE)).unwrap();
    });
}

#[test]
fn a_cache_flush_racing_an_allocation_loses_no_block_and_no_work() {
    with_two_streams(|sim, _, a, b| {
        drop(work(sim, &a, KIB).unwrap());
        let (theirs, cached_on) = (sim.clone(), a.clone());
        let small = spawn(move || work(&theirs, &cached_on, KIB).is_ok());
        let whole = work(sim, &b, PAGE);
        assert!(small.join().unwrap() || whole.is_ok(), "both were refused");
        whole.or_else(|_| work(sim, &b, PAGE)).unwrap();
    });
}

#[test]
fn a_handover_waits_for_work_that_raced_an_event() {
    with_two_streams(|sim, _, a, b| {
        let buffer = a.alloc(PAGE).unwrap();
        let (from, to) = (a.clone(), b.clone());
        let recorder = spawn(move || to.wait_stream(&from).unwrap());
        sim.work(a.raw(), buffer.address(), PAGE);
        drop(buffer);
        recorder.join().unwrap();
        work(sim, &b, PAGE).unwrap();
    });
}

#[test]
fn a_trim_racing_an_allocation_takes_no_memory_from_under_work() {
    with_two_streams(|sim, device, a, _| {
        drop(a.alloc(PAGE).unwrap());
        device.synchronize().unwrap();
        let device = device.clone();
        let trimmer = spawn(move || device.trim(0).unwrap());
        drop(work(sim, &a, PAGE).unwrap());
        trimmer.join().unwrap();
    });
}

#[test]
fn a_handler_that_allocates_and_frees_is_not_entered_again() {
    check(|| {
        let victim = Arc::new(Mutex::new(None::<Buffer>));
        let theirs = victim.clone();
        let handler = move |shortage: &Shortage| {
            assert_ne!(
                shortage.requested_bytes, KIB,
                "it was called for its own request"
            );
            let victim = theirs.lock().unwrap().take();
            victim.is_some_and(|victim| victim.device().default_stream().alloc(KIB).is_err())
        };
        on_device(
            PAGE,
            |it| it.on_shortage(handler),
            |sim, device| {
                let (a, b) = (device.default_stream(), device.new_stream().unwrap());
                *victim.lock().unwrap() = Some(work(sim, a, PAGE).unwrap());
                let theirs = sim.clone();
                let other = spawn(move || work(&theirs, &b, PAGE));
                let outcomes = [work(sim, a, PAGE), other.join().unwrap()];
                assert_eq!(outcomes.iter().flatten().count(), 1, "just one fits");
            },
        );
    });
}
