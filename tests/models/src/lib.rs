//! Independent models that run any bytes as a script, and panic at the first broken promise.
//!
//! The seeded tests of this package and the targets in `fuzz/` run the same [`Target`]s.

pub mod adapter;
mod c_calls;
mod placements;
mod plan;
mod readers;
mod swap;

pub use adapter::ADAPTER;
pub use c_calls::C_CALLS;
pub use placements::{BUDDY, CLASSES, HEAP, ROUTER, STACK, STACKED};
pub use plan::PLANNER;
pub use readers::{PROBLEM, PROFILER_TRACE, RMM_LOG, SNAPSHOT, TIMELINE, WRAPPED_SNAPSHOT};
pub use swap::SWAP;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::Relaxed};
use std::{fmt, io, ops::Range};
use stowmem::host::IoCall;

/// Something to test with any bytes.
pub struct Target {
    /// Runs one input.
    pub run: fn(&[u8]) -> Counts,
    /// A good input to start from, the same for the same number.
    pub seed: fn(u64) -> Vec<u8>,
}

/// How often runs reached each thing that they are meant to.
#[derive(Debug, Default)]
pub struct Counts(BTreeMap<&'static str, u64>);

impl Counts {
    /// Nothing reached.
    pub const fn new() -> Self {
        Self(BTreeMap::new())
    }

    /// How often `what` was reached.
    pub fn get(&self, what: &str) -> u64 {
        self.0.get(what).copied().unwrap_or(0)
    }

    /// Adds another run's counts.
    pub fn merge(&mut self, other: &Self) {
        (other.0.iter()).for_each(|(what, &count)| self.add(what, count));
    }

    fn add(&mut self, what: &'static str, count: impl Into<u64>) {
        *self.0.entry(what).or_default() += count.into();
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = self.0.iter().map(|(what, count)| format!("{what} {count}"));
        f.write_str(&counts.collect::<Vec<_>>().join(", "))
    }
}

/// A script's first step, which chooses its settings, and the rest. A step is four bytes.
fn steps(script: &[u8]) -> ([u8; 4], &[[u8; 4]]) {
    let steps = script.as_chunks().0.split_first();
    steps.map_or(([0; 4], &[]), |(first, rest)| (*first, rest))
}

fn random_script(seed: u64) -> Vec<u8> {
    stowmem_testkit::model::script(seed, 200)
}

/// Up to `most`, spread over powers of two, and often one of them or just past it.
fn size(most: u64, byte: u8) -> u64 {
    let base = most >> [0, 1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12][usize::from(byte % 16)];
    [base, base / 2 + 1, base - base / 3, base - base / 16][usize::from(byte / 16 % 4)]
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

/// Fails a chosen call on a file.
#[derive(Clone, Default)]
struct FileFault(Arc<(AtomicI32, AtomicBool)>);

impl FileFault {
    fn hook(&self) -> impl Fn(IoCall) -> io::Result<()> + Send + Sync + use<> {
        self.clear();
        let Self(state) = self.clone();
        move |_| match state.0.fetch_sub(1, Relaxed) {
            left if left == 0 || (left < 0 && state.1.load(Relaxed)) => {
                Err(io::Error::other("an injected fault"))
            }
            _ => Ok(()),
        }
    }

    fn inject(&self, nth: u8, lasting: bool) {
        self.0.0.store(nth.into(), Relaxed);
        self.0.1.store(lasting, Relaxed);
    }

    /// Disarms it, and tells whether it struck.
    fn clear(&self) -> bool {
        self.0.0.swap(i32::MAX, Relaxed) < 0
    }
}
