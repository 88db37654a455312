//! What a paged heap reserves, holds, moves and gives back.

use crate::paged::{FULL, PAGE, Paged, Spy, fenced, paged, span, vacate};
use crate::rig::{A, B, Done, Waits, on};
use stowmem_core::{Error, Fixed, GIB, Heap, KIB, MIB, Mark, Pool, Request};
use stowmem_sim::{Call, Fault, Sim};

/// A heap whose live peak is 1,000 MiB, with 100 of them freed in small holes.
fn holed(heap: Heap<stowmem_core::Growing>) -> Paged {
    let mut pool = Pool::new(heap, Spy::new(4 * GIB));
    let _ballast = pool.alloc(850 * MIB).unwrap();
    for block in fenced(&mut pool, &[4 * MIB; 25], 2 * MIB) {
        pool.free(block).unwrap();
    }
    pool
}

#[test]
fn a_heap_grows_to_its_slack_over_the_live_peak_and_then_moves_idle_memory() {
    let mut pool = holed(Heap::new().slack_percent(4));
    let _within = pool.alloc(40 * MIB).unwrap();
    assert_eq!(pool.backend().sim.calls(Call::Unmap), 0);
    let _past = pool.alloc(60 * MIB).unwrap();
    assert_eq!(pool.backend().sim.peak_held_bytes(), 1040 * MIB);
    pool.check().unwrap();
}

#[test]
fn a_timeline_waits_for_another_only_past_the_slack() {
    for (slack, only_when_full, waits) in [(50, false, 0), (0, false, 1), (0, true, 0)] {
        let heap = Heap::new().slack_percent(slack);
        let mut pool: Paged = Pool::new(heap.wait_only_when_full(only_when_full), Spy::new(GIB));
        let busy = fenced(&mut pool, &[8 * MIB], 64 * MIB).remove(0);
        pool.free_after(busy, Mark::new(A, 1)).unwrap();
        let mut progress = Waits::default();
        let _block = pool.alloc_with(on(B, 8 * MIB), &mut progress).unwrap();
        assert_eq!(progress.0.len(), waits, "{slack}, {only_when_full}");
        assert_eq!(pool.stats().idle_bytes() == 0, waits == 1);
    }
}

#[test]
fn backing_is_taken_from_the_smallest_hole_of_any_timeline() {
    for sizes in [[4 * MIB, 8 * MIB], [8 * MIB, 4 * MIB]] {
        let mut pool = paged(GIB);
        let blocks = fenced(&mut pool, &sizes, MIB);
        let holes: Vec<_> = blocks.iter().map(span).collect();
        for (block, timeline) in blocks.into_iter().zip([A, B]) {
            let _lanes = pool.alloc(on(timeline, 1)).unwrap();
            pool.free_after(block, Mark::new(timeline, 1)).unwrap();
        }
        let target = pool.stats().held_bytes.current - 4 * MIB;
        assert_eq!(pool.trim_with(target, &mut Done), Ok(4 * MIB));
        for (hole, size) in holes.into_iter().zip(sizes) {
            assert_eq!(pool.backend().backed_bytes(hole) == 0, size == 4 * MIB);
        }
    }
}

#[test]
fn a_block_takes_idle_backing_from_below_it_as_from_above() {
    for order in [[0, 1], [1, 0]] {
        let mut pool: Paged = Pool::new(Heap::new().slack_percent(0), Spy::new(GIB));
        let sizes = order.map(|which| [4 * MIB, 16 * MIB][which]);
        let mut blocks = fenced(&mut pool, &sizes, MIB);
        blocks.sort_by_key(|block| block.size());
        let gap = vacate(&mut pool, blocks.remove(1));
        pool.trim(0).unwrap();
        let _peak = pool.alloc(Request::new(4 * MIB).long_lived()).unwrap();
        let hole = vacate(&mut pool, blocks.remove(0));
        let block = pool.alloc(16 * MIB).unwrap();
        assert_eq!((span(&block), pool.backend().backed_bytes(hole)), (gap, 0));
    }
}

#[test]
fn a_page_stays_while_any_of_it_is_live_or_busy() {
    let mut pool = paged(GIB);
    let [first, second] = [PAGE / 2; 2].map(|size| pool.alloc(size).unwrap());
    pool.free(first).unwrap();
    assert_eq!(pool.trim_with(0, &mut Done), Ok(0));
    pool.free_after(second, Mark::new(A, 1)).unwrap();
    assert_eq!(pool.trim(0), Ok(0));
    assert_eq!(pool.trim_with(0, &mut Done), Ok(PAGE));
    pool.check().unwrap();
}

#[test]
fn an_aligned_block_is_backed_from_its_own_first_page() {
    let mut pool = paged(GIB);
    let _first = pool.alloc(MIB).unwrap();
    let block = pool.alloc(Request::new(MIB).align(8 * MIB)).unwrap();
    assert_eq!(block.address() % (8 * MIB), 0);
    assert_eq!(pool.stats().held_bytes.current, 2 * MIB);
    pool.check().unwrap();
}

#[test]
fn a_heap_reserves_a_few_times_the_device_for_ordinary_blocks_and_less_for_the_rest() {
    for (capacity, expected) in [(GIB, 2 * GIB..=16 * GIB), (1 << 60, 100 * GIB..=1 << 44)] {
        let mut pool = paged(capacity);
        let _blocks = [MIB, KIB, MIB, KIB].map(|size| pool.alloc(size).unwrap());
        let asked = pool.backend().asked.take();
        assert!(asked.len() == 2 && asked[1] < asked[0], "{asked:?}");
        assert!(expected.contains(&asked[0]), "{asked:?}");
    }
}

#[test]
fn a_heap_that_is_short_of_addresses_settles_for_fewer() {
    for (widest, size) in [(100 * MIB, MIB), (MIB, MIB), (PAGE, 1)] {
        let mut pool = paged(GIB);
        pool.backend().widest.set(widest);
        assert!(pool.alloc(size).is_ok());
        let asked = pool.backend().asked.take();
        assert!(asked.len() < 20 && asked.is_sorted_by(|a, b| a > b));
        assert!(asked[asked.len() - 1] >= widest / 8, "{asked:?}");
    }
    let mut pool = paged(GIB);
    pool.backend().widest.set(MIB - PAGE);
    assert!(pool.alloc(MIB).unwrap_err().is_out_of_memory());
    pool.backend().widest.set(u64::MAX);
    pool.backend().sim.inject(Fault::nth(0).of(Call::Reserve));
    assert!(matches!(pool.alloc(MIB), Err(Error::Backend(_))));
}

#[test]
fn a_chunk_that_the_driver_will_not_take_back_stays_counted_until_it_does() {
    let mut pool = paged(GIB);
    let [_kept, freed] = [PAGE; 2].map(|size| pool.alloc(size).unwrap());
    pool.free(freed).unwrap();
    pool.backend().sim.inject(Fault::nth(0).of(Call::Destroy));
    assert!(matches!(pool.trim(0), Err(Error::Backend(_))));
    assert_eq!(pool.stats().held_bytes.current, 2 * PAGE);
    pool.check().unwrap();
    assert_eq!(pool.trim(0), Ok(PAGE));
    pool.check().unwrap();
}

#[test]
fn a_drop_gives_back_every_chunk_and_address_that_it_can() {
    for stuck in [false, true] {
        let sim = Sim::builder().page_size(PAGE).build().unwrap();
        let mut pool = Pool::new(Heap::<stowmem_core::Growing>::new(), &sim);
        let [_leaked, loose] = [PAGE; 2].map(|size| pool.alloc(size).unwrap());
        pool.free(loose).unwrap();
        sim.inject(Fault::nth(0).of(Call::Destroy));
        assert!(pool.trim(0).is_err());
        if stuck {
            sim.inject(Fault::nth(0).of(Call::Unmap));
        }
        drop(pool);
        sim.assert_no_violations();
        assert_eq!(sim.held_bytes(), if stuck { PAGE } else { 0 });
        assert_eq!(sim.calls(Call::Unreserve), u64::from(!stuck));
    }
}

#[test]
fn a_full_table_of_chunks_is_an_error_that_takes_nothing() {
    let mut pool = Pool::new(Heap::<Fixed<32, 2>>::new().slack_percent(8), Spy::new(GIB));
    let full = Error::BookkeepingFull { what: "chunks" };
    assert_eq!(pool.alloc(3 * PAGE), Err(full));
    assert_eq!(pool.backend().sim.held_bytes(), 0);
    assert!(pool.alloc(2 * PAGE).is_ok());
}

#[test]
fn a_request_that_the_live_bytes_rule_out_fails_with_no_driver_call() {
    let mut pool = paged(8 * MIB);
    let [_live, idle] = [5 * MIB, MIB].map(|size| pool.alloc(size).unwrap());
    pool.free_after(idle, Mark::new(A, 1)).unwrap();
    let calls = pool.backend().sim.total_calls();
    let full = Error::DeviceFull {
        requested_bytes: 3 * MIB + 1,
        free_bytes: 3 * MIB,
    };
    assert_eq!(pool.alloc(3 * MIB + 1), Err(full));
    assert_eq!(pool.backend().sim.total_calls(), calls);
}

#[test]
fn one_refusal_of_a_single_page_does_not_fail_a_request_or_wait_for_work() {
    let mut pool = paged(GIB);
    let busy = pool.alloc(MIB).unwrap();
    pool.free_after(busy, Mark::new(A, 1)).unwrap();
    let fault = Fault::nth(0).of(Call::Create).with_error(FULL);
    pool.backend().sim.inject(fault);
    assert!(pool.alloc(PAGE).is_ok());
}
