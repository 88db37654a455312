//! The steps of a move. Each leaves the buffer whole if it fails (X1, X2).

use super::entry::{Claim, Copies, Entry, InFile, InHost, Phase, State};
use super::evict::Vacate;
use super::file_io;
use super::registry::{Listing, Shelf, Tier};
use super::resident::{Memory, Resident};
use crate::device::{AccessTracker, record};
use crate::record::Action;
use crate::sys::SpinGuard;
use crate::timeline::Fence;
use crate::{Error, KIB, Request, Stream, View, ViewMut};
use std::sync::Arc;

/// What a copy in the scratch file is charged a multiple of.
const FILE_GRANULE: u64 = 4 * KIB;

/// Device memory that a buffer is being brought to. After an error or a panic this frees
/// it, and gives the buffer its addresses back.
struct Arrival<'a> {
    claim: &'a Claim,
    memory: Option<Memory>,
    listing: Option<Listing>,
}

impl Drop for Arrival<'_> {
    fn drop(&mut self) {
        self.listing.iter_mut().for_each(Listing::stop_counting);
        if let Some(memory) = self.memory.take() {
            self.claim.release(memory);
        }
    }
}

impl Entry {
    /// Brings it to the device, for use on `stream`. Says whether it was away.
    pub fn bring_in(self: &Arc<Self>, stream: &Stream) -> Result<bool, Error> {
        let mut state = self.still();
        if state.copies.device.is_some() || state.lent {
            state.usage.note_arrival(self.tiers.now());
            return Ok(false);
        }
        let claim = self.claim(state, Phase::Seeking);
        self.copy_streams.lend(|it| claim.arrive(it, stream))?;
        Ok(true)
    }

    /// Leaves it in `tier`, and in no faster one.
    pub fn move_to(self: &Arc<Self>, tier: Tier) -> Result<(), Error> {
        if tier == Tier::Device {
            return self.bring_in(&self.home).map(drop);
        }
        if self.len == 0 {
            return Ok(());
        }
        let claim = self.claim_unpinned(Phase::Moving)?;
        if tier == Tier::Host {
            claim.copy_to_host()?;
        } else {
            claim.copy_to_file()?;
            claim.drop_copy(Tier::Host);
        }
        claim.depart()
    }

    /// Forgets the contents: now, or as the move under way ends.
    pub fn discard(self: &Arc<Self>) -> Result<(), Error> {
        let mut state = self.state.lock();
        if state.is_pinned() {
            return Err(Error::Pinned);
        }
        state.doomed = true;
        if state.phase == Phase::Still {
            drop(self.claim(state, Phase::Moving));
        }
        Ok(())
    }
}

impl Claim {
    fn copies(&self) -> Copies {
        self.0.state.lock().copies.clone()
    }

    /// Fills `to`, which is on `shelf`, from the fastest copy, and waits for that.
    /// No work uses it afterwards, so it starts afresh on `home`.
    fn fill(
        &self,
        copy_stream: &Stream,
        mut to: ViewMut<'_>,
        shelf: Shelf,
        home: &Stream,
    ) -> Result<(), Error> {
        let (entry, copies) = (&self.0, self.copies());
        let in_memory = copies.in_memory();
        let in_file = (copies.file.as_ref())
            .map(|copy| (Shelf::File, copy.source()))
            .or(entry.origin.as_deref().map(|from| (Shelf::Weights, from)));
        let registry = &entry.tiers.registry;
        match (in_memory, in_file) {
            (Some((source, from)), _) => registry.copying((source, shelf), entry.len, || {
                // This covers uses that were only recorded, which a copy would not wait for.
                from.tracker.wait_for_writes()?;
                copy_stream.copy(&mut to, from)?;
                copy_stream.synchronize()
            })?,
            (None, Some((source, from))) => registry.copying((source, shelf), entry.len, || {
                file_io::load(copy_stream, from, (&mut to).into())
            })?,
            (None, None) if shelf == Shelf::Device => copy_stream.fill(&mut to, 0)?,
            (None, None) => home.fill(&mut to, 0)?,
        }
        to.tracker.wait_for_all()?;
        *to.tracker = AccessTracker::new(home.clone());
        Ok(())
    }

    fn arrive(&self, copy_stream: &Stream, stream: &Stream) -> Result<(), Error> {
        let entry = &self.0;

        let last_work = entry.state.lock().last_work.clone();
        for fence in last_work.iter().filter(|fence| !fence.is_finished()) {
            (entry.tiers.registry).stalling(Shelf::Device, || fence.wait())?;
        }
        let vacant = entry.state.lock().vacant.take();
        let memory = match vacant {
            None => Memory::Block(copy_stream.alloc(entry.request.get())?),
            Some(mut range) => {
                range.tracker = AccessTracker::new(copy_stream.clone());
                Memory::Range(range)
            }
        };
        let mut arrival = Arrival {
            claim: self,
            memory: Some(memory),
            listing: None,
        };
        let memory = arrival.memory.as_mut().expect("it was just put there");
        if let Memory::Range(range) = memory {
            range.back(copy_stream, ..)?;
        }
        // Listed before it is filled, so that those who run short can wait for it.
        arrival.listing = Some(entry.list(Shelf::Device));
        self.stop_seeking();
        self.fill(copy_stream, memory.view_mut(), Shelf::Device, stream)?;
        self.record(Action::Restore, memory);
        let whole = arrival.memory.take().zip(arrival.listing.take());
        let mut state = entry.state.lock();
        state.usage.note_arrival(entry.tiers.now());
        state.copies.device = whole.map(|(memory, listing)| Arc::new(Resident { memory, listing }));
        Ok(())
    }

    fn record(&self, action: Action, memory: &Memory) {
        let (entry, address) = (&self.0, memory.view().span.address);
        let tag = entry.request.get().block.tag_name();
        record(&entry.home, action, address, entry.len, tag);
    }

    /// Frees device memory, in stream order.
    fn release(&self, memory: Memory) {
        match memory {
            Memory::Block(buffer) => drop(buffer),
            Memory::Range(mut range) => {
                let last_work = range.tracker.fences();
                range.release_all();
                let mut state = self.0.state.lock();
                (state.vacant, state.last_work) = (Some(range), last_work);
            }
        }
    }

    /// Gives up the device's copy, which can be spared, unless a pin has come since the claim.
    pub fn depart(&self) -> Result<(), Error> {
        self.depart_with(|_| ()).map(drop)
    }

    /// As [`Claim::depart`], after `edit`, which no pin sees half done. Gives the work on the memory.
    pub fn depart_with<T>(&self, edit: impl FnOnce(&mut Copies) -> T) -> Result<Vec<Fence>, Error> {
        let state = self.0.state.lock();
        if state.is_pinned() {
            return Err(Error::Pinned);
        }
        Ok(self.leave(state, edit))
    }

    /// As [`Claim::depart_with`], when no pin has the memory.
    pub fn leave<T>(
        &self,
        mut state: SpinGuard<'_, State>,
        edit: impl FnOnce(&mut Copies) -> T,
    ) -> Vec<Fence> {
        let resident = state.copies.device.take();
        let _dropped_after_the_lock = edit(&mut state.copies);
        let survives =
            state.copies.has(Tier::Host) || state.copies.has(Tier::File) || self.0.origin.is_some();
        drop(state);
        let Some((memory, _listing)) = resident.and_then(Resident::take_apart) else {
            return Vec::new();
        };
        if survives {
            self.record(Action::Spill, &memory);
        }
        let fences = memory.tracker().fences();
        self.release(memory);
        fences
    }

    /// Forgets the contents, and frees every copy. Gives the work on the device's.
    pub fn discard(&self) -> Result<Vec<Fence>, Error> {
        self.depart_with(std::mem::take)
    }

    /// Gives up a copy below the device, which can be spared.
    pub fn drop_copy(&self, tier: Tier) {
        let mut state = self.0.state.lock();
        let host = state.copies.host.take_if(|_| tier == Tier::Host);
        let file = state.copies.file.take_if(|_| tier == Tier::File);
        drop(state);
        drop((host, file));
    }

    /// Makes the device's copy one that can be spared.
    pub fn copy_down(&self) -> Result<(), Error> {
        let tiers = &self.0.tiers;
        if self.copies().can_spare(Tier::Device) {
            return Ok(());
        }
        if tiers.host.is_none() {
            return self.copy_to_file();
        }
        match self.copy_to_host() {
            Err(error) if error.is_out_of_memory() && tiers.file.is_some() => self.copy_to_file(),
            outcome => outcome,
        }
    }

    fn copy_to_host(&self) -> Result<(), Error> {
        let entry = &self.0;
        let host = (entry.tiers.host.as_ref())
            .ok_or(Error::InvalidArgument("the device has no host tier"))?;
        if self.copies().has(Tier::Host) {
            return Ok(());
        }
        let request = Request::new(entry.len).budget(entry.owner.host_budget());
        let mut buffer =
            Vacate::below(entry, Tier::Host, || file_io::alloc_in_host(host, request))?;
        let to = (&mut buffer).into();
        (entry.copy_streams).lend(|it| self.fill(it, to, Shelf::Host, host.default_stream()))?;
        let _listing = entry.list(Shelf::Host);
        entry.state.lock().copies.host = Some(Arc::new(InHost { buffer, _listing }));
        Ok(())
    }

    /// Makes sure that a file has the contents, unless they are all zeros.
    pub fn copy_to_file(&self) -> Result<(), Error> {
        let (entry, copies) = (&self.0, self.copies());
        let Some((source, from)) = (copies.in_memory())
            .filter(|_| copies.modified && !copies.has(Tier::File) && entry.len > 0)
        else {
            return Ok(());
        };
        let tiers = &entry.tiers;
        let space =
            (tiers.file.as_ref()).ok_or(Error::InvalidArgument("the device has no file tier"))?;
        let (_charge, mut slot) = Vacate::below(entry, Tier::File, || {
            let bytes = entry.len.next_multiple_of(FILE_GRANULE);
            let charge = entry.owner.file_budget().reserve(bytes)?;
            tiers.file_frees.finish();
            Ok((charge, space.allocate(entry.len)?))
        })?;

        (tiers.registry).copying((source, Shelf::File), entry.len, || {
            from.tracker.wait_for_writes()?;
            (entry.copy_streams).lend(|it| file_io::save(it, from, &mut *slot))
        })?;
        let _listing = entry.list(Shelf::File);
        entry.state.lock().copies.file = Some(Arc::new(InFile {
            slot: Some(slot),
            frees: tiers.file_frees.clone(),
            _charge,
            _listing,
        }));
        Ok(())
    }
}

impl Copies {
    /// The copy in memory that is cheapest to read: the host's needs no staging.
    fn in_memory(&self) -> Option<(Shelf, View<'_>)> {
        let host = (self.host.as_ref()).map(|copy| (Shelf::Host, (&copy.buffer).into()));
        host.or((self.device.as_ref()).map(|copy| (Shelf::Device, copy.memory.view())))
    }
}
