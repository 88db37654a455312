//! What each kind of stream asks of the driver, and what trust takes for granted.

use crate::{finish, streams_of};
use stowmem::core::backend::{Graphs, Streams};
use stowmem::sim::{Call, Sim};
use stowmem::{Device, Error, GIB, KIB, MIB, Request, Stream};

fn trusting(capacity: u64) -> (Sim, Device) {
    let sim = Sim::builder().capacity(capacity).build().unwrap();
    let device = unsafe { Device::builder(sim.clone()).trust_streams() };
    (sim, device.build().unwrap())
}

/// The driver calls of 100 warm rounds, each of four allocations and frees.
fn warm_calls(sim: &Sim, stream: &Stream) -> u64 {
    let round = || {
        for len in [KIB, 4 * MIB] {
            drop(stream.alloc(len).unwrap());
            unsafe { stream.free_raw(stream.alloc_raw(len).unwrap(), len) }.unwrap();
        }
    };
    (0..4).for_each(|_| round());
    let before = sim.total_calls();
    (0..100).for_each(|_| round());
    sim.total_calls() - before
}

#[test]
fn only_a_borrowed_stream_that_is_not_trusted_asks_the_driver_when_warm() {
    let (sim, trusts) = trusting(GIB);
    let careful = Device::new(sim.clone()).unwrap();
    let raw = [(); 3].map(|()| sim.create_stream(0).unwrap());
    let [ours] = streams_of(&careful);
    let adopted = unsafe { careful.adopt_stream(raw[0], ()) }.unwrap();
    let trusted = unsafe { trusts.borrow_stream(raw[1]) }.unwrap();
    for stream in [careful.default_stream(), &ours, &adopted, &trusted] {
        assert_eq!(warm_calls(&sim, stream), 0, "{stream:?}");
    }
    let borrowed = unsafe { careful.borrow_stream(raw[2]) }.unwrap();
    assert!(warm_calls(&sim, &borrowed) >= 400);
}

#[test]
fn a_trusted_stream_may_be_destroyed_once_its_memory_is_freed_and_idle() {
    let (sim, device) = trusting(4 * MIB);
    let raw = sim.create_stream(0).unwrap();
    let theirs = unsafe { device.borrow_stream(raw) }.unwrap();
    let address = theirs.alloc_raw(4 * MIB).unwrap();
    sim.work(raw, address, 4 * MIB);
    unsafe { theirs.free_raw(address, 4 * MIB) }.unwrap();
    sim.finish(raw);
    unsafe { sim.destroy_stream(raw) }.unwrap();
    let stream = device.default_stream();
    stream.fill(&mut stream.alloc(4 * MIB).unwrap(), 1).unwrap();
    drop(theirs);
    finish(&sim, device);
}

#[test]
fn a_trusted_streams_freed_memory_is_taken_over_with_no_wait_on_the_host() {
    let (sim, device) = trusting(8 * MIB);
    let raw = sim.create_stream(0).unwrap();
    let theirs = unsafe { device.borrow_stream(raw) }.unwrap();
    let [kept, freed] = [(); 2].map(|()| theirs.alloc_raw(4 * MIB).unwrap());
    sim.work(raw, freed, 4 * MIB);
    unsafe { theirs.free_raw(freed, 4 * MIB) }.unwrap();
    let stream = device.default_stream();
    let request = Request::new(4 * MIB).never_block();
    stream.fill(&mut stream.alloc(request).unwrap(), 1).unwrap();
    assert_eq!(sim.host_waits(), 0);
    unsafe {
        theirs
            .free_raw(kept, 4 * MIB)
            .and(sim.sync_stream(raw))
            .and(sim.destroy_stream(raw))
    }
    .unwrap();
    drop(theirs);
    finish(&sim, device);
}

#[test]
fn an_announced_capture_of_a_trusted_stream_is_left_alone() {
    let (sim, device) = trusting(8 * MIB);
    let raw = sim.create_stream(0).unwrap();
    let theirs = unsafe { device.borrow_stream(raw) }.unwrap();
    let [kept, freed] = [(); 2].map(|()| theirs.alloc_raw(4 * MIB).unwrap());
    sim.work(raw, freed, 4 * MIB);
    let notice = device.announce_capture();
    unsafe { sim.begin_capture(raw) }.unwrap();
    let records = sim.calls(Call::RecordEvent);
    unsafe { theirs.free_raw(freed, 4 * MIB) }.unwrap();
    assert_eq!(theirs.alloc_raw(KIB), Err(Error::Capturing));
    assert_eq!(
        device.default_stream().alloc_raw(4 * MIB),
        Err(Error::Capturing)
    );
    assert_eq!(sim.calls(Call::RecordEvent), records);
    unsafe { sim.destroy_graph(sim.end_capture(raw).unwrap()) }.unwrap();
    drop(notice);
    drop(device.default_stream().alloc(4 * MIB).unwrap());
    unsafe {
        theirs
            .free_raw(kept, 4 * MIB)
            .and(sim.sync_stream(raw))
            .and(sim.destroy_stream(raw))
    }
    .unwrap();
    drop(theirs);
    finish(&sim, device);
}
