//! What would help, each with its figure. Nothing is advised that the file doesn't support.

use crate::{
    compare::Comparison,
    owners::{self, Life},
    text::{self, bytes},
    verdict::{Cause, Verdict},
};
use serde_json::{Value, json};
use stowmem_trace::{Format, Held, Trace};

pub struct Advice {
    kind: &'static str,
    bytes: u64,
    pub text: String,
}

impl Advice {
    pub fn to_json(&self) -> Value {
        json!({ "kind": self.kind, "bytes": self.bytes, "text": self.text })
    }
}

fn advice(kind: &'static str, bytes: u64, text: String) -> Advice {
    Advice { kind, bytes, text }
}

/// For a request that failed.
pub fn after_failure(trace: &Trace, lives: &[Life], verdict: &Verdict) -> Vec<Advice> {
    let failure = verdict.failure;
    let needed = failure.live.saturating_add(failure.size);
    let pools = private_pools(trace, lives, failure.at);
    let in_pools = pools.as_ref().map_or(0, |pools| pools.bytes);

    let use_less = verdict.capacity.filter(|&room| needed > room).map(|room| {
        let what = match failure.size > room {
            true => "The request alone is more than that: split it, or check its shape",
            false => "Make the request smaller, or hold less when it is made",
        };
        let (over, room) = (needed - room, bytes(room));
        let text = format!(
            "Use {} less, since no allocator or setting can fit it in {room}. {what}.",
            bytes(over)
        );
        advice("use_less", over, text)
    });
    let expandable = failure.held.and_then(|held| {
        let idle = held.saturating_sub(failure.live).saturating_sub(in_pools);
        let free = verdict.capacity.unwrap_or(0).saturating_sub(held);
        let lacked = failure.size.saturating_sub(free);
        let suffices = verdict.cause == Cause::Fragmented && (1..=idle).contains(&lacked);
        let why = format!(
            "PyTorch held {} that was idle, in pieces that it could neither use nor give back, \
             and the request lacked {}{}",
            bytes(idle),
            if verdict.capacity.is_some() {
                ""
            } else {
                "at most "
            },
            bytes(lacked)
        );
        expandable_segments(trace, idle, &why).filter(|_| suffices)
    });
    let stowmem = verdict.retrial.and_then(|retrial| {
        let text = verdict.with_stowmem() + &leaving_out(in_pools);
        Some(advice("stowmem", retrial.needs?, text))
    });
    let all = [use_less, pools, expandable, stowmem];
    all.into_iter().flatten().collect()
}

/// For a run in which nothing failed.
pub fn at_peak(trace: &Trace, lives: &[Life], comparison: &Comparison) -> Vec<Advice> {
    let pools = private_pools(trace, lives, trace.peak_at);
    let in_pools = pools.as_ref().map_or(0, |pools| pools.bytes);
    let held = trace.recorded_peak_reserved();

    let expandable = held.and_then(|held| {
        let idle = held
            .saturating_sub(trace.peak_live)
            .saturating_sub(in_pools);
        // Expandable segments come in pages of 20 MiB, and lose a few percent themselves.
        let is_worth_it = idle >= (trace.peak_live / 10).max(64 << 20);
        let why = format!(
            "PyTorch held {} more than was ever live, so it saves at most that",
            bytes(idle)
        );
        expandable_segments(trace, idle, &why).filter(|_| is_worth_it)
    });
    // The program's own allocator might have made do with less too, so held is set against held.
    let stowmem = comparison.heap_holds_and_needs().map(|(holds, needs)| {
        let against = held.map(|held| format!(" where the program held {}", bytes(held)));
        let text = format!(
            "stowmem's heap would hold {}{}, and needs a device of {}.{}",
            bytes(holds),
            against.unwrap_or_default(),
            bytes(needs),
            leaving_out(in_pools)
        );
        advice("stowmem", needs, text)
    });
    [pools, expandable, stowmem].into_iter().flatten().collect()
}

fn expandable_segments(trace: &Trace, idle: u64, why: &str) -> Option<Advice> {
    let is_pytorch = matches!(trace.format, Format::Snapshot | Format::ProfilerTrace);
    let unless = match trace.expandable_segments {
        _ if !is_pytorch || trace.on_cpu => return None,
        Some(true) => return None,
        Some(false) => "",
        None => ", if it isn't set",
    };
    let text = format!(
        "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True{unless}, which reuses idle memory \
         page by page. {why}."
    );
    Some(advice("expandable_segments", idle, text))
}

/// What private pools hold beyond their live blocks, once `at` events are done.
fn private_pools(trace: &Trace, lives: &[Life], at: usize) -> Option<Advice> {
    let held = |changes: &[Held]| {
        let past = &changes[..changes.partition_point(|change| change.at <= at)];
        past.last().map_or(0, |change| change.bytes)
    };
    let mut idle: Vec<_> = trace.pools.iter().map(|pool| held(&pool.held)).collect();
    for life in owners::live_at(lives, at) {
        if let Some(&number @ 1..) = trace.block_pools.get(life.block as usize) {
            let idle = &mut idle[usize::from(number) - 1];
            *idle = idle.saturating_sub(life.size(trace));
        }
    }
    let total = idle.iter().fold(0u64, |sum, &it| sum.saturating_add(it));
    let (&most, pool) = idle.iter().zip(&trace.pools).max_by_key(|it| it.0)?;
    let others = match most < total {
        true => format!(", {} of it", bytes(most)),
        false => String::new(),
    };
    let text = format!(
        "Release a private pool, or let CUDA graphs share one. Such pools held {} that was idle \
         and that no other request may use{others} in pool {}.",
        bytes(total),
        text::shortened(&pool.name)
    );
    (total >= 1 << 20).then(|| advice("private_pools", total, text))
}

/// A replay puts every block in one heap, but a graph needs its pool whenever it runs.
fn leaving_out(idle_in_pools: u64) -> String {
    match idle_in_pools {
        0 => String::new(),
        idle => format!(
            " That leaves out the {} idle in private pools.",
            bytes(idle)
        ),
    }
}
