//! The planner that has a heap to work in.

mod banks;
mod effort;
mod first_fit;
mod order;
mod packer;
mod problem;
mod search;
mod skyline;
mod tree;

pub use effort::Status;

use super::{
    Buffer, Misfit, PlanError, Slot, Summary, UNBOUNDED,
    buffer::{all_banks, validate},
};
use alloc::vec::Vec;
use core::ops::ControlFlow;
use effort::Effort;
use packer::Packer;
use problem::Problem;

/// How many different sets of banks are tested for having more live in them than they hold.
const SETS_OF_BANKS: usize = 32;

/// Where every buffer goes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plan {
    /// One for each buffer, in the buffers' order.
    pub slots: Vec<Slot>,
    /// Its size, and how far that could be from the best.
    pub summary: Summary,
    /// The steps taken. With these as its limit, the planner makes this plan again.
    pub steps: u64,
}

/// Searches for the smallest plan, or for one that fits.
///
/// ```
/// use stowmem_core::plan::{Buffer, Planner};
/// let buffers = [Buffer::new(300, 0..2), Buffer::new(100, 1..3), Buffer::new(200, 2..4)];
/// let plan = Planner::new().plan(&buffers)?;
/// assert_eq!(plan.summary.arena_bytes, 400);
/// assert!(plan.summary.proved_best);
/// # Ok::<(), stowmem_core::plan::PlanError>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Planner<'a> {
    capacities: &'a [u64],
    any_that_fits: bool,
    steps: Option<u64>,
}

impl Default for Planner<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a> Planner<'a> {
    /// The steps allowed unless [`Planner::steps`] says otherwise: a second or two of a
    /// desktop's core. While no plan fits, ten times as many are.
    pub const DEFAULT_STEPS: u64 = 2_000_000_000;

    /// Looks for the smallest plan, in one bank of any size.
    pub const fn new() -> Self {
        Self {
            capacities: UNBOUNDED,
            any_that_fits: false,
            steps: None,
        }
    }

    /// Gives the capacity of each bank, the preferred first. The most used buffers get the first
    /// banks, unless no plan is found that way; the last bank that is used is made smallest.
    pub const fn banks(self, capacities: &'a [u64]) -> Self {
        Self { capacities, ..self }
    }

    /// Stops at the first plan that fits the banks.
    pub const fn any_that_fits(self) -> Self {
        let any_that_fits = true;
        Self {
            any_that_fits,
            ..self
        }
    }

    /// Limits the effort. A step is roughly a nanosecond's work, and is the same on every
    /// machine. One quick pass is made even with none.
    pub const fn steps(self, steps: u64) -> Self {
        let steps = Some(steps);
        Self { steps, ..self }
    }

    /// Makes a plan.
    ///
    /// # Errors
    /// A malformed buffer, fixed offsets that clash, or no plan found that fits.
    pub fn plan(&self, buffers: &[Buffer<'_>]) -> Result<Plan, PlanError> {
        self.plan_watched(buffers, |_| ControlFlow::Continue(()))
    }

    /// As [`Planner::plan`], calling `watcher` every million steps or so, and after each quick
    /// pass that takes longer. If it breaks, the best plan so far is the answer.
    ///
    /// # Errors
    /// As [`Planner::plan`].
    pub fn plan_watched(
        &self,
        buffers: &[Buffer<'_>],
        mut watcher: impl FnMut(&Status) -> ControlFlow<()>,
    ) -> Result<Plan, PlanError> {
        self.solve(buffers, Effort::new(self.steps, &mut watcher))
    }

    fn solve(&self, buffers: &[Buffer<'_>], mut effort: Effort<'_>) -> Result<Plan, PlanError> {
        let capacities = self.capacities;
        let ample = validate(buffers, capacities.len())?;
        let problem = Problem::new(buffers, capacities, ample);
        if let Some(clash) = problem.fixed_clash() {
            return Err(clash);
        }
        if let Some(misfit) = self.plain_misfit(&problem, ample) {
            return Err(PlanError::DoesNotFit(misfit));
        }
        let (mut slots, lower_bound) = if capacities.len() == 1 {
            self.pack(&problem, &mut effort)?
        } else {
            effort.status.lower_bound = problem.lower_bound();
            let slots = match banks::fill_by_use(&problem, &mut effort) {
                Some(slots) => slots,
                None => self.any_that_fits().pack(&problem, &mut effort)?.0,
            };
            (slots, effort.status.lower_bound)
        };
        if capacities.len() > 1 && !self.any_that_fits {
            effort.status.arena_bytes = Some(Summary::of(&slots, 0).arena_bytes);
            let mut shares = banks::Shares {
                buffers,
                capacities,
                ample,
                slots: &mut slots,
            };
            // If it was stopped, its best so far will do.
            let _ = shares.tighten(&mut effort);
        }
        Ok(Plan {
            summary: Summary::of(&slots, lower_bound),
            slots,
            steps: effort.status.steps,
        })
    }

    /// A proof that needs no search: a buffer that fits nowhere, or banks with too much live.
    fn plain_misfit(&self, problem: &Problem<'_>, ample: u64) -> Option<Misfit> {
        let (buffers, capacities) = (problem.buffers, self.capacities);
        let overfull = |part: &Problem<'_>, banks| {
            let moment = part.moments[part.fullest_section()?];
            Some(Misfit::at(moment, banks, buffers, capacities)).filter(|misfit| misfit.proved)
        };
        let all = all_banks(capacities.len());
        let mut sets = Vec::new();
        for set in buffers.iter().map(|buffer| buffer.banks & all) {
            if set != all && sets.len() < SETS_OF_BANKS && !sets.contains(&set) {
                sets.push(set);
            }
        }
        let within = |set: u32| {
            let confined = buffers.iter().filter(|it| it.banks & all & !set == 0);
            let confined: Vec<_> = confined.copied().collect();
            overfull(&Problem::new(&confined, capacities, ample), set)
        };
        let homeless = || {
            let id = buffers.iter().position(|it| !it.fits_alone(capacities))?;
            Some(Misfit::of(id, buffers, capacities))
        };
        (overfull(problem, all).or_else(homeless)).or_else(|| sets.into_iter().find_map(within))
    }

    /// The lowest plan with the banks end to end, and a lower bound on its height.
    fn pack(
        &self,
        problem: &Problem<'_>,
        effort: &mut Effort<'_>,
    ) -> Result<(Vec<Slot>, u64), PlanError> {
        let mut packer = Packer::new(problem, if self.any_that_fits { u64::MAX } else { 0 });
        packer.is_watched = problem.bank_count() == 1;
        // If it was stopped, its best so far will do.
        let _ = packer.run(effort);
        if let Some(addresses) = packer.plan() {
            return Ok((problem.slots(addresses), packer.lower_bound));
        }
        let section = packer.hardest_section.or(problem.fullest_section());
        let moment = section.map_or(0, |section| problem.moments[section]);
        let mut misfit = Misfit::at(moment, u32::MAX, problem.buffers, self.capacities);
        misfit.proved = packer.lower_bound > problem.ceiling;
        Err(PlanError::DoesNotFit(misfit))
    }
}
