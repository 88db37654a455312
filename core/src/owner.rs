//! Tells one allocator's handles from another's, however many there have been.
//!
//! O1. No two allocators get the same number in the same lap.
//! O2. A handle has room for the number alone, so the lap decides where the allocator's
//!     serial numbers start. Those of two laps lie as far apart as the count of laps
//!     allows: to meet, one allocator would have to make 2⁵⁹ blocks over that count.

use core::sync::atomic::{AtomicU32, Ordering::SeqCst};

/// The number of an allocator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Owner(pub u32);

// A 63-bit count with neither a lock nor 64-bit atomics. It guards no data, so loom need not see it.
static NEXT: AtomicU32 = AtomicU32::new(1);
/// How often the top bit of `NEXT` has changed. It may lag by one, which its low bit shows.
static HALF_LAPS: AtomicU32 = AtomicU32::new(0);

/// The next number, and its lap.
fn draw() -> (u32, u32) {
    loop {
        let seen = HALF_LAPS.load(SeqCst);
        let number = NEXT.fetch_add(1, SeqCst);
        let half_laps = seen.wrapping_add((seen ^ (number >> 31)) & 1);
        // If another thread has moved it on, `seen` may be too old to go by.
        if HALF_LAPS
            .compare_exchange(seen, half_laps, SeqCst, SeqCst)
            .is_ok()
        {
            return (number, half_laps / 2);
        }
    }
}

impl Owner {
    /// What a `const`-built allocator has until it first gets memory.
    pub const UNSET: Self = Self(0);

    /// Gives an unset owner its number, and moves `serial` to the start of its lap's.
    pub fn claim(&mut self, serial: &mut u64) {
        while *self == Self::UNSET {
            let (number, lap) = draw();
            if number != 0 {
                (self.0, *serial) = (number, *serial ^ u64::from(lap).reverse_bits());
            }
        }
    }
}

#[cfg(test)]
#[cfg(not(loom))]
mod tests {
    use super::*;
    use crate::backend::Window;
    use crate::{Buddy, Fixed, Heap, MIB, Placement, Pool, Router, SizeClasses, Stack};

    /// Runs the count on by a lap, as that many allocators would, until `number` is next.
    fn come_round_to(number: u32) {
        for _ in 0..3 {
            NEXT.fetch_add(1 << 30, SeqCst);
            draw();
        }
        NEXT.store(number, SeqCst);
    }

    fn refuses_an_earlier_laps_block<P: Placement>(make: impl Fn() -> P) {
        let pool = || Pool::new(make(), Window::new(0, MIB));
        // Another test's thread may take the number first.
        let (mut later, own, kept) = loop {
            let kept = pool().alloc(256).unwrap();
            come_round_to(kept.ticket.owner.0);
            let mut later = pool();
            let own = later.alloc(256).unwrap();
            if own.ticket.owner == kept.ticket.owner {
                break (later, own, kept);
            }
        };
        assert_eq!(
            (own.address, own.ticket.slot),
            (kept.address, kept.ticket.slot)
        );
        assert!(later.free(kept).is_err());
        assert!(later.free(own).is_ok());
    }

    // One test, since they share the count.
    #[test]
    fn an_owner_number_that_comes_round_again_is_never_mistaken() {
        type Room = Fixed<32>;
        refuses_an_earlier_laps_block(Heap::<Room>::new);
        refuses_an_earlier_laps_block(Buddy::<Room>::new);
        refuses_an_earlier_laps_block(SizeClasses::<Room>::exact);
        refuses_an_earlier_laps_block(|| Stack::<Room>::new(MIB));

        let pool = || Pool::new(Heap::<Room>::new(), Window::new(0, MIB));
        let number = NEXT.load(SeqCst);
        let (kept, mut later) = (pool().begin_scope(), pool());
        come_round_to(number);
        let own = later.begin_scope();
        assert!(later.end_scope(kept).is_err() && later.end_scope(own).is_ok());

        let parent = crate::LockedPool::<_, _>::new(Heap::<Room>::new(), Window::new(0, 8 * MIB));
        let sides = Router::new(256, Stack::<Room>::new(MIB), Stack::<Room>::new(MIB));
        let mut pool = Pool::new(sides, &parent);
        let small = pool.alloc(256).unwrap();
        // The large side's overflow is the second to draw.
        come_round_to(small.ticket.owner.0 - 1);
        let large = pool.alloc(2 * MIB).unwrap();
        assert!(pool.free(large).is_ok() && pool.free(small).is_ok());
    }
}
