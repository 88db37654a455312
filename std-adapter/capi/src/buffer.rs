//! Memory behind a handle, whose uses are tracked: plain, pinned, scratch or sparse.

use crate::args::{Growable, give, write};
use crate::device::{device_of, stowmem_device};
use crate::handle::{Kind, close, create, replace, with, with_mut};
use crate::memory::{request_of, stowmem_request};
use crate::process::{lock, process};
use crate::status::{Failure, STOWMEM_PINNED, STOWMEM_UNSUPPORTED, guard, stowmem_status};
use crate::stream::{stowmem_stream, stream_of};
use std::ffi::c_void;
use stowmem::{
    Buffer, Error, Piece, PinMut, PinRef, SparseBuffer, SparsePinMut, SparsePinRef, View, ViewMut,
};

/// Device memory that is freed in stream order when it is closed. The calls that take one
/// order conflicting work on different streams by themselves. A pin, a piece of a scratch
/// stack and a sparse buffer are buffers too.
pub struct stowmem_buffer(pub(crate) Memory);

pub(crate) enum Memory {
    Plain(Buffer),
    Piece(Piece),
    ReadPin(PinRef),
    WritePin(PinMut),
    Sparse(Box<SparseBuffer>),
    SparseReadPin(SparsePinRef),
    SparseWritePin(SparsePinMut),
}

/// Evaluates one expression on whichever memory a buffer is.
macro_rules! any_memory {
    ($buffer:expr, |$memory:ident| $expression:expr) => {
        match &$buffer.0 {
            Memory::Plain($memory) => $expression,
            Memory::Piece($memory) => $expression,
            Memory::ReadPin($memory) => $expression,
            Memory::WritePin($memory) => $expression,
            Memory::Sparse($memory) => $expression,
            Memory::SparseReadPin($memory) => $expression,
            Memory::SparseWritePin($memory) => $expression,
        }
    };
}

impl Kind for stowmem_buffer {
    const NAME: &str = "the buffer";
}

/// As a length: all the bytes from the offset on.
pub const STOWMEM_REST: u64 = 0xffff_ffff_ffff_ffff;

/// Some bytes of a buffer. It is passed by value, and will never grow.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct stowmem_range {
    /// Any kind of buffer.
    pub buffer: *const stowmem_buffer,
    /// Where the range starts in it.
    pub offset: u64,
    /// The length, or `STOWMEM_REST`.
    pub bytes: u64,
}

/// Where a buffer is, and how large.
#[repr(C)]
#[derive(Default)]
pub struct stowmem_buffer_info {
    /// Set this to `sizeof` the struct.
    pub size: usize,
    /// The device address of the first byte; null if there is none.
    pub pointer: *mut c_void,
    /// The length that was asked for.
    pub bytes: u64,
    /// How many of those bytes have memory behind them: all, unless it is sparse.
    pub backed_bytes: u64,
}

// SAFETY: it is numbers and raw pointers in whole words, after its size.
unsafe impl Growable for stowmem_buffer_info {}

impl stowmem_range {
    /// Its offsets in a buffer of `len` bytes. They may be out of bounds.
    pub(crate) fn within(self, len: u64) -> std::ops::Range<u64> {
        match self.bytes {
            STOWMEM_REST => self.offset..len,
            bytes => self.offset..self.offset.saturating_add(bytes),
        }
    }
}

pub(crate) fn not_plain() -> Failure {
    Failure::invalid("the call needs a plain buffer: not a pin, a scratch piece or a sparse one")
}

pub(crate) fn only_for_reading() -> Failure {
    Failure::new(
        STOWMEM_PINNED,
        "the buffer is pinned for reading, and can't be written",
    )
}

impl stowmem_buffer {
    pub(crate) fn len(&self) -> u64 {
        any_memory!(self, |memory| memory.len())
    }

    pub(crate) fn view(&self, range: stowmem_range) -> Result<View<'_>, Failure> {
        let range = range.within(self.len());
        Ok(any_memory!(self, |memory| memory.view(range))?)
    }

    pub(crate) fn view_mut(&mut self, range: stowmem_range) -> Result<ViewMut<'_>, Failure> {
        let range = range.within(self.len());
        Ok(match &mut self.0 {
            Memory::Plain(memory) => memory.view_mut(range),
            Memory::Piece(memory) => memory.view_mut(range),
            Memory::WritePin(memory) => memory.view_mut(range),
            Memory::Sparse(memory) => memory.view_mut(range),
            Memory::SparseWritePin(memory) => memory.view_mut(range),
            Memory::ReadPin(_) | Memory::SparseReadPin(_) => return Err(only_for_reading()),
        }?)
    }
}

/// As `stowmem_stream_alloc`, and gives a buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_buffer_alloc(
    stream: Option<&stowmem_stream>,
    bytes: usize,
    request: *const stowmem_request,
    out: *mut *mut stowmem_buffer,
) -> stowmem_status {
    // SAFETY: A3.
    unsafe {
        create(out, || {
            let buffer = stream_of(stream)?.alloc(request_of(bytes, request)?)?;
            Ok(stowmem_buffer(Memory::Plain(buffer)))
        })
    }
}

/// As `stowmem_stream_realloc`, for a plain buffer. The handle stays the same, and it never waits for the copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_buffer_realloc(
    buffer: *const stowmem_buffer,
    stream: Option<&stowmem_stream>,
    bytes: usize,
    request: *const stowmem_request,
) -> stowmem_status {
    guard(|| {
        // SAFETY: A3.
        let (stream, request) = (stream_of(stream)?, unsafe { request_of(bytes, request) }?);
        with_mut(buffer, |buffer| match &mut buffer.0 {
            Memory::Plain(buffer) => Ok(stream.reallocate(buffer, request)?),
            _ => Err(not_plain()),
        })
    })
}

/// Frees the memory, or ends the pin, after the work queued on the streams that used it.
/// It never waits for them, only for another thread's call on this buffer. Null is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_buffer_close(buffer: *mut stowmem_buffer) -> stowmem_status {
    close(buffer)
}

/// Reads the buffer's address and length.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_buffer_get_info(
    buffer: *const stowmem_buffer,
    out: *mut stowmem_buffer_info,
) -> stowmem_status {
    let describe = |buffer: &stowmem_buffer| {
        Ok(stowmem_buffer_info {
            size: 0,
            pointer: any_memory!(buffer, |memory| memory.address()) as *mut c_void,
            bytes: buffer.len(),
            backed_bytes: match &buffer.0 {
                Memory::Sparse(sparse) => sparse.backed_bytes(),
                Memory::SparseReadPin(pin) => pin.backed_bytes(),
                Memory::SparseWritePin(pin) => pin.backed_bytes(),
                _ => buffer.len(),
            },
        })
    };
    // SAFETY: A3.
    guard(|| unsafe { write(out, &with(buffer, describe)?) })
}

/// As `stowmem_record_use`, for a buffer.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_buffer_record_use(
    buffer: *const stowmem_buffer,
    stream: Option<&stowmem_stream>,
) -> stowmem_status {
    guard(|| {
        let stream = stream_of(stream)?;
        with(buffer, |buffer| {
            any_memory!(buffer, |memory| memory.record_use(stream));
            Ok(())
        })
    })
}

/// Makes a buffer of an allocation's pointer. Closing the buffer then frees the memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_buffer_from_pointer(
    device: Option<&stowmem_device>,
    ptr: *mut c_void,
    out: *mut *mut stowmem_buffer,
) -> stowmem_status {
    // SAFETY: A3, and the memory is the caller's to give.
    unsafe {
        create(out, || {
            let device = device_of(device)?;
            let _inspecting = lock(&process().inspecting);
            let buffer = device.buffer_from_raw(ptr as u64)?;
            Ok(stowmem_buffer(Memory::Plain(buffer)))
        })
    }
}

/// Closes a plain buffer but keeps its memory, to be freed by its pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_buffer_into_pointer(
    buffer: *mut stowmem_buffer,
    out: *mut *mut c_void,
) -> stowmem_status {
    let unwrap = |buffer: stowmem_buffer| match buffer.0 {
        Memory::Plain(buffer) => (None, Ok(buffer.into_raw() as *mut c_void)),
        _ => (Some(buffer), Err(not_plain())),
    };
    // SAFETY: A3.
    guard(|| unsafe { give(out, || replace(buffer, unwrap)) })
}

/// Blocks until the queued work that writes the buffer has ended, and gives the host a pointer
/// to read the range through. `STOWMEM_UNSUPPORTED` unless the host can touch the memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_host_reads(
    range: stowmem_range,
    out: *mut *const c_void,
) -> stowmem_status {
    let pointer = |buffer: &stowmem_buffer| Ok(buffer.view(range)?.as_slice::<u8>()?.as_ptr());
    // SAFETY: A3.
    guard(|| unsafe { give(out, || Ok(with(range.buffer, pointer)?.cast())) })
}

/// As `stowmem_host_reads`, to write. It waits for work that reads too. Memory that is not coherent
/// is `STOWMEM_UNSUPPORTED` as well, since nothing would flush it: use `stowmem_stream_upload`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_host_writes(
    range: stowmem_range,
    out: *mut *mut c_void,
) -> stowmem_status {
    let pointer = |buffer: &mut stowmem_buffer| match buffer.view_mut(range)?.into_mut_slice::<u8>()
    {
        Err(Error::Unsupported(_)) => Err(Failure::new(
            STOWMEM_UNSUPPORTED,
            "the memory has no access from the host, or is not coherent: use stowmem_stream_upload",
        )),
        bytes => Ok(bytes?.as_mut_ptr()),
    };
    // SAFETY: A3.
    guard(|| unsafe { give(out, || Ok(with_mut(range.buffer, pointer)?.cast())) })
}
