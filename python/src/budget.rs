//! Budgets and reservations.

use crate::arguments::{Size, bytes_of, limit_of, timeout_of};
use crate::error::{Failure, Result};
use crate::process::{Local, PerProcess};
use crate::{lock, stats, wait::wait};
use pyo3::{prelude::*, types::PyString, types::PyTuple};
use std::sync::{Arc, Mutex};

/// A named limit on bytes, which threads and devices can share. `None` is no limit.
#[pyclass(frozen, from_py_object, module = "stowmem")]
#[derive(Clone)]
pub struct Budget(Arc<PerProcess<stowmem::Budget>>);

impl Budget {
    pub fn of(make: impl Fn() -> Result<stowmem::Budget> + Send + Sync + 'static) -> Result<Self> {
        Ok(Self(Arc::new(PerProcess::new(move |_| make())?)))
    }

    pub fn get(&self) -> Result<&stowmem::Budget> {
        self.0.get()
    }
}

#[pymethods]
impl Budget {
    #[new]
    #[pyo3(signature = (name, limit=None))]
    fn new(name: String, limit: Option<Size>) -> Result<Self> {
        Self::of(move || Ok(stowmem::Budget::new(&name, limit_of(limit))?))
    }

    /// A budget whose charges also count against this one.
    #[pyo3(signature = (name, limit=None))]
    fn child(&self, name: String, limit: Option<Size>) -> Result<Self> {
        let parent = self.clone();
        Self::of(move || Ok(parent.get()?.child(&name, limit_of(limit))?))
    }

    /// The name that refusals give.
    #[getter]
    fn name(&self) -> Result<String> {
        Ok(self.get()?.name().as_str().into())
    }

    /// Its own limit.
    #[getter]
    fn limit(&self) -> Result<Option<u64>> {
        Ok(bytes_of(self.get()?.limit()))
    }

    /// Changes the limit. One below the use stops new charges, and takes back idle memory and spillable buffers.
    fn set_limit(&self, py: Python<'_>, limit: Option<Size>) -> Result<()> {
        let (budget, limit) = (self.get()?, limit_of(limit));
        py.detach(|| budget.set_limit(limit));
        Ok(())
    }

    /// The bytes charged to it and its descendants.
    #[getter]
    fn used_bytes(&self) -> Result<u64> {
        Ok(self.get()?.used_bytes())
    }

    /// The largest charge that it and its ancestors would accept now.
    #[getter]
    fn headroom_bytes(&self) -> Result<u64> {
        Ok(self.get()?.headroom_bytes())
    }

    /// Its figures, all read at one moment.
    fn stats<'py>(&self, py: Python<'py>) -> stats::Figures<'py> {
        stats::of_budget(py, self.get()?.stats())
    }

    /// Lowers the peak to the current use.
    fn reset_peak(&self) -> Result<()> {
        self.get().map(stowmem::Budget::reset_peak)
    }

    /// Keeps `size` bytes from everyone else. It waits in line for `timeout` seconds, or with `None` for ever.
    #[pyo3(signature = (size, *, timeout=Some(0.0)))]
    fn reserve(&self, py: Python<'_>, size: Size, timeout: Option<f64>) -> Result<Reservation> {
        let reservation = match timeout_of(timeout)? {
            timeout if timeout.is_zero() => {
                let budget = self.get()?;
                py.detach(|| budget.reserve(size.0))?
            }
            timeout => wait(py, self.get()?.reserve_async(size.0), timeout)?,
        };
        Ok(Reservation(Local::new(Mutex::new(Some(reservation)))))
    }

    fn __eq__(&self, other: &Self) -> Result<bool> {
        Ok(self.get()? == other.get()?)
    }

    fn __hash__(&self, py: Python<'_>) -> PyResult<isize> {
        PyString::new(py, &self.name()?).hash()
    }

    fn __repr__(&self) -> Result<String> {
        Ok(format!("<stowmem.Budget {}>", self.get()?))
    }
}

/// Bytes charged to a budget, until `release`, the end of a `with` block, or the last reference.
#[pyclass(frozen, module = "stowmem")]
pub struct Reservation(Local<Mutex<Option<stowmem::Reservation>>>);

#[pymethods]
impl Reservation {
    /// The bytes reserved.
    #[getter]
    fn bytes(&self) -> Result<u64> {
        Ok(lock(self.0.get()?).as_ref().map_or(0, |it| it.bytes()))
    }

    /// Grows or shrinks to `size` bytes. It never waits in line.
    fn resize(&self, py: Python<'_>, size: Size) -> Result<()> {
        let released = || Failure::invalid("the reservation has been released");
        let shared = self.0.get()?;
        // Growing may evict, and so is done with neither lock held.
        let (budget, bytes) = (lock(shared)
            .as_ref()
            .map(|it| (it.budget().clone(), it.bytes())))
        .ok_or_else(released)?;
        let more = py.detach(|| budget.reserve(size.0.saturating_sub(bytes)))?;
        let mut reservation = lock(shared);
        let reservation = reservation.as_mut().ok_or_else(released)?;
        reservation.merge(more).map_err(stowmem::Error::from)?;
        Ok(reservation.resize(size.0)?)
    }

    /// Gives the bytes back. Later calls do nothing.
    fn release(&self) {
        if let Ok(reservation) = self.0.get() {
            *lock(reservation) = None;
        }
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        self.release();
    }
}
