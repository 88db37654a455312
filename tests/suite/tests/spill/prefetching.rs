//! A prefetch helps, and one that nobody can want is not made.

use crate::moving::stall_reads;
use crate::rig::*;
use stowmem::sim::Sim;
use stowmem::{Device, Eviction, KIB, PinSet, Request, Spillable, Tier};

const UNIT: u64 = 64 * KIB;

fn small_rig(units: u64) -> Rig {
    let host = stowmem::host::Host::builder()
        .page_size(UNIT)
        .build()
        .unwrap();
    Rig::new(Device::builder(host).limit(units * UNIT))
}

#[test]
fn prefetching_a_loop_reads_little_more_than_not() {
    let (_path, file) = weights(&pattern(0, UNIT));
    let read_with = |ahead: usize, waits: bool| {
        let rig = small_rig(16);
        let tensor = |_| {
            rig.stream
                .spillable_from(file.clone(), Request::default())
                .unwrap()
        };
        let tensors: Vec<_> = (0..24).map(tensor).collect();
        for step in 0..240 {
            let prefetch = (ahead > 0).then(|| tensors[(step + ahead) % 24].prefetch(&rig.stream));
            let _pin = tensors[step % 24].pin(&rig.stream).unwrap();
            if let Some(prefetch) = prefetch.filter(|_| waits) {
                prefetch.wait().unwrap();
            }
        }
        rig.device.spill_stats().weights.read_bytes / UNIT
    };
    let plain = read_with(0, false);
    assert!(plain <= 110, "{plain}");
    for (ahead, waits) in [(1, false), (1, true), (2, true)] {
        let read = read_with(ahead, waits);
        assert!(
            read <= plain * (4 + ahead as u64) / 4,
            "{read} against {plain}, {ahead} ahead"
        );
    }
}

#[test]
fn a_prefetched_buffer_goes_last_until_it_is_used_or_long_forgotten() {
    let rig = small_rig(4);
    let buffers: Vec<_> = (0..9)
        .map(|_| rig.stream.spillable_zeros(UNIT).unwrap())
        .collect();
    let churn = |pins| {
        for buffer in buffers[1..].iter().cycle().take(pins) {
            buffer.hint(Eviction::Last);
            drop(buffer.pin(&rig.stream).unwrap());
        }
        buffers[0].tier()
    };
    buffers[0].prefetch(&rig.stream).wait().unwrap();
    assert_eq!(churn(40), Some(Tier::Device));
    drop(buffers[0].pin(&rig.stream).unwrap());
    assert_eq!(churn(8), None);
    buffers[0].prefetch(&rig.stream).wait().unwrap();
    assert_eq!(churn(200), None);
    buffers[0].prefetch(&rig.stream).wait().unwrap();
    drop(rig.stream.alloc(4 * UNIT).unwrap());
}

#[test]
fn a_move_that_nobody_can_want_is_cancelled() {
    let space = space();
    let sim = Sim::builder().page_size(UNIT).build().unwrap();
    let rig = Rig::new(Device::builder(sim).spill_to_space(space.clone()));
    let away = |len| {
        let buffer = rig.filled(len, 0);
        buffer.move_to(Tier::File).unwrap();
        buffer
    };
    let (busy, long) = ([(); 7].map(|()| away(UNIT)), away(9 * M));
    let [dropped, discarded, unpinned]: [Spillable; 3] = [(); 3].map(|()| away(UNIT));
    let (begun, gate) = stall_reads(&space);
    // These take all the workers, so that the rest wait their turn.
    let mut moves = vec![long.prefetch(&rig.stream)];
    begun.recv().unwrap();
    moves.extend(busy.iter().map(|it| it.prefetch(&rig.stream)));
    moves.extend([
        dropped.start_move_to(Tier::Device),
        discarded.prefetch(&rig.stream),
    ]);
    drop(PinSet::new().read(&unpinned).start_pin(&rig.stream));
    moves.push(unpinned.start_move_to(Tier::File));
    discarded.discard().unwrap();
    drop((dropped, long, gate));

    moves.into_iter().for_each(|it| it.wait().unwrap());
    let stats = rig.device.spill_stats();
    assert_eq!((stats.file.read_bytes, stats.device.buffers), (7 * UNIT, 7));
}

#[test]
fn another_budgets_buffer_goes_before_the_requesters_prefetched_one() {
    let (rig, parent) = (
        Rig::new(host()),
        stowmem::Budget::new("parent", 8 * M).unwrap(),
    );
    let [ours, theirs] = ["a", "b"].map(|it| parent.child(it, stowmem::Limit::Unlimited).unwrap());
    let zeros = |budget| {
        rig.stream
            .spillable_zeros(stowmem::Request::new(4 * M).budget(budget))
    };
    let [other, first, second] = [&theirs, &ours, &ours].map(|it| zeros(it).unwrap());
    other.pin(&rig.stream).unwrap();
    first.prefetch(&rig.stream).wait().unwrap();
    second.prefetch(&rig.stream).wait().unwrap();
    assert_eq!(
        [other, first].map(|it| it.tier()),
        [None, Some(Tier::Device)]
    );
}
