//! What the heap tries, in order, when a timeline's own free blocks fail it.
//!
//! 1. Blocks that other timelines have finished with.
//! 2. New memory, within the slack.
//! 3. Blocks of other timelines, behind a wait on the device.
//! 4. Idle memory moved to where it is needed, then new memory past the slack.
//! 5. A block from another zone.
//! 6. The caller's wait for queued work: [`Error::WouldBlock`].
//! 7. All idle memory given back, and just the missing pages taken again.

use super::Heap;
use super::search::{Effort, Want, Window};
use crate::placement::Supply;
use crate::{Block, Error, Progress, Storage};

/// A heap with what it needs to get and return memory.
pub(super) struct Ladder<'a, S: Storage> {
    pub heap: &'a mut Heap<S>,
    pub supply: &'a mut dyn Supply,
    pub progress: &'a mut dyn Progress,
}

/// How large to make a new segment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fit {
    /// In large pieces, which save driver calls.
    Roomy,
    /// No more than the request needs.
    Exact,
}

impl<S: Storage> Ladder<'_, S> {
    pub fn climb(&mut self, want: &Want) -> Result<Block, Error> {
        let held_before = self.supply.held_bytes();
        self.judge_tightness(want);
        let error = match self.try_cheaply(want) {
            // Idle memory takes up bookkeeping too.
            Err(error)
                if error.is_out_of_memory() || matches!(error, Error::BookkeepingFull { .. }) =>
            {
                match self.try_everything(want) {
                    Err(error) => error,
                    block => return block,
                }
            }
            Err(error) => error,
            block => return block,
        };
        // A caller that waits will be back, and can use what was mapped so far.
        if !matches!(error, Error::WouldBlock { .. }) {
            // The first error is the cause. What can't be given back stays idle.
            let _ = self.trim(held_before);
        }
        Err(error)
    }

    fn try_cheaply(&mut self, want: &Want) -> Result<Block, Error> {
        if let Some(window) = self.heap.layout.finished_hole(want, self.progress) {
            return self.fill(window, want);
        }
        let found = self.heap.layout.search(want, Effort::Quick, self.progress);
        if let Some(window) = found.ready.filter(|window| window.missing_bytes == 0) {
            return self.fill(window, want);
        }
        self.refuse_if_doomed(want)?;
        let paged = self.heap.page_size(self.supply).is_some();
        let growth = if paged {
            found.ready.map(|window| window.missing_bytes)
        } else {
            Some(want.size)
        };
        let room = if self.heap.wait_only_when_full {
            self.spare_bytes()
        } else {
            self.slack_bytes(want)
        };
        let window = if growth.is_some_and(|bytes| bytes <= room) {
            found.ready
        } else {
            found.cheapest()
        };
        match window {
            Some(window) => self.fill(window, want),
            None => self.extend(want, Fit::Roomy),
        }
    }

    fn try_everything(&mut self, want: &Want) -> Result<Block, Error> {
        self.refuse_if_doomed(want)?;
        if let Some(window) = self
            .heap
            .layout
            .search(want, Effort::Thorough, self.progress)
            .backed()
        {
            return self.fill(window, want);
        }
        if let Some(mark) = self.heap.layout.unfinished(self.progress) {
            return Err(Error::WouldBlock { mark });
        }
        self.trim(0)?;
        let outcome = match self
            .heap
            .layout
            .search(want, Effort::Thorough, self.progress)
            .cheapest()
        {
            Some(window) => self.fill(window, want),
            None => self.extend(want, Fit::Exact),
        };
        outcome.map_err(|error| self.explain(error, want))
    }

    /// Backs what a window lacks, and hands it out.
    fn fill(&mut self, window: Window, want: &Want) -> Result<Block, Error> {
        let (mut from, end) = (window.first, window.start + want.size);
        let tight = self.heap.fine_bytes > 0;
        if tight || window.missing_bytes > 0 {
            from = self.heap.layout.anchor(from);
            if tight {
                self.refine(from, end, want)?;
            }
            self.back(from, window.start..end, want)?;
        }
        self.heap
            .layout
            .claim(from, window.start, want, self.progress)
    }

    /// Serves a request from a new range.
    fn extend(&mut self, want: &Want, fit: Fit) -> Result<Block, Error> {
        if self.heap.page_size(self.supply).is_none() {
            return self.add_segment(want, fit);
        }
        let fence = self.reserve(want)?;
        let start = self
            .heap
            .layout
            .node(fence)
            .address
            .next_multiple_of(want.align);
        self.back(fence, start..start + want.size, want)?;
        self.heap.layout.claim(fence, start, want, self.progress)
    }

    /// Fails with no driver call and no wait if the live bytes alone leave no room.
    pub fn refuse_if_doomed(&self, want: &Want) -> Result<(), Error> {
        let requested_bytes = want.tenant.requested_bytes;
        let capacity_bytes = self.capacity_bytes();
        if want.size > capacity_bytes {
            return Err(Error::NeverFits {
                requested_bytes,
                capacity_bytes,
            });
        }
        let idle_bytes = self
            .supply
            .held_bytes()
            .saturating_sub(self.supply.live_bytes());
        let free_bytes = idle_bytes.saturating_add(self.spare_bytes());
        if want.size <= free_bytes {
            return Ok(());
        }
        let over_limit = self.supply.refusal(want.size - idle_bytes);
        Err(restate(
            over_limit.unwrap_or(Error::DeviceFull {
                requested_bytes,
                free_bytes,
            }),
            want,
        ))
    }

    /// Restates a refusal of some piece of memory as one of the request.
    fn explain(&self, error: Error, want: &Want) -> Error {
        match error {
            Error::DeviceFull { free_bytes, .. } => self.heap.layout.shortage(want, free_bytes),
            Error::NeverFits { .. } if self.supply.live_bytes() > 0 => {
                self.heap.layout.shortage(want, self.spare_bytes())
            }
            _ => restate(error, want),
        }
    }

    pub fn capacity_bytes(&self) -> u64 {
        self.supply.backend().capacity().unwrap_or(u64::MAX)
    }

    /// The most that the heap could take on top of what it holds.
    pub fn spare_bytes(&self) -> u64 {
        self.capacity_bytes()
            .saturating_sub(self.supply.held_bytes())
            .min(self.supply.headroom_bytes())
    }

    /// The most that the heap could hold.
    pub fn ceiling_bytes(&self) -> u64 {
        self.supply.held_bytes().saturating_add(self.spare_bytes())
    }

    /// The most bytes that will ever have been live, once the request is served.
    pub fn live_peak_bytes(&self, want: &Want) -> u64 {
        self.supply
            .live_peak_bytes()
            .max(self.supply.live_bytes().saturating_add(want.size))
    }

    /// What the heap may take before it should reuse idle memory instead.
    pub fn slack_bytes(&self, want: &Want) -> u64 {
        let peak = self.live_peak_bytes(want);
        let allowed =
            peak.saturating_add((peak / 100).saturating_mul(self.heap.slack_percent.into()));
        allowed
            .saturating_sub(self.supply.held_bytes())
            .min(self.spare_bytes())
    }

    pub fn trim(&mut self, target_bytes: u64) -> Result<(), Error> {
        self.release_segments(target_bytes)?;
        self.release_chunks(target_bytes)
    }

    /// A drop has nobody to report to, so what the backend won't take back is left with it.
    pub fn release_all(&mut self) {
        self.release_all_pages();
        self.release_all_segments();
    }
}

fn restate(mut error: Error, want: &Want) -> Error {
    if let Error::OverLimit {
        requested_bytes, ..
    }
    | Error::NeverFits {
        requested_bytes, ..
    } = &mut error
    {
        *requested_bytes = want.tenant.requested_bytes;
    }
    error
}
