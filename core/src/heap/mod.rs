//! The general-purpose placement: segregated fit, with merging, over paged
//! addresses or plain segments.
//!
//! `layout` and `links` are the constant-time arithmetic. The rest runs only
//! when a timeline's own free blocks can't serve a request: `slow_path` decides
//! what to try, `search` finds a place, and `segments`, or `chunks` and
//! `paging`, get memory. `access` lets them leave a lock to do so, and `policy`
//! has the numbers that steer them.

mod access;
mod bare;
mod bins;
mod check;
mod chunks;
mod layout;
mod links;
#[cfg(feature = "alloc")]
pub(crate) mod nearby;
mod node;
mod own_regions;
mod paging;
mod policy;
mod reshape;
mod search;
mod segments;
mod slow_path;

pub use access::Turn;
pub(crate) use access::{HeapAccess, SlowPath};
pub use bare::BareHeap;

use crate::backend::Region;
use crate::block::TagId;
use crate::placement::{Freed, Place};
use crate::storage::Table;
use crate::supply::Supply;
use crate::{Block, BlockInfo, Corruption, Error, Mark, Placement, Progress, Request, Storage};
use access::Exclusive;
use layout::{Layout, Tenant};
use node::{Id, Zone};
use paging::Mapping;
use policy::Policy;
use search::Want;

/// The heap that a pool feeds: the placement to choose when in doubt.
///
/// On a backend with pages it reserves a wide range of addresses, backs them on
/// demand, and moves idle backing to where it is needed. On any other it grows
/// by segments and gives back the empty ones. Live blocks never move. Small
/// blocks and long-lived ones are each kept apart from the rest while memory lasts.
///
/// Serving a request from the timeline's own free blocks, and freeing, take
/// constant time. For addresses with no backend, see [`BareHeap`].
pub struct Heap<S: Storage> {
    layout: Layout<S>,
    ranges: S::Regions<Range>,
    /// Sorted by address.
    mappings: S::Regions<Mapping>,
    /// The size of new chunks while memory is tight, and otherwise 0.
    fine_bytes: u64,
    /// How much would have been held if the backend had not last refused.
    refused_at: Option<u64>,
    policy: Policy,
}

/// Addresses from the backend.
#[derive(Clone, Copy)]
struct Range {
    sentinel: Id,
    /// The memory, if the range is a segment and not a reservation.
    segment: Option<Region>,
}

impl<S: Storage> Heap<S> {
    /// An empty heap with the default settings.
    pub const fn new() -> Self {
        Self {
            layout: Layout::new(),
            ranges: Table::EMPTY,
            mappings: Table::EMPTY,
            fine_bytes: 0,
            refused_at: None,
            policy: Policy::DEFAULT,
        }
    }

    /// Sets the least size and alignment; 256 by default, and at most 1 GiB. Unless it
    /// is a power of two, allocating is [`Error::BadAlignment`].
    #[must_use]
    pub const fn granule(mut self, bytes: u64) -> Self {
        self.layout.set_granule(bytes);
        self
    }

    /// Sets the size of the segments that smaller blocks share, on a backend with no
    /// pages; 2 MiB by default.
    #[must_use]
    pub const fn region_bytes(mut self, bytes: u64) -> Self {
        self.policy.segment_bytes = bytes;
        self
    }

    /// How far the memory held may pass the peak of live bytes before idle
    /// memory is moved in place of growing. The default is 8; less costs driver calls.
    #[must_use]
    pub const fn slack_percent(mut self, percent: u32) -> Self {
        self.policy.slack_percent = percent;
        self
    }

    /// Whether to grow past the slack rather than make one timeline wait for
    /// another. That holds more memory, and never spoils overlap while the device has room.
    #[must_use]
    pub const fn wait_only_when_full(mut self, yes: bool) -> Self {
        self.policy.wait_only_when_full = yes;
        self
    }

    #[inline(always)]
    fn zone_for(&self, request: &Request<'_>, size: u64) -> Zone {
        if request.is_long_lived() {
            Zone::LongLived
        } else if size < self.policy.small_below {
            Zone::Small
        } else {
            Zone::Main
        }
    }

    fn slow_path<'a>(
        &'a mut self,
        supply: &'a mut dyn Supply,
        progress: &'a mut dyn Progress,
    ) -> SlowPath<Exclusive<'a, S>> {
        SlowPath::new(Exclusive {
            heap: self,
            supply,
            progress,
        })
    }

    /// The backend's page size, if this heap is to use pages.
    fn page_size(&self, supply: &dyn Supply) -> Option<u64> {
        let pages = supply.backend().pages()?;
        Some(pages.page_size()).filter(|&size| size >= self.layout.granule())
    }

    fn want(&self, request: &Request<'_>, size: u64, tag: TagId, supply: &dyn Supply) -> Want {
        Want {
            size,
            align: request.alignment().max(self.layout.granule()),
            zone: self.zone_for(request, size),
            timeline: request.timeline(),
            tenant: Tenant {
                requested_bytes: request.size(),
                tag,
            },
            page_size: self.page_size(supply).unwrap_or(1),
        }
    }
}

impl<S: Storage> crate::internal::HeapTuning for Heap<S> {
    fn small_below(mut self, bytes: u64) -> Self {
        self.policy.small_below = bytes;
        self
    }
}

impl<S: Storage> Default for Heap<S> {
    fn default() -> Self {
        Self::new()
    }
}

impl<S: Storage> core::fmt::Debug for Heap<S> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("Heap")
            .field("ranges", &self.ranges.len())
            .field("chunks", &self.mappings.len())
            .finish_non_exhaustive()
    }
}

impl<S: Storage> Placement for Heap<S> {}

impl<S: Storage> Place for Heap<S> {
    type Storage = S;

    #[inline(always)]
    fn size_for(&self, request: &Request<'_>) -> Result<u64, Error> {
        request.rounded_size(self.layout.granule())
    }

    #[inline(always)]
    fn take(&mut self, request: &Request<'_>, size: u64, tag: TagId) -> Option<Block> {
        let (zone, timeline) = (self.zone_for(request, size), request.timeline());
        if request.alignment() > self.layout.granule()
            || request.has_own_region()
            || (self.fine_bytes > 0 && !self.prepare_hole(zone, timeline, size))
        {
            return None;
        }
        let tenant = Tenant {
            requested_bytes: request.size(),
            tag,
        };
        self.layout.take(zone, timeline, size, tenant)
    }

    #[cold]
    fn take_slowly(
        &mut self,
        request: &Request<'_>,
        size: u64,
        tag: TagId,
        supply: &mut dyn Supply,
        progress: &mut dyn Progress,
    ) -> Result<Block, Error> {
        self.slow_path(supply, progress).alloc(request, size, tag)
    }

    #[inline(always)]
    fn put_fast(&mut self, block: &Block, mark: Mark) -> Option<Freed> {
        self.layout.put(block, mark).ok()
    }

    fn put(&mut self, block: &Block, mark: Mark, _: &mut dyn Supply) -> Result<Freed, Error> {
        self.layout.put(block, mark)
    }

    fn trim(
        &mut self,
        target_bytes: u64,
        supply: &mut dyn Supply,
        progress: &mut dyn Progress,
    ) -> Result<(), Error> {
        self.slow_path(supply, progress).trim(target_bytes)
    }

    fn release_all(&mut self, supply: &mut dyn Supply) {
        self.slow_path(supply, &mut ()).release_all();
    }

    fn walk_blocks(&self, visit: &mut dyn FnMut(BlockInfo, TagId)) {
        self.ranges
            .iter()
            .for_each(|range| self.layout.walk(range.sentinel, visit));
    }

    fn check_held(&self) -> Result<u64, Corruption> {
        self.check_backing()
    }

    fn bookkeeping_bytes(&self) -> usize {
        self.layout.bookkeeping_bytes() + self.ranges.bytes() + self.mappings.bytes()
    }
}

#[cfg(test)]
mod corruption;
