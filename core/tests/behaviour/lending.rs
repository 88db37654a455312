//! Chunks that a pool lends out whole.

use crate::paged::{PAGE, Paged, paged};
use crate::rig::{A, B, Done};
use stowmem_core::internal::SharedCalls;
use stowmem_core::{Backend, Error, GIB, Mark, Progress, Request};

fn with<'a>(pool: &'a mut Paged, progress: &'a mut dyn Progress) -> impl SharedCalls + 'a {
    (pool, progress)
}

/// A device of eight pages: two live, four idle and two spare.
fn half_idle() -> Paged {
    let mut pool = paged(8 * PAGE);
    let [_live, idle] = [2 * PAGE, 4 * PAGE].map(|size| pool.alloc(size).unwrap());
    pool.free(idle).unwrap();
    pool
}

#[test]
fn a_lent_chunk_counts_as_bytes_under_its_tag_until_it_goes_back_to_its_own_pool() {
    let mut pool = paged(GIB);
    let chunks = [Request::new(1), Request::new(PAGE + 1).tag("lent")]
        .map(|request| with(&mut pool, &mut ()).lend_chunk(request).unwrap());
    let stats = pool.stats();
    let counters = [stats.held_bytes, stats.handed_out_bytes, stats.blocks];
    assert_eq!(counters.map(|c| c.current), [3 * PAGE, 3 * PAGE, 0]);
    assert_eq!(
        pool.tags().next().unwrap().handed_out_bytes.current,
        2 * PAGE
    );
    for lent in chunks {
        pool.check().unwrap();
        // SAFETY: the chunk was never mapped.
        let rejected = unsafe { with(&mut paged(GIB), &mut ()).return_chunk(lent) }.unwrap_err();
        assert_eq!(rejected.error, Error::ForeignHandle);
        // SAFETY: as above.
        unsafe { with(&mut pool, &mut ()).return_chunk(rejected.value) }.unwrap();
    }
    assert_eq!(pool.backend().sim.held_bytes(), 0);
}

#[test]
fn making_room_gives_back_just_what_is_lacking_or_nothing() {
    let full = |pages: u64| Error::DeviceFull {
        requested_bytes: pages * PAGE,
        free_bytes: 2 * PAGE,
    };
    let never = Error::NeverFits {
        requested_bytes: 9 * PAGE,
        capacity_bytes: 8 * PAGE,
    };
    for (pages, outcome, held) in [
        (2, Ok(()), 6),
        (3, Ok(()), 5),
        (6, Ok(()), 2),
        (7, Err(full(7)), 6),
        (8, Err(full(8)), 6),
        (9, Err(never), 6),
    ] {
        let mut pool = half_idle();
        assert_eq!(with(&mut pool, &mut ()).make_room(pages * PAGE), outcome);
        assert_eq!(pool.stats().held_bytes.current, held * PAGE, "{pages}");
    }
}

#[test]
fn making_room_names_the_work_on_the_largest_busy_block() {
    let mut pool = paged(4 * PAGE);
    let marks = [Mark::new(A, 1), Mark::new(B, 2), Mark::new(A, 3)];
    let blocks = [1, 2, 1].map(|pages| pool.alloc(pages * PAGE).unwrap());
    for (block, mark) in blocks.into_iter().zip(marks) {
        pool.free_after(block, mark).unwrap();
    }
    let mark = marks[1];
    assert_eq!(
        with(&mut pool, &mut ()).make_room(PAGE),
        Err(Error::WouldBlock { mark })
    );
    assert_eq!(with(&mut pool, &mut Done).make_room(PAGE), Ok(()));
}

#[test]
fn idle_memory_pays_for_a_chunk_when_others_have_filled_the_device() {
    let mut pool = half_idle();
    let _theirs = pool.backend().acquire(Request::new(2 * PAGE)).unwrap();
    let lent = with(&mut pool, &mut ())
        .lend_chunk(Request::new(2 * PAGE))
        .unwrap();
    assert_eq!(lent.chunk().size, 2 * PAGE);
    let refusal = with(&mut pool, &mut ()).lend_chunk(Request::new(3 * PAGE));
    assert!(matches!(refusal, Err(Error::DeviceFull { .. })));
}
