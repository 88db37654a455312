//! Victims are chosen by where they lie and how large they are, as well as by time.

use crate::rig::*;
use stowmem::sim::Sim;
use stowmem::{Budget, Error, KIB, Limit, Request, Spillable, Tier};

/// Clean buffers that have been pinned in a random order, so that neighbours differ in age.
fn scattered(rig: &Rig, count: u64, request: Request<'_>) -> Vec<Spillable> {
    let zeros = |_| rig.stream.spillable_zeros(request).unwrap();
    let mut buffers: Vec<_> = (0..count).map(zeros).collect();
    for _ in 0..2 {
        (buffers.iter()).for_each(|it| drop(it.pin(&rig.stream).unwrap()));
        fastrand::Rng::with_seed(count).shuffle(&mut buffers);
    }
    buffers
}

fn evicted_by(rig: &Rig, action: impl FnOnce()) -> u64 {
    let before = rig.device.spill_stats().device.stored_bytes;
    action();
    before - rig.device.spill_stats().device.stored_bytes
}

#[test]
fn scattered_victims_cost_at_most_three_times_the_request_and_a_page() {
    let small = Request::new(64 * KIB);
    for (pages, like) in [(true, small), (false, small), (true, small.keep_address())] {
        on_sim(Sim::builder().pages(pages), |_, builder| {
            let rig = Rig::new(builder.limit(64 * M));
            let (_buffers, mut kept) = (scattered(&rig, 1024, like), Vec::new());
            for len in [M, 100 * KIB, 5 * M + 1, 3 * M] {
                let evicted = evicted_by(&rig, || kept.push(rig.stream.alloc(len).unwrap()));
                assert!(
                    evicted <= 3 * len + 2 * M,
                    "{evicted} for {len} of {like:?}"
                );
            }
            if pages {
                let mut sparse = rig.stream.alloc_sparse(8 * M).unwrap();
                let evicted = evicted_by(&rig, || sparse.back(&rig.stream, ..4 * M).unwrap());
                assert!(evicted <= 6 * M, "{evicted} for two pages");
            }
        });
    }
}

#[test]
fn a_hole_is_made_for_the_alignment() {
    let rig = Rig::new(host().limit(16 * M));
    let _buffers = scattered(&rig, 256, Request::new(64 * KIB));
    let request = Request::new(128 * KIB).align(M);
    assert!(evicted_by(&rig, || drop(rig.stream.alloc(request).unwrap())) <= 2 * M);
}

#[test]
fn a_large_buffer_stays_where_a_small_one_will_do() {
    for limit in [Limit::Unlimited, Limit::Bytes(64 * M)] {
        let budget = Budget::new("all", limit).unwrap();
        let held = if limit == Limit::Unlimited {
            64 * M
        } else {
            128 * M
        };
        let rig = Rig::new(host().limit(held).budget(&budget));
        let large = scattered(&rig, 1, Request::new(48 * M));
        let small = scattered(&rig, 8, Request::new(2 * M));
        (small.iter().cycle().take(1000)).for_each(|it| drop(it.pin(&rig.stream).unwrap()));
        assert_eq!(
            evicted_by(&rig, || drop(rig.stream.alloc(2 * M).unwrap())),
            2 * M
        );

        // But it isn't spared for ever, at the small ones' expense.
        let more = scattered(&rig, 4, Request::new(2 * M));
        for buffer in small.iter().chain(&more).cycle().take(240) {
            drop(buffer.pin(&rig.stream).unwrap());
        }
        assert_eq!(large[0].tier(), None);
    }
}

#[test]
fn nothing_is_evicted_where_pins_leave_no_hole() {
    on_sim(Sim::builder().pages(false), |_, builder| {
        let rig = Rig::new(builder.limit(16 * M));
        let buffers = scattered(&rig, 256, Request::new(64 * KIB));
        let mut pins: Vec<_> = buffers
            .iter()
            .map(|it| it.pin(&rig.stream).unwrap())
            .collect();
        pins.retain(|pin| (pin.address() / (64 * KIB)).is_multiple_of(8));
        let refused = || assert!(matches!(rig.stream.alloc(M), Err(Error::AllPinned { .. })));
        assert_eq!(evicted_by(&rig, refused), 0);
    });
}

#[test]
fn among_thousands_of_tenants_the_rules_still_hold() {
    let rig = Rig::new(
        Sim::builder()
            .build()
            .map(stowmem::Device::builder)
            .unwrap()
            .limit(8 * M),
    );
    let tenant = |_| Budget::new("tenant", M).unwrap();
    let tenants: Vec<_> = (0..2047).map(tenant).collect();
    let own = |budget| scattered(&rig, 1, Request::new(4 * KIB).budget(budget)).remove(0);
    let buffers: Vec<_> = tenants.iter().map(own).collect();
    let open = Budget::new("open", Limit::Unlimited).unwrap();
    let loose = own(&open);

    let _runtimes = rig.stream.alloc(4 * KIB).unwrap();
    assert_eq!(loose.tier(), None);
    let request = Request::new(4 * KIB).budget(&tenants[1000]);
    let _its_own = rig.stream.alloc(request).unwrap();
    assert!(rig.stream.alloc(request).unwrap_err().is_out_of_memory());
    let away = |&index: &usize| buffers[index].tier() != Some(Tier::Device);
    assert_eq!((0..buffers.len()).filter(away).collect::<Vec<_>>(), [1000]);
}

#[test]
fn a_buffer_that_becomes_spillable_keeps_its_alignment_and_tag() {
    let rig = Rig::with_file(host(), 8 * M);
    let request = Request::new(1000).align(64 * KIB).tag("t");
    let buffer = rig.stream.alloc(request).unwrap().into_spillable().unwrap();
    buffer.move_to(Tier::File).unwrap();
    let _in_its_place = rig.stream.alloc(Request::new(256).tag("u")).unwrap();
    assert_eq!(buffer.pin(&rig.stream).unwrap().address() % (64 * KIB), 0);
    assert_eq!(rig.device.tags()[0].blocks.current, 1);
}

#[test]
fn a_small_victim_is_found_behind_pinned_ones() {
    on_sim(Sim::builder(), |_, builder| {
        let (rig, budget) = (
            Rig::new(builder),
            stowmem::Budget::new("b", 88 * M).unwrap(),
        );
        let resident = |len| {
            let buffer = rig
                .stream
                .spillable_zeros(Request::new(len).budget(&budget))
                .unwrap();
            (buffer.pin(&rig.stream).unwrap(), buffer)
        };
        let large = resident(48 * M).1;
        let (mut pins, _small): (Vec<_>, Vec<_>) = (0..20).map(|_| resident(2 * M)).unzip();
        pins.drain(8..12);
        resident(2 * M);
        assert_eq!(large.tier(), Some(Tier::Device));
    });
}
