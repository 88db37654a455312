//! A backend behind a pool's budget on held bytes, and its accounts.

#![allow(unsafe_code, reason = "memory goes back to the backend here")]

use super::budgeting::{Budgeting, charged, refund};
use super::gauge::Gauge;
use crate::backend::{Backend, Chunk, Pages, Region};
use crate::placement::Supply;
use crate::{Budget, Error, Mark, Progress, Request};
use core::cell::RefCell;

#[derive(Debug)]
pub(crate) struct Accounts {
    pub requested: Gauge,
    pub handed_out: Gauge,
    pub blocks: Gauge,
    pub held: Gauge,
    /// Regions and chunks.
    pub regions: Gauge,
    /// Covers the marks of the regions that the last request acquired.
    pub inherited: Mark,
    /// The bytes of lent chunks: untagged, then tagged.
    pub lent: [u64; 2],
}

impl Accounts {
    pub const ZERO: Self = Self {
        requested: Gauge::ZERO,
        handed_out: Gauge::ZERO,
        blocks: Gauge::ZERO,
        held: Gauge::ZERO,
        regions: Gauge::ZERO,
        inherited: Mark::IDLE,
        lent: [0; 2],
    };

    /// Adds to the refusal of a budget on held bytes how many of the pool's are idle.
    pub fn explain(&self, mut error: Error) -> Error {
        if let Error::OverLimit {
            idle_bytes,
            used_bytes,
            ..
        } = &mut error
        {
            let idle = self
                .held
                .current()
                .saturating_sub(self.handed_out.current());
            *idle_bytes = idle_bytes.saturating_add(idle).min(*used_bytes);
        }
        error
    }

    pub fn gauges(&mut self) -> [&mut Gauge; 5] {
        [
            &mut self.requested,
            &mut self.handed_out,
            &mut self.blocks,
            &mut self.held,
            &mut self.regions,
        ]
    }
}

/// Lends a placement the parts of its pool that it may use.
pub(crate) struct Source<'p, B, C> {
    backend: &'p B,
    budgets: &'p C,
    accounts: &'p mut Accounts,
    pub progress: Option<SharedProgress<'p>>,
}

/// A request's progress, which both its placement and a parent pool ask.
#[derive(Clone, Copy)]
pub(crate) struct SharedProgress<'p>(pub &'p RefCell<dyn Progress + 'p>);

impl Progress for SharedProgress<'_> {
    fn is_finished(&mut self, mark: Mark) -> bool {
        self.0.borrow_mut().is_finished(mark)
    }

    fn can_order_after(&mut self, mark: Mark) -> bool {
        self.0.borrow_mut().can_order_after(mark)
    }

    fn order_after(&mut self, mark: Mark) -> Result<(), Error> {
        self.0.borrow_mut().order_after(mark)
    }
}

impl<'p, B: Backend, C: Budgeting> Source<'p, B, C> {
    #[inline(always)]
    pub fn new(backend: &'p B, budgets: &'p C, accounts: &'p mut Accounts) -> Self {
        Self {
            backend,
            budgets,
            accounts,
            progress: None,
        }
    }

    fn pages(&self) -> Result<&dyn Pages, Error> {
        self.backend.pages().ok_or(Error::Unsupported("pages"))
    }

    fn note_got(&mut self, size: u64) {
        self.accounts.held.rise(size);
        self.accounts.regions.rise(1);
    }

    fn note_returned(&mut self, size: u64) {
        self.accounts.held.fall(size);
        self.accounts.regions.fall(1);
        refund(self.budgets.on_held(), size);
    }
}

impl<B: Backend, C: Budgeting> Supply for Source<'_, B, C> {
    fn backend(&self) -> &dyn Backend {
        self.backend
    }

    fn held_bytes(&self) -> u64 {
        self.accounts.held.current()
    }

    fn headroom_bytes(&self) -> u64 {
        (self.budgets.on_held()).map_or(u64::MAX, Budget::headroom_bytes)
    }

    fn refusal(&self, bytes: u64) -> Option<Error> {
        // Asking only when there is no headroom keeps the probe from taking anyone's share.
        let budget = self
            .budgets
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
        let budget = self.budgets.on_held();
        let expected = request.rounded_size(self.backend.granule())?;
        let region = charged(budget, expected, || {
            let region = match self.progress {
                Some(mut progress) => self.backend.acquire_with(request, &mut progress),
                None => self.backend.acquire(request),
            }?;
            // A backend may give more than it was asked for, and that is charged too.
            charged(budget, region.size - expected, || Ok(region)).inspect_err(|_| {
                // SAFETY: the region is just as the backend gave it, and was never used.
                // If the backend won't have it back, there is nothing more to try.
                let _ = unsafe { self.backend.release(region) };
            })
        })?;
        self.note_got(region.size);
        self.accounts.inherited = self
            .accounts
            .inherited
            .join(region.mark)
            .unwrap_or(region.mark);
        Ok(region)
    }

    fn release(&mut self, region: Region) -> Result<(), Error> {
        // SAFETY: placements keep the backend's rules, as `Supply` requires.
        unsafe { self.backend.release(region) }?;
        self.note_returned(region.size);
        Ok(())
    }

    fn create_chunk(&mut self, size: u64) -> Result<Chunk, Error> {
        let chunk = charged(self.budgets.on_held(), size, || self.pages()?.create(size))?;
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
