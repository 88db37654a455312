//! The `stowmem` command, in this process.

use pyo3::prelude::*;
use std::{ffi::OsString, process::ExitCode};

/// Gives the exit status.
#[pyfunction]
pub fn run_command(py: Python<'_>, arguments: Vec<OsString>) -> Option<u8> {
    let status = py.detach(|| stowmem_cli::run(arguments));
    (0..=u8::MAX).find(|&code| ExitCode::from(code) == status)
}
