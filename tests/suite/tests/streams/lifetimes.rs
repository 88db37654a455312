//! Memory outlives the work that the caller queues unseen, and is reclaimed once it can be.

use crate::on_sim;
use std::sync::Arc;
use stowmem::core::{Growing, Heap, LockedPool};
use stowmem::host::Host;
use stowmem::sim::{Call, Fault, Sim};
use stowmem::{Backend, Device, Error, MIB, ScratchStack, Stream};

/// Takes all of a 2 MiB device on `stream`, and uses it. The simulator reports a race.
fn reuse(sim: &Sim, stream: &Stream) {
    let buffer = stream.alloc(2 * MIB).unwrap();
    sim.work(stream.raw(), buffer.address(), 2 * MIB);
}

#[test]
fn the_allocating_stream_is_outlived_after_another_has_written() {
    on_sim(2 * MIB, |sim, _, a, b| {
        let mut buffer = a.alloc(2 * MIB).unwrap();
        b.fill(&mut buffer, 1).unwrap();
        a.wait_stream(&b).unwrap();
        sim.work(a.raw(), buffer.address(), 2 * MIB);
        drop(buffer);
        reuse(sim, &b);
    });
}

#[test]
fn a_recorded_use_is_outlived_after_a_later_write() {
    on_sim(2 * MIB, |sim, _, a, b| {
        let mut buffer = a.alloc(2 * MIB).unwrap();
        buffer.record_use(&b);
        a.fill(&mut buffer, 1).unwrap();
        b.wait_stream(&a).unwrap();
        sim.work(b.raw(), buffer.address(), 2 * MIB);
        drop(buffer);
        reuse(sim, &a);
    });
}

#[test]
fn an_address_remembers_a_borrowed_stream_whose_handle_is_gone() {
    on_sim(2 * MIB, |sim, device, _, b| {
        let streams = sim.streams().unwrap();
        let raw = streams.create_stream(0).unwrap();
        let address = unsafe { device.borrow_stream(raw) }
            .unwrap()
            .alloc_raw(2 * MIB)
            .unwrap();
        b.record_raw_use(address).unwrap();
        assert_eq!(sim.host_waits(), 0);
        sim.work(raw, address, 2 * MIB);
        unsafe { b.free_raw(address, 2 * MIB) }.unwrap();
        reuse(sim, &b);
        unsafe { streams.destroy_stream(raw) }.unwrap();
    });
}

#[test]
fn an_empty_stack_that_two_streams_used_is_reclaimed() {
    on_sim(8 * MIB, |sim, device, a, b| {
        let stack = ScratchStack::new(device, 6 * MIB).unwrap();
        let pieces = [&a, &b].map(|stream| {
            let piece = stack.alloc(stream, MIB).unwrap();
            sim.work(stream.raw(), piece.address(), MIB);
            piece
        });
        drop(pieces);
        assert_eq!(a.alloc(4 * MIB).map(|buffer| buffer.len()), Ok(4 * MIB));
    });
}

#[test]
fn growing_in_place_waits_for_pages_that_work_still_uses() {
    on_sim(8 * MIB, |sim, _, a, _| {
        let (busy, mut growing) = (a.alloc(6 * MIB).unwrap(), a.alloc(2 * MIB).unwrap());
        sim.work(a.raw(), busy.address(), 6 * MIB);
        drop(busy);
        assert_eq!(a.resize(&mut growing, 4 * MIB), Ok(()));
        sim.work(a.raw(), growing.address(), 4 * MIB);
    });
}

#[test]
fn a_sparse_chunk_whose_first_map_failed_is_given_back() {
    let sim = Sim::builder().capacity(8 * MIB).build().unwrap();
    let device = Device::builder(sim.clone())
        .on_shortage(|_| true)
        .build()
        .unwrap();
    let stream = device.default_stream();
    let mut sparse = stream.alloc_sparse(8 * MIB).unwrap();
    let full = Error::DeviceFull {
        requested_bytes: 2 * MIB,
        free_bytes: 0,
    };
    sim.inject(Fault::nth(0).of(Call::Map).with_error(full));
    sparse.back(stream, ..2 * MIB).unwrap();
    assert!(sim.clear_faults());
    device.trim(0).unwrap();
    assert_eq!(sim.held_bytes(), 2 * MIB);
}

#[test]
fn dropping_a_device_waits_for_its_own_streams_alone() {
    let sim = Sim::new();
    let device = Device::new(sim.clone()).unwrap();
    for len in [1, 4 * MIB] {
        device
            .default_stream()
            .fill(&mut device.default_stream().alloc(len).unwrap(), 1)
            .unwrap();
    }
    drop(device);
    assert_eq!(sim.calls(Call::SyncDevice), 0);
    sim.assert_clean();
}

#[test]
fn a_pool_is_refused_as_a_devices_backend() {
    let pool: LockedPool<_, _> = LockedPool::new(Heap::<Growing>::new(), Host::new());
    assert!(matches!(
        Device::new(Arc::new(pool)),
        Err(Error::InvalidArgument(_))
    ));
}

#[test]
fn a_vast_request_on_a_device_of_unknown_size_takes_few_calls() {
    let sim = Sim::new();
    let device = Device::new(sim.clone()).unwrap();
    drop(device.default_stream().alloc(1 << 62));
    assert!(sim.total_calls() < 1000);
}
