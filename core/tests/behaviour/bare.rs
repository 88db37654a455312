//! Placements with no pool.

use crate::rig::device;
use stowmem_core::internal::Bare;
use stowmem_core::{
    BareHeap, Block, BlockState, Error, Fixed, Growing, KIB, Limit, MIB, Request, SizeClasses,
};

type TestHeap = BareHeap<Fixed<8>>;

/// The address and size of each block, and whether it is live.
fn blocks(heap: &TestHeap) -> Vec<(u64, u64, bool)> {
    heap.check().unwrap();
    let mut blocks = Vec::new();
    heap.walk(|block| {
        let live = matches!(block.state, BlockState::Live { .. });
        blocks.push((block.address, block.size, live));
    });
    blocks
}

fn heap(address: u64, size: u64) -> TestHeap {
    let mut heap = BareHeap::new();
    heap.add_range(address, size).unwrap();
    heap
}

#[test]
fn a_range_is_cut_to_whole_granules_and_must_hold_one() {
    let mut heap = TestHeap::with_granule(16);
    for (address, size) in [(0, 0), (0, 15), (1, 30), (u64::MAX - 3, 3)] {
        let outcome = heap.add_range(address, size);
        assert!(matches!(outcome, Err(Error::InvalidArgument(_))));
    }
    assert_eq!(
        heap.add_range(u64::MAX, 32),
        Err(Error::SizeOverflow {
            requested_bytes: 32
        })
    );
    heap.add_range(17, 94).unwrap();
    assert_eq!(blocks(&heap), [(32, 64, false)]);
}

#[test]
fn ranges_may_touch_but_not_overlap_and_no_block_spans_two() {
    let mut heap = heap(1024, 1024);
    for (address, size) in [(768, 512), (1792, 512), (1280, 256), (0, 4096)] {
        let outcome = heap.add_range(address, size);
        assert!(matches!(outcome, Err(Error::InvalidArgument(_))));
    }
    heap.add_range(512, 512).unwrap();
    heap.add_range(2048, 512).unwrap();
    let never = Error::NeverFits {
        requested_bytes: 1025,
        capacity_bytes: 1024,
    };
    assert_eq!(heap.alloc(1025), Err(never));
    assert_eq!(
        heap.alloc(Request::new(1024).align(512)).unwrap().address(),
        1024
    );
    assert_eq!(format!("{heap:?}"), "BareHeap { ranges: 3, .. }");
}

#[test]
fn long_lived_blocks_are_packed_from_the_top_and_others_from_the_bottom() {
    let mut heap = heap(256, 8 * KIB);
    let addresses = [
        Request::new(256).long_lived(),
        Request::new(256).align(1024).long_lived(),
        Request::new(256).align(1024),
        Request::new(768).long_lived(),
        Request::new(256),
    ]
    .map(|request| heap.alloc(request).map(|block| block.address()));
    assert_eq!(addresses[..4], [8192, 7168, 1024, 7424].map(Ok));
    assert_eq!(addresses[4], Err(Error::BookkeepingFull { what: "blocks" }));
}

#[test]
fn a_bare_heap_frees_resizes_and_keeps_parts() {
    let mut heap = heap(0, 4096);
    let mut block = heap.alloc(1).unwrap();
    heap.resize(&mut block, 2000).unwrap();
    assert_eq!(blocks(&heap), [(0, 2048, true), (2048, 2048, false)]);
    let mut kept = Vec::new();
    heap.keep(block, &[0..1, 512..768], |piece| {
        kept.push(piece.into_raw())
    })
    .unwrap();
    heap.free(Block::from_raw(kept[0])).unwrap();
    let again = heap.free(Block::from_raw(kept[0]));
    assert_eq!(again.unwrap_err().error, Error::StaleHandle);
    assert_eq!(
        blocks(&heap),
        [(0, 512, false), (512, 256, true), (768, 3328, false)]
    );
    let fragmented = Error::Fragmented {
        requested_bytes: 3329,
        free_bytes: 3840,
        largest_free_bytes: 3328,
    };
    assert_eq!(heap.alloc(3329), Err(fragmented));
}

#[test]
fn whatever_the_order_of_frees_the_holes_merge_into_one() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut heap = BareHeap::<Growing>::new();
    heap.add_range(0, MIB).unwrap();
    let mut live: Vec<_> = (0..60)
        .map(|_| heap.alloc(rng.u64(1..1024)).unwrap())
        .collect();
    rng.shuffle(&mut live);
    for block in live {
        heap.free(block).unwrap();
        heap.check().unwrap();
    }
    let mut sizes = Vec::new();
    heap.walk(|block| sizes.push(block.size));
    assert_eq!(sizes, [MIB]);
}

#[test]
fn a_bare_placement_gives_memory_back_when_it_must_and_when_it_is_dropped() {
    let sim = device(MIB);
    let classes = SizeClasses::<Growing>::exact().idle_limit(Limit::Bytes(0));
    let mut bare = Bare::new(classes, &sim);
    let [freed, _leaked] = [256, 512].map(|size| bare.alloc(size).unwrap().into_raw());
    bare.free(Block::from_raw(freed)).unwrap();
    let again = bare.free(Block::from_raw(freed));
    assert_eq!(again.unwrap_err().error, Error::StaleHandle);
    let mut sizes = Vec::new();
    bare.walk(|block| sizes.push(block.size));
    assert_eq!((sizes, sim.held_bytes()), (vec![512], 512));
    drop(bare);
    sim.assert_clean();
}

#[test]
fn a_long_lived_block_finds_the_highest_hole_whatever_the_sizes_of_the_holes() {
    for size in (8..16).map(|power| 1 << power) {
        let mut heap = heap(0, 512 + size);
        let [low, _between] = [256; 2].map(|size| heap.alloc(size).unwrap());
        heap.free(low).unwrap();
        let block = heap.alloc(Request::new(256).long_lived()).unwrap();
        assert_eq!(block.address(), 256 + size);
    }
}
