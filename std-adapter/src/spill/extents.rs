//! The ranges of a buffer that have contents. Below the device they are packed end to end.

use super::registry::Shelf;
use crate::MIB;
use crate::sparse::Ranges;
use std::ops::Range;
use std::sync::Arc;

/// A file is written and read in the same pieces, of at most this many bytes.
const PIECE_BYTES: u64 = 4 * MIB;

/// They rise, and none is empty.
#[derive(Clone, Default)]
pub(super) struct Extents(Arc<[Piece]>);

/// A part of the contents.
#[derive(Clone)]
pub(super) struct Piece {
    /// Its offsets in memory.
    pub range: Range<u64>,
    /// Its offset in a packed copy.
    pub packed: u64,
}

impl Piece {
    /// Its offsets at the start of a staging buffer.
    pub fn front(&self) -> Range<u64> {
        0..self.range.end - self.range.start
    }
}

impl FromIterator<Range<u64>> for Extents {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let ranges = ranges.into_iter().filter(|it| !it.is_empty());
        let extents = ranges.scan(0, |next, range| {
            let packed = std::mem::replace(next, *next + (range.end - range.start));
            Some(Piece { range, packed })
        });
        Self(extents.collect())
    }
}

impl Extents {
    /// The pieces that share a byte with `wanted`, at their old places in a packed copy.
    pub fn overlapping(&self, wanted: &Ranges) -> Self {
        let pieces = self.pieces(Shelf::Device).into_iter();
        Self(pieces.filter(|it| wanted.set.overlaps(&it.range)).collect())
    }

    pub fn whole(len: u64) -> Self {
        std::iter::once(0..len).collect()
    }

    /// Their offsets in a copy on `shelf`.
    pub fn on(&self, shelf: Shelf) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().map(move |it| match shelf {
            Shelf::Device => it.range.clone(),
            _ => it.packed..it.packed + it.front().end,
        })
    }

    /// The pieces of a copy on `shelf`.
    pub fn pieces(&self, shelf: Shelf) -> Vec<Piece> {
        let cut = |(extent, packed): (Range<u64>, Range<u64>)| {
            (extent.clone().step_by(PIECE_BYTES as usize)).map(move |start| Piece {
                range: start..extent.end.min(start + PIECE_BYTES),
                packed: packed.start + (start - extent.start),
            })
        };
        self.on(shelf)
            .zip(self.on(Shelf::File))
            .flat_map(cut)
            .collect()
    }
}
