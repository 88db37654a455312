//! A reservation that many charges can draw on, and that their refunds refill.

use super::{Budget, Limit, Reservation};
use crate::{Lock, Rejected, Spin};

/// A reservation, as a budget of its own: see [`Account::new`].
///
/// Dropping it gives back the bytes that are not drawn. Its budget goes on as a
/// plain child with no limit, so what is drawn stays charged until it is refunded.
#[derive(Debug)]
#[must_use = "dropping an account gives its bytes back"]
pub struct Account<'a, L: Lock = Spin> {
    budget: Budget<'a, L>,
    bytes: u64,
}

impl<'a, L: Lock> Account<'a, L> {
    /// Makes a child of the budget that is paid for with `reservation`. Charges
    /// to it never compete with others, and their refunds go back to it alone.
    ///
    /// # Errors
    /// As [`Budget::child`], with the reservation.
    pub fn new(
        mut reservation: Reservation<'a, L>,
        name: &str,
    ) -> Result<Self, Rejected<Reservation<'a, L>>> {
        let budget = match reservation.budget().child(name, reservation.bytes) {
            Ok(budget) => budget,
            Err(error) => return Err(Rejected::new(reservation, error)),
        };
        let bytes = core::mem::take(&mut reservation.bytes);
        budget.cell().state.with(|state| state.prepaid = bytes);
        Ok(Self { budget, bytes })
    }

    /// The budget that draws on it.
    pub fn budget(&self) -> &Budget<'a, L> {
        &self.budget
    }

    /// The bytes that were reserved.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Lets charges pass the reserved bytes by this much; at first they can't. The
    /// excess is asked of the reservation's budget like any other charge, and goes
    /// back to it first.
    pub fn allow_overdraft(&self, overdraft: impl Into<Limit>) {
        self.budget.set_limit(match overdraft.into() {
            Limit::Bytes(more) => Limit::Bytes(self.bytes.saturating_add(more)),
            Limit::Unlimited => Limit::Unlimited,
        });
    }

    /// The bytes that are drawn beyond those reserved.
    pub fn overdrawn_bytes(&self) -> u64 {
        self.budget.used_bytes().saturating_sub(self.bytes)
    }
}

impl<L: Lock> Drop for Account<'_, L> {
    fn drop(&mut self) {
        let cell = self.budget.cell();
        cell.state.with(|state| {
            let undrawn = core::mem::take(&mut state.prepaid).saturating_sub(state.used);
            state.limit = Limit::Unlimited;
            if let Some(parent) = &cell.parent {
                parent.cell().give_back(undrawn, 0);
            }
        });
        cell.serve();
    }
}
