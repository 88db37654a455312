//! `stowmem plan`: its options, its run, and what it prints.

use super::{
    Failure, Job,
    args::{Capacity, parse_capacity},
    refuse_to_overwrite, tell,
};
use crate::{
    plan::{self, Problem, STREAM_ORDER, bank_bytes, exactly},
    progress::Progress,
    text,
};
use clap::{Arg, ArgAction, ArgMatches, value_parser};
use serde_json::{Value, json};
use signal_hook::{consts::SIGINT, flag};
use std::{
    cmp::Reverse,
    ops::ControlFlow,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};
use stowmem::core::plan::{Buffer, Misfit, Plan, PlanError, Planner, Status, UNBOUNDED, check};

/// How many of the buffers in the way are named for people, and how many in JSON.
const NAMED: [usize; 2] = [10, 1000];

pub struct Options {
    outputs: Vec<PathBuf>,
    banks: Vec<u64>,
    align: Option<u64>,
    steps: Option<u64>,
    time: Option<Duration>,
    json: bool,
}

impl Options {
    pub fn args() -> [Arg; 5] {
        let option = |name, value, help| Arg::new(name).long(name).value_name(value).help(help);
        [
            option("output", "PLAN", "A file to write: Rust for .rs, C for .h, a drawing for .svg, or else CSV. It can be repeated")
                .short('o')
                .action(ArgAction::Append)
                .value_parser(value_parser!(PathBuf)),
            option("bank", "SIZE", "A memory bank's capacity. Repeat it for each bank, the preferred first")
                .action(ArgAction::Append)
                .conflicts_with("capacity")
                .value_parser(parse_bytes),
            option("align", "BYTES", "The alignment of buffers that name none [default: 1, or 256 for a trace's blocks]")
                .value_parser(value_parser!(u64).range(1..)),
            option("seconds", "N", "Stop after this long, with the best plan so far")
                .value_parser(parse_seconds),
            option("steps", "N", "Stop after this much work, which gives the same plan on every machine [default: 2000000000, or ten times that until a plan fits]")
                .value_parser(value_parser!(u64)),
        ]
    }

    pub fn from(matches: &ArgMatches) -> Self {
        let outputs = matches.get_many("output").unwrap_or_default();
        let banks = matches.get_many("bank").unwrap_or_default();
        Self {
            outputs: outputs.cloned().collect(),
            banks: banks.copied().collect(),
            align: matches.get_one("align").copied(),
            steps: matches.get_one("steps").copied(),
            time: matches.get_one("seconds").copied(),
            json: matches.get_flag("json"),
        }
    }
}

fn parse_bytes(text: &str) -> Result<u64, &'static str> {
    match parse_capacity(text) {
        Ok(Capacity::Bytes(bytes)) => Ok(bytes),
        _ => Err("expected whole bytes under 2^64, or a size such as 512KiB"),
    }
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok();
    (seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()))
        .ok_or("expected a number of seconds, such as 10 or 0.5")
}

/// Plans and writes the files. Gives the text to print, and whether a plan fits.
pub(super) fn run(
    job: &mut Job,
    input: &Path,
    options: &Options,
) -> Result<(String, bool), Failure> {
    for output in &options.outputs {
        refuse_to_overwrite(input, output, "plan")?;
        // Said now, rather than once the search is over.
        if output.is_dir() {
            return Err(format!("{}: it is a folder", output.display()).into());
        } else if !Path::new(".")
            .join(output)
            .parent()
            .is_some_and(Path::is_dir)
        {
            return Err(format!("{}: its folder doesn't exist", output.display()).into());
        }
    }
    let capacity = match job.capacity {
        Some(Capacity::Min) => None,
        _ => job.capacity(|replay| replay)?,
    };
    let capacities = match (capacity.as_slice(), &options.banks[..]) {
        ([], []) => UNBOUNDED,
        ([], banks) | (banks, _) => banks,
    };
    let mut planner = Planner::new().banks(capacities);
    if capacity.is_some() {
        planner = planner.any_that_fits();
    }
    if let Some(steps) = options.steps.or(options.time.map(|_| u64::MAX)) {
        planner = planner.steps(steps);
    }

    let gaps = plan::gaps(&job.trace);
    let problem = Problem::new(&job.trace, &gaps, options.align);
    let planned = match watched(planner, &problem.buffers, options.time, &mut job.progress)? {
        Ok(plan) => Ok(plan),
        Err(PlanError::DoesNotFit(misfit)) => Err(misfit),
        Err(error) => return Err(format!("{}: {}", input.display(), problem.explain(error)).into()),
    };
    job.progress.clear();
    if let Ok(plan) = &planned {
        check(&problem.buffers, capacities, &plan.slots)
            .map_err(|error| format!("internal error: the plan is wrong: {error}"))?;
        for output in &options.outputs {
            (problem.write(plan, output)).map_err(|why| format!("{}: {why}", output.display()))?;
        }
        if problem.assumes_stream_order() {
            tell(&format!("note: the plan assumes that {STREAM_ORDER}"));
        }
    }
    let printed = match options.json {
        true => format!("{}\n", to_json(job, &problem, &planned, capacity)),
        false => table(job, &problem, &planned, options),
    };
    Ok((printed, planned.is_ok()))
}

/// Shows progress, and stops when the time is up or at Ctrl-C. A second Ctrl-C ends the process.
fn watched(
    planner: Planner<'_>,
    buffers: &[Buffer<'_>],
    time: Option<Duration>,
    progress: &mut Progress,
) -> Result<Result<Plan, PlanError>, Failure> {
    let interrupted = Arc::new(AtomicBool::new(false));
    flag::register_conditional_default(SIGINT, Arc::clone(&interrupted))?;
    flag::register(SIGINT, Arc::clone(&interrupted))?;
    let started = Instant::now();
    progress.begin("planning".to_owned());
    Ok(planner.plan_watched(buffers, |status: &Status| {
        progress.show(|| match status.arena_bytes {
            Some(bytes) => format!("{} so far", text::bytes_over(bytes, status.lower_bound)),
            None => "nothing fits so far".to_owned(),
        });
        let is_late = time.is_some_and(|time| started.elapsed() >= time);
        match is_late || interrupted.load(Ordering::Relaxed) {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        }
    }))
}

/// The buffers in the way, the largest first.
fn in_the_way(problem: &Problem<'_>, misfit: &Misfit) -> Vec<usize> {
    let mut indices: Vec<_> = misfit.in_the_way(&problem.buffers).collect();
    indices.sort_by_key(|&index| Reverse(problem.buffers[index].size));
    indices
}

fn banks_of(misfit: &Misfit) -> Vec<u32> {
    (0..32)
        .filter(|bank| misfit.banks >> bank & 1 == 1)
        .collect()
}

fn table(
    job: &Job,
    problem: &Problem<'_>,
    planned: &Result<Plan, Misfit>,
    options: &Options,
) -> String {
    let mut rows = job.heading();
    rows.truncate(1);
    let mut add = |name: &str, value: String| rows.push([name.to_owned(), value]);
    add("buffers", text::count(problem.buffers.len()));
    match planned {
        Ok(plan) => {
            let (arena, bound) = (plan.summary.arena_bytes, plan.summary.lower_bound);
            let verdict = match plan.summary.proved_best {
                true => "proved best".to_owned(),
                false => format!("{:.4}x the lower bound", arena as f64 / bound as f64),
            };
            add("arena", format!("{}, {verdict}", exactly(arena)));
            add("lower bound", exactly(bound).to_string());
            for (bank, (bytes, &capacity)) in
                bank_bytes(plan).into_iter().zip(&options.banks).enumerate()
            {
                let used = format!("{} of {}", exactly(bytes), text::bytes(capacity));
                add(&format!("bank {bank}"), used);
            }
            add("steps", plan.steps.to_string());
            if problem.assumes_stream_order() {
                add(
                    "assumes",
                    "that streams run in the order of the trace".to_owned(),
                );
            }
            for output in &options.outputs {
                add("wrote", text::printable(&output.display().to_string()));
            }
        }
        Err(misfit) => {
            add("doesn't fit", misfit.to_string());
            if !options.banks.is_empty() {
                add("in banks", format!("{:?}", banks_of(misfit)));
            }
            let indices = in_the_way(problem, misfit);
            for &index in indices.iter().take(NAMED[0]) {
                let id = text::printable(&text::shortened(&problem.id(index)));
                let buffer = problem.buffers[index];
                let (size, lower, upper) = (text::bytes(buffer.size), buffer.lower, buffer.upper);
                add(
                    "in the way",
                    format!("buffer {id}: {size}, live from {lower} to {upper}"),
                );
            }
            if let Some(more @ 1..) = indices.len().checked_sub(NAMED[0]) {
                add("", format!("and {} smaller ones", text::count(more)));
            }
            if !misfit.proved {
                add("try", "more --seconds or --steps".to_owned());
            }
        }
    }
    text::table(&rows)
}

fn to_json(
    job: &Job,
    problem: &Problem<'_>,
    planned: &Result<Plan, Misfit>,
    capacity: Option<u64>,
) -> Value {
    let (mut object, plan) = (job.to_json(), planned.as_ref().ok());
    object["capacity"] = capacity.into();
    object["buffers"] = problem.buffers.len().into();
    object["fits"] = plan.is_some().into();
    object["arena_bytes"] = plan.map(|plan| plan.summary.arena_bytes).into();
    object["lower_bound"] = plan.map(|plan| plan.summary.lower_bound).into();
    object["proved_best"] = plan.map(|plan| plan.summary.proved_best).into();
    object["bank_bytes"] = plan.map(bank_bytes).into();
    object["steps"] = plan.map(|plan| plan.steps).into();
    object["assumes_stream_order"] = problem.assumes_stream_order().into();
    object["misfit"] = (planned.as_ref().err()).map_or(Value::Null, |misfit| {
        let indices = in_the_way(problem, misfit).into_iter().take(NAMED[1]);
        json!({
            "proved": misfit.proved,
            "moment": misfit.moment,
            "banks": banks_of(misfit),
            "capacity": misfit.capacity_bytes,
            "live": misfit.live_bytes,
            "in_the_way": indices.map(|index| problem.id(index)).collect::<Vec<_>>(),
        })
    });
    object
}
