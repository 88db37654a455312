//! Host code that runs in a stream's order.
//!
//! T1. A task never unwinds into the backend. Its panic is noted on its stream's timeline.
//! T2. Our part of a task takes no lock and calls no backend, and holds nothing whose
//!     drop would. So the memory that it uses is kept by recorded uses, as a kernel's is.

use crate::device::pointer_to;
use crate::sys::{Panics, run_task};
use crate::{Error, Plain, Stream, View, ViewMut};
use std::ffi::c_void;
use std::ptr::NonNull;

struct Task<F> {
    work: F,
    panics: Panics,
}

impl<F: FnOnce()> Task<F> {
    /// # Safety
    /// `task` is a boxed `Self`, and is not used again.
    unsafe extern "C" fn run(task: *mut c_void) {
        // SAFETY: the caller's promise.
        let Self { work, panics } = *unsafe { Box::from_raw(task.cast::<Self>()) };
        run_task(work, &panics);
    }
}

/// Slices on their way to the thread that runs a task.
struct Slices<T, const N: usize>([NonNull<[T]>; N]);

// SAFETY: they point to plain data, whose uses are ordered by the stream.
unsafe impl<T: Plain, const N: usize> Send for Slices<T, N> {}

impl<T, const N: usize> Slices<T, N> {
    fn map<U>(self, each: impl FnMut(NonNull<[T]>) -> U) -> [U; N] {
        self.0.map(each)
    }
}

impl Stream {
    /// Queues host code. It runs after the stream's earlier work, usually on another
    /// thread, and the stream's later work runs after it.
    ///
    /// CUDA forbids a task to call the driver, and may hold up the driver until the task
    /// ends. So a task must not use or drop a device, stream, buffer or event:
    /// [`Stream::run_with`] lends it memory. A wait for a device inside one is refused.
    ///
    /// A panic ends only the task. The next `synchronize` of the stream or its device
    /// reports it, once, as [`Error::TaskPanicked`].
    ///
    /// # Errors
    /// [`Error::Capturing`], or the backend's. Then `work` is dropped and never runs.
    pub fn run<F: FnOnce() + Send + 'static>(&self, work: F) -> Result<(), Error> {
        self.enter_uncaptured()?;
        let panics = self.timeline().panics.clone();
        let task = Box::into_raw(Box::new(Task { work, panics }));
        let Some(streams) = self.backend().streams() else {
            // SAFETY: it was just boxed, and is not used again.
            unsafe { Task::<F>::run(task.cast()) };
            return Ok(());
        };
        // SAFETY: the stream is live and not captured, so the task runs at most once, and it is `Send`.
        unsafe { streams.enqueue(self.raw(), Task::<F>::run, task.cast()) }
            // SAFETY: a call that fails queues nothing, so the box is still ours.
            .inspect_err(|_| drop(unsafe { Box::from_raw(task) }))
    }

    /// As [`Stream::run`], and lends the task memory that the host can touch, as slices.
    ///
    /// It is ordered after conflicting work on any stream, as a copy is. The buffers
    /// may be used or dropped as soon as this returns: their memory outlives the task.
    ///
    /// ```
    /// # use stowmem::{Device, host::Host};
    /// let stream = Device::new(Host::new())?.new_stream()?;
    /// let (mut from, mut to) = (stream.alloc(8)?, stream.alloc(8)?);
    /// stream.upload(&mut from, &[3u32, 4])?;
    /// stream.run_with([from.view(..)?], [to.view_mut(..)?], |[from]: [&[u32]; 1], [to]| {
    ///     to.iter_mut().zip(from).for_each(|(to, from)| *to = from * from);
    /// })?;
    /// drop(from);
    /// assert_eq!(to.as_slice::<u32>()?, [9, 16]);
    /// # Ok::<(), stowmem::Error>(())
    /// ```
    ///
    /// # Errors
    /// As [`Stream::run`] and [`View::as_slice`].
    pub fn run_with<T: Plain, const R: usize, const W: usize>(
        &self,
        reads: [View<'_>; R],
        writes: [ViewMut<'_>; W],
        work: impl FnOnce([&[T]; R], [&mut [T]; W]) + Send + 'static,
    ) -> Result<(), Error> {
        let _awake = (
            self.keep_all_awake(reads.iter().copied())?,
            self.keep_all_awake(writes.iter().map(View::from))?,
        );
        let empty = NonNull::slice_from_raw_parts(NonNull::<T>::dangling(), 0);
        let (mut from, mut to) = (Slices([empty; R]), Slices([empty; W]));
        for (slice, view) in from.0.iter_mut().zip(reads) {
            *slice = pointer_to(view.tracker, view.span)?;
            self.reads(view)?;
        }
        for (slice, view) in to.0.iter_mut().zip(writes) {
            *slice = pointer_to(view.tracker, view.span)?;
            self.writes(view)?;
        }
        self.run(move || {
            // SAFETY: the memory is initialised plain data that outlives this stream's
            // work, and conflicting work is ordered around it. The ranges to write were
            // borrowed exclusively, so they overlap no other.
            unsafe {
                work(
                    from.map(|slice| slice.as_ref()),
                    to.map(|mut slice| slice.as_mut()),
                );
            }
        })
    }
}
