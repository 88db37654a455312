//! The buddy's arithmetic. Taking and freeing cost O(orders).
//!
//! B1. Live and free blocks tile each region, but for less than a granule at each end.
//! B2. A block's distance from its region's origin is a multiple of its size.
//! B3. Free buddies are merged, unless their marks are on different timelines.
//! B4. Each free block is listed once, under its order.
//! B5. Unless `marked` is set, every free block is idle.

use crate::backend::Region;
use crate::block::TagId;
use crate::reuse::Stamp;
use crate::storage::Table;
use crate::{Corruption, Error, Mark, Storage, Timeline};

/// A node's index. Node 0 is a blank that ends every list and region.
pub(super) type Id = u32;

#[derive(Clone, Copy)]
pub(super) struct Node {
    pub address: u64,
    pub stamp: Stamp,
    /// Free: its neighbours in its list. Live: the halves of the bytes requested.
    prev: Id,
    next: Id,
    /// Its neighbours by address. A block keeps the node of its lower half.
    before: Id,
    after: Id,
    pub tag: TagId,
    area: u16,
    pub order: u8,
}

impl Node {
    const BLANK: Self = Self {
        address: 0,
        stamp: Stamp::UNUSED,
        prev: 0,
        next: 0,
        before: 0,
        after: 0,
        tag: 0,
        area: 0,
        order: 0,
    };

    #[inline(always)]
    pub fn size(&self) -> u64 {
        1 << self.order
    }

    #[inline(always)]
    pub fn requested_bytes(&self) -> u64 {
        u64::from(self.next) << 32 | u64::from(self.prev)
    }

    #[inline(always)]
    pub fn occupy(&mut self, stamp: Stamp, requested_bytes: u64, tag: TagId) {
        (self.prev, self.next) = (requested_bytes as u32, (requested_bytes >> 32) as u32);
        (self.stamp, self.tag) = (stamp, tag);
    }
}

/// A region, as it is cut up.
#[derive(Clone, Copy)]
pub(super) struct Area {
    pub region: Region,
    pub origin: u64,
    /// Its lowest block, or 0 once it has been given back.
    pub first: Id,
}

/// The largest blocks that tile `start..end`, as addresses and orders.
pub(super) fn pieces(
    origin: u64,
    mut start: u64,
    end: u64,
) -> impl Iterator<Item = (u64, u8)> + Clone {
    core::iter::from_fn(move || {
        let order = (end - start)
            .checked_ilog2()?
            .min((start - origin).trailing_zeros());
        let address = start;
        start += 1 << order;
        Some((address, order as u8))
    })
}

pub(super) struct Tree<S: Storage> {
    pub nodes: S::Blocks<Node>,
    pub areas: S::Regions<Area>,
    heads: [Id; 64],
    /// Bit `n` is set when `heads[n]` is not 0.
    occupied: u64,
    marked: bool,
    unused: Id,
    pub unused_count: u32,
}

impl<S: Storage> Tree<S> {
    pub const EMPTY: Self = Self {
        nodes: Table::EMPTY,
        areas: Table::EMPTY,
        heads: [0; 64],
        occupied: 0,
        marked: false,
        unused: 0,
        unused_count: 0,
    };

    #[inline(always)]
    pub fn node(&mut self, id: Id) -> &mut Node {
        &mut self.nodes[id as usize]
    }

    /// The blocks from `first` to the end of its region.
    pub fn from(&self, first: Id) -> impl Iterator<Item = (Id, &Node)> + Clone {
        let ids = core::iter::successors(Some(first), |&id| Some(self.nodes[id as usize].after));
        ids.take_while(|&id| id != 0)
            .map(|id| (id, &self.nodes[id as usize]))
    }

    pub fn blocks(&self) -> impl Iterator<Item = (Id, &Node)> + Clone {
        self.areas.iter().flat_map(|area| self.from(area.first))
    }

    /// Makes sure of `count` unused nodes.
    pub fn secure_nodes(&mut self, count: u32) -> Result<(), Error> {
        if self.nodes.is_empty() {
            self.nodes.try_push(Node::BLANK, "blocks")?;
        }
        while self.unused_count < count {
            let id = self.nodes.try_push(Node::BLANK, "blocks")?;
            self.retire(id as Id);
        }
        Ok(())
    }

    #[inline(always)]
    fn fresh(&mut self, node: Node) -> Id {
        let id = self.unused;
        self.unused = core::mem::replace(self.node(id), node).next;
        self.unused_count -= 1;
        self.node(node.before).after = id;
        self.node(node.after).before = id;
        id
    }

    #[inline(always)]
    fn retire(&mut self, id: Id) {
        let next = core::mem::replace(&mut self.unused, id);
        let node = self.node(id);
        (node.stamp, node.next) = (Stamp::UNUSED, next);
        self.unused_count += 1;
    }

    #[inline(always)]
    fn list(&mut self, id: Id, order: u8) {
        let next = core::mem::replace(&mut self.heads[usize::from(order % 64)], id);
        self.occupied |= 1 << order;
        self.node(next).prev = id;
        let node = self.node(id);
        (node.prev, node.next, node.order) = (0, next, order);
    }

    #[inline(always)]
    pub fn unlist(&mut self, id: Id) {
        let Node {
            prev, next, order, ..
        } = *self.node(id);
        self.node(next).prev = prev;
        if prev == 0 {
            self.heads[usize::from(order % 64)] = next;
            self.occupied &= !(u64::from(next == 0) << order);
        } else {
            self.node(prev).next = next;
        }
    }

    /// The smallest head of a list that can serve the request, and that there are nodes to split.
    #[inline(always)]
    pub fn find(&self, order: u8, align: u64, timeline: Timeline) -> Option<Id> {
        let mut larger = self.occupied >> order;
        while larger != 0 {
            let splits = larger.trailing_zeros();
            let id = self.heads[(usize::from(order) + splits as usize) % 64];
            let node = &self.nodes[id as usize];
            if node.stamp.mark().admits(timeline) && node.address & (align - 1) == 0 {
                return (splits <= self.unused_count).then_some(id);
            }
            larger &= larger - 1;
        }
        None
    }

    /// False if no free blocks can make up one of `order`, which B3 and B5 show without a walk.
    pub fn may_have_room(&self, order: u32) -> bool {
        self.marked || self.occupied >> order != 0
    }

    /// Halves an unlisted block down to `order`, listing the upper halves.
    #[inline(always)]
    pub fn split(&mut self, id: Id, order: u8) {
        let mut upper = *self.node(id);
        let address = upper.address;
        upper.before = id;
        while upper.order > order {
            upper.order -= 1;
            upper.address = address + upper.size();
            upper.after = self.fresh(upper);
            self.list(upper.after, upper.order);
        }
        self.node(id).order = order;
    }

    /// Unlists the block of `order` at `address`, which free blocks from `id` on cover.
    pub fn carve(&mut self, mut id: Id, address: u64, order: u8) -> Result<Id, Error> {
        let splits = self.node(id).order.saturating_sub(order);
        self.secure_nodes(splits.into())?;
        self.unlist(id);
        while self.node(id).order > order {
            let half = self.node(id).order - 1;
            self.split(id, half);
            let upper = self.node(id).after;
            if address >= self.node(upper).address {
                self.unlist(upper);
                self.list(id, half);
                id = upper;
            }
        }
        loop {
            let after = self.node(id).after;
            if after == 0 || self.node(after).address - address >= 1 << order {
                self.node(id).order = order;
                return Ok(id);
            }
            self.unlist(after);
            self.absorb(id, after);
        }
    }

    #[inline(always)]
    fn absorb(&mut self, lower: Id, upper: Id) {
        let after = self.node(upper).after;
        self.node(lower).after = after;
        self.node(after).before = lower;
        self.retire(upper);
    }

    /// The buddy of a block of `order` in the place of `node`, if it is free and whole.
    #[inline(always)]
    fn free_buddy(&self, node: &Node, order: u8, origin: u64) -> Option<(Id, &Node)> {
        let id = if (node.address - origin) >> order & 1 == 0 {
            node.after
        } else {
            node.before
        };
        let buddy = &self.nodes[id as usize];
        (buddy.order == order && buddy.stamp.is_free()).then_some((id, buddy))
    }

    /// Frees an unlisted block, and gives the node that it ends up in.
    #[inline(always)]
    pub fn vacate(&mut self, mut id: Id, mut mark: Mark) -> Id {
        let Node {
            mut order, area, ..
        } = *self.node(id);
        let origin = self.areas[usize::from(area)].origin;
        while let Some((buddy_id, buddy)) = self.free_buddy(&self.nodes[id as usize], order, origin)
            && let Some(joined) = mark.join(buddy.stamp.mark())
        {
            let (lower, upper) = if buddy.after == id {
                (buddy_id, id)
            } else {
                (id, buddy_id)
            };
            self.unlist(buddy_id);
            self.absorb(lower, upper);
            (id, order, mark) = (lower, order + 1, joined);
        }
        self.marked |= !mark.is_idle();
        self.node(id).stamp = Stamp::free(mark);
        self.list(id, order);
        id
    }

    /// Gives each marked free block the mark that `update` returns.
    pub fn remark(&mut self, mut update: impl FnMut(Mark) -> Mark) {
        if !self.marked {
            return;
        }
        let mut some_stay = false;
        for area in 0..self.areas.len() {
            let mut id = self.areas[area].first;
            while id != 0 {
                let stamp = self.node(id).stamp;
                if stamp.is_free() && !stamp.mark().is_idle() {
                    let mark = update(stamp.mark());
                    if mark != stamp.mark() {
                        self.unlist(id);
                        // It may merge with a buddy whose mark is yet to be updated.
                        id = self.vacate(id, mark);
                        continue;
                    }
                    some_stay = true;
                }
                id = self.node(id).after;
            }
        }
        self.marked = some_stay;
    }

    /// A place in the table of regions, which stays vacant until [`Tree::add_area`].
    pub fn vacant_area(&mut self) -> Result<u16, Error> {
        let vacant = Area {
            region: Region::new(0, 0),
            origin: 0,
            first: 0,
        };
        let index = match self.areas.iter().position(|area| area.first == 0) {
            Some(index) => index,
            None => self.areas.try_push(vacant, "regions")?,
        };
        u16::try_from(index).map_err(|_| Error::BookkeepingFull { what: "regions" })
    }

    /// Adds the blocks of a region. There must be an unused node for each.
    pub fn add_area(
        &mut self,
        area: u16,
        region: Region,
        origin: u64,
        pieces: impl Iterator<Item = (u64, u8)>,
    ) {
        self.marked |= !region.mark.is_idle();
        let (mut first, mut before) = (None, 0);
        for (address, order) in pieces {
            before = self.fresh(Node {
                address,
                stamp: Stamp::free(region.mark),
                before,
                area,
                ..Node::BLANK
            });
            self.list(before, order);
            first.get_or_insert(before);
        }
        self.areas[usize::from(area)] = Area {
            region,
            origin,
            first: first.unwrap_or(0),
        };
    }

    /// Forgets a region whose blocks are all free.
    pub fn remove_area(&mut self, area: usize) {
        let mut id = core::mem::take(&mut self.areas[area].first);
        while id != 0 {
            self.unlist(id);
            self.retire(id);
            id = self.node(id).after;
        }
    }

    pub fn check(&self, granule: u64) -> Result<(), Corruption> {
        for area in self.areas.iter().filter(|area| area.first != 0) {
            let (mut end, mut before) = (area.region.address.next_multiple_of(granule), 0);
            for (id, node) in self.from(area.first) {
                Corruption::unless(
                    node.address == end && node.before == before,
                    "B1: blocks adjoin",
                )?;
                let offset = node.address - area.origin;
                Corruption::unless(offset.is_multiple_of(node.size()), "B2: blocks are aligned")?;
                let buddy = self
                    .free_buddy(node, node.order, area.origin)
                    .filter(|_| node.stamp.is_free());
                let joined =
                    buddy.and_then(|(_, buddy)| buddy.stamp.mark().join(node.stamp.mark()));
                Corruption::unless(joined.is_none(), "B3: free buddies are merged")?;
                (end, before) = (end + node.size(), id);
            }
            let rest = (area.region.address + area.region.size).checked_sub(end);
            Corruption::unless(
                rest.is_some_and(|rest| rest < granule),
                "B1: blocks fill the region",
            )?;
        }
        let mut listed = 0;
        for (order, &head) in self.heads.iter().enumerate() {
            Corruption::unless(
                (head != 0) == (self.occupied >> order & 1 == 1),
                "B4: the bitmap",
            )?;
            let (mut prev, mut id) = (0, head);
            while id != 0 {
                let node = &self.nodes[id as usize];
                let fits =
                    node.stamp.is_free() && usize::from(node.order) == order && node.prev == prev;
                Corruption::unless(fits, "B4: lists hold free blocks of their order")?;
                let known = self.marked || node.stamp.mark().is_idle();
                Corruption::unless(known, "B5: marks are known of")?;
                (prev, id, listed) = (id, node.next, listed + 1);
            }
        }
        let free = self
            .blocks()
            .filter(|(_, node)| node.stamp.is_free())
            .count();
        Corruption::unless(listed == free, "B4: free blocks are listed")?;
        let accounted = self.blocks().count() + self.unused_count as usize;
        Corruption::unless(
            accounted == self.nodes.len().saturating_sub(1),
            "B1: no node is lost",
        )
    }
}

#[cfg(test)]
mod corruption;
