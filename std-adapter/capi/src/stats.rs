//! Statistics, of a device and by tag.

use crate::args::{Growable, checked_size, give, required, write};
use crate::budget::{bytes_of, stats_of, stowmem_budget_stats};
use crate::device::{device_of, stowmem_device};
use crate::status::{guard, stowmem_status};
use std::ffi::c_char;

/// A device's figures at one moment. Held bytes are those handed out, cached, waiting
/// and idle. The peaks of requested and handed-out bytes count cached blocks too.
#[repr(C)]
#[derive(Default)]
pub struct stowmem_stats {
    /// Set this to `sizeof` the struct.
    pub size: usize,
    /// The live allocations.
    pub buffers: u64,
    /// The sum of their sizes.
    pub requested_bytes: u64,
    /// The sum of their sizes, rounded up.
    pub handed_out_bytes: u64,
    /// Freed small blocks that streams keep for themselves.
    pub cached_bytes: u64,
    /// Freed bytes that queued work may still be using.
    pub waiting_bytes: u64,
    /// Free bytes that any stream could use now.
    pub idle_bytes: u64,
    /// The bytes held from the backend.
    pub held_bytes: u64,
    /// The most that may be held, or `STOWMEM_UNLIMITED`.
    pub limit_bytes: u64,
    /// The largest free block.
    pub largest_free_bytes: u64,
    /// The most requested bytes since peaks were reset.
    pub peak_requested_bytes: u64,
    /// The most handed-out bytes since peaks were reset.
    pub peak_handed_out_bytes: u64,
    /// The most held bytes since peaks were reset.
    pub peak_held_bytes: u64,
    /// How many allocations were ever made.
    pub allocations: u64,
    /// All the bytes ever given back to the backend.
    pub given_back_bytes: u64,
}

// SAFETY: it is all 64-bit numbers, after its size.
unsafe impl Growable for stowmem_stats {}

/// What was handed out under one tag.
#[repr(C)]
pub struct stowmem_tag_stats {
    /// Set this to `sizeof` the struct, in the first element of an array.
    pub size: usize,
    /// The tag, as a C string.
    pub tag: [c_char; 48],
    /// The live allocations.
    pub buffers: u64,
    /// The sum of their sizes, rounded up.
    pub handed_out_bytes: u64,
    /// The most handed-out bytes since peaks were reset.
    pub peak_handed_out_bytes: u64,
}

// A longer name would leave the tag with no terminator, and the array can't grow.
const _: () = assert!(stowmem::core::Name::MAX_LEN < 48);

impl Default for stowmem_tag_stats {
    fn default() -> Self {
        // SAFETY: any bits make one.
        unsafe { std::mem::zeroed() }
    }
}

// SAFETY: it is all numbers in whole words, after its size.
unsafe impl Growable for stowmem_tag_stats {}

/// Reads the device's figures. It walks every block, so it is for reports.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_device_get_stats(
    device: Option<&stowmem_device>,
    out: *mut stowmem_stats,
) -> stowmem_status {
    guard(|| {
        let device = device_of(device)?;
        let stats = device.stats();
        let stats = stowmem_stats {
            size: 0,
            buffers: stats.buffers,
            requested_bytes: stats.requested_bytes,
            handed_out_bytes: stats.handed_out_bytes,
            cached_bytes: stats.cached_bytes,
            waiting_bytes: stats.waiting_bytes,
            idle_bytes: stats.idle_bytes,
            held_bytes: stats.held_bytes,
            limit_bytes: bytes_of(device.held_budget().limit()),
            largest_free_bytes: stats.largest_free_bytes,
            peak_requested_bytes: stats.peak_requested_bytes,
            peak_handed_out_bytes: stats.peak_handed_out_bytes,
            peak_held_bytes: stats.peak_held_bytes,
            allocations: stats.allocations,
            given_back_bytes: stats.given_back_bytes,
        };
        // SAFETY: A3.
        unsafe { write(out, &stats) }
    })
}

/// Reads the bytes held from the backend, with their peak and their limit, in constant time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_device_get_held(
    device: Option<&stowmem_device>,
    out: *mut stowmem_budget_stats,
) -> stowmem_status {
    // SAFETY: A3.
    guard(|| unsafe { write(out, &stats_of(device_of(device)?.held_budget())) })
}

/// A run of device addresses. It will never grow.
#[repr(C)]
pub struct stowmem_extent {
    /// The first of them.
    pub address: u64,
    /// How many there are.
    pub bytes: u64,
}

/// Reads the first `capacity` runs of addresses that have the device's memory behind them, handed
/// out or not, in order, and gives how many there are in `count`. It walks every block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_device_get_extents(
    device: Option<&stowmem_device>,
    extents: *mut stowmem_extent,
    capacity: usize,
    count: *mut usize,
) -> stowmem_status {
    let fill = || {
        required(
            (capacity == 0 || !extents.is_null()).then_some(()),
            "the array",
        )?;
        let mut blocks = device_of(device)?.blocks();
        blocks.sort_unstable_by_key(|block| block.address);
        let runs = || blocks.chunk_by(|block, next| block.address + block.size == next.address);
        for (index, run) in runs().take(capacity).enumerate() {
            let extent = stowmem_extent {
                address: run[0].address,
                bytes: run.iter().map(|block| block.size).sum(),
            };
            // SAFETY: A3, which for an array means as many elements as its capacity.
            unsafe { extents.add(index).write(extent) };
        }
        Ok(runs().count())
    };
    // SAFETY: A3.
    guard(|| unsafe { give(count, fill) })
}

/// Lowers every peak, those of tags too, to the current value.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_device_reset_peaks(device: Option<&stowmem_device>) -> stowmem_status {
    guard(|| {
        let device = device_of(device)?;
        device.reset_peaks();
        device.held_budget().reset_peak();
        Ok(())
    })
}

/// Reads the figures of the first `capacity` tags, in order of name, and gives how
/// many tags there are in `count`. With a capacity of 0, `tags` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_device_get_tags(
    device: Option<&stowmem_device>,
    tags: *mut stowmem_tag_stats,
    capacity: usize,
    count: *mut usize,
) -> stowmem_status {
    let fill = || {
        let all = device_of(device)?.tags();
        if capacity == 0 {
            return Ok(all.len());
        }
        // SAFETY: A3, and the first element starts with the size of each.
        let stride = checked_size(*required(
            unsafe { tags.cast::<usize>().as_ref() },
            "the array",
        )?)?;
        for (index, stats) in all.iter().take(capacity).enumerate() {
            let mut entry = stowmem_tag_stats {
                buffers: stats.blocks.current,
                handed_out_bytes: stats.handed_out_bytes.current,
                peak_handed_out_bytes: stats.handed_out_bytes.peak,
                ..Default::default()
            };
            for (to, from) in entry.tag.iter_mut().zip(stats.tag.as_str().bytes()) {
                *to = from as c_char;
            }
            // SAFETY: the array has `capacity` elements of `stride` bytes.
            unsafe {
                let to = tags.byte_add(index * stride);
                to.cast::<usize>().write(stride);
                write(to, &entry)?;
            }
        }
        Ok(all.len())
    };
    // SAFETY: A3.
    guard(|| unsafe { give(count, fill) })
}
