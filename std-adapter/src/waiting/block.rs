//! Blocking on one of this crate's futures, with no executor.

use crate::Error;
use crate::sys::{Condvar, Mutex};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

/// Makes a blocking call of a future, such as
/// [`Budget::reserve_async`](stowmem_core::Budget::reserve_async) or
/// [`Stream::alloc_async`](crate::Stream::alloc_async). The thread sleeps between polls.
pub trait Wait<T>: Future<Output = Result<T, Error>> + Sized {
    /// Blocks until the future ends.
    ///
    /// # Errors
    /// The future's.
    fn wait(self) -> Result<T, Error> {
        block_on(self, None)
    }

    /// Blocks until the future ends, or drops it after `timeout`. It is polled at least once.
    ///
    /// # Errors
    /// The future's, or [`Error::TimedOut`].
    fn wait_timeout(self, timeout: Duration) -> Result<T, Error> {
        block_on(self, Instant::now().checked_add(timeout))
    }
}

impl<T, F: Future<Output = Result<T, Error>>> Wait<T> for F {}

#[derive(Default)]
struct Bell {
    rung: Mutex<bool>,
    rings: Condvar,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        *self.rung.lock() = true;
        self.rings.notify_all();
    }
}

fn block_on<T>(
    future: impl Future<Output = Result<T, Error>>,
    deadline: Option<Instant>,
) -> Result<T, Error> {
    let (mut future, bell) = (pin!(future), Arc::<Bell>::default());
    let waker = Waker::from(bell.clone());
    loop {
        if let Poll::Ready(outcome) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return outcome;
        }
        let mut rung = bell.rung.lock();
        while !std::mem::take(&mut *rung) {
            rung = match deadline.map(|at| at.saturating_duration_since(Instant::now())) {
                None => bell.rings.wait(rung),
                Some(Duration::ZERO) => return Err(Error::TimedOut),
                Some(left) => bell.rings.wait_timeout(rung, left),
            };
        }
    }
}
