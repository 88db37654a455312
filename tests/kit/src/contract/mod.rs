//! The promises of the backend traits, as one suite for any backend.
//!
//! The suite covers whichever optional traits the backend offers, and keeps all their
//! rules itself. It wants a backend that nobody else is using, with room for 1 MiB and
//! for sixteen granules or pages, and it gives everything back. A device of up to 256 MiB
//! is also filled.
//!
//! ```
//! let report = stowmem_testkit::contract::check(&stowmem_sim::Sim::new())?;
//! println!("{report}");
//! # Ok::<(), stowmem_testkit::Failure>(())
//! ```

mod access;
mod graphs;
mod pages;
mod regions;
mod rig;
mod streams;

use crate::Failure;
use rig::{Outcome, Rig, Stop};
use std::fmt;
use stowmem_core::Backend;

type Clause = (&'static str, fn(&Rig<'_>) -> Outcome);

macro_rules! clauses {
    ($($module:ident: $($name:ident),+;)+) => {
        &[$($((stringify!($name), $module::$name)),+),+]
    };
}

const CLAUSES: &[Clause] = clauses! {
    regions:
        regions_are_large_enough_aligned_and_apart,
        any_request_gives_a_region_or_an_error,
        more_than_the_capacity_is_out_of_memory,
        a_full_device_says_so_and_recovers;
    access:
        regions_keep_their_own_bytes,
        fills_and_copies_touch_exactly_their_range,
        host_pointers_lead_to_the_same_bytes,
        host_memory_is_a_backend_that_the_host_can_use;
    pages:
        reservations_are_aligned_apart_and_free,
        bad_page_sizes_are_errors,
        mapped_chunks_join_into_one_range,
        a_row_maps_as_many_chunks_as_it_says,
        a_chunk_can_move_to_another_address;
    streams:
        stream_numbers_are_never_reused,
        a_new_event_is_finished,
        a_stream_runs_its_work_in_order,
        nothing_is_reported_finished_early,
        work_reported_finished_has_left_its_bytes,
        a_wait_outlives_the_event_that_it_was_for,
        a_destroyed_stream_finishes_its_work,
        timing_events_span_their_work;
    graphs:
        captured_work_runs_only_when_launched,
        a_capture_survives_allocation_and_other_streams,
        a_captured_task_runs_at_each_launch;
};

/// Runs the suite.
///
/// # Errors
/// The first promise that the backend breaks.
pub fn check(backend: &dyn Backend) -> Result<Report, Failure> {
    let mut report = Report::default();
    for &(clause, test) in CLAUSES {
        report.note(clause, Rig::run(backend, test))?;
    }
    Ok(report)
}

/// Runs the suite, and also uses the backend from several threads at once.
///
/// # Errors
/// The first promise that the backend breaks.
pub fn check_shared(backend: &(dyn Backend + Sync)) -> Result<Report, Failure> {
    let mut report = check(backend)?;
    let outcome = regions::any_thread_may_call(backend);
    report.note("any_thread_may_call", outcome)?;
    Ok(report)
}

/// Checks the promise that two backends make together, such as two devices of one kind:
/// if they name the same event family, each one's streams wait for the other's events.
///
/// # Errors
/// The promise, if they break it.
pub fn check_pair(first: &dyn Backend, second: &dyn Backend) -> Result<Report, Failure> {
    let outcome = Rig::run(first, |first| {
        Rig::run(second, |second| {
            streams::waits_for_its_family(first, second)?;
            streams::waits_for_its_family(second, first)
        })
    });
    let mut report = Report::default();
    report.note("a_family_shares_its_events", outcome)?;
    Ok(report)
}

/// What the suite did, on a backend that broke no promise.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The names of the clauses that held.
    pub passed: Vec<&'static str>,
    /// The clauses that didn't apply, each with what the backend lacks for it.
    pub skipped: Vec<(&'static str, &'static str)>,
}

impl Report {
    fn note(&mut self, clause: &'static str, outcome: Outcome) -> Result<(), Failure> {
        match outcome {
            Ok(()) => self.passed.push(clause),
            Err(Stop::Lacks(what)) => self.skipped.push((clause, what)),
            Err(Stop::Broken(detail)) => {
                return Err(Failure {
                    clause: Some(clause),
                    detail,
                });
            }
        }
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (passed, skipped) = (self.passed.len(), self.skipped.len());
        write!(f, "{passed} clauses held, {skipped} skipped")?;
        for (clause, what) in &self.skipped {
            write!(f, "\n  skipped {clause}: needs {what}")?;
        }
        Ok(())
    }
}
