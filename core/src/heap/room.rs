//! How much memory the heap may take: what the device has, what limits allow, and the slack.

use super::access::{HeapAccess, SlowPath, Turn};
use super::policy::Policy;
use super::search::Want;
use crate::Error;
use crate::supply::BackendCalls;

/// What the backend has said of its free memory. Others use the device too, so
/// it can be full sooner than its capacity says.
#[derive(Clone, Copy)]
pub(super) enum DeviceRoom {
    Unasked,
    /// The most that the heap could have held when it last asked.
    Reported(u64),
    /// It doesn't say. This much would have been held if it had not last refused.
    Silent {
        refused_at: u64,
    },
}

impl<A: HeapAccess> SlowPath<A> {
    /// Asks the backend what it has free, unless this call has, or it is known not to say.
    /// Says whether it has learnt a new figure.
    pub fn ask_for_room(&mut self) -> Result<bool, Error> {
        if self.has_asked || matches!(self.heap().device_room, DeviceRoom::Silent { .. }) {
            return Ok(false);
        }
        let held_bytes = self.held_bytes();
        let available = self.call_backend(|backend, _| Ok(backend.available_bytes()))?;
        self.has_asked = true;
        self.heap_mut().device_room = match available {
            Some(bytes) => DeviceRoom::Reported(held_bytes.saturating_add(bytes)),
            None => DeviceRoom::Silent {
                refused_at: u64::MAX,
            },
        };
        Ok(available.is_some())
    }

    /// Asks afresh, with no other thread in the backend: any of them may have taken memory
    /// between the two figures, and other programs may have given some back.
    pub(super) fn ask_for_room_alone(&mut self) -> Result<(), Error> {
        self.access.take_turn(Turn::Alone)?;
        self.has_asked = false;
        self.ask_for_room().map(drop)
    }

    /// Learns from the backend's refusal of `size` more bytes. One that once failed to say is asked again.
    pub(super) fn note_full(&mut self, size: u64) -> Result<(), Error> {
        let refused_at = self.held_bytes().saturating_add(size);
        (self.has_asked, self.heap_mut().device_room) = (false, DeviceRoom::Unasked);
        if !self.ask_for_room()? {
            self.heap_mut().device_room = DeviceRoom::Silent { refused_at };
        }
        Ok(())
    }

    pub fn held_bytes(&self) -> u64 {
        self.supply().held_bytes()
    }

    pub fn capacity_bytes(&self) -> u64 {
        self.supply().backend().capacity().unwrap_or(u64::MAX)
    }

    /// The bytes that are held, and not handed out.
    pub fn idle_bytes(&self) -> u64 {
        self.held_bytes().saturating_sub(self.supply().live_bytes())
    }

    /// The most that the heap could take on top of what it holds.
    pub fn spare_bytes(&self) -> u64 {
        let most = match self.heap().device_room {
            DeviceRoom::Reported(bytes) => bytes.min(self.capacity_bytes()),
            _ => self.capacity_bytes(),
        };
        (most.saturating_sub(self.held_bytes())).min(self.supply().headroom_bytes())
    }

    /// The most that the heap expects to be able to hold.
    pub(super) fn ceiling_bytes(&self) -> u64 {
        let ceiling = self.held_bytes().saturating_add(self.spare_bytes());
        match self.heap().device_room {
            DeviceRoom::Silent { refused_at } if refused_at >= self.held_bytes() => {
                ceiling.min(refused_at)
            }
            _ => ceiling,
        }
    }

    /// The most bytes that will have been live, once the request is served.
    pub(super) fn live_peak_bytes(&self, want: &Want) -> u64 {
        let supply = self.supply();
        (supply.live_peak_bytes()).max(supply.live_bytes().saturating_add(want.size))
    }

    /// What the heap may take before it should reuse idle memory instead.
    pub(super) fn slack_bytes(&self, want: &Want) -> u64 {
        let (peak, heap) = (self.live_peak_bytes(want), self.heap());
        let percent = heap
            .policy
            .slack_percent
            .unwrap_or(if peak == heap.moved_at_peak {
                Policy::SETTLED_SLACK_PERCENT
            } else {
                Policy::SLACK_PERCENT
            });
        let allowed = peak.saturating_add((peak / 100).saturating_mul(percent.into()));
        (allowed.saturating_sub(self.held_bytes())).min(self.spare_bytes())
    }

    /// Adapts the heap to how near its ceiling it is.
    pub(super) fn judge_room(&mut self, want: &Want) {
        let ceiling = self.ceiling_bytes();
        let room = ceiling.saturating_sub(self.live_peak_bytes(want));
        let is_tight = want.page_size > 1 && room < ceiling / Policy::TIGHT_SHARE;
        let fine_bytes = 1
            << (ceiling / Policy::MOST_PER_HEAP)
                .max(want.page_size)
                .ilog2();
        self.heap_mut().fine_bytes = if is_tight { fine_bytes } else { 0 };
    }
}
