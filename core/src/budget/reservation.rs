//! A share of a budget, as a value.

use super::Budget;
use crate::{Error, Lock, Rejected, Spin};
use core::fmt;

/// Bytes charged to a [`Budget`] until this is dropped. Nobody else can have
/// them, even if the limit is lowered.
#[must_use = "dropping a reservation gives its bytes back"]
pub struct Reservation<'a, L: Lock = Spin> {
    budget: Budget<'a, L>,
    pub(crate) bytes: u64,
}

impl<'a, L: Lock> Reservation<'a, L> {
    /// Takes over a charge that was already made.
    pub(super) fn of(budget: Budget<'a, L>, bytes: u64) -> Self {
        Self { budget, bytes }
    }

    /// The bytes reserved.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The budget that they are charged to.
    pub fn budget(&self) -> &Budget<'a, L> {
        &self.budget
    }

    /// Reserves `bytes` more, as [`Budget::reserve`] does.
    ///
    /// # Errors
    /// [`Error::OverLimit`].
    pub fn grow(&mut self, bytes: u64) -> Result<(), Error> {
        self.budget.cell().charge_reclaiming(bytes)?;
        self.bytes += bytes;
        Ok(())
    }

    /// Reserves `bytes` more even past the limits, for memory that is in use
    /// already. Other charges are then refused until there is room again.
    ///
    /// # Errors
    /// [`Error::SizeOverflow`] if a budget's use would reach 2⁶³.
    pub fn force_grow(&mut self, bytes: u64) -> Result<(), Error> {
        self.budget.cell().force(bytes)?;
        self.bytes += bytes;
        Ok(())
    }

    /// Gives `bytes` back to the budget.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if it holds fewer.
    pub fn shrink(&mut self, bytes: u64) -> Result<(), Error> {
        self.deduct(bytes)?;
        self.budget.cell().refund(bytes);
        Ok(())
    }

    /// Grows or shrinks to `bytes`.
    ///
    /// # Errors
    /// [`Error::OverLimit`].
    pub fn resize(&mut self, bytes: u64) -> Result<(), Error> {
        match bytes.checked_sub(self.bytes) {
            Some(more) => self.grow(more),
            None => self.shrink(self.bytes - bytes),
        }
    }

    /// Moves `bytes` into a new reservation, without asking the budget.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if it holds fewer.
    pub fn split(&mut self, bytes: u64) -> Result<Self, Error> {
        self.deduct(bytes)?;
        Ok(Self::of(self.budget.clone(), bytes))
    }

    /// Takes over the bytes of `other`, without asking the budget.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if it is another budget's.
    pub fn merge(&mut self, mut other: Self) -> Result<(), Rejected<Self>> {
        if self.budget != other.budget {
            let error = Error::InvalidArgument("the reservation is another budget's");
            return Err(Rejected::new(other, error));
        }
        self.bytes += core::mem::take(&mut other.bytes);
        Ok(())
    }

    fn deduct(&mut self, bytes: u64) -> Result<(), Error> {
        let short = Error::InvalidArgument("the reservation holds fewer bytes than that");
        self.bytes = self.bytes.checked_sub(bytes).ok_or(short)?;
        Ok(())
    }
}

impl<L: Lock> Drop for Reservation<'_, L> {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.budget.cell().refund(self.bytes);
        }
    }
}

impl<L: Lock> fmt::Debug for Reservation<'_, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reservation")
            .field("budget", &self.budget.name())
            .field("bytes", &self.bytes)
            .finish()
    }
}
