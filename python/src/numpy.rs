//! NumPy's data allocator, as NEP 49 defines it.

use crate::heap::{Heap, HostHeap, address_or_null};
use pyo3::{ffi, prelude::*};
use std::ffi::CStr;
use std::sync::Arc;

const CAPSULE: &CStr = c"mem_handler";
/// The place of `PyDataMem_SetHandler` in NumPy's table of functions, which only grows.
const SET_HANDLER: usize = 304;

#[repr(C)]
struct Handler {
    name: [u8; 127],
    version: u8,
    /// A share of the heap.
    heap: *const HostHeap,
    malloc: extern "C" fn(&HostHeap, u64) -> u64,
    calloc: extern "C" fn(&HostHeap, u64, u64) -> u64,
    realloc: unsafe extern "C" fn(&HostHeap, u64, u64) -> u64,
    free: unsafe extern "C" fn(&HostHeap, u64, u64),
}

extern "C" fn malloc(heap: &HostHeap, bytes: u64) -> u64 {
    address_or_null(heap.alloc(bytes, 1))
}

extern "C" fn calloc(heap: &HostHeap, count: u64, size: u64) -> u64 {
    address_or_null(heap.alloc_zeroed(count.saturating_mul(size)))
}

unsafe extern "C" fn realloc(heap: &HostHeap, old: u64, bytes: u64) -> u64 {
    // SAFETY: NumPy passes only what this handler gave.
    address_or_null(unsafe { heap.resize(old, bytes, 1) })
}

unsafe extern "C" fn free(heap: &HostHeap, address: u64, bytes: u64) {
    // SAFETY: NumPy passes only what this handler gave, once.
    unsafe { heap.free(address, bytes) }
}

unsafe extern "C" fn drop_handler(capsule: *mut ffi::PyObject) {
    // SAFETY: this is a capsule of `numpy_handler`'s, and the last array that had it is gone.
    unsafe {
        let handler = ffi::PyCapsule_GetPointer(capsule, CAPSULE.as_ptr());
        drop(Arc::from_raw(Box::from_raw(handler.cast::<Handler>()).heap));
    }
}

/// The capsule that NumPy takes. Each array keeps the one that it was allocated with.
#[pyfunction]
pub fn numpy_handler<'py>(py: Python<'py>, heap: &Heap) -> PyResult<Bound<'py, PyAny>> {
    let mut name = [0; 127];
    name[..7].copy_from_slice(b"stowmem");
    let handler = Box::new(Handler {
        name,
        version: 1,
        heap: Arc::into_raw(heap.0.clone()),
        malloc,
        calloc,
        realloc,
        free,
    });
    // SAFETY: the name is static, and the destructor is the one for a boxed handler.
    unsafe {
        let handler = Box::into_raw(handler).cast();
        let capsule = ffi::PyCapsule_New(handler, CAPSULE.as_ptr(), Some(drop_handler));
        Bound::from_owned_ptr_or_err(py, capsule)
    }
}

/// Gives the current context this handler, and returns the one before.
#[pyfunction]
pub fn set_numpy_handler<'py>(handler: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let py = handler.py();
    let table = (py.import("numpy._core._multiarray_umath")?).getattr("_ARRAY_API")?;
    // SAFETY: NumPy's capsule has no name, and holds its table, whose entry has this type.
    unsafe {
        let table = ffi::PyCapsule_GetPointer(table.as_ptr(), std::ptr::null());
        if table.is_null() {
            return Err(PyErr::fetch(py));
        }
        type Set = unsafe extern "C" fn(*mut ffi::PyObject) -> *mut ffi::PyObject;
        let set = table.cast::<Set>().add(SET_HANDLER).read();
        Bound::from_owned_ptr_or_err(py, set(handler.as_ptr()))
    }
}
