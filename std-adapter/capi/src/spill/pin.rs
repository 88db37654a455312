//! Keeping spillable buffers on the device.

use super::buffer::{Shape, stowmem_spillable};
use crate::args::{array, array_mut, known_flags};
use crate::buffer::{Memory, stowmem_buffer};
use crate::handle::{create, open, with};
use crate::status::{Failure, STOWMEM_UNSUPPORTED, guard, stowmem_status};
use crate::stream::{stowmem_stream, stream_of};
use stowmem::PinSet;

/// Pin for work that writes. No other pin of the buffer may exist meanwhile.
pub const STOWMEM_PIN_WRITE: u32 = 1;
/// Fail with `STOWMEM_WOULD_BLOCK` in place of waiting for a stream or a disk.
pub const STOWMEM_PIN_NEVER_BLOCK: u32 = 2;

fn not_for_sparse() -> Failure {
    Failure::new(
        STOWMEM_UNSUPPORTED,
        "a sparse buffer is pinned alone, and by a call that may block",
    )
}

/// Keeps the buffer on the device for work on `stream`, until the pin is closed, which it can be
/// as soon as that work is queued. If the buffer is away, this blocks until it is back, and
/// evicts others to make room. `flags` are `STOWMEM_PIN_` flags, joined with `|`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_spillable_pin(
    spillable: *const stowmem_spillable,
    stream: Option<&stowmem_stream>,
    flags: u32,
    out: *mut *mut stowmem_buffer,
) -> stowmem_status {
    let pin = |stowmem_spillable(shape): &stowmem_spillable| {
        let known = STOWMEM_PIN_WRITE | STOWMEM_PIN_NEVER_BLOCK;
        known_flags(flags.into(), known.into())?;
        let (stream, has) = (stream_of(stream)?, |flag| flags & flag != 0);
        let memory = match (shape, has(STOWMEM_PIN_WRITE), has(STOWMEM_PIN_NEVER_BLOCK)) {
            (Shape::Whole(it), false, false) => Memory::ReadPin(it.pin(stream)?),
            (Shape::Whole(it), false, true) => Memory::ReadPin(it.try_pin(stream)?),
            (Shape::Whole(it), true, false) => Memory::WritePin(it.pin_mut(stream)?),
            (Shape::Whole(it), true, true) => Memory::WritePin(it.try_pin_mut(stream)?),
            (Shape::Sparse(it), false, false) => Memory::SparseReadPin(it.pin(stream)?),
            (Shape::Sparse(it), true, false) => Memory::SparseWritePin(it.pin_mut(stream)?),
            (Shape::Sparse(_), _, true) => return Err(not_for_sparse()),
        };
        Ok(stowmem_buffer(memory))
    };
    // SAFETY: A3.
    unsafe { create(out, || with(spillable, pin)) }
}

/// Pins `count` buffers, all or none, and stores their pins in the same order. The first
/// `write_count` are pinned for writing. `flags` is 0 or `STOWMEM_PIN_NEVER_BLOCK`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_spillable_pin_set(
    spillables: *const *mut stowmem_spillable,
    count: usize,
    write_count: usize,
    stream: Option<&stowmem_stream>,
    flags: u32,
    pins: *mut *mut stowmem_buffer,
) -> stowmem_status {
    guard(|| {
        // SAFETY: A3, which for both arrays means `count` elements.
        let out = unsafe { array_mut(pins, count, "the array of pins") }?;
        out.fill(std::ptr::null_mut());
        // SAFETY: as above.
        let spillables = unsafe { array(spillables, count, "the array of buffers") }?;
        if write_count > count {
            return Err(Failure::invalid("write_count is greater than count"));
        }
        let mut set = PinSet::new();
        for (index, &spillable) in spillables.iter().enumerate() {
            set = with(spillable, |spillable| match &spillable.0 {
                Shape::Whole(whole) if index < write_count => Ok(set.write(whole)),
                Shape::Whole(whole) => Ok(set.read(whole)),
                Shape::Sparse(_) => Err(not_for_sparse()),
            })?;
        }
        let pins = match known_flags(flags.into(), STOWMEM_PIN_NEVER_BLOCK.into())? {
            0 => set.pin(stream_of(stream)?),
            _ => set.try_pin(stream_of(stream)?),
        }?;
        let writes = pins.writes.into_iter().map(Memory::WritePin);
        let all = writes.chain(pins.reads.into_iter().map(Memory::ReadPin));
        for (out, memory) in out.iter_mut().zip(all) {
            *out = open(stowmem_buffer(memory));
        }
        Ok(())
    })
}
