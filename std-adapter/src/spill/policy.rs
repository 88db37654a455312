//! Which buffer to evict: the one whose next use is expected to be furthest away.
//!
//! Time is counted in pins. A buffer is expected again after the interval between
//! its last two pins, so a loop keeps a fixed part of its buffers and streams the
//! rest. One that is overdue, or was pinned only once, ages as under
//! least-recently-used.

use crate::device::lineage;
use crate::{Budget, Limit};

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

#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    /// `None` before the first pin.
    last_pin: Option<u64>,
    due: u64,
    /// Whether it has been away since then.
    missed: bool,
    pub hint: Eviction,
}

impl Usage {
    #[inline]
    pub fn note_pin(&mut self, now: u64) {
        let interval = now.saturating_sub(self.last_pin.unwrap_or(now));
        // A burst of pins doesn't hide the loop around it.
        let expected = if self.missed { 0 } else { self.due };
        self.due = expected.max(now + interval);
        self.last_pin = Some(now);
        self.missed = false;
    }

    /// A buffer is brought to the device because it is about to be used.
    pub fn note_arrival(&mut self, now: u64) {
        self.due = now;
        self.missed = true;
    }

    /// The lowest is evicted first.
    pub fn rank(&self, now: u64) -> (Eviction, std::cmp::Reverse<u64>) {
        (self.hint, std::cmp::Reverse(self.due.abs_diff(now)))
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

pub(super) fn standing(owner: Option<&Budget>, requester: Option<&Budget>) -> Standing {
    if owner
        .zip(requester)
        .is_some_and(|(owner, requester)| owner == requester)
    {
        return Standing::Open;
    }
    let mut standing = Standing::Open;
    for budget in lineage(owner).take_while(|&b| !requester.is_some_and(|r| r.is_within(b))) {
        let stats = budget.stats();
        match stats.limit {
            Limit::Bytes(limit) if stats.used_bytes > limit => return Standing::Overdrawn,
            Limit::Bytes(_) => standing = Standing::Protected,
            Limit::Unlimited => {}
        }
    }
    standing
}
