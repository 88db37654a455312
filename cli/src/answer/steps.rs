//! Where a program's steps end: as it marked them, or else as its allocations repeat.

use hashbrown::HashMap;
use stowmem_trace::{Action, Annotation, Trace};

/// With fewer ends than this, there are no two steps to compare.
pub const ENOUGH: usize = 3;

/// Parts of the names that mark a step, the surest first.
const MARKERS: [&str; 6] = [
    "profilerstep#",
    "optimizer.step#",
    "optimizer.zero_grad#",
    "enumerate(dataloader)",
    "step",
    "iteration",
];

pub struct Steps {
    /// How many events are done at the end of each, in order.
    pub ends: Vec<usize>,
    /// Whether the file has no marks, so that these may as well be layers.
    pub inferred: bool,
}

impl Steps {
    pub fn of(trace: &Trace) -> Self {
        let marked = MARKERS.map(|marker| marked_ends(trace, marker));
        let mut marked = marked.iter().flatten();
        let enough = marked.clone().find(|ends| ends.len() >= ENOUGH);
        let marked = enough.or_else(|| marked.next()).cloned();
        Self {
            inferred: marked.is_none(),
            ends: (marked.or_else(|| repeats(trace, Likeness::SizesAndLabels)))
                .or_else(|| repeats(trace, Likeness::Labels))
                .unwrap_or_default(),
        }
    }
}

/// The ends of the first annotation whose name has `marker`, and of those like it but for digits.
fn marked_ends(trace: &Trace, marker: &str) -> Option<Vec<usize>> {
    let letters = |it: &Annotation| it.name.replace(|c: char| c.is_ascii_digit(), "");
    let all = || trace.annotations.iter();
    let first = all().find(|it| it.name.to_ascii_lowercase().contains(marker))?;
    // A step in which a request failed was cut short.
    let failures: Vec<_> = trace.failures().map(|failure| failure.at).collect();
    let is_whole = |it: &Annotation| {
        let next = failures.partition_point(|&at| at <= it.from);
        failures.get(next).is_none_or(|&at| at > it.to)
    };
    let name = letters(first);
    let steps = all().filter(|it| letters(it) == name && is_whole(it));
    let mut ends: Vec<_> = steps.map(|it| it.to).collect();
    ends.retain(|&end| end > trace.blocks_before);
    ends.sort_unstable();
    ends.dedup();
    Some(ends)
}

/// Where one run of allocations has been seen, in events.
struct Sightings {
    count: u32,
    first: u32,
    last: u32,
    /// The first step is often longer, so its gap is kept apart from the others.
    first_gap: u32,
    shortest_gap: u32,
    longest_gap: u32,
    live_at_last: u64,
}

impl Sightings {
    fn add(&mut self, at: u32, live: u64) {
        let gap = at - self.last;
        if self.count == 1 {
            self.first_gap = gap;
        } else {
            self.shortest_gap = self.shortest_gap.min(gap);
            self.longest_gap = self.longest_gap.max(gap);
        }
        (self.count, self.last, self.live_at_last) = (self.count + 1, at, live);
    }

    /// Whether they are evenly spaced, over most of a recording of `events`.
    fn are_regular(&self, events: usize) -> bool {
        let (least, most) = (self.shortest_gap, self.longest_gap);
        let covered = (self.last - self.first + most) as usize;
        self.count as usize >= ENOUGH
            && most - least <= least / 8
            && (least - least / 8..=most + most / 3).contains(&self.first_gap)
            && covered >= events - events / 3
    }
}

/// What two runs of allocations must share, for one to repeat the other.
#[derive(Clone, Copy, PartialEq)]
enum Likeness {
    SizesAndLabels,
    /// Sizes may change at every step, as they do with the length of a prompt.
    Labels,
}

/// Each run of three allocations, with the events done and the bytes live before its first.
fn runs(trace: &Trace, likeness: Likeness) -> impl Iterator<Item = ([(u64, u32); 3], u32, u64)> {
    let events = (0..).zip(&trace.events).zip(trace.live_bytes());
    let recorded = events.skip(trace.blocks_before);
    recorded.filter_map(move |((at, event), live)| {
        let blocks = (event.action == Action::Allocate).then_some(&trace.blocks)?;
        let run = blocks[event.block as usize..].first_chunk::<3>()?;
        let key = match likeness {
            Likeness::SizesAndLabels => run.map(|it| (it.size, it.label)),
            Likeness::Labels if run[0].label == run[1].label => return None,
            Likeness::Labels => run.map(|it| (0, it.label)),
        };
        Some((key, at, live - run[0].size))
    })
}

/// Takes the number of repeats that accounts for the most allocations, and puts each end
/// where the least is live.
fn repeats(trace: &Trace, likeness: Likeness) -> Option<Vec<usize>> {
    const MOST_RUNS: usize = 200_000;
    let mut seen = HashMap::<_, Sightings>::new();
    for (run, at, live) in runs(trace, likeness) {
        if let Some(sightings) = seen.get_mut(&run) {
            sightings.add(at, live);
        } else if seen.len() < MOST_RUNS {
            let sightings = Sightings {
                count: 1,
                first: at,
                last: at,
                first_gap: 0,
                shortest_gap: u32::MAX,
                longest_gap: 0,
                live_at_last: live,
            };
            seen.insert(run, sightings);
        }
    }
    // The frees with which a program ends are no part of a step.
    let last = (trace.events.iter()).rposition(|event| event.action == Action::Allocate)?;
    seen.retain(|_, it| it.are_regular(last + 1 - trace.blocks_before));
    let mut accounted = HashMap::<u32, u32>::new();
    for sightings in seen.values() {
        *accounted.entry(sightings.count).or_default() += sightings.count;
    }
    let best = seen.iter().max_by_key(|(_, it)| {
        let lowest = std::cmp::Reverse((it.live_at_last, it.first));
        (accounted[&it.count], it.count, lowest)
    });
    let (&best, &Sightings { longest_gap, .. }) = best?;
    let sightings = runs(trace, likeness).filter(|&(run, ..)| run == best);
    let mut ends: Vec<_> = sightings.map(|(_, at, _)| at as usize).collect();
    // A run that starts each step marks the end of the one before, and none follows the last.
    let gap = longest_gap as usize;
    if ends[ends.len() - 1] + gap == trace.events.len() {
        ends.push(trace.events.len());
    }
    ends.retain(|&end| end > trace.blocks_before + gap / 2);
    Some(ends)
}
