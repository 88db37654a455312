//! A pool's accounts by tag.
//!
//! T1. Tag `n` is entry `n - 1`, for as long as any block has it.
//! T2. `by_name` lists every entry once, in order of name.

use super::Counter;
use crate::block::TagId;
use crate::storage::Table;
use crate::{Error, Name, Storage};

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

pub(crate) struct Tags<S: Storage> {
    entries: S::Regions<TagStats>,
    by_name: S::Regions<u32>,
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
        by_name: Table::EMPTY,
    };

    fn position(&self, tag: &str) -> Result<usize, usize> {
        (self.by_name)
            .binary_search_by(|&at| self.entries[at as usize].tag.as_bytes().cmp(tag.as_bytes()))
    }

    pub fn find(&self, tag: &str) -> Option<TagId> {
        self.position(tag).ok().map(|at| self.by_name[at] + 1)
    }

    /// Secures room for a tag, and changes no account. A full table gives up a
    /// tag that no block has.
    pub fn prepare(&mut self, tag: Option<&str>) -> Result<Tagging, Error> {
        let known = |id| Ok(Tagging { id, new_name: None });
        let Some(tag) = tag else { return known(0) };
        if let Some(id) = self.find(tag) {
            return known(id);
        }
        let new_name = Some(Name::new(tag)?);
        let room = (self.entries.ensure_room(1, "tags")).and(self.by_name.ensure_room(1, "tags"));
        let index = match room {
            Ok(()) => self.entries.len(),
            Err(full) => (self.entries.iter())
                .position(|entry| entry.handed_out_bytes.current == 0)
                .ok_or(full)?,
        };
        let id = index as TagId + 1;
        Ok(Tagging { id, new_name })
    }

    pub fn commit(&mut self, tagging: Tagging) {
        let Some(tag) = tagging.new_name else { return };
        let index = tagging.id - 1;
        if let Some(old) = self.by_name.iter().position(|&at| at == index) {
            self.by_name.remove_at(old);
        }
        let (Ok(place) | Err(place)) = self.position(tag.as_str());
        self.by_name.insert_at(place, index);
        let entry = TagStats {
            tag,
            handed_out_bytes: Counter::default(),
            blocks: Counter::default(),
        };
        match self.entries.get_mut(index as usize) {
            Some(unused) => *unused = entry,
            None => self.entries.insert_at(index as usize, entry),
        }
    }

    #[inline(never)]
    pub fn rise(&mut self, id: TagId, bytes: u64, blocks: u64) {
        let entry = &mut self.entries[id as usize - 1];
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
        let entry = &mut self.entries[id as usize - 1];
        entry.handed_out_bytes.current -= bytes;
        entry.blocks.current -= blocks;
    }

    pub fn reset_peaks(&mut self) {
        for entry in self.entries.iter_mut() {
            entry.handed_out_bytes.peak = entry.handed_out_bytes.current;
            entry.blocks.peak = entry.blocks.current;
        }
    }

    pub fn get(&self, id: TagId) -> Option<&TagStats> {
        self.entries.get(id.checked_sub(1)? as usize)
    }

    pub fn iter(&self) -> impl Iterator<Item = TagStats> {
        self.by_name.iter().map(|&at| self.entries[at as usize])
    }

    pub fn bytes(&self) -> usize {
        self.entries.bytes() + self.by_name.bytes()
    }
}
