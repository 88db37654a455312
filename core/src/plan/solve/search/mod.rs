//! A complete search, from the bottom up.
//!
//! If any plan fits, so does one in which no buffer can drop lower. The search builds only
//! those: one of the lowest buffers is either placed where it rests, or is *held up*, and
//! must then lie on a buffer that isn't placed yet. It restarts often, with other preferences.
//!
//! S1. Every waiting buffer ends up above all the placed ones that it meets.
//! S2. `rest` is a buffer's lowest address above those, and `low` the least that it can still
//!     get. It is held up if `low` is higher.
//! S3. A *group* is a run of `waiting`. It meets no waiting buffer outside it.

mod bounds;
mod choice;
mod refuted;

use super::{
    effort::{Dice, Effort, Stop},
    problem::{Problem, Span},
};
use alloc::{vec, vec::Vec};
use choice::Preferences;
use core::ops::Range;
use refuted::{Fingerprint, Refuted};

/// The dead ends between restarts are this, times the terms of Luby's sequence.
const PATIENCE: u64 = 50;
/// The search restarts rather than remember more changes than this, which take 48 MiB.
const LONGEST_TRAIL: usize = 2 << 20;

/// How a turn of searching ended.
pub(super) enum Outcome {
    Found(Vec<u64>),
    /// Nothing fits. That is a proof only of a grounded problem.
    Exhausted,
    Paused,
}

/// No plan lies down this branch.
struct DeadEnd;

#[derive(Clone, Copy, Default)]
struct Bounds {
    rest: u64,
    low: u64,
}

impl Bounds {
    fn is_held_up(self) -> bool {
        self.low > self.rest
    }
}

enum Frame {
    /// A buffer was placed; holding it up is yet to be tried.
    Choice {
        id: u32,
        group: Range<usize>,
        trail: usize,
    },
    /// The search of this group began here.
    Entered(Fingerprint),
    /// This group comes next, once the one in hand is placed.
    Later(Range<usize>),
}

pub(super) struct Search<'p> {
    problem: &'p Problem<'p>,
    /// No buffer may end above this.
    pub ceiling: u64,
    bounds: Vec<Bounds>,
    /// The least bytes of each buffer that another must clear to lie on it.
    thickness: Vec<u64>,
    /// The buffers that have only one place, by its address.
    obstacles: Vec<(u64, u32)>,
    waiting: Vec<u32>,
    /// The group in hand.
    group: Range<usize>,
    /// What `bounds` was before each change.
    trail: Vec<(u32, Bounds)>,
    frames: Vec<Frame>,
    /// For each section, the bytes under the ceiling that waiting buffers leave.
    room: Vec<u64>,
    /// For each section, the least `low` of the buffers that wait there.
    floors: Vec<u64>,
    /// For each section, how often it was overfull, with the past fading.
    failures: Vec<u64>,
    refuted: Refuted,
    preferences: Preferences,
    restarts: u64,
    dead_ends_left: u64,
    /// Those not yet charged.
    steps: usize,
    /// Scratch: a count for each section, and the held-up buffers' supports.
    tally: Vec<i32>,
    supports: Vec<(u64, u32)>,
}

impl<'p> Search<'p> {
    /// A search that has no ceiling yet: see [`Search::aim`].
    pub fn new(problem: &'p Problem<'p>) -> Self {
        let (count, sections) = (problem.buffers.len(), problem.moments.len());
        let thickness = |id| problem.pieces(id).iter().map(|piece| piece.end).min();
        let is_live = |&id: &u32| problem.span(id).len() > 0;
        let is_fixed = |&id: &u32| {
            problem
                .buffer(id)
                .only_place(problem.bank_count())
                .is_some()
        };
        let placed = |id| Some((problem.lowest(id, 0)?, id));
        let mut obstacles: Vec<_> = problem.ids().filter(is_fixed).filter_map(placed).collect();
        obstacles.sort_unstable();
        Self {
            problem,
            obstacles,
            ceiling: 0,
            bounds: vec![Bounds::default(); count],
            thickness: problem.ids().map(|id| thickness(id).unwrap_or(0)).collect(),
            waiting: problem.ids().filter(is_live).collect(),
            group: 0..0,
            trail: Vec::new(),
            frames: Vec::new(),
            room: vec![0; sections],
            floors: vec![0; sections],
            failures: vec![0; sections],
            preferences: Preferences::default(),
            refuted: Refuted::for_buffers(count),
            restarts: 0,
            dead_ends_left: 0,
            steps: 0,
            tally: vec![0; sections + 1],
            supports: Vec::new(),
        }
    }

    /// The section that was overfull most often.
    pub fn hardest_section(&self) -> Option<usize> {
        let sections = (0..self.failures.len()).filter(|&section| self.failures[section] > 0);
        sections.max_by_key(|&section| self.failures[section])
    }

    /// Starts afresh, under a ceiling at which every buffer fits alone.
    pub fn aim(&mut self, ceiling: u64, dice: &mut Dice) {
        if ceiling > self.ceiling {
            self.refuted.clear();
        }
        self.ceiling = ceiling;
        self.frames.clear();
        self.group = 0..self.waiting.len();
        for id in self.problem.ids() {
            // If it has no room among the obstacles, the search finds that out.
            let rest = self.lowest(id, 0).ok().or(self.problem.lowest(id, 0));
            let rest = rest.expect("it fits alone");
            self.bounds[id as usize] = Bounds { rest, low: rest };
        }
        self.restart(dice);
    }

    /// Goes on for about `steps`. Parts of a `known` plan are taken over where they fit.
    pub fn run(
        &mut self,
        steps: u64,
        known: Option<&[u64]>,
        dice: &mut Dice,
        effort: &mut Effort<'_>,
    ) -> Result<Outcome, Stop> {
        let pause_at = effort.status.steps.saturating_add(steps);
        while effort.status.steps < pause_at {
            effort.spend(core::mem::take(&mut self.steps))?;
            while self.group.is_empty() {
                match self.frames.pop() {
                    Some(Frame::Later(next)) => self.group = next,
                    // No other way to place a finished group would help the next (S3).
                    Some(Frame::Choice { .. } | Frame::Entered(_)) => {}
                    None => {
                        let addresses = self.bounds.iter().map(|bounds| bounds.rest);
                        return Ok(Outcome::Found(addresses.collect()));
                    }
                }
            }
            let mut step = self.descend(known);
            while step.is_err() {
                let Some(id) = self.take_back() else {
                    return Ok(Outcome::Exhausted);
                };
                self.dead_ends_left = self.dead_ends_left.saturating_sub(1);
                step = self.hold_up(id);
            }
            if self.dead_ends_left == 0 || self.trail.len() > LONGEST_TRAIL {
                self.restart(dice);
            }
        }
        Ok(Outcome::Paused)
    }

    /// Takes back every open choice. What was settled before the first of them stays.
    fn restart(&mut self, dice: &mut Dice) {
        let is_choice = |frame: &Frame| matches!(frame, Frame::Choice { .. });
        if let Some(first) = self.frames.iter().position(is_choice) {
            self.frames.truncate(first + 1);
            self.take_back();
        }
        self.frames.retain(|frame| matches!(frame, Frame::Later(_)));
        self.trail.clear();
        self.restarts += 1;
        self.dead_ends_left = PATIENCE.saturating_mul(luby(self.restarts));
        (self.failures.iter_mut()).for_each(|count| *count -= *count / 8);
        self.preferences.draw(self.problem, dice);
        self.steps += 10 * self.bounds.len();
    }

    /// Undoes the latest open choice, and names its buffer.
    fn take_back(&mut self) -> Option<u32> {
        loop {
            match self.frames.pop()? {
                Frame::Choice { id, group, trail } => {
                    for (id, bounds) in self.trail.drain(trail..).rev() {
                        self.bounds[id as usize] = bounds;
                    }
                    self.group = group;
                    return Some(id);
                }
                Frame::Entered(fingerprint) => self.refuted.insert(fingerprint),
                Frame::Later(_) => {}
            }
        }
    }

    /// The buffers of the group in hand. Once they are measured, they are sorted by `low`.
    #[inline]
    fn members(&self) -> &[u32] {
        &self.waiting[self.group.clone()]
    }

    /// Places at least one buffer of the group.
    fn descend(&mut self, known: Option<&[u64]>) -> Result<(), DeadEnd> {
        self.steps += 200 + 20 * self.group.len();
        let span = self.measure()?;
        let span = self.split(span);
        if known.is_some_and(|addresses| self.adopt(addresses)) {
            return Ok(());
        }
        let rank = match self.foundation(span) {
            Some(rank) => rank,
            None => {
                self.steps += 4 * self.group.len();
                let fingerprint = Fingerprint::of(self.members(), &self.bounds);
                if self.refuted.contains(fingerprint) {
                    return Err(DeadEnd);
                }
                self.frames.push(Frame::Entered(fingerprint));
                let rank = self.choose(span)?;
                self.frames.push(Frame::Choice {
                    id: self.members()[rank],
                    group: self.group.clone(),
                    trail: self.trail.len(),
                });
                rank
            }
        };
        let id = self.members()[rank];
        self.waiting[self.group.start..][..=rank].rotate_right(1);
        self.group.start += 1;
        self.lay_others_on(id)
    }

    /// If the group falls apart, narrows it to its hardest part and puts off the rest.
    fn split(&mut self, span: Span) -> Span {
        let problem = self.problem;
        let members = &mut self.waiting[self.group.clone()];
        self.tally[span.sections()].fill(0);
        let (mut hardest, mut most) = (span.from, 0);
        for &id in &*members {
            let Span { from, to } = problem.span(id);
            self.tally[from as usize] += 1;
            self.tally[to as usize - 1] -= 1;
            if self.failures[from as usize] >= most {
                (hardest, most) = (from, self.failures[from as usize]);
            }
        }
        let (mut part, mut crossing) = (span, 0);
        for section in span.from..span.to {
            crossing += self.tally[section as usize];
            if crossing == 0 && section < hardest {
                part.from = section + 1;
            } else if crossing == 0 {
                part.to = section + 1;
                break;
            }
        }
        if part != span {
            let is_inside = |id: &u32| part.meets(problem.span(*id));
            members.sort_by_key(|id| !is_inside(id));
            let end = self.group.start + members.partition_point(is_inside);
            self.frames.push(Frame::Later(end..self.group.end));
            self.group.end = end;
        }
        part
    }

    /// Places the whole group as another plan does, if that is above what is placed, and fits.
    fn adopt(&mut self, addresses: &[u64]) -> bool {
        let fits = self.members().iter().rev().all(|&id| {
            let address = addresses[id as usize];
            address >= self.bounds[id as usize].rest
                && address + self.problem.buffer(id).size <= self.ceiling
        });
        if fits {
            for index in self.group.by_ref() {
                let id = self.waiting[index];
                self.trail.push((id, self.bounds[id as usize]));
                self.bounds[id as usize].rest = addresses[id as usize];
            }
        }
        fits
    }
}

/// 1, 1, 2, 1, 1, 2, 4, 1, …, from `index` 1.
fn luby(mut index: u64) -> u64 {
    while !(index + 1).is_power_of_two() {
        index -= (1 << index.ilog2()) - 1;
    }
    index.div_ceil(2)
}
