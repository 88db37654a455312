//! Shares buffers out among several banks, and then packs the last that is used.

use super::{
    effort::{Effort, Stop},
    first_fit::FirstFit,
    order::Order,
    packer::Packer,
    problem::Problem,
    skyline,
};
use crate::plan::{Buffer, Slot, Summary, greedy::demotion};
use alloc::vec::Vec;
use core::ops::ControlFlow;

/// The most steps that go into emptying one bank into the one before it.
const EMPTYING_STEPS: u64 = 1 << 30;
/// The steps of a first fit that is made whatever the effort: in all, and for each buffer.
const LAST_RESORT_STEPS: (u64, u64) = (1 << 28, 4096);

/// Lets the most used buffers choose first, and keeps the order of ties that serves them best.
///
/// A skyline pass keeps to that order only roughly, but its time is bounded. It is made whatever
/// the effort, and stands if no first fit ends. Fixed buffers, or those with a single bank, can
/// defeat it though there is room, so then one first fit has steps of its own.
pub(super) fn fill_by_use(problem: &Problem<'_>, effort: &mut Effort<'_>) -> Option<Vec<Slot>> {
    let sorting_steps = 2 * Order::STEPS * problem.buffers.len();
    let by_use = |ties: Order| {
        let mut order = ties.of(problem);
        order.sort_by_cached_key(|&id| problem.buffer(id).precedence(problem.bank_count()));
        order
    };
    let found = |addresses: Vec<u64>, effort: &mut Effort<'_>| {
        let slots = problem.slots(&addresses);
        effort.status.arena_bytes = Some(Summary::of(&slots, 0).arena_bytes);
        slots
    };

    let (rough, steps) = skyline::pack(problem, &by_use(Order::Size));
    let rough = rough.filter(|addresses| problem.height(addresses) <= problem.ceiling);
    let rough = rough.map(|addresses| found(addresses, effort));
    let steps = steps.saturating_add(skyline::least_steps(problem.buffers.len()));
    let paid = effort.spend(steps.saturating_add(sorting_steps));
    if paid.is_err() && rough.is_some() {
        return rough;
    }

    let mut first_fit = FirstFit::new(problem);
    let fill = |ties: Order| {
        effort.spend(sorting_steps).ok()?;
        let addresses = first_fit.run(&by_use(ties), problem.ceiling, effort);
        Some(found(addresses.ok()??, effort))
    };
    let cost = |slots: &Vec<Slot>| {
        let arena_bytes = Summary::of(slots, 0).arena_bytes;
        (demotion(problem.buffers, slots), arena_bytes)
    };
    let orders = [Order::Size, Order::Area, Order::Length, Order::Breadth];
    let best = (orders.into_iter().filter_map(fill).min_by_key(cost)).or(rough);
    if best.is_some() || !effort.is_over {
        return best;
    }
    let steps = LAST_RESORT_STEPS.0 + LAST_RESORT_STEPS.1 * problem.buffers.len() as u64;
    let mut unwatched = |_: &_| ControlFlow::Continue(());
    let own_effort = &mut Effort::new(Some(steps), &mut unwatched);
    let addresses = first_fit.run(&by_use(Order::Size), problem.ceiling, own_effort);
    Some(problem.slots(&addresses.ok()??))
}

/// A plan that fits, to be improved with no buffer moving to a later bank.
pub(super) struct Shares<'a> {
    pub buffers: &'a [Buffer<'a>],
    pub capacities: &'a [u64],
    pub ample: u64,
    pub slots: &'a mut [Slot],
}

impl Shares<'_> {
    pub fn tighten(&mut self, effort: &mut Effort<'_>) -> Result<(), Stop> {
        let mut last = self.slots.iter().map(|slot| slot.bank).max().unwrap_or(0);
        while last > 0 {
            effort.spend(0)?;
            effort.limit = effort.status.steps.saturating_add(EMPTYING_STEPS);
            let emptied = self.repack(last - 1, u64::MAX, effort);
            effort.limit = u64::MAX;
            if !emptied {
                break;
            }
            last -= 1;
        }
        effort.spend(0)?;
        self.repack(last, 0, effort);
        Ok(())
    }

    /// Tries to pack into `bank` all that is in it or after it, until its height is `enough`.
    fn repack(&mut self, bank: u8, enough: u64, effort: &mut Effort<'_>) -> bool {
        let ids = (0..self.slots.len()).filter(|&id| self.slots[id].bank >= bank);
        let ids: Vec<usize> = ids.collect();
        if !ids.iter().all(|&id| self.buffers[id].allows(bank.into())) {
            return false;
        }
        let buffers: Vec<_> = ids.iter().map(|&id| self.buffers[id].banks(1)).collect();
        let problem = Problem::new(&buffers, &[self.capacities[usize::from(bank)]], self.ample);
        if problem.fixed_clash().is_some() {
            return false;
        }
        let mut packer = Packer::new(&problem, enough);
        if ids.iter().all(|&id| self.slots[id].bank == bank) {
            let offsets: Vec<_> = ids.iter().map(|&id| self.slots[id].offset).collect();
            packer.offer(&offsets, effort);
        }
        // If it was stopped, its best so far will do.
        let _ = packer.run(effort);
        let Some(offsets) = packer.plan() else {
            return false;
        };
        for (&id, &offset) in ids.iter().zip(offsets) {
            self.slots[id] = self.buffers[id].slot(bank.into(), offset);
        }
        true
    }
}
