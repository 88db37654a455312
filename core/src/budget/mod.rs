//! Named, nested limits on bytes.

#[cfg(feature = "alloc")]
mod account;
mod cell;
#[cfg(feature = "alloc")]
mod holders;
#[cfg(feature = "alloc")]
mod queue;
mod reservation;
#[cfg(feature = "alloc")]
mod waiting;

pub use cell::BudgetCell;
pub use reservation::Reservation;
#[cfg(feature = "alloc")]
pub use {
    account::Account,
    holders::{Appeal, BudgetId, BudgetInternals, Holder, excess_bytes},
    waiting::Waiting,
};

use crate::{Error, Lock, Name, Spin};
#[cfg(feature = "alloc")]
use alloc::sync::Arc;
use core::fmt;

/// A bound on bytes. A bare `u64` converts to [`Limit::Bytes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    /// No bound.
    Unlimited,
    /// At most this many. Zero allows none.
    Bytes(u64),
}

impl Limit {
    #[inline]
    pub(crate) const fn or_max(self) -> u64 {
        match self {
            Self::Unlimited => u64::MAX,
            Self::Bytes(bytes) => bytes,
        }
    }
}

impl From<u64> for Limit {
    fn from(bytes: u64) -> Self {
        Self::Bytes(bytes)
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unlimited => f.pad("unlimited"),
            Self::Bytes(bytes) => bytes.fmt(f),
        }
    }
}

/// A budget's figures at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BudgetStats {
    /// Its own limit.
    pub limit: Limit,
    /// The bytes charged to it and its descendants.
    pub used_bytes: u64,
    /// The most that were in use since it was made, or its peak was reset.
    pub peak_bytes: u64,
    /// How many refusals have named it.
    pub refusals: u64,
}

/// A named limit on bytes, shared by its clones.
///
/// It is exact: no charge takes it or an ancestor past its limit even for a
/// moment, and a request that a limit refuses never makes another fail.
/// Without a global allocator, get one from a [`BudgetCell`].
///
/// ```
/// # #[cfg(feature = "alloc")] {
/// use stowmem_core::{Budget, Error, Limit};
/// let server: Budget = Budget::new("server", 1000)?;
/// let query = server.child("query", Limit::Unlimited)?;
///
/// let _sort = query.reserve(800)?;
/// let refusal = query.reserve(300).unwrap_err();
/// assert!(matches!(refusal, Error::OverLimit { budget, .. } if budget == "server"));
/// # }
/// # Ok::<(), stowmem_core::Error>(())
/// ```
pub struct Budget<'a, L: Lock = Spin>(Link<'a, L>);

enum Link<'a, L: Lock> {
    Borrowed(&'a BudgetCell<'a, L>),
    #[cfg(feature = "alloc")]
    Shared(Arc<BudgetCell<'a, L>>),
}

#[cfg(feature = "alloc")]
impl<L: Lock> Budget<'_, L> {
    /// A budget with no parent.
    ///
    /// # Errors
    /// [`Error::NameTooLong`].
    pub fn new(name: &str, limit: impl Into<Limit>) -> Result<Self, Error> {
        Self::shared(None, name, limit.into())
    }

    /// A budget whose charges also count against this one.
    ///
    /// # Errors
    /// [`Error::NameTooLong`], or [`Error::InvalidArgument`] past 64 levels.
    pub fn child(&self, name: &str, limit: impl Into<Limit>) -> Result<Self, Error> {
        // Charging recurses once for each level.
        if self.cell().lineage().count() >= 64 {
            return Err(Error::InvalidArgument("budgets nest at most 64 deep"));
        }
        Self::shared(Some(self.clone()), name, limit.into())
    }

    fn shared(parent: Option<Self>, name: &str, limit: Limit) -> Result<Self, Error> {
        let cell = BudgetCell::under(parent, Name::new(name)?, limit);
        Ok(Self(Link::Shared(Arc::new(cell))))
    }
}

impl<'a, L: Lock> Budget<'a, L> {
    #[inline]
    pub(crate) fn cell(&self) -> &BudgetCell<'a, L> {
        match &self.0 {
            Link::Borrowed(cell) => cell,
            #[cfg(feature = "alloc")]
            Link::Shared(cell) => cell,
        }
    }

    /// The name that refusals give.
    pub fn name(&self) -> Name {
        self.cell().name
    }

    /// The budget that this one is nested in.
    pub fn parent(&self) -> Option<&Self> {
        self.cell().parent.as_ref()
    }

    /// Whether this is `other` or one of its descendants.
    pub fn is_within(&self, other: &Self) -> bool {
        (self.cell().lineage()).any(|cell| core::ptr::eq(cell, other.cell()))
    }

    /// Charges `bytes` until the reservation is dropped. Zero bytes always fit.
    ///
    /// Before it refuses, the devices that have memory under the budget give back what is idle
    /// and evict spillable buffers. It blocks while they do.
    ///
    /// # Errors
    /// [`Error::OverLimit`], naming the budget that refused, for want of room or
    /// because others wait for it. Nothing is charged.
    pub fn reserve(&self, bytes: u64) -> Result<Reservation<'a, L>, Error> {
        self.cell().charge_reclaiming(bytes)?;
        Ok(Reservation::of(self.clone(), bytes))
    }

    /// As [`Budget::reserve`], but it asks no device for room, and so never blocks.
    ///
    /// # Errors
    /// As [`Budget::reserve`].
    pub fn try_reserve(&self, bytes: u64) -> Result<Reservation<'a, L>, Error> {
        self.cell().charge(bytes)?;
        Ok(Reservation::of(self.clone(), bytes))
    }

    /// Its own limit.
    pub fn limit(&self) -> Limit {
        self.stats().limit
    }

    /// Changes the limit. One below the use stops new charges, and has the devices that have memory
    /// under the budget give back what is idle and evict spillable buffers. It blocks while they do.
    pub fn set_limit(&self, limit: impl Into<Limit>) {
        let limit = limit.into();
        self.cell().state.with(|state| state.limit = limit);
        self.cell().serve();
        #[cfg(feature = "alloc")]
        self.cell().shed_excess();
    }

    /// The bytes charged to it and its descendants.
    pub fn used_bytes(&self) -> u64 {
        self.stats().used_bytes
    }

    /// The largest charge that it and its ancestors would accept now.
    pub fn headroom_bytes(&self) -> u64 {
        self.cell().headroom()
    }

    /// Its figures, all read at one moment.
    pub fn stats(&self) -> BudgetStats {
        self.cell().state.with(|state| state.stats())
    }

    /// Lowers the peak to the current use.
    pub fn reset_peak(&self) {
        self.cell().state.with(|state| state.reset_peak());
    }
}

impl<L: Lock> Clone for Budget<'_, L> {
    fn clone(&self) -> Self {
        Self(match &self.0 {
            Link::Borrowed(cell) => Link::Borrowed(cell),
            #[cfg(feature = "alloc")]
            Link::Shared(cell) => Link::Shared(cell.clone()),
        })
    }
}

/// Budgets are equal if one is a clone of the other.
impl<L: Lock> PartialEq for Budget<'_, L> {
    fn eq(&self, other: &Self) -> bool {
        core::ptr::eq(self.cell(), other.cell())
    }
}

impl<L: Lock> Eq for Budget<'_, L> {}

impl<L: Lock> fmt::Debug for Budget<'_, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_tuple("Budget")
            .field(&self.name())
            .field(&self.stats()))
        .finish()
    }
}

impl<L: Lock> fmt::Display for Budget<'_, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stats = self.stats();
        write!(
            f,
            "budget {:?}: {} of {} bytes in use, peak {}",
            self.name(),
            stats.used_bytes,
            stats.limit,
            stats.peak_bytes
        )
    }
}
