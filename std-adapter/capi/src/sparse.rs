//! Buffers whose addresses are reserved once, and backed range by range.

use crate::buffer::{Memory, only_for_reading, stowmem_buffer, stowmem_range};
use crate::handle::{create, with_mut};
use crate::memory::{request_of, stowmem_request};
use crate::status::{Failure, guard, stowmem_status};
use crate::stream::{stowmem_stream, stream_of};

/// Reserves addresses for `bytes`, and backs none of them. Backing comes and goes `chunk_bytes`
/// at a time, rounded up to pages, and the request applies each time. It needs a backend with pages.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_sparse_alloc(
    stream: Option<&stowmem_stream>,
    bytes: usize,
    chunk_bytes: usize,
    request: *const stowmem_request,
    out: *mut *mut stowmem_buffer,
) -> stowmem_status {
    // SAFETY: A3.
    unsafe {
        create(out, || {
            let request = request_of(bytes, request)?;
            let sparse = stream_of(stream)?.alloc_sparse_in_chunks(request, chunk_bytes as u64)?;
            Ok(stowmem_buffer(Memory::Sparse(Box::new(sparse))))
        })
    }
}

#[derive(Clone, Copy)]
enum Change {
    Back,
    Release,
}

fn apply(change: Change, stream: Option<&stowmem_stream>, range: stowmem_range) -> stowmem_status {
    guard(|| {
        with_mut(range.buffer, |buffer| {
            let (stream, offsets) = (stream_of(stream)?, range.within(buffer.len()));
            Ok(match (&mut buffer.0, change) {
                (Memory::Sparse(sparse), Change::Back) => sparse.back(stream, offsets),
                (Memory::Sparse(sparse), Change::Release) => sparse.release(stream, offsets),
                (Memory::SparseWritePin(pin), Change::Back) => pin.back(stream, offsets),
                (Memory::SparseWritePin(pin), Change::Release) => pin.release(stream, offsets),
                (Memory::SparseReadPin(_), _) => return Err(only_for_reading()),
                _ => return Err(Failure::invalid("the buffer is not sparse")),
            }?)
        })
    })
}

/// Backs a range of a sparse buffer, for work queued from now on. What is backed already keeps
/// its contents. When memory is short it does all that an allocation does.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_sparse_back(
    stream: Option<&stowmem_stream>,
    range: stowmem_range,
) -> stowmem_status {
    apply(Change::Back, stream, range)
}

/// Takes the backing from a range, after the work queued so far on `stream` and on the others
/// that used the buffer. It never blocks. Parts that are not backed are ignored.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_sparse_release(
    stream: Option<&stowmem_stream>,
    range: stowmem_range,
) -> stowmem_status {
    apply(Change::Release, stream, range)
}
