//! The edges of resizing and partial frees.

use crate::paged::{PAGE, paged};
use crate::rig::{A, B, Waits};
use stowmem_core::{BareHeap, Error, Fixed, GIB, KIB, MIB, Mark, Request};

#[test]
fn a_block_that_grows_is_backed_and_keeps_its_tag() {
    let mut pool = paged(4 * MIB);
    let mut block = pool.alloc(Request::new(MIB).tag("kept")).unwrap();
    for size in [MIB + 1, MIB + 2, 3 * MIB, 4 * MIB] {
        pool.resize(&mut block, size, Mark::IDLE, &mut ()).unwrap();
        assert_eq!(pool.backend().sim.held_bytes(), size.next_multiple_of(PAGE));
        assert_eq!(pool.stats().requested_bytes.current, size);
        pool.check().unwrap();
    }
    let tag = pool.tags().next().unwrap();
    assert_eq!(tag.handed_out_bytes.current, 4 * MIB);
}

#[test]
fn growth_that_the_device_has_no_room_for_fails_with_no_driver_call() {
    let mut pool = paged(4 * MIB);
    let [_other, mut block] = [MIB; 2].map(|size| pool.alloc(size).unwrap());
    let calls = pool.backend().sim.total_calls();
    let outcome = pool.resize(&mut block, 3 * MIB + 1, Mark::IDLE, &mut ());
    assert!(matches!(outcome, Err(Error::DeviceFull { .. })));
    assert_eq!(
        (block.size(), pool.backend().sim.total_calls()),
        (MIB, calls)
    );
}

#[test]
fn growth_waits_for_just_the_busy_memory_that_it_covers() {
    let mut pool = paged(GIB);
    let [_below, mut block, idle, busy, _above] = [MIB; 5].map(|size| pool.alloc(size).unwrap());
    let (mine, theirs) = (Mark::new(B, 1), Mark::new(A, 1));
    pool.free(idle).unwrap();
    pool.free_after(busy, theirs).unwrap();
    pool.resize(&mut block, 2 * MIB, mine, &mut ()).unwrap();
    assert_eq!(
        pool.resize(&mut block, 3 * MIB, mine, &mut ()),
        Err(Error::WouldBlock { mark: theirs })
    );
    let mut waits = Waits::default();
    let outcome = pool.resize(&mut block, 3 * MIB + 1, mine, &mut waits);
    let Err(Error::NoRoomToGrow {
        requested_bytes,
        room_bytes,
        ..
    }) = outcome
    else {
        panic!("{outcome:?}");
    };
    assert_eq!(
        (requested_bytes, room_bytes, waits.0.len()),
        (3 * MIB + 1, 3 * MIB, 0)
    );
    pool.resize(&mut block, 3 * MIB, mine, &mut waits).unwrap();
    assert_eq!(waits.0, [theirs]);
}

#[test]
fn kept_pieces_are_counted_as_blocks_of_their_own() {
    let mut pool = paged(GIB);
    let block = pool.alloc(4 * KIB).unwrap();
    pool.keep(block, &[0..100, 256..600, 1024..4096], Mark::IDLE, drop)
        .unwrap();
    let stats = pool.stats();
    let counters = [stats.requested_bytes, stats.handed_out_bytes, stats.blocks];
    assert_eq!(counters.map(|counter| counter.current), [3516, 3840, 3]);
}

/// A heap of 1 KiB blocks that has bookkeeping for just `spare` more, and the last of them.
fn crowded(spare: u64) -> (BareHeap<Fixed<8>>, stowmem_core::Block) {
    let mut heap = BareHeap::new();
    let blocks = 6 - spare;
    heap.add_range(0, blocks * KIB).unwrap();
    let last = (0..blocks).map(|_| heap.alloc(KIB).unwrap()).last();
    (heap, last.unwrap())
}

const FULL: Error = Error::BookkeepingFull { what: "blocks" };

#[test]
#[allow(clippy::single_range_in_vec_init, reason = "these are lists of ranges")]
fn a_partial_free_needs_bookkeeping_for_just_its_cuts() {
    for (ranges, cuts) in [
        (&[0..1024][..], 0),
        (&[0..256], 1),
        (&[256..1024], 1),
        (&[256..512], 2),
        (&[0..256, 256..1024], 1),
        (&[0..256, 512..768], 3),
    ] {
        for spare in 0..4 {
            let (mut heap, block) = crowded(spare);
            let refusal = heap.keep(block, ranges, drop).err();
            let expected = (spare < cuts).then_some(FULL);
            assert_eq!(refusal.map(|r| r.error), expected, "{ranges:?}, {spare}");
            heap.check().unwrap();
        }
    }
}

#[test]
fn a_resize_within_the_granule_needs_no_bookkeeping() {
    let (mut heap, mut block) = crowded(0);
    assert_eq!(heap.resize(&mut block, KIB - 1), Ok(()));
    assert_eq!(heap.resize(&mut block, KIB / 2), Err(FULL));
    heap.check().unwrap();
}

#[test]
fn an_aligned_block_needs_bookkeeping_for_just_its_cuts() {
    // The hole starts 256 bytes past a multiple of 512.
    for (size, align, cuts) in [(768, 256, 0), (256, 256, 1), (512, 512, 1), (256, 512, 2)] {
        for spare in 0..3 {
            let (mut heap, mut block) = crowded(spare + 1);
            heap.resize(&mut block, 256).unwrap();
            let refusal = heap.alloc(Request::new(size).align(align)).err();
            assert_eq!(refusal, (spare < cuts).then_some(FULL), "{size}, {align}");
            heap.check().unwrap();
        }
    }
}
