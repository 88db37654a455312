//! Whatever was accepted can be read, however full the tiers are.

use crate::rig::*;
use std::io::ErrorKind;
use std::time::Duration;
use stowmem::host::IoCall;
use stowmem::sim::Sim;
use stowmem::{Budget, DeviceBuilder, KIB, Request, Spillable, Tier, Wait};

everywhere!(full_tiers_lock_nothing_in);

/// Takes buffers of `lens`, in turn, until one is refused.
fn fill_up(rig: &Rig, lens: &[u64], budget: Option<&Budget>) -> Vec<Spillable> {
    let accept = |(seed, &len): (u64, &u64)| {
        let request = budget.map_or(Request::new(len), |it| Request::new(len).budget(it));
        let buffer = rig.stream.alloc_spillable(request).ok()?;
        rig.write(&buffer, seed);
        Some(buffer)
    };
    (0..1000)
        .zip(lens.iter().cycle())
        .map_while(accept)
        .collect()
}

fn read_and_rewrite(rig: &Rig, buffers: &[Spillable]) {
    for (seed, buffer) in (0..).zip(buffers) {
        rig.assert_holds(buffer, seed);
    }
    for (seed, buffer) in (0..buffers.len()).zip(buffers).rev() {
        rig.assert_holds(buffer, seed as u64);
        rig.write(buffer, seed as u64);
    }
}

fn full_tiers_lock_nothing_in(builder: DeviceBuilder) {
    let rig = Rig::new(builder.limit(4 * M).spill_to_host(8 * M));
    let buffers = fill_up(&rig, &[2 * M], None);
    assert_eq!(buffers.len(), 6);
    read_and_rewrite(&rig, &buffers);
    let stats = rig.device.spill_stats();
    assert_eq!(
        (
            stats.borrowed.stored_bytes,
            stats.borrowed.peak_stored_bytes
        ),
        (0, 2 * M)
    );
    assert!(stats.host.held_bytes <= 8 * M);
}

fn small_pages() -> stowmem::sim::SimBuilder {
    Sim::builder().page_size(64 * KIB).lag(2)
}

const MIXED: [u64; 5] = [64 * KIB, 300 * KIB, 5000, 512 * KIB, 130 * KIB];

#[test]
fn that_holds_for_mixed_sizes_whichever_limit_is_reached() {
    let pinned = small_pages().host_capacity(2 * M);
    type Tiers = fn(DeviceBuilder) -> DeviceBuilder;
    let tiers: [(_, Tiers); 4] = [
        (small_pages(), |it| it.spill_to_host(2 * M)),
        (small_pages(), |it| {
            it.spill_to_space(space()).spill_file_limit(2 * M)
        }),
        (pinned, |it| it.spill_to_host(64 * M)),
        (pinned, |it| {
            (it.spill_to_host(64 * M).spill_to_space(space())).spill_file_limit(M)
        }),
    ];
    for (settings, tiers) in tiers {
        on_sim(settings, |_, builder| {
            let rig = Rig::new(tiers(builder.limit(M)));
            let mut buffers = fill_up(&rig, &MIXED, None);
            assert!((10..40).contains(&buffers.len()), "{}", buffers.len());
            // What an exchange leaves free on the device is not a way round the limits.
            let mut more = Vec::new();
            for _ in 0..5 {
                read_and_rewrite(&rig, &buffers);
                more.extend(fill_up(&rig, &[64 * KIB], None));
            }
            assert!(rig.device.spill_stats().borrowed.peak_stored_bytes <= 2 * M);
            buffers.truncate(2);
            drop(more);
            rig.filled(512 * KIB, 0);
            assert_eq!(rig.device.spill_stats().borrowed.stored_bytes, 0);
        });
    }
}

#[test]
fn and_when_another_program_fills_the_disk() {
    let space = space();
    let rig = Rig::new(host().limit(4 * M).spill_to_space(space.clone()));
    let buffers: Vec<_> = (0..6).map(|seed| rig.filled(2 * M, seed)).collect();
    space.intercept(|call| match call {
        IoCall::Secure => Err(ErrorKind::StorageFull.into()),
        _ => Ok(()),
    });
    (0..6).for_each(|seed| rig.assert_holds(&buffers[seed], seed as u64));
    let error = rig.stream.alloc_spillable(4 * M).unwrap_err();
    assert!(error.is_out_of_memory(), "{error}");

    space.intercept(|_| Ok(()));
    rig.device.trim_idle(0).unwrap();
    assert_eq!(rig.device.spill_stats().borrowed.stored_bytes, 0);
    read_and_rewrite(&rig, &buffers);
}

#[test]
fn and_for_a_tenant_at_all_of_its_limits() {
    let rig = Rig::with_file(host(), 64 * M);
    let tenant = Budget::new("tenant", 2 * M).unwrap();
    let owner = rig.device.spill_owner(&tenant).unwrap();
    owner.file_budget().set_limit(2 * M);
    let buffers = fill_up(&rig, &[M], Some(&tenant));
    assert_eq!(buffers.len(), 4);
    read_and_rewrite(&rig, &buffers);
}

#[test]
fn the_file_takes_over_when_pinned_memory_runs_out() {
    on_sim(Sim::builder().host_capacity(8 * M), |_, builder| {
        let rig = Rig::with_file(builder.spill_to_host(256 * M), 4 * M);
        let buffers: Vec<_> = (0..12).map(|seed| rig.filled(2 * M, seed)).collect();
        read_and_rewrite(&rig, &buffers);
        assert_eq!(rig.device.spill_stats().borrowed.peak_stored_bytes, 0);
    });
}

#[test]
fn the_host_tier_is_in_the_figures_until_a_trim() {
    on_sim(Sim::builder(), |sim, builder| {
        let rig = Rig::new(builder.spill_to_host(64 * M));
        for buffer in &[0, 1].map(|seed| rig.filled(4 * M, seed)) {
            buffer.move_to(Tier::Host).unwrap();
        }
        let host = || rig.device.spill_stats().host;
        assert_eq!((host().stored_bytes, host().held_bytes), (0, 8 * M));
        rig.device.trim(0).unwrap();
        assert_eq!((host().held_bytes, sim.outstanding().host_regions), (0, 0));
    });
}

#[test]
fn a_sibling_device_with_full_tiers_locks_nothing_in() {
    let both = Budget::new("both", 4 * M).unwrap();
    let [a, b] = [(); 2].map(|()| Rig::new(host().held_within(&both).spill_to_host(4 * M)));
    let first = a.filled(4 * M, 1);
    let others = [2, 3].map(|seed| b.filled(4 * M, seed));
    a.assert_holds(&first, 1);
    b.assert_holds(&others[0], 2);
    b.assert_holds(&others[1], 3);
}

#[test]
fn a_waiter_is_served_once_a_full_tier_has_room() {
    let (rig, budget) = (
        Rig::new(host().spill_to_host(2 * M)),
        Budget::new("tenant", 2 * M).unwrap(),
    );
    let spilled = rig.filled(2 * M, 1);
    spilled.move_to(Tier::Host).unwrap();
    let resident = rig.filled(Request::new(2 * M).budget(&budget), 2);
    let waiting = || {
        budget
            .reserve_async(M)
            .wait_timeout(Duration::from_secs(60))
    };
    std::thread::scope(|scope| {
        let waiter = scope.spawn(waiting);
        std::thread::sleep(Duration::from_millis(50));
        drop(spilled);
        drop(waiter.join().unwrap().unwrap());
    });
    rig.assert_holds(&resident, 2);
}

#[test]
fn plain_buffers_that_become_spillable_cannot_run_up_a_debt() {
    let rig = Rig::new(host().limit(4 * M).spill_to_host(64 * KIB));
    let small = rig.filled(64 * KIB, 1);
    small.move_to(Tier::Host).unwrap();
    let mut kept = vec![rig.filled(2 * M, 2), rig.filled(2 * M, 3)];
    for _ in 0..8 {
        drop(small.pin(&rig.stream).unwrap());
        let plain = rig.stream.alloc(2 * M).ok();
        kept.extend(plain.and_then(|it| it.into_spillable().ok()));
    }
    assert!(rig.device.spill_stats().borrowed.peak_stored_bytes <= 4 * M);
    rig.assert_holds(&kept[0], 2);
}
