//! Both checks on a backend, in one call.

use crate::Failure;
use crate::contract::{self, Report};
use crate::model::{self, Plan, Summary};
use stowmem_core::{Backend, Growing, Heap, MIB, Pool};

const SEEDS: u64 = 8;
const STEPS: usize = 300;

/// Runs the [`contract`] suite on a backend that nobody else is using, and then
/// [`fuzz_backend`] with a few seeded scripts.
///
/// ```
/// println!("{}", stowmem_testkit::check_backend(&stowmem_sim::Sim::new())?);
/// # Ok::<(), stowmem_testkit::Failure>(())
/// ```
///
/// # Errors
/// The first promise that is broken, with the script that broke it.
pub fn check_backend(backend: &dyn Backend) -> Result<Report, Failure> {
    let report = contract::check(backend)?;
    for seed in 0..SEEDS {
        fuzz_backend(backend, &model::script(seed, STEPS)).map_err(|failure| {
            Failure::of_model(format!("with model::script({seed}, {STEPS}): {failure}"))
        })?;
    }
    Ok(report)
}

/// Puts a heap on `backend`, and runs `script` on it against the [`model`]. Any bytes
/// are a script, so this is the whole body of a fuzz target.
///
/// # Errors
/// The first promise that is broken.
pub fn fuzz_backend(backend: &dyn Backend, script: &[u8]) -> Result<Summary, Failure> {
    // Large enough to fill a small device often, and small enough to spare a large one.
    let quarter = backend.capacity().unwrap_or(u64::MAX) / 4;
    let mut pool = Pool::new(Heap::<Growing>::new(), backend);
    model::check_heap(&mut pool, &Plan::new(quarter.min(16 * MIB)), script)
}
