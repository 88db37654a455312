//! Which buffer to place next. It is named by its rank in the measured group.

use super::{DeadEnd, Search, bounds::FAILURE};
use crate::plan::solve::{
    effort::Dice,
    problem::{Problem, Span},
};
use alloc::vec::Vec;

/// What is drawn anew at each restart. No one setting suits every problem.
#[derive(Default)]
pub(super) struct Preferences {
    /// How much each buffer is wanted low.
    appeal: Vec<u64>,
    /// The failures that every section is taken to have had. With more, real ones count for less.
    presumed_failures: u64,
}

impl Preferences {
    pub fn draw(&mut self, problem: &Problem<'_>, dice: &mut Dice) {
        self.presumed_failures = FAILURE << (2 * dice.below(4));
        let (measure, noise) = (dice.below(5), 8 << dice.below(4));
        self.appeal.clear();
        self.appeal.extend(problem.ids().map(|id| {
            let buffer = problem.buffer(id);
            let length = u64::from(problem.span(id).len());
            let lifetime = buffer.upper.abs_diff(buffer.lower);
            let appeal = match measure {
                0 => buffer.size,
                1 => length,
                2 => lifetime,
                3 => length.saturating_mul(buffer.size),
                _ => lifetime.saturating_mul(buffer.size),
            };
            appeal.saturating_mul(64 + dice.below(noise))
        }));
    }
}

impl Search<'_> {
    /// A buffer that can go under all the others at no loss: on level ground it spans them all,
    /// so in any plan it can swap places with everything below it.
    pub(super) fn foundation(&self, span: Span) -> Option<usize> {
        let (problem, members) = (self.problem, self.members());
        let level = self.bounds[*members.last()? as usize].low;
        let moves_freely = |&id: &u32| {
            let buffer = problem.buffer(id);
            self.bounds[id as usize].rest == level
                && buffer.offset.is_none()
                && buffer.gaps.is_empty()
        };
        if problem.bank_count() > 1 || !members.iter().all(moves_freely) {
            return None;
        }
        let aligns = members.iter().map(|&id| problem.buffer(id).align);
        let align = aligns.clone().max()?;
        let rank = (members.iter())
            .position(|&id| problem.span(id) == span && problem.buffer(id).size % align == 0)?;
        aligns.into_iter().all(|it| align % it == 0).then_some(rank)
    }

    /// Of the lowest buffers in the section that is likeliest to fail, the most wanted.
    pub(super) fn choose(&mut self, span: Span) -> Result<usize, DeadEnd> {
        if self.members().iter().any(|&id| self.could_drop(id)) {
            return Err(DeadEnd);
        }
        // A held-up buffer is above one that isn't, so all of these can be placed.
        let level = self.bounds[self.members()[0] as usize].low;
        let lowest = (self.members()).partition_point(|&id| self.bounds[id as usize].low == level);
        let section = self.likeliest_to_fail(span, lowest, level);
        let ranks = (0..lowest).rev();
        let is_there = |id| self.problem.span(id).sections().contains(&section);
        let there = ranks.filter(|&rank| is_there(self.members()[rank]));
        let appeal = |id: u32| {
            let snugness = 1 + 4 * self.snugness(id, span, level);
            self.preferences.appeal[id as usize].saturating_mul(snugness)
        };
        there
            .max_by_key(|&rank| appeal(self.members()[rank]))
            .ok_or(DeadEnd)
    }

    /// Whether a buffer is held up over a hole that it fits, and that nothing else can reach.
    fn could_drop(&self, id: u32) -> bool {
        let bounds = self.bounds[id as usize];
        bounds.is_held_up()
            && self.problem.pieces(id).iter().all(|piece| {
                let floors = &self.floors[piece.span.sections()];
                floors.iter().all(|&floor| floor >= bounds.rest + piece.end)
            })
    }

    /// The section with the fewest ways to go on for each past failure, and then the least slack.
    fn likeliest_to_fail(&mut self, span: Span, lowest: usize, level: u64) -> usize {
        self.tally[span.from as usize..=span.to as usize].fill(0);
        for &id in &self.waiting[self.group.start..][..lowest] {
            self.tally[self.problem.span(id).from as usize] += 1;
            self.tally[self.problem.span(id).to as usize] -= 1;
        }
        let (mut candidates, mut best) = (0, None::<(u64, u64, u64, usize)>);
        for section in span.sections() {
            candidates += self.tally[section];
            if candidates == 0 {
                continue;
            }
            let slack = self.room[section].saturating_sub(level);
            let ways = candidates as u64 + u64::from(slack > 0);
            let failures = self.failures[section] + self.preferences.presumed_failures;
            if best.is_none_or(|(best_ways, best_failures, best_slack, _)| {
                let times = u64::saturating_mul;
                (times(ways, best_failures), slack) < (times(best_ways, failures), best_slack)
            }) {
                best = Some((ways, failures, slack, section));
            }
        }
        best.map_or(0, |(.., section)| section)
    }

    /// Counts 1 for each side on which a buffer at `level` would touch a wall, or 2 if the
    /// wall would end level with its top.
    fn snugness(&self, id: u32, group: Span, level: u64) -> u64 {
        let (span, top) = (self.problem.span(id), level + self.thickness[id as usize]);
        let side = |section: u32| match (group.from..group.to).contains(&section) {
            true if self.floors[section as usize] == top => 2,
            true => u64::from(self.floors[section as usize] > level),
            false => 1,
        };
        side(span.from.wrapping_sub(1)) + side(span.to)
    }
}
