//! Turns any bytes into actions. Each action takes four, so a fuzzer's small change stays small.

use super::Plan;

pub(super) const TAGS: [&str; 3] = ["weights", "cache", "scratch"];

/// One step. Blocks and timelines are chosen by numbers taken modulo how many there are.
#[derive(Clone, Copy, Debug)]
pub(super) enum Action {
    Alloc(Ask),
    Free {
        block: usize,
        busy_on: Option<usize>,
    },
    /// Lets a timeline's oldest `steps` pieces of work end.
    Finish {
        timeline: usize,
        steps: u64,
    },
    /// Trims to this many 256ths of the bytes held.
    Trim {
        share: u64,
    },
    ResetPeaks,
    BadRequest {
        which: usize,
    },
    BadHandle {
        stale: bool,
    },
    Resize {
        block: usize,
        size: u64,
    },
    /// Keeps those eighths of a block whose bits are set.
    Keep {
        block: usize,
        eighths: u8,
    },
    Group {
        ask: Ask,
        count: u64,
    },
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Ask {
    pub size: u64,
    pub align: u64,
    pub tag: Option<&'static str>,
    pub timeline: usize,
    pub long_lived: bool,
    /// Whether the timeline can be made to wait for another.
    pub can_order: bool,
}

/// Spread evenly over powers of two, and often equal to one another or off by one.
fn size(plan: &Plan, scale: u8, detail: u8) -> u64 {
    let base = (plan.max_size >> (scale % 12)).max(1);
    let size = match detail % 4 {
        0 => base,
        1 => base - 1,
        2 => base / 2 + 1,
        _ => base - base / 512 * u64::from(detail),
    };
    size.max(1)
}

pub(super) fn actions<'a>(plan: &'a Plan, script: &'a [u8]) -> impl Iterator<Item = Action> + 'a {
    script.as_chunks().0.iter().map(move |&[kind, a, b, c]| {
        let ask = Ask {
            size: size(plan, a, b),
            align: if c % 8 == 7 {
                (plan.max_size.next_power_of_two() >> (b / 4 % 10)).max(1)
            } else {
                1
            },
            tag: TAGS.get(usize::from(c / 8 % 8)).copied(),
            timeline: usize::from(c / 64),
            long_lived: a >= 240,
            can_order: kind >= 128,
        };
        // Half of all choices are the newest block, as in a stack.
        let block = if c % 2 == 0 { 0 } else { usize::from(a) };
        match kind % 32 {
            0..=13 => Action::Alloc(ask),
            14..=24 => Action::Free {
                block,
                busy_on: (b % 2 == 1).then_some(usize::from(b / 2)),
            },
            25 | 26 => Action::Finish {
                timeline: a.into(),
                steps: 1 << (b % 6),
            },
            27 => Action::Trim { share: a.into() },
            28 if b % 4 == 0 => Action::ResetPeaks,
            28 if b % 4 == 1 => Action::BadRequest { which: a.into() },
            28 => Action::BadHandle { stale: b % 4 == 2 },
            29 => Action::Resize {
                block,
                size: size(plan, b, c / 2),
            },
            30 => Action::Keep { block, eighths: b },
            _ => Action::Group {
                ask,
                count: u64::from(kind / 32 % 4) + 1,
            },
        }
    })
}
