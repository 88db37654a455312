//! What grew between two traces, and who owns it.

use crate::{
    owners::{self, Amount, Life, Owner},
    text::{self, bytes},
};
use hashbrown::{HashMap, HashSet};
use serde_json::{Value, json};
use std::{borrow::Cow, cmp::Reverse};
use stowmem_trace::Trace;

const ROWS_SHOWN: usize = 12;

pub struct Diff {
    /// A title, a key in the JSON, and the figure before and after.
    totals: [(&'static str, &'static str, [Option<u64>; 2]); 3],
    at_peak: Vec<Change>,
    at_end: Vec<Change>,
}

/// What one owner holds, before and after.
#[derive(PartialEq)]
struct Change(String, [Amount; 2]);

impl Change {
    fn bytes(&self) -> [u64; 2] {
        self.1.map(|amount| amount.bytes)
    }
}

impl Diff {
    pub fn new(traces: [&Trace; 2]) -> Self {
        let (lives, moved) = (traces.map(Life::by_label), moved_lines(traces));
        let changes = |moment: fn(&Trace) -> usize| {
            let mut amounts = HashMap::<_, [Amount; 2]>::new();
            for (side, trace) in traces.into_iter().enumerate() {
                for (owner, amount) in owners::holders(trace, &lives[side], moment(trace)) {
                    amounts.entry(title(owner, &moved)).or_default()[side].add(amount);
                }
            }
            let changed = amounts.into_iter().filter(|(_, [a, b])| a.bytes != b.bytes);
            let mut changes: Vec<_> = changed.map(|it| Change(it.0, it.1)).collect();
            changes.sort_by_cached_key(|it| (Reverse(distance(it.bytes())), it.0.clone()));
            changes
        };
        let at_end = |trace: &Trace| trace.live_bytes().last().or(Some(0));
        let held = traces.map(Trace::recorded_peak_reserved);
        Self {
            totals: [
                (
                    "peak live",
                    "peak_live",
                    traces.map(|it| Some(it.peak_live)),
                ),
                ("live at the end", "end_live", traces.map(at_end)),
                ("peak held", "recorded_peak_reserved", held),
            ],
            at_peak: changes(|trace| trace.peak_at),
            at_end: changes(|trace| trace.events.len()),
        }
    }

    pub fn to_text(&self) -> String {
        let mut rows = vec![["", "before", "after", "change"].map(str::to_owned)];
        for (title, _, figures) in self.totals {
            if let [Some(a), Some(b)] = figures {
                rows.push([title.to_owned(), bytes(a), bytes(b), signed([a, b])]);
            }
        }
        let lists = match self.at_peak == self.at_end {
            true => listed("At the peak and at the end", &self.at_peak),
            false => listed("At the peak", &self.at_peak) + &listed("At the end", &self.at_end),
        };
        text::table(&rows) + &lists
    }

    /// `object` describes the traces, as `before` and `after`.
    pub fn add_to(&self, object: &mut Value) {
        for (_, key, [before, after]) in self.totals {
            (object["before"][key], object["after"][key]) = (before.into(), after.into());
        }
        let change = |Change(owner, [before, after]): &Change| {
            json!({
                "owner": owner,
                "bytes_before": before.bytes,
                "bytes_after": after.bytes,
                "blocks_before": before.blocks,
                "blocks_after": after.blocks,
            })
        };
        object["at_peak"] = self.at_peak.iter().map(change).collect();
        object["at_end"] = self.at_end.iter().map(change).collect();
    }
}

fn listed(when: &str, changes: &[Change]) -> String {
    if changes.is_empty() {
        return format!("\n{when}, every owner holds the same in both.\n");
    }
    let (shown, others) = changes.split_at(changes.len().min(ROWS_SHOWN));
    let mut rest = Change(
        format!("{} more", text::count(others.len())),
        <_>::default(),
    );
    for Change(_, [before, after]) in others {
        rest.1[0].add(*before);
        rest.1[1].add(*after);
    }
    let mut rows = vec![["change", "before", "after", "owner"].map(str::to_owned)];
    for change in shown.iter().chain((!others.is_empty()).then_some(&rest)) {
        let [before, after] = change.bytes().map(bytes);
        let owner = text::printable(&change.0);
        rows.push([signed(change.bytes()), before, after, owner]);
    }
    format!("\n{when}:\n{}", text::table(&rows))
}

fn distance([before, after]: [u64; 2]) -> u64 {
    before.abs_diff(after)
}

fn signed(figures: [u64; 2]) -> String {
    let sign = if figures[1] < figures[0] { '-' } else { '+' };
    format!("{sign}{}", bytes(distance(figures)))
}

/// `step (train.py`, of `step (train.py:7)`.
fn function_of(frame: &str) -> Option<&str> {
    let (function, line) = frame.strip_suffix(')')?.rsplit_once(':')?;
    line.parse::<u64>().ok().map(|_| function)
}

/// An edit moves lines. These are the frames that only one trace has, in functions of which
/// the other trace has such frames too.
fn moved_lines(traces: [&Trace; 2]) -> HashSet<&str> {
    let frames = traces.map(|trace| {
        let labels: HashSet<_> = trace.blocks.iter().map(|block| block.label).collect();
        let labels = labels.into_iter().map(|id| &trace.labels[id]);
        (labels.flat_map(|label| [&*label.name, &*label.via])).collect::<HashSet<_>>()
    });
    let [gone, new] = [0, 1].map(|side| {
        let own = frames[side].difference(&frames[1 - side]);
        (own.filter_map(|frame| function_of(frame))).collect::<HashSet<_>>()
    });
    let is_in_both = |function| gone.contains(function) && new.contains(function);
    let unmatched = frames[0].symmetric_difference(&frames[1]).copied();
    (unmatched.filter(|&frame| function_of(frame).is_some_and(is_in_both))).collect()
}

/// An owner's name, without the numbers of lines that have `moved`.
fn title<'a>(owner: Owner<'a>, moved: &HashSet<&str>) -> String {
    let Owner::Named { name, via } = owner else {
        return owner.to_string();
    };
    let [name, via] = &[name, via].map(|frame| match function_of(frame) {
        Some(function) if moved.contains(frame) => format!("{function})").into(),
        _ => Cow::from(frame),
    });
    Owner::Named { name, via }.to_string()
}
