//! Budgets.

use crate::args::{Growable, give_handle, required, text, write};
use crate::callback::refuse_in_handler;
use crate::process::Birth;
use crate::status::{Failure, guard, stowmem_status};
use std::ffi::c_char;
use stowmem::{Budget, Limit, SpillOwner};

/// A limit that refuses nothing.
pub const STOWMEM_UNLIMITED: u64 = 0xffff_ffff_ffff_ffff;

/// A named limit on bytes, which threads and devices can share.
pub struct stowmem_budget {
    budget: Budget,
    birth: Birth,
    /// Keeps the limit of a budget in a lower tier.
    _owner: Option<SpillOwner>,
}

impl stowmem_budget {
    pub(crate) fn new(budget: Budget, owner: Option<SpillOwner>) -> Self {
        Self {
            budget,
            birth: Birth::now(),
            _owner: owner,
        }
    }
}

pub(crate) fn budget_of(budget: Option<&stowmem_budget>) -> Result<&Budget, Failure> {
    let budget = required(budget, "the budget")?;
    budget.birth.admit().map(|()| &budget.budget)
}

pub(crate) fn optional_budget(budget: Option<&stowmem_budget>) -> Result<Option<&Budget>, Failure> {
    budget.map(|_| budget_of(budget)).transpose()
}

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
            let budget = match optional_budget(parent)? {
                Some(parent) => parent.child(name, limit_of(limit_bytes)),
                None => Budget::new(name, limit_of(limit_bytes)),
            };
            Ok(stowmem_budget::new(budget?, None))
        })
    })
}

/// Gives up the handle. The budget lives on while anything is charged to it. Null is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_budget_close(budget: *mut stowmem_budget) -> stowmem_status {
    guard(|| {
        // SAFETY: by A3 it is null or an open handle, which came from a box.
        unsafe {
            if optional_budget(budget.as_ref())?.is_some() {
                refuse_in_handler()?;
                drop(Box::from_raw(budget));
            }
        }
        Ok(())
    })
}

/// Changes the limit. One below the use stops new charges, and blocks while devices give back
/// idle memory and evict spillable buffers.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_budget_set_limit(
    budget: Option<&stowmem_budget>,
    limit_bytes: u64,
) -> stowmem_status {
    guard(|| budget_of(budget).map(|budget| budget.set_limit(limit_of(limit_bytes))))
}

/// Reads the budget's figures.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_budget_get_stats(
    budget: Option<&stowmem_budget>,
    out: *mut stowmem_budget_stats,
) -> stowmem_status {
    // SAFETY: A3.
    guard(|| unsafe { write(out, &stats_of(budget_of(budget)?)) })
}

pub(crate) fn stats_of(budget: &Budget) -> stowmem_budget_stats {
    let stats = budget.stats();
    stowmem_budget_stats {
        size: 0,
        limit_bytes: bytes_of(stats.limit),
        used_bytes: stats.used_bytes,
        peak_bytes: stats.peak_bytes,
        refusals: stats.refusals,
    }
}
