//! Making and describing spillable buffers.

use super::tiers::number_of;
use crate::args::{Growable, give, path_of, required, write};
use crate::buffer::{Memory, STOWMEM_REST, stowmem_buffer};
use crate::handle::{Kind, close, create, replace, with};
use crate::memory::{STOWMEM_REQUEST_ZEROED, flags_of, request_of, stowmem_request};
use crate::status::{Failure, guard, stowmem_status};
use crate::stream::{stowmem_stream, stream_of};
use std::ffi::{c_char, c_void};
use stowmem::host::{SwapError, SwapErrorKind, WeightFile};
use stowmem::{Error, Spillable, SpillableSparse};

/// A buffer that may leave the device while it is not pinned.
pub struct stowmem_spillable(pub(super) Shape);

pub(super) enum Shape {
    Whole(Spillable),
    Sparse(SpillableSparse),
}

/// Evaluates one expression on a spillable buffer of either shape.
macro_rules! either_shape {
    ($handle:expr, |$spillable:ident| $expression:expr) => {
        match &$handle.0 {
            Shape::Whole($spillable) => $expression,
            Shape::Sparse($spillable) => $expression,
        }
    };
}
pub(super) use either_shape;

impl Kind for stowmem_spillable {
    const NAME: &str = "the spillable buffer";
}

/// A file of weights, which is only read.
pub struct stowmem_weights(WeightFile);

impl Kind for stowmem_weights {
    const NAME: &str = "the weight file";
}

/// Where a spillable buffer is, and how large.
#[repr(C)]
#[derive(Default)]
pub struct stowmem_spillable_info {
    /// Set this to `sizeof` the struct.
    pub size: usize,
    /// The address that every pin has, if it is sparse or has `STOWMEM_REQUEST_KEEP_ADDRESS`; otherwise null.
    pub kept_pointer: *mut c_void,
    /// Its length.
    pub bytes: u64,
    /// The fastest `STOWMEM_TIER_` that has its contents now.
    pub tier: u64,
}

// SAFETY: it is numbers and raw pointers in whole words, after its size.
unsafe impl Growable for stowmem_spillable_info {}

impl From<SwapError> for Failure {
    /// The core's error would lack the path.
    fn from(error: SwapError) -> Self {
        let message = error.to_string();
        match error.kind() {
            SwapErrorKind::OutOfBounds { .. } => Self::invalid(message),
            _ => Self::new(Self::from(Error::from(error)).status(), message),
        }
    }
}

/// Allocates a buffer that starts on the device. With `STOWMEM_REQUEST_ZEROED` it takes no
/// memory until it is first pinned. `request` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_spillable_alloc(
    stream: Option<&stowmem_stream>,
    bytes: usize,
    request: *const stowmem_request,
    out: *mut *mut stowmem_spillable,
) -> stowmem_status {
    // SAFETY: A3.
    unsafe {
        create(out, || {
            let (stream, wanted) = (stream_of(stream)?, request_of(bytes, request)?);
            let spillable = match flags_of(request)? & STOWMEM_REQUEST_ZEROED {
                0 => stream.alloc_spillable(wanted),
                _ => stream.spillable_zeros(wanted),
            };
            Ok(stowmem_spillable(Shape::Whole(spillable?)))
        })
    }
}

/// Closes a plain or a sparse buffer, and makes its memory spillable where it is, with no copy. A
/// sparse one keeps its address and its backed ranges, and a pin for writing can back and release.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_spillable_from_buffer(
    buffer: *mut stowmem_buffer,
    out: *mut *mut stowmem_spillable,
) -> stowmem_status {
    let convert = |stowmem_buffer(memory)| {
        let (memory, error) = match memory {
            Memory::Plain(buffer) => match buffer.into_spillable() {
                Ok(whole) => return (None, Ok(stowmem_spillable(Shape::Whole(whole)))),
                Err(rejected) => (Memory::Plain(rejected.value), rejected.error),
            },
            Memory::Sparse(buffer) => match buffer.into_spillable() {
                Ok(sparse) => return (None, Ok(stowmem_spillable(Shape::Sparse(sparse)))),
                Err(rejected) => (Memory::Sparse(rejected.value.into()), rejected.error),
            },
            _ => (
                memory,
                Error::InvalidArgument("a pin or a scratch piece can't be made spillable"),
            ),
        };
        (Some(stowmem_buffer(memory)), Err(error.into()))
    };
    // SAFETY: A3.
    unsafe { create(out, || replace(buffer, convert)) }
}

/// Makes a buffer whose contents are `bytes` of a weight file from `offset`, or `STOWMEM_REST`.
/// It takes no memory until it is pinned, and is evicted with no write unless it was pinned for
/// writing. The file is never changed. `request` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_spillable_from_weights(
    stream: Option<&stowmem_stream>,
    weights: *const stowmem_weights,
    offset: u64,
    bytes: u64,
    request: *const stowmem_request,
    out: *mut *mut stowmem_spillable,
) -> stowmem_status {
    let slice = |stowmem_weights(file): &stowmem_weights| {
        let bytes = match bytes {
            STOWMEM_REST => file.len().saturating_sub(offset),
            _ => bytes,
        };
        Ok(file.slice(offset, bytes)?)
    };
    // SAFETY: A3.
    unsafe {
        create(out, || {
            let (stream, like) = (stream_of(stream)?, request_of(0, request)?);
            let spillable = stream.spillable_from(with(weights, slice)?, like)?;
            Ok(stowmem_spillable(Shape::Whole(spillable)))
        })
    }
}

/// Frees every copy, once its pins are closed too. Null is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_spillable_close(spillable: *mut stowmem_spillable) -> stowmem_status {
    close(spillable)
}

/// Reads where the buffer is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_spillable_get_info(
    spillable: *const stowmem_spillable,
    out: *mut stowmem_spillable_info,
) -> stowmem_status {
    let describe = |handle: &stowmem_spillable| {
        let kept_address = match &handle.0 {
            Shape::Whole(whole) => whole.kept_address().unwrap_or(0),
            Shape::Sparse(sparse) => sparse.address(),
        };
        Ok(stowmem_spillable_info {
            size: 0,
            kept_pointer: kept_address as *mut c_void,
            bytes: either_shape!(handle, |it| it.len()),
            tier: number_of(either_shape!(handle, |it| it.tier())).into(),
        })
    };
    // SAFETY: A3.
    guard(|| unsafe { write(out, &with(spillable, describe)?) })
}

/// Opens an existing regular file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_weights_open(
    path: *const c_char,
    out: *mut *mut stowmem_weights,
) -> stowmem_status {
    // SAFETY: A3.
    unsafe {
        create(out, || {
            let file = WeightFile::open(required(path_of(path), "the path")?)?;
            Ok(stowmem_weights(file))
        })
    }
}

/// Gives up the handle. The file stays open for the buffers that were made from it. Null is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_weights_close(weights: *mut stowmem_weights) -> stowmem_status {
    close(weights)
}

/// Gives the length that the file had when it was opened.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_weights_get_size(
    weights: *const stowmem_weights,
    bytes: *mut u64,
) -> stowmem_status {
    // SAFETY: A3.
    guard(|| unsafe { give(bytes, || with(weights, |weights| Ok(weights.0.len()))) })
}
