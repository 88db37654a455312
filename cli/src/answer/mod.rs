//! What someone opens a trace to learn: why it ran out or, if it didn't, what made its peak.

mod advice;
mod growth;
mod steps;

pub use steps::Steps;

use crate::{
    compare::Comparison,
    owners::{self, Amount, Life, Owner},
    text::{self, bytes, printable},
};
use advice::Advice;
use growth::Growth;
use serde_json::{Value, json};
use stowmem_trace::{Format, Trace};

const HOLDERS_SHOWN: usize = 5;

pub struct Answer {
    /// The moment that it is about, as a number of events done.
    pub at: usize,
    pub steps: Steps,
    headline: String,
    explanation: String,
    requested_by: Option<String>,
    live: u64,
    /// The largest, and then all the rest as one.
    holders: Vec<(String, Amount)>,
    growth: Option<Growth>,
    advice: Vec<Advice>,
}

impl Answer {
    /// A program may survive a failure, but not its last, so that is the one explained.
    pub fn new(trace: &Trace, comparison: &Comparison) -> Self {
        let (lives, steps) = (Life::by_label(trace), Steps::of(trace));
        let verdict = comparison.last_verdict.as_ref();
        let failure = verdict.map(|verdict| verdict.failure);
        let (at, live) = failure.map_or((trace.peak_at, trace.peak_live), |it| (it.at, it.live));
        let (headline, explanation) = match verdict {
            Some(verdict) => (verdict.headline(), verdict.figures()),
            None => about_the_peak(trace),
        };
        Self {
            at,
            headline,
            explanation,
            requested_by: verdict.and_then(|verdict| verdict.requested_by.clone()),
            live,
            holders: largest(&owners::holders(trace, &lives, at)),
            growth: Growth::find(trace, &lives, &steps),
            advice: match verdict {
                Some(verdict) => advice::after_failure(trace, &lives, verdict),
                None => advice::at_peak(trace, &lives, comparison),
            },
            steps,
        }
    }

    pub fn to_text(&self) -> String {
        let mut lines = vec![self.headline.clone(), self.explanation.clone()];
        lines.extend((self.requested_by.iter()).map(|by| format!("It was asked for by {by}.")));
        if !self.holders.is_empty() {
            lines.extend([String::new(), "What was live then:".to_owned()]);
        }
        for (owner, amount) in &self.holders {
            let percent = 100.0 * amount.bytes as f64 / self.live as f64;
            lines.push(format!(
                "{:>13} {percent:3.0}%  {owner}",
                bytes(amount.bytes)
            ));
        }
        if let Some(growth) = &self.growth {
            lines.extend([String::new(), growth.sentence()]);
            let line = |(owner, each)| format!("{:>13} each  {owner}", bytes(each));
            lines.extend(growth.owners().map(line));
        }
        if !self.advice.is_empty() {
            lines.extend([String::new(), "What would help:".to_owned()]);
        }
        lines.extend(self.advice.iter().map(|it| format!("  - {}", it.text)));
        lines.iter().map(|line| printable(line) + "\n").collect()
    }

    pub fn to_json(&self) -> Value {
        let holder = |(owner, amount): &(String, Amount)| {
            let Amount { bytes, blocks } = amount;
            json!({ "owner": owner, "bytes": bytes, "blocks": blocks })
        };
        json!({
            "ops_done": self.at,
            "headline": self.headline,
            "explanation": self.explanation,
            "requested_by": self.requested_by,
            "live": self.live,
            "holders": self.holders.iter().map(holder).collect::<Value>(),
            "growth": self.growth.as_ref().map(Growth::to_json),
            "advice": self.advice.iter().map(Advice::to_json).collect::<Value>(),
        })
    }
}

/// A headline and an explanation. Only a file that would show a failure says that there was none.
fn about_the_peak(trace: &Trace) -> (String, String) {
    let (live, held) = (bytes(trace.peak_live), trace.recorded_peak_reserved());
    if trace.format == Format::Snapshot && trace.blocks_before == trace.events.len() {
        let headline = format!("{live} was live when the snapshot was taken.");
        let explanation = format!(
            "The program held {}. The file has no history, so it can't show a failure: \
             call torch.cuda.memory._record_memory_history() before the run.",
            bytes(held.unwrap_or(0))
        );
        return (headline, explanation);
    }
    let shows_failures = match trace.format {
        Format::RmmLog | Format::ProfilerTrace => true,
        // One that was made from a profile has neither held bytes nor failures.
        Format::Snapshot => held.is_some(),
        _ => false,
    };
    let (none_failed, cannot_say) = match shows_failures {
        true => ("No request failed. ", ""),
        false => ("", " This kind of file doesn't record failures."),
    };
    let when = match trace.peak_at {
        at if at <= trace.blocks_before => "when the recording began".to_owned(),
        at => format!("after operation {}", text::count(at)),
    };
    let held = held.map(|held| format!(" The program held at most {}.", bytes(held)));
    (
        format!("{none_failed}At most {live} was live."),
        format!("That was {when}.{}{cannot_say}", held.unwrap_or_default()),
    )
}

fn largest(holders: &[(Owner<'_>, Amount)]) -> Vec<(String, Amount)> {
    let (shown, others) = holders.split_at(holders.len().min(HOLDERS_SHOWN));
    let mut rest = Amount::default();
    others.iter().for_each(|other| rest.add(other.1));
    let rest = (rest.blocks > 0).then(|| ("all the rest".to_owned(), rest));
    let shown = shown.iter().map(|it| (it.0.to_string(), it.1));
    shown.chain(rest).collect()
}
