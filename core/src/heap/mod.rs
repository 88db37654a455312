//! The general-purpose placement: segregated fit, with merging, over paged
//! addresses or plain segments.
//!
//! `layout` and `links` are the constant-time arithmetic. The rest runs only
//! when a timeline's own free blocks can't serve a request: `slow_path` decides
//! what to try, `search` and `lanes` find a place, and `segments`, or `chunks` and
//! `paging`, get memory, as far as `room` allows. `access` lets them leave a lock to do so, and `policy`
//! has the numbers that steer them.

mod access;
mod bare;
mod bins;
mod check;
mod chunks;
mod lanes;
mod layout;
mod links;
#[cfg(feature = "alloc")]
pub(crate) mod nearby;
mod node;
mod own_regions;
mod paging;
mod policy;
mod reshape;
mod room;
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
use crate::{
    Block, BlockInfo, Corruption, Error, Mark, Placement, Progress, Request, Storage, Timeline,
};
use access::Exclusive;
use layout::{Layout, Tenant};
use node::{Id, Zone};
use paging::Mapping;
use policy::Policy;
use room::DeviceRoom;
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

    /// The timeline that the heap first grew for, which has the first lane.
    first_grower: Option<Timeline>,
    device_room: DeviceRoom,
    /// The peak of live bytes when idle memory was last moved, or given back in order to grow.
    moved_at_peak: u64,
    /// How many more calls may hurry, since the last search of every hole was in vain.
    haste_credit: usize,
    /// Whether small blocks and long-lived ones are kept apart from the rest.
    has_zones: bool,
    /// Whether the backend has refused a reservation.
    addresses_are_scarce: bool,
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
            first_grower: None,
            device_room: DeviceRoom::Unasked,
            moved_at_peak: 0,
            haste_credit: 0,
            has_zones: true,
            addresses_are_scarce: false,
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

    /// How far the memory held may pass the peak of live bytes before idle memory is moved
    /// in place of growing. Less costs driver calls, at every step of a workload.
    ///
    /// By default it is 8 while the peak is rising. A workload that repeats then
    /// grows instead, to at most twice its peak, so that it settles and makes no more calls.
    /// Setting it also makes the pieces of backing small, which fits a little more into a full device.
    #[must_use]
    pub const fn slack_percent(mut self, percent: u32) -> Self {
        self.policy.slack_percent = Some(percent);
        self
    }

    /// Whether to grow past the slack rather than make one timeline wait for
    /// another. That is the default: such a wait saves memory, but beside a collective it can hang.
    #[must_use]
    pub const fn wait_only_when_full(mut self, yes: bool) -> Self {
        self.policy.wait_only_when_full = yes;
        self
    }

    #[inline(always)]
    fn zone_for(&self, request: &Request<'_>, size: u64) -> Zone {
        if request.is_long_lived() && self.has_zones {
            Zone::LongLived
        } else if size < self.policy.small_below && self.has_zones {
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
