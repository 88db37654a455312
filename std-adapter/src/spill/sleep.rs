//! Giving a tag's memory back to the device, and taking it again at the same addresses.

use super::entry::{Claim, Entry, Phase};
use super::group::PinSet;
use crate::{Device, Error};
use std::sync::Arc;
use stowmem_core::Name;

/// What becomes of a buffer's contents while it sleeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Contents {
    /// They go to a lower tier, and come back.
    Keep,
    /// As by [`Spillable::discard`](crate::Spillable::discard).
    Discard,
}

impl Device {
    /// Takes every spillable buffer with `tag` off the device, and gives their memory
    /// back to the backend once the work on it has ended. Returns the sum of the lengths
    /// of those that left. Plain buffers are not touched. A pin wakes one buffer.
    ///
    /// # Errors
    /// [`Error::Unsupported`] on a backend with no pages, [`Error::InvalidArgument`]
    /// unless all [keep their address](crate::Request::keep_address), [`Error::Pinned`],
    /// or the cause of a failed copy. None leaves before all have been copied.
    pub fn sleep(&self, tag: &str, contents: Contents) -> Result<u64, Error> {
        // Always in the registry's order, and as seekers until the last, whom no other claim waits for (X5).
        let claim = |entry: &Arc<Entry>| entry.claim_unpinned(Phase::Seeking);
        let claims: Vec<_> = (self.tagged(tag)?.iter().map(claim)).collect::<Result<_, _>>()?;
        claims.iter().for_each(Claim::stop_seeking);
        if contents == Contents::Keep {
            claims.iter().try_for_each(Claim::copy_down)?;
        }
        let (mut work, mut bytes) = (Vec::new(), 0);
        for claim in claims {
            let departure = match contents {
                Contents::Keep => claim.depart_with(|_| ()),
                Contents::Discard => claim.discard(),
            };
            // One that has been pinned since it was claimed would only wake again.
            let fences = departure.unwrap_or_default();
            bytes += if fences.is_empty() { 0 } else { claim.0.len };
            work.extend(fences);
        }
        self.pool().wait_for_all(&work)?;
        self.pool().reap();
        Ok(bytes)
    }

    /// Brings every spillable buffer with `tag` back to its address, all or none.
    ///
    /// # Errors
    /// As [`Device::sleep`] for the tag, and as [`PinSet::pin`] for want of room.
    pub fn wake(&self, tag: &str) -> Result<(), Error> {
        let mut entries = self.tagged(tag)?;
        entries.retain(|entry| !entry.state.lock().writer);
        let set = PinSet(entries.into_iter().map(|entry| (entry, false)).collect());
        set.gather(self.default_stream()).map(drop)
    }

    fn tagged(&self, tag: &str) -> Result<Vec<Arc<Entry>>, Error> {
        let (shared, tag) = (self.device_state(), Name::new(tag)?);
        shared.backend.pages().ok_or(Error::Unsupported("pages"))?;
        let mut entries = super::Tiers::of(shared)?.registry.tagged();
        entries.retain(|entry| entry.request.tag == Some(tag));
        if entries.iter().any(|entry| entry.address.is_none()) {
            let why = "a spillable buffer with this tag was not asked to keep its address";
            return Err(Error::InvalidArgument(why));
        }
        Ok(entries)
    }
}
