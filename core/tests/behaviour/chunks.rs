//! How large a paged heap makes its chunks. The bounds leave room to retune its constants.

use crate::paged::{FULL, PAGE, Paged, Spy, fenced, paged, span, vacate};
use crate::rig::{A, B, Done, on};
use std::ops::Range;
use stowmem_core::internal::{HeapTuning, PoolInternals};
use stowmem_core::{Backend, Error, GIB, Heap, KIB, MIB, Mark, Pool, Request};
use stowmem_sim::{Call, Fault};

const DEVICE: u64 = 4 * GIB;

/// With a fixed slack, chunks have one usual size until memory is tight.
fn frugal() -> Heap<stowmem_core::Growing> {
    Heap::new().slack_percent(8)
}

/// The size of the chunks inside a new block of `size`.
fn probe(pool: &mut Paged, size: u64) -> u64 {
    let block = pool.alloc(size).unwrap();
    pool.backend().largest_chunk(span(&block))
}

/// A heap that is past its youth, and the usual size of its chunks.
fn grown(heap: Heap<stowmem_core::Growing>) -> (Paged, u64) {
    let mut pool = Pool::new(heap, Spy::new(DEVICE));
    let _ballast = pool.alloc(GIB).unwrap();
    let usual = probe(&mut pool, 32 * MIB);
    (pool, usual)
}

struct Tight {
    pool: Paged,
    usual: u64,
    fine: u64,
    /// Eight usual chunks between live blocks.
    hole: Range<u64>,
}

/// A heap with 1% of the device left, and a hole whose two parts were freed under `marks`.
fn tight(marks: [Mark; 2]) -> Tight {
    let (mut pool, usual) = grown(frugal());
    let parts = [3, 5].map(|chunks| pool.alloc(chunks * usual).unwrap());
    let hole = parts[0].address()..span(&parts[1]).end;
    let left = DEVICE - pool.stats().held_bytes.current;
    let _most = pool.alloc(left - DEVICE / 16).unwrap();
    let _more = pool.alloc(DEVICE / 64).unwrap();
    let fine = probe(&mut pool, DEVICE / 16 - DEVICE / 64 - 40 * MIB);
    for (part, mark) in parts.into_iter().zip(marks) {
        pool.free_after(part, mark).unwrap();
    }
    Tight {
        pool,
        usual,
        fine,
        hole,
    }
}

#[test]
fn a_full_device_has_about_a_thousand_chunks_and_a_young_heap_smaller_ones() {
    let (_, usual) = grown(frugal());
    assert!((DEVICE / 4096..=DEVICE / 256).contains(&usual), "{usual}");
    assert!(probe(&mut Pool::new(frugal(), Spy::new(DEVICE)), 8 * MIB) < usual);
}

#[test]
fn usual_chunks_stop_growing_on_a_vast_device() {
    let mut pool = Pool::new(frugal(), Spy::new(4096 * GIB));
    let _ballast = pool.alloc(256 * GIB).unwrap();
    assert!((8 * MIB..=256 * MIB).contains(&probe(&mut pool, GIB)));
}

#[test]
fn a_vast_block_has_about_a_hundred_chunks() {
    let mut pool = paged(65536 * GIB);
    let block = pool.alloc(1024 * GIB).unwrap();
    assert!((64..=256).contains(&pool.backend().chunks(span(&block)).len()));
}

#[test]
fn by_default_chunks_start_large_and_shrink_as_the_device_fills() {
    let mut pool = paged(DEVICE);
    let sizes = [(); 7].map(|()| probe(&mut pool, 512 * MIB));
    assert!(sizes.is_sorted_by(|a, b| a >= b), "{sizes:?}");
    assert!(
        (DEVICE / 256..=DEVICE / 64).contains(&sizes[0]),
        "{sizes:?}"
    );
    assert!(
        (DEVICE / 2048..=DEVICE / 512).contains(&sizes[6]),
        "{sizes:?}"
    );
}

#[test]
fn by_default_a_small_blocks_chunk_runs_on_to_serve_the_next_ones() {
    let mut pool = paged(DEVICE);
    let _ballast = pool.alloc(GIB).unwrap();
    let creates = pool.backend().sim.calls(Call::Create);
    let _blocks = [(); 64].map(|()| pool.alloc(MIB).unwrap());
    assert!(pool.backend().sim.calls(Call::Create) - creates <= 16);
    assert!(pool.stats().idle_bytes() <= GIB / 100);
}

#[test]
fn a_hole_that_can_grow_is_spent_after_a_larger_one_that_cannot() {
    let mut pool = Pool::new(frugal(), Spy::new(DEVICE));
    let inner = fenced(&mut pool, &[64 * MIB], MIB).remove(0);
    let last = pool.alloc(8 * MIB).unwrap();
    let [inner, _] = [inner, last].map(|block| vacate(&mut pool, block));
    assert_eq!(pool.alloc(8 * MIB).unwrap().address(), inner.start);
}

#[test]
fn timelines_that_grow_in_turn_each_keep_their_blocks_together() {
    let mut pool = Pool::new(frugal(), Spy::new(DEVICE));
    let [a, b, next_a, next_b] = [A, B, A, B].map(|it| pool.alloc(on(it, 8 * MIB)).unwrap());
    assert_eq!(
        [span(&a).end, span(&b).end],
        [next_a.address(), next_b.address()]
    );
    pool.check().unwrap();
}

#[test]
fn small_blocks_are_backed_a_page_at_a_time() {
    let (mut pool, _) = grown(frugal());
    let block = pool.alloc(3 * PAGE).unwrap();
    assert_eq!(pool.backend().chunks(span(&block)), [PAGE; 3]);
}

#[test]
fn chunks_end_with_their_blocks_last_page() {
    let (_, usual) = grown(frugal());
    let (half, most) = (usual / 2, usual / 4 * 3);
    for (tail, chunks) in [
        (most, vec![usual, most]),
        (most + KIB, vec![usual, most + PAGE]),
        (half - KIB, vec![usual, half]),
        (KIB, vec![usual, PAGE]),
    ] {
        let (mut pool, _) = grown(frugal());
        let block = pool.alloc(usual + tail).unwrap();
        assert_eq!(pool.backend().chunks(span(&block)), chunks, "{tail}");
        pool.check().unwrap();
    }
}

#[test]
fn chunks_shrink_only_when_much_is_stranded_in_holes_smaller_than_one() {
    let (_, usual) = grown(frugal());
    let (much, little) = (DEVICE / 16, DEVICE / 512);
    for (hole, total, trimmed, shrinks) in [
        (usual / 2, much, false, true),
        (usual / 2, little, false, false),
        (usual / 2, much, true, false),
        (usual, much, false, false),
        (2 * usual, much, false, false),
    ] {
        let (mut pool, _) = grown(frugal().slack_percent(100));
        for block in fenced(&mut pool, &vec![hole; (total / hole) as usize], MIB) {
            pool.free(block).unwrap();
        }
        if trimmed {
            pool.trim(0).unwrap();
        }
        let expected = if shrinks {
            usual / 16..=usual / 2
        } else {
            usual..=usual
        };
        let chunk = probe(&mut pool, 4 * usual);
        assert!(expected.contains(&chunk), "{total} in holes of {hole}");
    }
}

#[test]
fn idle_chunks_are_moved_if_they_are_about_the_right_size_and_otherwise_replaced() {
    let (_, usual) = grown(frugal());
    for (hole, replaced) in [(usual, 0), (usual / 2, 0), (usual / 4, 8)] {
        let (mut pool, _) = grown(frugal().slack_percent(0));
        for block in fenced(&mut pool, &vec![hole; (2 * usual / hole) as usize], MIB) {
            pool.free(block).unwrap();
        }
        let held = pool.stats().held_bytes.current;
        assert!(probe(&mut pool, 2 * usual) >= usual / 2);
        assert_eq!(pool.backend().sim.calls(Call::Destroy), replaced, "{hole}");
        assert_eq!(pool.stats().held_bytes.peak, held);
    }
}

#[test]
fn chunks_are_fine_near_the_ceiling_and_not_before() {
    let Tight { usual, fine, .. } = tight([Mark::IDLE; 2]);
    assert!((DEVICE / 32768..=usual / 4).contains(&fine), "{fine}");
    let (mut pool, _) = grown(frugal());
    let _most = pool.alloc(2500 * MIB).unwrap();
    assert_eq!(probe(&mut pool, 32 * MIB), usual);
}

#[test]
fn near_the_ceiling_a_chunk_that_a_block_would_strand_is_swapped_for_small_ones() {
    let mut heap = tight([Mark::IDLE; 2]);
    let (pool, usual, fine) = (&mut heap.pool, heap.usual, heap.fine);
    let held = pool.stats().held_bytes.current;
    let block = pool.alloc(usual + 2 * fine + PAGE + KIB).unwrap();
    assert_eq!(block.address(), heap.hole.start);
    assert_eq!(
        pool.backend().chunks(span(&block)),
        [usual, 2 * fine + PAGE, fine]
    );
    assert_eq!(pool.stats().held_bytes.current, held);
    pool.check().unwrap();
    pool.trim(0).unwrap();
    assert_eq!(pool.stats().idle_bytes(), fine - KIB);
}

#[test]
fn a_chunk_is_swapped_behind_holes_of_several_timelines() {
    let mut heap = tight([Mark::new(A, 1), Mark::new(B, 1)]);
    let size = 6 * heap.usual + heap.fine;
    let block = heap.pool.alloc_with(size, &mut Done).unwrap();
    assert_eq!(block.address(), heap.hole.start);
    heap.pool.trim_with(0, &mut Done).unwrap();
    assert_eq!(heap.pool.stats().idle_bytes(), 0);
}

#[test]
fn near_the_ceiling_a_block_that_strands_little_still_takes_the_fast_path() {
    let mut heap = tight([Mark::IDLE; 2]);
    for size in [heap.usual, heap.usual - KIB, 8 * heap.usual] {
        let block = heap.pool.try_alloc(&size.into()).unwrap();
        heap.pool.free(block).unwrap();
    }
    for size in [heap.usual / 2, 8 * heap.usual - heap.fine] {
        assert!(heap.pool.try_alloc(&size.into()).is_none(), "{size}");
    }
}

#[test]
fn a_chunk_that_is_busy_or_partly_live_is_never_swapped() {
    let mut heap = tight([Mark::new(A, 1); 2]);
    let _first = heap.pool.alloc(on(A, heap.usual / 4)).unwrap();
    assert!(heap.pool.try_alloc(&on(A, heap.usual / 4)).is_some());
    let aligned = on(A, heap.usual / 4).align(PAGE);
    let third = heap.pool.alloc_with(aligned, &mut Done).unwrap();
    assert_eq!(third.address(), heap.hole.start + heap.usual / 2);
    assert_eq!(heap.pool.backend().sim.calls(Call::Unmap), 0);
}

#[test]
fn far_from_the_ceiling_no_chunk_is_swapped() {
    let (mut pool, usual) = grown(frugal());
    let block = fenced(&mut pool, &[4 * usual], MIB).remove(0);
    pool.free(block).unwrap();
    let calls = pool.backend().sim.total_calls();
    assert!(pool.try_alloc(&(usual / 4 * 5).into()).is_some());
    assert!(pool.alloc(Request::new(usual).align(PAGE)).is_ok());
    assert_eq!(pool.backend().sim.total_calls(), calls);
}

#[test]
fn a_swap_survives_a_full_device_and_reports_any_other_failure() {
    let fault = Fault::nth(1).of(Call::Create);
    for (fault, succeeds) in [(fault.with_error(FULL), true), (fault, false)] {
        let mut heap = tight([Mark::IDLE; 2]);
        heap.pool.backend().sim.inject(fault);
        match heap.pool.alloc(heap.usual / 2) {
            Ok(block) => assert!(succeeds && block.address() == heap.hole.start),
            Err(error) => assert!(!succeeds && matches!(error, Error::Backend(_))),
        }
        assert!(heap.pool.backend().sim.clear_faults());
        assert_eq!(heap.pool.stats().idle_bytes() / heap.usual, 7);
        heap.pool.check().unwrap();
    }
}

#[test]
fn near_the_ceiling_large_idle_chunks_are_not_moved_under_a_new_block() {
    let mut heap = tight([Mark::IDLE; 2]);
    let rest = DEVICE - heap.pool.stats().handed_out_bytes.current;
    assert_eq!(probe(&mut heap.pool, rest), heap.fine);
    assert_eq!(heap.pool.backend().backed_bytes(heap.hole), 0);
}

#[test]
fn the_last_pages_of_a_shared_device_are_found_in_a_few_calls() {
    let (mut pool, usual) = grown(frugal());
    let left = usual + usual / 2 + PAGE;
    let taken = DEVICE - pool.stats().held_bytes.current - left;
    let _theirs = pool.backend().acquire(Request::new(taken)).unwrap();
    let calls = pool.backend().sim.calls(Call::Create);
    assert!(matches!(
        pool.alloc(2 * usual),
        Err(Error::DeviceFull { requested_bytes, .. }) if requested_bytes == 2 * usual
    ));
    assert!(pool.backend().sim.calls(Call::Create) - calls < 100);
    assert_eq!(pool.stats().idle_bytes(), 0);
    assert!(pool.alloc(left).is_ok());
}

#[test]
fn a_refused_chunk_is_asked_for_once_more_and_then_halved() {
    let (mut pool, usual) = grown(frugal());
    for nth in [0, 1] {
        let fault = Fault::nth(nth).of(Call::Create).with_error(FULL);
        pool.backend().sim.inject(fault);
    }
    let block = pool.alloc(usual).unwrap();
    assert_eq!(pool.backend().chunks(span(&block)), [usual / 2; 2]);
}

#[test]
fn a_refusal_lowers_the_ceiling_until_the_heap_has_grown_past_it() {
    let (mut pool, usual) = grown(frugal());
    let spare = fenced(&mut pool, &[usual], MIB).remove(0);
    let hole = vacate(&mut pool, spare);
    let fault = Fault::nth(1).of(Call::Create).with_error(FULL);
    pool.backend().sim.inject(fault);
    assert_eq!(probe(&mut pool, 2 * usual), usual);
    assert_eq!(pool.backend().backed_bytes(hole), 0, "the idle chunk moved");
    assert!(probe(&mut pool, 2 * usual) < usual);
    assert_eq!(probe(&mut pool, 2 * usual), usual);
}

#[test]
fn a_driver_error_is_not_taken_for_a_full_device() {
    let (mut pool, usual) = grown(frugal());
    pool.backend().sim.inject(Fault::nth(0).of(Call::Create));
    assert!(matches!(pool.alloc(usual), Err(Error::Backend(_))));
}

#[test]
fn near_the_ceiling_a_block_takes_the_end_of_its_hole_that_leaves_more_chunks_free() {
    for (ballast, kept_chunks) in [(MIB, 2), (2800 * MIB, 1)] {
        let (mut pool, usual) = grown(frugal().small_below(0));
        pool.scoped(8 * usual, |_, _| ()).unwrap();
        let [hole, _fence] = [8 * usual - PAGE, PAGE].map(|size| pool.alloc(size).unwrap());
        let _most = [ballast, 64 * MIB].map(|size| pool.alloc(size).unwrap());
        let hole = vacate(&mut pool, hole);

        // The hole's last chunk is kept by the fence anyway.
        let _block = pool.alloc(usual - PAGE).unwrap();
        pool.check().unwrap();
        pool.trim(0).unwrap();
        assert_eq!(pool.backend().chunks(hole).len(), kept_chunks);
    }
}
