//! `stowmem diff`: two traces, and what grew between them.

use super::{Args, Failure, Job, tell};
use crate::{diff::Diff, text};
use serde_json::json;
use std::path::PathBuf;
use stowmem_trace::Devices;

pub(super) fn run(files: [&PathBuf; 2], as_json: bool, args: &Args) -> Result<String, Failure> {
    let mut jobs = open(files, args.device)?;
    if jobs[0].name == jobs[1].name {
        [jobs[0].name, jobs[1].name] = files.map(|file| file.display().to_string());
    }
    for Job { name, trace, .. } in &jobs {
        (trace.notes.iter()).for_each(|note| tell(&format!("note: {name}: {note}")));
    }
    let [before, after] = jobs;
    let diff = Diff::new([&before.trace, &after.trace]);
    if as_json {
        let mut object = json!({ "before": before.to_json(), "after": after.to_json() });
        diff.add_to(&mut object);
        return Ok(format!("{object}\n"));
    }
    let heading = [("before", before), ("after", after)].map(|(side, job)| {
        let failure = job.trace.failures().last();
        let outcome = failure.map(|it| format!("ran out, asking for {}", text::bytes(it.size)));
        let title = text::printable(&job.title());
        [side.to_owned(), title, outcome.unwrap_or_default()]
    });
    Ok(format!("{}\n{}", text::table(&heading), diff.to_text()))
}

/// The second file chooses the device. The first gives the same one, unless it is another rank's.
fn open(files: [&PathBuf; 2], device: Option<Devices>) -> Result<[Job; 2], Failure> {
    let mut earlier = Job::open_all(files[0], device.unwrap_or(Devices::All), None)?;
    let after = Job::open_all(files[1], device.unwrap_or(Devices::First), None)?.swap_remove(0);
    let device_of = |job: &Job| (job.trace.device, job.trace.on_cpu);
    let same = (earlier.iter()).position(|job| device_of(job) == device_of(&after));
    Ok([earlier.swap_remove(same.unwrap_or(0)), after])
}
