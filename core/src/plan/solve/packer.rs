//! Lowers the top of a plan: quick passes first, and then searches and reordered passes by turns.

use super::{
    effort::{Dice, Effort, Stop},
    first_fit::FirstFit,
    order::{Order, heaviest_first},
    problem::Problem,
    search::{Outcome, Search},
    skyline,
};
use alloc::{vec, vec::Vec};
use core::cmp::Reverse;

/// How long one search goes on before the other has its turn.
const TURN_STEPS: u64 = 4 << 20;
/// After this many turns in vain, the search that is below the best plan tries another height.
const TURNS_FOR_ONE_HEIGHT: u64 = 64;
/// Past this many steps for each buffer that it places, a search is not worth starting.
const DEAREST_SEARCH: u64 = 32 << 20;
/// With this many buffers, reordering gets as many steps as searching; with more, more.
const EVEN_SHARE: u64 = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Method {
    Skyline,
    FirstFit,
}

/// A pass, and what came of it.
struct Attempt {
    method: Method,
    order: Vec<u32>,
    addresses: Vec<u64>,
    /// Its height, and then how far all its buffers reach over the lower bound.
    cost: (u64, u128),
}

pub(super) struct Packer<'p> {
    problem: &'p Problem<'p>,
    /// A plan of this height needs no lowering.
    enough: u64,
    /// Whether the watcher hears of this problem's heights.
    pub is_watched: bool,
    /// The lowest plan so far and its height, which may be over the problem's ceiling.
    best: Option<(Vec<u64>, u64)>,
    /// No plan is lower.
    pub lower_bound: u64,
    /// No search finds one lower. Of a grounded problem, it is the lower bound.
    search_bound: u64,
    /// Where searches failed most often.
    pub hardest_section: Option<usize>,
    best_pass: Option<Attempt>,
    first_fit: Option<FirstFit<'p>>,
    dice: Dice,
}

impl<'p> Packer<'p> {
    /// Every buffer must fit alone, and no fixed ones clash.
    pub fn new(problem: &'p Problem<'p>, enough: u64) -> Self {
        let alone = |id| problem.lowest(id, 0).unwrap_or(0) + problem.buffer(id).size;
        let lower_bound = (problem.ids().map(alone)).fold(problem.lower_bound(), u64::max);
        Self {
            problem,
            enough: enough.min(problem.ceiling),
            is_watched: false,
            best: None,
            lower_bound,
            search_bound: lower_bound,
            hardest_section: None,
            best_pass: None,
            first_fit: None,
            dice: Dice::default(),
        }
    }

    /// The lowest plan so far, if it fits.
    pub fn plan(&self) -> Option<&[u64]> {
        let fits = self.height() <= self.problem.ceiling;
        self.best.as_ref().filter(|_| fits).map(|best| &best.0[..])
    }

    fn height(&self) -> u64 {
        self.best.as_ref().map_or(u64::MAX, |best| best.1)
    }

    fn is_done(&self) -> bool {
        self.height() <= self.enough.max(self.lower_bound)
            || self.lower_bound > self.problem.ceiling
    }

    /// Takes a plan, if it is the lowest so far.
    pub fn offer(&mut self, addresses: &[u64], effort: &mut Effort<'_>) {
        let height = self.problem.height(addresses);
        if height < self.height() {
            self.best = Some((addresses.to_vec(), height));
            self.report(effort);
        }
    }

    fn report(&self, effort: &mut Effort<'_>) {
        if self.is_watched {
            effort.status.arena_bytes = self.plan().map(|_| self.height());
            effort.status.lower_bound = self.lower_bound;
        }
    }

    /// Works until nothing more can be gained, or the effort is spent. The first pass is
    /// made whatever the effort.
    pub fn run(&mut self, effort: &mut Effort<'_>) -> Result<(), Stop> {
        self.report(effort);
        for method in [Method::Skyline, Method::FirstFit] {
            for order in Order::ALL {
                if self.is_done() {
                    return Ok(());
                }
                self.pass(method, order.of(self.problem), effort)?;
            }
        }
        self.improve(effort)
    }

    /// Says whether it was better than every pass before.
    fn pass(
        &mut self,
        method: Method,
        order: Vec<u32>,
        effort: &mut Effort<'_>,
    ) -> Result<bool, Stop> {
        let problem = self.problem;
        let to_beat = (self.best_pass.as_ref()).map_or((u64::MAX, 0), |pass| pass.cost);
        let mut owed = Order::STEPS * order.len();
        if method == Method::Skyline {
            owed = owed.saturating_add(skyline::least_steps(order.len()));
        }
        // A skyline pass can't be stopped, so once there is a plan none starts that can't be paid for.
        if self.best.is_some() {
            effort.spend(core::mem::take(&mut owed))?;
        }
        let (addresses, steps) = match method {
            Method::Skyline => skyline::pack(problem, &order),
            Method::FirstFit => {
                let first_fit = self.first_fit.get_or_insert_with(|| FirstFit::new(problem));
                (first_fit.run(&order, to_beat.0, effort)?, 0)
            }
        };
        let mut is_better = false;
        if let Some(addresses) = addresses {
            self.offer(&addresses, effort);
            let ends = problem.ends(&addresses);
            let excess = ends.map(|end| u128::from(end.saturating_sub(self.lower_bound)));
            let cost = (problem.height(&addresses), excess.sum());
            is_better = cost < to_beat;
            if cost <= to_beat {
                self.best_pass = Some(Attempt {
                    method,
                    order,
                    addresses,
                    cost,
                });
            }
        }
        effort.spend(steps.saturating_add(owed))?;
        Ok(is_better)
    }

    fn improve(&mut self, effort: &mut Effort<'_>) -> Result<(), Stop> {
        let (problem, count) = (self.problem, self.problem.buffers.len() as u64);
        let fixed = problem.buffers.iter().filter(|it| it.offset.is_some());
        let for_each = 20 + fixed.count() as u64;
        let lengths = problem
            .spans
            .iter()
            .map(|it| for_each + u64::from(it.len()));
        let mut searches = match lengths.sum::<u64>() <= DEAREST_SEARCH && !self.is_done() {
            true => vec![Search::new(problem), Search::new(problem)],
            false => Vec::new(),
        };
        let unit = problem.unit();
        let (mut turn, mut reordering_steps, mut passes_in_vain) = (0, 0, 0);
        while !self.is_done() {
            let highest = (self.height() - 1).min(problem.ceiling) / unit * unit;
            if highest < self.search_bound && problem.is_grounded {
                self.lower_bound = highest + unit;
                self.report(effort);
                break;
            }
            let can_search = !searches.is_empty() && highest >= self.search_bound;
            let can_reorder = self.best_pass.is_some() && passes_in_vain < 64 + 4 * count;
            let is_owed = reordering_steps / count < turn * (TURN_STEPS / EVEN_SHARE);
            if can_reorder && (is_owed || !can_search) {
                let before = effort.status.steps;
                let is_better = self.reorder(effort)?;
                passes_in_vain = if is_better { 0 } else { passes_in_vain + 1 };
                reordering_steps += effort.status.steps - before;
            } else if can_search {
                let search = &mut searches[(turn % 2) as usize];
                self.aim(search, turn, highest, unit);
                self.search(search, unit, effort)?;
                turn += 1;
            } else {
                break;
            }
        }
        Ok(())
    }

    /// On even turns a search tries for the bound, where little slack prunes well. On odd turns
    /// the other tries to fit, or to get a little below the best plan.
    fn aim(&mut self, search: &mut Search<'_>, turn: u64, highest: u64, unit: u64) {
        let useful = self.search_bound..=highest;
        let is_spent = !useful.contains(&search.ceiling);
        let ceiling = if turn.is_multiple_of(2) {
            self.search_bound
        } else if self.plan().is_none() {
            highest
        } else if is_spent || (turn / 2).is_multiple_of(TURNS_FOR_ONE_HEIGHT) {
            let fraction = if is_spent { 2 } else { 3 } + self.dice.below(3);
            highest - ((highest - self.search_bound) >> fraction) / unit * unit
        } else {
            search.ceiling
        };
        if ceiling != search.ceiling {
            search.aim(ceiling, &mut self.dice);
        }
    }

    fn search(
        &mut self,
        search: &mut Search<'_>,
        unit: u64,
        effort: &mut Effort<'_>,
    ) -> Result<(), Stop> {
        let known = self.best.as_ref().map(|best| &best.0[..]);
        let outcome = search.run(TURN_STEPS, known, &mut self.dice, effort);
        self.hardest_section = search.hardest_section().or(self.hardest_section);
        match outcome? {
            Outcome::Found(addresses) => self.offer(&addresses, effort),
            Outcome::Exhausted => {
                self.search_bound = search.ceiling / unit * unit + unit;
                if self.problem.is_grounded {
                    self.lower_bound = self.search_bound;
                    self.report(effort);
                }
            }
            Outcome::Paused => {}
        }
        Ok(())
    }

    /// Repeats the best pass, with the buffers that reached over a random line brought forward.
    fn reorder(&mut self, effort: &mut Effort<'_>) -> Result<bool, Stop> {
        let (problem, dice) = (self.problem, &mut self.dice);
        let Some(pass) = &self.best_pass else {
            return Ok(false);
        };
        let line = self.lower_bound + dice.below(pass.cost.0 - self.lower_bound);
        let (kept, is_even) = (dice.below(256), dice.below(2) == 0);
        let mut turns = vec![0; pass.order.len()];
        for (&id, turn) in pass.order.iter().zip(0..) {
            let end = pass.addresses[id as usize] + problem.buffer(id).size;
            turns[id as usize] = match end > line {
                true if is_even => 2 * (turn * kept / 256),
                true => 2 * dice.below(turn + 1),
                false => 2 * turn + 1,
            };
        }
        let order = heaviest_first(problem, |id| Reverse(turns[id as usize]));
        self.pass(pass.method, order, effort)
    }
}
