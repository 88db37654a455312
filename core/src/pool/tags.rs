//! A pool's accounts by tag.
//!
//! T1. Tag `n` is entry `n - 1`, for as long as any block has it.
//! T2. The entries form a search tree by name. It is a treap whose priorities are hashes of the
//!     tags' numbers, so it is balanced whatever the names, and needs no table of its own.

use super::Counter;
use crate::block::TagId;
use crate::storage::Table;
use crate::{Error, Name, Storage};
use core::cmp::Ordering;

/// What was handed out under one tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TagStats {
    /// The tag.
    pub tag: Name,
    /// The bytes handed out.
    pub handed_out_bytes: Counter,
    /// The blocks handed out.
    pub blocks: Counter,
}

/// Up to this many tags are all remembered. Beyond it, those with no blocks make way for new ones.
const ALWAYS_KEPT: usize = 1024;

#[derive(Clone, Copy)]
struct Entry {
    stats: TagStats,
    /// The subtrees of earlier and of later names; 0 for none.
    below: [TagId; 2],
}

pub(crate) struct Tags<S: Storage> {
    entries: S::Regions<Entry>,
    root: TagId,
    /// How many entries have no blocks.
    unused: u32,
    /// Where the search for one of those goes on from.
    hand: u32,
}

fn priority(id: TagId) -> u32 {
    let mixed = id.wrapping_mul(0x9e37_79b9);
    (mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca6b)
}

/// The number that a request's tag will have if the request succeeds.
#[derive(Clone, Copy)]
pub(crate) struct Tagging {
    pub id: TagId,
    new_name: Option<Name>,
}

impl<S: Storage> Tags<S> {
    pub const EMPTY: Self = Self {
        entries: Table::EMPTY,
        root: 0,
        unused: 0,
        hand: 0,
    };

    fn entry(&self, id: TagId) -> Option<&Entry> {
        self.entries.get(id.checked_sub(1)? as usize)
    }

    fn below(&mut self, id: TagId) -> &mut [TagId; 2] {
        &mut self.entries[id as usize - 1].below
    }

    pub fn find(&self, tag: &str) -> Option<TagId> {
        let mut id = self.root;
        loop {
            let entry = self.entry(id)?;
            match tag.as_bytes().cmp(entry.stats.tag.as_bytes()) {
                Ordering::Equal => return Some(id),
                order => id = entry.below[usize::from(order.is_gt())],
            }
        }
    }

    /// Parts a tree into the names before `name` and those after it. The name itself is left out.
    fn split(&mut self, tree: TagId, name: &Name) -> [TagId; 2] {
        let Some(entry) = self.entry(tree) else {
            return [0; 2];
        };
        let side = match name.as_bytes().cmp(entry.stats.tag.as_bytes()) {
            Ordering::Equal => return entry.below,
            order => usize::from(order.is_gt()),
        };
        let mut parts = self.split(entry.below[side], name);
        self.below(tree)[side] = core::mem::replace(&mut parts[1 - side], tree);
        parts
    }

    /// Joins two trees, of which the first has the earlier names.
    fn join(&mut self, mut parts: [TagId; 2]) -> TagId {
        if parts.contains(&0) {
            return parts[0].max(parts[1]);
        }
        let side = usize::from(priority(parts[1]) > priority(parts[0]));
        let top = parts[side];
        parts[side] = self.below(top)[1 - side];
        self.below(top)[1 - side] = self.join(parts);
        top
    }

    /// Secures room for a tag, and changes no account. A table that is full, or large and
    /// half unused, gives up a tag that no block has.
    pub fn prepare(&mut self, tag: Option<&str>) -> Result<Tagging, Error> {
        let known = |id| Ok(Tagging { id, new_name: None });
        let Some(tag) = tag else { return known(0) };
        if let Some(id) = self.find(tag) {
            return known(id);
        }
        let (new_name, len) = (Some(Name::new(tag)?), self.entries.len());
        if len < ALWAYS_KEPT || (self.unused as usize) < len / 2 {
            match self.entries.ensure_room(1, "tags") {
                Ok(()) => {
                    let id = len as TagId + 1;
                    return Ok(Tagging { id, new_name });
                }
                Err(full) if self.unused == 0 => return Err(full),
                Err(_) => {}
            }
        }
        while self.entries[self.hand as usize]
            .stats
            .handed_out_bytes
            .current
            > 0
        {
            self.hand = (self.hand + 1) % len as u32;
        }
        let id = self.hand + 1;
        Ok(Tagging { id, new_name })
    }

    pub fn commit(&mut self, Tagging { id, new_name }: Tagging) {
        let Some(tag) = new_name else { return };
        let stats = TagStats {
            tag,
            handed_out_bytes: Counter::default(),
            blocks: Counter::default(),
        };
        let entry = Entry {
            stats,
            below: [0; 2],
        };
        if let Some(&old) = self.get(id) {
            let rest = self.split(self.root, &old.tag);
            self.root = self.join(rest);
            self.entries[id as usize - 1] = entry;
            self.hand = id % self.entries.len() as u32;
        } else {
            self.entries.insert_at(id as usize - 1, entry);
            self.unused += 1;
        }
        let [before, after] = self.split(self.root, &tag);
        let before = self.join([before, id]);
        self.root = self.join([before, after]);
    }

    #[inline(never)]
    pub fn rise(&mut self, id: TagId, bytes: u64, blocks: u64) {
        let entry = &mut self.entries[id as usize - 1].stats;
        self.unused -= u32::from(entry.handed_out_bytes.current == 0 && bytes > 0);
        for (counter, amount) in [
            (&mut entry.handed_out_bytes, bytes),
            (&mut entry.blocks, blocks),
        ] {
            counter.current += amount;
            counter.peak = counter.peak.max(counter.current);
            counter.total = counter.total.saturating_add(amount);
        }
    }

    #[inline(never)]
    pub fn fall(&mut self, id: TagId, bytes: u64, blocks: u64) {
        let entry = &mut self.entries[id as usize - 1].stats;
        entry.handed_out_bytes.current -= bytes;
        self.unused += u32::from(entry.handed_out_bytes.current == 0 && bytes > 0);
        entry.blocks.current -= blocks;
    }

    pub fn reset_peaks(&mut self) {
        for Entry { stats: entry, .. } in self.entries.iter_mut() {
            entry.handed_out_bytes.peak = entry.handed_out_bytes.current;
            entry.blocks.peak = entry.blocks.current;
        }
    }

    pub fn get(&self, id: TagId) -> Option<&TagStats> {
        Some(&self.entry(id)?.stats)
    }

    /// The first tag whose name comes after `name`, or the first of all.
    fn next_after(&self, name: Option<Name>) -> Option<TagStats> {
        let (mut id, mut next) = (self.root, None);
        while let Some(Entry { stats, below }) = self.entry(id) {
            let is_after = name.is_none_or(|name| stats.tag.as_bytes() > name.as_bytes());
            next = is_after.then_some(stats).or(next);
            id = below[usize::from(!is_after)];
        }
        next.copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = TagStats> {
        core::iter::successors(self.next_after(None), |it| self.next_after(Some(it.tag)))
    }

    pub fn bytes(&self) -> usize {
        self.entries.bytes()
    }
}
