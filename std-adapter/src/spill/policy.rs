//! Whose buffers may be evicted, and which go before which. Among equals, `forecast` decides.

use super::forecast::History;
use crate::device::lineage;
use crate::{Budget, Limit};
use stowmem_core::internal::{BudgetId, BudgetInternals};

/// How readily a [`Spillable`](crate::Spillable) is evicted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Eviction {
    /// Before any that has another hint.
    First,
    /// By when it is expected to be pinned next.
    #[default]
    Normal,
    /// Only when no other will do.
    Last,
}

/// How readily one copy of a buffer is given up, in order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Preference {
    /// It is below the device, and the buffer has another.
    Spare,
    First,
    Normal,
    Last,
    /// It was prefetched, and has had no pin since.
    Awaited,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    pub history: History,
    pub hint: Eviction,
    /// Counts pins and discards, each of which ends the prefetches before it.
    pub uses: u64,
    pub is_awaited: bool,
    /// Whether the trend has been told that it was wanted while it was away.
    pub was_missed: bool,
    /// The bytes that had been evicted from the device when others began to go in its stead.
    pub spared_since: Option<u64>,
}

impl Usage {
    /// Says whether it was awaited.
    #[inline]
    pub fn note_use(&mut self) -> bool {
        (self.uses, self.was_missed, self.spared_since) = (self.uses + 1, false, None);
        std::mem::take(&mut self.is_awaited)
    }

    pub fn preference(&self) -> Preference {
        match self.hint {
            _ if self.is_awaited => Preference::Awaited,
            Eviction::First => Preference::First,
            Eviction::Normal => Preference::Normal,
            Eviction::Last => Preference::Last,
        }
    }
}

/// How a buffer's owner stands to a request that needs room, in order of eviction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Standing {
    /// It holds more than its limit, which has been lowered.
    Overdrawn,
    /// It is the requester, or has no limit apart from the requester's.
    Open,
    /// It is another tenant, within its limit.
    Protected,
}

/// `requester` is a budget's path.
pub(super) fn standing(owner: Option<&Budget>, requester: &[BudgetId]) -> Standing {
    let mut standing = Standing::Open;
    for budget in lineage(owner).take_while(|it| !requester.contains(&it.id())) {
        let stats = budget.stats();
        match stats.limit {
            Limit::Bytes(limit) if stats.used_bytes > limit => return Standing::Overdrawn,
            Limit::Bytes(_) => standing = Standing::Protected,
            Limit::Unlimited => {}
        }
    }
    standing
}

/// All copies of one rank are evicted before any of the next, as far as they can make room.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    pub is_needed: bool,
    /// What was prefetched goes last, whoever's the others are.
    pub is_awaited: bool,
    /// When a budget refuses, the requester pays with its own buffers first.
    pub is_others: bool,
    pub standing: Standing,
    pub preference: Preference,
}
