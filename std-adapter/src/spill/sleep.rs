//! Giving a tag's memory back to the device, and taking it again at the same addresses.

use super::entry::{Claim, Entry, Phase};
use super::group::PinSet;
use super::refusals::Refusals;
use super::tiers::Tiers;
use crate::sys::thread;
use crate::{Device, Error, Name};
use std::sync::{Arc, Weak};

/// What becomes of a buffer's contents while it sleeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Contents {
    /// They go to a lower tier, and come back.
    Keep,
    /// As by [`Spillable::discard`](crate::Spillable::discard).
    Discard,
}

/// Memory that sleeps with a tag, by being a spillable buffer meanwhile.
pub(crate) trait Sleeper: Send + Sync {
    /// Makes its memory a spillable buffer with that tag.
    fn loosen(&self) -> Result<(), Error>;

    /// Makes it what it was, if it is on the device, and says whether it is so.
    fn fasten(&self) -> bool;
}

impl Tiers {
    /// Lists a sleeper until it is given to [`Tiers::remove_sleeper`].
    pub fn add_sleeper(&self, tag: Name, sleeper: Weak<dyn Sleeper>) {
        self.sleepers
            .lock()
            .insert((tag, sleeper.as_ptr().addr()), sleeper);
    }

    pub fn remove_sleeper(&self, tag: Name, sleeper: &dyn Sleeper) {
        self.sleepers
            .lock()
            .remove(&(tag, std::ptr::from_ref(sleeper).addr()));
    }

    fn sleepers(&self, tag: Name) -> Vec<Arc<dyn Sleeper>> {
        let sleepers = self.sleepers.lock();
        (sleepers.range((tag, 0)..=(tag, usize::MAX)))
            .filter_map(|it| it.1.upgrade())
            .collect()
    }
}

impl Device {
    /// Takes every spillable buffer, sparse buffer and [graph pool](crate::GraphPool) with `tag` off the device,
    /// and gives their memory back to the backend once the work on it has ended, with all that
    /// [`Device::trim_idle`] would. Returns the sum of the lengths of those that left.
    ///
    /// A pin wakes one spillable buffer, any work that is given a view of it a sparse buffer, and a launch or a
    /// capture one pool. Plain buffers stay. So does a sparse buffer that has given out a slice, until it is next
    /// backed, released or viewed for writing, since the slice may still be in use.
    ///
    /// # Errors
    /// [`Error::Unsupported`] on a backend with no pages, [`Error::InvalidArgument`]
    /// unless all [keep their address](crate::Request::keep_address), [`Error::Pinned`] if one is in use,
    /// [`Error::Capturing`], or the cause of a failed copy. None leaves before all have been copied.
    pub fn sleep(&self, tag: &str, contents: Contents) -> Result<u64, Error> {
        let (tiers, tag) = self.tiers_and(tag)?;
        let sleepers = tiers.sleepers(tag);
        let loosened = sleepers.iter().try_for_each(|it| it.loosen());
        let outcome = loosened.and_then(|()| self.take_off(&tagged(&tiers, tag)?, contents));
        sleepers.iter().for_each(|it| _ = it.fasten());
        outcome
    }

    fn take_off(&self, entries: &[Arc<Entry>], contents: Contents) -> Result<u64, Error> {
        // Always in the registry's order, and as seekers until the last, whom no other claim waits for (X5).
        let claim = |entry: &Arc<Entry>| entry.claim_unpinned(Phase::Seeking);
        let claims: Vec<_> = entries.iter().map(claim).collect::<Result<_, _>>()?;
        claims.iter().for_each(Claim::stop_seeking);
        if contents == Contents::Keep {
            let is_here = |claim: &&Claim| claim.entry.state.lock().copies.device.is_some();
            let mut refused = Refusals::default();
            (claims.iter().filter(is_here))
                .try_for_each(|claim| claim.copy_down_among(&mut refused))?;
        }
        let (mut work, mut bytes) = (Vec::new(), 0);
        for claim in claims {
            let departure = match contents {
                Contents::Keep => claim.depart_with(|_| ()),
                Contents::Discard => claim.discard(),
            };
            // One that has been pinned since it was claimed would only wake again.
            let fences = departure.unwrap_or_default();
            bytes += if fences.is_empty() {
                0
            } else {
                claim.entry.state.lock().stored_bytes
            };
            work.extend(fences);
        }
        self.pool().wait_for_all(&work)?;
        self.trim_idle(0)?;
        Ok(bytes)
    }

    /// Brings all that sleeps with `tag` back to its addresses, all or none.
    ///
    /// # Errors
    /// As [`Device::sleep`] for the tag, and as [`PinSet::pin`] for want of room.
    pub fn wake(&self, tag: &str) -> Result<(), Error> {
        let (tiers, tag) = self.tiers_and(tag)?;
        let fasten_all = || (tiers.sleepers(tag).iter()).fold(true, |all, it| it.fasten() & all);
        // Those that sleep learn what they have released meanwhile.
        fasten_all();
        loop {
            let mut entries = tagged(&tiers, tag)?;
            entries.retain(|entry| !entry.state.lock().writer);
            let set = PinSet(entries.into_iter().map(|entry| (entry, false)).collect());
            set.gather(self.default_stream(), drop)?;
            // Another thread may have one pinned for a wake of its own.
            if fasten_all() {
                return Ok(());
            }
            thread::yield_now();
        }
    }

    fn tiers_and(&self, tag: &str) -> Result<(Arc<Tiers>, Name), Error> {
        let (device, tag) = (self.device_state(), Name::new(tag)?);
        device.backend.pages().ok_or(Error::Unsupported("pages"))?;
        Ok((Tiers::of(device)?, tag))
    }
}

fn tagged(tiers: &Tiers, tag: Name) -> Result<Vec<Arc<Entry>>, Error> {
    let entries = tiers.registry.tagged(tag);
    if entries.iter().any(|entry| entry.address.is_none()) {
        let why = "a spillable buffer with this tag was not asked to keep its address";
        return Err(Error::InvalidArgument(why));
    }
    Ok(entries)
}
