//! A reservation to come, as a future on plain wakers.

use super::queue::Ticket;
use super::{Budget, Reservation};
use crate::{Error, Lock, Spin};
use core::fmt;
use core::pin::Pin;
use core::task::{Context, Poll};

/// The future of [`Budget::reserve_async`]. Dropping it cancels the wait.
#[must_use = "it takes its place in line when it is first polled"]
pub struct Waiting<'a, L: Lock = Spin> {
    budget: Budget<'a, L>,
    bytes: u64,
    ticket: Option<Ticket>,
}

impl<'a, L: Lock> Budget<'a, L> {
    /// As [`Budget::reserve`], but waits for room. It needs no particular executor.
    ///
    /// Waiters are served in the order of their first polls. While one is queued at
    /// a budget, no later request gets bytes of that budget, whether or not it waits.
    /// So a task that waits while it holds bytes of the same budget can wait for ever:
    /// reserve all that a step needs at once.
    ///
    /// Meanwhile a worker thread takes back idle memory under the budget, and evicts spillable buffers
    /// as they are unpinned. The waker is woken by the thread that makes room, through [`Lock::wake`].
    ///
    /// # Errors
    /// [`Error::OverLimit`] if `bytes` is more than a limit: at once, or at the
    /// waiter's turn if the limit was lowered meanwhile.
    pub fn reserve_async(&self, bytes: u64) -> Waiting<'a, L> {
        Waiting {
            budget: self.clone(),
            bytes,
            ticket: None,
        }
    }

    /// How many waiters are held up by this budget's own limit.
    pub fn waiters(&self) -> usize {
        self.cell().state.with(|state| state.queue.len())
    }
}

impl<L: Lock> Waiting<'_, L> {
    fn cancel(&mut self) {
        if let Some(ticket) = self.ticket.take() {
            self.budget.cell().cancel(ticket, self.bytes);
        }
    }
}

impl<'a, L: Lock> Future for Waiting<'a, L> {
    type Output = Result<Reservation<'a, L>, Error>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let (cell, bytes) = (this.budget.cell(), this.bytes);
        let ticket = match this.ticket {
            Some(ticket) => ticket,
            None => match this.budget.try_reserve(bytes) {
                Err(error) if error.is_shortage() => *this.ticket.insert(cell.enqueue(bytes)),
                outcome => return Poll::Ready(outcome),
            },
        };
        match cell.collect(ticket, bytes, &mut Some(context.waker().clone())) {
            Ok(false) => Poll::Pending,
            Ok(true) => {
                this.ticket = None;
                Poll::Ready(Ok(Reservation::of(this.budget.clone(), bytes)))
            }
            Err(error) => {
                this.cancel();
                Poll::Ready(Err(error))
            }
        }
    }
}

impl<L: Lock> Drop for Waiting<'_, L> {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl<L: Lock> fmt::Debug for Waiting<'_, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Waiting({} bytes of {:?})",
            self.bytes,
            self.budget.name()
        )
    }
}
