//! Buffers and pins, and the ways in which other libraries get at their memory.
//!
//! Every export and every view has a share of the allocation, so the memory is neither freed nor
//! spilled before the last of them has gone.

use crate::device::{Device, Place};
use crate::error::{Failure, Result};
use crate::process::Local;
use crate::spill::Spillable;
use crate::stream::Stream;
use crate::{arguments::Size, dlpack, lock, wait::aside};
use pyo3::exceptions::{PyAttributeError, PyBufferError};
use pyo3::types::{PyDict, PyTuple};
use pyo3::{ffi, prelude::*};
use std::ffi::c_int;
use std::sync::{Arc, Mutex, OnceLock};
use stowmem::{Error, PinMut, PinRef, View, ViewMut};

pub enum Memory {
    Plain(stowmem::Buffer),
    Read(PinRef),
    Write(PinMut),
}

impl Memory {
    fn view(&self) -> View<'_> {
        match self {
            Self::Plain(buffer) => buffer.into(),
            Self::Read(pin) => pin.into(),
            Self::Write(pin) => pin.into(),
        }
    }

    fn view_mut(&mut self) -> Result<ViewMut<'_>> {
        match self {
            Self::Plain(buffer) => Ok(buffer.into()),
            Self::Read(_) => Err(Failure::invalid("a pin is read-only: use pin_mut")),
            Self::Write(pin) => Ok(pin.into()),
        }
    }
}

struct Allocation {
    /// Locked only with the GIL released. It is `None` once it has become a spillable buffer.
    memory: Local<Mutex<Option<Memory>>>,
    device: Device,
    address: u64,
    is_readonly: bool,
}

/// Some bytes of an allocation, which they keep alive.
#[derive(Clone)]
pub struct Range {
    allocation: Arc<Allocation>,
    start: u64,
    pub len: u64,
}

impl FromPyObject<'_, '_> for Range {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        Ok(object.cast::<Buffer>()?.get().range()?)
    }
}

fn freed() -> Failure {
    Failure::invalid("the buffer has been freed, or the pin has ended")
}

impl Range {
    pub fn address(&self) -> u64 {
        self.allocation.address + self.start
    }

    pub fn place(&self) -> Place {
        self.allocation.device.place
    }

    pub fn is_readonly(&self) -> bool {
        self.allocation.is_readonly
    }

    fn offsets(&self) -> std::ops::Range<u64> {
        self.start..self.start + self.len
    }

    fn with<T>(&self, call: impl FnOnce(&mut Memory) -> Result<T>) -> Result<T> {
        call((lock(self.allocation.memory.get()?).as_mut()).ok_or_else(freed)?)
    }

    pub fn read<T>(&self, call: impl FnOnce(View<'_>) -> Result<T, Error>) -> Result<T> {
        self.with(|memory| Ok(call(memory.view().view(self.offsets())?)?))
    }

    pub fn write<T>(&self, call: impl FnOnce(ViewMut<'_>) -> Result<T, Error>) -> Result<T> {
        self.with(|memory| Ok(call(memory.view_mut()?.view_mut(self.offsets())?)?))
    }

    /// Readies `stream` for all that may be done with the memory.
    pub fn use_on(&self, stream: &stowmem::Stream) -> Result<u64> {
        match self.is_readonly() {
            true => self.read(|view| stream.reads(view)),
            false => self.write(|view| stream.writes(view)),
        }
    }

    pub fn copy_from(&self, source: &Self, stream: &stowmem::Stream) -> Result<()> {
        let copy = |to: &mut Memory, from: &mut Memory| {
            let to = to.view_mut()?.view_mut(self.offsets())?;
            Ok(stream.copy(to, from.view().view(source.offsets())?)?)
        };
        // Two locks are always taken in one order.
        match Arc::as_ptr(&self.allocation).cmp(&Arc::as_ptr(&source.allocation)) {
            std::cmp::Ordering::Less => self.with(|to| source.with(|from| copy(to, from))),
            std::cmp::Ordering::Greater => source.with(|from| self.with(|to| copy(to, from))),
            _ if self.len != source.len => Err(Error::LengthMismatch {
                to_bytes: self.len,
                from_bytes: source.len,
            })?,
            _ => self.with(|memory| {
                Ok(stream.copy_within(memory.view_mut()?, source.offsets(), self.start)?)
            }),
        }
    }

    /// Waits until the host may do all that may be done with the memory.
    fn use_on_host(&self, py: Python<'_>) -> Result<()> {
        let range = self.clone();
        let wait = move || match range.is_readonly() {
            true => range.read(|view| view.as_slice::<u8>().map(drop)),
            false => range.write(|view| view.into_mut_slice::<u8>().map(drop)),
        };
        match self.place() {
            // Only fills and copies can be queued here, so the wait is short.
            Place::Host => py.detach(wait),
            Place::Pinned => aside(py, wait),
            Place::Cuda(_) => Err(PyBufferError::new_err(
                "the host can't touch a GPU's memory: use Stream.download",
            ))?,
        }
    }
}

/// Memory on a device: a plain buffer, the pin of a spillable one, or a view of either.
///
/// It is freed in stream order, by `free`, at the end of a `with` block or with its last reference.
/// NumPy, PyTorch and others can use it with no copy, as one dimension of bytes.
#[pyclass(frozen, weakref, module = "stowmem")]
pub struct Buffer {
    /// Locked only with the GIL held.
    range: Mutex<Option<Range>>,
    /// Users of `__cuda_array_interface__` never say when they have finished, and hold only this object.
    for_cuda_arrays: OnceLock<Range>,
}

impl Buffer {
    pub fn new(device: &Device, memory: Memory) -> Self {
        let (address, len) = (memory.view().address(), memory.view().len());
        let allocation = Arc::new(Allocation {
            is_readonly: matches!(memory, Memory::Read(_)),
            memory: Local::new(Mutex::new(Some(memory))),
            device: device.clone(),
            address,
        });
        Self::of(Range {
            allocation,
            start: 0,
            len,
        })
    }

    fn of(range: Range) -> Self {
        Self {
            range: Mutex::new(Some(range)),
            for_cuda_arrays: OnceLock::new(),
        }
    }

    fn range(&self) -> Result<Range> {
        lock(&self.range).clone().ok_or_else(freed)
    }

    /// Takes the allocation from this object, if nobody else has a share of it.
    fn take_unshared(&self) -> Result<Option<Range>> {
        let mut range = lock(&self.range);
        if (range.as_ref()).is_some_and(|range| Arc::strong_count(&range.allocation) > 1) {
            return Err(Failure::Exported(
                "the buffer is exported, or shares its memory with a view: \
                 it is freed when they have all been dropped",
            ));
        }
        Ok(range.take())
    }
}

#[pymethods]
impl Buffer {
    /// The device address of the first byte.
    #[getter]
    fn address(&self) -> Result<u64> {
        Ok(self.range()?.address())
    }

    /// The device whose memory it is.
    #[getter]
    fn device(&self) -> Result<Device> {
        Ok(self.range()?.allocation.device.clone())
    }

    /// Whether it is a pin for reading.
    #[getter]
    fn readonly(&self) -> Result<bool> {
        Ok(self.range()?.is_readonly())
    }

    fn __len__(&self) -> Result<usize> {
        Ok(self.range()?.len as usize)
    }

    /// The bytes from `start` up to `end`, or all the rest.
    #[pyo3(signature = (start, end=None))]
    fn view(&self, start: Size, end: Option<Size>) -> Result<Self> {
        let mut range = self.range()?;
        let (start, end, len) = (start.0, end.map_or(range.len, |end| end.0), range.len);
        if start > end || end > len {
            return Err(Error::OutOfBounds { start, end, len }.into());
        }
        (range.start, range.len) = (range.start + start, end - start);
        Ok(Self::of(range))
    }

    /// Keeps the memory from reuse until the work queued on `stream` has ended. It orders nothing.
    fn record_use(&self, py: Python<'_>, stream: &Stream) -> Result<()> {
        let (range, stream) = (self.range()?, stream.get()?);
        py.detach(|| {
            range.with(|memory| {
                match memory {
                    Memory::Plain(buffer) => buffer.record_use(stream),
                    Memory::Read(pin) => pin.record_use(stream),
                    Memory::Write(pin) => pin.record_use(stream),
                }
                Ok(())
            })
        })
    }

    /// Makes a plain buffer spillable where it is, with no copy. This object is then of no more use.
    #[allow(
        clippy::wrong_self_convention,
        reason = "Python only lends its objects"
    )]
    fn into_spillable(&self, py: Python<'_>) -> Result<Spillable> {
        let range = self.take_unshared()?.ok_or_else(freed)?;
        let convert = || {
            let mut slot = lock(range.allocation.memory.get()?);
            match slot.take() {
                Some(Memory::Plain(buffer)) if buffer.len() == range.len => {
                    buffer.into_spillable().map_err(|rejected| {
                        *slot = Some(Memory::Plain(rejected.value));
                        rejected.error.into()
                    })
                }
                other => {
                    *slot = other;
                    Err(Failure::invalid("a pin or a view can't become spillable"))
                }
            }
        };
        let spillable =
            (py.detach(convert)).inspect_err(|_| *lock(&self.range) = Some(range.clone()))?;
        Ok(Spillable::new(&range.allocation.device, spillable))
    }

    /// Frees the memory, or ends the pin. It raises `Pinned` while an export or a view has it.
    fn free(&self, py: Python<'_>) -> Result<()> {
        let range = self.take_unshared()?;
        py.detach(|| drop(range));
        Ok(())
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    /// Exports that outlive the block keep the memory.
    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) {
        let range = lock(&self.range).take();
        py.detach(|| drop(range));
    }

    fn __repr__(&self) -> String {
        match self.range() {
            Ok(it) => format!(
                "<stowmem.Buffer of {} bytes at {:#x}>",
                it.len,
                it.address()
            ),
            Err(_) => "<stowmem.Buffer, freed>".into(),
        }
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let range = this.get().range()?;
        range.use_on_host(this.py())?;
        // An empty buffer is at address 0, which consumers take for a failure.
        let (start, len) = (range.address().max(1) as _, range.len as _);
        // SAFETY: Python gives a view to fill. The share in `internal` keeps the bytes until it is released.
        unsafe {
            let readonly = range.is_readonly().into();
            if ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len, readonly, flags) != 0 {
                return Err(PyErr::fetch(this.py()));
            }
            (*view).internal = Box::into_raw(Box::new(range)).cast();
        }
        Ok(())
    }

    unsafe fn __releasebuffer__(&self, view: *mut ffi::Py_buffer) {
        // SAFETY: `__getbuffer__` put the box there, and each view is released once.
        drop(unsafe { Box::from_raw((*view).internal.cast::<Range>()) });
    }

    fn __dlpack_device__(&self) -> Result<(i32, i32)> {
        Ok(dlpack::device_of(self.range()?.place()))
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<i128>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> Result<Bound<'py, PyAny>> {
        let range = self.range()?;
        if copy == Some(true) || dl_device.is_some_and(|it| it != dlpack::device_of(range.place()))
        {
            Err(PyBufferError::new_err(
                "a buffer is exported only where it is",
            ))?;
        }
        match (range.place(), stream) {
            // The consumer orders its work itself.
            (Place::Cuda(_), Some(-1)) => {}
            (Place::Cuda(_), _) => {
                let raw = u64::try_from(stream.unwrap_or(0)).map_err(Failure::invalid)?;
                let consumer = range.allocation.device.borrow_stream(raw)?;
                let consumer = consumer.get()?;
                py.detach(|| range.use_on(consumer))?;
            }
            _ => range.use_on_host(py)?,
        }
        let is_versioned = max_version.is_some_and(|(major, _)| major >= 1);
        Ok(dlpack::capsule(py, range, is_versioned)?)
    }

    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let range = self.range()?;
        if !matches!(range.place(), Place::Cuda(_)) {
            return Err(PyAttributeError::new_err("the buffer is not a GPU's"));
        }
        // Some consumers ignore the `stream` entry, so the contents are ready when this returns.
        let stream = range.allocation.device.default_stream()?;
        py.detach(|| range.use_on(stream.get()?))?;
        stream.synchronize(py)?;
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("shape", (range.len,))?;
        interface.set_item("typestr", "|u1")?;
        interface.set_item("strides", py.None())?;
        interface.set_item("data", (range.address(), range.is_readonly()))?;
        self.for_cuda_arrays.get_or_init(|| range);
        Ok(interface)
    }
}
