//! `stowmem._native`. Each topic is a module here, under the Python module of the same name,
//! which has its types, defaults and documentation.

mod plan;

use pyo3::prelude::*;

#[pymodule]
#[pyo3(name = "_native")]
fn native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    plan::add_to(module)
}
