//! One thread is held up inside the driver while others go on. Where a promise is broken, the
//! test never ends.

use crate::{finish, streams_of};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::Duration;
use stowmem::sim::{Call, Fault, Sim};
use stowmem::{Buffer, Device, DeviceBuilder, Error, GIB, KIB, MIB, Request, Stream, Tier};

/// Runs `slow` on another thread until it is inside `call`, and `meanwhile` on this one. That is
/// given the sender whose drop lets the other go on.
fn inside<T: Send, U>(
    sim: &Sim,
    call: Call,
    slow: impl FnOnce() -> T + Send,
    meanwhile: impl FnOnce(mpsc::Sender<()>) -> U,
) -> (T, U) {
    let ((enter, entered), (resume, resumed)) = (mpsc::channel(), mpsc::channel());
    let once = Mutex::new(Some((enter, resumed)));
    sim.before_calls(move |it| {
        let first = once.lock().unwrap().take_if(|_| it == call);
        if let Some((enter, resumed)) = first {
            enter.send(()).unwrap();
            let _ = resumed.recv();
        }
    });
    thread::scope(|scope| {
        let slow = scope.spawn(slow);
        let patience = Duration::from_secs(60);
        entered.recv_timeout(patience).expect("the call is made");
        let outcome = meanwhile(resume);
        (slow.join().unwrap(), outcome)
    })
}

fn rig(has_pages: bool, settings: impl FnOnce(DeviceBuilder) -> DeviceBuilder) -> (Sim, Device) {
    let sim = Sim::builder()
        .capacity(GIB)
        .pages(has_pages)
        .build()
        .unwrap();
    let device = settings(Device::builder(sim.clone())).build().unwrap();
    (sim, device)
}

/// Leaves the stream a hole of 300 KiB, between two buffers that keep its backing.
fn hole(stream: &Stream) -> [Buffer; 2] {
    let [low, _, high] = [(); 3].map(|()| stream.alloc(300 * KIB).unwrap());
    [low, high]
}

/// What needs no new backing is served, and what does need some is not made to wait if it may not.
fn go_on(stream: &Stream) {
    for request in [
        Request::new(300 * KIB),
        Request::new(300 * KIB).never_block(),
        Request::new(KIB),
    ] {
        stream.alloc(request).unwrap();
    }
    let outcome = stream.alloc(Request::new(900 * MIB).never_block());
    assert!(outcome.map_or_else(|error| error.is_shortage(), |_| true));
    assert!(stream.device().stats().buffers >= 2);
}

#[test]
fn a_hole_is_reused_while_another_thread_grows() {
    for (has_pages, call) in [
        (true, Call::Reserve),
        (true, Call::Create),
        (true, Call::Map),
        (false, Call::Acquire),
    ] {
        let (sim, device) = rig(has_pages, |it| it);
        {
            let [a, b] = streams_of(&device);
            let _kept = hole(&b);
            inside(&sim, call, || a.alloc(8 * MIB), |_held| go_on(&b))
                .0
                .unwrap();
        }
        finish(&sim, device);
    }
}

#[test]
fn a_hole_is_reused_while_another_thread_trims() {
    for (has_pages, call) in [
        (true, Call::Unmap),
        (true, Call::Destroy),
        (false, Call::Release),
    ] {
        let (sim, device) = rig(has_pages, |it| it);
        {
            let [a, b] = streams_of(&device);
            let _kept = hole(&b);
            drop(a.alloc(64 * MIB).unwrap());
            let (trimmed, ()) = inside(&sim, call, || device.trim(0), |_held| go_on(&b));
            assert!(trimmed.unwrap() > 0);
        }
        finish(&sim, device);
    }
}

#[test]
fn a_hole_is_reused_while_another_thread_spills_or_backs_a_sparse_buffer() {
    let (sim, device) = rig(true, |it| it.spill_to_host(GIB));
    {
        let [a, b] = streams_of(&device);
        let _kept = hole(&b);
        let spillable = a.alloc_spillable(8 * MIB).unwrap();
        a.fill(&mut spillable.pin_mut(&a).unwrap(), 1).unwrap();
        let spill = || spillable.move_to(Tier::Host);
        inside(&sim, Call::HostAcquire, spill, |_held| go_on(&b))
            .0
            .unwrap();
        device.trim(0).unwrap();
        let mut sparse = a.alloc_sparse(64 * MIB).unwrap();
        inside(&sim, Call::Map, || sparse.back(&a, ..), |_held| go_on(&b))
            .0
            .unwrap();
    }
    finish(&sim, device);
}

#[test]
fn two_that_grow_at_once_never_pass_a_limit_together() {
    for (has_pages, call) in [
        (true, Call::Create),
        (true, Call::Map),
        (false, Call::Acquire),
    ] {
        let (sim, device) = rig(has_pages, |it| it.limit(24 * MIB));
        {
            let [a, b] = streams_of(&device);
            let (first, second) = inside(
                &sim,
                call,
                || a.alloc(16 * MIB),
                |held| {
                    let hasty = b.alloc(Request::new(16 * MIB).never_block());
                    drop(held);
                    hasty.or_else(|_| b.alloc(16 * MIB))
                },
            );
            assert!(first.is_ok() != second.is_ok(), "{first:?} {second:?}");
            assert!(sim.peak_held_bytes() <= 24 * MIB);
        }
        finish(&sim, device);
    }
}

#[test]
fn nobody_is_refused_memory_that_another_only_set_aside() {
    for (has_pages, call) in [
        (true, Call::Create),
        (true, Call::Map),
        (false, Call::Acquire),
    ] {
        let (sim, device) = rig(has_pages, |it| it.limit(24 * MIB));
        {
            let [a, b] = streams_of(&device);
            let (first, second) = inside(
                &sim,
                call,
                || a.alloc(22 * MIB),
                |held| {
                    sim.inject(Fault::nth(0).of(call));
                    thread::scope(|scope| {
                        let second = scope.spawn(|| b.alloc(24 * MIB));
                        thread::sleep(Duration::from_millis(20));
                        drop(held);
                        second.join().unwrap()
                    })
                },
            );
            let served = [&first, &second].iter().filter(|it| it.is_ok()).count();
            let failed = |it: &Result<_, _>| matches!(it, Err(Error::Backend(_)));
            assert!(
                served == 1 && (failed(&first) || failed(&second)),
                "{first:?} {second:?}"
            );
        }
        finish(&sim, device);
    }
}

#[test]
fn a_request_that_needs_the_backend_to_itself_is_not_starved_by_others_that_keep_using_it() {
    let (sim, device) = rig(true, |it| it.limit(64 * MIB));
    sim.before_calls(|call| {
        if call == Call::Create {
            thread::sleep(Duration::from_micros(200))
        }
    });
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        for stream in streams_of::<3>(&device) {
            let (device, is_over) = (&device, &is_over);
            scope.spawn(move || {
                while !is_over.load(Ordering::Relaxed) {
                    drop(stream.alloc(4 * MIB).unwrap());
                    device.trim(0).unwrap();
                }
            });
        }
        for _ in 0..20 {
            let refusal = device.default_stream().alloc(66 * MIB).unwrap_err();
            assert!(refusal.is_out_of_memory());
        }
        is_over.store(true, Ordering::Relaxed);
    });
    finish(&sim, device);
}

#[test]
fn a_backend_that_panics_leaves_the_device_whole() {
    for call in [
        Call::Reserve,
        Call::Create,
        Call::Map,
        Call::Unmap,
        Call::Destroy,
    ] {
        let (sim, device) = rig(true, |it| it);
        let is_armed = AtomicBool::new(true);
        sim.before_calls(move |it| assert!(it != call || !is_armed.swap(false, Ordering::Relaxed)));
        let tour = || {
            drop(device.default_stream().alloc(8 * MIB).unwrap());
            device.trim(0).unwrap();
        };
        assert!(catch_unwind(AssertUnwindSafe(tour)).is_err());
        device.check().unwrap();
        tour();
        assert_eq!(sim.held_bytes(), 0);
        finish(&sim, device);
    }
}

#[test]
fn whichever_call_fails_for_the_thread_that_comes_second_both_leave_the_device_whole() {
    let calls = (0..).find(|&nth| {
        let (sim, device) = rig(true, |it| it);
        let has_struck = {
            let [a, b] = streams_of(&device);
            let (first, has_struck) = inside(
                &sim,
                Call::Map,
                || a.alloc(8 * MIB),
                |_held| {
                    sim.inject(Fault::nth(nth));
                    let outcome = b
                        .alloc(48 * MIB)
                        .map(drop)
                        .and_then(|()| b.alloc(KIB).map(drop));
                    let has_struck = sim.clear_faults();
                    assert!(has_struck || outcome.is_ok());
                    has_struck
                },
            );
            a.fill(&mut first.unwrap(), 1).unwrap();
            b.fill(&mut b.alloc(48 * MIB).unwrap(), 2).unwrap();
            has_struck
        };
        finish(&sim, device);
        !has_struck
    });
    assert!(calls > Some(4));
}
