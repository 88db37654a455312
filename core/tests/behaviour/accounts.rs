//! Limits on pools, statistics, tags and what is printed.

use crate::rig::{A, device};
use stowmem_core::backend::Window;
use stowmem_core::internal::PoolInternals;
use stowmem_core::{
    Block, BudgetCell, Budgets, Counter, Error, Fixed, Growing, Heap, Limit, MIB, Mark, Pool,
    Request, Stack, name,
};
use stowmem_sim::Sim;

type TestHeap = Heap<Fixed<64, 32, 2>>;

fn limit(bytes: u64) -> BudgetCell<'static> {
    BudgetCell::new(name!("limit"), Limit::Bytes(bytes))
}

fn limited<'a>(cell: &'a BudgetCell<'a>) -> Pool<TestHeap, Sim, Budgets<'a>> {
    Pool::with_budgets(
        Heap::new(),
        device(1024 * MIB),
        Budgets::handed_out(cell.budget()),
    )
}

fn figures(counter: Counter) -> [u64; 3] {
    [counter.current, counter.peak, counter.total]
}

#[test]
fn a_limit_charges_rounded_sizes_and_can_be_reached_exactly() {
    let cell = limit(5 * MIB);
    let mut pool = limited(&cell);
    assert!(matches!(
        pool.alloc(5 * MIB + 1),
        Err(Error::OverLimit { .. })
    ));
    let _blocks = [1, 5 * MIB - 256].map(|size| pool.alloc(size).unwrap());
    assert_eq!(cell.budget().used_bytes(), 5 * MIB);
    assert!(pool.try_alloc(&1.into()).is_none());
    assert!(matches!(
        limited(&limit(0)).alloc(1),
        Err(Error::OverLimit { limit_bytes: 0, .. })
    ));
}

#[test]
fn freeing_makes_headroom_and_a_refusal_charges_nothing() {
    let cell = limit(10 * MIB);
    let mut pool = limited(&cell);
    let [first, _second] = [4 * MIB; 2].map(|size| pool.alloc(size).unwrap());
    assert!(pool.alloc(3 * MIB).is_err());
    assert_eq!(cell.budget().used_bytes(), 8 * MIB);
    pool.free(first).unwrap();
    let _third = pool.alloc(6 * MIB).unwrap();
    assert_eq!(cell.budget().headroom_bytes(), 0);
}

#[test]
fn pools_share_a_budget_whose_parent_can_refuse() {
    let outer = limit(2 * MIB);
    let inner = BudgetCell::within(&outer, name!("inner"), Limit::Bytes(5 * MIB));
    let (mut one, mut two) = (limited(&inner), limited(&inner));
    assert!(
        matches!(one.alloc(4 * MIB), Err(Error::OverLimit { budget, .. }) if budget == "limit")
    );
    assert_eq!(
        (inner.budget().used_bytes(), one.backend().total_calls()),
        (0, 0)
    );
    let block = one.alloc(2 * MIB).unwrap();
    assert!(two.alloc(1).is_err());
    one.free(block).unwrap();
    assert!(two.alloc(2 * MIB).is_ok());
}

#[test]
fn a_reservation_guarantees_its_share_to_its_holder() {
    let cell = limit(4096);
    let mut pool = limited(&cell);
    let mut mine = cell.budget().reserve(3072).unwrap();
    let _theirs = pool.alloc(1024).unwrap();
    cell.budget().set_limit(0);
    assert!(pool.alloc(1).is_err());
    assert!(pool.alloc_reserved(3073, &mut mine, &mut ()).is_err());
    let block = pool.alloc_reserved(3000, &mut mine, &mut ()).unwrap();
    assert_eq!((mine.bytes(), cell.budget().used_bytes()), (0, 4096));

    let other = limit(4096);
    let mut foreign = other.budget().reserve(256).unwrap();
    assert!(matches!(
        pool.alloc_reserved(1, &mut foreign, &mut ()),
        Err(Error::InvalidArgument(_))
    ));
    let block = pool
        .free_reserved(block, Mark::IDLE, &mut foreign)
        .unwrap_err()
        .value;
    pool.free_reserved(block, Mark::IDLE, &mut mine).unwrap();
    assert_eq!((mine.bytes(), cell.budget().used_bytes()), (3072, 4096));
}

#[test]
fn a_region_larger_than_asked_for_is_charged_in_full_or_given_back() {
    let cell = limit(MIB);
    let mut pool = Pool::with_budgets(
        TestHeap::new(),
        Window::new(0, 2 * MIB),
        Budgets::held(cell.budget()),
    );
    assert!(matches!(pool.alloc(256), Err(Error::OverLimit { .. })));
    cell.budget().set_limit(2 * MIB);
    let _block = pool.alloc(256).unwrap();
    assert_eq!(cell.budget().used_bytes(), 2 * MIB);
}

#[test]
fn peaks_and_totals_count_bytes_and_blocks() {
    let mut pool = Pool::new(TestHeap::new(), device(1024 * MIB));
    let mut blocks: Vec<Block> = (0..10).map(|_| pool.alloc(10 * MIB).unwrap()).collect();
    blocks
        .drain(..5)
        .for_each(|block| pool.free(block).unwrap());
    blocks.extend((0..10).map(|_| pool.alloc(10 * MIB).unwrap()));
    blocks.drain(..).for_each(|block| pool.free(block).unwrap());
    assert_eq!(
        figures(pool.stats().handed_out_bytes),
        [0, 150 * MIB, 200 * MIB]
    );
    assert_eq!(figures(pool.stats().blocks), [0, 15, 20]);
    assert_eq!(pool.stats().idle_bytes(), pool.backend().held_bytes());

    pool.trim(0).unwrap();
    assert_eq!(
        pool.stats().held_bytes.peak,
        pool.backend().peak_held_bytes()
    );
    assert_eq!(pool.stats().given_back_bytes, pool.stats().held_bytes.total);
    let _block = pool.alloc(1).unwrap();
    pool.reset_peaks();
    assert_eq!(figures(pool.stats().requested_bytes), [1, 1, 200 * MIB + 1]);
    assert_eq!(pool.stats().held_bytes.peak, pool.backend().held_bytes());
}

#[test]
fn totals_stop_at_the_largest_number() {
    let mut pool = Pool::new(Stack::<Fixed<1>>::new(u64::MAX), Window::new(0, u64::MAX));
    for _ in 0..3 {
        pool.scoped(1 << 63, |_, _| ()).unwrap();
    }
    assert_eq!(
        figures(pool.stats().handed_out_bytes),
        [0, 1 << 63, u64::MAX]
    );
}

#[test]
fn scopes_nest_and_keep_their_own_peaks() {
    let mut pool = Pool::new(TestHeap::new(), Window::new(0, MIB));
    let touch = |pool: &mut Pool<_, _>, size: u64| pool.scoped(size, |_, _| ()).unwrap();
    touch(&mut pool, 9000);
    let _before = pool.alloc(100).unwrap();
    let outer = pool.begin_scope();
    touch(&mut pool, 5000);
    let inner = pool.begin_scope();
    touch(&mut pool, 2000);
    assert_eq!(pool.stats().requested_bytes.peak, 9000);
    pool.reset_peaks();

    let outer = pool.end_scope(outer).unwrap_err().value;
    assert_eq!(
        figures(pool.end_scope(inner).unwrap().requested_bytes),
        [100, 2100, 2000]
    );
    assert_eq!(
        figures(pool.end_scope(outer).unwrap().requested_bytes),
        [100, 5100, 7000]
    );
    assert_eq!(pool.stats().requested_bytes.peak, 100);
}

#[test]
fn a_full_table_of_tags_gives_up_only_those_with_no_blocks() {
    let mut pool = Pool::new(Heap::<Fixed<16, 2>>::new(), Window::new(0, MIB));
    let [b, _a] = ["b", "a"].map(|tag| pool.alloc(Request::new(1).tag(tag)).unwrap());
    assert_eq!(
        pool.alloc(Request::new(1).tag("c")),
        Err(Error::BookkeepingFull { what: "tags" })
    );
    pool.free(b).unwrap();
    let _zero = [1, 257].map(|size| pool.alloc(Request::new(size).tag("0")).unwrap());
    let tags: Vec<_> = pool
        .tags()
        .map(|tag| (tag.tag.to_string(), figures(tag.handed_out_bytes)))
        .collect();
    assert_eq!(tags, [("0".into(), [768; 3]), ("a".into(), [256; 3])]);
    pool.check().unwrap();
}

#[test]
fn everything_prints_and_tags_stay_on_their_line() {
    let cell = limit(4096);
    let mut pool = Pool::with_budgets(
        TestHeap::new(),
        Window::new(4096, 4096),
        Budgets::held(cell.budget()),
    );
    assert_eq!(pool.leaks().to_string(), "");
    let _blocks = [Request::new(1000).tag("two\nlines"), Request::new(1)]
        .map(|request| pool.alloc(request).unwrap());
    let last = pool.alloc(2816).unwrap();
    pool.free_after(last, Mark::new(A, 3)).unwrap();
    let expected = r#"                        current           peak            total
requested bytes            1001           3817             3817
handed out bytes           1280           4096             4096
blocks                        2              3                3
held bytes                 4096           4096             4096
regions held                  1              1                1
idle bytes                 2816
given back bytes                                              0
1 free blocks, the largest of 2816 bytes; 2816 bytes waiting on streams
budget "limit": 4096 of 4096 bytes in use, peak 4096
"two\nlines": 1024 bytes in 1 blocks (peak 1024, total 1024)
untagged: 256 bytes in 1 blocks
0x0000000000001000           1024 live "two\nlines"
0x0000000000001400            256 live
0x0000000000001500           2816 free after epoch 3 of timeline 1
"#;
    assert_eq!(format!("{pool:#}"), expected);
}

#[test]
fn a_refusal_of_held_bytes_says_how_many_are_idle() {
    let cell = limit(2 * MIB);
    let mut pool = Pool::with_budgets(
        TestHeap::new(),
        device(8 * MIB),
        Budgets::held(cell.budget()),
    );
    let _kept = pool.alloc(256).unwrap();
    assert_eq!(
        pool.alloc(2 * MIB).unwrap_err().to_string(),
        "over the limit of budget \"limit\": 2097152 bytes requested with 2097152 of 2097152 in use, 2096896 of them idle"
    );
}

#[test]
fn dead_tags_make_way_and_live_ones_stay_in_order() {
    let mut pool = Pool::new(Heap::<Growing>::new(), Window::new(0, 1024 * MIB));
    let mut live = std::collections::BTreeMap::new();
    for at in 0..20_000u32 {
        let tag = at.reverse_bits().to_string();
        let block = pool.alloc(Request::new(256).tag(&tag)).unwrap();
        match at % 10 {
            0 => drop(live.insert(tag, block)),
            _ => pool.free(block).unwrap(),
        }
    }
    pool.check().unwrap();
    assert!(pool.tags().count() <= 2 * live.len() + 2);
    let in_use = pool.tags().filter(|it| it.blocks.current == 1);
    assert!(in_use.map(|it| it.tag.to_string()).eq(live.into_keys()));
}
