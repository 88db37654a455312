//! Waiting for memory and for streams, on any executor or on none.
//!
//! W1. No poll waits for a stream or a disk. What would is done by a worker,
//!     which sleeps meanwhile.
//! W2. A future that is dropped leaves nothing charged or allocated.

mod attach;
mod block;

use crate::device::{Flags, OwnedRequest};
use crate::pool::GRANULE;
use crate::sys::{Pacing, Share};
use crate::{Buffer, Error, Event, Pending, Request, Stream};
pub use attach::Attachment;
pub use block::Wait;
use std::sync::Arc;
use stowmem_core::Mark;
use stowmem_core::backend::EventKind;

impl Stream {
    /// As [`Stream::alloc`], but it waits in line for the request's budget, and its
    /// polls never wait for a stream or a disk. Dropping the future cancels it.
    ///
    /// Only a budget has a line: with none, a device that is full of live buffers
    /// is still an error. [`Wait`] makes this a blocking call with a timeout.
    ///
    /// ```
    /// use std::time::Duration;
    /// use stowmem::{Budget, Device, Error, MIB, Request, Wait, host::Host};
    /// let stream = Device::new(Host::new())?.new_stream()?;
    /// let query = Budget::new("query", MIB)?;
    /// let alloc = || stream.alloc_async(Request::new(MIB).budget(&query));
    ///
    /// let first = alloc().wait()?;
    /// assert_eq!(alloc().wait_timeout(Duration::ZERO).unwrap_err(), Error::TimedOut);
    /// std::thread::spawn(move || drop(first));
    /// let second = alloc().wait()?;
    /// # Ok::<(), stowmem::Error>(())
    /// ```
    ///
    /// # Errors
    /// As [`Stream::alloc`]; at once, for a request that can never fit.
    /// [`Error::InvalidArgument`] on a [borrowed](crate::Device::borrow_stream) stream.
    pub async fn alloc_async<'r>(&self, request: impl Into<Request<'r>>) -> Result<Buffer, Error> {
        let request = request.into();
        self.refuse_borrowed()?;
        self.enter()?;
        let attached = self.attached_for(&request);
        let mut request = request.or_budget(attached.as_ref());
        let mut charge = None;
        if let Some(budget) = self.budget_for(&request)?.filter(|_| request.len() > 0) {
            let bytes = request.block.rounded_size(GRANULE)?;
            charge = match self.unblocked(&request, Self::charge).await {
                Err(error) if error.is_shortage() => Some(budget.reserve_async(bytes).await?),
                charge => charge?,
            };
        }
        request.flags |= Flags::PREPAID | Flags::UNATTACHED;
        let alloc = |stream: &Self, request: &Request<'_>| stream.alloc(*request);
        let mut buffer = self.unblocked(&request, alloc).await?;
        buffer.charge = charge;
        Ok(buffer)
    }

    /// Ends when the work queued on the stream so far has, with the result that
    /// [`Stream::synchronize`] would give. Await it on any executor.
    pub fn synchronize_async(&self) -> Pending {
        let panics = self.timeline().panics.clone();
        match self.sleepers_event() {
            Ok(event) if event.is_finished() == Ok(true) => Pending::ready(panics.report()),
            Ok(event) => {
                let watch = move |_| event.synchronize().and(panics.report());
                (self.device_state().workers).start(
                    Share::Watches(self.id()),
                    Pacing::default(),
                    watch,
                )
            }
            Err(error) => Pending::ready(Err(error)),
        }
    }

    /// An event for the work so far, on which a thread sleeps and does not spin.
    fn sleepers_event(&self) -> Result<Event, Error> {
        let event = self.device().new_event(EventKind::Blocking)?;
        event.record(self)?;
        Ok(event)
    }

    /// Runs `call` here if it needs no wait, and otherwise on a worker.
    async fn unblocked<T: Send + 'static>(
        &self,
        request: &Request<'_>,
        call: fn(&Self, &Request<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mark = match call(self, &request.never_block()) {
            Err(Error::WouldBlock { mark }) => mark,
            // The handler may yet make room, and may block in doing so.
            Err(error) if error.is_shortage() && self.device_state().has_handler => Mark::IDLE,
            outcome => return outcome,
        };
        let (stream, request) = (self.clone(), OwnedRequest::new(request)?);
        let share = Share::Allocations(request.budget.clone(), self.id());
        let wanted = Arc::new(());
        let caller = Arc::downgrade(&wanted);
        let job = move |_| {
            stream.sleep_until(mark)?;
            // Nothing is evicted for a future that has been dropped, and nobody sees this error.
            caller.upgrade().ok_or(Error::TimedOut)?;
            call(&stream, &request.get())
        };
        self.device_state()
            .workers
            .start(share, Pacing::default(), job)
            .await
    }

    /// Waits for `mark`. A wait on the timeline's own events would spin, on CUDA.
    fn sleep_until(&self, mark: Mark) -> Result<(), Error> {
        let fence = self.pool().with_timelines(|all| {
            (!mark.is_idle() && mark.timeline().index() < all.slots.len()).then(|| all.fence(mark))
        });
        let Some(fence) = fence else { return Ok(()) };
        let watcher = self.device().new_stream()?;
        watcher.order_after(&fence)?;
        watcher.sleepers_event()?.synchronize()
    }
}
