//! Streams, which allocate and queue work, and events.

use crate::arguments::{Size, timeout_of};
use crate::budget::Budget;
use crate::buffer::{Buffer, Memory, Range};
use crate::device::Device;
use crate::error::{Failure, Result};
use crate::process::Local;
use crate::spill::Spillable;
use crate::wait::{aside, wait};
use pyo3::exceptions::PyTypeError;
use pyo3::{buffer::PyBuffer, prelude::*, types::PyByteArray, types::PyDict, types::PyMemoryView};
use std::{path::PathBuf, sync::Arc, time::Duration};
use stowmem::{Error, Request, host::WeightFile};

/// The keywords of a request.
#[derive(Clone, Default)]
struct Options {
    align: Option<u64>,
    tag: Option<String>,
    budget: Option<stowmem::Budget>,
    long_lived: bool,
    zeroed: bool,
    never_block: bool,
    keep_address: bool,
}

impl Options {
    fn read(keywords: Option<&Bound<'_, PyDict>>) -> PyResult<Self> {
        let mut options = Self::default();
        for (key, value) in keywords.into_iter().flatten() {
            match key.extract()? {
                "align" => options.align = Some(value.extract::<Size>()?.0),
                "tag" => options.tag = value.extract()?,
                "budget" => {
                    let budget: Option<Budget> = value.extract()?;
                    options.budget = budget.map(|it| it.get().cloned()).transpose()?;
                }
                "long_lived" => options.long_lived = value.extract()?,
                "zeroed" => options.zeroed = value.extract()?,
                "never_block" => options.never_block = value.extract()?,
                "keep_address" => options.keep_address = value.extract()?,
                _ => {
                    let why = format!("a request has no keyword {key:?}");
                    return Err(PyTypeError::new_err(why));
                }
            }
        }
        Ok(options)
    }

    fn request(&self, len: u64) -> Request<'_> {
        let mut request = Request::new(len);
        request = self.align.map_or(request, |align| request.align(align));
        request = self.tag.as_ref().map_or(request, |tag| request.tag(tag));
        request = (self.budget.as_ref()).map_or(request, |budget| request.budget(budget));
        let flags: [(bool, fn(_) -> _); 4] = [
            (self.long_lived, Request::long_lived),
            (self.zeroed, Request::zeroed),
            (self.never_block, Request::never_block),
            (self.keep_address, Request::keep_address),
        ];
        (flags.iter().filter(|flag| flag.0)).fold(request, |request, flag| flag.1(request))
    }
}

/// The bytes of a contiguous object that holds plain data.
fn bytes_of(host: &Bound<'_, PyAny>) -> Result<PyBuffer<u8>> {
    let view = PyMemoryView::from(host)?;
    let format: String = view.getattr("format")?.extract()?;
    // The name of a field stands between colons.
    if (format.split(':').step_by(2)).any(|items| items.contains('O')) {
        return Err(Failure::invalid("Python objects can't be copied as bytes"));
    }
    let bytes = match view.getattr("nbytes")?.extract()? {
        // Python casts nothing that has a 0 in its shape.
        0usize => PyByteArray::new(host.py(), &[]).into_any(),
        _ => view.call_method1("cast", ("B",))?,
    };
    Ok(PyBuffer::get(&bytes)?)
}

/// A queue of work on a device, and the way to allocate on it.
///
/// Requests take the keywords `align`, `tag`, `budget`, `long_lived`, `zeroed` and `never_block`,
/// and for spillable buffers `keep_address`.
#[pyclass(frozen, module = "stowmem")]
pub struct Stream {
    stream: Local<stowmem::Stream>,
    /// The stream's device.
    #[pyo3(get)]
    device: Device,
    is_borrowed: bool,
}

impl Stream {
    pub fn own(device: &Device, stream: stowmem::Stream) -> Self {
        Self {
            stream: Local::new(stream),
            device: device.clone(),
            is_borrowed: false,
        }
    }

    pub fn borrowed(device: &Device, stream: stowmem::Stream) -> Self {
        Self {
            is_borrowed: stream.id() != 0,
            ..Self::own(device, stream)
        }
    }

    pub fn get(&self) -> Result<&stowmem::Stream> {
        self.stream.get()
    }

    /// Makes a call that may block. A borrowed stream may be gone after an interrupt, or be another
    /// stream on another thread, so its calls stay on this one.
    pub fn blocking<T: Send + 'static>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&stowmem::Stream) -> Result<T, Error> + Send + 'static,
    ) -> Result<T> {
        let stream = self.get()?.clone();
        let call = move || Ok(call(&stream)?);
        match self.is_borrowed {
            true => py.detach(call),
            false => aside(py, call),
        }
    }

    /// Allocates at once if it can, and otherwise as a call that may block.
    fn take<T: Send + 'static>(
        &self,
        py: Python<'_>,
        size: Size,
        options: Options,
        take: fn(&stowmem::Stream, Request<'_>) -> Result<T, Error>,
    ) -> Result<T> {
        let stream = self.get()?;
        if options.never_block || !self.device.poisons {
            match py.detach(|| take(stream, options.request(size.0).never_block())) {
                Err(Error::WouldBlock { .. }) if !options.never_block => {}
                outcome => return Ok(outcome?),
            }
        }
        self.blocking(py, move |stream| take(stream, options.request(size.0)))
    }

    /// Waits until a blocking copy would only have to copy, and gives the host's side of it.
    fn ready_for_copy(
        &self,
        py: Python<'_>,
        range: &Range,
        host: &Bound<'_, PyAny>,
    ) -> Result<PyBuffer<u8>> {
        let bytes = bytes_of(host)?;
        let start = bytes.buf_ptr() as u64;
        if start < range.address() + range.len && range.address() < start + bytes.len_bytes() as u64
        {
            return Err(Failure::invalid("the two sides of a copy overlap"));
        }
        let stream = self.get()?;
        py.detach(|| range.use_on(stream))?;
        self.synchronize(py).map(|()| bytes)
    }
}

#[pymethods]
impl Stream {
    /// A number that no other stream of the device ever has.
    #[getter]
    fn id(&self) -> Result<u64> {
        Ok(self.get()?.id())
    }

    fn __eq__(&self, other: &Self) -> Result<bool> {
        Ok(self.get()? == other.get()?)
    }

    fn __hash__(&self) -> Result<u64> {
        self.id()
    }

    /// The backend's handle, to queue other work with: on CUDA, a `CUstream`.
    #[getter]
    fn raw(&self) -> Result<u64> {
        Ok(self.get()?.raw().0)
    }

    /// Allocates a buffer that work on this stream can use at once. It waits in line for its
    /// budget for `timeout` seconds, or with `None` for ever.
    #[pyo3(signature = (size, *, timeout=Some(0.0), **request))]
    fn alloc(
        &self,
        py: Python<'_>,
        size: Size,
        timeout: Option<f64>,
        request: Option<&Bound<'_, PyDict>>,
    ) -> Result<Buffer> {
        let options = Options::read(request)?;
        let buffer = match timeout_of(timeout)? {
            Duration::ZERO => self.take(py, size, options, |stream, it| stream.alloc(it))?,
            _ if self.is_borrowed => Err(Failure::Unsupported(
                "a borrowed stream can't wait for memory: wait for Budget.reserve",
            ))?,
            timeout => wait(
                py,
                self.get()?.alloc_async(options.request(size.0)),
                timeout,
            )?,
        };
        Ok(Buffer::new(&self.device, Memory::Plain(buffer)))
    }

    /// Allocates a buffer that starts on the device, and may leave it while it is not pinned.
    #[pyo3(signature = (size, **request))]
    fn alloc_spillable(
        &self,
        py: Python<'_>,
        size: Size,
        request: Option<&Bound<'_, PyDict>>,
    ) -> Result<Spillable> {
        let options = Options::read(request)?;
        let spillable = self.take(py, size, options, |stream, it| stream.alloc_spillable(it))?;
        Ok(Spillable::new(&self.device, spillable))
    }

    /// A spillable buffer of zeros, which takes no memory until it is first pinned.
    #[pyo3(signature = (size, **request))]
    fn spillable_zeros(
        &self,
        size: Size,
        request: Option<&Bound<'_, PyDict>>,
    ) -> Result<Spillable> {
        let options = Options::read(request)?;
        let spillable = self.get()?.spillable_zeros(options.request(size.0))?;
        Ok(Spillable::new(&self.device, spillable))
    }

    /// A spillable buffer with `size` bytes of a file from `offset`, or all the rest. The file is
    /// read when the buffer is pinned, and never changed.
    #[pyo3(signature = (path, offset=0, size=None, **request))]
    fn spillable_from(
        &self,
        path: PathBuf,
        offset: u64,
        size: Option<Size>,
        request: Option<&Bound<'_, PyDict>>,
    ) -> Result<Spillable> {
        let options = Options::read(request)?;
        let file = WeightFile::open(path).map_err(Failure::system)?;
        let len = size.map_or(file.len().saturating_sub(offset), |size| size.0);
        let weights = file.slice(offset, len).map_err(Failure::invalid)?;
        let spillable = self.get()?.spillable_from(weights, options.request(0))?;
        Ok(Spillable::new(&self.device, spillable))
    }

    /// Queues the setting of every byte to `byte`.
    fn fill(&self, py: Python<'_>, to: Range, byte: u8) -> Result<()> {
        let stream = self.get()?;
        py.detach(|| to.write(|view| stream.fill(view, byte)))
    }

    /// Queues a copy between buffers of one length.
    fn copy(&self, py: Python<'_>, to: Range, source: Range) -> Result<()> {
        let stream = self.get()?;
        py.detach(|| to.copy_from(&source, stream))
    }

    /// Copies `source`, any contiguous bytes-like object, to the buffer, and waits until it is there.
    fn upload(&self, py: Python<'_>, to: Range, source: &Bound<'_, PyAny>) -> Result<()> {
        let (stream, host) = (self.get()?, self.ready_for_copy(py, &to, source)?);
        let bytes = match host.len_bytes() {
            0 => &[],
            // SAFETY: the bytes are contiguous, and stay while they are exported to us.
            len => unsafe { std::slice::from_raw_parts(host.buf_ptr().cast::<u8>(), len) },
        };
        py.detach(|| to.write(|view| stream.upload(view, bytes)))
    }

    /// Copies the buffer into `to`, any writable bytes-like object, and waits until it is there.
    fn download(&self, py: Python<'_>, to: &Bound<'_, PyAny>, source: Range) -> Result<()> {
        let (stream, host) = (self.get()?, self.ready_for_copy(py, &source, to)?);
        let bytes = match host.len_bytes() {
            _ if host.readonly() => return Err(Failure::invalid("the target is read-only")),
            0 => &mut [],
            // SAFETY: as in `upload`, and they are writable and apart from the source.
            len => unsafe { std::slice::from_raw_parts_mut(host.buf_ptr().cast::<u8>(), len) },
        };
        py.detach(|| source.read(|view| stream.download(bytes, view)))
    }

    /// Readies the stream for work of your own that reads the buffer, and gives its address.
    fn reads(&self, py: Python<'_>, buffer: Range) -> Result<u64> {
        let stream = self.get()?;
        py.detach(|| buffer.read(|view| stream.reads(view)))
    }

    /// As `reads`, for work that writes.
    fn writes(&self, py: Python<'_>, buffer: Range) -> Result<u64> {
        let stream = self.get()?;
        py.detach(|| buffer.write(|view| stream.writes(view)))
    }

    /// Waits until all work queued on the stream has ended.
    pub fn synchronize(&self, py: Python<'_>) -> Result<()> {
        wait(py, self.get()?.synchronize_async(), Duration::MAX)
    }

    /// Whether all work queued on the stream has ended. It never waits.
    fn is_idle(&self) -> Result<bool> {
        Ok(self.get()?.is_idle()?)
    }

    /// Makes this stream's later work come after all that is queued on `other` so far.
    fn wait_stream(&self, py: Python<'_>, other: &Self) -> Result<()> {
        let (stream, other) = (self.get()?, other.get()?);
        Ok(py.detach(|| stream.wait_stream(other))?)
    }

    /// Makes this stream's later work come after the event's.
    fn wait_event(&self, py: Python<'_>, event: &Event) -> Result<()> {
        let (stream, event) = (self.get()?, event.0.get()?);
        Ok(py.detach(|| stream.wait_event(event))?)
    }
}

/// A point in a stream's work. It reads as finished until it is first recorded.
#[pyclass(frozen, module = "stowmem")]
pub struct Event(Local<Arc<stowmem::Event>>);

impl Event {
    pub fn new(event: stowmem::Event) -> Self {
        Self(Local::new(Arc::new(event)))
    }
}

#[pymethods]
impl Event {
    /// Makes the event stand for the work queued on `stream` so far.
    fn record(&self, stream: &Stream) -> Result<()> {
        Ok(self.0.get()?.record(stream.get()?)?)
    }

    /// Whether its work has ended. It never waits.
    fn is_finished(&self) -> Result<bool> {
        Ok(self.0.get()?.is_finished()?)
    }

    /// Waits until its work has ended.
    fn synchronize(&self, py: Python<'_>) -> Result<()> {
        let event = self.0.get()?.clone();
        aside(py, move || Ok(event.synchronize()?))
    }

    /// The time from `start` to this event. Both are `"timing"` events, and it waits for them.
    fn elapsed_since(&self, py: Python<'_>, start: &Self) -> Result<Duration> {
        let (end, start) = (self.0.get()?.clone(), start.0.get()?.clone());
        aside(py, move || Ok(end.elapsed_since(&start)?))
    }
}
