//! Reasons for a stream's requests to leave the fast path, tested with one load.

use crate::sync::{AtomicU32, Ordering};

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Detour: u32 {
        /// The caller made the stream, so the backend is asked about it first.
        const FOREIGN = 1;
        /// The device charges every request to a budget.
        const BUDGET = 1 << 1;
        /// The stream has a reservation attached.
        const ATTACHED = 1 << 5;
        /// A graph pool captures on the stream.
        const GRAPH = 1 << 6;
        /// The device records its events.
        const RECORD = 1 << 7;
        /// The device fills new and freed memory.
        const POISON = 1 << 8;
    }
}

/// Relaxed throughout: a bit only says to go and look, under the lock that guards its cause.
pub(crate) struct Detours(AtomicU32);

impl Detours {
    pub fn new(detours: Detour) -> Self {
        Self(AtomicU32::new(detours.bits()))
    }

    pub fn set(&self, detour: Detour, on: bool) {
        if on {
            self.0.fetch_or(detour.bits(), Ordering::Relaxed);
        } else {
            self.0.fetch_and(!detour.bits(), Ordering::Relaxed);
        }
    }

    #[inline]
    pub fn get(&self) -> Detour {
        Detour::from_bits_retain(self.0.load(Ordering::Relaxed))
    }
}
