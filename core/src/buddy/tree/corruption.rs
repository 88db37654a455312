//! The buddy's checks name each invariant that is broken on purpose here.

use super::{Node, Tree, pieces};
use crate::backend::Region;
use crate::reuse::Stamp;
use crate::{Corruption, Fixed, Mark, Timeline};

type TestTree = Tree<Fixed<16>>;

/// A region of 1 KiB at 1,024: 256 live bytes, then free blocks of 256 and 512.
fn sound() -> TestTree {
    let mut tree = TestTree::EMPTY;
    tree.secure_nodes(4).unwrap();
    let area = tree.vacant_area().unwrap();
    tree.add_area(area, Region::new(1024, 1024), 0, pieces(0, 1024, 2048));
    let id = tree.carve(tree.areas[0].first, 1024, 8).unwrap();
    tree.node(id).occupy(Stamp::FIRST, 1, 0);
    tree
}

fn nth(tree: &mut TestTree, index: usize) -> &mut Node {
    let (id, _) = tree.blocks().nth(index).unwrap();
    tree.node(id)
}

#[track_caller]
fn breaks(rule: &'static str, damage: fn(&mut TestTree)) {
    let mut tree = sound();
    assert_eq!(tree.check(256), Ok(()));
    damage(&mut tree);
    let expected = Corruption::unless(false, rule).unwrap_err();
    assert_eq!(tree.check(256), Err(expected));
}

#[test]
fn damage_to_a_region_is_found() {
    breaks("B1: blocks adjoin", |tree| nth(tree, 0).address += 256);
    breaks("B1: blocks adjoin", |tree| nth(tree, 2).before = 0);
    breaks("B1: blocks fill the region", |tree| {
        tree.areas[0].region.size += 256
    });
    breaks("B1: no node is lost", |tree| tree.unused_count = 0);
    breaks("B2: blocks are aligned", |tree| tree.areas[0].origin = 256);
    breaks("B3: free buddies are merged", |tree| {
        nth(tree, 0).stamp = Stamp::free(Mark::IDLE)
    });
}

#[test]
fn damage_to_a_list_is_found() {
    breaks("B4: the bitmap", |tree| tree.occupied = 0);
    let own = "B4: lists hold free blocks of their order";
    breaks(own, |tree| nth(tree, 2).stamp = Stamp::FIRST);
    breaks(own, |tree| nth(tree, 2).prev = 1);
    breaks(own, |tree| tree.heads.swap(8, 9));
    breaks("B5: marks are known of", |tree| {
        nth(tree, 2).stamp = Stamp::free(Mark::new(Timeline::new(1).unwrap(), 1))
    });
    breaks("B4: free blocks are listed", |tree| {
        tree.unlist(tree.heads[9])
    });
}
