//! DLPack's capsules, with version 1's layout and the one before it.

use crate::{buffer::Range, device::Place};
use pyo3::{exceptions::PyBufferError, ffi, prelude::*};
use std::ffi::{CStr, c_void};

const READ_ONLY: u64 = 1;

pub fn device_of(place: Place) -> (i32, i32) {
    match place {
        Place::Host | Place::Pinned => (1, 0),
        Place::Cuda(ordinal) => (2, ordinal.into()),
    }
}

#[repr(C)]
struct Tensor {
    data: u64,
    device: [i32; 2],
    dimensions: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const u64,
    strides: *const u64,
    byte_offset: u64,
}

#[repr(C)]
struct Unversioned {
    tensor: Tensor,
    context: *mut c_void,
    delete: unsafe extern "C" fn(*mut Self),
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    delete: unsafe extern "C" fn(*mut Self),
    flags: u64,
    tensor: Tensor,
}

trait Header: Sized {
    /// The capsule's name, until a consumer takes it.
    const NAME: &CStr;
}

impl Header for Unversioned {
    const NAME: &CStr = c"dltensor";
}

impl Header for Versioned {
    const NAME: &CStr = c"dltensor_versioned";
}

#[repr(C)]
struct Export<H> {
    header: H,
    /// Boxed, because the header points to its length.
    _range: Box<Range>,
}

/// # Safety
/// `header` is the start of a boxed [`Export`], which is not used again.
unsafe extern "C" fn delete<H>(header: *mut H) {
    // SAFETY: the caller's promise.
    drop(unsafe { Box::from_raw(header.cast::<Export<H>>()) });
}

unsafe extern "C" fn delete_unless_taken<H: Header>(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes the capsule that `wrap` made. While it has our name, the export is ours.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, H::NAME.as_ptr()) != 0 {
            delete::<H>(ffi::PyCapsule_GetPointer(capsule, H::NAME.as_ptr()).cast());
        }
    }
}

fn wrap<H: Header>(py: Python<'_>, header: H, _range: Box<Range>) -> PyResult<Bound<'_, PyAny>> {
    let export = Box::into_raw(Box::new(Export { header, _range })).cast();
    // SAFETY: the name is static, and the destructor is the one for this header.
    unsafe {
        let capsule = ffi::PyCapsule_New(export, H::NAME.as_ptr(), Some(delete_unless_taken::<H>));
        Bound::from_owned_ptr_or_err(py, capsule)
    }
}

pub fn capsule(py: Python<'_>, range: Range, is_versioned: bool) -> PyResult<Bound<'_, PyAny>> {
    let range = Box::new(range);
    let context = std::ptr::null_mut();
    let tensor = Tensor {
        data: range.address(),
        device: device_of(range.place()).into(),
        dimensions: 1,
        type_code: 1, // unsigned
        bits: 8,
        lanes: 1,
        shape: &raw const range.len,
        strides: &1,
        byte_offset: 0,
    };
    if is_versioned {
        let header = Versioned {
            version: [1, 0],
            context,
            delete,
            flags: if range.is_readonly() { READ_ONLY } else { 0 },
            tensor,
        };
        wrap(py, header, range)
    } else if range.is_readonly() {
        Err(PyBufferError::new_err(
            "DLPack before version 1 can't say that a pin is read-only: use pin_mut",
        ))
    } else {
        let header = Unversioned {
            tensor,
            context,
            delete,
        };
        wrap(py, header, range)
    }
}
