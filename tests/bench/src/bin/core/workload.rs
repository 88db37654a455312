//! Sequences of allocations and frees.

use std::error::Error;
use std::path::Path;
use stowmem_trace::{self as trace, Trace};

/// Every contender gets sizes that are multiples of this.
pub const UNIT: u64 = 256;

/// Allocates `size` bytes into a slot, or frees the slot if that is 0.
#[derive(Clone, Copy)]
pub struct Op {
    pub slot: u32,
    pub size: u64,
}

pub struct Workload {
    pub name: String,
    /// Runs once, unmeasured.
    pub setup: Vec<Op>,
    /// Leaves the same slots live as it found, so it can be repeated.
    pub ops: Vec<Op>,
    pub slots: usize,
    /// The most bytes live at once, or a bound on that.
    pub peak_bytes: u64,
}

const LARGEST_SYNTHETIC: u64 = 64 * UNIT;

fn alloc(slot: u32, rng: &mut fastrand::Rng) -> Op {
    Op {
        slot,
        size: rng.u64(1..=LARGEST_SYNTHETIC / UNIT) * UNIT,
    }
}

fn free(slot: u32) -> Op {
    Op { slot, size: 0 }
}

impl Workload {
    /// `nested:N`, `churn:N`, or the path of a trace.
    pub fn named(name: &str) -> Result<Self, Box<dyn Error>> {
        Ok(match name.split_once(':') {
            Some(("nested", live)) => Self::nested(live.parse()?),
            Some(("churn", live)) => Self::churn(live.parse()?),
            _ => Self::read(name).map_err(|error| format!("{name}: {error}"))?,
        })
    }

    /// The file's name, up to its first dot.
    pub fn label(&self) -> &str {
        let file = Path::new(&self.name)
            .file_name()
            .and_then(|name| name.to_str());
        file.and_then(|name| name.split('.').next())
            .unwrap_or(&self.name)
    }

    /// A trace as one timeline, with its leftovers freed at the end.
    fn read(path: &str) -> Result<Self, Box<dyn Error>> {
        let trace = Trace::open(path, None)?;
        let (mut ops, mut live) = (Vec::new(), vec![false; trace.slots]);
        for op in trace.ops() {
            let op = match op {
                trace::Op::Allocate { slot, size, .. } => Op {
                    slot,
                    size: size.div_ceil(UNIT).saturating_mul(UNIT),
                },
                trace::Op::Free { slot, .. } => free(slot),
                _ => continue,
            };
            live[op.slot as usize] = op.size > 0;
            ops.push(op);
        }
        if ops.is_empty() || trace.peak_live >= 1 << 38 {
            return Err("the peers need a peak of at least one byte, and under 256 GiB".into());
        }
        ops.extend(
            (0..)
                .zip(live)
                .filter(|&(_, live)| live)
                .map(|(slot, _)| free(slot)),
        );
        Ok(Self {
            name: path.into(),
            setup: Vec::new(),
            ops,
            slots: trace.slots,
            peak_bytes: trace.peak_live,
        })
    }

    fn synthetic(name: String, setup: Vec<Op>, ops: Vec<Op>, slots: u32) -> Self {
        Self {
            name,
            setup,
            ops,
            slots: slots as usize,
            peak_bytes: u64::from(slots) * LARGEST_SYNTHETIC,
        }
    }

    /// Scratch use on top of `live` blocks: a kernel takes one to eight blocks, and frees them in reverse.
    pub fn nested(live: u32) -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        let setup = (0..live).map(|slot| alloc(slot, &mut rng)).collect();
        // As in a model's layers, one round of kernels comes again and again.
        let mut round = Vec::new();
        for _ in 0..32 {
            let slots = live..live + rng.u32(1..=8);
            round.extend(slots.clone().map(|slot| alloc(slot, &mut rng)));
            round.extend(slots.rev().map(free));
        }
        Self::synthetic(format!("nested:{live}"), setup, round.repeat(256), live + 8)
    }

    /// `live` blocks, of which random ones are replaced. The setup replaces as many as there are.
    pub fn churn(live: u32) -> Self {
        let mut rng = fastrand::Rng::with_seed(2);
        let mut setup: Vec<_> = (0..live).map(|slot| alloc(slot, &mut rng)).collect();
        let mut replace = |count: u32| -> Vec<Op> {
            let mut pair = |_| {
                let slot = rng.u32(..live);
                [free(slot), alloc(slot, &mut rng)]
            };
            (0..count).flat_map(&mut pair).collect()
        };
        setup.extend(replace(live.max(50_000)));
        Self::synthetic(format!("churn:{live}"), setup, replace(50_000), live)
    }
}

/// The named workloads, or with no names the bundled traces.
pub fn traces(named: &[&str]) -> Result<Vec<Workload>, Box<dyn Error>> {
    if !named.is_empty() {
        return named.iter().map(|name| Workload::named(name)).collect();
    }
    let mut paths = Vec::new();
    for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../traces"))? {
        paths.push(entry?.path().to_string_lossy().into_owned());
    }
    paths.sort();
    paths
        .iter()
        .filter(|path| path.ends_with(".csv.zst"))
        .map(|path| Workload::named(path))
        .collect()
}
