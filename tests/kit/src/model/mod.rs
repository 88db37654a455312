//! Checks a pool, and whatever stands behind it, against an independent model.
//!
//! Any bytes are a script of allocations, frees, trims, bad input and imaginary
//! work on several timelines, so a fuzzer can drive it. After every step:
//!
//! - blocks are aligned, large enough and disjoint;
//! - no timeline gets memory that another's unfinished work uses, without a wait;
//! - the accounts and the walk say just what the model does, and `check` passes;
//! - bad requests and handles get their own errors, and change nothing.
//!
//! At the end, what fitted once fits again, and a trim gives everything back.
//!
//! ```
//! use stowmem_core::backend::Window;
//! use stowmem_core::{Growing, Heap, LockedPool, MIB, Pool, SizeClasses};
//! use stowmem_testkit::model::{self, Plan};
//!
//! let heap: LockedPool<_, _> = LockedPool::new(Heap::<Growing>::new(), Window::new(0, 8 * MIB));
//! let mut cache = Pool::new(SizeClasses::<Growing>::per_doubling(4), &heap);
//! let summary = model::check(&mut cache, &Plan::new(MIB), &model::script(7, 300))?;
//! assert!(summary.allocations > 50);
//! # Ok::<(), stowmem_testkit::Failure>(())
//! ```

mod clock;
mod heap;
mod ledger;
mod run;
mod script;
mod subject;

pub use subject::Subject;

use crate::Failure;
use run::Run;
use stowmem_core::{Backend, Budgeting, Heap, Pool, Storage};

/// Says what is wrong, if anything is.
type Verdict = Result<(), String>;

macro_rules! ensure {
    ($holds:expr, $($why:tt)*) => {
        if !$holds {
            return Err(format!($($why)*));
        }
    };
}
use ensure;

/// What a script may ask for.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Plan {
    max_size: u64,
    timelines: usize,
}

impl Plan {
    /// Requests of up to `max_size` bytes (at most 2⁴⁰), on three timelines. A
    /// quarter of the pool's capacity fills it often.
    pub fn new(max_size: u64) -> Self {
        Self {
            max_size: max_size.min(1 << 40),
            timelines: 3,
        }
    }

    /// Uses up to four timelines. With none, every block is freed idle.
    pub fn timelines(mut self, count: usize) -> Self {
        self.timelines = count.min(clock::MAX_TIMELINES);
        self
    }
}

/// What a run did, to show that it reached what it was meant to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// Requests that succeeded.
    pub allocations: u64,
    /// Sound requests that failed for want of something, or by the backend's error.
    pub refusals: u64,
    /// Times that the pool made one timeline wait for another.
    pub stream_waits: u64,
    /// Times that it told the caller to wait.
    pub host_waits: u64,
    /// Groups, resizes and partial frees that succeeded.
    pub reshapes: u64,
}

/// A random script of `steps` actions, the same for the same seed.
pub fn script(seed: u64, steps: usize) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..steps).flat_map(|_| rng.u32(..).to_le_bytes()).collect()
}

/// Runs `script` on a pool that has nothing handed out, that gets all its memory
/// from its backend, and whose backend nobody else is using.
///
/// # Errors
/// The first promise that is broken.
pub fn check(pool: &mut impl Subject, plan: &Plan, script: &[u8]) -> Result<Summary, Failure> {
    Run::all(pool, plan, script, |_, _| Ok(()))
}

/// As [`check`], with groups, partial frees and resizing too. It also checks
/// that no request is refused while a free block would hold it.
///
/// # Errors
/// The first promise that is broken.
pub fn check_heap<S: Storage, B: Backend, C: Budgeting>(
    pool: &mut Pool<Heap<S>, B, C>,
    plan: &Plan,
    script: &[u8],
) -> Result<Summary, Failure> {
    Run::all(pool, plan, script, Run::heap_step)
}
