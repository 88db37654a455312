//! Taking the memory from under a sparse buffer for a while, and putting it back.

use super::{Place, Ranges, SparseBuffer};
use crate::device::{AccessTracker, Flags, OwnedRequest};

/// Reaches a buffer's memory without borrowing the buffer. Its caller delays wakers.
pub(crate) struct Lender {
    /// A copy of the buffer's, which the caller keeps up to date.
    pub tracker: AccessTracker,
    flags: Flags,
    request: OwnedRequest,
    place: Place,
    len: u64,
}

impl Lender {
    pub fn of(buffer: &SparseBuffer) -> Self {
        Self {
            tracker: buffer.tracker.fork(),
            flags: buffer.flags,
            request: buffer.request.clone(),
            place: buffer.place.clone(),
            len: buffer.len,
        }
    }

    /// Moves the memory, if there is any, to a new buffer at the same addresses. The
    /// old one still lists its ranges, and can release them, but nothing else.
    pub fn lend(&self) -> Option<SparseBuffer> {
        let mut own = self.place.backing.lock();
        let hollow = (own.held_bytes() > 0).then(|| own.hollow())?;
        let backing = crate::sys::Mutex::new(std::mem::replace(&mut *own, hollow)).into();
        Some(SparseBuffer {
            tracker: self.tracker.fork(),
            flags: self.flags,
            request: self.request.clone(),
            shares_pages: false,
            place: Place {
                backing,
                ..self.place
            },
            len: self.len,
        })
    }

    /// The ranges that the buffer lists.
    pub fn ranges(&self) -> Ranges {
        self.place.backing.lock().backed.clone()
    }

    /// Undoes [`Lender::lend`], but for the ranges that have been released since.
    pub fn take_back(&self, lent: SparseBuffer) {
        lent.tracker.absorb(&self.tracker);
        let mut hollow = self.place.backing.lock();
        for released in hollow.backed.set.gaps(&(0..self.len)) {
            lent.let_go(&released);
        }
        lent.with_backing(|real| std::mem::swap(real, &mut hollow));
    }
}
