//! The trusted streams that `stowmem_malloc` has been passed, found with no lock and no driver call.

use std::sync::OnceLock;
use stowmem::{RawStream, Stream};

/// PyTorch has about 130 streams a device. Those that find no place take the careful path's list.
const PLACES: usize = 512;
const PROBES: usize = 8;

/// An entry is never removed. A later stream with the same handle carries on its timeline, which
/// is sound because a trusted stream outlives the work on its memory.
pub(crate) struct TrustedStreams([OnceLock<(RawStream, Stream)>; PLACES]);

impl TrustedStreams {
    pub const fn new() -> Self {
        Self([const { OnceLock::new() }; PLACES])
    }

    #[inline(always)]
    fn places(&self, raw: RawStream) -> impl Iterator<Item = &OnceLock<(RawStream, Stream)>> {
        // Handles are aligned pointers, so it takes a multiplication to spread them.
        let first = (raw.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - PLACES.ilog2())) as usize;
        (0..PROBES).map(move |step| &self.0[(first + step) % PLACES])
    }

    #[inline(always)]
    pub fn get(&self, raw: RawStream) -> Option<&Stream> {
        let mut entries = self.places(raw).map_while(OnceLock::get);
        entries.find(|entry| entry.0 == raw).map(|entry| &entry.1)
    }

    pub fn keep(&self, stream: &Stream) {
        let raw = stream.raw();
        self.places(raw)
            .find(|place| place.get_or_init(|| (raw, stream.clone())).0 == raw);
    }
}
