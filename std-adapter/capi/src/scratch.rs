//! Scratch stacks.

use crate::args::{Growable, write};
use crate::buffer::{Memory, stowmem_buffer};
use crate::device::{device_of, stowmem_device};
use crate::handle::{Kind, close, create, with};
use crate::memory::{request_of, stowmem_request};
use crate::status::{guard, stowmem_status};
use crate::stream::{stowmem_stream, stream_of};
use stowmem::ScratchStack;

/// Scratch memory that is handed out by moving a pointer.
pub struct stowmem_scratch(ScratchStack);

impl Kind for stowmem_scratch {
    const NAME: &str = "the scratch stack";
}

/// A scratch stack's figures at one moment.
#[repr(C)]
#[derive(Default)]
pub struct stowmem_scratch_stats {
    /// Set this to `sizeof` the struct.
    pub size: usize,
    /// The size of the stack.
    pub capacity_bytes: u64,
    /// The bytes above its top.
    pub left_bytes: u64,
    /// The highest that the top has been.
    pub peak_bytes: u64,
    /// The bytes handed out that did not fit in it.
    pub overflow_bytes: u64,
    /// The most of those that were out at once.
    pub overflow_peak_bytes: u64,
}

// SAFETY: it is all 64-bit numbers, after its size.
unsafe impl Growable for stowmem_scratch_stats {}

/// Makes a stack of `bytes`, with the tag and budget of `request`, which may be null. The
/// memory is taken at first use, and given back if the stack is empty when memory runs short.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_scratch_create(
    device: Option<&stowmem_device>,
    bytes: usize,
    request: *const stowmem_request,
    out: *mut *mut stowmem_scratch,
) -> stowmem_status {
    // SAFETY: A3.
    unsafe {
        create(out, || {
            let stack = ScratchStack::new(device_of(device)?, request_of(bytes, request)?)?;
            Ok(stowmem_scratch(stack))
        })
    }
}

/// Gives up the handle. The stack lives on until its pieces are closed. Null is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_scratch_close(scratch: *mut stowmem_scratch) -> stowmem_status {
    close(scratch)
}

/// Gives a piece that work on `stream` can use at once; one that doesn't fit comes from the
/// device. Pieces may be closed in any order. `request` may be null, and names no budget.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_scratch_alloc(
    scratch: *const stowmem_scratch,
    stream: Option<&stowmem_stream>,
    bytes: usize,
    request: *const stowmem_request,
    out: *mut *mut stowmem_buffer,
) -> stowmem_status {
    // SAFETY: A3.
    unsafe {
        create(out, || {
            let (stream, request) = (stream_of(stream)?, request_of(bytes, request)?);
            let piece = with(scratch, |scratch| Ok(scratch.0.alloc(stream, request)?))?;
            Ok(stowmem_buffer(Memory::Piece(piece)))
        })
    }
}

/// Reads the stack's figures.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_scratch_get_stats(
    scratch: *const stowmem_scratch,
    out: *mut stowmem_scratch_stats,
) -> stowmem_status {
    guard(|| {
        let usage = with(scratch, |scratch| Ok(scratch.0.usage()))?;
        let stats = stowmem_scratch_stats {
            size: 0,
            capacity_bytes: usage.capacity_bytes,
            left_bytes: usage.left_bytes,
            peak_bytes: usage.peak_bytes,
            overflow_bytes: usage.overflow_bytes,
            overflow_peak_bytes: usage.overflow_peak_bytes,
        };
        // SAFETY: A3.
        unsafe { write(out, &stats) }
    })
}
