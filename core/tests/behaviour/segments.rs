//! A heap on a device with no pages.

use crate::rig::{A, B, Waits, device, on};
use stowmem_core::{Backend, Error, GIB, Growing, Heap, KIB, MIB, Mark, Pool, Request};
use stowmem_sim::{Call, Fault, Sim};

fn pool(heap: Heap<Growing>, capacity: u64) -> Pool<Heap<Growing>, Sim> {
    Pool::new(heap, device(capacity))
}

#[test]
fn shared_segments_grow_with_the_heap() {
    let mut pool = pool(Heap::new(), 8 * GIB);
    let _blocks = [4 * GIB, MIB].map(|size| pool.alloc(size).unwrap());
    assert!((8 * MIB..=256 * MIB).contains(&pool.stats().idle_bytes()));
}

#[test]
fn empty_segments_go_back_only_when_growth_would_pass_the_slack() {
    for (size, kept) in [(9 * MIB, true), (10 * MIB, true), (11 * MIB, false)] {
        let mut pool = pool(Heap::new().slack_percent(10), GIB);
        let [_live, idle @ ..] = [84, 8, 8].map(|size| pool.alloc(size * MIB).unwrap());
        idle.into_iter().for_each(|block| pool.free(block).unwrap());
        let _block = pool.alloc(size).unwrap();
        assert_eq!(pool.backend().calls(Call::Release), u64::from(!kept));
        pool.check().unwrap();
    }
}

#[test]
fn giving_a_segment_back_does_not_widen_the_slack() {
    let mut pool = pool(Heap::new(), GIB);
    let halves = [50 * MIB; 2].map(|size| pool.alloc(size).unwrap());
    halves.into_iter().for_each(|it| pool.free(it).unwrap());
    for mib in 60..70 {
        let block = pool.alloc(mib * MIB).unwrap();
        assert!(pool.backend().held_bytes() <= 108 * MIB, "at {mib} MiB");
        pool.free(block).unwrap();
    }
}

#[test]
fn a_new_segment_within_the_slack_is_preferred_to_a_wait() {
    for (slack, waits) in [(50, 0), (0, 1)] {
        let heap = Heap::new().slack_percent(slack).wait_only_when_full(false);
        let mut pool = pool(heap, GIB);
        let [_live, busy] = [64 * MIB, 8 * MIB].map(|size| pool.alloc(size).unwrap());
        pool.free_after(busy, Mark::new(A, 1)).unwrap();
        let mut progress = Waits::default();
        let _block = pool.alloc_with(on(B, 8 * MIB), &mut progress).unwrap();
        assert_eq!(progress.0.len(), waits);
    }
}

#[test]
fn a_refusal_tells_fragmented_from_full_and_counts_what_is_free() {
    let mut pool = pool(Heap::new().region_bytes(8 * KIB), 10 * KIB);
    let blocks = [1, 1, 1, 2, 1, 2].map(|size| pool.alloc(size * KIB).unwrap());
    let [first, _, third, fourth, ..] = blocks;
    pool.free(first).unwrap();
    pool.free(third).unwrap();
    pool.free_after(fourth, Mark::new(A, 0)).unwrap();
    let fragmented = Error::Fragmented {
        requested_bytes: 6 * KIB - 1,
        free_bytes: 6 * KIB,
        largest_free_bytes: 3 * KIB,
    };
    assert_eq!(pool.alloc(6 * KIB - 1), Err(fragmented));

    let _theirs = pool.backend().acquire(Request::new(KIB)).unwrap();
    let full = Error::DeviceFull {
        requested_bytes: 6 * KIB,
        free_bytes: 5 * KIB,
    };
    assert_eq!(pool.alloc(6 * KIB), Err(full));
}

#[test]
fn a_backend_that_says_never_is_believed_only_while_nothing_is_live() {
    let never = |requested_bytes| Error::NeverFits {
        requested_bytes,
        capacity_bytes: MIB,
    };
    for live in [false, true] {
        let mut pool = pool(Heap::new(), GIB);
        let _block = live.then(|| pool.alloc(1).unwrap());
        let fault = Fault::nth(0).of(Call::Acquire).from_then_on();
        pool.backend().inject(fault.with_error(never(0)));
        let error = pool.alloc(4 * MIB + 1).unwrap_err();
        assert_eq!(error.is_shortage(), live, "{error}");
        assert_eq!(error == never(4 * MIB + 1), !live);
    }
}
