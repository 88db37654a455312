//! Memory that can be put to sleep while it is borrowed, since a view is no guard.
//!
//! W1. Every call that touches a view's memory, or queues work on it, keeps it [`Awake`] until it returns.
//! W2. One that gives safe code a lasting way to do so, such as a slice, lends it. It then stays
//!     awake until its owner is next borrowed exclusively, which shows that the loan has ended.

use super::AccessTracker;
use crate::{Error, Stream, View};
use std::panic::RefUnwindSafe;
use std::sync::Arc;

/// What keeps such memory from sleeping.
pub(crate) trait Wakefulness: Send + Sync + RefUnwindSafe {
    /// Wakes it, and counts one more user. If it sleeps and there is a `refusal`, that is the result.
    fn hold(&self, refusal: Option<Error>) -> Result<(), Error>;

    fn let_go(&self);

    fn set_lent(&self, is_lent: bool);

    /// Learns which streams use it now.
    fn follow(&self, tracker: &AccessTracker);
}

#[must_use]
pub(crate) struct Awake(Option<Arc<dyn Wakefulness>>);

impl Awake {
    /// W2.
    pub fn lend(self) {
        self.0.iter().for_each(|it| it.set_lent(true));
    }
}

impl Drop for Awake {
    #[inline]
    fn drop(&mut self) {
        self.0.iter().for_each(|it| it.let_go());
    }
}

impl AccessTracker {
    /// W1. The arguments are as for [`Wakefulness::hold`].
    #[inline]
    pub fn keep_awake(&self, refusal: Option<Error>) -> Result<Awake, Error> {
        let Some(wakefulness) = &self.wakefulness else {
            return Ok(Awake(None));
        };
        wakefulness.hold(refusal)?;
        Ok(Awake(Some(Arc::clone(wakefulness))))
    }

    pub fn end_loans(&mut self) {
        self.wakefulness.iter().for_each(|it| it.set_lent(false));
    }
}

impl Stream {
    /// W1, for work on this stream. Waking would spoil a capture.
    #[inline]
    pub(crate) fn keep_awake(&self, tracker: &AccessTracker) -> Result<Awake, Error> {
        if tracker.wakefulness.is_some() && !self.is_for_capture() {
            self.enter()?;
        }
        tracker.keep_awake(self.is_for_capture().then_some(Error::Capturing))
    }

    pub(crate) fn keep_all_awake<'a>(
        &self,
        views: impl Iterator<Item = View<'a>>,
    ) -> Result<Vec<Awake>, Error> {
        let sleepers = views.filter(|it| it.tracker.wakefulness.is_some());
        sleepers.map(|it| self.keep_awake(it.tracker)).collect()
    }
}
