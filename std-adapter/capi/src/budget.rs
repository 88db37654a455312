//! Budgets.

use crate::args::{Growable, give_handle, required, text, write};
use crate::status::{guard, stowmem_status};
use std::ffi::c_char;
use stowmem::{Budget, Limit};

/// A limit that refuses nothing.
pub const STOWMEM_UNLIMITED: u64 = 0xffff_ffff_ffff_ffff;

/// A named limit on bytes, which threads and devices can share.
pub struct stowmem_budget(pub(crate) Budget);

/// A budget's figures at one moment.
#[repr(C)]
#[derive(Default)]
pub struct stowmem_budget_stats {
    /// Set this to `sizeof` the struct.
    pub size: usize,
    /// Its own limit, or `STOWMEM_UNLIMITED`.
    pub limit_bytes: u64,
    /// The bytes charged to it and its descendants.
    pub used_bytes: u64,
    /// The most that were ever in use.
    pub peak_bytes: u64,
    /// How many refusals have named it.
    pub refusals: u64,
}

// SAFETY: it is all 64-bit numbers, after its size.
unsafe impl Growable for stowmem_budget_stats {}

pub(crate) fn limit_of(bytes: u64) -> Limit {
    match bytes {
        STOWMEM_UNLIMITED => Limit::Unlimited,
        _ => Limit::Bytes(bytes),
    }
}

pub(crate) fn bytes_of(limit: Limit) -> u64 {
    match limit {
        Limit::Unlimited => STOWMEM_UNLIMITED,
        Limit::Bytes(bytes) => bytes,
    }
}

/// Makes a budget, with a name of up to 47 bytes. Its charges also count against
/// `parent`, which may be null. A limit of 0 allows nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_budget_create(
    name: *const c_char,
    limit_bytes: u64,
    parent: Option<&stowmem_budget>,
    out: *mut *mut stowmem_budget,
) -> stowmem_status {
    // SAFETY: A3.
    guard(|| unsafe {
        give_handle(out, || {
            let name = required(text(name, "the name")?, "the name")?;
            Ok(stowmem_budget(match parent {
                Some(parent) => parent.0.child(name, limit_of(limit_bytes)),
                None => Budget::new(name, limit_of(limit_bytes)),
            }?))
        })
    })
}

/// Gives up the handle. The budget lives on while anything is charged to it. Null is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_budget_close(budget: Option<Box<stowmem_budget>>) -> stowmem_status {
    guard(|| {
        drop(budget);
        Ok(())
    })
}

/// Changes the limit. One below the use only stops new charges.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_budget_set_limit(
    budget: Option<&stowmem_budget>,
    limit_bytes: u64,
) -> stowmem_status {
    guard(|| required(budget, "the budget").map(|budget| budget.0.set_limit(limit_of(limit_bytes))))
}

/// Reads the budget's figures.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_budget_get_stats(
    budget: Option<&stowmem_budget>,
    out: *mut stowmem_budget_stats,
) -> stowmem_status {
    guard(|| {
        let stats = required(budget, "the budget")?.0.stats();
        let stats = stowmem_budget_stats {
            size: 0,
            limit_bytes: bytes_of(stats.limit),
            used_bytes: stats.used_bytes,
            peak_bytes: stats.peak_bytes,
            refusals: stats.refusals,
        };
        // SAFETY: A3.
        unsafe { write(out, &stats) }
    })
}
