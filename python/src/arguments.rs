//! Sizes, timeouts and choices, as Python gives them.

use crate::error::{Failure, Result};
use pyo3::{exceptions::PyTypeError, prelude::*, types::PyString};
use std::time::Duration;
use stowmem::Limit;

/// A number of bytes: an integer, or text such as `"64MiB"`.
#[derive(Clone, Copy)]
pub struct Size(pub u64);

impl FromPyObject<'_, '_> for Size {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let expected = "a size is a whole number of bytes below 2**64, or text such as '64MiB'";
        let bytes = match object.cast::<PyString>() {
            // `20G` has two readings.
            Ok(text) => match text.to_str()?.trim() {
                text if text.ends_with(['B', 'b']) => parse_size::parse_size(text).ok(),
                text => text.parse().ok(),
            },
            Err(_) => match object.extract::<u64>() {
                Err(error) if error.is_instance_of::<PyTypeError>(object.py()) => {
                    return Err(PyTypeError::new_err(format!("{expected}, not {object:?}")));
                }
                bytes => bytes.ok(),
            },
        };
        let refusal = || Failure::Invalid(format!("{expected}, not {object:?}")).into();
        bytes.map(Self).ok_or_else(refusal)
    }
}

/// `None` is no limit.
pub fn limit_of(size: Option<Size>) -> Limit {
    size.map_or(Limit::Unlimited, |size| Limit::Bytes(size.0))
}

pub fn bytes_of(limit: Limit) -> Option<u64> {
    match limit {
        Limit::Bytes(bytes) => Some(bytes),
        Limit::Unlimited => None,
    }
}

/// `None` is for ever.
pub fn timeout_of(seconds: Option<f64>) -> Result<Duration> {
    match seconds.unwrap_or(f64::INFINITY) {
        seconds @ 0.0.. => Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
        seconds => Err(Failure::Invalid(format!(
            "a timeout is 0 or more seconds, or None, not {seconds}"
        ))),
    }
}

/// The one of `choices` that has this name.
pub fn choose<T: Copy>(name: &str, choices: &[(&str, T)]) -> Result<T> {
    let found = choices.iter().find(|choice| choice.0 == name);
    found.map(|choice| choice.1).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|choice| choice.0).collect();
        Failure::Invalid(format!("expected one of {names:?}, not {name:?}"))
    })
}
