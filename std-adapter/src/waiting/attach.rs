//! A reservation that a stream's requests draw on without naming it.

use crate::device::SlowPathReasons;
use crate::{Budget, Error, Limit, Rejected, Request, Reservation, Stream};
use stowmem_core::internal::Account;

/// Keeps a reservation attached to a stream: see [`Stream::attach`].
///
/// Dropping it gives back the bytes that are not drawn. Buffers that are still
/// alive stay charged to the reservation's budget until they are dropped.
#[derive(Debug)]
#[must_use = "dropping it detaches the reservation"]
pub struct Attachment {
    stream: Stream,
    account: Account<'static, crate::StdLock>,
}

impl Stream {
    /// Makes every request on this stream that names no budget draw on `reservation`.
    /// Their frees refill it, so code that knows only the stream stays within it,
    /// and never competes with others for the budget.
    ///
    /// ```
    /// use stowmem::{Budget, Device, MIB, host::Host};
    /// let stream = Device::new(Host::new())?.new_stream()?;
    /// let queries = Budget::new("queries", 64 * MIB)?;
    /// let attachment = stream.attach(queries.reserve(MIB)?)?;
    ///
    /// let first = stream.alloc(MIB)?;
    /// assert!(stream.alloc(MIB).is_err());
    /// attachment.allow_overdraft(MIB);
    /// let second = stream.alloc(MIB)?;
    /// assert_eq!(queries.used_bytes(), 2 * MIB);
    /// # Ok::<(), stowmem::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::InvalidArgument`], with the reservation, if the stream has one
    /// already or its budget is not nested in the device's.
    pub fn attach(&self, reservation: Reservation) -> Result<Attachment, Rejected<Reservation>> {
        let probe = Request::new(0).budget(reservation.budget());
        if let Err(error) = self.budget_for(&probe) {
            return Err(Rejected::new(reservation, error));
        }
        let mut attached = self.0.attached.lock();
        if attached.is_some() {
            let error = Error::InvalidArgument("the stream already has a reservation attached");
            return Err(Rejected::new(reservation, error));
        }
        let account = Account::new(reservation, "attached reservation")?;
        *attached = Some(account.budget().clone());
        self.toggle(SlowPathReasons::ATTACHED);
        Ok(Attachment {
            stream: self.clone(),
            account,
        })
    }
}

impl Attachment {
    /// The budget that the stream's requests are charged to, named `attached
    /// reservation`. Requests on other streams can name it to draw on the same bytes.
    pub fn budget(&self) -> &Budget {
        self.account.budget()
    }

    /// Lets requests pass the reservation by this much; at first they can't. The
    /// excess is asked of its budget like any other charge, and goes back to it first.
    pub fn allow_overdraft(&self, overdraft: impl Into<Limit>) {
        self.account.allow_overdraft(overdraft);
    }

    /// The bytes that are drawn beyond those reserved.
    pub fn overdrawn_bytes(&self) -> u64 {
        self.account.overdrawn_bytes()
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let mut attached = self.stream.0.attached.lock();
        *attached = None;
        self.stream.toggle(SlowPathReasons::ATTACHED);
    }
}
