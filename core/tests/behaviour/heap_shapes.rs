//! Groups, partial frees, resizing, long-lived blocks and trimming, through a pool.

use crate::rig::device;
use stowmem_core::backend::Window;
use stowmem_core::{Backend, Block, Error, Growing, Heap, KIB, MIB, Mark, Pool, Request};
use stowmem_sim::{Call, Fault, Sim};

fn pool<B: Backend>(backend: B) -> Pool<Heap<Growing>, B> {
    Pool::new(Heap::new(), backend)
}

fn paged(capacity: u64) -> Sim {
    Sim::builder().capacity(capacity).build().unwrap()
}

fn group<B: Backend>(
    pool: &mut Pool<Heap<Growing>, B>,
    sizes: &[u64],
) -> Result<Vec<Block>, Error> {
    let mut blocks = Vec::new();
    pool.alloc_group(
        sizes,
        Request::new(0).align(512),
        Mark::IDLE,
        &mut (),
        |block| blocks.push(block),
    )?;
    Ok(blocks)
}

#[test]
fn a_group_is_adjacent_and_aligned_and_its_pieces_are_freed_singly() {
    let mut pool = pool(Window::new(0, 4096));
    let mut blocks = group(&mut pool, &[100, 1000, 2000]).unwrap();
    assert_eq!(
        blocks.iter().map(Block::address).collect::<Vec<_>>(),
        [0, 512, 1536]
    );
    pool.free(blocks.remove(1)).unwrap();
    assert_eq!(pool.stats().requested_bytes.current, 2100);
    assert!(pool.alloc(1024).unwrap().address() < 1536);
}

#[test]
fn a_group_that_is_empty_or_too_large_is_an_error_and_takes_nothing() {
    let mut pool = pool(Window::new(0, 4096));
    assert_eq!(group(&mut pool, &[]), Err(Error::ZeroSize));
    assert_eq!(group(&mut pool, &[1, 0]), Err(Error::ZeroSize));
    assert!(matches!(
        group(&mut pool, &[1 << 63, 1 << 63]),
        Err(Error::SizeOverflow { .. })
    ));
    assert!(
        group(&mut pool, &[2048, 2049])
            .unwrap_err()
            .is_out_of_memory()
    );
    assert_eq!(pool.stats().blocks.total, 0);
}

#[test]
fn a_partial_free_checks_every_range_before_it_frees_anything() {
    let mut pool = pool(Window::new(0, 4096));
    let mut block = pool.alloc(4096).unwrap();
    for bad in [3840..4097, 256..1024, 2049..2304, 2048..2048] {
        block = pool
            .keep(block, &[0..512, bad], Mark::IDLE, |_| panic!("kept"))
            .unwrap_err()
            .value;
        assert_eq!(pool.stats().handed_out_bytes.current, 4096);
    }
    let mut kept = Vec::new();
    pool.keep(block, &[0..512, 3072..4096], Mark::IDLE, |piece| {
        kept.push(piece.address())
    })
    .unwrap();
    assert_eq!(kept, [0, 3072]);
    assert_eq!(pool.alloc(2560).unwrap().address(), 512);
}

#[test]
fn a_block_grows_and_shrinks_in_place_and_its_old_handle_goes_stale() {
    let mut pool = pool(Window::new(0, 4096));
    let old = pool.alloc(1024).unwrap().into_raw();
    let mut block = Block::from_raw(old);
    pool.resize(&mut block, 4096, Mark::IDLE, &mut ()).unwrap();
    pool.resize(&mut block, 256, Mark::IDLE, &mut ()).unwrap();
    assert_eq!(pool.alloc(256).unwrap().address(), 256);
    assert!(matches!(
        pool.resize(&mut block, 257, Mark::IDLE, &mut ()),
        Err(Error::NoRoomToGrow { .. })
    ));
    assert_eq!(
        pool.free(Block::from_raw(old)).unwrap_err().error,
        Error::StaleHandle
    );
    assert_eq!((block.address(), block.size()), (0, 256));
}

#[test]
fn long_lived_blocks_do_not_pin_the_memory_of_short_lived_ones() {
    let mut pool = pool(device(64 * MIB));
    let mut short_lived = Vec::new();
    for _ in 0..32 {
        short_lived.push(pool.alloc(512 * KIB).unwrap());
        let _kept = pool.alloc(Request::new(4 * KIB).long_lived()).unwrap();
    }
    short_lived
        .into_iter()
        .for_each(|block| pool.free(block).unwrap());
    pool.trim(0).unwrap();
    assert_eq!(pool.stats().held_bytes.current, 2 * MIB);
}

#[test]
fn each_side_borrows_from_the_other_before_failing() {
    let (short, long) = (
        Request::new(512 * KIB),
        Request::new(512 * KIB).long_lived(),
    );
    for (first, second) in [(short, long), (long, short)] {
        let mut pool = pool(Window::new(0, MIB));
        let _blocks = [first, second].map(|request| pool.alloc(request).unwrap());
    }
}

#[test]
fn a_trim_gives_back_the_backing_between_live_blocks_down_to_its_target() {
    let mut pool = pool(paged(64 * MIB));
    let [first, middle, last] = [2 * MIB, 16 * MIB, 2 * MIB].map(|size| pool.alloc(size).unwrap());
    let hole = middle.address();
    pool.free(middle).unwrap();
    assert_eq!(
        (pool.trim(12 * MIB), pool.trim(0)),
        (Ok(8 * MIB), Ok(8 * MIB))
    );
    assert!(
        [first, last]
            .iter()
            .all(|block| pool.backend().is_backed(block.address(), block.size()))
    );
    assert_eq!(pool.alloc(16 * MIB).unwrap().address(), hole);
}

#[test]
fn growth_that_fails_halfway_is_rolled_back() {
    let sim = paged(64 * MIB);
    let mut pool = pool(&sim);
    sim.inject(Fault::nth(2).of(Call::Map));
    assert!(matches!(pool.alloc(10 * MIB), Err(Error::Backend(_))));
    assert_eq!(sim.held_bytes(), 0);
    drop(pool);
    sim.assert_clean();
}

#[test]
fn an_exact_fit_is_never_refused() {
    assert!(pool(Window::new(0, 513 * 256)).alloc(513 * 256).is_ok());
}

#[test]
fn a_large_block_wastes_little_to_rounding() {
    for sim in [device(1024 * MIB), paged(1024 * MIB)] {
        let mut pool = pool(&sim);
        let _block = pool.alloc(129 * MIB + 512 * KIB).unwrap();
        assert!(sim.held_bytes() <= 132 * MIB);
    }
}
