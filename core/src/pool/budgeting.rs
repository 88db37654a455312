//! The budgets that a pool charges.

use crate::{Budget, Lock, Spin};

/// What bounds a pool: `()` for nothing, at no cost, or [`Budgets`].
///
/// It is sealed. What it inherits is for this crate alone, and may change in any release.
pub trait Budgeting: Charges {}

/// Not nameable outside the crate, which seals [`Budgeting`].
pub trait Charges {
    type Lock: Lock;
    fn on_held(&self) -> Option<&Budget<'_, Self::Lock>>;
    fn on_handed_out(&self) -> Option<&Budget<'_, Self::Lock>>;
}

impl Budgeting for () {}

impl Charges for () {
    type Lock = Spin;

    #[inline]
    fn on_held(&self) -> Option<&Budget<'_>> {
        None
    }

    #[inline]
    fn on_handed_out(&self) -> Option<&Budget<'_>> {
        None
    }
}

/// A pool's budgets: one for the bytes that it holds from its backend, one for
/// those that it hands out, or both.
#[derive(Debug)]
pub struct Budgets<'a, L: Lock = Spin> {
    held: Option<Budget<'a, L>>,
    handed_out: Option<Budget<'a, L>>,
}

impl<'a, L: Lock> Budgets<'a, L> {
    /// Bounds the bytes held from the backend. The fast path never touches this budget.
    pub const fn held(budget: Budget<'a, L>) -> Self {
        Self {
            held: Some(budget),
            handed_out: None,
        }
    }

    /// Bounds the bytes handed out. Every allocation and free takes this budget's lock.
    pub const fn handed_out(budget: Budget<'a, L>) -> Self {
        Self {
            held: None,
            handed_out: Some(budget),
        }
    }

    /// Bounds the bytes held, and those handed out.
    pub const fn both(held: Budget<'a, L>, handed_out: Budget<'a, L>) -> Self {
        Self {
            held: Some(held),
            handed_out: Some(handed_out),
        }
    }
}

/// Bounds nothing, for a program that decides at run time.
impl<L: Lock> Default for Budgets<'_, L> {
    fn default() -> Self {
        Self {
            held: None,
            handed_out: None,
        }
    }
}

impl<L: Lock> Budgeting for Budgets<'_, L> {}

impl<L: Lock> Charges for Budgets<'_, L> {
    type Lock = L;

    #[inline]
    fn on_held(&self) -> Option<&Budget<'_, L>> {
        self.held.as_ref()
    }

    #[inline]
    fn on_handed_out(&self) -> Option<&Budget<'_, L>> {
        self.handed_out.as_ref()
    }
}

#[inline(always)]
pub(crate) fn refund<L: Lock>(budget: Option<&Budget<'_, L>>, bytes: u64) {
    if let Some(budget) = budget {
        budget.cell().refund(bytes);
    }
}
