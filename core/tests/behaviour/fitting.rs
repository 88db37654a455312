//! Which of its holes a heap gives to a request.

use crate::paged::{PAGE, Paged, Spy, fenced, paged, span, vacate};
use crate::rig::{A, B, Done, Waits, on};
use stowmem_core::internal::HeapTuning;
use stowmem_core::internal::PoolInternals;
use stowmem_core::{Error, GIB, Heap, KIB, MIB, Mark, Pool, Request, Timeline};

/// Gives each timeline its own lists.
fn open(pool: &mut Paged, timelines: &[Timeline]) {
    for &timeline in timelines {
        let _apart = pool.alloc(on(timeline, 1).long_lived()).unwrap();
    }
}

#[test]
fn small_long_lived_and_other_blocks_each_keep_to_their_own_addresses() {
    let mut pool: Paged = Pool::new(Heap::new().small_below(2 * PAGE), Spy::new(GIB));
    let other = Request::new(2 * PAGE);
    let requests = [Request::new(2 * PAGE - 256), other, other.long_lived()];
    let blocks = requests.map(|request| pool.alloc(request).unwrap());
    let starts = blocks.map(|block| vacate(&mut pool, block).start);
    for (one, another) in [(0, 1), (0, 2), (1, 2)] {
        assert!(starts[one].abs_diff(starts[another]) >= GIB);
    }
    for _ in 0..2 {
        for (request, start) in requests.into_iter().zip(starts).rev() {
            let address = pool.scoped(request, |_, block| block.address());
            assert_eq!(address, Ok(start));
        }
        pool.trim(0).unwrap();
    }
}

#[test]
fn a_heaps_granule_is_any_power_of_two_up_to_a_gibibyte() {
    for granule in [1, 16, GIB] {
        let mut pool: Paged = Pool::new(Heap::new().granule(granule), Spy::new(GIB));
        let request = Request::new(1).align(granule);
        assert_eq!(pool.scoped(1, |_, block| block.size()), Ok(granule));
        assert!(pool.try_alloc(&request).is_some());
        pool.check().unwrap();
    }
    let refusal = |granule| {
        let mut pool: Paged = Pool::new(Heap::new().granule(granule), Spy::new(4 * GIB));
        pool.alloc(1).unwrap_err()
    };
    assert_eq!(refusal(24), Error::BadAlignment { align: 24 });
    assert!(matches!(refusal(2 * GIB), Error::InvalidArgument(_)));
}

#[test]
fn the_smallest_hole_that_any_timeline_has_finished_with_is_reused() {
    let timelines = [A, B, Timeline::new(3).unwrap()];
    for smallest in 0..3 {
        for align in [1, PAGE] {
            let mut pool = paged(GIB);
            open(&mut pool, &timelines);
            let sizes = [0, 1, 2].map(|at| if at == smallest { 2 * MIB } else { 4 * MIB });
            let blocks = fenced(&mut pool, &sizes, MIB);
            let expected = blocks[smallest].address();
            for (block, timeline) in blocks.into_iter().zip(timelines) {
                pool.free_after(block, Mark::new(timeline, 1)).unwrap();
            }
            let block = pool.alloc_with(Request::new(MIB).align(align), &mut Done);
            assert_eq!(block.unwrap().address(), expected);
        }
    }
}

#[test]
fn a_timeline_reuses_its_own_busy_memory_at_any_alignment() {
    let mut pool = paged(GIB);
    let _odd = pool.alloc(on(A, MIB + KIB)).unwrap();
    let busy = fenced(&mut pool, &[4 * MIB], MIB).remove(0);
    let hole = span(&busy);
    pool.free_after(busy, Mark::new(A, 1)).unwrap();
    let block = pool.alloc(on(A, MIB).align(2 * MIB)).unwrap();
    assert_eq!(block.address(), hole.start.next_multiple_of(2 * MIB));
    pool.check().unwrap();
}

#[test]
fn a_block_spans_the_holes_of_many_timelines_and_waits_for_just_those() {
    let mut pool = paged(5 * MIB);
    let marks = [A, B, A, B, A].into_iter().zip(1..);
    let marks: Vec<_> = marks.map(|(on, epoch)| Mark::new(on, epoch)).collect();
    let blocks = [MIB; 5].map(|size| pool.alloc(size).unwrap());
    for (block, &mark) in blocks.into_iter().zip(&marks) {
        pool.free_after(block, mark).unwrap();
    }
    let mut waits = Waits::default();
    let block = pool.alloc_with(4 * MIB, &mut waits).unwrap();
    assert!(waits.0 == marks[..4] || waits.0 == marks[1..], "{block:?}");
    pool.check().unwrap();
}

#[test]
fn a_block_is_placed_over_backed_memory_and_takes_only_what_it_lacks() {
    for (size, align) in [
        (12 * MIB, 1),
        (12 * MIB + KIB, 1),
        (11 * MIB + KIB, 4 * MIB),
    ] {
        let mut pool: Paged = Pool::new(Heap::new().slack_percent(1000), Spy::new(GIB));
        let [low, high, _fence] = [8 * MIB; 3].map(|size| pool.alloc(size).unwrap());
        pool.free(low).unwrap();
        pool.trim(0).unwrap();
        let backed = vacate(&mut pool, high);
        let block = pool.alloc(Request::new(size).align(align)).unwrap();
        assert_eq!(block.address(), (backed.end - size) / align * align);
        let lacked = (backed.start - block.address()).next_multiple_of(PAGE);
        assert_eq!(pool.stats().held_bytes.current, 16 * MIB + lacked);
        pool.check().unwrap();
    }
}

#[test]
fn of_several_rows_the_one_that_lacks_the_least_backing_wins() {
    // In pages: a gap, what is backed after it, and another gap.
    let (best, other) = ([10, 30, 10], [0, 29, 21]);
    for rows in [[best, other], [other, best]] {
        let mut pool: Paged = Pool::new(Heap::new().slack_percent(1000), Spy::new(GIB));
        let (mut backed, mut gaps) = (Vec::new(), Vec::new());
        for [before, middle, after] in rows {
            let mut take = |pages| pool.alloc(pages * PAGE).ok();
            gaps.extend(take(before));
            backed.extend(take(middle));
            gaps.extend(take(after));
            let _fence = take(16);
        }
        gaps.into_iter().for_each(|gap| pool.free(gap).unwrap());
        pool.trim(0).unwrap();
        backed.into_iter().for_each(|hole| pool.free(hole).unwrap());
        let held = pool.stats().held_bytes.current;
        let _block = pool.alloc(50 * PAGE - KIB).unwrap();
        assert_eq!(pool.stats().held_bytes.current - held, 20 * PAGE);
    }
}

#[test]
fn another_zones_backed_hole_is_used_before_the_caller_is_told_to_wait() {
    let mut pool = paged(MIB + PAGE);
    let [busy, hole, _live] = [MIB / 2 + KIB, 16 * KIB, 47 * KIB]
        .map(|size| pool.alloc(Request::new(size).long_lived()).unwrap());
    let _rest = pool.alloc(MIB / 2).unwrap();
    pool.free_after(busy, Mark::new(A, 1)).unwrap();
    let hole = vacate(&mut pool, hole);
    let block = pool.alloc(16 * KIB).unwrap();
    assert_eq!(span(&block), hole);
}
