//! The subcommands: what each reads, prints and exits with.

mod args;
mod diff;
mod plan;
mod replay;
mod report;

use crate::{
    answer::Answer, compare::Comparison, progress::Progress, replay::Replay, text, verdict::Verdict,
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
pub fn main(arguments: impl IntoIterator<Item = std::ffi::OsString>) -> ExitCode {
    run(&args::parse(arguments)).unwrap_or_else(|error| {
        tell(&error.to_string());
        ExitCode::from(FAILED)
    })
}

fn run(args: &Args) -> Result<ExitCode, Failure> {
    let mut status = ExitCode::SUCCESS;
    let output = match &args.task {
        &Task::Replay {
            allocator,
            memory,
            json,
        } => {
            let mut job = Job::open(&args.file, args)?;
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
            let mut job = Job::open(&args.file, args)?;
            let comparison = job.compare()?.with_plan(&job.trace);
            let answer = Answer::new(&job.trace, &comparison);
            if json {
                format!("{}\n", job.to_json_with(&comparison, &answer))
            } else {
                let (heading, table) = (text::table(&job.heading()), comparison.table());
                format!("{heading}\n{table}\n{}", job.tell_of(&answer))
            }
        }
        Task::Plan(options) => {
            let mut job = Job::open(&args.file, args)?;
            if job.trace.failures().next().is_some() {
                tell("note: the plan has no room for what failed in the recording; compare's has");
            }
            let (output, fits) = plan::run(&mut job, &args.file, options)?;
            if !fits {
                status = DID_NOT_FIT.into();
            }
            output
        }
        Task::Report { files, output } => report::write(files, output, args)?,
        Task::Diff { after, json } => diff::run([&args.file, after], *json, args)?,
    };
    match io::stdout().write_all(output.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(format!("standard output: {error}").into())
        }
        _ => Ok(status),
    }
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
    /// One device of a file, for anything but a report.
    fn open(path: &Path, args: &Args) -> Result<Self, Failure> {
        let devices = args.device.unwrap_or(Devices::First);
        let mut job = Self::open_all(path, devices, args.capacity)?.swap_remove(0);
        // Over a third of a long trace's memory, which only the report shows.
        (job.trace.times_us, job.trace.addresses) = (Vec::new(), Vec::new());
        job.tell_notes();
        Ok(job)
    }

    fn open_all(
        path: &Path,
        devices: Devices,
        capacity: Option<Capacity>,
    ) -> Result<Vec<Self>, Failure> {
        let shown = path.display().to_string();
        let mut progress = Progress::on_stderr();
        progress.begin("reading".to_owned());
        let mut read = || {
            if shown == "-" {
                return Trace::read_devices(progress.reading(io::stdin(), 0), &shown, devices);
            }
            let file = File::open(path)?;
            let len = file.metadata()?.len();
            Trace::read_devices(progress.reading(file, len), &shown, devices)
        };
        let traces = read().map_err(|ReadError { line, cause, .. }| match line {
            Some(line) => format!("{shown}:{line}: {cause}"),
            None => format!("{shown}: {cause}"),
        })?;
        let job = |trace| Self {
            name: path.file_name().unwrap_or_default().display().to_string(),
            trace,
            capacity,
            progress: Progress::on_stderr(),
        };
        Ok(traces.into_iter().map(job).collect())
    }

    fn tell_notes(&self) {
        for note in &self.trace.notes {
            tell(&format!("note: {note}"));
        }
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

    /// Only a size in bytes is taken for that of the device that made the recording.
    fn recording_device(&self) -> Option<u64> {
        match self.capacity {
            Some(Capacity::Bytes(bytes)) => Some(bytes),
            _ => None,
        }
    }

    fn verdicts(&self) -> Vec<Verdict> {
        Verdict::of_trace(&self.trace, self.recording_device())
    }

    fn compare(&mut self) -> Result<Comparison, Failure> {
        let capacity = self.capacity(|replay| replay.with_failures())?;
        let device = self.recording_device();
        let comparison = Comparison::run(&self.trace, capacity, device, &mut self.progress)?;
        self.progress.clear();
        Ok(comparison)
    }

    /// The file's name, and the device if the file names one.
    fn title(&self) -> String {
        match self.trace.device {
            _ if self.trace.on_cpu => format!("{}, cpu", self.name),
            Some(device) => format!("{}, device {device}", self.name),
            None => self.name.clone(),
        }
    }

    fn heading(&self) -> Vec<[String; 2]> {
        let trace = &self.trace;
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
            ["trace".into(), text::printable(&self.title())],
            ["operations".into(), ops],
            ["peak live".into(), text::bytes(trace.peak_live)],
        ]
    }

    fn tell_of(&self, answer: &Answer) -> String {
        let others = match self.trace.failures().count() {
            0 | 1 => String::new(),
            count => format!("\nThat was the last of {} failures.\n", text::count(count)),
        };
        answer.to_text() + &others
    }

    fn explain(&self, verdicts: &[Verdict]) -> String {
        let paragraph = |verdict: &Verdict| {
            format!(
                "\n{}\n{}\n",
                verdict.headline(),
                text::printable(&verdict.explanation())
            )
        };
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

    fn to_json_with(&self, comparison: &Comparison, answer: &Answer) -> Value {
        let mut object = self.to_json();
        comparison.add_to(&mut object);
        object["answer"] = answer.to_json();
        object
    }
}
