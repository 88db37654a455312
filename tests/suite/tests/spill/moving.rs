//! Moves that the caller asks for, blocking or not.

use crate::rig::*;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use stowmem::host::{IoCall, SwapSpace};
use stowmem::sim::Sim;
use stowmem::{DeviceBuilder, Error, PinSet, Request, Tier};

everywhere!(
    every_move_between_tiers_keeps_the_contents,
    a_discarded_buffer_holds_nothing_and_reads_as_zeros
);

fn every_move_between_tiers_keeps_the_contents(builder: DeviceBuilder) {
    const TIERS: [Tier; 3] = [Tier::Device, Tier::Host, Tier::File];
    let rig = Rig::with_file(builder.spill_to_host(16 * M), 16 * M);
    let buffer = rig.stream.spillable_zeros(4 * M + 3).unwrap();
    for (seed, (from, to)) in (0..).zip(TIERS.iter().flat_map(|&from| TIERS.map(|to| (from, to)))) {
        rig.write(&buffer, seed);
        drop(buffer.start_move_to(from));
        buffer.start_move_to(to).wait().unwrap();
        assert_eq!(buffer.tier(), Some(to));
        let before = rig.device.spill_stats();
        buffer.move_to(to).unwrap();
        assert_eq!(rig.device.spill_stats(), before, "it was there already");
        rig.assert_holds(&buffer, seed);
    }
}

fn a_discarded_buffer_holds_nothing_and_reads_as_zeros(builder: DeviceBuilder) {
    let space = space();
    let rig = Rig::new(builder.spill_to_host(4 * M).spill_to_space(space.clone()));
    let buffer = rig.filled(M, 1);
    for tier in [Tier::File, Tier::Host, Tier::Device] {
        buffer.move_to(tier).unwrap();
    }
    buffer.discard().unwrap();
    rig.device.trim(0).unwrap();
    let held = (
        rig.device.spill_stats().host.stored_bytes,
        space.held_bytes(),
    );
    assert_eq!(
        (buffer.tier(), rig.device.stats().buffers, held),
        (None, 0, (0, 0))
    );
    assert!(rig.read(&buffer) == vec![0; M as usize]);
}

#[test]
fn a_tier_that_was_not_given_is_named() {
    let rig = Rig::new(host().limit(2 * M));
    let buffer = rig.filled(2 * M, 0);
    assert!(
        buffer
            .move_to(Tier::Host)
            .unwrap_err()
            .to_string()
            .contains("no host tier")
    );
    assert!(
        buffer
            .move_to(Tier::File)
            .unwrap_err()
            .to_string()
            .contains("no file tier")
    );
    assert!(matches!(rig.stream.alloc(M), Err(Error::OverLimit { .. })));
    rig.assert_holds(&buffer, 0);
    assert!(host().spill_file_limit(M).build().is_err());
    assert!(host().spill_to_dir("/no/such/directory").build().is_err());
}

/// Holds back each read until the result is dropped, and says when the first begins.
pub fn stall_reads(space: &SwapSpace) -> (mpsc::Receiver<()>, mpsc::Sender<()>) {
    let ((begin, begun), (gate, opened)) = (mpsc::channel(), mpsc::channel());
    let opened = Mutex::new(opened);
    space.intercept(move |call| {
        if call == IoCall::Read {
            let _ = begin.send(());
            let _ = opened.lock().unwrap().recv();
        }
        Ok(())
    });
    (begun, gate)
}

#[test]
fn everything_else_goes_on_while_a_prefetch_reads() {
    let space = space();
    let rig = Rig::new(host().limit(6 * M).spill_to_space(space.clone()));
    let (away, here) = (rig.filled(2 * M, 1), rig.filled(2 * M, 2));
    away.move_to(Tier::File).unwrap();
    let stalled = rig.device.spill_stats().file.stalled;
    let (begun, gate) = stall_reads(&space);
    let prefetch = away.prefetch(&rig.stream);
    begun.recv().unwrap();

    rig.assert_holds(&here, 2);
    drop(rig.stream.alloc(2 * M).unwrap());
    assert!(matches!(
        away.try_pin(&rig.stream),
        Err(Error::WouldBlock { .. })
    ));
    assert!(!prefetch.is_finished());
    drop(gate);
    prefetch.wait().unwrap();
    assert!(rig.bytes(&away.try_pin(&rig.stream).unwrap()) == pattern(1, 2 * M));
    assert_eq!(rig.device.spill_stats().file.stalled, stalled);
}

#[test]
fn a_prefetch_does_not_wait_for_queued_compute() {
    for request in [Request::new(2 * M), Request::new(2 * M).keep_address()] {
        on_sim(Sim::builder(), |sim, builder| {
            let rig = Rig::new(builder.spill_to_host(4 * M));
            let buffer = rig.filled(request, 1);
            buffer.move_to(Tier::Host).unwrap();
            rig.device.synchronize().unwrap();
            sim.work(rig.stream.raw(), 0, 0);
            buffer.prefetch(&rig.stream).wait().unwrap();
            let waits = sim.host_waits();
            drop(buffer.try_pin_mut(&rig.stream).unwrap());
            assert_eq!((sim.pending(), sim.host_waits()), (1, waits));
        });
    }
}

#[test]
fn a_task_is_woken_with_its_pins() {
    struct Signal(mpsc::Sender<thread::ThreadId>);
    impl Wake for Signal {
        fn wake(self: Arc<Self>) {
            self.0.send(thread::current().id()).unwrap();
        }
    }
    let space = space();
    let rig = Rig::new(host().limit(2 * M).spill_to_space(space.clone()));
    let (away, _victim) = (rig.filled(2 * M, 1), rig.filled(2 * M, 2));
    let (_, gate) = stall_reads(&space);
    let (signal, woken) = mpsc::channel();
    let waker = Waker::from(Arc::new(Signal(signal)));
    let mut pending = std::pin::pin!(PinSet::new().read(&away).start_pin(&rig.stream));
    let mut poll = || pending.as_mut().poll(&mut Context::from_waker(&waker));

    assert!(poll().is_pending());
    drop(gate);
    assert_ne!(woken.recv().unwrap(), thread::current().id());
    let Poll::Ready(Ok(pins)) = poll() else {
        panic!("woken too soon");
    };
    assert!(rig.bytes(&pins.reads[0]) == pattern(1, 2 * M));
    assert!(
        PinSet::new()
            .read(&away)
            .start_pin(&rig.stream)
            .is_finished()
    );
}

#[test]
fn a_pin_that_nobody_waits_for_is_dropped() {
    let rig = Rig::with_file(host(), 2 * M);
    let buffer = rig.filled(2 * M, 1);
    buffer.move_to(Tier::File).unwrap();
    drop(PinSet::new().write(&buffer).start_pin(&rig.stream));
    buffer.start_move_to(Tier::File).wait().unwrap();
    rig.assert_holds(&buffer, 1);
}
