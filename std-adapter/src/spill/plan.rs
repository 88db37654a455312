//! Choosing victims that together make one hole, whole pages or enough of a budget, at the least cost.
//!
//! It starts from the sample's cheapest victims and looks only around them, so its time follows the
//! size of the need, and not the number of buffers.

use super::policy::Rank;
use super::resident::Place;
use super::survey::Survey;
use crate::pool::SharedPool;
use rangemap::RangeSet;
use std::collections::BTreeSet;
use std::ops::Range;
use stowmem_core::internal::{Nearby, Neighbours, Plot};

/// A plan that evicts over this many times the need, and a page, is taken only if no other will do,
/// or once as much has been evicted in its stead.
const MOST_EXCESS: u64 = 3;
/// How many places are compared, if one of them will do.
const FEWEST_PLACES: usize = 6;
/// The share of its cost that a victim of an earlier rank is counted at.
const EARLIER_RANK_COST: f64 = 1e-6;

/// What the victims must free.
#[derive(Clone, Copy)]
pub(super) struct Goal<'a> {
    /// Of a budget, or of whole chunks and segments.
    pub bytes: u64,
    /// The size and alignment of a hole that will do as well.
    pub hole: Option<(u64, u64)>,
    /// Whose chunks those are. With `None` a block's bytes count wherever they lie.
    pub pool: Option<&'a SharedPool>,
    /// The size of the request.
    pub request_bytes: u64,
    pub page_size: u64,
}

/// Victims, by their index in the survey, and what they free together.
struct Lot {
    victims: Vec<usize>,
    freed_bytes: u64,
}

/// The victims' bytes, those of them that have not been paid for by others, and their cost.
#[derive(Clone, Copy, Default)]
struct Bill(u64, u64, f64);

impl std::ops::Add for Bill {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0, self.1 + other.1, self.2 + other.2)
    }
}

/// Whether a plan is excessive, its cost, and its bytes. The least is best.
type Price = (bool, f64, u64);

pub(super) struct Planner<'a, 's> {
    survey: &'a mut Survey<'s>,
    goal: Goal<'a>,
    /// The last rank that it may take victims of.
    rank: Rank,
    lots: Vec<Lot>,
    best: Option<(Price, Vec<usize>)>,
    /// Next to unbacked addresses, where a hole may need little more.
    at_edges: Vec<usize>,
}

/// What came of planning.
#[derive(Default)]
pub(super) struct Plan {
    pub victims: Vec<usize>,
    /// If not, they are all that could help, cheapest first.
    pub is_enough: bool,
    /// One that would have gone but for its size.
    pub spared: Option<usize>,
}

impl<'a, 's> Planner<'a, 's> {
    /// A plan from the earliest ranks that have one, among those that the survey has seen enough of.
    pub fn plan(survey: &'a mut Survey<'s>, goal: Goal<'a>) -> Plan {
        let sampled = survey.victims.len();
        let ranks = survey.victims.iter().map(|it| it.rank);
        let ranks: BTreeSet<_> = ranks
            .filter(|&it| survey.unseen_from.is_none_or(|last| it <= last))
            .collect();
        let mut plan = Plan::default();
        for rank in ranks {
            let planner = Planner {
                survey: &mut *survey,
                goal,
                rank,
                lots: Vec::new(),
                best: None,
                at_edges: Vec::new(),
            };
            plan = planner.run(sampled);
            if plan.is_enough {
                break;
            }
        }
        plan
    }

    fn run(mut self, sampled: usize) -> Plan {
        let admitted = (0..sampled).filter(|&it| self.admits(it));
        let mut seeds: Vec<_> = admitted.map(|it| (self.byte_cost(it), it)).collect();
        seeds.sort_by(|a, b| a.0.total_cmp(&b.0));
        let seeds: Vec<_> = seeds.into_iter().map(|it| it.1).collect();
        let (first, size) = (
            &self.survey.victims[seeds[0]],
            self.goal.hole.map_or(0, |it| it.0),
        );
        let fits = |(size, align): (u64, u64)| {
            matches!(first.place, Place::Block(_, address) if address.is_multiple_of(align))
                && (size..=size.saturating_add(size / 8)).contains(&first.bytes)
        };
        if self.goal.hole.is_some_and(fits) {
            return Plan {
                victims: vec![seeds[0]],
                is_enough: true,
                spared: None,
            };
        }
        // A small hole is cheaper to find than all that shares its page.
        if (1..self.goal.page_size / 4).contains(&size) {
            self.explore(&seeds, false);
        }
        if self.best.as_ref().is_none_or(|best| best.0.0) {
            self.lots.clear();
            self.explore(&seeds, true);
        }
        let Some((price, victims)) = self.best.take() else {
            let in_lots = self.lots.iter().flat_map(|lot| &lot.victims);
            let mut seen = BTreeSet::new();
            let victims = in_lots
                .chain(&self.at_edges)
                .copied()
                .filter(|&it| seen.insert(it))
                .collect();
            return Plan {
                victims,
                ..Plan::default()
            };
        };
        let might_do =
            |&(rank, bytes): &(Rank, u64)| rank <= self.rank && bytes <= self.most_bytes();
        if price.0 && self.survey.unseen.iter().any(might_do) {
            return Plan::default();
        }
        let is_spared = |&it: &usize| self.price(self.bill(it)).0 && !victims.contains(&it);
        Plan {
            spared: Some(seeds[0]).filter(is_spared),
            victims,
            is_enough: true,
        }
    }

    fn admits(&self, victim: usize) -> bool {
        self.survey.victims[victim].rank <= self.rank
    }

    fn byte_cost(&self, victim: usize) -> f64 {
        let victim = &self.survey.victims[victim];
        self.survey.byte_cost(victim)
            * if victim.rank < self.rank {
                EARLIER_RANK_COST
            } else {
                1.0
            }
    }

    fn bill(&self, index: usize) -> Bill {
        let victim = &self.survey.victims[index];
        let unpaid = victim.bytes.saturating_sub(victim.spared_bytes);
        Bill(
            victim.bytes,
            unpaid,
            victim.bytes as f64 * self.byte_cost(index),
        )
    }

    fn bill_of<'v>(&self, victims: impl IntoIterator<Item = &'v usize>) -> Bill {
        (victims.into_iter()).fold(Bill::default(), |sum, &it| sum + self.bill(it))
    }

    /// Bytes beyond the need are not wasted, since the next requests will use their room. But in
    /// a loop each evicted byte is read again, and the room may lie idle for most of a pass.
    fn price(&self, Bill(bytes, unpaid_bytes, cost): Bill) -> Price {
        let used_share = (self.goal.request_bytes as f64 / bytes as f64).min(1.0);
        let share = if self.survey.sees_a_loop() {
            1.0
        } else {
            used_share
        };
        (unpaid_bytes > self.most_bytes(), cost * share, bytes)
    }

    /// The most that a plan evicts, unless it is excessive.
    fn most_bytes(&self) -> u64 {
        (self.goal.request_bytes.saturating_mul(MOST_EXCESS)).saturating_add(self.goal.page_size)
    }

    fn is_best(&self, price: Price) -> bool {
        // Among excessive plans, the excess is what matters.
        let key = |price: Price| {
            if price.0 {
                (true, price.2 as f64, 0)
            } else {
                price
            }
        };
        self.best
            .as_ref()
            .is_none_or(|best| key(price) < key(best.0))
    }

    /// Looks around each seed in turn, until there is a choice of plans.
    fn explore(&mut self, seeds: &[usize], whole_backing: bool) {
        let (mut seen, mut places, mut freed_bytes) = (RangeSet::new(), 0, 0u64);
        for &seed in seeds {
            let has_plan =
                self.best.as_ref().is_some_and(|it| !it.0.0) || freed_bytes >= self.goal.bytes;
            let is_excessive = self.price(self.bill(seed)).0;
            if places >= FEWEST_PLACES && has_plan {
                break;
            }
            let (known, victim) = (self.lots.len(), &self.survey.victims[seed]);
            let (place, bytes) = (victim.place, victim.bytes);
            match (place, self.goal.pool) {
                (Place::Block(_, address) | Place::SharedPages(address), _)
                    if seen.contains(&address) =>
                {
                    continue;
                }
                (Place::Block(block, address), Some(pool)) => {
                    let size = self.goal.hole.map_or(0, |it| it.0);
                    let reach = size.saturating_add(size / 2);
                    let nearby =
                        pool.with_pool(|it| it.placement().nearby(block, reach, whole_backing));
                    nearby.into_iter().for_each(|it| self.study(it, &mut seen));
                    seen.insert(
                        address.saturating_sub(size / 2)
                            ..(address + bytes).saturating_add(size / 2),
                    );
                }
                (Place::SharedPages(address), _) if whole_backing => {
                    let page_size = self.goal.page_size;
                    let span = address / page_size * page_size
                        ..(address + bytes).next_multiple_of(page_size);
                    let tenants = self.survey.tenants(span.clone());
                    let pages = span
                        .step_by(page_size as usize)
                        .map(|start| start..start + page_size);
                    self.add_lots(pages, &tenants, &mut seen);
                }
                (Place::SharedPages(_), _) => continue,
                _ => self.lots.push(Lot {
                    victims: vec![seed],
                    freed_bytes: bytes,
                }),
            }
            if !is_excessive {
                places += 1;
                freed_bytes += self.lots[known..]
                    .iter()
                    .map(|it| it.freed_bytes)
                    .sum::<u64>();
            }
        }
        self.combine_lots();
    }

    /// Weighs the holes that could be made in one stretch of the heap, and lists its backing as lots.
    fn study(&mut self, Nearby { plots, backing }: Nearby, seen: &mut RangeSet<u64>) {
        let span = plots[0].0.start..plots[plots.len() - 1].0.end;
        let tenants = self.survey.tenants(span);
        let victim_at = |address| {
            let at = tenants
                .binary_search_by_key(&address, |it| it.0.start)
                .ok()?;
            tenants[at].1.filter(|&it| self.admits(it))
        };
        let plots: Vec<_> = (plots.into_iter())
            .map(|(span, plot)| {
                (
                    victim_at(span.start).filter(|_| plot == Plot::Taken),
                    span,
                    plot,
                )
            })
            .collect();
        if let Some(hole) = self.goal.hole {
            let mut start = 0;
            for row in plots.split(|it| it.0.is_none() && it.2 != Plot::Free) {
                self.weigh_holes(row, hole);
                let ends =
                    [start.max(1) - 1, start + row.len()].map(|at| plots.get(at).map(|it| it.2));
                let victims = || row.iter().filter_map(|it| it.0);
                self.at_edges
                    .extend(victims().filter(|_| ends.contains(&Some(Plot::Unbacked))));
                start += row.len() + 1;
            }
        }
        let taken = plots.into_iter().filter(|it| it.2 != Plot::Free);
        let taken: Vec<_> = taken.map(|(victim, span, _)| (span, victim)).collect();
        self.add_lots(backing.into_iter(), &taken, seen);
    }

    /// `row` is adjacent victims and free memory.
    fn weigh_holes(
        &mut self,
        row: &[(Option<usize>, Range<u64>, Plot)],
        (size, align): (u64, u64),
    ) {
        let mut sums = vec![Bill::default()];
        row.iter()
            .for_each(|it| sums.push(sums[sums.len() - 1] + self.bill_of(&it.0)));
        let mut best = None;
        for (first, (_, span, _)) in row.iter().enumerate() {
            let end =
                (span.start.checked_next_multiple_of(align)).and_then(|it| it.checked_add(size));
            let last = end.map_or(row.len(), |end| row.partition_point(|it| it.1.end < end));
            let (Some(through), before) = (sums.get(last + 1), sums[first]) else {
                break;
            };
            let bill = Bill(
                through.0 - before.0,
                through.1 - before.1,
                through.2 - before.2,
            );
            if bill.0 > 0 && self.is_best(self.price(bill)) {
                (self.best, best) = (Some((self.price(bill), Vec::new())), Some(first..=last));
            }
        }
        if let Some((window, (_, victims))) = best.zip(self.best.as_mut()) {
            victims.extend(row[window].iter().filter_map(|it| it.0));
        }
    }

    /// Lists the pieces of backing that hold only victims. `taken` is all that is in them, by address.
    fn add_lots(
        &mut self,
        backing: impl Iterator<Item = Range<u64>>,
        taken: &[(Range<u64>, Option<usize>)],
        seen: &mut RangeSet<u64>,
    ) {
        for piece in backing {
            if seen.contains(&piece.start) && seen.gaps(&piece).next().is_none() {
                continue;
            }
            seen.insert(piece.clone());
            let inside = taken[taken.partition_point(|it| it.0.end <= piece.start)..].iter();
            let victims = inside
                .take_while(|it| it.0.start < piece.end)
                .map(|it| it.1.filter(|&it| self.admits(it)));
            let Some(victims) = victims
                .collect::<Option<Vec<_>>>()
                .filter(|it| !it.is_empty())
            else {
                continue;
            };
            let freed_bytes = piece.end - piece.start;
            match self.lots.last_mut() {
                Some(last) if last.victims == victims => last.freed_bytes += freed_bytes,
                _ => self.lots.push(Lot {
                    victims,
                    freed_bytes,
                }),
            }
        }
    }

    /// Takes lots in order of cost for each byte freed. Each that would complete the goal makes a plan.
    fn combine_lots(&mut self) {
        let lots = std::mem::take(&mut self.lots).into_iter();
        let mut lots: Vec<_> = lots
            .map(|it| (self.bill_of(&it.victims).2 / it.freed_bytes as f64, it))
            .collect();
        lots.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (mut taken, mut order, mut best) = (BTreeSet::new(), Vec::new(), None);
        let (mut bill, mut freed_bytes) = (Bill::default(), 0);
        for (_, lot) in &lots {
            let new: Vec<_> = lot
                .victims
                .iter()
                .copied()
                .filter(|it| !taken.contains(it))
                .collect();
            let with_it = bill + self.bill_of(&new);
            if freed_bytes + lot.freed_bytes < self.goal.bytes {
                (bill, freed_bytes) = (with_it, freed_bytes + lot.freed_bytes);
                taken.extend(new.iter().copied());
                order.extend(new);
            } else if self.is_best(self.price(with_it)) {
                (self.best, best) = (
                    Some((self.price(with_it), Vec::new())),
                    Some((order.len(), new)),
                );
            }
        }
        if let Some(((count, last), (_, victims))) = best.zip(self.best.as_mut()) {
            victims.extend(order[..count].iter().chain(&last));
        }
        self.lots = lots.into_iter().map(|it| it.1).collect();
    }
}
