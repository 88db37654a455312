//! The debugging mode that fills new and freed memory, in stream order like any other write.

use crate::detour::Detour;
use crate::request::Flags;
use crate::{Buffer, DeviceBuilder, Stream};

impl DeviceBuilder {
    /// What [`DeviceBuilder::poison`] fills new memory with: NaN in every IEEE format, and -1.
    pub const NEW_POISON: u8 = 0xff;
    /// What it fills freed memory with: NaN as `f16`, and about -1.7e38 as `f32` or `bf16`.
    pub const FREED_POISON: u8 = 0xfe;

    /// Whether to fill each buffer when it is allocated and when it is freed, so that a
    /// read of memory that was never written, or is gone, shows in the results. It is for
    /// debugging: every request leaves the fast path, and a free may block.
    ///
    /// A sparse buffer is filled as it is backed. The bytes that a resize adds, a graph's
    /// temporaries and the single pieces of a stack or class pool are not filled, nor is
    /// the new memory of a request that may never block.
    pub fn poison(mut self, yes: bool) -> Self {
        self.poison = yes;
        self
    }
}

impl Stream {
    fn poisons(&self) -> bool {
        self.0.detours.get().contains(Detour::POISON)
    }

    /// What to fill a request's new memory with, if anything.
    pub(crate) fn first_byte(&self, flags: Flags) -> Option<u8> {
        if flags.contains(Flags::ZEROED) {
            return Some(0);
        }
        // A fill may have to wait for a borrowed stream, which a capture also forbids.
        let may_wait = !flags.contains(Flags::NEVER_BLOCK);
        (may_wait && self.poisons()).then_some(DeviceBuilder::NEW_POISON)
    }
}

impl Buffer {
    /// Fills memory that is about to be freed. `passed` is as for `release`.
    pub(crate) fn poison(&mut self, passed: bool) {
        if !self.uses.home.poisons() {
            return;
        }
        // Its owner may have destroyed a borrowed stream by now.
        let may_touch = |stream: &&Stream| passed || !stream.is_borrowed();
        let stream = self.uses.only().filter(may_touch).cloned();
        let stream = stream.unwrap_or_else(|| self.device().0);
        // A free can't fail, so on an error the memory just keeps its bytes.
        let _ = stream.fill(self, DeviceBuilder::FREED_POISON);
    }
}
