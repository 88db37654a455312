//! Keeps waits for the whole device, which would spoil a capture, apart from captures.

use crate::Error;
use crate::sys::{AtomicU32, Ordering, Turns};
use stowmem_core::backend::Streams;

#[derive(Default)]
pub(crate) struct CaptureGate {
    turns: Turns,
    /// Raised only in a turn alone. Lowered with release once a capture has ended,
    /// and loaded with acquire before a wait.
    captures: AtomicU32,
}

impl CaptureGate {
    /// Waits for the whole device, unless a capture is open.
    pub fn sync_device(&self, streams: &dyn Streams) -> Result<(), Error> {
        self.turns
            .beside_others(|| match self.captures.load(Ordering::Acquire) {
                0 => streams.sync_device(),
                _ => Err(Error::Capturing),
            })
    }

    /// Counts a capture that is about to begin, once the waits under way have ended.
    pub fn enter(&self) {
        self.turns
            .alone(|| self.captures.fetch_add(1, Ordering::Relaxed));
    }

    #[inline]
    pub fn has_captures(&self) -> bool {
        self.captures.load(Ordering::Acquire) > 0
    }

    pub fn leave(&self) {
        self.captures.fetch_sub(1, Ordering::Release);
    }
}
