//! `stowmem diff`: two traces, and what grew between them.

use super::{Args, Failure, Job};
use crate::{diff::Diff, text};
use serde_json::json;
use std::path::PathBuf;

pub(super) fn run(files: [&PathBuf; 2], as_json: bool, args: &Args) -> Result<String, Failure> {
    let (mut before, mut after) = (Job::open(files[0], args)?, Job::open(files[1], args)?);
    if before.name == after.name {
        [before.name, after.name] = files.map(|file| file.display().to_string());
    }
    let diff = Diff::new([&before.trace, &after.trace]);
    if as_json {
        let mut object = json!({ "before": before.to_json(), "after": after.to_json() });
        diff.add_to(&mut object);
        return Ok(format!("{object}\n"));
    }
    let heading = [("before", before), ("after", after)];
    let heading = heading.map(|(side, job)| [side.to_owned(), text::printable(&job.title())]);
    Ok(format!("{}\n{}", text::table(&heading), diff.to_text()))
}
