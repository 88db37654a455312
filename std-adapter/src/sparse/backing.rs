//! The chunks behind one reservation of addresses. Small buffers that keep their address may share one.

use super::Ranges;
use crate::device::record;
use crate::pool::{AddressRange, Chunks, Session};
use crate::record::Action;
use crate::timeline::Fence;
use crate::{Budget, Error, Request, Reservation, Stream};
use std::ops::Range;
use std::sync::Arc;

/// Ranges are offsets in the reservation.
pub(super) struct Backing {
    space: Arc<AddressRange>,
    chunk_bytes: u64,
    /// Those that are being backed too.
    pub backed: Ranges,
    /// The same, widened to whole chunks.
    needed: Ranges,
    /// For those. `None` until a budget has been charged.
    charge: Option<Reservation>,
    chunks: Chunks,
    /// The work on all the ranges that were let go, whoever's they were: at most one for each stream.
    past_work: Vec<Fence>,
}

impl Backing {
    pub fn new(space: Arc<AddressRange>, chunk_bytes: u64) -> Self {
        Self {
            space,
            needed: Ranges::default(),
            charge: None,
            chunk_bytes,
            backed: Ranges::default(),
            chunks: Chunks::new(),
            past_work: Vec::new(),
        }
    }

    /// The same ranges at the same addresses, with no memory behind them.
    pub fn hollow(&self) -> Self {
        Self {
            backed: self.backed.clone(),
            ..Self::new(self.space.clone(), self.chunk_bytes)
        }
    }

    pub fn held_bytes(&self) -> u64 {
        // Only the last chunk can be short.
        self.chunks.last_key_value().map_or(0, |(_, last)| {
            (self.chunks.len() as u64 - 1) * self.chunk_bytes + last.chunk().size
        })
    }

    /// The offsets of the chunk that starts at `offset`.
    fn chunk_at(&self, offset: u64) -> Range<u64> {
        offset..offset.saturating_add(self.chunk_bytes).min(self.space.size)
    }

    /// `range`, which is not empty, widened to whole chunks.
    fn widen(&self, range: &Range<u64>) -> Range<u64> {
        let floor = |offset: u64| offset - offset % self.chunk_bytes;
        floor(range.start)..self.chunk_at(floor(range.end - 1)).end
    }

    /// The rows of chunks that `gaps`, which rise, touch and it lacks. It takes no time over those that it lacks.
    fn vacancies(&self, gaps: &[Range<u64>]) -> Ranges {
        let mut vacant = Ranges::default();
        for wide in gaps.iter().map(|gap| self.widen(gap)) {
            vacant.insert(wide.clone());
            (self.chunks.range(wide))
                .for_each(|(&offset, _)| vacant.remove(&self.chunk_at(offset)));
        }
        vacant
    }

    pub fn lacking_bytes(&self, gaps: &[Range<u64>]) -> u64 {
        self.vacancies(gaps).bytes
    }

    /// Counts `gaps` as backed, unless `budget` refuses the chunks that no other range needs.
    pub fn mark_backed(
        &mut self,
        gaps: &[Range<u64>],
        budget: Option<&Budget>,
    ) -> Result<(), Error> {
        let mut more = Ranges::default();
        for wide in gaps.iter().map(|gap| self.widen(gap)) {
            self.needed.set.gaps(&wide).for_each(|it| more.insert(it));
        }
        if let Some(budget) = budget.filter(|_| more.bytes > 0) {
            let mut charge = budget.try_reserve(more.bytes)?;
            let merged = self.charge.take().map_or(Ok(()), |it| charge.merge(it));
            debug_assert!(merged.is_ok(), "all its buffers have one budget");
            self.charge = Some(charge);
        }
        more.set.into_iter().for_each(|it| self.needed.insert(it));
        gaps.iter().for_each(|gap| self.backed.insert(gap.clone()));
        Ok(())
    }

    /// Takes `range`, which is not empty, out of the backed ones, and refunds the chunks that no other needs.
    fn mark_unbacked(&mut self, range: &Range<u64>) {
        self.backed.remove(range);
        let wide = self.widen(range);
        self.needed.remove(&wide);
        for end in [range.start, range.end - 1].map(|at| self.widen(&(at..at + 1))) {
            if self.backed.set.overlaps(&end) {
                self.needed.insert(end);
            }
        }
        if let Some(charge) = &mut self.charge {
            drop(charge.split(charge.bytes() - self.needed.bytes));
        }
    }

    /// Gets the chunks that `gaps` lack. If it fails, it may have taken released ones back.
    pub fn hold(
        &mut self,
        pool: &mut Session<'_>,
        stream: &Stream,
        request: &Request<'_>,
        gaps: &[Range<u64>],
    ) -> Result<(), Error> {
        let (vacant, mut revived) = (self.vacancies(gaps), Chunks::new());
        let outcome =
            (vacant.set.iter()).try_for_each(|row| pool.revive(&self.space, row, &mut revived));
        self.adopt(revived, stream, request);
        outcome?;
        let vacant = self.vacancies(gaps);
        let starts = |row: &Range<u64>| {
            let end = row.end;
            std::iter::successors(Some(row.start), |at| Some(self.chunk_at(*at).end))
                .take_while(move |&at| at < end)
        };
        let places = vacant
            .set
            .iter()
            .flat_map(starts)
            .map(|at| self.chunk_at(at));
        let new = pool.back(&self.space, vacant.bytes, places, request.block)?;
        self.adopt(new, stream, request);
        Ok(())
    }

    fn adopt(&mut self, chunks: Chunks, stream: &Stream, request: &Request<'_>) {
        self.record(Action::Allocate, &chunks, stream, request);
        self.chunks.extend(chunks);
    }

    /// In a recording, each chunk is a block.
    fn record(&self, action: Action, chunks: &Chunks, stream: &Stream, request: &Request<'_>) {
        for (offset, lent) in chunks {
            let (address, tag) = (self.space.address + offset, request.block.tag_name());
            record(stream, action, address, lent.chunk().size, tag);
        }
    }

    /// Takes `range` out of the backed ones, and lists the chunks that no other needs
    /// as released after `work`. Says whether there were any.
    pub fn let_go(
        &mut self,
        range: &Range<u64>,
        work: Vec<Fence>,
        stream: &Stream,
        request: &Request<'_>,
    ) -> bool {
        if range.is_empty() {
            return false;
        }
        let is_covered =
            |old: &Fence| old.has_finished() || work.iter().any(|new| new.is_on(&old.timeline));
        self.past_work.retain(|old| !is_covered(old));
        self.past_work.extend(work);
        self.mark_unbacked(range);
        let offsets: Vec<u64> = (self.chunks.range(self.widen(range)))
            .map(|(&offset, _)| offset)
            .filter(|&offset| !self.backed.set.overlaps(&self.chunk_at(offset)))
            .collect();
        if offsets.is_empty() {
            return false;
        }
        let unneeded = (offsets
            .iter()
            .filter_map(|offset| self.chunks.remove_entry(offset)))
        .collect();
        self.record(Action::Free, &unneeded, stream, request);
        (stream.pool()).release_chunks(&self.space, unneeded, &self.past_work);
        true
    }
}
