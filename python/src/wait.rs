//! Waiting with the GIL released, and with an ear for Ctrl-C.

use crate::error::{Failure, Result};
use pyo3::{exceptions::PyRuntimeError, prelude::*};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use stowmem::{Error, Wait};

const BETWEEN_SIGNAL_CHECKS: Duration = Duration::from_millis(50);

/// Waits for a future, which an interrupt or the timeout drops.
pub fn wait<T: Send>(
    py: Python<'_>,
    future: impl Future<Output = Result<T, Error>> + Send,
    timeout: Duration,
) -> Result<T> {
    let (mut future, started) = (std::pin::pin!(future), Instant::now());
    loop {
        let left = timeout.saturating_sub(started.elapsed());
        match py.detach(|| (future.as_mut()).wait_timeout(left.min(BETWEEN_SIGNAL_CHECKS))) {
            Err(Error::TimedOut) if left > BETWEEN_SIGNAL_CHECKS => py.check_signals()?,
            outcome => return Ok(outcome?),
        }
    }
}

/// Makes a blocking call on another thread. After an interrupt it goes on, and its result is dropped.
pub fn aside<T: Send + 'static>(
    py: Python<'_>,
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, mut receiver) = mpsc::channel();
    (std::thread::Builder::new().spawn(move || drop(sender.send(call()))))
        .map_err(Failure::system)?;
    loop {
        let receiver = &mut receiver;
        match py.detach(move || receiver.recv_timeout(BETWEEN_SIGNAL_CHECKS)) {
            Ok(outcome) => return outcome,
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(PyRuntimeError::new_err("internal error: stowmem panicked").into());
            }
        }
    }
}
