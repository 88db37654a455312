//! Spillable buffers, and their moves.

use crate::arguments::{choose, timeout_of};
use crate::buffer::{Buffer, Memory};
use crate::error::Result;
use crate::{device::Device, lock, process::Local, stream::Stream, wait::wait};
use pyo3::prelude::*;
use std::sync::{Arc, Mutex};
use std::task::{Poll, ready};
use stowmem::{Error, Eviction, Tier};

const TIERS: [(&str, Tier); 3] = [
    ("device", Tier::Device),
    ("host", Tier::Host),
    ("file", Tier::File),
];

/// A buffer that may leave the device while it is not pinned.
#[pyclass(frozen, weakref, module = "stowmem")]
pub struct Spillable {
    spillable: Local<Arc<stowmem::Spillable>>,
    /// The device that it belongs to.
    #[pyo3(get)]
    device: Device,
}

type Pin<P> = fn(&stowmem::Spillable, &stowmem::Stream) -> Result<P, Error>;

impl Spillable {
    pub fn new(device: &Device, spillable: stowmem::Spillable) -> Self {
        Self {
            spillable: Local::new(Arc::new(spillable)),
            device: device.clone(),
        }
    }

    fn get(&self) -> Result<&Arc<stowmem::Spillable>> {
        self.spillable.get()
    }

    fn pin_with<P: Send + 'static>(
        &self,
        py: Python<'_>,
        stream: &Stream,
        at_once: Pin<P>,
        blocking: Option<Pin<P>>,
    ) -> Result<P> {
        let (spillable, on) = (self.get()?.clone(), stream.get()?);
        match (py.detach(|| at_once(&spillable, on)), blocking) {
            (Err(Error::WouldBlock { .. }), Some(pin)) => {
                stream.blocking(py, move |stream| pin(&spillable, stream))
            }
            (outcome, _) => Ok(outcome?),
        }
    }
}

#[pymethods]
impl Spillable {
    fn __len__(&self) -> Result<usize> {
        Ok(self.get()?.len() as usize)
    }

    /// The fastest tier that has its contents now, or `None` if it is all zeros and takes no memory.
    #[getter]
    fn tier(&self) -> Result<Option<&'static str>> {
        let tier = self.get()?.tier();
        Ok(TIERS.iter().find(|it| Some(it.1) == tier).map(|it| it.0))
    }

    /// The address that every pin of it has, if it was allocated with `keep_address`.
    #[getter]
    fn kept_address(&self) -> Result<Option<u64>> {
        Ok(self.get()?.kept_address())
    }

    /// Keeps it on the device, for work on `stream` that reads it, as long as the result or an export
    /// of that lives. If it is away, this waits until it is back, or with `never_block` raises.
    #[pyo3(signature = (stream, *, never_block=false))]
    fn pin(&self, py: Python<'_>, stream: &Stream, never_block: bool) -> Result<Buffer> {
        let blocking = (!never_block).then_some(stowmem::Spillable::pin as _);
        let pin = self.pin_with(py, stream, stowmem::Spillable::try_pin, blocking)?;
        Ok(Buffer::new(&self.device, Memory::Read(pin)))
    }

    /// As `pin`, for work that writes. No other pin of it may exist meanwhile.
    #[pyo3(signature = (stream, *, never_block=false))]
    fn pin_mut(&self, py: Python<'_>, stream: &Stream, never_block: bool) -> Result<Buffer> {
        let blocking = (!never_block).then_some(stowmem::Spillable::pin_mut as _);
        let pin = self.pin_with(py, stream, stowmem::Spillable::try_pin_mut, blocking)?;
        Ok(Buffer::new(&self.device, Memory::Write(pin)))
    }

    /// Moves it to `"device"`, `"host"` or `"file"`, and out of faster tiers, and waits for that.
    fn move_to(&self, py: Python<'_>, tier: &str) -> Result<()> {
        self.start_move_to(tier)?.wait(py, None)
    }

    /// As `move_to`, on a worker thread.
    fn start_move_to(&self, tier: &str) -> Result<Pending> {
        Ok(self.get()?.start_move_to(choose(tier, &TIERS)?).into())
    }

    /// Starts to bring it to the device, for a later pin on `stream`.
    fn prefetch(&self, stream: &Stream) -> Result<Pending> {
        Ok(self.get()?.prefetch(stream.get()?).into())
    }

    /// Frees every copy with no write. It then reads as zeros, or as its file.
    fn discard(&self) -> Result<()> {
        Ok(self.get()?.discard()?)
    }

    /// Says whether it is to be evicted `"first"`, `"last"` or as is `"normal"`.
    fn hint(&self, eviction: &str) -> Result<()> {
        let choices = [
            ("first", Eviction::First),
            ("normal", Eviction::Normal),
            ("last", Eviction::Last),
        ];
        self.get()?.hint(choose(eviction, &choices)?);
        Ok(())
    }
}

/// A move that a worker thread is making. It goes on if this is dropped.
#[pyclass(frozen, module = "stowmem")]
pub struct Pending(Local<Mutex<Move>>);

enum Move {
    Running(stowmem::Pending),
    Ended(Result<(), Error>),
}

impl From<stowmem::Pending> for Pending {
    fn from(pending: stowmem::Pending) -> Self {
        Self(Local::new(Mutex::new(Move::Running(pending))))
    }
}

#[pymethods]
impl Pending {
    /// Whether `wait` would return at once.
    fn is_finished(&self) -> Result<bool> {
        Ok(match &*lock(self.0.get()?) {
            Move::Running(pending) => pending.is_finished(),
            Move::Ended(_) => true,
        })
    }

    /// Waits until the move has ended, for at most `timeout` seconds, and raises if it failed.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> Result<()> {
        let state = self.0.get()?;
        let ending = std::future::poll_fn(|context| {
            let state = &mut *lock(state);
            let outcome = match state {
                Move::Running(pending) => ready!(std::pin::Pin::new(pending).poll(context)),
                Move::Ended(outcome) => *outcome,
            };
            *state = Move::Ended(outcome);
            Poll::Ready(outcome)
        });
        wait(py, ending, timeout_of(timeout)?)
    }
}
