//! How size classes serve a pool: a hit, or else what to try in turn.

use super::SizeClasses;
use super::by_size::place_of;
use crate::block::TagId;
use crate::placement::{Freed, Place};
use crate::reuse::{check_granule, order_after_all, release_at_drop, wants_room};
use crate::storage::Table;
use crate::supply::Supply;
use crate::{Block, BlockInfo, Corruption, Error, Mark, Placement, Progress, Request, Storage};

impl<S: Storage> Placement for SizeClasses<S> {}

impl<S: Storage> Place for SizeClasses<S> {
    type Storage = S;

    #[inline(always)]
    fn size_for(&self, request: &Request<'_>) -> Result<u64, Error> {
        let requested_bytes = request.rounded_size(1)?;
        match self.rounding.round(requested_bytes) {
            Some(size) => Ok(size),
            None => check_granule(self.rounding.granule)
                .and(Err(Error::SizeOverflow { requested_bytes })),
        }
    }

    #[inline(always)]
    fn take(&mut self, request: &Request<'_>, size: u64, tag: TagId) -> Option<Block> {
        let class = place_of(&self.classes, size)?;
        let top = &mut self.classes[class].top;
        let (id, entry) = (*top, self.entries.get(*top as usize)?);
        if !entry.stamp.mark().admits(request.timeline())
            || entry.address & (request.alignment() - 1) != 0
        {
            return None;
        }
        *top = entry.below;
        self.cached_bytes -= entry.region_size;
        Some(self.hand_out(id, request, size, tag))
    }

    fn take_slowly(
        &mut self,
        request: &Request<'_>,
        size: u64,
        tag: TagId,
        supply: &mut dyn Supply,
        progress: &mut dyn Progress,
    ) -> Result<Block, Error> {
        check_granule(self.rounding.granule)?;
        if self
            .rounding
            .per_doubling
            .is_some_and(|(classes, _)| !classes.is_power_of_two())
        {
            return Err(Error::InvalidArgument(
                "the classes per doubling must be a power of two",
            ));
        }
        self.owner.claim(&mut self.serial.0);
        let timeline = request.timeline();
        let ready = self.search(request, size, |mark| {
            mark.admits(timeline) || progress.is_finished(mark)
        });
        if let Some((link, id)) = ready {
            self.uncache(link, id);
            return Ok(self.hand_out(id, request, size, tag));
        }
        self.flush(self.idle_limit, supply, progress)?;
        let mut fetched = self.fetch(request, size, supply, progress);
        if self.cached_bytes > 0 && fetched.as_ref().is_err_and(wants_room) {
            self.flush(0, supply, progress)?;
            fetched = self.fetch(request, size, supply, progress);
        }
        let id = match fetched {
            Err(error) if wants_room(&error) => {
                let Some((link, id)) =
                    self.search(request, size, |mark| progress.can_order_after(mark))
                else {
                    let busy = self.cached().next().map(|entry| entry.stamp.mark());
                    return Err(busy.map_or(error, |mark| Error::WouldBlock { mark }));
                };
                order_after_all(
                    [self.entries[id as usize].stamp.mark()].into_iter(),
                    timeline,
                    progress,
                )?;
                self.uncache(link, id);
                id
            }
            fetched => fetched?,
        };
        Ok(self.hand_out(id, request, size, tag))
    }

    #[inline(always)]
    fn put_fast(&mut self, block: &Block, mark: Mark) -> Option<Freed> {
        self.cache(block, mark, self.idle_limit)
    }

    fn put(&mut self, block: &Block, mark: Mark, supply: &mut dyn Supply) -> Result<Freed, Error> {
        let freed = self
            .cache(block, mark, u64::MAX)
            .ok_or(block.ticket.fault(self.owner))?;
        if self.cached_bytes > self.idle_limit {
            // Freeing can't fail: what the backend refuses stays cached, for a trim to report.
            let _ = self.shed(block.ticket.slot, supply);
        }
        Ok(freed)
    }

    fn trim(
        &mut self,
        target_bytes: u64,
        supply: &mut dyn Supply,
        progress: &mut dyn Progress,
    ) -> Result<(), Error> {
        let excess = supply.held_bytes().saturating_sub(target_bytes);
        self.flush(
            self.cached_bytes
                .saturating_sub(excess)
                .min(self.idle_limit),
            supply,
            progress,
        )
    }

    fn release_all(&mut self, supply: &mut dyn Supply) {
        for entry in self.held() {
            let mark = if entry.stamp.is_free() {
                entry.stamp.mark()
            } else {
                Mark::IDLE
            };
            release_at_drop(supply, entry.region(), Some(mark));
        }
    }

    fn walk_blocks(&self, visit: &mut dyn FnMut(BlockInfo, TagId)) {
        for entry in self.held() {
            let (address, size) = (entry.address, self.rounding.size_of(entry));
            if entry.stamp.is_live() {
                visit(BlockInfo::live(address, size, entry.bytes), entry.below);
            } else {
                visit(BlockInfo::free(address, entry.bytes, entry.stamp.mark()), 0);
            }
        }
    }

    fn check_held(&self) -> Result<u64, Corruption> {
        self.check_piles()?;
        Ok(self.held().map(|entry| entry.region_size).sum())
    }

    fn bookkeeping_bytes(&self) -> usize {
        self.entries.bytes() + self.classes.bytes()
    }
}
