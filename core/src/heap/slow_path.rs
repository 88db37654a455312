//! What the heap tries, in order, when a timeline's own free blocks fail it.
//!
//! 1. Blocks that other timelines have finished with.
//! 2. New memory within the slack, then idle memory moved to where it is needed, then new memory past the slack.
//! 3. Once the device has no room, blocks of other timelines, behind a wait on the device.
//! 4. A block from another zone.
//! 5. The caller's wait for queued work: [`Error::WouldBlock`].
//! 6. All idle memory given back, and just the missing pages taken again.

use super::access::{HeapAccess, Site, SlowPath};
use super::policy::Policy;
use super::search::{Effort, Found, Want, Window};
use crate::block::TagId;
use crate::{Block, Error, Request};

/// How large to make a new segment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fit {
    /// In large pieces, which save driver calls.
    Roomy,
    /// No more than the request needs.
    Exact,
}

impl<A: HeapAccess> SlowPath<A> {
    /// For a caller who can evict: in a full heap of many small holes, a shortage is then reported
    /// after a bounded search, though a thorough one might have found room.
    pub fn allow_haste(&mut self) {
        let credit = self.heap().haste_credit;
        self.heap_mut().haste_credit = credit.saturating_sub(1);
        let is_full = self.idle_bytes() < self.held_bytes() / Policy::IDLE_SHARE_WORTH_SEARCHING;
        self.is_hasty = credit > 0 || (is_full && self.has_many_holes());
    }

    fn has_many_holes(&self) -> bool {
        let mut holes = self.heap().layout.vacant(0);
        holes.nth(Policy::MOST_HOLES_WORTH_SEARCHING).is_some()
    }

    /// Every hole has been searched in vain. Those who may hurry do so until that has been paid for.
    pub fn note_futile_search(&mut self) {
        if !self.is_hasty && self.has_many_holes() {
            let holes = self.heap().layout.vacant(0).count();
            self.heap_mut().haste_credit = holes / Policy::HOLES_PER_HASTY_CALL;
        }
    }

    /// Serves a checked request of `size` bytes by any means short of blocking.
    pub fn alloc(&mut self, request: &Request<'_>, size: u64, tag: TagId) -> Result<Block, Error> {
        let heap = self.heap_mut();
        heap.layout.open(request.timeline())?;
        if request.has_own_region() || heap.policy.own_regions {
            return self.alloc_own(request, size, tag);
        }
        if heap.layout.restock()
            && let Some(block) = crate::placement::Place::take(heap, request, size, tag)
        {
            return Ok(block);
        }
        self.judge_zones();
        let want = &self.heap().want(request, size, tag, self.supply());
        let held_before = self.held_bytes();
        self.judge_room(want);
        let outcome = match self.try_cheaply(want) {
            // Idle memory takes up bookkeeping too.
            Err(Error::BookkeepingFull { .. }) => self.try_everything(want),
            // With no turn to be had, memory that is backed already may still serve.
            Err(Error::WouldBlock { mark }) if mark.is_idle() => {
                match self.search(want, Effort::Thorough).ready {
                    Some(window) if window.missing_bytes == 0 => self.fill(window, want),
                    _ => Err(Error::WouldBlock { mark }),
                }
            }
            Err(error) if error.is_out_of_memory() && self.is_hasty => Err(restate(error, want)),
            Err(error) if error.is_out_of_memory() => self.try_everything(want),
            outcome => outcome,
        };
        if self.has_moved {
            self.heap_mut().moved_at_peak = self.live_peak_bytes(want);
        }
        // A caller that waits or evicts will be back, and can use what was mapped so far.
        let will_evict = self.is_hasty && outcome.as_ref().is_err_and(Error::is_out_of_memory);
        if !will_evict && !matches!(outcome, Ok(_) | Err(Error::WouldBlock { .. })) {
            // The first error is the cause. What can't be given back stays idle.
            let _ = self.trim(held_before);
        }
        outcome
    }

    fn search(&mut self, want: &Want, effort: Effort) -> Found {
        let (layout, progress) = self.layout();
        layout.search(want, effort, progress)
    }

    fn try_cheaply(&mut self, want: &Want) -> Result<Block, Error> {
        let (layout, progress) = self.layout();
        if let Some(window) = layout.finished_hole(want, progress) {
            return self.fill(window, want);
        }
        let found = self.search(want, Effort::Brief);
        if let Some(window) = found.ready.filter(|window| window.missing_bytes == 0) {
            return self.fill(window, want);
        }
        self.refuse_if_doomed(want)?;
        let growth =
            (found.ready.filter(|_| self.is_paged())).map_or(want.size, |it| it.missing_bytes);
        let room = if self.heap().policy.wait_only_when_full {
            self.spare_bytes()
        } else {
            self.slack_bytes(want)
        };
        let window = if growth <= room {
            self.prefer_own_lane(found.ready, want)
        } else {
            found.cheapest()
        };
        match window {
            Some(window) => self.fill(window, want),
            None => self.extend(want, Fit::Roomy),
        }
    }

    fn try_everything(&mut self, want: &Want) -> Result<Block, Error> {
        let verdict = self.refuse_if_doomed(want);
        if verdict.is_ok()
            && let Some(window) = self.search(want, Effort::Thorough).backed()
        {
            return self.fill(window, want);
        }
        if let Err(error @ Error::NeverFits { .. }) = verdict {
            return Err(error);
        }
        let spare_before = self.spare_bytes();
        self.ask_for_room_alone()?;
        self.refuse_if_doomed(want)?;
        // Whoever shares the heap may ask about more timelines in a turn alone.
        if A::IS_SHARED
            && let Some(window) = self.search(want, Effort::Thorough).backed()
        {
            return self.fill(window, want);
        }
        if self.spare_bytes() > spare_before {
            match self.try_cheaply(want) {
                Err(error) if error.is_out_of_memory() => {}
                outcome => return outcome,
            }
        }
        self.refuse_if_waiting()?;
        self.trim(0)?;
        let outcome = match self.search(want, Effort::Thorough).cheapest() {
            Some(window) => self.fill(window, want),
            None => self.extend(want, Fit::Exact),
        };
        outcome.map_err(|error| {
            self.note_futile_search();
            self.explain(error, want)
        })
    }

    /// Backs what a window lacks, and hands it out.
    fn fill(&mut self, window: Window, want: &Want) -> Result<Block, Error> {
        let mut from = window.first;
        // Refining can wait: a request that needs no backing joins no other thread in the backend.
        let refines = self.heap().fine_bytes > 0 && self.access.is_quiet();
        if refines || window.missing_bytes > 0 {
            let site = Site {
                anchor: self.heap().layout.anchor(from),
                span: window.start..window.start + want.size,
                want: *want,
            };
            from = self.back(site, refines)?;
        }
        let (layout, progress) = self.layout();
        layout.claim(from, window.start, want, progress)
    }

    /// Serves a request from a new range.
    fn extend(&mut self, want: &Want, fit: Fit) -> Result<Block, Error> {
        if !self.is_paged() {
            return self.add_segment(want, fit);
        }
        let sentinel = self.reserve(want)?;
        let range = self.heap().layout.node(sentinel);
        let start = range.address.next_multiple_of(want.align);
        self.fill(Window::unbacked(range.after, start, want), want)
    }

    /// A heap that has all of its backend in one region has nowhere to keep zones apart either.
    pub(super) fn judge_zones(&mut self) {
        let heap = self.heap();
        let piece = heap
            .page_size(self.supply())
            .unwrap_or(heap.policy.segment_bytes);
        let ceiling = self.held_bytes().saturating_add(self.spare_bytes());
        let is_whole = |range: &super::Range| range.segment.is_some_and(|it| it.size >= ceiling);
        self.heap_mut().has_zones = ceiling / Policy::FEWEST_PIECES_FOR_ZONES >= piece
            && !heap.ranges.first().is_some_and(is_whole);
    }

    pub(super) fn is_paged(&self) -> bool {
        self.heap().page_size(self.supply()).is_some()
    }

    /// Names the work on the largest free block that is not yet idle, if there is one and it has time to look.
    pub fn refuse_if_waiting(&mut self) -> Result<(), Error> {
        if self.is_hasty {
            return Ok(());
        }
        let (layout, progress) = self.layout();
        (layout.unfinished(progress)).map_or(Ok(()), |mark| Err(Error::WouldBlock { mark }))
    }

    /// Fails with no driver call and no wait if the live bytes alone leave no room.
    pub(super) fn refuse_if_doomed(&self, want: &Want) -> Result<(), Error> {
        let requested_bytes = want.tenant.requested_bytes;
        let capacity_bytes = self.capacity_bytes();
        if want.size > capacity_bytes {
            return Err(Error::NeverFits {
                requested_bytes,
                capacity_bytes,
            });
        }
        let idle_bytes = self.idle_bytes();
        let free_bytes = idle_bytes.saturating_add(self.spare_bytes());
        if want.size <= free_bytes {
            return Ok(());
        }
        let over_limit = self.supply().refusal(want.size - idle_bytes);
        Err(restate(
            over_limit.unwrap_or(Error::DeviceFull {
                requested_bytes,
                free_bytes,
            }),
            want,
        ))
    }

    /// Restates a refusal of some piece of memory as one of the request.
    pub(super) fn explain(&self, error: Error, want: &Want) -> Error {
        let layout = &self.heap().layout;
        match error {
            Error::DeviceFull { free_bytes, .. } => layout.shortage(want, free_bytes),
            Error::NeverFits { .. } if self.supply().live_bytes() > 0 => {
                layout.shortage(want, self.spare_bytes())
            }
            _ => restate(error, want),
        }
    }

    /// Gives idle memory back until at most `target_bytes` are held, or none is left.
    pub fn trim(&mut self, target_bytes: u64) -> Result<(), Error> {
        self.release_segments(target_bytes)?;
        self.release_chunks(target_bytes)
    }

    /// A drop has nobody to report to, so what the backend won't take back is left with it.
    pub(super) fn release_all(&mut self) {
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
