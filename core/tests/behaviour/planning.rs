//! Planning ahead of time. Small problems are compared with brute force in `tests/models`.

use std::ops::ControlFlow;
use stowmem_core::plan::{
    Arena, Buffer, Fault, Gap, Misfit, Plan, PlanError, Planner, Slot, UNBOUNDED, check, greedy,
    request,
};
use stowmem_core::{Error, Growing, Heap, Pool, backend::Window};

/// Tiles `height` bytes by `moments` with no hole, and gives each buffer with its offset.
fn tiling(seed: u64, moments: usize, height: u64) -> Vec<(Buffer<'static>, u64)> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let (mut skyline, mut tiles) = (vec![0; moments], Vec::new());
    while let Some(level) = skyline.iter().copied().min().filter(|&it| it < height) {
        let lower = skyline.iter().position(|&it| it == level).unwrap();
        let width = skyline[lower..].iter().take_while(|&&it| it == level);
        let upper = lower + rng.usize(1..=8).min(width.count());
        // Often it ends level with its neighbour, so that later tiles can bridge the two.
        let step = skyline[lower.saturating_sub(1)] - level;
        let size = match step > 0 && rng.bool() {
            true => step,
            false => rng.u64(1..=height / 4).min(height - level),
        };
        skyline[lower..upper].fill(level + size);
        tiles.push((Buffer::new(size, lower as i64..upper as i64), level));
    }
    rng.shuffle(&mut tiles);
    tiles
}

/// A problem whose best plan is `height`, with no slack at any moment.
fn tight(seed: u64, moments: usize, height: u64) -> Vec<Buffer<'static>> {
    let tiles = tiling(seed, moments, height);
    tiles.into_iter().map(|(buffer, _)| buffer).collect()
}

fn checked(planner: Planner<'_>, buffers: &[Buffer<'_>], capacities: &[u64]) -> Plan {
    let plan = planner.banks(capacities).plan(buffers).unwrap();
    assert_eq!(check(buffers, capacities, &plan.slots), Ok(()));
    plan
}

fn quick(buffers: &[Buffer<'_>], capacities: &[u64]) -> Result<Vec<Slot>, PlanError> {
    let mut slots = vec![Slot::default(); buffers.len()];
    greedy(buffers, capacities, &mut slots, &mut vec![0; buffers.len()])?;
    assert_eq!(check(buffers, capacities, &slots), Ok(()));
    Ok(slots)
}

fn misfit(planner: Planner<'_>, buffers: &[Buffer<'_>]) -> Misfit {
    match planner.plan(buffers) {
        Err(PlanError::DoesNotFit(misfit)) => misfit,
        other => panic!("{other:?}"),
    }
}

#[test]
fn the_search_finds_plans_with_no_slack_where_greedy_does_not() {
    let mut greedy_lost = 0;
    for seed in 0..12 {
        let constrain = |(id, (buffer, offset)): (usize, (Buffer<'static>, u64))| match seed % 3 {
            1 if offset % 4 == 0 => buffer.align(4),
            2 if id % 8 == 0 => buffer.at(offset),
            _ => buffer,
        };
        let tiles = tiling(seed, 16, 24).into_iter();
        let buffers: Vec<_> = tiles.enumerate().map(constrain).collect();
        let summary = checked(Planner::new(), &buffers, UNBOUNDED).summary;
        assert_eq!((summary.arena_bytes, summary.proved_best), (24, true));
        greedy_lost += usize::from(quick(&buffers, &[24]).is_err());
    }
    assert!(greedy_lost >= 6, "{greedy_lost}");
}

#[test]
fn many_hard_parts_under_one_long_lived_buffer_are_solved_apart() {
    let mut buffers = vec![Buffer::new(1000, 0..12 * 60)];
    for part in 0..60 {
        let shifted =
            |it: Buffer<'_>| Buffer::new(it.size, it.lower + 12 * part..it.upper + 12 * part);
        buffers.extend(tight(part as u64, 12, 40).into_iter().map(shifted));
    }
    let plan = checked(Planner::new(), &buffers, UNBOUNDED);
    assert_eq!(plan.summary.arena_bytes, 1040);
}

#[test]
fn a_large_problem_has_a_close_plan_before_any_step() {
    let mut rng = fastrand::Rng::with_seed(1);
    let buffer = |at| Buffer::new(rng.u64(1..1 << 20), at..at + rng.i64(1..8000));
    let mut buffers: Vec<_> = (0..20_000).map(buffer).collect();
    buffers[0].offset = Some(0);
    for capacities in [UNBOUNDED, &[1 << 24, u64::MAX]] {
        let summary = checked(Planner::new().steps(0), &buffers, capacities).summary;
        assert!(summary.arena_bytes < summary.lower_bound / 10 * 11);
    }
}

#[test]
fn a_stopped_run_gives_its_best_and_its_steps_give_that_again() {
    let buffers = tight(3, 60, 1000);
    for (capacities, calls) in [(UNBOUNDED, 1), (UNBOUNDED, 12), (&[400, u64::MAX][..], 2)] {
        let mut heard = Vec::new();
        let stopped = Planner::new()
            .banks(capacities)
            .plan_watched(&buffers, |status| {
                heard.push(status.arena_bytes.unwrap_or(u64::MAX));
                match heard.len() == calls {
                    true => ControlFlow::Break(()),
                    false => ControlFlow::Continue(()),
                }
            });
        let stopped = stopped.unwrap();
        assert_eq!(heard.len(), calls);
        assert!(stopped.summary.arena_bytes <= heard[calls - 1]);
        let again = checked(Planner::new().steps(stopped.steps), &buffers, capacities);
        assert_eq!(again, stopped);
    }
}

#[test]
fn a_capacity_ends_the_work_at_the_first_plan_that_fits() {
    let buffers = tight(3, 60, 1000);
    let plan = checked(Planner::new().any_that_fits(), &buffers, &[5000]);
    assert!(plan.steps < 1_000_000 && !plan.summary.proved_best);
    let hurried = misfit(Planner::new().banks(&[1000]).steps(0), &buffers);
    assert!(!hurried.proved && hurried.to_string().contains("not proved"));
}

#[test]
fn gaps_and_what_is_outside_their_windows_are_lent_out() {
    let (idle, partly) = ([Gap::new(2..4)], [Gap::new(2..4).keeping(60..100)]);
    for (gaps, guest) in [(&idle, 100), (&partly, 60)] {
        let buffers = [Buffer::new(100, 0..6).gaps(gaps), Buffer::new(guest, 2..4)];
        assert!(
            checked(Planner::new(), &buffers, &[100])
                .summary
                .proved_best
        );
        assert!(quick(&buffers, &[100]).is_ok());
    }
}

#[test]
fn the_most_used_buffers_get_the_first_bank_that_they_allow() {
    let buffers = [
        Buffer::new(64, 0..4).uses(2),
        Buffer::new(32, 0..4).uses(90),
        Buffer::new(32, 0..4).uses(1).banks(0b001),
        Buffer::new(8, 0..4).uses(1000).banks(0b100),
        Buffer::new(64, 4..5),
    ];
    let capacities = [64, 64, 1 << 30];
    let plan = checked(Planner::new(), &buffers, &capacities);
    for slots in [plan.slots, quick(&buffers, &capacities).unwrap()] {
        let banks: Vec<_> = slots.iter().map(|slot| slot.bank).collect();
        assert_eq!(banks, [1, 0, 0, 2, 0]);
    }
}

#[test]
fn banks_are_filled_by_use_before_any_step() {
    // At each moment the smaller of two is used more, and the first bank holds only one.
    let pair = |at| {
        [
            Buffer::new(64, at..at + 1),
            Buffer::new(48, at..at + 1).uses(9),
        ]
    };
    let buffers: Vec<_> = (0..1000).flat_map(pair).collect();
    let plan = checked(Planner::new().steps(0), &buffers, &[64, 1 << 30]);
    let banks: Vec<_> = plan.slots.iter().map(|slot| slot.bank).collect();
    assert_eq!(banks, [1, 0].repeat(1000));
}

#[test]
fn banks_with_fixed_offsets_have_a_plan_before_any_step() {
    let free = Buffer::new(100, 0..2);
    for pair in [
        [free.at(0), free],
        [free.at(0), free.at(0)],
        [free.at(900).banks(0b10), free],
        [free.at(900).banks(0b01), free.banks(0b01)],
    ] {
        for copies in [1, 1000] {
            let later = |copy: i64| {
                pair.map(|mut it| {
                    (it.lower, it.upper) = (2 * copy, 2 * copy + 2);
                    it
                })
            };
            let buffers: Vec<_> = (0..copies).flat_map(later).collect();
            let plan = checked(Planner::new().steps(0), &buffers, &[1000, 1000]);
            let stopping = Planner::new().banks(&[1000, 1000]);
            assert_eq!(
                stopping.plan_watched(&buffers, |_| ControlFlow::Break(())),
                Ok(plan)
            );
        }
    }
}

#[test]
fn a_later_bank_stays_empty_if_the_search_can_do_without_it() {
    let (buffers, capacities) = (tight(0, 16, 24), [24, 1000]);
    let overflows = |slots: &[Slot]| slots.iter().any(|slot| slot.bank == 1);
    assert!(overflows(&quick(&buffers, &capacities).unwrap()));
    assert!(!overflows(
        &checked(Planner::new(), &buffers, &capacities).slots
    ));
}

#[test]
fn a_misfit_names_the_moment_and_the_buffers_in_the_way() {
    let buffers = [
        Buffer::new(60, 0..8).banks(1),
        Buffer::new(500, 0..8),
        Buffer::new(30, 1..3).banks(1),
        Buffer::new(50, 5..7).banks(1),
    ];
    let full = misfit(Planner::new().banks(&[100, 1000]), &buffers);
    assert_eq!((full.proved, full.moment, full.banks), (true, 5, 1));
    assert_eq!((full.live_bytes, full.capacity_bytes), (110, 100));
    assert_eq!(full.in_the_way(&buffers).collect::<Vec<_>>(), [0, 3]);

    // The bytes are there, but not in one piece.
    let split = [Buffer::new(10, 0..9).at(45), Buffer::new(50, 4..5)];
    let cramped = misfit(Planner::new().banks(&[100]), &split);
    assert_eq!((cramped.proved, cramped.moment), (true, 4));
    assert_eq!(cramped.in_the_way(&split).count(), 2);
}

#[test]
fn a_malformed_buffer_is_named_by_every_planner() {
    let good = Buffer::new(8, 0..4);
    let (outside, wide) = ([Gap::new(3..5)], [Gap::new(1..2).keeping(0..9)]);
    let mut backward = good;
    backward.lower = 5;
    for (bad, expected) in [
        (backward, Fault::BackwardLifetime),
        (good.align(0), Fault::ZeroAlignment),
        (good.align(8).at(4), Fault::MisalignedOffset),
        (good.gaps(&outside), Fault::MisplacedGap),
        (good.gaps(&wide), Fault::MisplacedWindow),
        (good.banks(2), Fault::NoBank),
        (Buffer::new(u64::MAX, 0..1), Fault::Overflow),
        (good.at(u64::MAX - 3), Fault::Overflow),
    ] {
        let error = Planner::new().plan(&[good, bad]).unwrap_err();
        assert!(matches!(error, PlanError::Invalid { buffer: 1, fault, .. } if fault == expected));
        assert_eq!(quick(&[good, bad], UNBOUNDED), Err(error));
    }
    let clashing = [good.at(0), good, Buffer::new(8, 2..3).at(7)];
    let error = Planner::new().plan(&clashing).unwrap_err();
    let words = "buffer 2: at its offset it overlaps buffer 0 at moment 2";
    assert_eq!(error.to_string(), words);
    assert_eq!(quick(&clashing, UNBOUNDED), Err(error));
    assert!(Planner::new().banks(&[]).plan(&[good]).is_err());
    assert!(greedy(&[good], UNBOUNDED, &mut [], &mut [0]).is_err());
}

#[test]
fn the_checker_refuses_a_slot_that_an_arena_would_misalign() {
    let buffers = [Buffer::new(8, 0..1).align(64)];
    for align in [0, 1, 96] {
        let error = check(&buffers, UNBOUNDED, &[Slot::new(0, 0, 8, align)]).unwrap_err();
        assert!(matches!(
            error,
            PlanError::Invalid {
                fault: Fault::WrongSlot,
                ..
            }
        ));
    }
}

#[test]
fn nothing_and_empty_lifetimes_are_planned() {
    assert!(checked(Planner::new(), &[], &[0]).summary.proved_best);
    let buffers = [
        Buffer::new(8, 3..3),
        Buffer::new(8, 0..9),
        Buffer::new(0, 0..9),
    ];
    assert_eq!(
        checked(Planner::new(), &buffers, UNBOUNDED)
            .summary
            .arena_bytes,
        8
    );
}

#[test]
fn an_arena_gives_out_a_plan_from_a_pools_block() {
    let buffers = [Buffer::new(100, 0..2), Buffer::new(5000, 1..3).align(4096)];
    let slots = checked(Planner::new(), &buffers, UNBOUNDED).slots;
    let mut pool = Pool::new(Heap::<Growing>::new(), Window::new(1 << 30, 1 << 30));
    let block = pool.alloc(request(&slots, 0)).unwrap();
    let base = block.address();
    let arena = Arena::bind(&slots, 0, block).unwrap();
    let addresses = [0, 1, 2].map(|id| arena.address(id));
    assert_eq!(addresses, [Some(base + 5000), Some(base), None]);
    assert_eq!(arena.range(0), Some(5000..5100));
    pool.free(arena.into_memory()).unwrap();

    for memory in [0..5099, 64..9000, u64::MAX - 4095..u64::MAX] {
        let refused = Arena::bind(&slots, 0, memory.clone()).unwrap_err();
        assert!(matches!(refused.error, Error::InvalidArgument(_)) && refused.value == memory);
    }
    assert_eq!(Arena::bind(&slots, 1, 0..0).unwrap().address(0), None);
}
