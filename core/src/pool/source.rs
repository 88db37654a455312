//! A backend behind a pool's budget on held bytes, and its accounts.

use super::budgeting::{Budgeting, refund};
use super::gauge::Gauge;
use crate::backend::Backend;
use crate::supply::Supply;
use crate::{Budget, Error, Mark};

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
    /// The bytes that the backend has been asked for, and has yet to give or refuse.
    pub incoming: u64,
    /// How many threads have left the pool's lock to call the backend.
    pub callers_away: u32,
}

impl Accounts {
    const ZERO: Self = Self {
        requested: Gauge::ZERO,
        handed_out: Gauge::ZERO,
        blocks: Gauge::ZERO,
        held: Gauge::ZERO,
        regions: Gauge::ZERO,
        inherited: Mark::IDLE,
        lent: [0; 2],
        incoming: 0,
        callers_away: 0,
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

    /// A trim ends a phase of the workload, so the next is not planned for as if it were as large.
    pub fn note_trimmed(&mut self) {
        self.handed_out.forget_peak_above(self.held.current());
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

/// The parts of a pool that its placement may use.
pub(crate) struct Source<B, C> {
    pub accounts: Accounts,
    pub backend: B,
    pub budgets: C,
}

impl<B, C> Source<B, C> {
    pub const fn new(backend: B, budgets: C) -> Self {
        Self {
            accounts: Accounts::ZERO,
            backend,
            budgets,
        }
    }
}

impl<B: Backend, C: Budgeting> Supply for Source<B, C> {
    fn backend(&self) -> &dyn Backend {
        &self.backend
    }

    fn held_bytes(&self) -> u64 {
        (self.accounts.held.current()).saturating_add(self.accounts.incoming)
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
        budget.try_reserve(bytes).err()
    }

    fn live_peak_bytes(&self) -> u64 {
        self.accounts.handed_out.remembered_peak()
    }

    fn live_bytes(&self) -> u64 {
        self.accounts.handed_out.current()
    }

    fn expect(&mut self, bytes: u64) -> Result<(), Error> {
        let incoming = self.accounts.incoming.checked_add(bytes);
        let incoming = incoming.ok_or(Error::SizeOverflow {
            requested_bytes: bytes,
        })?;
        if let Some(budget) = self.budgets.on_held() {
            budget.cell().charge_pending(bytes)?;
        }
        self.accounts.incoming = incoming;
        Ok(())
    }

    fn note_refused(&mut self, bytes: u64) {
        self.accounts.incoming -= bytes;
        if let Some(budget) = self.budgets.on_held() {
            budget.cell().settle(bytes, false);
        }
    }

    fn note_got(&mut self, bytes: u64, mark: Mark) {
        let accounts = &mut self.accounts;
        accounts.incoming -= bytes;
        accounts.held.rise(bytes);
        accounts.regions.rise(1);
        accounts.inherited = accounts.inherited.join(mark).unwrap_or(mark);
        if let Some(budget) = self.budgets.on_held() {
            budget.cell().settle(bytes, true);
        }
    }

    fn note_returned(&mut self, bytes: u64) {
        self.accounts.held.fall(bytes);
        self.accounts.regions.fall(1);
        refund(self.budgets.on_held(), bytes);
    }
}
