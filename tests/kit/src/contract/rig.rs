//! What one clause holds of a backend.
//!
//! R1. All that a rig makes stays alive until the clause is over and the device is idle,
//!     however the clause ends. If the device won't go idle, it is leaked.

use std::cell::RefCell;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use stowmem_core::backend::{Copies, EventKind, RawEvent, RawStream, Region, Streams};
use stowmem_core::{Backend, Error, Request};

/// Why a clause ended early.
pub(super) enum Stop {
    Lacks(&'static str),
    Broken(String),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Broken(format!("a sound call failed: {error}"))
    }
}

pub(super) type Outcome<T = ()> = Result<T, Stop>;

macro_rules! ensure {
    ($holds:expr, $($detail:tt)+) => {
        if !$holds {
            return Err($crate::contract::rig::Stop::Broken(format!($($detail)+)));
        }
    };
}
pub(super) use ensure;

/// Skips the clause if the backend lacks an optional method.
pub(super) fn optional<T>(result: Result<T, Error>) -> Outcome<T> {
    result.map_err(|error| match error {
        Error::Unsupported(what) => Stop::Lacks(what),
        error => error.into(),
    })
}

/// Long enough that a backend which doesn't wait for a task is caught. No verdict on a
/// sound backend depends on it.
const SLOW: Duration = Duration::from_millis(10);

type Undo<'a> = Box<dyn FnOnce() -> Result<(), Error> + 'a>;

pub(super) struct Rig<'a> {
    pub backend: &'a dyn Backend,
    undo: RefCell<Vec<Undo<'a>>>,
}

/// Host bytes that queued work may use.
#[derive(Clone, Copy)]
pub(super) struct Staging(pub NonNull<[u8]>);

impl Staging {
    /// # Safety
    /// The rig is alive, and no queued work is writing the bytes.
    pub unsafe fn to_vec(self) -> Vec<u8> {
        // SAFETY: the caller's promise.
        unsafe { self.0.as_ref() }.to_vec()
    }
}

/// How many times a slow task has run to its end.
#[derive(Clone, Copy)]
pub(super) struct Runs(NonNull<AtomicUsize>);

impl Runs {
    pub fn count(self) -> usize {
        // SAFETY: only a clause holds this, and the counter outlives it (R1).
        // Acquire pairs with the task's Release.
        unsafe { self.0.as_ref() }.load(Ordering::Acquire)
    }
}

impl<'a> Rig<'a> {
    pub fn run(backend: &'a dyn Backend, clause: impl FnOnce(&Self) -> Outcome) -> Outcome {
        let undo = RefCell::default();
        let rig = Self { backend, undo };
        let outcome = clause(&rig);
        let tidied = rig.settle().and_then(|()| {
            let mut steps = rig.undo.take().into_iter().rev();
            Ok(steps.try_for_each(|undo| undo())?)
        });
        match outcome {
            Err(Stop::Broken(_)) => outcome,
            _ => tidied.and(outcome),
        }
    }

    /// Runs `undo` after the clause, before whatever was deferred earlier.
    pub fn defer(&self, undo: impl FnOnce() -> Result<(), Error> + 'a) {
        self.undo.borrow_mut().push(Box::new(undo));
    }

    /// Waits for all queued work.
    pub fn settle(&self) -> Outcome {
        Ok(self
            .backend
            .streams()
            .map_or(Ok(()), |it| it.sync_device())?)
    }

    pub fn streams(&self) -> Outcome<&'a dyn Streams> {
        self.backend.streams().ok_or(Stop::Lacks("streams"))
    }

    pub fn copies(&self) -> Outcome<&'a dyn Copies> {
        self.backend.copies().ok_or(Stop::Lacks("copies"))
    }

    pub fn region_of(&self, owner: &'a dyn Backend, request: Request<'_>) -> Result<Region, Error> {
        let region = owner.acquire(request)?;
        // SAFETY: R1.
        self.defer(move || unsafe { owner.release(region) });
        Ok(region)
    }

    /// The address of `size` new bytes.
    pub fn memory(&self, size: u64) -> Outcome<u64> {
        Ok(self.region_of(self.backend, size.into())?.address)
    }

    pub fn stream(&self) -> Outcome<RawStream> {
        let streams = self.streams()?;
        let stream = streams.create_stream(0)?;
        // SAFETY: R1.
        self.defer(move || unsafe { streams.destroy_stream(stream) });
        Ok(stream)
    }

    pub fn event(&self, kind: EventKind) -> Outcome<RawEvent> {
        let streams = self.streams()?;
        let event = streams.create_event(kind)?;
        // SAFETY: R1.
        self.defer(move || unsafe { streams.destroy_event(event) });
        Ok(event)
    }

    fn keep<T: ?Sized + 'a>(&self, value: Box<T>) -> NonNull<T> {
        let kept = NonNull::from(Box::leak(value));
        self.defer(move || {
            // SAFETY: it came from a box, and R1.
            drop(unsafe { Box::from_raw(kept.as_ptr()) });
            Ok(())
        });
        kept
    }

    /// A copy of `bytes`, in the backend's own host memory if it has that.
    pub fn staging(&self, bytes: &[u8]) -> Outcome<Staging> {
        let host = self.backend.host_memory();
        let Some((host, access)) = host.and_then(|host| Some((host, host.host_access()?))) else {
            return Ok(Staging(self.keep(bytes.into())));
        };
        let start = access.pointer(self.region_of(host, (bytes.len() as u64).into())?.address);
        // SAFETY: the region is new, and long enough.
        unsafe { start.as_ptr().copy_from(bytes.as_ptr(), bytes.len()) };
        Ok(Staging(NonNull::slice_from_raw_parts(start, bytes.len())))
    }

    /// Queues a task that takes a while.
    ///
    /// # Safety
    /// The stream is live.
    pub unsafe fn slow_task(&self, stream: RawStream) -> Outcome<Runs> {
        unsafe extern "C" fn task(runs: *mut c_void) {
            std::thread::sleep(SLOW);
            // SAFETY: it is the counter below, which outlives all work (R1).
            unsafe { &*runs.cast::<AtomicUsize>() }.fetch_add(1, Ordering::Release);
        }
        let runs = self.keep(Box::new(AtomicUsize::new(0)));
        // SAFETY: the caller's promise, and the task may run at any time.
        optional(unsafe { self.streams()?.enqueue(stream, task, runs.as_ptr().cast()) })?;
        Ok(Runs(runs))
    }

    /// Makes the stream's next work late, if the backend has host tasks.
    ///
    /// # Safety
    /// The stream is live.
    pub unsafe fn delay(&self, stream: RawStream) -> Outcome {
        // SAFETY: the caller's promise.
        match unsafe { self.slow_task(stream) } {
            Ok(_) | Err(Stop::Lacks(_)) => Ok(()),
            Err(broken) => Err(broken),
        }
    }

    /// Queues a copy of `len` bytes to the host.
    ///
    /// # Safety
    /// The stream is live, and the range is the rig's and sees no conflicting use.
    pub unsafe fn download(&self, stream: RawStream, from: u64, len: usize) -> Outcome<Staging> {
        let to = self.staging(&vec![0xee; len])?;
        // SAFETY: the caller's promise, and R1.
        unsafe {
            self.copies()?
                .download(stream, to.0.as_ptr().cast(), from, len as u64)
        }?;
        Ok(to)
    }

    /// Stores bytes by whichever way the backend has, with the device idle before and after.
    ///
    /// # Safety
    /// The range is the rig's.
    pub unsafe fn write(&self, to: u64, bytes: &[u8]) -> Outcome {
        self.settle()?;
        if let (None, Some(access)) = (self.backend.copies(), self.backend.host_access()) {
            // SAFETY: the caller's promise, and nothing is running.
            return unsafe {
                (access.pointer(to).as_ptr()).copy_from(bytes.as_ptr(), bytes.len());
                Ok(access.flush(to, bytes.len() as u64)?)
            };
        }
        let (copies, from) = (self.copies()?, self.staging(bytes)?.0.as_ptr());
        // SAFETY: the caller's promise, and nothing is running.
        unsafe { copies.upload(RawStream::DEFAULT, to, from.cast(), bytes.len() as u64) }?;
        self.settle()
    }

    /// Checks bytes by whichever way the backend has, once the device is idle.
    ///
    /// # Safety
    /// The range is the rig's.
    pub unsafe fn expect(&self, at: u64, expected: &[u8]) -> Outcome {
        self.settle()?;
        let len = expected.len();
        let found = match (self.backend.copies(), self.backend.host_access()) {
            (None, Some(access)) => {
                // SAFETY: the caller's promise, and every write is flushed.
                unsafe { access.invalidate(at, len as u64) }?;
                Staging(NonNull::slice_from_raw_parts(access.pointer(at), len))
            }
            // SAFETY: the caller's promise, and nothing is running.
            _ => unsafe { self.download(RawStream::DEFAULT, at, len) }?,
        };
        self.settle()?;
        // SAFETY: nothing is running.
        same(&unsafe { found.to_vec() }, expected)
    }
}

pub(super) fn same(found: &[u8], expected: &[u8]) -> Outcome {
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        ensure!(
            found == expected,
            "byte {index} is {found:#04x}, not {expected:#04x}"
        );
    }
    Ok(())
}

/// Bytes that differ by seed, and from themselves when shifted.
pub(super) fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len)
        .map(|index| (index % 251 + seed * 37) as u8)
        .collect()
}
