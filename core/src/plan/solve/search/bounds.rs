//! What follows from the choices made: how low each waiting buffer can still be.

use super::{Bounds, DeadEnd, Search};
use crate::plan::solve::problem::Span;

/// What one dead end adds to a section's failures.
pub(super) const FAILURE: u64 = 16;

impl Search<'_> {
    /// The lowest address from `from` on that is under the ceiling and clear of fixed buffers.
    #[inline]
    pub(super) fn lowest(&mut self, id: u32, from: u64) -> Result<u64, DeadEnd> {
        let (problem, buffer) = (self.problem, self.problem.buffer(id));
        let mut address = problem.lowest(id, from).ok_or(DeadEnd)?;
        self.steps += self.obstacles.len();
        for &(theirs, other) in &self.obstacles {
            if problem.span(id).meets(problem.span(other))
                && other != id
                && let Some((_, next)) = buffer.clash(address, problem.buffer(other), theirs)
            {
                address = problem.lowest(id, next).ok_or(DeadEnd)?;
            }
        }
        match address + buffer.size <= self.ceiling {
            true => Ok(address),
            false => Err(DeadEnd),
        }
    }

    fn raise_low(&mut self, id: u32, from: u64) -> Result<(), DeadEnd> {
        let old = self.bounds[id as usize];
        if from > old.low {
            self.bounds[id as usize].low = self.lowest(id, from)?;
            self.trail.push((id, old));
        }
        Ok(())
    }

    /// Keeps S1 and S2 for a buffer that has just been placed.
    pub(super) fn lay_others_on(&mut self, id: u32) -> Result<(), DeadEnd> {
        let problem = self.problem;
        for piece in problem.pieces(id) {
            let top = self.bounds[id as usize].rest + piece.end;
            self.steps += self.group.len();
            for index in self.group.clone() {
                let other = self.waiting[index];
                let old = self.bounds[other as usize];
                if piece.span.meets(problem.span(other))
                    && old.rest < top
                    && (problem.pieces(other).iter()).any(|it| it.span.meets(piece.span))
                {
                    let rest = self.lowest(other, top)?;
                    let low = old.low.max(rest);
                    self.bounds[other as usize] = Bounds { rest, low };
                    self.trail.push((other, old));
                    self.steps += 10;
                }
            }
        }
        Ok(())
    }

    /// Takes the other branch of a choice, for the buffer and for those just like it.
    pub(super) fn hold_up(&mut self, id: u32) -> Result<(), DeadEnd> {
        let problem = self.problem;
        let kind = |id| {
            let it = problem.buffer(id);
            (it.size, it.align, it.offset, it.banks, problem.pieces(id))
        };
        let above = self.bounds[id as usize].rest + 1;
        for index in self.group.clone() {
            let other = self.waiting[index];
            if problem.span(other) == problem.span(id) && kind(other) == kind(id) {
                self.raise_low(other, above)?;
            }
        }
        Ok(())
    }

    /// Sorts the group, works out the room and floor of its sections, and gives their span.
    pub(super) fn measure(&mut self) -> Result<Span, DeadEnd> {
        self.sort();
        let changes = self.trail.len();
        self.find_supports();
        self.lift_onto_supports()?;
        if self.trail.len() > changes {
            self.sort();
        }
        let spans = self.members().iter().map(|&id| self.problem.span(id));
        let (from, to) = spans.fold((u32::MAX, 0), |(from, to), span| {
            (span.from.min(from), span.to.max(to))
        });
        let span = Span { from, to };
        self.steps += 4 * span.len() as usize;
        let ceiling = self.ceiling.next_multiple_of(self.problem.granule);
        self.room[span.sections()].fill(ceiling);
        self.stack_from_the_top()?;
        Ok(span)
    }

    fn sort(&mut self) {
        let bounds = &self.bounds;
        self.waiting[self.group.clone()].sort_by_key(|&id| bounds[id as usize].low);
    }

    /// For each held-up buffer, the lowest top that it could lie on, of those that aren't.
    fn find_supports(&mut self) {
        let (problem, members) = (self.problem, &self.waiting[self.group.clone()]);
        self.supports.clear();
        for &id in members {
            let own = self.bounds[id as usize];
            if !own.is_held_up() {
                continue;
            }
            let (span, mut support) = (problem.span(id), u64::MAX);
            for &other in members {
                let bounds = self.bounds[other as usize];
                if bounds.low >= support || support <= own.low {
                    break;
                }
                self.steps += 3;
                if span.meets(problem.span(other)) && !bounds.is_held_up() {
                    support = support.min(bounds.low + self.thickness[other as usize]);
                }
            }
            self.supports.push((support, id));
        }
    }

    /// Raises the held-up buffers, the lowest first, since they can also lie on one another.
    fn lift_onto_supports(&mut self) -> Result<(), DeadEnd> {
        let problem = self.problem;
        self.steps += 2 * self.supports.len().pow(2);
        while let Some(index) = (0..self.supports.len()).min_by_key(|&at| self.supports[at]) {
            let (support, id) = self.supports.swap_remove(index);
            if support == u64::MAX {
                return Err(DeadEnd);
            }
            self.raise_low(id, support)?;
            let top = self.bounds[id as usize].low + self.thickness[id as usize];
            for (support, other) in &mut self.supports {
                if problem.span(id).meets(problem.span(*other)) {
                    *support = top.min(*support);
                }
            }
        }
        Ok(())
    }

    /// In each section, the buffers that can't go below an address must fit above it.
    fn stack_from_the_top(&mut self) -> Result<(), DeadEnd> {
        // Every figure is under 2^63, so the top bit is a sign. In that form the loop vectorises.
        let is_negative = |figure: u64| figure.cast_signed() < 0;
        for &id in self.waiting[self.group.clone()].iter().rev() {
            let low = self.bounds[id as usize].low;
            for piece in self.problem.pieces(id) {
                let room = &mut self.room[piece.span.sections()];
                self.steps += room.len();
                let mut signs = 0;
                for (room, floor) in room.iter_mut().zip(&mut self.floors[piece.span.sections()]) {
                    *room = room.wrapping_sub(piece.end);
                    *floor = low;
                    signs |= room.wrapping_sub(low);
                }
                if is_negative(signs) {
                    let failures = &mut self.failures[piece.span.sections()];
                    for (room, failures) in room.iter().zip(failures) {
                        *failures += FAILURE * u64::from(is_negative(room.wrapping_sub(low)));
                    }
                    return Err(DeadEnd);
                }
            }
        }
        Ok(())
    }
}
