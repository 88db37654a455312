//! The core's placements beside their peers: `docs/performance-core.md` explains the tables.

mod contenders;
mod measure;
mod workload;

use std::process::ExitCode;
use workload::{Workload, traces};

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

const USAGE: &str = "usage: core [time|slab|scale|instructions] [TRACE...]
With no table named, it prints time, slab and scale. With no traces, it uses the bundled ones.";

const PEERS: [&str; 4] = ["heap", "xalloc", "offset", "range"];
const ON_TRACES: [&str; 13] = [
    "heap", "xalloc", "offset", "range", "stats", "held", "out", "out-spin", "exact", "classes",
    "buddy", "frame", "loop",
];

fn row<T: std::fmt::Display>(label: &str, cells: impl IntoIterator<Item = T>, decimals: usize) {
    let cells: String = cells
        .into_iter()
        .map(|cell| format!(" {cell:>8.decimals$}"))
        .collect();
    println!("{label:28.28}{cells}");
}

/// Prints a row for each workload, and gives the geometric mean of each column.
fn table(
    title: &str,
    names: &[&str],
    workloads: &[Workload],
    decimals: usize,
    measure: impl Fn(&[&str], &Workload) -> Outcome<Vec<f64>>,
) -> Outcome<Vec<f64>> {
    println!("\n{title}");
    row("", names, 8);
    let mut means = vec![1.0; names.len()];
    for workload in workloads {
        let figures = measure(names, workload)?;
        row(workload.label(), &figures, decimals);
        for (mean, figure) in means.iter_mut().zip(figures) {
            *mean *= figure.powf(1.0 / workloads.len() as f64);
        }
    }
    if workloads.len() > 1 {
        row("geometric mean", &means, decimals);
    }
    row(
        "over the heap",
        means.iter().map(|mean| mean / means[0]),
        decimals + 1,
    );
    Ok(means)
}

/// The cost of an operation on traces and on scratch use.
fn costs(
    unit: &str,
    traces: &[Workload],
    measure: impl Fn(&[&str], &Workload) -> Outcome<Vec<f64>>,
) -> Outcome<()> {
    let scratch = ["heap", "stack", "exact", "classes", "loop"];
    for (title, names, workloads) in [
        ("traces", &ON_TRACES[..], traces),
        ("scratch use", &scratch, &[Workload::nested(0)]),
    ] {
        let means = table(
            &format!("{unit} per operation, on {title}"),
            names,
            workloads,
            1,
            &measure,
        )?;
        let empty = means[means.len() - 1];
        row(
            "the same, less the loop",
            means.iter().map(|mean| (mean - empty) / (means[0] - empty)),
            2,
        );
    }
    Ok(())
}

fn slabs(traces: &[Workload]) -> Outcome<()> {
    let measure = |names: &[&str], trace: &Workload| {
        Ok(names
            .iter()
            .map(|name| measure::smallest_slab(name, trace))
            .collect())
    };
    table(
        "Smallest slab, over peak live bytes",
        &PEERS,
        traces,
        4,
        measure,
    )
    .map(drop)
}

fn scale() -> Outcome<()> {
    println!("\nInstructions per operation by live blocks, and bookkeeping bytes per live block");
    row(
        "",
        ["1,000", "1 million", "ratio", "bytes"].map(|title| format!("{title:>9}")),
        9,
    );
    for name in ["heap", "buddy", "classes", "stack"] {
        let workloads = [1_000, 1_000_000].map(if name == "stack" {
            Workload::nested
        } else {
            Workload::churn
        });
        let (few, many) = (
            measure::instructions(name, &workloads[0])?,
            measure::instructions(name, &workloads[1])?,
        );
        let bytes = measure::warmed(name, &workloads[1])?
            .table_bytes()
            .unwrap_or(0) as f64
            / 1e6;
        row(
            name,
            [few, many, many / few, bytes].map(|figure| format!("{figure:9.2}")),
            9,
        );
    }
    Ok(())
}

fn run(arguments: &[&str]) -> Outcome<()> {
    let count = |names: &[&str], workload: &Workload| {
        names
            .iter()
            .map(|name| measure::instructions(name, workload))
            .collect()
    };
    match arguments {
        ["probe", name, workload] => measure::probe(name, &Workload::named(workload)?),
        ["time", named @ ..] => costs("Nanoseconds", &traces(named)?, measure::times),
        ["instructions", named @ ..] => costs("Instructions", &traces(named)?, count),
        ["slab", named @ ..] => slabs(&traces(named)?),
        ["scale"] => scale(),
        [option, ..] if option.starts_with('-') => Err(USAGE.into()),
        named => {
            let traces = traces(named)?;
            costs("Nanoseconds", &traces, measure::times)?;
            slabs(&traces)?;
            scale()
        }
    }
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match run(&arguments.iter().map(String::as_str).collect::<Vec<_>>()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::from(2)
        }
    }
}
