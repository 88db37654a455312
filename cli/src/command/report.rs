//! `stowmem report`: every device of every file, the worst first, on one page.

use super::{Args, Failure, Job, refuse_to_overwrite};
use crate::{
    answer::Answer,
    progress::Progress,
    replay::Replay,
    report::{self, Subject},
    text::{self, bytes, printable},
};
use hashbrown::HashSet;
use serde_json::{Value, json};
use std::{
    cmp::Reverse,
    fs,
    path::{Path, PathBuf},
};
use stowmem_trace::Devices;

/// How many of the worst traces the page can open, the page lists, and the terminal lists.
const OPENED: usize = 32;
const LISTED: usize = 1024;
const PRINTED: usize = 8;

/// One trace's line in the ranking.
struct Rank {
    title: String,
    failures: usize,
    on_cpu: bool,
    peak_live: u64,
    /// As `peak_live`, had no request failed.
    peak_needed: u64,
    held: Option<u64>,
    /// Only the worst are kept.
    job: Option<Job>,
}

pub(super) fn write(files: &[PathBuf], output: &Path, args: &Args) -> Result<String, Failure> {
    let name = output.display().to_string();
    for file in files {
        refuse_to_overwrite(file, output, "report")?;
    }
    let mut ranks = ranked(files, args)?;
    let mut opened = Vec::new();
    for mut job in ranks.iter_mut().filter_map(|rank| rank.job.take()) {
        let comparison = job.compare()?;
        let answer = Answer::new(&job.trace, &comparison);
        opened.push((job.to_json_with(&comparison, &answer), job, answer));
    }
    let subjects = opened.iter().map(|(summary, job, answer)| Subject {
        trace: &job.trace,
        answer,
        summary: summary.clone(),
    });
    let rows: Value = ranks.iter().take(LISTED).map(Rank::to_json).collect();
    let ranking = json!({ "count": ranks.len(), "rows": rows });
    let subjects: Vec<_> = subjects.collect();
    let page = report::page(ranking, &subjects, &mut Progress::on_stderr())?;
    fs::write(output, &page).map_err(|error| format!("{name}: {error}"))?;

    let (_, worst, answer) = &opened[0];
    worst.tell_notes();
    Ok(format!(
        "{}{}\n{}\nwrote {} ({})\n",
        table(&ranks),
        printable(&worst.title()),
        worst.tell_of(answer),
        printable(&name),
        bytes(page.len() as u64)
    ))
}

/// Those that failed come first, then accelerators, each by the bytes that they needed.
fn ranked(files: &[PathBuf], args: &Args) -> Result<Vec<Rank>, Failure> {
    let names: HashSet<_> = files.iter().map(|file| file.file_name()).collect();
    let mut ranks = Vec::new();
    for file in files {
        for mut job in Job::open_all(file, args.device.unwrap_or(Devices::All), args.capacity)? {
            if names.len() < files.len() {
                job.name = file.display().to_string();
            }
            ranks.push(Rank::of(job));
        }
        ranks.sort_by_key(|it| Reverse((it.failures > 0, !it.on_cpu, it.peak_needed)));
        (ranks.iter_mut().skip(OPENED)).for_each(|rank| rank.job = None);
    }
    Ok(ranks)
}

fn table(ranks: &[Rank]) -> String {
    if ranks.len() == 1 {
        return String::new();
    }
    let mut rows = vec![["worst first", "peak live", "peak held", ""].map(str::to_owned)];
    rows.extend(ranks.iter().take(PRINTED).map(|rank| {
        let outcome = match rank.failures {
            0 => String::new(),
            _ => format!("ran out, needing {}", bytes(rank.peak_needed)),
        };
        let held = rank.held.map(bytes).unwrap_or_default();
        [printable(&rank.title), bytes(rank.peak_live), held, outcome]
    }));
    let more = match ranks.len().saturating_sub(PRINTED) {
        0 => String::new(),
        more => format!("and {} more\n", text::count(more)),
    };
    format!("{}{more}\n", text::table(&rows))
}

impl Rank {
    fn of(job: Job) -> Self {
        let trace = &job.trace;
        Self {
            title: text::cut_at(&job.title(), 300).into(),
            failures: trace.failures().count(),
            on_cpu: trace.on_cpu,
            peak_live: trace.peak_live,
            peak_needed: Replay::new(trace).with_failures().peak_live(),
            held: trace.recorded_peak_reserved(),
            job: Some(job),
        }
    }

    fn to_json(&self) -> Value {
        json!({
            "title": self.title,
            "failures": self.failures,
            "peak_live": self.peak_live,
            "peak_needed": self.peak_needed,
            "held": self.held,
        })
    }
}
