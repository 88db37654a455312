//! The planners and the checker, against trying every offset of every buffer in a small problem.

use crate::{Counts, Target, steps};
use stowmem::core::plan::{Buffer, Gap, PlanError, Planner, Slot, check, greedy};

/// Up to seven buffers, with every kind of constraint. One script in eight has extreme figures.
pub static PLANNER: Target = Target {
    run,
    seed: |seed| stowmem_testkit::model::script(seed, 7),
};

const MOMENTS: usize = 10;
/// Every problem that fits at all fits in a bank of this size.
const ROOMY: u64 = 64;

fn run(script: &[u8]) -> Counts {
    let ([layout, first, second, features], rows) = steps(script);
    let rows = &rows[..rows.len().min(7)];
    let capacities = match layout % 4 {
        0 | 1 => vec![ROOMY],
        2 => vec![4 + u64::from(first % 10)],
        _ => [first, second].map(|byte| u64::from(byte % 8)).to_vec(),
    };
    let gaps: Vec<_> = rows.iter().map(gap).collect();
    let buffer = |index: usize| buffer(&rows[index], &gaps[index], features);
    let mut buffers: Vec<_> = (0..rows.len()).map(buffer).collect();
    if layout / 4 % 8 == 0 {
        (buffers.iter_mut().zip(rows)).for_each(|(buffer, row)| stretch(buffer, row));
        return survives(&buffers, &vec![u64::MAX >> (first % 4); capacities.len()]);
    }
    let mut counts = survives(&buffers, &capacities);
    let exists = |capacities: &[u64]| fits(&buffers, capacities, [[0; MOMENTS]; 2]);
    // The search doesn't tuck one buffer under another's window, and then claims nothing.
    let is_complete = (buffers.iter().flat_map(|it| it.gaps)).all(|gap| gap.kept_start == 0);
    let planner = Planner::new().banks(&capacities);
    match planner.plan(&buffers) {
        Ok(plan) => {
            judge_the_checker(&buffers, &capacities, plan.slots.clone(), second);
            let summary = plan.summary;
            assert!(summary.proved_best || !is_complete || capacities.len() > 1);
            if let Some(less) = summary.lower_bound.checked_sub(1) {
                let split = |first: u64| match capacities[..] {
                    [_] => vec![less],
                    _ => vec![first.min(capacities[0]), (less - first).min(capacities[1])],
                };
                let splits = if capacities.len() == 1 { 0 } else { less };
                assert!(!(0..=splits).any(|first| exists(&split(first))));
            }
            let load = |at| buffers.iter().map(|it| it.bytes_at(at)).sum::<u64>();
            let is_over = (0..MOMENTS as i64).all(|at| load(at) < summary.lower_bound);
            counts.add("bounds over the load", is_over);
        }
        Err(PlanError::DoesNotFit(misfit)) => {
            assert!(misfit.proved || !is_complete);
            assert!(!misfit.proved || !exists(&capacities));
            let searched = misfit.live_bytes <= misfit.capacity_bytes && misfit.buffer.is_none();
            counts.add("proofs by search", misfit.proved && searched);
        }
        Err(error) => assert!(!exists(&capacities), "{error}"),
    }
    counts
}

fn lifetime(&[when, ..]: &[u8; 4]) -> (i64, i64) {
    let lower = i64::from(when % 5);
    (
        lower,
        lower + [0, 1, 2, 2, 3, 3, 4, 5][usize::from(when / 5 % 8)],
    )
}

fn size(&[_, size, ..]: &[u8; 4]) -> u64 {
    [0, 1, 1, 2, 2, 3, 3, 4][usize::from(size % 8)]
}

fn gap(row: &[u8; 4]) -> Vec<Gap> {
    let ((lower, upper), byte) = (lifetime(row), row[3]);
    let from = (lower + i64::from(byte % 3)).min(upper);
    let gap = Gap::new(from..(from + 1 + i64::from(byte / 3 % 2)).min(upper));
    let windows = [0..0, 0..0, 0..size(row) / 2, size(row) / 2..size(row)];
    (windows.get(usize::from(byte / 6 % 8)).cloned()).map_or(vec![], |it| vec![gap.keeping(it)])
}

fn buffer<'a>(row: &[u8; 4], gaps: &'a [Gap], features: u8) -> Buffer<'a> {
    let ((lower, upper), &[_, a, b, _]) = (lifetime(row), row);
    let align = match features % 4 {
        0 => 1,
        1 => 2,
        _ => [1, 2, 3, 4][usize::from(a / 8 % 4)],
    };
    let mut buffer = Buffer::new(size(row), lower..upper).align(align);
    if features & 4 != 0 {
        buffer = buffer.gaps(gaps).uses((b / 64).into());
    }
    if features & 8 != 0 && b % 4 == 0 {
        buffer = buffer.at(u64::from(b / 4 % 3) * align);
    }
    if features & 48 == 0 {
        buffer = buffer.banks([1, 3, 3, 3, 3, 3, 3, 2][usize::from(a / 32)]);
    }
    buffer
}

fn stretch(buffer: &mut Buffer<'_>, &[a, b, c, d]: &[u8; 4]) {
    let huge = (u64::MAX >> (c % 8)) - u64::from(d % 2);
    match (a ^ b) % 8 {
        0 | 1 => buffer.size = huge,
        2 => buffer.align = huge.wrapping_add(1),
        3 => buffer.offset = Some(huge),
        4 => (buffer.lower, buffer.upper) = (i64::MIN, i64::MAX),
        5 if d % 4 == 0 => buffer.lower = i64::MAX,
        _ => {}
    }
}

/// Every planner gives an error or a plan that the checker passes, and a proof is never belied.
fn survives(buffers: &[Buffer<'_>], capacities: &[u64]) -> Counts {
    let mut slots = vec![Slot::default(); buffers.len()];
    let quick = greedy(buffers, capacities, &mut slots, &mut [0; 7]).map(|it| (slots, it));
    let planner = Planner::new().banks(capacities);
    let planners = [0, 20_000, 20_000_000].map(|steps| planner.steps(steps));
    let plans = planners.into_iter().chain([planners[2].any_that_fits()]);
    let plans = plans.map(|it| it.plan(buffers).map(|plan| (plan.slots, plan.summary)));
    let (mut counts, mut bound, mut smallest) = (Counts::new(), 0, u64::MAX - 1);
    for outcome in plans.chain([quick]) {
        match outcome {
            Ok((slots, summary)) => {
                assert_eq!(check(buffers, capacities, &slots), Ok(()));
                bound = bound.max(summary.lower_bound);
                smallest = smallest.min(summary.arena_bytes);
                counts.add("plans", true);
            }
            Err(PlanError::DoesNotFit(misfit)) if !misfit.proved => {}
            Err(error) => {
                counts.add("clashes", matches!(error, PlanError::Clash { .. }));
                bound = u64::MAX;
            }
        }
    }
    assert!(counts.get("plans") == 0 || bound <= smallest);
    counts
}

/// A bit for each byte that is taken, at each moment.
type Taken = [u128; MOMENTS];

fn take(buffer: &Buffer<'_>, offset: u64, mut taken: Taken) -> Option<Taken> {
    for moment in buffer.lower..buffer.upper {
        let gap = (buffer.gaps.iter()).find(|gap| (gap.lower..gap.upper).contains(&moment));
        let (start, end) = gap.map_or((0, buffer.size), |gap| (gap.kept_start, gap.kept_end));
        let bytes = ((1 << end) - (1 << start)) << offset;
        if taken[moment as usize] & bytes != 0 {
            return None;
        }
        taken[moment as usize] |= bytes;
    }
    Some(taken)
}

fn may_have(buffer: &Buffer<'_>, capacities: &[u64], bank: usize, offset: u64) -> bool {
    buffer.banks >> bank & 1 == 1
        && offset.is_multiple_of(buffer.align)
        && offset + buffer.size <= capacities[bank]
        && buffer.offset.is_none_or(|fixed| fixed == offset)
}

/// Tries every place for every buffer, taking first the one that has the fewest.
fn fits(buffers: &[Buffer<'_>], capacities: &[u64], taken: [Taken; 2]) -> bool {
    let places = |buffer: &Buffer<'_>| {
        let mut places = Vec::new();
        for (bank, &capacity) in capacities.iter().enumerate() {
            let offsets = (0..=capacity).filter(|&at| may_have(buffer, capacities, bank, at));
            for after in offsets.filter_map(|at| take(buffer, at, taken[bank])) {
                let mut place = taken;
                place[bank] = after;
                places.push(place);
            }
        }
        places.dedup();
        places
    };
    let each = buffers.iter().map(places).enumerate();
    let Some((index, places)) = each.min_by_key(|(_, places)| places.len()) else {
        return true;
    };
    let others = [&buffers[..index], &buffers[index + 1..]].concat();
    (places.into_iter()).any(|taken| fits(&others, capacities, taken))
}

/// Moves one buffer of a plan, and sees that the checker notices just what the model does.
fn judge_the_checker(buffers: &[Buffer<'_>], capacities: &[u64], mut slots: Vec<Slot>, byte: u8) {
    if let Some(slot) = slots.get_mut(usize::from(byte % 8)) {
        slot.offset = (byte / 8 % 8).into();
    }
    let mut taken = [[0; MOMENTS]; 2];
    let is_right = buffers.iter().zip(&slots).all(|(buffer, slot)| {
        let bank = usize::from(slot.bank);
        let after = take(buffer, slot.offset, taken[bank]);
        taken[bank] = after.unwrap_or_default();
        after.is_some() && may_have(buffer, capacities, bank, slot.offset)
    });
    assert_eq!(check(buffers, capacities, &slots).is_ok(), is_right);
}
