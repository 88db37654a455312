//! Memory that grows from step to step, and who allocates it.

use super::steps::{ENOUGH, Steps};
use crate::{
    owners::{Life, Owner},
    text::{bytes, count},
};
use hashbrown::HashMap;
use serde_json::{Value, json};
use std::cmp::Reverse;
use stowmem_trace::Trace;

/// How many steps' ends are looked at, evenly spread.
const SAMPLES: usize = 24;
const OWNERS_SHOWN: usize = 3;

pub struct Growth {
    steps: usize,
    inferred: bool,
    bytes: u64,
    /// Those that add the most, with what each adds over all the steps.
    owners: Vec<(String, u64)>,
}

impl Growth {
    pub fn find(trace: &Trace, lives: &[Life], steps: &Steps) -> Option<Self> {
        let ends = &steps.ends;
        let samples = Some(ends.len().min(SAMPLES)).filter(|&samples| samples >= ENOUGH)?;
        let spread = |index: usize| index * (ends.len() - 1) / (samples - 1);
        let sampled: Vec<_> = (0..samples).map(spread).collect();
        let moments: Vec<_> = sampled.iter().map(|&step| ends[step]).collect();

        let owner_of = Owner::finder(trace);
        let (mut held, mut total) = (HashMap::<_, Vec<u64>>::new(), vec![0; samples]);
        for &life in lives {
            let during = life.among(&moments);
            if during.is_empty() {
                continue;
            }
            let series = held
                .entry(owner_of(life))
                .or_insert_with(|| vec![0; samples]);
            for index in during {
                series[index] += life.size(trace);
                total[index] += life.size(trace);
            }
        }

        // Less than this is a list of losses, or the like, and explains no failure.
        let least = (trace.peak_live / 1000).clamp(1, 1 << 20);
        let rise = |series| steady_rise(series, &sampled);
        let bytes = rise(&total).filter(|&bytes| bytes >= least)?;
        let rising = (held.iter()).filter_map(|(owner, held)| Some((owner, rise(held)?)));
        let mut owners: Vec<_> = rising.filter(|it| it.1 >= bytes / 100).collect();
        owners.sort_unstable_by_key(|&(owner, bytes)| (Reverse(bytes), owner));
        let owners = owners.iter().take(OWNERS_SHOWN);
        Some(Self {
            steps: ends.len() - 1,
            inferred: steps.inferred,
            bytes,
            owners: owners.map(|it| (it.0.to_string(), it.1)).collect(),
        })
    }

    pub fn sentence(&self) -> String {
        let (each, steps) = (bytes(self.per_step(self.bytes)), count(self.steps));
        let all = bytes(self.bytes);
        match self.inferred {
            false => format!("Live memory grows by {each} a step: {all} over {steps} steps."),
            true => format!(
                "Live memory grows by {each} each time that the allocations repeat: {all} over \
                 {steps} repeats. The file marks no steps, so these may be steps or layers."
            ),
        }
    }

    /// Each owner, with what it adds in a step.
    pub fn owners(&self) -> impl Iterator<Item = (&str, u64)> {
        (self.owners.iter()).map(|(owner, bytes)| (owner.as_str(), self.per_step(*bytes)))
    }

    pub fn to_json(&self) -> Value {
        let owner = |(owner, bytes)| json!({ "owner": owner, "bytes_per_step": bytes });
        json!({
            "steps": self.steps,
            "inferred": self.inferred,
            "bytes_per_step": self.per_step(self.bytes),
            "owners": self.owners().map(owner).collect::<Value>(),
            "explanation": self.sentence(),
        })
    }

    fn per_step(&self, bytes: u64) -> u64 {
        bytes / self.steps as u64
    }
}

/// How far a series rises, if each third of it has a higher floor than the one before, and the
/// last is all above the first. One jump, as when an optimizer makes its state, doesn't count:
/// the rise is at the median slope between any two of the `steps` that were sampled.
fn steady_rise(series: &[u64], steps: &[usize]) -> Option<u64> {
    let (first, rest) = series.split_at(series.len() / 3);
    let (middle, last) = rest.split_at(rest.len() - first.len());
    let floors = [first, middle, last].map(|third| third.iter().min());
    let rises = floors.is_sorted_by(|a, b| a < b) && first.iter().max() < floors[2];
    rises.then(|| {
        let over_all_steps = |from: usize, to: usize| {
            let rise = u128::from(series[to].saturating_sub(series[from]));
            rise * steps[steps.len() - 1] as u128 / (steps[to] - steps[from]) as u128
        };
        let pairs = (0..series.len()).flat_map(|to| (0..to).map(move |from| (from, to)));
        let mut rises: Vec<_> = pairs.map(|(from, to)| over_all_steps(from, to)).collect();
        rises.sort_unstable();
        u64::try_from(rises[rises.len() / 2 - 1]).unwrap_or(u64::MAX)
    })
}
