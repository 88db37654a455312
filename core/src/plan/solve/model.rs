//! A problem in the form that the planner works on.
//!
//! M1. Time is renumbered to *sections*: the moments at which the set of live buffers is
//!     part of no larger one. Buffers share a moment exactly if they share a section.
//! M2. Every address is a multiple of the granule, so sizes are padded to it at no loss.
//! M3. Banks lie end to end in one space of addresses, the preferred ones lowest.

use crate::plan::{Buffer, Slot};
use alloc::{vec, vec::Vec};
use core::ops::Range;

/// Sections from `first` up to `end`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Span {
    pub first: u32,
    pub end: u32,
}

impl Span {
    pub fn new(sections: Range<usize>) -> Self {
        Self {
            first: sections.start as u32,
            end: sections.end as u32,
        }
    }

    pub fn sections(self) -> Range<usize> {
        self.first as usize..self.end as usize
    }

    pub fn len(self) -> usize {
        (self.end - self.first) as usize
    }

    pub fn meets(self, other: Self) -> bool {
        self.first < other.end && other.first < self.end
    }

    pub fn join(self, other: Self) -> Self {
        Self {
            first: self.first.min(other.first),
            end: self.end.max(other.end),
        }
    }
}

/// The bytes from `low` to `high` of a buffer, in use during `span`.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    pub span: Span,
    pub low: u64,
    pub high: u64,
}

/// A buffer that needs memory at some time.
pub(super) struct Item<'a> {
    pub buffer: &'a Buffer<'a>,
    pub id: u32,
    /// From its first piece to its last.
    pub span: Span,
    /// Padded.
    pub size: u64,
    pieces: Range<u32>,
}

pub(super) struct Model<'a> {
    pub buffers: &'a [Buffer<'a>],
    pub items: Vec<Item<'a>>,
    pieces: Vec<Piece>,
    /// A moment of each section.
    pub moments: Vec<i64>,
    /// The padded bytes in use in each section.
    pub loads: Vec<u64>,
    pub granule: u64,
}

impl<'a> Model<'a> {
    pub fn new(buffers: &'a [Buffer<'a>]) -> Self {
        let granule = granule_of(buffers);
        let (mut items, mut pieces, mut edges) = (Vec::new(), Vec::new(), Vec::new());
        for (id, buffer) in buffers.iter().enumerate() {
            let first = pieces.len() as u32;
            for stretch in buffer.stretches() {
                let piece = pieces.len() as u32;
                edges.extend([(stretch.time.start, true, piece), (stretch.time.end, false, piece)]);
                pieces.push(Piece {
                    span: Span::default(),
                    low: stretch.bytes.start,
                    high: stretch.bytes.end.next_multiple_of(granule),
                });
            }
            if pieces.len() as u32 > first {
                items.push(Item {
                    buffer,
                    id: id as u32,
                    span: Span::default(),
                    size: buffer.size.next_multiple_of(granule),
                    pieces: first..pieces.len() as u32,
                });
            }
        }
        edges.sort_unstable();
        let (mut moments, mut loads, mut load, mut last_start) = (Vec::new(), Vec::new(), 0, None);
        for (moment, starts, piece) in edges {
            let piece = &mut pieces[piece as usize];
            if starts {
                piece.span.first = loads.len() as u32;
                load += piece.high - piece.low;
                last_start = Some(moment);
                continue;
            }
            if let Some(moment) = last_start.take() {
                moments.push(moment);
                loads.push(load);
            }
            piece.span.end = loads.len() as u32;
            load -= piece.high - piece.low;
        }
        for item in &mut items {
            let (first, last) = (item.pieces.start as usize, item.pieces.end as usize - 1);
            item.span = pieces[first].span.join(pieces[last].span);
        }
        Self {
            buffers,
            items,
            pieces,
            moments,
            loads,
            granule,
        }
    }

    pub fn pieces(&self, item: &Item<'_>) -> &[Piece] {
        &self.pieces[item.pieces.start as usize..item.pieces.end as usize]
    }

    /// The indices of the `wanted` items by first section, the longest and largest first; and
    /// where among them each section's begin.
    pub fn by_start(&self, wanted: impl Fn(&Item<'_>) -> bool) -> (Vec<u32>, Vec<u32>) {
        let mut starts = vec![0; self.loads.len() + 1];
        let mut keyed = Vec::new();
        for (index, item) in self.items.iter().enumerate().filter(|(_, item)| wanted(item)) {
            starts[item.span.first as usize + 1] += 1;
            keyed.push((item.span.first, !item.span.end, !item.size, index as u32));
        }
        keyed.sort_unstable();
        for section in 1..starts.len() {
            starts[section] += starts[section - 1];
        }
        (keyed.iter().map(|key| key.3).collect(), starts)
    }

    /// A size that no plan is under, and the moment that shows it.
    pub fn peak(&self) -> (u64, i64) {
        let mut padding = vec![0u64; self.loads.len() + 1];
        let mut sections = self.loads.iter().zip(&self.moments);
        for item in &self.items {
            for (piece, stretch) in self.pieces(item).iter().zip(item.buffer.stretches()) {
                let (bytes, span) = (piece.high - stretch.bytes.end, piece.span.sections());
                padding[span.start] = padding[span.start].wrapping_add(bytes);
                padding[span.end] = padding[span.end].wrapping_sub(bytes);
            }
        }
        let mut padded = 0u64;
        let unpadded = padding.iter().zip(sections.clone()).map(|(change, (load, &moment))| {
            padded = padded.wrapping_add(*change);
            (load - padded, moment)
        });
        let unpadded = unpadded.max().unwrap_or_default();
        // Only the topmost buffer can do without its padding.
        let most = self.loads.iter().max();
        let Some((load, &moment)) = sections.find(|(load, _)| Some(*load) == most) else {
            return (0, 0);
        };
        let live = self.buffers.iter().flat_map(Buffer::stretches);
        let spared = (live.filter(|stretch| stretch.time.contains(&moment)))
            .map(|stretch| stretch.bytes.end.next_multiple_of(self.granule) - stretch.bytes.end);
        unpadded.max((load - spared.max().unwrap_or(0), moment))
    }

    /// The address after the highest byte of any item.
    pub fn top(&self, addresses: &[u64]) -> u64 {
        let ends = self.items.iter().zip(addresses);
        (ends.map(|(item, address)| address + item.buffer.size).max()).unwrap_or(0)
    }
}

/// The largest number that divides every offset of a plan without waste.
fn granule_of(buffers: &[Buffer<'_>]) -> u64 {
    let (mut aligns, mut extents) = (0, 0);
    for buffer in buffers {
        aligns = gcd(aligns, buffer.align);
        extents = gcd(gcd(extents, buffer.size), buffer.offset.unwrap_or(0));
        for gap in buffer.gaps {
            // The low edges of windows are not padded.
            if gap.kept_start > 0 {
                return 1;
            }
            extents = gcd(extents, gap.kept_end);
        }
    }
    let agrees = |buffer: &Buffer<'_>| extents % buffer.align == 0 || buffer.align % extents == 0;
    match extents > 0 && extents % aligns == 0 && buffers.iter().all(agrees) {
        true => extents,
        false => aligns.max(1),
    }
}

fn gcd(mut a: u64, mut b: u64) -> u64 {
    while a != 0 {
        (a, b) = (b % a, a);
    }
    b
}

/// The addresses of each bank.
pub(super) struct Space(pub Vec<Range<u64>>);

impl Space {
    pub fn single(capacity: u64) -> Self {
        Self(Vec::from([0..capacity; 1]))
    }

    pub fn end(&self) -> u64 {
        self.0.last().map_or(0, |bank| bank.end)
    }

    /// The lowest address from `from` on that a buffer may have.
    #[inline]
    pub fn lowest(&self, buffer: &Buffer<'_>, from: u64) -> Option<u64> {
        let mut banks = self.0.iter().enumerate();
        banks.find_map(|(index, bank)| {
            let from = from.saturating_sub(bank.start);
            let offset = buffer.lowest_offset(from, bank.end - bank.start)?;
            buffer.allows(index).then_some(bank.start + offset)
        })
    }

    /// Every buffer's slot, given the items' addresses. The rest go as low as they may.
    pub fn slots(&self, model: &Model<'_>, addresses: &[u64]) -> Vec<Slot> {
        let mut placed = model.items.iter().zip(addresses).peekable();
        let slot = |(id, buffer): (usize, &Buffer<'_>)| {
            let item = placed.next_if(|(item, _)| item.id as usize == id);
            let from = item.map_or(0, |(_, &address)| address);
            let in_bank = |(index, bank): (usize, &Range<u64>)| {
                let from = from.saturating_sub(bank.start);
                let offset = buffer.lowest_offset(from, bank.end - bank.start)?;
                buffer.allows(index).then(|| buffer.slot(index, offset))
            };
            let slot = self.0.iter().enumerate().find_map(in_bank);
            slot.expect("each buffer fits on its own")
        };
        model.buffers.iter().enumerate().map(slot).collect()
    }
}
