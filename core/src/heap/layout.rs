//! Which addresses are live, free or unbacked: the heap's arithmetic.
//!
//! L1. A range's nodes tile it exactly, in a ring that starts at its sentinel.
//! L2. Addresses and sizes are multiples of the granule.
//! L3. Each vacant node is listed once, in the bin of its size: a free one in
//!     the group of its timeline and zone or else the slow path's, a gap in the slow path's.
//! L4. No two neighbours could merge.
//! L5. Free nodes are backed, so the fast path needs no word of pages.

use super::bins::{BINS, FreeLists, bin_of};
use super::links::Links;
use super::node::{Id, Node, Word, Zone};
use super::policy::Policy;
use crate::block::{TagId, Ticket};
use crate::owner::Owner;
use crate::placement::Freed;
use crate::reuse::check_granule;
use crate::storage::Table;
use crate::{Block, BlockInfo, BlockState, Error, Mark, Storage, Timeline};

/// The largest granule: what rounding adds must fit a node's 32-bit field.
const MAX_GRANULE: u64 = 1 << 30;

pub(super) struct Layout<S: Storage> {
    pub nodes: S::Blocks<Node>,
    free_lists: S::Timelines<[FreeLists; 4]>,
    pub unused: Id,
    pub granule_log2: u32,
    /// What was set, which `open` checks. `granule_log2` follows it if it is sound.
    wanted_granule: u64,
    owner: Owner,
    serial: u64,
}

/// What a live node records besides its place.
#[derive(Clone, Copy)]
pub(super) struct Tenant {
    pub requested_bytes: u64,
    pub tag: TagId,
}

#[inline(always)]
fn lists_of(zone: Zone, timeline: Timeline) -> usize {
    timeline.index() * 4 + zone as usize
}

impl<S: Storage> Layout<S> {
    pub const fn new() -> Self {
        Self {
            nodes: Table::EMPTY,
            free_lists: Table::EMPTY,
            unused: 0,
            granule_log2: 8,
            wanted_granule: 256,
            owner: Owner::UNSET,
            serial: 0,
        }
    }

    pub const fn set_granule(&mut self, granule: u64) {
        self.wanted_granule = granule;
        if granule.is_power_of_two() && granule <= MAX_GRANULE {
            self.granule_log2 = granule.ilog2();
        }
    }

    #[inline(always)]
    pub const fn granule(&self) -> u64 {
        1 << self.granule_log2
    }

    #[inline(always)]
    pub fn node(&self, id: Id) -> &Node {
        &self.nodes[id as usize]
    }

    #[inline(always)]
    pub fn free_lists(&self) -> &[FreeLists] {
        self.free_lists.as_flattened()
    }

    #[inline(always)]
    pub fn links(&mut self) -> Links<'_> {
        Links {
            nodes: &mut self.nodes,
            free_lists: self.free_lists.as_flattened_mut(),
            unused: &mut self.unused,
            granule_log2: self.granule_log2,
        }
    }

    /// The bin whose first node the fast path would give `size` bytes from, and that node.
    ///
    /// It tries the head of the size's own bin before the higher bins, where any
    /// node would do: that head is often the hole that an equal block just left.
    #[inline(always)]
    fn choose(&self, group: usize, size: u64) -> Option<(usize, Id)> {
        let lists = self.free_lists().get(group)?;
        let mut bin = bin_of(size, self.granule_log2);
        if self.nodes.get(lists.heads[bin] as usize)?.size < size {
            bin = lists.above(bin)?;
        }
        // A hole that borders on a gap can grow to any size, so a larger one is spent first.
        let after = self.nodes.get(lists.heads[bin % BINS] as usize)?.after;
        if self.nodes.get(after as usize)?.word.is_gap() {
            bin = lists.above(bin).unwrap_or(bin);
        }
        Some((bin, lists.heads[bin % BINS]))
    }

    /// The hole that [`Layout::take`] would use.
    pub fn peek(&self, zone: Zone, timeline: Timeline, size: u64) -> Option<Id> {
        self.choose(lists_of(zone, timeline), size)
            .map(|(_, id)| id)
    }

    /// Serves `size` bytes from a group in constant time.
    #[inline(always)]
    pub fn take(
        &mut self,
        zone: Zone,
        timeline: Timeline,
        size: u64,
        tenant: Tenant,
    ) -> Option<Block> {
        let group = lists_of(zone, timeline);
        let (bin, id) = self.choose(group, size)?;
        let (owner, serial) = (self.owner, self.next_serial());
        let mut links = self.links();
        let hole = *links.node(id);
        let word = hole.word.made_live(serial);
        let padding = (size - tenant.requested_bytes) as u32;
        let rest = hole.size - size;
        let slot = if rest == 0 {
            links.pop(group, bin, hole.next);
            let node = links.node(id);
            (node.word, node.prev, node.next) = (word, padding, tenant.tag);
            id
        } else {
            if *links.unused == 0 {
                return None;
            }
            // The hole keeps its node, and often its place in the list.
            let slot = links.fresh();
            *links.node(slot) = Node {
                address: hole.address,
                size,
                word,
                before: hole.before,
                after: id,
                prev: padding,
                next: tenant.tag,
            };
            links.node(hole.before).after = slot;
            let node = links.node(id);
            (node.address, node.size, node.before) = (hole.address + size, rest, slot);
            let rest_bin = bin_of(rest, links.granule_log2);
            if rest_bin != bin {
                links.pop(group, bin, hole.next);
                links.push(id, group, rest_bin);
            }
            slot
        };
        Some(Block {
            address: hole.address,
            size,
            ticket: Ticket {
                owner,
                slot,
                serial: word.bits(),
            },
        })
    }

    /// The node of a block that is live here.
    #[inline(always)]
    pub fn node_of(&self, block: &Block) -> Result<&Node, Error> {
        if block.ticket.owner != self.owner {
            return Err(Error::ForeignHandle);
        }
        let node = self.nodes.get(block.ticket.slot as usize);
        node.filter(|node| node.word.bits() == block.ticket.serial)
            .ok_or(Error::StaleHandle)
    }

    /// Frees a block in constant time.
    #[inline(always)]
    pub fn put(&mut self, block: &Block, mark: Mark) -> Result<Freed, Error> {
        let node = self.node_of(block)?;
        let freed = Freed {
            requested_bytes: node.requested_bytes(),
            tag: node.next,
        };
        let word = node.word.made_free(mark);
        self.links().vacate(block.ticket.slot, word);
        Ok(freed)
    }

    /// Counts a live block under another tag.
    pub fn retag(&mut self, block: &Block, tag: TagId) {
        self.nodes[block.ticket.slot as usize].next = tag;
    }

    /// Hands out an unlisted node, under a new serial number.
    pub fn hand_out(&mut self, slot: Id, tenant: Tenant) -> Block {
        let serial = self.next_serial();
        let node = &mut self.nodes[slot as usize];
        node.word = node.word.made_live(serial);
        node.prev = (node.size - tenant.requested_bytes) as u32;
        node.next = tenant.tag;
        Block {
            address: node.address,
            size: node.size,
            ticket: Ticket {
                owner: self.owner,
                slot,
                serial: node.word.bits(),
            },
        }
    }

    #[inline(always)]
    fn next_serial(&mut self) -> u64 {
        self.serial = self.serial.wrapping_add(16);
        self.serial
    }

    /// Makes sure that `timeline` has free lists.
    pub fn open(&mut self, timeline: Timeline) -> Result<(), Error> {
        if self.nodes.is_empty() {
            check_granule(self.wanted_granule)?;
            if self.wanted_granule > MAX_GRANULE {
                return Err(Error::InvalidArgument("a heap's granule is at most 1 GiB"));
            }
            self.owner.claim(&mut self.serial);
            self.nodes.try_push(Node::BLANK, "blocks")?;
        }
        let missing = (timeline.index() + 1).saturating_sub(self.free_lists.len());
        self.free_lists.ensure_room(missing, "timelines")?;
        for _ in 0..missing {
            self.free_lists
                .try_push([FreeLists::EMPTY; 4], "timelines")?;
        }
        Ok(())
    }

    /// Makes sure of `count` unused nodes.
    pub fn secure_nodes(&mut self, count: usize) -> Result<(), Error> {
        let first = Some(self.unused).filter(|&id| id != 0);
        let unused =
            core::iter::successors(first, |&id| Some(self.node(id).next).filter(|&id| id != 0));
        let missing = count - unused.take(count).count();
        self.nodes.ensure_room(missing, "blocks")?;
        for _ in 0..missing {
            self.unused = self.nodes.try_push(
                Node {
                    next: self.unused,
                    ..Node::BLANK
                },
                "blocks",
            )? as Id;
        }
        Ok(())
    }

    /// Adds a few unused nodes if there are none, and says whether it did.
    pub fn restock(&mut self) -> bool {
        self.unused == 0
            && (self.secure_nodes(Policy::NODES_PER_RESTOCK).is_ok()
                || self.secure_nodes(1).is_ok())
    }

    /// Makes sure of enough unused nodes for any one step, in storage that grows.
    pub fn stock_nodes(&mut self) {
        // A step that has called the backend can't fail, so this grows as a plain vector does.
        while !self.nodes.is_empty() && self.secure_nodes(4).is_err() {
            let (id, next) = (self.nodes.len(), self.unused);
            self.nodes.insert_at(
                id,
                Node {
                    next,
                    ..Node::BLANK
                },
            );
            self.unused = id as Id;
        }
    }

    /// Adds a range as one vacant node, and gives its sentinel. Takes two unused nodes.
    pub fn add_range(&mut self, address: u64, size: u64, word: Word) -> Id {
        let mut links = self.links();
        let (sentinel, id) = (links.fresh(), links.fresh());
        *links.node(sentinel) = Node {
            address,
            size,
            before: id,
            after: id,
            ..Node::BLANK
        };
        *links.node(id) = Node {
            address,
            size,
            word,
            before: sentinel,
            after: sentinel,
            ..Node::BLANK
        };
        links.list(id);
        sentinel
    }

    /// Forgets a range, with whatever is in it.
    pub fn remove_range(&mut self, sentinel: Id) {
        let mut links = self.links();
        let mut id = links.node(sentinel).after;
        while id != sentinel {
            let Node { word, after, .. } = *links.node(id);
            if word.is_vacant() {
                links.unlist(id);
            }
            links.retire(id);
            id = after;
        }
        links.retire(sentinel);
    }

    /// The nodes from `first` to the end of its range.
    pub fn from(&self, first: Id) -> impl Iterator<Item = &Node> + Clone {
        core::iter::successors(Some(self.node(first)), |node| Some(self.node(node.after)))
            .take_while(|node| node.word != Word::INERT)
    }

    /// The nearest node that is not vacant, at or before `id`. It outlasts any change to vacant nodes.
    pub fn anchor(&self, mut id: Id) -> Id {
        while self.node(id).word.is_vacant() {
            id = self.node(id).before;
        }
        id
    }

    /// The nodes of one group in `bins`, which the caller picks from the occupied ones.
    pub fn listed<'a>(
        &'a self,
        group: &'a FreeLists,
        bins: impl Iterator<Item = usize> + 'a,
    ) -> impl Iterator<Item = Id> + 'a {
        bins.flat_map(move |bin| {
            core::iter::successors(Some(group.heads[bin]), |&id| Some(self.node(id).next))
                .take_while(|&id| id != 0)
        })
    }

    /// The nodes of one group, from the bin of `size` upwards.
    pub fn upwards<'a>(&'a self, group: &'a FreeLists, size: u64) -> impl Iterator<Item = Id> + 'a {
        let first = bin_of(size.max(self.granule()), self.granule_log2);
        self.listed(
            group,
            core::iter::successors(Some(first), |&bin| group.above(bin)),
        )
    }

    /// As [`Layout::upwards`], but of each bin only the `most` that were listed last.
    pub fn newest<'a>(
        &'a self,
        group: &'a FreeLists,
        size: u64,
        most: usize,
    ) -> impl Iterator<Item = Id> + 'a {
        let first = bin_of(size.max(self.granule()), self.granule_log2);
        let bins = core::iter::successors(Some(first), |&bin| group.above(bin));
        bins.flat_map(move |bin| self.listed(group, core::iter::once(bin)).take(most))
    }

    /// The nodes of one group, from below the bin of `size` downwards.
    pub fn downwards<'a>(
        &'a self,
        group: &'a FreeLists,
        size: u64,
    ) -> impl Iterator<Item = Id> + 'a {
        let first = group.below(bin_of(size, self.granule_log2));
        self.listed(
            group,
            core::iter::successors(first, |&bin| group.below(bin)),
        )
    }

    /// Every vacant node of `size` or more, and some a little smaller.
    pub fn vacant(&self, size: u64) -> impl Iterator<Item = Id> + '_ {
        self.free_lists()
            .iter()
            .filter(|group| !group.is_empty())
            .flat_map(move |group| self.upwards(group, size))
    }

    /// The bytes in free nodes, and the most in one row of them.
    pub fn free_bytes(&self) -> (u64, u64) {
        let starts_row =
            |node: &&Node| node.word.is_free() && !self.node(node.before).word.is_free();
        let rows = self.vacant(0).filter(|&id| starts_row(&self.node(id)));
        rows.map(|id| {
            self.from(id)
                .take_while(|node| node.word.is_free())
                .map(|node| node.size)
                .sum::<u64>()
        })
        .fold((0, 0), |(total, largest), row| {
            (total.saturating_add(row), largest.max(row))
        })
    }

    /// Visits the live and free blocks of one range, in address order.
    pub fn walk(&self, sentinel: Id, visit: &mut dyn FnMut(BlockInfo, TagId)) {
        for node in self
            .from(self.node(sentinel).after)
            .filter(|node| !node.usual_word().is_gap())
        {
            let (state, tag) = if node.word.is_live() {
                (
                    BlockState::Live {
                        requested_bytes: node.requested_bytes(),
                        tag: None,
                    },
                    node.next,
                )
            } else {
                (
                    BlockState::Free {
                        mark: node.usual_word().mark(),
                    },
                    0,
                )
            };
            visit(
                BlockInfo {
                    address: node.address,
                    size: node.size,
                    state,
                },
                tag,
            );
        }
    }

    pub fn bookkeeping_bytes(&self) -> usize {
        self.nodes.bytes() + self.free_lists.bytes()
    }
}
