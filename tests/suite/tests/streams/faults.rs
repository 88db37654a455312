//! Faults that users of other allocators met, and backends that fail.

use crate::{ends, finish, on_sim, streams_of};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use stowmem::core::backend::Streams;
use stowmem::sim::{Call, Fault, Sim};
use stowmem::{
    Budget, Device, Error, EventKind, KIB, MIB, Request, ScratchStack, Shortage, Stream,
};

#[test]
fn a_copy_on_a_stalled_stream_is_intact_after_its_source_is_reused() {
    on_sim(128 * MIB, |_, _, a, b| {
        let (mut from, mut to) = (a.alloc(64 * MIB).unwrap(), b.alloc(64 * MIB).unwrap());
        a.fill(&mut from, 1).unwrap();
        b.copy(&mut to, &from).unwrap();
        drop(from);
        let mut again = a.alloc(64 * MIB).unwrap();
        a.fill(&mut again, 2).unwrap();
        assert_eq!((ends(&a, &again), ends(&b, &to)), ([2; 2], [1; 2]));
        let mismatch = b.copy(&mut to, again.view(1..).unwrap());
        assert!(matches!(mismatch, Err(Error::LengthMismatch { .. })));
    });
}

#[test]
fn a_destroyed_stream_is_waited_for_and_never_touched() {
    on_sim(2 * MIB, |sim, device, a, _| {
        let raw = sim.create_stream(0).unwrap();
        let b = unsafe { device.borrow_stream(raw) }.unwrap();
        let mut buffer = a.alloc(2 * MIB).unwrap();
        b.fill(&mut buffer, 1).unwrap();
        unsafe { sim.destroy_stream(raw) }.unwrap();
        drop((buffer, b));
        let hasty = a.alloc(Request::new(2 * MIB).never_block());
        assert!(matches!(hasty, Err(Error::WouldBlock { .. })));
        assert_eq!(sim.host_waits(), 0);
        a.fill(&mut a.alloc(2 * MIB).unwrap(), 2).unwrap();
    });
}

#[test]
fn an_address_keeps_its_stream_however_many_others_come_and_go() {
    on_sim(2 * MIB, |sim, device, a, _| {
        let raw = sim.create_stream(0).unwrap();
        let address = unsafe { device.borrow_stream(raw) }
            .unwrap()
            .alloc_raw(2 * MIB)
            .unwrap();
        for _ in 0..600 {
            let other = sim.create_stream(0).unwrap();
            unsafe { device.borrow_stream(other).and(sim.destroy_stream(other)) }.unwrap();
        }
        let _in_every_free_timeline = streams_of::<300>(device);
        sim.work(raw, address, 2 * MIB);
        unsafe { a.free_raw(address, 2 * MIB) }.unwrap();
        a.fill(&mut a.alloc(2 * MIB).unwrap(), 2).unwrap();
        unsafe { sim.destroy_stream(raw) }.unwrap();
    });
}

#[test]
fn trim_waits_for_a_queued_write() {
    on_sim(64 * MIB, |sim, device, a, _| {
        assert!(matches!(a.alloc(128 * MIB), Err(Error::NeverFits { .. })));
        a.fill(&mut a.alloc(64 * MIB).unwrap(), 1).unwrap();
        assert_eq!((sim.pending(), device.stats().waiting_bytes), (1, 64 * MIB));
        assert_eq!(
            (device.trim(0), sim.pending(), sim.held_bytes()),
            (Ok(64 * MIB), 0, 0)
        );
    });
}

#[test]
fn a_handler_may_wait_for_a_thread_that_allocates_and_is_asked_a_bounded_number_of_times() {
    let sim = Sim::builder().capacity(2 * MIB).build().unwrap();
    let (errand, asked) = (
        Arc::new(Mutex::new(None::<Stream>)),
        Arc::new(AtomicU32::new(0)),
    );
    let (their_errand, their_asked) = (errand.clone(), asked.clone());
    let handler = move |_: &Shortage| {
        their_asked.fetch_add(1, Ordering::Relaxed);
        let stream = their_errand.lock().unwrap().take();
        if let Some(stream) = stream {
            assert!(
                std::thread::spawn(move || stream.alloc(MIB))
                    .join()
                    .unwrap()
                    .is_err()
            );
        }
        true
    };
    let device = Device::builder(sim.clone())
        .on_shortage(handler)
        .build()
        .unwrap();
    let full = device.default_stream().alloc(2 * MIB).unwrap();
    *errand.lock().unwrap() = Some(device.new_stream().unwrap());
    assert!(
        device
            .default_stream()
            .alloc(MIB)
            .unwrap_err()
            .is_out_of_memory()
    );
    assert_eq!(asked.load(Ordering::Relaxed), 2 * Shortage::MAX_ATTEMPTS);
    drop(full);
    finish(&sim, device);
}

#[test]
fn a_copy_whose_wait_fails_keeps_its_staging_until_it_has_run() {
    // The staging is host memory of the backend's if there is room, or else a vector.
    for (host_bytes, in_vectors, in_host_memory) in [(8 * MIB, 0, 2 * MIB), (0, 2 * MIB, 0)] {
        let sim = Sim::builder().host_capacity(host_bytes).build().unwrap();
        let device = Device::new(sim.clone()).unwrap();
        let ([a], host) = (streams_of(&device), device.host_memory().unwrap());
        let (mut buffer, mut bytes) = (a.alloc(MIB).unwrap(), vec![7_u8; MIB as usize]);
        let before = device.stats().bookkeeping_bytes;
        let kept = || {
            let in_vectors = device.stats().bookkeeping_bytes - before;
            (in_vectors, host.stats().waiting_bytes)
        };
        sim.inject(Fault::nth(0).of(Call::SyncStream).from_then_on());
        a.upload(&mut buffer, &bytes).unwrap_err();
        a.download(&mut bytes, &buffer).unwrap_err();
        sim.clear_faults();
        assert_eq!(kept(), (in_vectors, in_host_memory));
        assert_eq!(ends(&a, &buffer), [7; 2]);
        assert_eq!(kept(), (0, 0));
        drop((buffer, a, host));
        finish(&sim, device);
    }
}

#[test]
fn pinned_memory_is_not_rounded_to_a_power_of_two() {
    on_sim(MIB, |sim, device, _, _| {
        let _pinned = device
            .host_memory()
            .unwrap()
            .default_stream()
            .alloc(259 * MIB / 2)
            .unwrap();
        assert!(
            sim.host_held_bytes() <= 132 * MIB,
            "{}",
            sim.host_held_bytes()
        );
    });
}

fn tour(device: &Device, budget: &Budget, [a, b]: &[Stream; 2]) -> Result<(), Error> {
    let like = Request::new(2 * MIB).budget(budget).zeroed();
    let (stack, event) = (
        ScratchStack::new(device, like)?,
        device.new_event(EventKind::Ordering)?,
    );
    let mut group = a.alloc_group(&[KIB, MIB], like)?;
    b.copy(&mut stack.alloc(b, MIB)?, &group[1])?;
    b.resize(&mut group[1], KIB)?;
    event.record(b)?;
    a.wait_event(&event)?;
    a.run(|| ())?;
    drop(group);
    let c = device.new_stream()?;
    c.fill(&mut c.alloc(6 * MIB)?, 1)?;
    c.wait_stream(a)?;
    device.trim(0).map(drop)
}

#[test]
fn whichever_call_fails_the_device_is_whole_and_a_ruin_is_reported() {
    for ruins in [false, true] {
        for call in 0.. {
            let sim = Sim::builder().capacity(6 * MIB).build().unwrap();
            let device = Device::new(sim.clone()).unwrap();
            let (budget, streams) = (Budget::new("b", 6 * MIB).unwrap(), streams_of(&device));
            sim.inject(if ruins {
                Fault::nth(call).ruin()
            } else {
                Fault::nth(call)
            });
            let outcome = tour(&device, &budget, &streams);
            let struck = sim.clear_faults();
            assert_eq!(budget.used_bytes(), 0, "call {call}");
            if struck && ruins {
                assert!(
                    outcome.err().is_none_or(|error| error.is_ruin()),
                    "{call}: {outcome:?}"
                );
                assert!(device.synchronize().unwrap_err().is_ruin());
            } else {
                assert_eq!(tour(&device, &budget, &streams), Ok(()), "call {call}");
            }
            device.check().unwrap();
            drop((device, streams));
            sim.assert_no_violations();
            if !struck {
                assert!(call > 20 && outcome.is_ok());
                break;
            }
        }
    }
}
