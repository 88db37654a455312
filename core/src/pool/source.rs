//! A backend behind a pool's budget on held bytes, and its accounts.

#![allow(unsafe_code, reason = "memory goes back to the backend here")]

use super::gauge::Gauge;
use super::limits::{Limits, charged, refund};
use crate::backend::{Backend, Chunk, Pages, Region};
use crate::placement::Supply;
use crate::{Budget, Error, Request};

#[derive(Debug)]
pub(crate) struct Accounts {
    pub requested: Gauge,
    pub handed_out: Gauge,
    pub blocks: Gauge,
    pub held: Gauge,
    /// Regions and chunks.
    pub pieces: Gauge,
}

impl Accounts {
    pub const ZERO: Self = Self {
        requested: Gauge::ZERO,
        handed_out: Gauge::ZERO,
        blocks: Gauge::ZERO,
        held: Gauge::ZERO,
        pieces: Gauge::ZERO,
    };

    pub fn gauges(&mut self) -> [&mut Gauge; 5] {
        [
            &mut self.requested,
            &mut self.handed_out,
            &mut self.blocks,
            &mut self.held,
            &mut self.pieces,
        ]
    }
}

/// Lends a placement the parts of its pool that it may use.
pub(crate) struct Source<'p, B, C> {
    pub backend: &'p B,
    pub limits: &'p C,
    pub accounts: &'p mut Accounts,
}

impl<B: Backend, C: Limits> Source<'_, B, C> {
    fn pages(&self) -> Result<&dyn Pages, Error> {
        self.backend.pages().ok_or(Error::Unsupported("pages"))
    }

    fn note_got(&mut self, size: u64) {
        self.accounts.held.rise(size);
        self.accounts.pieces.rise(1);
    }

    fn note_returned(&mut self, size: u64) {
        self.accounts.held.fall(size);
        self.accounts.pieces.fall(1);
        refund(self.limits.on_held(), size);
    }
}

impl<B: Backend, C: Limits> Supply for Source<'_, B, C> {
    fn backend(&self) -> &dyn Backend {
        self.backend
    }

    fn held_bytes(&self) -> u64 {
        self.accounts.held.current()
    }

    fn headroom_bytes(&self) -> u64 {
        (self.limits.on_held()).map_or(u64::MAX, Budget::headroom_bytes)
    }

    fn refusal(&self, bytes: u64) -> Option<Error> {
        // Asking only when there is no headroom keeps the probe from taking anyone's share.
        let budget = self
            .limits
            .on_held()
            .filter(|budget| bytes > budget.headroom_bytes())?;
        budget.reserve(bytes).err()
    }

    fn live_peak_bytes(&self) -> u64 {
        self.accounts.handed_out.peak_ever()
    }

    fn live_bytes(&self) -> u64 {
        self.accounts.handed_out.current()
    }

    fn acquire(&mut self, request: Request<'_>) -> Result<Region, Error> {
        let budget = self.limits.on_held();
        let expected = request.rounded_size(self.backend.granularity())?;
        let region = charged(budget, expected, || {
            let region = self.backend.acquire(request)?;
            // A backend may give more than it was asked for, and that is charged too.
            charged(budget, region.size - expected, || Ok(region)).inspect_err(|_| {
                // SAFETY: the region is just as the backend gave it, and was never used.
                // If the backend won't have it back, there is nothing more to try.
                let _ = unsafe { self.backend.release(region) };
            })
        })?;
        self.note_got(region.size);
        Ok(region)
    }

    fn release(&mut self, region: Region) -> Result<(), Error> {
        // SAFETY: placements keep the backend's rules, as `Supply` requires.
        unsafe { self.backend.release(region) }?;
        self.note_returned(region.size);
        Ok(())
    }

    fn create_chunk(&mut self, size: u64) -> Result<Chunk, Error> {
        let chunk = charged(self.limits.on_held(), size, || self.pages()?.create(size))?;
        self.note_got(size);
        Ok(chunk)
    }

    fn destroy_chunk(&mut self, chunk: Chunk) -> Result<(), Error> {
        // SAFETY: placements keep the backend's rules, as `Supply` requires.
        unsafe { self.pages()?.destroy(chunk) }?;
        self.note_returned(chunk.size);
        Ok(())
    }
}
