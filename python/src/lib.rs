//! `stowmem._native`: the classes of the `stowmem` package, and what its other modules call.
//! `_native.pyi` has their types. The library also holds the C API, which the plug-ins link to.
//!
//! Y1. A call that may block releases the GIL, and one that may block for long answers Ctrl-C.
//! Y2. No lock of stowmem's is held while Python code runs, and no free needs the GIL.
//! Y3. The child of a fork never touches what it inherited: see `process.rs`.

mod arguments;
mod budget;
mod buffer;
mod command;
mod device;
mod dlpack;
mod error;
mod heap;
mod numpy;
mod plan;
mod process;
mod spill;
mod stats;
mod stream;
mod tagged;
mod torch;
mod wait;

use pyo3::prelude::*;
use std::sync::{Mutex, MutexGuard, PoisonError};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[pymodule(gil_used = true)]
#[pyo3(name = "_native")]
fn native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    process::watch_forks();
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<budget::Budget>()?;
    module.add_class::<budget::Reservation>()?;
    module.add_class::<buffer::Buffer>()?;
    module.add_class::<device::Device>()?;
    module.add_class::<device::Recording>()?;
    module.add_class::<spill::Pending>()?;
    module.add_class::<spill::Spillable>()?;
    module.add_class::<stream::Event>()?;
    module.add_class::<stream::Stream>()?;
    module.add_function(wrap_pyfunction!(command::run_command, module)?)?;
    module.add_class::<heap::Heap>()?;
    module.add_function(wrap_pyfunction!(heap::take_refusal, module)?)?;
    module.add_function(wrap_pyfunction!(numpy::numpy_handler, module)?)?;
    module.add_function(wrap_pyfunction!(numpy::set_numpy_handler, module)?)?;
    module.add_function(wrap_pyfunction!(tagged::set_thread_tag, module)?)?;
    module.add_function(wrap_pyfunction!(torch::configure_cuda, module)?)?;
    module.add_function(wrap_pyfunction!(torch::cuda_device, module)?)?;
    module.add_function(wrap_pyfunction!(torch::open_host, module)?)?;
    plan::add_to(module)
}
