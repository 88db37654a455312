//! A problem in the form that the algorithms share.
//!
//! Time is cut into *sections*, one for each set of live buffers that no other set contains.
//! The banks lie end to end in one range of *addresses*, so that lower always means preferred.

use crate::plan::{Buffer, PlanError, Slot};
use alloc::{collections::BTreeMap, vec, vec::Vec};
use core::ops::Range;

/// A run of sections.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Span {
    pub from: u32,
    pub to: u32,
}

impl Span {
    #[inline]
    pub fn sections(self) -> Range<usize> {
        self.from as usize..self.to as usize
    }

    #[inline]
    pub fn len(self) -> u32 {
        self.to - self.from
    }

    #[inline]
    pub fn meets(self, other: Self) -> bool {
        (self.from < other.to) & (other.from < self.to)
    }
}

/// The bytes of a buffer, from its start, that others can't have during a span.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Piece {
    pub span: Span,
    pub start: u64,
    pub end: u64,
}

struct Bank {
    base: u64,
    bytes: u64,
}

pub(super) struct Problem<'a> {
    pub buffers: &'a [Buffer<'a>],
    /// The last is as large as can be of use, so that a plan can overflow it.
    banks: Vec<Bank>,
    /// The address at which the last bank really ends.
    pub ceiling: u64,
    pieces: Vec<Piece>,
    /// Where each buffer's pieces begin, and where the last one's end.
    first_pieces: Vec<u32>,
    /// From each buffer's first piece to its last; empty if it has none.
    pub spans: Vec<Span>,
    /// A moment in each section.
    pub moments: Vec<i64>,
    /// The bytes of the pieces in each section.
    pub loads: Vec<u64>,
    /// Every address is a multiple of this, so pieces are rounded up to it.
    pub granule: u64,
    /// Whether every piece begins at its buffer's first byte.
    pub is_grounded: bool,
}

impl<'a> Problem<'a> {
    /// `ample` is what validation gave for these buffers, or for more.
    pub fn new(buffers: &'a [Buffer<'a>], capacities: &[u64], ample: u64) -> Self {
        let stretches = || buffers.iter().flat_map(Buffer::stretches);
        let is_grounded = stretches().all(|it| it.bytes.start == 0);
        let aligns = buffers.iter().map(|buffer| buffer.align);
        let granule = if is_grounded { gcd(aligns) } else { 1 };
        let mut next_base = 0;
        let bank = |&capacity: &u64| {
            let (base, bytes) = (next_base, capacity.min(ample));
            next_base += bytes.next_multiple_of(granule);
            Bank { base, bytes }
        };
        let mut banks: Vec<_> = capacities.iter().map(bank).collect();
        let last = banks.last_mut().expect("there is a bank");
        let ceiling = last.base + core::mem::replace(&mut last.bytes, ample);
        let moments = fullest_moments(stretches().map(|it| it.time));
        let mut problem = Self {
            buffers,
            banks,
            ceiling,
            pieces: Vec::with_capacity(buffers.len()),
            first_pieces: vec![0],
            spans: Vec::with_capacity(buffers.len()),
            loads: Vec::new(),
            moments,
            granule,
            is_grounded,
        };
        buffers.iter().for_each(|buffer| problem.add(buffer));
        problem.loads = problem.sum_loads();
        problem
    }

    fn add(&mut self, buffer: &Buffer<'_>) {
        let section = |time| self.moments.partition_point(|&moment| moment < time) as u32;
        let first = self.pieces.len();
        self.pieces.extend(buffer.stretches().map(|it| Piece {
            span: Span {
                from: section(it.time.start),
                to: section(it.time.end),
            },
            start: it.bytes.start,
            end: it.bytes.end.next_multiple_of(self.granule),
        }));
        let pieces = &self.pieces[first..];
        self.spans.push(Span {
            from: pieces.first().map_or(0, |piece| piece.span.from),
            to: pieces.last().map_or(0, |piece| piece.span.to),
        });
        self.first_pieces.push(self.pieces.len() as u32);
    }

    fn sum_loads(&self) -> Vec<u64> {
        let mut loads = vec![0u64; self.moments.len() + 1];
        for piece in &self.pieces {
            let (Range { start, end }, bytes) = (piece.span.sections(), piece.end - piece.start);
            loads[start] = loads[start].wrapping_add(bytes);
            loads[end] = loads[end].wrapping_sub(bytes);
        }
        loads.pop();
        for section in 1..loads.len() {
            loads[section] = loads[section].wrapping_add(loads[section - 1]);
        }
        loads
    }

    pub fn ids(&self) -> Range<u32> {
        0..self.buffers.len() as u32
    }

    #[inline]
    pub fn buffer(&self, id: u32) -> &'a Buffer<'a> {
        &self.buffers[id as usize]
    }

    #[inline]
    pub fn span(&self, id: u32) -> Span {
        self.spans[id as usize]
    }

    #[inline]
    pub fn pieces(&self, id: u32) -> &[Piece] {
        let id = id as usize;
        &self.pieces[self.first_pieces[id] as usize..self.first_pieces[id + 1] as usize]
    }

    pub fn bank_count(&self) -> usize {
        self.banks.len()
    }

    /// The lowest address from `from` on that a buffer may have, were it alone.
    #[inline]
    pub fn lowest(&self, id: u32, from: u64) -> Option<u64> {
        let buffer = self.buffer(id);
        self.banks.iter().enumerate().find_map(|(index, bank)| {
            let offset = buffer.lowest_offset(from.saturating_sub(bank.base), bank.bytes)?;
            buffer.allows(index).then_some(bank.base + offset)
        })
    }

    /// The address after each buffer.
    pub fn ends(&self, addresses: &[u64]) -> impl Iterator<Item = u64> {
        (addresses.iter().zip(self.buffers)).map(|(address, buffer)| address + buffer.size)
    }

    /// The address after the highest buffer.
    pub fn height(&self, addresses: &[u64]) -> u64 {
        self.ends(addresses).max().unwrap_or(0)
    }

    /// The height of a plan in which no buffer can drop is a multiple of this.
    pub fn unit(&self) -> u64 {
        let own = self.buffers.iter().flat_map(|buffer| {
            let align = if buffer.align == 1 { 0 } else { buffer.align };
            [buffer.size, buffer.offset.unwrap_or(0), align]
        });
        let edges = self.pieces.iter().flat_map(|it| [it.start, it.end]);
        gcd(own
            .chain(edges)
            .chain(self.banks.iter().map(|bank| bank.base)))
    }

    /// Two buffers that can each be in only one place, and are in each other's way.
    pub fn fixed_clash(&self) -> Option<PlanError> {
        self.clash(|id| self.buffer(id).only_place(self.banks.len()))
    }

    /// Two buffers that are in each other's way, of those that `place` gives a bank and an offset.
    pub fn clash(&self, place: impl Fn(u32) -> Option<(usize, u64)>) -> Option<PlanError> {
        let mut pieces = Vec::new();
        for id in self.ids() {
            if let Some((bank, offset)) = place(id) {
                let placed = |it: &Piece| (it.span, bank, offset + it.start, offset + it.end, id);
                pieces.extend(self.pieces(id).iter().map(placed));
            }
        }
        pieces.sort_unstable();
        // The pieces here never overlap: one that has ended is removed once it is in the way.
        let mut latest = BTreeMap::<(usize, u64), (u64, u32, u32)>::new();
        for (span, bank, start, end, id) in pieces {
            while let Some((&key, &(other_end, to, other))) =
                latest.range((bank, 0)..(bank, end)).next_back()
                && other_end > start
            {
                if to > span.from {
                    return Some(PlanError::Clash {
                        buffer: id.max(other) as usize,
                        earlier: id.min(other) as usize,
                        moment: self.moments[span.from as usize],
                    });
                }
                latest.remove(&key);
            }
            latest.insert((bank, start), (end, span.to, id));
        }
        None
    }

    /// Turns addresses that came from [`Problem::lowest`] into slots.
    pub fn slots(&self, addresses: &[u64]) -> Vec<Slot> {
        let slot = |(&address, buffer): (&u64, &Buffer<'_>)| {
            // An empty buffer can be at the end of one bank and the start of the next.
            let slot = self.banks.iter().enumerate().find_map(|(index, bank)| {
                let offset = address.checked_sub(bank.base)?;
                let fits = buffer.lowest_offset(offset, bank.bytes) == Some(offset);
                (fits && buffer.allows(index)).then(|| buffer.slot(index, offset))
            });
            slot.expect("an address is in a bank")
        };
        addresses.iter().zip(self.buffers).map(slot).collect()
    }

    /// The first of the sections with the most load.
    pub fn fullest_section(&self) -> Option<usize> {
        (0..self.loads.len()).rev().max_by_key(|&at| self.loads[at])
    }

    /// A size that no plan's arenas go under, in all.
    pub fn lower_bound(&self) -> u64 {
        let ends = (self.buffers.iter()).map(|it| it.offset.unwrap_or(0) + it.size);
        let stacked = self.fullest_section().map_or(0, |section| {
            let (mut live, mut most_padding) = (0, 0);
            for buffer in self.buffers {
                let bytes = buffer.bytes_at(self.moments[section]);
                live += bytes;
                most_padding = most_padding.max(bytes.next_multiple_of(self.granule) - bytes);
            }
            // The highest buffer of each bank needs no padding.
            let spared = most_padding * self.banks.len() as u64;
            self.loads[section].saturating_sub(spared).max(live)
        });
        ends.fold(stacked, u64::max)
    }
}

/// The starts after which something ends before anything else starts.
fn fullest_moments(times: impl Iterator<Item = Range<i64>>) -> Vec<i64> {
    let (mut starts, mut ends): (Vec<_>, Vec<_>) = times.map(|it| (it.start, it.end)).unzip();
    starts.sort_unstable();
    ends.sort_unstable();
    let (mut moments, mut started) = (Vec::new(), 0);
    for end in ends {
        let newly = starts[started..].iter().take_while(|&&it| it < end).count();
        if newly > 0 {
            started += newly;
            moments.push(starts[started - 1]);
        }
    }
    moments
}

/// The greatest common divisor, and at least 1.
fn gcd(numbers: impl Iterator<Item = u64>) -> u64 {
    let of_two = |mut a: u64, mut b: u64| {
        while a != 0 {
            (a, b) = (b % a, a);
        }
        b
    };
    numbers.fold(0, of_two).max(1)
}
