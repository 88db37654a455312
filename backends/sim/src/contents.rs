//! What the device's memory holds, as runs. A fill costs the same at any length.
//!
//! Memory that was taken away under queued work has been reported already: here
//! it reads as junk, and writes to it are dropped.

use crate::Sim;
use crate::memory::Memory;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Range;

#[derive(Clone)]
pub(crate) enum Run {
    Repeat(u8),
    /// `bytes[0]` stands at position `origin`, modulo 2⁶⁴.
    Data {
        bytes: Arc<[u8]>,
        origin: u64,
    },
}

impl Run {
    fn moved_by(mut self, distance: u64) -> Self {
        if let Self::Data { origin, .. } = &mut self {
            *origin = origin.wrapping_add(distance);
        }
        self
    }
}

impl Memory {
    /// Makes the range hold `run`, whose positions are addresses.
    pub(crate) fn store(&mut self, address: u64, size: u64, run: &Run) {
        for piece in self.resolve(address, size).unwrap_or_default() {
            let run = run.clone().moved_by(piece.mapping.wrapping_neg());
            self.physical(piece.physical).bytes.set(piece.offsets, run);
        }
    }

    /// The runs that tile a range, by address.
    fn runs(&self, address: u64, size: u64) -> Vec<(Range<u64>, Run)> {
        let mut runs = Vec::new();
        for piece in self.resolve(address, size).unwrap_or_default() {
            let base = piece.mapping;
            let bytes = &self.physicals[&piece.physical].bytes;
            for (part, run) in bytes.tiling(piece.offsets, Run::Repeat(Sim::JUNK)) {
                runs.push((base + part.start..base + part.end, run.moved_by(base)));
            }
        }
        runs
    }

    pub(crate) fn copy(&mut self, to: u64, from: u64, size: u64) {
        let distance = to.wrapping_sub(from);
        for (part, run) in self.runs(from, size) {
            self.store(
                part.start.wrapping_add(distance),
                part.end - part.start,
                &run.moved_by(distance),
            );
        }
    }

    /// Writes over the parts of `out` that have memory behind them.
    pub(crate) fn load(&self, address: u64, out: &mut [u8]) {
        for (part, run) in self.runs(address, out.len() as u64) {
            let out = &mut out[(part.start - address) as usize..(part.end - address) as usize];
            match run {
                Run::Repeat(byte) => out.fill(byte),
                Run::Data { bytes, origin } => {
                    let skip = part.start.wrapping_sub(origin) as usize;
                    out.copy_from_slice(&bytes[skip..][..out.len()]);
                }
            }
        }
    }
}
