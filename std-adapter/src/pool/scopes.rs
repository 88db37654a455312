//! Statistics for a span of time.
//!
//! M1. Scopes may end in any order, since threads begin them. So the pool has one scope
//!     open, which is ended, added to all of ours and begun again when any of ours changes.
//! M2. While a scope is open the caches keep nothing, so the pool sees every buffer.

use super::SharedPool;
use stowmem_core::Counter;

/// A device's figures over one [`StatsScope`](crate::StatsScope). Totals are the scope's alone, and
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

impl SharedPool {
    /// Brings the open scopes up to date, and lets `change` at them.
    pub fn with_scopes<R>(&self, change: impl FnOnce(&mut Vec<Option<ScopeStats>>) -> R) -> R {
        let state = &mut *self.reaped();
        let ended = state.scopes.in_pool.take();
        if let Some(span) = ended.and_then(|scope| state.pool.end_scope(scope).ok()) {
            let add = |sum: &mut Counter, span: Counter| {
                sum.current = span.current;
                sum.peak = sum.peak.max(span.peak);
                sum.total = sum.total.saturating_add(span.total);
            };
            for stats in state.scopes.open.iter_mut().flatten() {
                add(&mut stats.buffers, span.blocks);
                add(&mut stats.handed_out_bytes, span.handed_out_bytes);
                add(&mut stats.held_bytes, span.held_bytes);
            }
        }
        let outcome = change(&mut state.scopes.open);
        let measuring = state.scopes.open.iter().any(Option::is_some);
        state.timelines.suspend_caches(measuring);
        if measuring {
            state.drain_caches();
            state.scopes.in_pool = Some(state.pool.begin_scope());
        }
        outcome
    }
}
