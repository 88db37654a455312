//! The room for an exchange, when every tier is full.
//!
//! To bring a buffer back, others must leave first, and their way down may be the very room that it
//! takes up. No headroom would be sure to be there, since other programs fill disks and pin memory too.
//! So they wait in the process's own memory, and go down once it has arrived.
//!
//! An owner whose buffers are still waiting there is given no room for new contents. So what is
//! borrowed stays at about what one pin evicts.

use super::entry::{Claim, Entry, Phase};
use super::file_io::{Slot, Source};
use super::refusals::Refusals;
use super::registry::{Listing, Shelf};
use super::tiers::{SpillOwner, Tiers};
use crate::Error;
use crate::device::Flags;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use stowmem_core::internal::spill_full;

/// A buffer's only copy.
pub(super) struct Borrowed {
    pub bytes: Bytes,
    _listing: Listing,
    tiers: Arc<Tiers>,
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        self.tiers.borrowers.fetch_sub(1, Relaxed);
    }
}

/// Written once, from the start.
pub(super) struct Bytes(Vec<u8>);

impl Source for Bytes {
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), Error> {
        out.copy_from_slice(&self.0[offset as usize..][..out.len()]);
        Ok(())
    }
}

impl Slot for Bytes {
    fn write(&mut self, _: u64, bytes: &[u8]) -> Result<(), Error> {
        self.0.extend_from_slice(bytes);
        Ok(())
    }
}

impl Claim {
    /// Makes the device's copy one that can be spared, with no room in any tier.
    pub fn borrow(&self) -> Result<(), Error> {
        let (entry, len) = (&self.entry, self.entry.state.lock().stored_bytes);
        let mut bytes = Bytes(Vec::new());
        let room = usize::try_from(len)
            .ok()
            .and_then(|len| bytes.0.try_reserve_exact(len).ok());
        room.ok_or(spill_full("host memory", len))?;
        self.save(&mut bytes, Shelf::Borrowed)?;
        entry.tiers.borrowers.fetch_add(1, Relaxed);
        let (_listing, tiers) = (entry.list(Shelf::Borrowed, len, None), entry.tiers.clone());
        entry.state.lock().copies.borrowed = Some(Arc::new(Borrowed {
            bytes,
            _listing,
            tiers,
        }));
        Ok(())
    }
}

impl Tiers {
    #[inline]
    pub(super) fn has_borrowers(&self) -> bool {
        self.borrowers.load(Relaxed) > 0
    }

    fn borrowers(&self) -> Vec<Arc<Entry>> {
        match self.has_borrowers() {
            true => self.registry.lists.lock().queues[Shelf::Borrowed as usize].all(),
            false => Vec::new(),
        }
    }

    /// Moves down the borrowers that the tiers have room for now. The others stay whole where they are.
    pub(super) fn repay_what_fits(&self) {
        let mut refused = Refusals::default();
        for entry in self.borrowers() {
            let state = entry.state.lock();
            let len = state.stored_bytes;

            if state.phase == Phase::Still
                && state.copies.borrowed.is_some()
                && !refused.cover(&entry.owner, len)
                && entry.claim(state, Phase::Moving).copy_down().is_err()
            {
                refused.add(&entry.owner, len);
            }
        }
    }

    /// Finds room in some tier for each borrower of `owner`, which is about to have new contents.
    pub(super) fn repay_all(&self, owner: &SpillOwner) -> Result<(), Error> {
        self.repay_what_fits();
        let mut owed = self
            .borrowers()
            .into_iter()
            .filter(|it| Arc::ptr_eq(&it.owner.0, &owner.0));
        owed.try_for_each(|entry| entry.bring_in(&entry.home, Flags::empty(), false).map(drop))
    }
}

impl Entry {
    /// For a new entry that is to be given contents which exist already.
    pub fn repaid(self: Arc<Self>) -> Result<Arc<Self>, Error> {
        self.repay_before(true).map(|()| self)
    }

    /// Whether a write would be of new contents, at a time when there may be no room for any.
    #[inline]
    pub fn must_repay(&self, writes: bool) -> bool {
        writes && self.tiers.has_borrowers() && !self.state.lock().copies.modified
    }

    #[inline]
    pub fn repay_before(&self, writes: bool) -> Result<(), Error> {
        match self.must_repay(writes) {
            true => self.tiers.repay_all(&self.owner),
            false => Ok(()),
        }
    }
}
