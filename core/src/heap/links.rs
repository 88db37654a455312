//! List surgery on nodes and free lists, over plain slices so that their bounds stay in registers.

#![allow(
    unsafe_code,
    reason = "bounds checks on nodes and free lists cost a fifth of the heap's time"
)]

use super::bins::{BINS, FreeLists, bin_of};
use super::node::{HEAD, Id, Node, Word};

/// The group that only the slow path reads. It lists gaps, and free nodes whose
/// timeline has no free lists, so that a free never needs new bookkeeping.
pub(super) const SLOW_PATH_LISTS: usize = 3;

pub(super) struct Links<'a> {
    pub nodes: &'a mut [Node],
    pub free_lists: &'a mut [FreeLists],
    /// The first unused node, or 0.
    pub unused: &'a mut Id,
    pub granule_log2: u32,
}

impl Links<'_> {
    #[inline(always)]
    pub fn node(&mut self, id: Id) -> &mut Node {
        debug_assert!((id as usize) < self.nodes.len());
        // SAFETY: the table never shrinks, and every id is one that it gave out: kept in a
        // node, a list or a sentinel, or a block's that `Layout::node_of` has checked.
        unsafe { self.nodes.get_unchecked_mut(id as usize) }
    }

    #[inline(always)]
    fn group(&mut self, group: usize) -> &mut FreeLists {
        debug_assert!(group < self.free_lists.len());
        // SAFETY: the table never shrinks, and has the first timeline's free lists, `SLOW_PATH_LISTS` among
        // them, before there are nodes. Any other index was checked when its list was entered.
        unsafe { self.free_lists.get_unchecked_mut(group) }
    }

    /// Puts a vacant node first in `bin` of `group`.
    #[inline(always)]
    pub fn push(&mut self, id: Id, group: usize, bin: usize) {
        let lists = self.group(group);
        let next = core::mem::replace(&mut lists.heads[bin % BINS], id);
        lists.set(bin);
        self.node(next).prev = id;
        let node = self.node(id);
        node.prev = HEAD | (group * BINS + bin) as u32;
        node.next = next;
    }

    /// Removes the first node of a list, whose second is `next`.
    #[inline(always)]
    pub fn pop(&mut self, group: usize, bin: usize, next: Id) {
        let lists = self.group(group);
        lists.heads[bin % BINS] = next;
        lists.clear_if(bin, next == 0);
        self.node(next).prev = HEAD | (group * BINS + bin) as u32;
    }

    /// Lists a vacant node by its word and size.
    #[inline(always)]
    pub fn list(&mut self, id: Id) {
        let Node { word, size, .. } = *self.node(id);
        let group = if word.is_free() && word.group() < self.free_lists.len() {
            word.group()
        } else {
            SLOW_PATH_LISTS
        };
        self.push(id, group, bin_of(size, self.granule_log2));
    }

    #[inline(always)]
    pub fn unlist(&mut self, id: Id) {
        let Node { prev, next, .. } = *self.node(id);
        if prev & HEAD != 0 {
            let list = (prev & !HEAD) as usize;
            self.pop(list / BINS, list % BINS, next);
        } else {
            self.node(prev).next = next;
            self.node(next).prev = prev;
        }
    }

    /// Takes an unused node. There must be one.
    #[inline(always)]
    pub fn fresh(&mut self) -> Id {
        let id = *self.unused;
        debug_assert_ne!(id, 0, "spare nodes were secured");
        *self.unused = self.node(id).next;
        id
    }

    #[inline(always)]
    pub fn retire(&mut self, id: Id) {
        let next = core::mem::replace(self.unused, id);
        let node = self.node(id);
        node.word = Word::INERT;
        node.next = next;
    }

    /// Cuts an unlisted node at `address`, inside it, and gives the upper part.
    pub fn split(&mut self, id: Id, address: u64) -> Id {
        let upper = self.fresh();
        let whole = *self.node(id);
        *self.node(upper) = Node {
            address,
            size: whole.end() - address,
            before: id,
            ..whole
        };
        self.node(whole.after).before = upper;
        let lower = self.node(id);
        lower.size = address - whole.address;
        lower.after = upper;
        upper
    }

    /// Extends a node over the unlisted one after it.
    #[inline(always)]
    pub fn absorb_next(&mut self, id: Id) {
        let upper = self.node(id).after;
        let Node { size, after, .. } = *self.node(upper);
        self.retire(upper);
        self.node(after).before = id;
        let node = self.node(id);
        node.size += size;
        node.after = after;
    }

    /// Gives an unlisted node a vacant word, merges it with like neighbours and lists it.
    #[inline(always)]
    pub fn vacate(&mut self, mut id: Id, mut word: Word) {
        let Node { before, after, .. } = *self.node(id);
        let upper = self.node(after).word;
        if word.merges_with(upper) {
            word = word.max(upper);
            self.unlist(after);
            self.absorb_next(id);
        }
        let lower = self.node(before).word;
        if word.merges_with(lower) {
            word = word.max(lower);
            self.unlist(before);
            self.absorb_next(before);
            id = before;
        }
        self.node(id).word = word;
        self.list(id);
    }

    /// Makes `start..end`, which is vacant and begins at or after node `from`,
    /// one unlisted node. Takes up to two unused nodes.
    pub fn isolate(&mut self, from: Id, start: u64, end: u64) -> Id {
        let mut id = from;
        while !self.node(id).word.is_vacant() || self.node(id).end() <= start {
            id = self.node(id).after;
        }
        self.unlist(id);
        if self.node(id).address < start {
            let lower = id;
            id = self.split(lower, start);
            self.list(lower);
        }
        let mut last = id;
        while self.node(last).end() < end {
            if last != id {
                self.absorb_next(id);
            }
            last = self.node(id).after;
            self.unlist(last);
        }
        if self.node(last).end() > end {
            let rest = self.split(last, end);
            self.list(rest);
        }
        if last != id {
            self.absorb_next(id);
        }
        id
    }
}
