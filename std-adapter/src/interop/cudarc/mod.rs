//! stowmem's memory in cudarc's copies, libraries and kernel launches.
//!
//! ```no_run
//! use cudarc::driver::CudaContext;
//! use stowmem::cudarc::Pool;
//!
//! let context = CudaContext::new(0)?;
//! let (first, second) = (context.new_stream()?, context.new_stream()?);
//! let pool = Pool::new(&context)?;
//!
//! let mut values = pool.alloc_zeros::<f32>(&first, 3)?;
//! first.memcpy_htod(&[1.0, 2.0, 3.0], &mut values)?;
//! // The second stream waits for the write, and the memory outlives its read.
//! assert_eq!(second.clone_dtoh(&values)?, [1.0, 2.0, 3.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod slice;

use crate::cuda::Cuda;
use crate::sys::{AnyBackend, Mutex};
use crate::{Buffer, Device, DeviceBuilder, Error, Plain, RawStream, Request, Stream};
use cudarc::driver::{CudaContext, CudaStream, DeviceRepr, ValidAsZeroBits};
pub use slice::{Arg, Memory, Slice};
use std::sync::{Arc, Weak};

/// This handle names a different stream in each thread.
const PER_THREAD: RawStream = RawStream(2);

/// A [`Device`] on a cudarc context. Clones are handles to the same one.
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    device: Device,
    context: Arc<CudaContext>,
    /// Each handle keeps its cudarc stream alive, so that events can be recorded on it late.
    adopted: Mutex<Vec<(Weak<CudaStream>, Stream)>>,
}

fn raw(stream: &CudaStream) -> RawStream {
    RawStream(stream.cu_stream() as u64)
}

impl Pool {
    /// A pool with the default settings.
    ///
    /// # Errors
    /// As [`Pool::with_settings`].
    pub fn new(context: &Arc<CudaContext>) -> Result<Self, Error> {
        Self::with_settings(context, |device| device)
    }

    /// A pool with other settings, such as `|device| device.limit(GIB)`.
    ///
    /// # Errors
    /// [`Error::Unsupported`] unless the context is its device's primary one, as
    /// that of `CudaContext::new` is; [`Error::ForeignHandle`] if `settings` returns
    /// another builder than it was given; or as [`DeviceBuilder::build`].
    pub fn with_settings(
        context: &Arc<CudaContext>,
        settings: impl FnOnce(DeviceBuilder) -> DeviceBuilder,
    ) -> Result<Self, Error> {
        if !context.is_primary() {
            return Err(Error::Unsupported("contexts other than the primary one"));
        }
        let backend: AnyBackend = Arc::new(Cuda::open(context.ordinal())?);
        let device = settings(DeviceBuilder::new(backend.clone())).build()?;
        // Any other backend would be handed this context's streams.
        if !Arc::ptr_eq(&device.device_state().backend, &backend) {
            return Err(Error::ForeignHandle);
        }
        Ok(Self(Arc::new(Shared {
            device,
            context: context.clone(),
            adopted: Mutex::default(),
        })))
    }

    /// The device, for statistics, trimming and the rest.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// stowmem's handle to a cudarc stream, to allocate on with any [`Request`].
    ///
    /// From now on, other streams wait for this one on the device. For a stream
    /// that the pool was never given, the host waits for the whole device. Don't
    /// capture this one through cudarc: the pool may record an event on it at any time.
    ///
    /// # Errors
    /// [`Error::ForeignHandle`] for another device's stream, or [`Error::Capturing`].
    pub fn stream(&self, stream: &Arc<CudaStream>) -> Result<Stream, Error> {
        if [RawStream::DEFAULT, PER_THREAD].contains(&raw(stream)) {
            return self.borrow(stream);
        }
        let mut adopted = self.0.adopted.lock();
        let is_this = |theirs: &Weak<_>| theirs.as_ptr() == Arc::as_ptr(stream);
        if let Some((_, ours)) = adopted.iter().find(|(theirs, _)| is_this(theirs)) {
            return Ok(ours.clone());
        }
        self.require_own(stream)?;
        // A stream that only our handle keeps alive can't be passed again.
        adopted.retain(|(theirs, _)| theirs.strong_count() > 1);
        // SAFETY: the stream is this device's, the same on every thread, and lives as long as its `Arc`.
        let ours = unsafe { self.device().adopt_stream(raw(stream), stream.clone()) }?;
        adopted.push((Arc::downgrade(stream), ours.clone()));
        Ok(ours)
    }

    /// A handle to a stream that we have no way to keep alive.
    fn borrow(&self, stream: &CudaStream) -> Result<Stream, Error> {
        self.require_own(stream)?;
        // SAFETY: the stream is this device's. The per-thread one is always live, and
        // the handle of any other is passed only while `stream` is borrowed.
        unsafe { self.device().borrow_stream(raw(stream)) }
    }

    fn require_own(&self, stream: &CudaStream) -> Result<(), Error> {
        let is_own = stream.context().cu_ctx() == self.0.context.cu_ctx();
        is_own.then_some(()).ok_or(Error::ForeignHandle)
    }

    /// Allocates `len` values of zero on `stream`.
    ///
    /// # Errors
    /// As [`Pool::stream`] and [`Stream::alloc`].
    pub fn alloc_zeros<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        stream: &Arc<CudaStream>,
        len: usize,
    ) -> Result<Slice<T>, Error> {
        self.alloc_with(stream, request_for::<T>(len).zeroed())
    }

    /// Allocates `len` values on `stream`, which may hold old data.
    ///
    /// # Safety
    /// Unless any bits make a `T`, each value is written before it is read.
    ///
    /// # Errors
    /// As [`Pool::alloc_zeros`].
    pub unsafe fn alloc<T: DeviceRepr>(
        &self,
        stream: &Arc<CudaStream>,
        len: usize,
    ) -> Result<Slice<T>, Error> {
        self.alloc_with(stream, request_for::<T>(len))
    }

    fn alloc_with<T>(
        &self,
        stream: &Arc<CudaStream>,
        request: Request<'_>,
    ) -> Result<Slice<T>, Error> {
        let ours = self.stream(stream)?;
        // cudarc lets safe code capture a stream that we have adopted.
        ours.enter_uncaptured()?;
        let buffer: Buffer = ours.alloc(request)?;
        Slice::new(self, stream, ours, buffer)
    }

    /// Presents a [`Buffer`], [`View`](crate::View) or [`ViewMut`](crate::ViewMut) of
    /// this pool to cudarc, as values of `T`. A failure drops `memory`, so pass a view to keep a buffer.
    ///
    /// # Errors
    /// [`Error::ForeignHandle`] for another device's memory or stream, or
    /// [`Error::InvalidArgument`] unless it holds whole, aligned values.
    pub fn slice<T: Plain, M: Memory>(
        &self,
        stream: &Arc<CudaStream>,
        memory: M,
    ) -> Result<Slice<T, M>, Error> {
        Slice::new(self, stream, self.stream(stream)?, memory)
    }
}

/// A length that overflows becomes a size that is refused as one.
fn request_for<T>(len: usize) -> Request<'static> {
    Request::new((len as u64).saturating_mul(size_of::<T>() as u64)).align(align_of::<T>() as u64)
}

debug_as!(Pool, |it| "Pool({:?})", it.device());
