//! The subcommands: what each reads, prints and exits with.

mod args;
mod plan;
mod replay;

use crate::{
    compare::Comparison, progress::Progress, replay::Replay, report, text, verdict::Verdict,
};
use args::{Args, Capacity, Task};
use serde_json::{Value, json};
use std::{
    error::Error,
    fs::{self, File},
    io::{self, Write},
    path::Path,
    process::ExitCode,
};
use stowmem_trace::{Devices, ReadError, Trace};

const DID_NOT_FIT: u8 = 1;
const FAILED: u8 = 2;

type Failure = Box<dyn Error>;

/// Runs the command with the process's arguments.
pub fn main() -> ExitCode {
    run(&args::parse()).unwrap_or_else(|error| {
        tell(&error.to_string());
        ExitCode::from(FAILED)
    })
}

fn run(args: &Args) -> Result<ExitCode, Failure> {
    let mut job = Job::open(args)?;
    let mut status = ExitCode::SUCCESS;
    let output = match &args.task {
        &Task::Replay {
            allocator,
            memory,
            json,
        } => {
            let result = replay::Summary::run(&mut job, allocator, memory)?;
            if !result.completed() {
                status = DID_NOT_FIT.into();
            }
            if json {
                format!("{}\n", result.to_json(&job))
            } else {
                result.table(&job)
            }
        }
        &Task::Compare { json } => {
            let comparison = job.compare()?.with_plan(&job.trace);
            if json {
                format!("{}\n", job.to_json_with(&comparison))
            } else {
                let (heading, table) = (text::table(&job.heading()), comparison.table());
                format!("{heading}\n{table}{}", job.explain(&comparison.verdicts))
            }
        }
        Task::Plan(options) => {
            let (output, fits) = plan::run(&mut job, &args.file, options)?;
            if !fits {
                status = DID_NOT_FIT.into();
            }
            output
        }
        Task::Report { output } => write_report(&mut job, &args.file, output)?,
    };
    job.progress.clear();
    match io::stdout().write_all(output.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(format!("standard output: {error}").into())
        }
        _ => Ok(status),
    }
}

fn write_report(job: &mut Job, input: &Path, output: &Path) -> Result<String, Failure> {
    let name = output.display().to_string();
    refuse_to_overwrite(input, output, "report")?;
    let comparison = job.compare()?;
    let page = report::page(&job.trace, job.to_json_with(&comparison), &mut job.progress)?;
    fs::write(output, &page).map_err(|error| format!("{name}: {error}"))?;
    let (name, size) = (text::printable(&name), text::bytes(page.len() as u64));
    Ok(format!(
        "wrote {name} ({size})\n{}",
        job.explain(&comparison.verdicts)
    ))
}

fn refuse_to_overwrite(input: &Path, output: &Path, what: &str) -> Result<(), Failure> {
    match (fs::canonicalize(input), fs::canonicalize(output)) {
        (Ok(a), Ok(b)) if a == b => {
            let name = output.display();
            Err(format!("{name}: the {what} would overwrite its own trace").into())
        }
        _ => Ok(()),
    }
}

/// Writes to standard error, which may be closed.
fn tell(message: &str) {
    let _ = writeln!(io::stderr(), "stowmem: {}", text::printable(message));
}

/// A trace that has been read, and what every subcommand says of it.
struct Job {
    name: String,
    trace: Trace,
    capacity: Option<Capacity>,
    progress: Progress,
}

impl Job {
    fn open(args: &Args) -> Result<Self, Failure> {
        let path = args.file.display().to_string();
        let mut progress = Progress::on_stderr();
        progress.begin("reading".to_owned());
        let devices = args.device.unwrap_or(Devices::First);
        let mut read = || {
            if path == "-" {
                return Trace::read_devices(progress.reading(io::stdin(), 0), &path, devices);
            }
            let file = File::open(&args.file)?;
            let len = file.metadata()?.len();
            Trace::read_devices(progress.reading(file, len), &path, devices)
        };
        let mut trace = read()
            .map_err(|ReadError { line, cause }| match line {
                Some(line) => format!("{path}:{line}: {cause}"),
                None => format!("{path}: {cause}"),
            })?
            .swap_remove(0);
        if !matches!(args.task, Task::Report { .. }) {
            // Over a third of a long trace's memory, which only the report shows.
            (trace.times_us, trace.addresses) = (Vec::new(), Vec::new());
        }
        progress.clear();
        for note in &trace.notes {
            tell(&format!("note: {note}"));
        }
        let name = args
            .file
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into();
        Ok(Self {
            name,
            trace,
            capacity: args.capacity,
            progress,
        })
    }

    /// The capacity in bytes, for the replay that `adjust` makes of the trace.
    fn capacity(
        &mut self,
        adjust: impl Fn(Replay<'_>) -> Replay<'_>,
    ) -> Result<Option<u64>, Failure> {
        Ok(match self.capacity {
            None => None,
            Some(Capacity::Bytes(bytes)) => Some(bytes),
            Some(Capacity::Factor(factor)) => Some((factor * self.trace.peak_live as f64) as u64),
            // If nothing is large enough, a run with no cap shows why.
            Some(Capacity::Min) => {
                adjust(Replay::new(&self.trace)).smallest_capacity(&mut self.progress)?
            }
        })
    }

    /// Explains the recorded failures. Only a size in bytes is taken for the recording device's.
    fn verdicts(&self) -> Vec<Verdict> {
        match self.capacity {
            Some(Capacity::Bytes(bytes)) => Verdict::of_trace(&self.trace, Some(bytes)),
            _ => Verdict::of_trace(&self.trace, None),
        }
    }

    fn compare(&mut self) -> Result<Comparison, Failure> {
        let (capacity, verdicts) = (self.capacity(|replay| replay)?, self.verdicts());
        Ok(Comparison::run(
            &self.trace,
            capacity,
            verdicts,
            &mut self.progress,
        )?)
    }

    fn heading(&self) -> Vec<[String; 2]> {
        let trace = &self.trace;
        let device = trace.device.map(|device| format!(", device {device}"));
        let streams = if trace.streams == 1 {
            "stream"
        } else {
            "streams"
        };
        let ops = format!(
            "{} on {} {streams}",
            text::count(trace.events.len()),
            trace.streams
        );
        vec![
            [
                "trace".into(),
                text::printable(&self.name) + &device.unwrap_or_default(),
            ],
            ["operations".into(), ops],
            ["peak live".into(), text::bytes(trace.peak_live)],
        ]
    }

    fn explain(&self, verdicts: &[Verdict]) -> String {
        let paragraph =
            |verdict: &Verdict| format!("\n{}\n{}\n", verdict.headline(), verdict.explanation());
        let mut text: String = verdicts.iter().map(paragraph).collect();
        let more = self.trace.failures().count() - verdicts.len();
        if more > 0 {
            text += &format!("\n{} more failures were recorded.\n", text::count(more));
        }
        text
    }

    fn to_json(&self) -> Value {
        let trace = &self.trace;
        json!({
            "trace": self.name,
            "format": trace.format.name(),
            "device": if trace.on_cpu { json!("cpu") } else { json!(trace.device) },
            "ops": trace.events.len(),
            "streams": trace.streams,
            "peak_live": trace.peak_live,
            "recorded_peak_reserved": trace.recorded_peak_reserved(),
            "recorded_ooms": trace.failures().count(),
            "skipped_rows": trace.skipped_rows,
            "notes": trace.notes,
        })
    }

    fn to_json_with(&self, comparison: &Comparison) -> Value {
        let mut object = self.to_json();
        comparison.add_to(&mut object);
        object
    }
}
