//! First fit in the caller's storage. Cost: O(n²), and no heap.

use super::{
    Buffer, Misfit, PlanError, Slot, Summary,
    buffer::{all_banks, validate},
};
use core::cmp::Reverse;

/// What to place first: the large, the long-lived, or the product of the two.
const ORDERS: [fn(&Buffer<'_>) -> u64; 3] = [
    |buffer| buffer.size,
    |buffer| buffer.upper.abs_diff(buffer.lower),
    |buffer| (buffer.upper.abs_diff(buffer.lower)).saturating_mul(buffer.size),
];

/// Plans quickly with no heap, into `slots`. It and `scratch` have an entry for each buffer.
///
/// It tries three orders and keeps the best. The time grows with the square of the buffers.
///
/// ```
/// use stowmem_core::plan::{Buffer, Slot, UNBOUNDED, greedy};
/// let buffers = [Buffer::new(300, 0..2), Buffer::new(100, 1..3), Buffer::new(200, 2..4)];
/// let mut slots = [Slot::default(); 3];
/// let summary = greedy(&buffers, UNBOUNDED, &mut slots, &mut [0; 3])?;
/// assert_eq!(slots.map(|slot| slot.offset), [0, 300, 0]);
/// assert!(summary.proved_best);
/// # Ok::<(), stowmem_core::plan::PlanError>(())
/// ```
///
/// # Errors
/// A malformed buffer, fixed offsets that clash, or no room in banks of `capacities`.
/// The slots then hold no plan.
pub fn greedy(
    buffers: &[Buffer<'_>],
    capacities: &[u64],
    slots: &mut [Slot],
    scratch: &mut [u32],
) -> Result<Summary, PlanError> {
    let ample = validate(buffers, capacities.len())?;
    let (Some(slots), Some(order)) = (
        slots.get_mut(..buffers.len()),
        scratch.get_mut(..buffers.len()),
    ) else {
        let why = "there must be a slot and a word of scratch for each buffer";
        return Err(PlanError::InvalidArgument(why));
    };
    if let Some(clash) = (0..buffers.len()).find_map(|id| fixed_clash(buffers, capacities, id)) {
        return Err(clash);
    }
    let (moment, load) = fullest_moment(buffers);
    let ends = buffers.iter().map(|it| it.offset.unwrap_or(0) + it.size);
    let lower_bound = ends.fold(load, u64::max);
    let overfull = Misfit::at(moment, all_banks(capacities.len()), buffers, capacities);
    if overfull.proved {
        return Err(PlanError::DoesNotFit(overfull));
    }

    let mut pass = Pass {
        buffers,
        capacities,
        ample,
        slots,
        order,
    };
    let (mut best, mut best_cost) = (ORDERS[0], None);
    for weight in ORDERS {
        if pass.run(weight).is_err() {
            continue;
        }
        let summary = Summary::of(pass.slots, lower_bound);
        let cost = (demotion(buffers, pass.slots), summary.arena_bytes);
        if cost == (0, lower_bound) {
            return Ok(summary);
        }
        if best_cost.is_none_or(|best_cost| cost < best_cost) {
            (best, best_cost) = (weight, Some(cost));
        }
    }
    match pass.run(best) {
        Ok(()) => Ok(Summary::of(pass.slots, lower_bound)),
        Err(id) => Err(PlanError::DoesNotFit(Misfit::of(id, buffers, capacities))),
    }
}

/// The bytes read and written outside the first bank, each times its bank's number.
pub(super) fn demotion(buffers: &[Buffer<'_>], slots: &[Slot]) -> u128 {
    buffers.iter().zip(slots).fold(0, |sum, (buffer, slot)| {
        let traffic = u128::from(buffer.uses) * u128::from(buffer.size);
        sum.saturating_add(traffic.saturating_mul(slot.bank.into()))
    })
}

/// The first buffer before `id` that is fixed in its way.
fn fixed_clash(buffers: &[Buffer<'_>], capacities: &[u64], id: usize) -> Option<PlanError> {
    let (bank, offset) = buffers[id].only_place(capacities.len())?;
    buffers[..id]
        .iter()
        .enumerate()
        .find_map(|(earlier, other)| {
            let (_, theirs) =
                (other.only_place(capacities.len())).filter(|place| place.0 == bank)?;
            let (moment, _) = buffers[id].clash(offset, other, theirs)?;
            Some(PlanError::Clash {
                buffer: id,
                earlier,
                moment,
            })
        })
}

fn fullest_moment(buffers: &[Buffer<'_>]) -> (i64, u64) {
    let load_at = |moment| buffers.iter().map(|it| it.bytes_at(moment)).sum();
    let starts = buffers.iter().flat_map(Buffer::stretches);
    let loads = starts.map(|it| (it.time.start, load_at(it.time.start)));
    let fullest = loads.min_by_key(|&(moment, load)| (Reverse(load), moment));
    fullest.unwrap_or((0, 0))
}

struct Pass<'a> {
    buffers: &'a [Buffer<'a>],
    capacities: &'a [u64],
    ample: u64,
    slots: &'a mut [Slot],
    /// The buffers that are placed, by offset, and then the others, by turn.
    order: &'a mut [u32],
}

impl Pass<'_> {
    /// Places every buffer, the weightiest first, or names the one that finds no room.
    fn run(&mut self, weight: fn(&Buffer<'_>) -> u64) -> Result<(), usize> {
        let (buffers, banks) = (self.buffers, self.capacities.len());
        (self.order.iter_mut().zip(0..)).for_each(|(entry, id)| *entry = id);
        for placed in 0..buffers.len() {
            // Choosing each in turn adds nothing to the order of the cost, and keeps a sort out of flash.
            let turn = |&index: &usize| {
                let (id, buffer) = (self.order[index], &buffers[self.order[index] as usize]);
                (buffer.precedence(banks), Reverse(weight(buffer)), id)
            };
            let next = (placed..buffers.len()).min_by_key(turn).unwrap_or(placed);
            let id = self.order[next] as usize;
            let slot = (0..banks).find_map(|bank| self.lowest_slot(id, bank, placed));
            self.slots[id] = slot.ok_or(id)?;
            let is_lower =
                |&other: &u32| self.slots[other as usize].offset <= self.slots[id].offset;
            let rank = self.order[..placed].partition_point(is_lower);
            self.order.copy_within(rank..next, rank + 1);
            self.order[rank] = id as u32;
        }
        Ok(())
    }

    fn lowest_slot(&self, id: usize, bank: usize, placed: usize) -> Option<Slot> {
        let buffer = Some(&self.buffers[id]).filter(|buffer| buffer.allows(bank))?;
        let capacity = self.capacities[bank].min(self.ample);
        let mut offset = buffer.lowest_offset(0, capacity)?;
        // One round settles it, unless a gap's window lets it past a buffer that it later meets.
        loop {
            let before = offset;
            for &other in &self.order[..placed] {
                let (other, slot) = (&self.buffers[other as usize], self.slots[other as usize]);
                if usize::from(slot.bank) == bank
                    && let Some((_, next)) = buffer.clash(offset, other, slot.offset)
                {
                    offset = buffer.lowest_offset(next, capacity)?;
                }
            }
            if offset == before {
                return Some(buffer.slot(bank, offset));
            }
        }
    }
}
