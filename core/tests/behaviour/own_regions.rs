//! Blocks that have a region to themselves.

use crate::rig::{A, B, Done, device, on};
use std::cell::RefCell;
use stowmem_core::backend::{Pages, Region};
use stowmem_core::{Backend, Block, Error, GIB, Growing, Heap, KIB, MIB, Mark, Pool, Request};
use stowmem_sim::{Call, Fault, Sim};

/// Remembers the note that each region was last acquired with.
struct Noting(Sim, RefCell<std::collections::BTreeMap<u64, Option<u32>>>);

// SAFETY: the simulator keeps the promises.
unsafe impl Backend for Noting {
    fn acquire(&self, request: Request<'_>) -> Result<Region, Error> {
        let region = self.0.acquire(request)?;
        self.1.borrow_mut().insert(region.address, request.noted());
        Ok(region)
    }

    unsafe fn release(&self, region: Region) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.0.release(region) }
    }

    fn capacity(&self) -> Option<u64> {
        self.0.capacity()
    }

    fn pages(&self) -> Option<&dyn Pages> {
        self.0.pages()
    }
}

#[test]
fn an_idle_region_is_reused_whole_for_its_note_at_about_its_size() {
    let own = |size| on(A, size).note(7);
    for (request, is_reused) in [
        (own(MIB), true),
        (own(900 * KIB), true),
        (own(MIB / 2), false),
        (own(MIB + 1), false),
        (own(MIB).on(B), false),
        (on(A, MIB).own_region(), false),
        (on(A, MIB), false),
    ] {
        let mut pool = Pool::new(Heap::<Growing>::new().slack_percent(1000), device(GIB));
        let first = pool.alloc(own(MIB)).unwrap();
        let address = first.address();
        pool.free_after(first, Mark::new(A, 1)).unwrap();
        assert_eq!(
            pool.alloc(request).unwrap().address() == address,
            is_reused,
            "{request:?}"
        );
    }
}

#[test]
fn a_step_that_repeats_stops_calling_the_backend() {
    let mut pool = Pool::new(Heap::<Growing>::new().own_regions(true), device(GIB));
    for _ in 0..3 {
        let blocks =
            Vec::from_iter((1..=2000).map(|index| pool.alloc(index % 200 * 256 + 1).unwrap()));
        assert_eq!(pool.backend().calls(Call::Acquire), 2000);
        blocks
            .into_iter()
            .for_each(|block| pool.free(block).unwrap());
    }
}

#[test]
fn own_regions_are_never_shared_and_leave_nothing_behind() {
    for seed in 0..24 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (pages, all_own) = (seed % 2 == 0, seed % 3 == 0);
        let sim = Sim::builder().capacity(64 * MIB).granule(4096).pages(pages);
        let sim = sim.build().unwrap();
        let heap = Heap::<Growing>::new().own_regions(all_own);
        let mut pool = Pool::new(heap, Noting(sim.clone(), RefCell::default()));
        let mut live = Vec::<Block>::new();
        for _ in 0..400 {
            if rng.u8(..40) == 0 {
                sim.inject(Fault::nth(rng.u64(..3)));
            }
            if !live.is_empty() && rng.u8(..9) < 4 {
                let block = live.swap_remove(rng.usize(..live.len()));
                pool.free_after(block, Mark::new([A, B][rng.usize(..2)], 1))
                    .unwrap();
                continue;
            }
            let note = rng.bool().then(|| rng.u32(..3));
            let request = on(
                [A, B][rng.usize(..2)],
                (300 << (rng.u8(..5) * 4)) + rng.u64(..300),
            );
            match pool.alloc_with(note.map_or(request, |it| request.note(it)), &mut Done) {
                Ok(block) => {
                    let region = pool.region_of(block.address());
                    let noted = region.and_then(|it| pool.backend().1.borrow()[&it.address]);
                    assert_eq!(noted, note.or(all_own.then_some(0)), "seed {seed}");
                    assert!(noted.is_none() || region.unwrap().address == block.address());
                    live.push(block);
                }
                Err(error) => {
                    assert!(error.is_out_of_memory() || matches!(error, Error::Backend(_)))
                }
            }
            pool.check().unwrap();
        }
        sim.clear_faults();
        live.into_iter().for_each(|block| pool.free(block).unwrap());
        let whole = pool.alloc_with(Request::new(64 * MIB).own_region(), &mut Done);
        pool.free(whole.unwrap()).unwrap();
        drop(pool);
        sim.assert_clean();
    }
}
