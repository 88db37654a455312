//! What size classes keep, and whom they give it to.

use crate::rig::{A, B, Done, device, on};
use stowmem_core::internal::PoolInternals;
use stowmem_core::{Error, GIB, Growing, KIB, Limit, Mark, Pool, Request, SizeClasses};
use stowmem_sim::{Call, Fault, Sim};

fn pool(limit: Limit) -> Pool<SizeClasses<Growing>, Sim> {
    Pool::new(SizeClasses::exact().idle_limit(limit), device(GIB))
}

#[test]
fn every_size_finds_its_own_blocks_however_many_classes_there_are() {
    let mut pool = pool(Limit::Unlimited);
    let mut rng = fastrand::Rng::with_seed(3);
    let sizes: Vec<_> = (0..150).map(|_| rng.u64(1..2000) * 256).collect();
    let touch = |pool: &mut Pool<_, _>, size| pool.scoped(size, |_, block| block.address());
    let addresses: Vec<_> = sizes.iter().map(|&size| touch(&mut pool, size)).collect();
    pool.check().unwrap();
    for (&size, address) in sizes.iter().zip(addresses) {
        let block = pool.try_alloc(&Request::new(size).align(256)).unwrap();
        assert_eq!(Ok(block.address()), address);
        pool.free(block).unwrap();
    }
    pool.check().unwrap();
}

#[test]
fn a_cached_block_serves_only_the_alignments_that_it_has() {
    let mut pool = pool(Limit::Unlimited);
    let [_first, second] = [256; 2].map(|size| pool.alloc(size).unwrap());
    let align = 1 << second.address().trailing_zeros();
    pool.free(second).unwrap();
    let request = Request::new(256);
    assert!(pool.try_alloc(&request.align(2 * align)).is_none());
    assert!(pool.try_alloc(&request.align(align)).is_some());
}

#[test]
fn a_block_under_a_busy_one_is_reused_by_its_own_timeline_or_once_it_is_finished() {
    let mut pool = pool(Limit::Unlimited);
    let blocks = [KIB; 2].map(|size| pool.alloc(size).unwrap());
    for (block, timeline) in blocks.into_iter().zip([A, B]) {
        pool.free_after(block, Mark::new(timeline, 1)).unwrap();
    }
    let _own = pool.alloc(on(A, KIB)).unwrap();
    let _finished = pool.alloc_with(on(A, KIB), &mut Done).unwrap();
    assert_eq!(pool.backend().calls(Call::Acquire), 2);
}

#[test]
fn the_idle_limit_and_a_trims_target_can_be_reached_exactly() {
    let mut pool = pool(Limit::Bytes(3 * KIB));
    for block in [KIB; 3].map(|size| pool.alloc(size).unwrap()) {
        pool.free(block).unwrap();
    }
    assert_eq!(pool.stats().idle_bytes(), 3 * KIB);
    assert_eq!(pool.trim(2 * KIB), Ok(KIB));
}

#[test]
fn a_driver_error_is_not_hidden_behind_a_wait() {
    let mut pool = pool(Limit::Unlimited);
    let block = pool.alloc(KIB).unwrap();
    pool.free_after(block, Mark::new(A, 1)).unwrap();
    pool.backend().inject(Fault::nth(0).of(Call::Acquire));
    assert!(matches!(pool.alloc(KIB), Err(Error::Backend(_))));
}
