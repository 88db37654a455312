//! The ranges of a buffer that have contents. Below the device they are packed end to end.

use super::registry::Shelf;
use crate::MIB;
use std::ops::Range;
use std::sync::Arc;

/// A file is written and read in the same pieces, of at most this many bytes.
const PIECE_BYTES: u64 = 4 * MIB;

/// They rise, and none is empty.
#[derive(Clone, Default)]
pub(super) struct Extents(Arc<[Range<u64>]>);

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
        Self(ranges.into_iter().filter(|it| !it.is_empty()).collect())
    }
}

impl Extents {
    pub fn whole(len: u64) -> Self {
        std::iter::once(0..len).collect()
    }

    /// Their offsets in a copy on `shelf`.
    pub fn on(&self, shelf: Shelf) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().scan(0, move |packed, extent| {
            let start = std::mem::replace(packed, *packed + (extent.end - extent.start));
            Some(if shelf == Shelf::Device {
                extent.clone()
            } else {
                start..*packed
            })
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
