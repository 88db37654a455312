//! Time, instructions and the smallest slab.

use crate::Outcome;
use crate::contenders::{Runner, build};
use crate::workload::{Op, UNIT, Workload};
use cpu_time::ThreadTime;
use std::process::Command;

const ROUNDS: usize = 25;
/// Short workloads are repeated, so that each timing covers this many operations.
const LEAST_OPS: usize = 50_000;

/// The allocator with plenty of room, set up, and run once so that its tables have grown.
pub fn warmed(name: &str, workload: &Workload) -> Outcome<Box<dyn Runner>> {
    let bytes = (4 * workload.peak_bytes + UNIT * workload.slots as u64).min((1 << 40) - UNIT);
    let mut runner =
        build(name, bytes, workload.slots).ok_or(format!("no allocator is called {name}"))?;
    let fits = runner.run(&workload.setup) && runner.run(&workload.ops);
    if fits {
        Ok(runner)
    } else {
        Err(format!("{name} can't run {}", workload.name).into())
    }
}

/// Nanoseconds of thread CPU time for each operation: the best of interleaved rounds.
pub fn times(names: &[&str], workload: &Workload) -> Outcome<Vec<f64>> {
    let mut runners = names
        .iter()
        .map(|name| warmed(name, workload))
        .collect::<Outcome<Vec<_>>>()?;
    let repeats = LEAST_OPS.div_ceil(workload.ops.len());
    let mut best = vec![f64::INFINITY; names.len()];
    for _ in 0..ROUNDS {
        for (runner, best) in runners.iter_mut().zip(&mut best) {
            let start = ThreadTime::now();
            if !(0..repeats).all(|_| runner.run(&workload.ops)) {
                return Err(format!("a repeat of {} didn't fit", workload.name).into());
            }
            *best =
                best.min(start.elapsed().as_nanos() as f64 / (repeats * workload.ops.len()) as f64);
        }
    }
    Ok(best)
}

/// A slab that completes the workload where one 0.02% smaller does not, over the peak of live bytes.
pub fn smallest_slab(name: &str, workload: &Workload) -> f64 {
    let completes = |units: u64| {
        build(name, units * UNIT, workload.slots)
            .is_some_and(|mut runner| runner.run(&workload.ops))
    };
    let mut fails = (workload.peak_bytes - 1) / UNIT;
    // Completing is not monotonic in the size, so the search comes from below.
    let mut step = fails / 200 + 1;
    while !completes(fails + step) && fails < 1 << 32 {
        fails += step;
        step += step / 8 + 1;
    }
    while step > fails / 5000 + 1 {
        let half = step / 2;
        (fails, step) = if completes(fails + half) {
            (fails, half)
        } else {
            (fails + half, step - half)
        };
    }
    ((fails + step) * UNIT) as f64 / workload.peak_bytes as f64
}

/// The only function that callgrind counts.
#[inline(never)]
fn counted_operations(runner: &mut dyn Runner, ops: &[Op]) -> bool {
    std::hint::black_box(runner.run(ops))
}

/// What [`instructions`] runs under callgrind.
pub fn probe(name: &str, workload: &Workload) -> Outcome<()> {
    let fits = counted_operations(&mut *warmed(name, workload)?, &workload.ops);
    if fits {
        Ok(())
    } else {
        Err("the repeat didn't fit".into())
    }
}

/// Instructions for each operation, the loop's included.
pub fn instructions(name: &str, workload: &Workload) -> Outcome<f64> {
    let output = Command::new("valgrind")
        .args([
            "--tool=callgrind",
            "--callgrind-out-file=/dev/null",
            "--toggle-collect=*counted_operations*",
        ])
        .arg(std::env::current_exe()?)
        .args(["probe", name, &workload.name])
        .output()
        .map_err(|error| format!("valgrind is needed to count instructions: {error}"))?;
    let log = String::from_utf8_lossy(&output.stderr);
    let count = log
        .lines()
        .find_map(|line| line.split_once("Collected :"))
        .filter(|_| output.status.success());
    let count: f64 = count
        .ok_or(format!("callgrind failed:\n{log}"))?
        .1
        .trim()
        .parse()?;
    Ok(count / workload.ops.len() as f64)
}
