//! The buddy placement, and how it gets and returns regions.

mod tree;

use crate::block::{TagId, Ticket};
use crate::owner::Owner;
use crate::placement::{Freed, Place};
use crate::reuse::{
    Stamp, align_up, check_granule, order_after_all, release_at_drop, try_release, wants_room,
};
use crate::storage::Table;
use crate::supply::Supply;
use crate::{
    Block, BlockInfo, Corruption, Error, MIB, Mark, Placement, Progress, Request, Storage,
};
use tree::{Id, Tree, pieces};

/// Hands out blocks whose sizes are powers of two, by halving and rejoining.
///
/// Freeing, and allocating from memory that the request's timeline can use,
/// take at most one step for each power of two. Growing while freed blocks
/// wait for a timeline, and reusing what other timelines freed, walk the blocks.
///
/// A region may have any size and base. It is cut so that each block is aligned
/// to its size, unless only cutting from its base would fit the request that
/// it was acquired for.
pub struct Buddy<S: Storage> {
    tree: Tree<S>,
    granule: u64,
    region_bytes: u64,
    owner: Owner,
    serial: Stamp,
}

impl<S: Storage> Default for Buddy<S> {
    fn default() -> Self {
        Self::new()
    }
}

impl<S: Storage> core::fmt::Debug for Buddy<S> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("Buddy")
            .field("granule", &self.granule)
            .finish_non_exhaustive()
    }
}

/// The first address at or after `address` where a block can start.
fn start_for(origin: u64, address: u64, size: u64, align: u64) -> Option<u64> {
    align_up(address, align).filter(|start| (start - origin).is_multiple_of(size))
}

impl<S: Storage> Buddy<S> {
    /// A buddy with the default settings.
    pub const fn new() -> Self {
        Self {
            tree: Tree::EMPTY,
            granule: 256,
            region_bytes: 64 * MIB,
            owner: Owner::UNSET,
            serial: Stamp::FIRST,
        }
    }

    /// Sets the least size and alignment; 256 by default. Unless it is a power
    /// of two, allocating is [`Error::BadAlignment`].
    #[must_use]
    pub const fn granule(mut self, bytes: u64) -> Self {
        self.granule = bytes;
        self
    }

    /// Sets how much to ask the backend for at a time; 64 MiB by default. It
    /// asks for more if a request needs it, and for less if there is no room.
    #[must_use]
    pub const fn region_bytes(mut self, bytes: u64) -> Self {
        self.region_bytes = bytes;
        self
    }

    #[inline(always)]
    fn hand_out(&mut self, slot: Id, request: &Request<'_>, size: u64, tag: TagId) -> Block {
        let stamp = self.serial.advance();
        let node = self.tree.node(slot);
        node.occupy(stamp, request.size(), tag);
        Block {
            address: node.address,
            size,
            ticket: Ticket {
                owner: self.owner,
                slot,
                serial: stamp.0,
            },
        }
    }

    /// The marks of the free blocks from `id` on that start below `end`.
    fn marks(&self, id: Id, end: u64) -> impl Iterator<Item = Mark> + Clone {
        let covering = self
            .tree
            .from(id)
            .take_while(move |(_, node)| node.address < end);
        covering.map(|(_, node)| node.stamp.mark())
    }

    /// The first place for a block in free memory whose marks `accepts` likes.
    fn search(
        &self,
        size: u64,
        align: u64,
        mut accepts: impl FnMut(Mark) -> bool,
    ) -> Option<(Id, u64)> {
        if !self.tree.may_have_room(size.ilog2()) {
            return None;
        }
        self.tree.areas.iter().find_map(|area| {
            self.tree.from(area.first).find_map(|(id, node)| {
                let start = start_for(area.origin, node.address, size, align)?;
                let end = start
                    .checked_add(size)
                    .filter(|_| start - node.address < node.size())?;
                let mut free = (self.tree.from(id))
                    .take_while(|(_, node)| node.stamp.is_free() && accepts(node.stamp.mark()));
                free.any(|(_, node)| node.address + node.size() >= end)
                    .then_some((id, start))
            })
        })
    }

    /// Adds a region that has room for the request.
    fn grow(
        &mut self,
        request: &Request<'_>,
        size: u64,
        supply: &mut dyn Supply,
        progress: &mut dyn Progress,
    ) -> Result<(), Error> {
        let area = self.tree.vacant_area()?;
        let align = request.alignment().max(self.granule);
        let ask = |bytes: u64| Request::new(bytes).align(align).on(request.timeline());
        let room = supply
            .headroom_bytes()
            .min(supply.backend().capacity().unwrap_or(u64::MAX));
        let mut bytes = size.max(self.region_bytes.min(room) & !(self.granule - 1));
        let region = loop {
            match supply.acquire(ask(bytes), progress) {
                Err(error) if bytes > size && (error.is_out_of_memory() || error.is_shortage()) => {
                    bytes = 1 << (bytes - 1).ilog2();
                }
                outcome => break outcome?,
            }
        };
        let (start, end) = (
            region.address,
            (region.address + region.size) & !(self.granule - 1),
        );
        let fits_aligned = align_up(start, size).is_some_and(|first| first <= end - size);
        let origin = if fits_aligned { 0 } else { start };
        let blocks = pieces(origin, start, end);
        if let Err(full) = self.tree.secure_nodes(blocks.clone().count() as u32) {
            // The region is unused, and has the mark that the backend gave it.
            return supply.release(region).and(Err(full));
        }
        self.tree.add_area(area, region, origin, blocks);
        Ok(())
    }

    /// The marks on a region's free blocks.
    fn area_marks(&self, area: usize) -> impl Iterator<Item = Mark> {
        let free = self
            .tree
            .from(self.tree.areas[area].first)
            .filter(|(_, node)| node.stamp.is_free());
        free.map(|(_, node)| node.stamp.mark())
    }

    fn is_empty(&self, area: usize) -> bool {
        let first = self.tree.areas[area].first;
        first != 0 && self.tree.from(first).all(|(_, node)| node.stamp.is_free())
    }

    fn release_empty(&mut self, target_bytes: u64, supply: &mut dyn Supply) -> Result<(), Error> {
        for area in (0..self.tree.areas.len()).rev() {
            if supply.held_bytes() > target_bytes
                && self.is_empty(area)
                && let Some(mark) = Mark::join_all(self.area_marks(area))
            {
                let region = self.tree.areas[area].region;
                try_release(supply, region, mark, || self.tree.remove_area(area))?;
            }
        }
        Ok(())
    }

    /// Finds a place that the request's timeline may use, growing or waiting if it must.
    fn make_room(
        &mut self,
        request: &Request<'_>,
        size: u64,
        supply: &mut dyn Supply,
        progress: &mut dyn Progress,
    ) -> Result<(Id, u64), Error> {
        let (align, timeline) = (request.alignment(), request.timeline());
        let ready = |buddy: &Self| match buddy.tree.find(size.ilog2() as u8, align, timeline) {
            Some(id) => Some((id, buddy.tree.nodes[id as usize].address)),
            None => buddy.search(size, align, |mark| mark.admits(timeline)),
        };
        self.tree.remark(|mark| mark.settled(progress));
        if let Some(place) = ready(self) {
            return Ok(place);
        }
        let mut grown = self.grow(request, size, supply, progress);
        if grown.as_ref().is_err_and(wants_room)
            && (0..self.tree.areas.len()).any(|area| self.is_empty(area))
        {
            self.release_empty(0, supply)?;
            grown = self.grow(request, size, supply, progress);
        }
        let error = match grown {
            Ok(()) => {
                return ready(self).ok_or(Error::InvalidArgument(
                    "the backend's region is not as asked",
                ));
            }
            Err(error) if wants_room(&error) => error,
            Err(error) => return Err(error),
        };
        let orderable = self.search(size, align, |mark| {
            mark.admits(timeline) || progress.can_order_after(mark)
        });
        if let Some((id, start)) = orderable.or_else(|| self.search(size, align, |_| true)) {
            order_after_all(self.marks(id, start + size), timeline, progress)?;
            return Ok((id, start));
        }
        Err(self.explain(error, size))
    }

    /// Adds what the buddy knows to the backend's refusal.
    fn explain(&self, error: Error, size: u64) -> Error {
        let empty = (0..self.tree.areas.len()).filter(|&area| self.is_empty(area));
        if let Some(mark) = empty
            .flat_map(|area| self.area_marks(area))
            .find(|mark| !mark.is_idle())
        {
            return Error::WouldBlock { mark };
        }
        let Error::DeviceFull {
            free_bytes: elsewhere,
            ..
        } = error
        else {
            return error;
        };
        let free = self
            .tree
            .blocks()
            .filter(|(_, node)| node.stamp.is_free())
            .map(|(_, node)| node.size());
        let free_bytes = free.clone().fold(elsewhere, u64::saturating_add);
        if free_bytes < size {
            return Error::DeviceFull {
                requested_bytes: size,
                free_bytes,
            };
        }
        Error::Fragmented {
            requested_bytes: size,
            free_bytes,
            largest_free_bytes: free.max().unwrap_or(0),
        }
    }
}

impl<S: Storage> Placement for Buddy<S> {}

impl<S: Storage> Place for Buddy<S> {
    type Storage = S;

    #[inline(always)]
    fn size_for(&self, request: &Request<'_>) -> Result<u64, Error> {
        let requested_bytes = request.rounded_size(1)?;
        match requested_bytes
            .max(self.granule)
            .checked_next_power_of_two()
        {
            Some(size) => Ok(size),
            None => check_granule(self.granule).and(Err(Error::SizeOverflow { requested_bytes })),
        }
    }

    #[inline(always)]
    fn take(&mut self, request: &Request<'_>, size: u64, tag: TagId) -> Option<Block> {
        let order = size.trailing_zeros() as u8 % 64;
        let id = self
            .tree
            .find(order, request.alignment(), request.timeline())?;
        self.tree.unlist(id);
        self.tree.split(id, order);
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
        check_granule(self.granule)?;
        self.owner.claim(&mut self.serial.0);
        // No split needs more. If there are fewer, the step that lacks one says so.
        let _ = self.tree.secure_nodes(64);
        if let Some(block) = self.take(request, size, tag) {
            return Ok(block);
        }
        let (id, start) = self.make_room(request, size, supply, progress)?;
        let id = self.tree.carve(id, start, size.ilog2() as u8)?;
        Ok(self.hand_out(id, request, size, tag))
    }

    #[inline(always)]
    fn put_fast(&mut self, block: &Block, mark: Mark) -> Option<Freed> {
        let node = self.tree.nodes.get(block.ticket.slot as usize);
        let node = node.filter(|node| block.ticket.matches(self.owner, node.stamp.0))?;
        let freed = Freed {
            requested_bytes: node.requested_bytes(),
            tag: node.tag,
        };
        self.tree.vacate(block.ticket.slot, mark);
        Some(freed)
    }

    fn put(&mut self, block: &Block, mark: Mark, _: &mut dyn Supply) -> Result<Freed, Error> {
        self.put_fast(block, mark)
            .ok_or(block.ticket.fault(self.owner))
    }

    fn trim(
        &mut self,
        target_bytes: u64,
        supply: &mut dyn Supply,
        progress: &mut dyn Progress,
    ) -> Result<(), Error> {
        self.tree.remark(|mark| mark.settled(progress));
        self.release_empty(target_bytes, supply)
    }

    fn release_all(&mut self, supply: &mut dyn Supply) {
        for (index, area) in self
            .tree
            .areas
            .iter()
            .enumerate()
            .filter(|(_, area)| area.first != 0)
        {
            release_at_drop(supply, area.region, Mark::join_all(self.area_marks(index)));
        }
    }

    fn walk_blocks(&self, visit: &mut dyn FnMut(BlockInfo, TagId)) {
        for (_, node) in self.tree.blocks() {
            let (address, size) = (node.address, node.size());
            if node.stamp.is_live() {
                visit(
                    BlockInfo::live(address, size, node.requested_bytes()),
                    node.tag,
                );
            } else {
                visit(BlockInfo::free(address, size, node.stamp.mark()), 0);
            }
        }
    }

    fn check_held(&self) -> Result<u64, Corruption> {
        self.tree.check(self.granule)?;
        let held = self.tree.areas.iter().filter(|area| area.first != 0);
        Ok(held.map(|area| area.region.size).sum())
    }

    fn bookkeeping_bytes(&self) -> usize {
        self.tree.nodes.bytes() + self.tree.areas.bytes()
    }
}
