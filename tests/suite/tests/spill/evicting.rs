//! Which buffers leave, and where they go.

use crate::patterns::{PATTERNS, SIZES, Workload};
use crate::rig::*;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use stowmem::sim::Sim;
use stowmem::{DeviceBuilder, Error, Eviction, KIB, Request, Tier};

everywhere!(
    what_does_not_fit_goes_to_host_memory_and_then_to_the_file,
    only_the_unpinned_buffer_spills,
    a_clean_buffer_is_dropped_and_not_written_again,
    weights_are_loaded_on_the_first_pin_and_never_written,
);

fn what_does_not_fit_goes_to_host_memory_and_then_to_the_file(builder: DeviceBuilder) {
    let rig = Rig::with_file(builder.spill_to_host(8 * M).spill_file_limit(32 * M), 8 * M);
    let buffers: Vec<_> = (0..8).map(|seed| rig.filled(4 * M - seed, seed)).collect();
    let count = |tier| buffers.iter().filter(|b| b.tier() == Some(tier)).count();
    assert_eq!([Tier::Device, Tier::Host, Tier::File].map(count), [2, 2, 4]);
    for (seed, buffer) in (0..).zip(&buffers) {
        rig.assert_holds(buffer, seed);
    }
    let stats = rig.device.spill_stats();
    assert!(stats.host.peak_stored_bytes <= 8 * M && rig.device.stats().peak_held_bytes <= 8 * M);
    assert!(!stats.file.stalled.is_zero() && !stats.host.stalled.is_zero());
    assert_eq!(
        stats.device.read_bytes + stats.host.read_bytes + stats.file.read_bytes,
        stats.device.written_bytes + stats.host.written_bytes + stats.file.written_bytes,
    );
    drop(buffers);
    let stats = rig.device.spill_stats();
    assert_eq!(
        [stats.device, stats.host, stats.file].map(|tier| tier.stored_bytes),
        [0; 3]
    );
}

fn only_the_unpinned_buffer_spills(builder: DeviceBuilder) {
    let rig = Rig::with_file(builder, 64 * M);
    let (pinned, loose) = (rig.filled(32 * M, 1), rig.filled(32 * M, 2));
    pinned.hint(Eviction::First);
    let pin = pinned.pin(&rig.stream).unwrap();
    let plain = rig.stream.alloc(32 * M).unwrap();
    assert_eq!(
        (pinned.tier(), loose.tier()),
        (Some(Tier::Device), Some(Tier::File))
    );

    let error = loose.pin(&rig.stream).unwrap_err();
    assert!(matches!(error, Error::AllPinned { pinned_bytes, .. } if pinned_bytes == 32 * M));
    assert!(rig.bytes(&pin) == pattern(1, 32 * M));
    drop(plain);
    rig.assert_holds(&loose, 2);
}

fn a_clean_buffer_is_dropped_and_not_written_again(builder: DeviceBuilder) {
    let rig = Rig::with_file(builder, 2 * M);
    let buffers = [rig.filled(2 * M, 0), rig.filled(2 * M, 1)];
    for seed in [0, 1, 0, 1, 0] {
        rig.assert_holds(&buffers[seed], seed as u64);
    }
    assert_eq!(rig.device.spill_stats().file.written_bytes, 4 * M);
    rig.write(&buffers[0], 7);
    rig.assert_holds(&buffers[1], 1);
    rig.assert_holds(&buffers[0], 7);
    assert_eq!(rig.device.spill_stats().file.written_bytes, 6 * M);
}

fn weights_are_loaded_on_the_first_pin_and_never_written(builder: DeviceBuilder) {
    let (len, bytes) = (9 * M + 1, pattern(3, 20 * M));
    let (path, file) = weights(&bytes);
    let rig = Rig::with_file(builder, 10 * M);
    let offsets = [5, 10 * M];
    let tensors = offsets.map(|at| {
        (rig.stream
            .spillable_from(file.slice(at, len).unwrap(), Request::default()))
        .unwrap()
    });
    assert_eq!(rig.device.stats().held_bytes, 0);
    for index in [0, 1, 0] {
        assert!(rig.read(&tensors[index]) == bytes[offsets[index] as usize..][..len as usize]);
    }
    let stats = rig.device.spill_stats();
    assert_eq!(
        (stats.weights.read_bytes, stats.file.written_bytes),
        (3 * len, 0)
    );

    rig.write(&tensors[0], 9);
    drop(tensors[1].pin(&rig.stream).unwrap());
    rig.assert_holds(&tensors[0], 9);
    tensors[0].discard().unwrap();
    assert!(rig.read(&tensors[0]) == bytes[5..][..len as usize]);
    assert!(std::fs::read(path).unwrap() == bytes);
    let whole = rig.stream.spillable_from(file, Request::new(1)).unwrap();
    assert_eq!(whole.len(), bytes.len() as u64);
}

#[test]
fn a_loop_keeps_what_fits_and_streams_the_rest() {
    // Each buffer is pinned in a burst, as a layer's weights are for several kernels.
    for burst in [1, 3] {
        let (_path, file) = weights(&pattern(0, 2 * M));
        let rig = Rig::new(host().limit(20 * M));
        let tensor = |_| {
            rig.stream
                .spillable_from(file.clone(), Request::default())
                .unwrap()
        };
        let tensors: Vec<_> = (0..20).map(tensor).collect();
        let sweep = || {
            for tensor in &tensors {
                (0..burst).for_each(|_| drop(tensor.pin(&rig.stream).unwrap()));
            }
            rig.device.spill_stats().weights.read_bytes / (2 * M)
        };
        let loads: Vec<_> = (0..6).map(|_| sweep()).collect();
        // Ten fit. Least-recently-used would load all twenty in each sweep.
        assert!(loads[5] - loads[1] <= 4 * 12, "{burst}: {loads:?}");
    }
}

#[test]
fn no_pattern_costs_much_more_than_least_recently_used_nor_a_loop_than_the_optimum() {
    for (name, pattern) in PATTERNS {
        for &(is_mixed, unit_bytes) in &SIZES[..2] {
            let ratios = Workload::new(pattern, 100, is_mixed)
                .ratios(unit_bytes)
                .unwrap();
            let ratio = if name.starts_with("loop") {
                ratios.1
            } else {
                ratios.0
            };
            assert!(ratio <= 1.15, "{name}, mixed: {is_mixed}: {ratios:?}");
        }
    }
}

#[test]
fn buffers_that_fall_out_of_use_make_way() {
    let rig = Rig::new(host().limit(8 * M));
    let set = || [(); 4].map(|()| rig.stream.spillable_zeros(2 * M).unwrap());
    let (old, new) = (set(), set());
    for buffers in [&old, &new] {
        for buffer in buffers.iter().cycle().take(40) {
            drop(buffer.pin(&rig.stream).unwrap());
        }
    }
    assert!(new.iter().all(|buffer| buffer.tier() == Some(Tier::Device)));
}

#[test]
fn hints_order_the_victims() {
    let rig = Rig::with_file(host(), 6 * M);
    let buffers = [0, 1, 2].map(|seed| rig.filled(2 * M, seed));
    buffers[0].hint(Eviction::Last);
    buffers[2].hint(Eviction::First);
    let mut plain = Vec::new();
    for expected in [[true, true, false], [true, false, false], [false; 3]] {
        plain.push(rig.stream.alloc(2 * M).unwrap());
        assert_eq!(
            buffers.each_ref().map(|b| b.tier() == Some(Tier::Device)),
            expected
        );
    }
}

#[test]
fn nothing_is_evicted_for_a_request_that_would_fail_anyway() {
    let rig = Rig::with_file(host(), 8 * M);
    let (_plain, buffer) = (rig.stream.alloc(4 * M).unwrap(), rig.filled(4 * M, 0));
    for len in [6 * M, 10 * M, u64::MAX / 2] {
        assert!(rig.stream.alloc(len).unwrap_err().is_out_of_memory());
    }
    let error = rig
        .stream
        .alloc(Request::new(2 * M).never_block())
        .unwrap_err();
    assert!(matches!(error, Error::WouldBlock { .. }));
    assert_eq!(buffer.tier(), Some(Tier::Device));
}

#[test]
fn spilling_comes_before_the_handler() {
    let calls = Arc::new(AtomicU32::new(0));
    let counter = calls.clone();
    let builder = host().on_shortage(move |_| counter.fetch_add(1, Relaxed) > u32::MAX / 2);
    let rig = Rig::with_file(builder, 2 * M);
    let buffer = rig.filled(2 * M, 0);
    let _plain = rig.stream.alloc(2 * M).unwrap();
    assert_eq!(calls.load(Relaxed), 0);
    assert!(buffer.pin(&rig.stream).unwrap_err().is_out_of_memory());
    assert_eq!(calls.load(Relaxed), 1);
}

#[test]
fn a_plain_buffer_becomes_spillable_where_it_is() {
    on_sim(Sim::builder(), |sim, builder| {
        let rig = Rig::with_file(builder, 2 * M);
        let mut plain = rig.stream.alloc(2 * M).unwrap();
        rig.stream.fill(&mut plain, 9).unwrap();
        let (address, calls) = (plain.address(), sim.total_calls());
        let buffer = plain.into_spillable().unwrap();
        assert_eq!(buffer.pin(&rig.stream).unwrap().address(), address);
        assert_eq!(sim.total_calls(), calls);
        drop(rig.stream.alloc(2 * M).unwrap());
        assert!(rig.read(&buffer) == vec![9; 2 * M as usize]);
    });
}

#[test]
fn thousands_of_small_buffers_make_way_for_a_large_one() {
    let rig = Rig::with_file(host(), 12 * M);
    // Their blocks are longer than they are.
    let buffers: Vec<_> = (0..1100)
        .map(|seed| rig.filled(8 * KIB + 1, seed))
        .collect();
    drop(rig.stream.alloc(12 * M).unwrap());
    for (seed, buffer) in (0..).zip(&buffers) {
        rig.assert_holds(buffer, seed);
    }
}

#[test]
fn spare_copies_make_way_in_a_full_tier() {
    let rig = Rig::with_file(host().spill_file_limit(4 * M), 4 * M);
    let buffers = [0, 1, 2].map(|seed| rig.filled(2 * M, seed));
    for index in [0, 1, 2, 0, 1, 2] {
        rig.assert_holds(&buffers[index], index as u64);
    }
    assert_eq!(rig.device.spill_stats().file.peak_stored_bytes, 4 * M);
}

#[test]
fn every_kind_of_backend_spills() {
    let sim = Sim::builder().capacity(4 * M);
    for settings in [sim, sim.pages(false), sim.streams(false)] {
        on_sim(settings, |_, builder| {
            let rig = Rig::new(builder.spill_to_host(4 * M).spill_to_space(space()));
            let buffers = [0, 1, 2].map(|seed| rig.filled(3 * M, seed));
            (0..3).for_each(|seed| rig.assert_holds(&buffers[seed], seed as u64));
        });
    }
}
