//! What `stowmem.plan` calls.

use crate::error::Failure;
use pyo3::{
    call::PyCallArgs,
    exceptions::{PyOverflowError, PyTypeError, PyValueError},
    intern,
    prelude::*,
    types::PyString,
};
use std::{
    ops::ControlFlow,
    time::{Duration, Instant},
};
use stowmem_core::plan::{
    Buffer, Gap, MAX_BANKS, PlanError, Planner, Slot, Status, check, request,
};

/// How long the planner works before it takes the GIL again, to look for Ctrl-C and ask Python.
const BETWEEN_CALLS: Duration = Duration::from_millis(20);

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(plan_solve, module)?)?;
    module.add_function(wrap_pyfunction!(plan_check, module)?)
}

/// Makes one of `stowmem.plan`'s classes.
fn make<'py>(
    py: Python<'py>,
    class: &str,
    fields: impl PyCallArgs<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    py.import("stowmem.plan")?.getattr(class)?.call1(fields)
}

/// Buffers that don't yet point to their gaps, and each one's gaps.
struct Problem(Vec<(Buffer<'static>, Vec<Gap>)>);

impl Problem {
    fn read(objects: &[Bound<'_, PyAny>]) -> PyResult<Self> {
        let read = |(id, object)| {
            read_buffer(object).map_err(|e| within(&format!("buffer {id}"), e, object.py()))
        };
        Ok(Self(
            objects
                .iter()
                .enumerate()
                .map(read)
                .collect::<PyResult<_>>()?,
        ))
    }

    fn buffers(&self) -> Vec<Buffer<'_>> {
        self.0
            .iter()
            .map(|(buffer, gaps)| buffer.gaps(gaps))
            .collect()
    }
}

/// Says where a value was that is out of range, or of the wrong type.
fn within(place: &str, error: PyErr, py: Python<'_>) -> PyErr {
    let message = format!("{place}: {}", error.value(py));
    if error.is_instance_of::<PyOverflowError>(py) || error.is_instance_of::<PyValueError>(py) {
        Failure::Invalid(message).into()
    } else if error.is_instance_of::<pyo3::exceptions::PyException>(py) {
        PyTypeError::new_err(message)
    } else {
        error
    }
}

fn field<'py, T: FromPyObjectOwned<'py>>(
    object: &Bound<'py, PyAny>,
    name: &Bound<'py, PyString>,
) -> PyResult<T> {
    let attribute = object.getattr(name)?;
    let value = attribute.extract::<T>();
    value.map_err(|error| within(&name.to_string(), error.into(), object.py()))
}

fn read_buffer(object: &Bound<'_, PyAny>) -> PyResult<(Buffer<'static>, Vec<Gap>)> {
    let py = object.py();
    let time = |it: &Bound<'_, PyAny>| {
        PyResult::Ok(field(it, intern!(py, "lower"))?..field(it, intern!(py, "upper"))?)
    };
    let mut buffer = Buffer::new(field(object, intern!(py, "size"))?, time(object)?)
        .align(field(object, intern!(py, "align"))?)
        .uses(field(object, intern!(py, "uses"))?);
    buffer.offset = field(object, intern!(py, "offset"))?;
    if let Some(banks) = field::<Option<Vec<u32>>>(object, intern!(py, "banks"))? {
        let add = |bits, &bank| Some(bits | 1u32.checked_shl(bank)?);
        let bits = banks.iter().try_fold(0, add);
        buffer.banks = bits.ok_or_else(|| Failure::invalid("banks are numbered 0 to 31"))?;
    }
    let gap = |gap: &Bound<'_, PyAny>| {
        let [start, end] = field(gap, intern!(py, "kept"))?;
        Ok(Gap::new(time(gap)?).keeping(start..end))
    };
    let gaps: Vec<Bound<'_, PyAny>> = field(object, intern!(py, "gaps"))?;
    Ok((buffer, gaps.iter().map(gap).collect::<PyResult<_>>()?))
}

fn raised(py: Python<'_>, error: PlanError, buffers: &[Buffer<'_>]) -> PyErr {
    let PlanError::DoesNotFit(it) = error else {
        return Failure::invalid(error).into();
    };
    let banks: Vec<_> = (0..MAX_BANKS)
        .filter(|bank| it.banks >> bank & 1 == 1)
        .collect();
    let in_the_way: Vec<_> = it.in_the_way(buffers).collect();
    let fields = (
        it.proved,
        it.moment,
        banks,
        it.capacity_bytes,
        it.live_bytes,
        in_the_way,
    );
    make(py, "Misfit", fields)
        .and_then(|misfit| make(py, "DoesNotFit", (error.to_string(), misfit)))
        .map_or_else(|error| error, PyErr::from_value)
}

#[pyfunction]
fn plan_solve<'py>(
    py: Python<'py>,
    buffers: Vec<Bound<'py, PyAny>>,
    capacities: Vec<u64>,
    any_that_fits: bool,
    steps: Option<u64>,
    stop: Py<PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let problem = Problem::read(&buffers)?;
    let buffers = problem.buffers();
    let mut planner = Planner::new().banks(&capacities);
    if any_that_fits {
        planner = planner.any_that_fits();
    }
    if let Some(steps) = steps {
        planner = planner.steps(steps);
    }

    let (mut due, mut stopped) = (Instant::now(), Ok(false));
    let watcher = |status: &Status| {
        if Instant::now() >= due {
            stopped = Python::attach(|py| {
                py.check_signals()?;
                let fields = (status.steps, status.arena_bytes, status.lower_bound);
                stop.bind(py)
                    .call1((make(py, "Status", fields)?,))?
                    .is_truthy()
            });
            due = Instant::now() + BETWEEN_CALLS;
        }
        match stopped {
            Ok(false) => ControlFlow::Continue(()),
            _ => ControlFlow::Break(()),
        }
    };
    let planned = py.detach(|| planner.plan_watched(&buffers, watcher));
    stopped?;

    let plan = planned.map_err(|error| raised(py, error, &buffers))?;
    let places = plan
        .slots
        .iter()
        .map(|slot| (slot.offset, usize::from(slot.bank)));
    let (offsets, banks): (Vec<_>, Vec<_>) = places.unzip();
    let bytes = |bank| request(&plan.slots, bank).size();
    let bank_bytes: Vec<_> = (0..capacities.len() as u8).map(bytes).collect();
    let it = plan.summary;
    let fields = (
        offsets,
        banks,
        bank_bytes,
        it.arena_bytes,
        it.lower_bound,
        it.proved_best,
        plan.steps,
    );
    make(py, "Plan", fields)
}

#[pyfunction]
fn plan_check(
    py: Python<'_>,
    buffers: Vec<Bound<'_, PyAny>>,
    capacities: Vec<u64>,
    places: Vec<(u8, u64)>,
) -> PyResult<()> {
    if places.len() != buffers.len() {
        return Err(Failure::invalid("there must be one offset for each buffer").into());
    }
    let problem = Problem::read(&buffers)?;
    let buffers = problem.buffers();
    let slot = |(it, (bank, offset)): (&Buffer<'_>, _)| Slot::new(bank, offset, it.size, it.align);
    let slots: Vec<_> = buffers.iter().zip(places).map(slot).collect();
    let checked = py.detach(|| check(&buffers, &capacities, &slots));
    checked.map_err(|error| raised(py, error, &buffers))
}
