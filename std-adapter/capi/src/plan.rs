//! Offsets for buffers whose sizes and lifetimes are known ahead of time.

use crate::args::{Growable, array, array_mut, checked_size, known_flags, read, required, write};
use crate::status::{Failure, STOWMEM_OUT_OF_MEMORY, guard, stowmem_status};
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};
use stowmem::core::plan::{
    Buffer, Gap, Misfit, Plan, PlanError, Planner, Slot, Status, UNBOUNDED, check, request,
};

/// In a problem's flags: stop at the first plan that fits, rather than look for the smallest.
pub const STOWMEM_PLAN_ANY_THAT_FITS: u64 = 1;

/// A time during a buffer's life when others may have its memory. It never grows.
#[repr(C)]
pub struct stowmem_plan_gap {
    /// The first idle moment.
    pub lower: i64,
    /// The first moment after the gap.
    pub upper: i64,
    /// The first byte of a window of the buffer that stays in use.
    pub kept_start: u64,
    /// The byte after that window.
    pub kept_end: u64,
}

/// A buffer to be planned. Its id is its index among the others. It never grows.
#[repr(C)]
pub struct stowmem_plan_buffer {
    /// Its length.
    pub bytes: u64,
    /// The first moment at which it is live, in any unit.
    pub lower: i64,
    /// The first moment at which it no longer is.
    pub upper: i64,
    /// Its offset is a multiple of this. By default 1.
    pub alignment: u64,
    /// How often it is read or written. The most used get the first banks. By default 1.
    pub uses: u64,
    /// Bit `n` is set if it may be in bank `n`. By default it may be in any.
    pub banks: u32,
    /// Nonzero if it must be at `offset`.
    pub is_fixed: u32,
    /// See `is_fixed`.
    pub offset: u64,
    /// When it is idle, in order of time.
    pub gaps: *const stowmem_plan_gap,
    /// How many `gaps` there are.
    pub gap_count: usize,
}

/// Where a plan puts one buffer. It never grows.
#[repr(C)]
#[derive(Default)]
pub struct stowmem_plan_slot {
    /// Its first byte, from the bank's start.
    pub offset: u64,
    /// Which bank; 0 if there is only one.
    pub bank: u32,
    /// When no plan fits: 1 if the buffer needs the banks that are short, at `misfit_moment`.
    pub is_in_the_way: u32,
}

/// Hears how planning is going, about once a millisecond. `arena_bytes` is the size of the best plan
/// so far, or `STOWMEM_UNLIMITED`. Return nonzero to stop with that plan.
pub type stowmem_plan_progress = Option<
    unsafe extern "C" fn(user: *mut c_void, steps: u64, arena_bytes: u64, lower_bound: u64) -> i32,
>;

/// What to plan, and how hard to try.
#[repr(C)]
#[derive(Default)]
pub struct stowmem_plan_problem {
    /// `sizeof` this struct.
    pub size: usize,
    /// The buffers.
    pub buffers: *const stowmem_plan_buffer,
    /// How many `buffers` there are.
    pub buffer_count: usize,
    /// The bytes of each bank, the preferred first.
    pub capacities: *const u64,
    /// How many `capacities` there are, up to 32. By default there is one bank, of any size.
    pub bank_count: usize,
    /// `STOWMEM_PLAN_ANY_THAT_FITS`, or 0.
    pub flags: u64,
    /// Limits the work, and gives the same plan on every machine. By default a few seconds'
    /// worth, or no limit if there is a timeout. One quick pass is always made.
    pub steps: u64,
    /// Stops with the best plan so far after this long. By default never.
    pub timeout_ms: u64,
    /// Called on the planning thread, if it is not null.
    pub progress: stowmem_plan_progress,
    /// Passed to `progress`.
    pub user: *mut c_void,
}

// SAFETY: it starts with its size, and is all whole words of which any bits are valid.
unsafe impl Growable for stowmem_plan_problem {}

/// How good a plan is, or why there is none.
#[repr(C)]
#[derive(Default)]
pub struct stowmem_plan_result {
    /// `sizeof` this struct.
    pub size: usize,
    /// The bytes that the plan needs, in all banks together.
    pub arena_bytes: u64,
    /// No plan needs fewer.
    pub lower_bound: u64,
    /// 1 if it is certain that the plan is the smallest or, when none fits, that none can.
    pub is_proved: u64,
    /// The work that it took. With these as the problem's `steps`, the same plan is made again.
    pub steps: u64,
    /// The bytes to allocate for each bank.
    pub bank_bytes: [u64; 32],
    /// The alignment to allocate them at.
    pub bank_alignments: [u64; 32],
    /// When no plan fits: the moment that is too full, or where the search failed most often.
    pub misfit_moment: i64,
    /// When no plan fits: a bit for each bank that is short of room.
    pub misfit_banks: u64,
    /// When no plan fits: the bytes that need those banks at that moment.
    pub misfit_live_bytes: u64,
}

// SAFETY: it starts with its size, and is all whole words of which any bits are valid.
unsafe impl Growable for stowmem_plan_result {}

impl From<PlanError> for Failure {
    fn from(error: PlanError) -> Self {
        match error {
            PlanError::DoesNotFit(_) => Self::new(STOWMEM_OUT_OF_MEMORY, error.to_string()),
            _ => Self::invalid(error.to_string()),
        }
    }
}

/// Gives `body` a copy of the caller's problem, of its buffers and of its capacities.
unsafe fn with_problem(
    problem: *const stowmem_plan_problem,
    body: impl FnOnce(&stowmem_plan_problem, &[Buffer<'_>], &[u64]) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let problem = required((!problem.is_null()).then_some(problem), "the problem")?;
    // SAFETY: A3.
    let problem = unsafe { read(problem) }?;
    known_flags(problem.flags, STOWMEM_PLAN_ANY_THAT_FITS)?;
    // SAFETY: A3.
    let given = unsafe { array(problem.buffers, problem.buffer_count, "buffers") }?;
    // SAFETY: A3.
    let capacities = match unsafe { array(problem.capacities, problem.bank_count, "capacities") }? {
        [] => UNBOUNDED.to_vec(),
        capacities => capacities.to_vec(),
    };

    let mut gaps = Vec::new();
    for (id, buffer) in given.iter().enumerate() {
        // SAFETY: A3.
        let own = unsafe { array(buffer.gaps, buffer.gap_count, "gaps") }
            .map_err(|_| Failure::invalid(format!("buffer {id}: gaps is null, or too long")))?;
        let gap = |it: &stowmem_plan_gap| {
            Gap::new(it.lower..it.upper).keeping(it.kept_start..it.kept_end)
        };
        gaps.extend(own.iter().map(gap));
    }
    let mut gaps = &gaps[..];
    let buffers = given.iter().map(|it| {
        let mut buffer = Buffer::new(it.bytes, it.lower..it.upper)
            .align(it.alignment.max(1))
            .uses(it.uses.max(1))
            .banks(if it.banks == 0 { u32::MAX } else { it.banks })
            .gaps(gaps.split_off(..it.gap_count).unwrap_or_default());
        buffer.offset = (it.is_fixed != 0).then_some(it.offset);
        buffer
    });
    body(&problem, &buffers.collect::<Vec<_>>(), &capacities)
}

impl stowmem_plan_problem {
    fn solve(&self, buffers: &[Buffer<'_>], capacities: &[u64]) -> Result<Plan, PlanError> {
        let mut planner = Planner::new().banks(capacities);
        if self.flags & STOWMEM_PLAN_ANY_THAT_FITS != 0 {
            planner = planner.any_that_fits();
        }
        planner = match (self.steps, self.timeout_ms) {
            (0, 0) => planner,
            (0, _) => planner.steps(u64::MAX),
            (steps, _) => planner.steps(steps),
        };
        let (started, timeout) = (Instant::now(), Duration::from_millis(self.timeout_ms));
        planner.plan_watched(buffers, |status: &Status| {
            let best = status.arena_bytes.unwrap_or(u64::MAX);
            // SAFETY: the caller gave this function, and this argument for it.
            let is_stopped = self.progress.is_some_and(|progress| unsafe {
                progress(self.user, status.steps, best, status.lower_bound) != 0
            });
            match is_stopped || (!timeout.is_zero() && started.elapsed() >= timeout) {
                true => ControlFlow::Break(()),
                false => ControlFlow::Continue(()),
            }
        })
    }
}

type Slots = [MaybeUninit<stowmem_plan_slot>];

fn describe_plan(plan: &Plan, banks: usize, slots: &mut Slots) -> stowmem_plan_result {
    for (to, slot) in slots.iter_mut().zip(&plan.slots) {
        to.write(stowmem_plan_slot {
            offset: slot.offset,
            bank: slot.bank.into(),
            is_in_the_way: 0,
        });
    }
    let mut result = stowmem_plan_result {
        arena_bytes: plan.summary.arena_bytes,
        lower_bound: plan.summary.lower_bound,
        is_proved: plan.summary.proved_best.into(),
        // As a limit, 0 would mean the default.
        steps: plan.steps.max(1),
        ..Default::default()
    };
    for bank in 0..banks {
        let needed = request(&plan.slots, bank as u8);
        result.bank_bytes[bank] = needed.size();
        result.bank_alignments[bank] = needed.alignment();
    }
    result
}

fn describe_misfit(misfit: &Misfit, of: &[Buffer<'_>], slots: &mut Slots) -> stowmem_plan_result {
    let mut in_the_way = misfit.in_the_way(of).peekable();
    for (id, to) in slots.iter_mut().enumerate() {
        to.write(stowmem_plan_slot {
            is_in_the_way: in_the_way.next_if_eq(&id).is_some().into(),
            ..Default::default()
        });
    }
    stowmem_plan_result {
        is_proved: misfit.proved.into(),
        misfit_moment: misfit.moment,
        misfit_banks: misfit.banks.into(),
        misfit_live_bytes: misfit.live_bytes,
        ..Default::default()
    }
}

/// Plans offsets into `slots`, which has one for each buffer. It needs no device, and `result`
/// may be null. A malformed buffer is `STOWMEM_INVALID_ARGUMENT`, with its id in the message.
/// If no plan fits, the call fails with `STOWMEM_OUT_OF_MEMORY`, and `result` and `slots` say why.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_plan_solve(
    problem: *const stowmem_plan_problem,
    slots: *mut stowmem_plan_slot,
    result: *mut stowmem_plan_result,
) -> stowmem_status {
    let solve = |problem: &stowmem_plan_problem, buffers: &[Buffer<'_>], capacities: &[u64]| {
        // SAFETY: A3. Nothing is read from them.
        let slots = unsafe { array_mut(slots.cast(), buffers.len(), "slots") }?;
        if !result.is_null() {
            // SAFETY: A3, and the struct starts with its size.
            checked_size(unsafe { result.cast::<usize>().read() })?;
        }
        let planned = problem.solve(buffers, capacities);
        let described = match &planned {
            Ok(plan) => describe_plan(plan, capacities.len(), slots),
            Err(PlanError::DoesNotFit(misfit)) => describe_misfit(misfit, buffers, slots),
            Err(error) => return Err((*error).into()),
        };
        if !result.is_null() {
            // SAFETY: A3.
            unsafe { write(result, &described) }?;
        }
        Ok(planned.map(drop)?)
    };
    // SAFETY: A3.
    guard(|| unsafe { with_problem(problem, solve) })
}

/// Checks that `slots`, from any planner, are a right plan for the problem's buffers and banks.
/// If not, it gives `STOWMEM_INVALID_ARGUMENT`, and the message names the buffers at fault.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_plan_check(
    problem: *const stowmem_plan_problem,
    slots: *const stowmem_plan_slot,
) -> stowmem_status {
    let verify = |_: &stowmem_plan_problem, buffers: &[Buffer<'_>], capacities: &[u64]| {
        // SAFETY: A3.
        let given = unsafe { array(slots, buffers.len(), "slots") }?;
        let slots = given.iter().zip(buffers).map(|(slot, buffer)| {
            // No problem has so many banks, so the checker refuses it.
            let bank = slot.bank.try_into().unwrap_or(u8::MAX);
            Slot::new(bank, slot.offset, buffer.size, buffer.align)
        });
        Ok(check(buffers, capacities, &slots.collect::<Vec<_>>())?)
    };
    // SAFETY: A3.
    guard(|| unsafe { with_problem(problem, verify) })
}
