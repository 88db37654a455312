//! The heap's checks name each invariant that is broken on purpose here.

use super::node::{Node, Word, Zone};
use super::{Heap, Mapping, Range};
use crate::backend::{Chunk, Region};
use crate::{Corruption, Fixed, Mark, Timeline};

type TestHeap = Heap<Fixed<16>>;

const SENTINEL: usize = 0;
const LIVE: usize = 1;
const FREE: usize = 2;
const GAP: usize = 3;

/// A range of 4 KiB at 4,096: a live KiB and a free one, each on a chunk, and then a gap.
fn sound() -> TestHeap {
    let mut heap = TestHeap::new();
    let layout = &mut heap.layout;
    layout.open(Timeline::DEFAULT).unwrap();
    layout.secure_nodes(2).unwrap();
    let sentinel = layout.add_range(4096, 4096, Word::gap(Zone::Main));
    layout.secure_nodes(4).unwrap();
    let mut links = layout.links();
    let free = Word::free(Zone::Main, Mark::IDLE);
    let live = links.isolate(sentinel, 4096, 5120);
    links.node(live).word = free.made_live(16);
    let id = links.isolate(live, 5120, 6144);
    links.vacate(id, free);
    let segment = None;
    assert!(heap.ranges.push(Range { sentinel, segment }).is_ok());
    heap.mappings.extend([4096, 5120].map(|address| Mapping {
        address,
        chunk: Chunk::new(address, 1024),
    }));
    heap
}

/// The node that is `steps` past the sentinel.
fn node(heap: &mut TestHeap, steps: usize) -> &mut Node {
    let id = (0..steps).fold(heap.ranges[0].sentinel, |id, _| heap.layout.node(id).after);
    &mut heap.layout.nodes[id as usize]
}

#[track_caller]
fn breaks(rule: &'static str, damage: fn(&mut TestHeap)) {
    let mut heap = sound();
    assert_eq!(heap.check_backing(), Ok(2048));
    damage(&mut heap);
    let expected = Corruption::unless(false, rule).unwrap_err();
    assert_eq!(heap.check_backing(), Err(expected));
}

#[test]
fn damage_to_a_ring_is_found() {
    let tiles = "L1: nodes tile their range";
    breaks(tiles, |heap| node(heap, LIVE).address -= 256);
    breaks(tiles, |heap| node(heap, GAP).size = 0);
    breaks(tiles, |heap| node(heap, GAP).size += 256);
    breaks(tiles, |heap| node(heap, FREE).before = 0);
    breaks(tiles, |heap| node(heap, LIVE).word = Word::INERT);
    breaks("L2: nodes are whole granules", |heap| {
        node(heap, GAP).size -= 1
    });
    let ends = "L1: nodes reach their range's end";
    breaks(ends, |heap| node(heap, GAP).size -= 256);
    breaks(ends, |heap| node(heap, SENTINEL).before = 0);
    breaks("L1: every node is in a ring or unused", |heap| {
        heap.layout.unused = 0
    });
    breaks("L4: like neighbours are merged", |heap| {
        node(heap, LIVE).word = node(heap, FREE).word
    });
}

#[test]
fn damage_to_a_list_is_found() {
    let own = "L3: nodes are in their own lists";
    breaks(own, |heap| node(heap, FREE).prev = 0);
    breaks(own, |heap| {
        node(heap, FREE).word = Word::free(Zone::Small, Mark::IDLE)
    });
    breaks(own, |heap| {
        node(heap, LIVE).size += 256;
        let free = node(heap, FREE);
        (free.address, free.size) = (free.address + 256, free.size - 256);
    });
    breaks("L3: bitmaps match their lists", |heap| {
        heap.layout.links().free_lists[1].set(5)
    });
    breaks("L3: each vacant node is listed once", |heap| {
        node(heap, LIVE).word = Word::free(Zone::Small, Mark::IDLE);
    });
}

#[test]
fn damage_to_the_backing_is_found() {
    breaks("P1: mappings are sorted", |heap| {
        heap.mappings[0].chunk.size += 256
    });
    let backed = "P1: just the live and free nodes are backed";
    breaks(backed, |heap| heap.mappings[0].chunk.size -= 256);
    breaks(backed, |heap| heap.mappings[1].chunk.size += 256);
    breaks("P1: every mapping is in a range", |heap| {
        let chunk = Chunk::new(0, 1024);
        heap.mappings.extend([Mapping {
            address: 1 << 20,
            chunk,
        }]);
    });
    breaks("L5: segments have no gaps", |heap| {
        heap.ranges[0].segment = Some(Region::new(4096, 4096))
    });
}
