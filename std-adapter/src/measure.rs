//! Statistics for a span of time, and the list of what is still allocated.
//!
//! M1. Scopes may end in any order, since threads begin them. So the pool has one scope
//!     open, which is ended, added to all of ours and begun again when any of ours changes.
//! M2. While a scope is open the caches keep nothing, so the pool sees every buffer.

use crate::Device;
use crate::central::Central;
use stowmem_core::{BlockInfo, BlockState, Counter};

/// A device's figures over one [`StatsScope`]. Totals are the scope's alone, and
/// peaks include what was there when it began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ScopeStats {
    /// The buffers, but for empty ones.
    pub buffers: Counter,
    /// The sizes of their blocks.
    pub handed_out_bytes: Counter,
    /// The bytes held from the backend.
    pub held_bytes: Counter,
}

#[derive(Default)]
pub(crate) struct Scopes {
    in_pool: Option<stowmem_core::StatsScope>,
    /// `None` is a free place.
    open: Vec<Option<ScopeStats>>,
}

impl Central {
    /// Brings the open scopes up to date, and lets `change` at them.
    fn with_scopes<R>(&mut self, change: impl FnOnce(&mut Vec<Option<ScopeStats>>) -> R) -> R {
        self.reap();
        let ended = self.scopes.in_pool.take();
        if let Some(span) = ended.and_then(|scope| self.pool.end_scope(scope).ok()) {
            let add = |sum: &mut Counter, span: Counter| {
                sum.current = span.current;
                sum.peak = sum.peak.max(span.peak);
                sum.total = sum.total.saturating_add(span.total);
            };
            for stats in self.scopes.open.iter_mut().flatten() {
                add(&mut stats.buffers, span.blocks);
                add(&mut stats.handed_out_bytes, span.handed_out_bytes);
                add(&mut stats.held_bytes, span.held_bytes);
            }
        }
        let outcome = change(&mut self.scopes.open);
        let measuring = self.scopes.open.iter().any(Option::is_some);
        self.lines.suspend_caches(measuring);
        if measuring {
            self.drain_caches();
            self.scopes.in_pool = Some(self.pool.begin_scope());
        }
        outcome
    }
}

/// Measures a device from when it was made until it is dropped: see [`Device::begin_scope`].
#[derive(Debug)]
pub struct StatsScope {
    device: Device,
    place: usize,
}

impl StatsScope {
    /// The figures so far.
    pub fn stats(&self) -> ScopeStats {
        let mut central = self.device.shared().central.lock();
        central.with_scopes(|open| open[self.place].unwrap_or_default())
    }
}

impl Drop for StatsScope {
    fn drop(&mut self) {
        let mut central = self.device.shared().central.lock();
        central.with_scopes(|open| open[self.place] = None);
    }
}

impl Device {
    /// Starts to measure peaks and totals afresh, for all threads, without disturbing
    /// [`Device::stats`]. Scopes may nest and overlap. While one is open, small
    /// buffers skip their streams' caches, which is slower.
    #[must_use = "the scope ends when it is dropped"]
    pub fn begin_scope(&self) -> StatsScope {
        let place = self.shared().central.lock().with_scopes(|open| {
            let place = open.iter().position(Option::is_none).unwrap_or(open.len());
            open.resize(open.len().max(place + 1), None);
            open[place] = Some(ScopeStats::default());
            place
        });
        let device = self.clone();
        StatsScope { device, place }
    }

    /// The blocks of the buffers that have not been freed, with their tags. Each prints
    /// as a line. A small untagged buffer's length is given as its block's size.
    pub fn leaks(&self) -> Vec<BlockInfo> {
        let mut central = self.shared().central.lock();
        central.drain_caches();
        let freed = central.deferred.iter().map(|it| it.block.address());
        let freed: std::collections::HashSet<_> = freed.collect();
        let mut live = Vec::new();
        central.pool.walk(|block| {
            if matches!(block.state, BlockState::Live { .. }) && !freed.contains(&block.address) {
                live.push(block);
            }
        });
        live
    }
}
