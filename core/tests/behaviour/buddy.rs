//! How a buddy gets, reuses and returns its regions.

use crate::rig::{A, B, Done, Waits, device, on};
use stowmem_core::backend::Window;
use stowmem_core::{Buddy, Error, Growing, KIB, MIB, Mark, Pool, Request};
use stowmem_sim::{Call, Fault, Sim};

fn pool(region: u64, capacity: u64) -> Pool<Buddy<Growing>, Sim> {
    Pool::new(Buddy::new().region_bytes(region), device(capacity))
}

fn aligned(size: u64) -> Pool<Buddy<Growing>, Window> {
    Pool::new(Buddy::new(), Window::new(MIB, size))
}

#[test]
fn a_region_is_the_whole_granules_of_its_setting_or_what_the_request_needs() {
    for (size, held) in [(1, 5 * KIB + 256), (5 * KIB, 8 * KIB)] {
        let mut pool = pool(5 * KIB + 300, MIB);
        let _block = pool.alloc(size).unwrap();
        assert_eq!(pool.backend().held_bytes(), held);
    }
}

#[test]
fn free_buddies_rejoin_at_once_whatever_the_order() {
    let mut rng = fastrand::Rng::with_seed(2);
    let mut pool = aligned(16 * KIB);
    let mut live: Vec<_> = (0..20)
        .map(|_| pool.alloc(rng.u64(1..=512)).unwrap())
        .collect();
    rng.shuffle(&mut live);
    for block in live {
        pool.free(block).unwrap();
        pool.check().unwrap();
    }
    assert_eq!(pool.survey(&mut ()).free_blocks, 1);
}

#[test]
fn a_trim_stops_at_its_target() {
    let mut pool = pool(KIB, MIB);
    for block in [KIB; 3].map(|size| pool.alloc(size).unwrap()) {
        pool.free(block).unwrap();
    }
    assert_eq!(pool.trim(2 * KIB), Ok(KIB));
}

#[test]
fn empty_regions_are_kept_while_there_is_room_to_grow() {
    let mut pool = pool(KIB, MIB);
    pool.scoped(KIB, |_, _| ()).unwrap();
    let _larger = pool.alloc(2 * KIB).unwrap();
    assert_eq!(pool.stats().held_bytes.current, 3 * KIB);
}

#[test]
fn a_block_over_busy_halves_waits_for_just_those() {
    let mut pool = aligned(4 * KIB);
    let marks = [(A, 1), (B, 2), (A, 3), (B, 4)].map(|(on, epoch)| Mark::new(on, epoch));
    let blocks = [KIB; 4].map(|size| pool.alloc(size).unwrap());
    let base = blocks[0].address();
    for (block, mark) in blocks.into_iter().zip(marks) {
        pool.free_after(block, mark).unwrap();
    }
    let mut waits = Waits::default();
    let block = pool.alloc_with(2 * KIB, &mut waits).unwrap();
    assert_eq!((block.address(), &waits.0[..]), (base, &marks[..2]));
    pool.check().unwrap();
}

#[test]
fn a_wait_that_can_be_ordered_is_preferred_to_one_that_can_not() {
    struct OnlyB(Waits);
    impl stowmem_core::Progress for OnlyB {
        fn is_finished(&mut self, mark: Mark) -> bool {
            mark.is_idle()
        }
        fn can_order_after(&mut self, mark: Mark) -> bool {
            mark.timeline() == B
        }
        fn order_after(&mut self, mark: Mark) -> Result<(), Error> {
            self.0.order_after(mark)
        }
    }
    let mut pool = aligned(2 * KIB);
    let blocks = [KIB; 2].map(|size| pool.alloc(size).unwrap());
    for (block, timeline) in blocks.into_iter().zip([A, B]) {
        pool.free_after(block, Mark::new(timeline, 1)).unwrap();
    }
    let mut progress = OnlyB(Waits::default());
    assert!(pool.alloc_with(KIB, &mut progress).is_ok());
    assert_eq!(progress.0.0, [Mark::new(B, 1)]);
}

#[test]
fn a_busy_region_that_is_too_small_is_waited_for_and_then_replaced() {
    let mut pool = pool(KIB, 2 * KIB);
    let (mark, block) = (Mark::new(A, 1), pool.alloc(KIB).unwrap());
    pool.free_after(block, mark).unwrap();
    assert_eq!(pool.alloc(2 * KIB), Err(Error::WouldBlock { mark }));
    pool.backend().inject(Fault::nth(0).of(Call::Acquire));
    assert!(matches!(pool.alloc(on(B, KIB)), Err(Error::Backend(_))));
    assert!(pool.alloc_with(2 * KIB, &mut Done).is_ok());
}

#[test]
fn a_request_of_many_gibibytes_is_counted_to_the_byte() {
    let mut pool = pool(KIB, 1 << 40);
    let size = (5 << 32) + 7;
    pool.scoped(Request::new(size), |_, _| ()).unwrap();
    let requested = pool.stats().requested_bytes;
    assert_eq!((requested.current, requested.total), (0, size));
}
