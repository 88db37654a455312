//! What lies around a live block, for a caller who could free some blocks and must choose which.

use super::Heap;
use super::node::{Node, Word, Zone};
use crate::{Block, Mark, RawBlock, Request, Storage};
use alloc::vec::Vec;
use core::ops::Range;

/// What a stretch of addresses holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plot {
    /// A block that is handed out, or set aside for a thread.
    Taken,
    /// Memory that is held, and free.
    Free,
    /// Nothing: it would need backing.
    Unbacked,
}

/// The surroundings of a block.
#[derive(Debug)]
pub struct Nearby {
    /// Adjacent stretches in order of address, the block among them.
    pub plots: Vec<(Range<u64>, Plot)>,
    /// The chunks or the segment that lie wholly in them. The backend could have one back if all in it were free.
    pub backing: Vec<Range<u64>>,
}

/// What the `stowmem` crate asks of a [`Heap`] to choose whom to evict.
pub trait Neighbours {
    /// All within `reach` bytes of `block`, in time that follows that. With `whole_backing` it
    /// covers the block's chunks too, or its segment if `reach` is 0. `None` if the block is not live here.
    fn nearby(&self, block: RawBlock, reach: u64, whole_backing: bool) -> Option<Nearby>;

    /// The bytes of chunks and segments that lie in one free block of `least` bytes or more.
    /// It looks only in the `most` newest of each size.
    fn idle_backing_bytes(&self, least: u64, most: usize) -> u64;

    /// The marks of the free blocks. It looks at no live one.
    fn free_marks(&self) -> impl Iterator<Item = Mark>;

    /// A request of no size for a block that is kept apart as this live one is.
    fn request_like(&self, block: &Block) -> Request<'static>;
}

/// Names a block that stays with its owner.
pub const fn handle_of(block: &Block) -> RawBlock {
    Block { ..*block }.into_raw()
}

impl<S: Storage> Heap<S> {
    /// The chunks that lie wholly in `span`.
    fn chunks_in(&self, span: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let chunks = self.mappings[self.mapping_from(span.start)..].iter();
        (chunks.map(|it| it.address..it.end()))
            .take_while(move |it| it.start < span.end && it.end <= span.end)
    }

    fn chunk_at(&self, address: u64) -> Option<Range<u64>> {
        let chunk = self.mappings[self.mapping_from(address + 1).checked_sub(1)?];
        (chunk.end() > address).then(|| chunk.address..chunk.end())
    }

    /// The segment from `first` to `last`, if they are all of one.
    fn segment_of(&self, first: &Node, last: &Node) -> Option<Range<u64>> {
        let is_whole =
            first.before == last.after && self.layout.node(last.after).word == Word::INERT;
        is_whole.then(|| first.address..last.end())
    }
}

impl<S: Storage> Neighbours for Heap<S> {
    fn nearby(&self, block: RawBlock, reach: u64, whole_backing: bool) -> Option<Nearby> {
        let block = Block::from_raw(block);
        let own = self.layout.node_of(&block).ok()?;
        let mut span = own.address.saturating_sub(reach)..own.end().saturating_add(reach);
        let ends = self.chunk_at(own.address).zip(self.chunk_at(own.end() - 1));
        match &ends {
            Some((first, last)) if whole_backing => {
                span = span.start.min(first.start)..span.end.max(last.end)
            }
            None if whole_backing && reach == 0 => span = 0..u64::MAX,
            _ => {}
        }
        let is_wanted = |node: &Node| node.word != Word::INERT && node.end() > span.start;
        let mut from = block.ticket.slot;
        while is_wanted(self.layout.node(self.layout.node(from).before)) {
            from = self.layout.node(from).before;
        }
        let row: Vec<_> = (self
            .layout
            .from(from)
            .take_while(|node| node.address < span.end))
        .collect();
        let (first, last) = (*row.first()?, *row.last()?);
        let backing = match ends {
            Some(_) => self.chunks_in(first.address..last.end()).collect(),
            None => self.segment_of(first, last).into_iter().collect(),
        };
        let plot = |node: &Node| match node.word {
            word if word.is_free() => (node.address..node.end(), Plot::Free),
            word if word.is_gap() => (node.address..node.end(), Plot::Unbacked),
            _ => (node.address..node.end(), Plot::Taken),
        };
        let plots = row.into_iter().map(plot).collect();
        Some(Nearby { plots, backing })
    }

    fn free_marks(&self) -> impl Iterator<Item = Mark> {
        (self.layout.vacant(0)).map(|id| self.layout.node(id).word.mark())
    }

    fn request_like(&self, block: &Block) -> Request<'static> {
        let request = Request::new(0);
        (self.layout.node_of(block)).map_or(request, |node| match node.word.zone() {
            Zone::LongLived => request.long_lived(),
            Zone::Own => self
                .layout
                .note_of(node)
                .map_or(request, |note| request.note(note)),
            _ => request,
        })
    }

    fn idle_backing_bytes(&self, least: u64, most: usize) -> u64 {
        let groups = self.layout.free_lists().iter().filter(|it| !it.is_empty());
        let holes = groups
            .flat_map(|it| self.layout.newest(it, least, most))
            .map(|id| self.layout.node(id));
        let backing = |hole: &Node| {
            let segment = self
                .segment_of(hole, hole)
                .filter(|_| self.chunk_at(hole.address).is_none());
            self.chunks_in(hole.address..hole.end()).chain(segment)
        };
        let idle = holes.filter(|hole| hole.word.is_free()).flat_map(backing);
        idle.map(|it| it.end - it.start).sum()
    }
}
