//! A device's tiers: their figures, their budgets, and sleep.

use crate::args::{Growable, give_handle, give_if_wanted, known_flags, required, text, write};
use crate::budget::{budget_of, stowmem_budget};
use crate::device::{device_of, stowmem_device};
use crate::status::{Failure, guard, stowmem_status};
use std::ffi::c_char;
use stowmem::{Contents, Tier};

/// Nowhere: the buffer is all zeros, and takes no memory.
pub const STOWMEM_TIER_NONE: u32 = 0;
/// The device's own memory.
pub const STOWMEM_TIER_DEVICE: u32 = 1;
/// Host memory: pinned, on CUDA.
pub const STOWMEM_TIER_HOST: u32 = 2;
/// The scratch file or, as a buffer's place, its weight file.
pub const STOWMEM_TIER_FILE: u32 = 3;
/// In statistics alone: the weight files, apart from the scratch file.
pub const STOWMEM_TIER_WEIGHTS: u32 = 4;
/// In statistics alone: the process's own memory, which a pin borrows when every tier is full.
pub const STOWMEM_TIER_BORROWED: u32 = 5;

/// Drop the sleepers' contents, in place of keeping them in a lower tier.
pub const STOWMEM_SLEEP_DISCARD: u32 = 1;

/// The spillable buffers' use of one tier.
#[repr(C)]
#[derive(Default)]
pub struct stowmem_tier_stats {
    /// Set this to `sizeof` the struct.
    pub size: usize,
    /// How many have a copy here. One buffer can have a copy in several tiers.
    pub buffers: u64,
    /// The sum of their lengths.
    pub stored_bytes: u64,
    /// The most that has ever been.
    pub peak_stored_bytes: u64,
    /// All the bytes ever copied into the tier.
    pub written_bytes: u64,
    /// All the bytes ever copied out of it.
    pub read_bytes: u64,
    /// How long callers have blocked on copies for which this was the slower tier.
    pub stalled_nanoseconds: u64,
    /// The memory or disk space that the tier takes, idle room included.
    pub held_bytes: u64,
}

// SAFETY: it is all 64-bit numbers, after its size.
unsafe impl Growable for stowmem_tier_stats {}

pub(super) fn tier_of(number: u32) -> Result<Tier, Failure> {
    match number {
        STOWMEM_TIER_DEVICE => Ok(Tier::Device),
        STOWMEM_TIER_HOST => Ok(Tier::Host),
        STOWMEM_TIER_FILE => Ok(Tier::File),
        _ => Err(Failure::invalid(format!(
            "tier {number} is not the device, the host or the file"
        ))),
    }
}

pub(super) fn number_of(tier: Option<Tier>) -> u32 {
    match tier {
        None => STOWMEM_TIER_NONE,
        Some(Tier::Device) => STOWMEM_TIER_DEVICE,
        Some(Tier::Host) => STOWMEM_TIER_HOST,
        Some(_) => STOWMEM_TIER_FILE,
    }
}

/// Reads the figures of one `STOWMEM_TIER_`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_device_get_tier_stats(
    device: Option<&stowmem_device>,
    tier: u32,
    out: *mut stowmem_tier_stats,
) -> stowmem_status {
    guard(|| {
        let all = device_of(device)?.spill_stats();
        let stats = match tier {
            STOWMEM_TIER_DEVICE => all.device,
            STOWMEM_TIER_HOST => all.host,
            STOWMEM_TIER_FILE => all.file,
            STOWMEM_TIER_WEIGHTS => all.weights,
            STOWMEM_TIER_BORROWED => all.borrowed,
            _ => return Err(Failure::invalid(format!("tier {tier} has no figures"))),
        };
        let stats = stowmem_tier_stats {
            size: 0,
            buffers: stats.buffers,
            stored_bytes: stats.stored_bytes,
            peak_stored_bytes: stats.peak_stored_bytes,
            written_bytes: stats.written_bytes,
            read_bytes: stats.read_bytes,
            stalled_nanoseconds: stats.stalled.as_nanos() as u64,
            held_bytes: stats.held_bytes,
        };
        // SAFETY: A3.
        unsafe { write(out, &stats) }
    })
}

/// Gives the budget that the spillable buffers of `owner` are charged to in the host tier or the
/// file tier. It starts with no limit; one that you set lasts while this handle or a buffer does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_device_tier_budget(
    device: Option<&stowmem_device>,
    owner: Option<&stowmem_budget>,
    tier: u32,
    out: *mut *mut stowmem_budget,
) -> stowmem_status {
    let find = || {
        let owner = device_of(device)?.spill_owner(budget_of(owner)?)?;
        let budget = match tier {
            STOWMEM_TIER_HOST => owner.host_budget().clone(),
            STOWMEM_TIER_FILE => owner.file_budget().clone(),
            _ => return Err(Failure::invalid("the tier is not the host or the file")),
        };
        Ok(stowmem_budget::new(budget, Some(owner)))
    };
    // SAFETY: A3.
    guard(|| unsafe { give_handle(out, find) })
}

/// Takes every spillable buffer, sparse buffer and graph pool with `tag` off the device, and gives its memory back
/// to the backend. Each must keep its address, and have no pin. No pointer into them may be used until they wake.
/// A sparse buffer stays if it has given the host a pointer, and has not been backed, released or written through
/// another call since. `flags` is 0 or `STOWMEM_SLEEP_DISCARD`. `slept_bytes` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_device_sleep(
    device: Option<&stowmem_device>,
    tag: *const c_char,
    flags: u32,
    slept_bytes: *mut u64,
) -> stowmem_status {
    // SAFETY: A3.
    guard(|| unsafe {
        give_if_wanted(slept_bytes, || {
            let contents = match known_flags(flags.into(), STOWMEM_SLEEP_DISCARD.into())? {
                0 => Contents::Keep,
                _ => Contents::Discard,
            };
            Ok(device_of(device)?.sleep(required(text(tag, "the tag")?, "the tag")?, contents)?)
        })
    })
}

/// Brings all that has `tag` back to its address, all or none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_device_wake(
    device: Option<&stowmem_device>,
    tag: *const c_char,
) -> stowmem_status {
    guard(|| {
        // SAFETY: A3.
        let tag = required(unsafe { text(tag, "the tag") }?, "the tag")?;
        Ok(device_of(device)?.wake(tag)?)
    })
}
