//! The steps of a move. Each leaves the buffer whole if it fails (X1, X2).

use super::copies::{Copies, InFile, InHost};
use super::entry::{Claim, Entry, FILE_GRANULE, Phase, State};
use super::extents::Extents;
use super::file_io::{self, Slot};
use super::prefetch::CANCELLED;
use super::refusals::Refusals;
use super::registry::{Listing, Shelf, Tier};
use super::resident::{Memory, Resident};
use crate::device::{AccessTracker, Flags, record};
use crate::record::Action;
use crate::sys::SpinGuard;
use crate::timeline::Fence;
use crate::{Error, Request, Stream, ViewMut};
use std::sync::Arc;
use stowmem_core::internal::spill_full;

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
    /// Brings it to the device, for use on `stream`, with a request that has `flags` too. Says whether it was away.
    pub fn bring_in(
        self: &Arc<Self>,
        stream: &Stream,
        flags: Flags,
        is_optional: bool,
    ) -> Result<bool, Error> {
        let mut state = self.still();
        if state.copies.device.is_some() || state.lent || state.is_retired {
            return Ok(false);
        }
        if state.is_pinned() {
            self.note_miss(&mut state);
        }
        let mut claim = self.claim(state, Phase::Seeking);
        claim.is_optional = is_optional;
        self.copy_streams
            .lend(|it| claim.arrive(it, stream, flags))?;
        drop(claim);
        self.tiers.repay_what_fits();
        Ok(true)
    }

    /// Leaves it in `tier`, and in no faster one.
    pub fn move_to(self: &Arc<Self>, tier: Tier, is_optional: bool) -> Result<(), Error> {
        if tier == Tier::Device {
            self.touch(&mut self.state.lock());
            return self
                .bring_in(&self.home, Flags::MAY_BORROW, is_optional)
                .map(drop);
        }
        if self.len == 0 {
            return Ok(());
        }
        let mut claim = self.claim_unpinned(Phase::Moving)?;
        claim.is_optional = is_optional;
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
        state.usage.note_use();
        if state.phase == Phase::Still {
            drop(self.claim(state, Phase::Moving));
        }
        Ok(())
    }
}

impl Claim {
    fn copies(&self) -> Copies {
        self.entry.state.lock().copies.clone()
    }

    /// Its extents, brought up to date, and the sum of their lengths.
    fn extents(&self) -> (Extents, u64) {
        let copies = self.copies();
        let latest = copies
            .device
            .filter(|_| self.entry.footprint.is_none())
            .map(|it| it.memory.extents());
        let mut state = self.entry.state.lock();
        state.extents = latest.unwrap_or_else(|| state.extents.clone());
        (state.extents.clone(), state.stored_bytes)
    }

    fn stop_if_unwanted(&self) -> Result<(), Error> {
        let is_unwanted = |state: &State| (state.is_orphan || state.doomed) && !state.is_pinned();
        match self.is_optional && is_unwanted(&self.entry.state.lock()) {
            true => Err(CANCELLED),
            false => Ok(()),
        }
    }

    /// Fills `extents` of `to`, which is on `shelf`, from the fastest copy, and waits for that.
    /// No work uses it afterwards, so it starts afresh on `home`.
    fn fill(
        &self,
        copy_stream: &Stream,
        mut to: ViewMut<'_>,
        extents: &Extents,
        shelf: Shelf,
        home: &Stream,
    ) -> Result<(), Error> {
        self.stop_if_unwanted()?;
        let (entry, copies) = (&self.entry, self.copies());
        let bytes = extents.on(shelf).map(|it| it.end - it.start).sum();
        let in_file =
            (copies.in_file()).or(entry.origin.as_deref().map(|from| (Shelf::Weights, from)));
        let registry = &entry.tiers.registry;
        match (copies.in_memory(), in_file) {
            (Some((source, from)), _) => registry.copying((source, shelf), bytes, || {
                // This covers uses that were only recorded, which a copy would not wait for.
                from.tracker.wait_for_writes()?;
                for (target, range) in extents.on(shelf).zip(extents.on(source)) {
                    copy_stream
                        .copy(ViewMut::from(&mut to).view_mut(target)?, from.view(range)?)?;
                }
                copy_stream.synchronize()
            })?,
            (None, Some((source, from))) => registry.copying((source, shelf), bytes, || {
                let read = |offset, out: &mut [u8]| {
                    self.stop_if_unwanted()
                        .and_then(|()| from.read(offset, out))
                };
                file_io::load(copy_stream, read, &extents.pieces(shelf), (&mut to).into())
            })?,
            (None, None) => {
                let stream = if shelf == Shelf::Device {
                    copy_stream
                } else {
                    home
                };
                (extents.on(shelf))
                    .try_for_each(|it| stream.fill(ViewMut::from(&mut to).view_mut(it)?, 0))?;
            }
        }
        to.tracker.wait_for_all()?;
        *to.tracker = AccessTracker::new(home.clone());
        Ok(())
    }

    fn arrive(&self, copy_stream: &Stream, stream: &Stream, flags: Flags) -> Result<(), Error> {
        let entry = &self.entry;
        let mut request = entry.request.get();
        request.flags |= flags;
        let last_work = entry.state.lock().last_work.clone();
        for fence in last_work.iter().filter(|fence| !fence.is_finished()) {
            (entry.tiers.registry).stalling(Shelf::Device, || fence.wait())?;
        }
        let vacant = entry.state.lock().vacant.take();
        let memory = match vacant {
            None => Memory::Block(copy_stream.alloc(request)?),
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
        let (all, wanted) = (self.extents().0, entry.state.lock().wanted.clone());
        let extents = (wanted.as_ref()).map_or_else(|| all.clone(), |it| all.overlapping(it));
        if let Memory::Range(range) = memory {
            range.back_with(request.flags, copy_stream, extents.on(Shelf::Device))?;
        }
        entry.card.stamp(entry.tiers.now());
        let held_bytes = memory.held_bytes();
        entry.state.lock().device_bytes = held_bytes;
        // Listed before it is filled, so that those who run short can wait for it.
        arrival.listing = Some(entry.list(
            Shelf::Device,
            memory.stored_bytes(),
            memory.place().address(),
        ));
        self.stop_seeking();
        self.fill(
            copy_stream,
            memory.view_mut(),
            &extents,
            Shelf::Device,
            stream,
        )?;
        self.record(Action::Restore, memory);
        let stored_bytes = memory.stored_bytes();
        let whole = arrival.memory.take().zip(arrival.listing.take());
        let mut state = entry.state.lock();
        state.copies.device = whole.map(|(memory, listing)| Arc::new(Resident { memory, listing }));
        // The copies below have more than it has now.
        let is_cut = std::mem::replace(&mut state.stored_bytes, stored_bytes) != stored_bytes;
        drop(state);
        if is_cut {
            self.drop_copy(Tier::Host);
            self.drop_copy(Tier::File);
        }
        Ok(())
    }

    fn record(&self, action: Action, memory: &Memory) {
        let (entry, address) = (&self.entry, memory.view().span.address);
        let tag = entry.request.get().block.tag_name();
        record(&entry.home, action, address, memory.stored_bytes(), tag);
    }

    /// Frees device memory, in stream order.
    fn release(&self, memory: Memory) {
        match memory {
            Memory::Block(buffer) => drop(buffer),
            Memory::Range(mut range) => {
                let last_work = range.tracker.fences();
                range.release_all();
                let mut state = self.entry.state.lock();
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
        let state = self.entry.state.lock();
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
        let survives = state.copies.in_memory().is_some()
            || state.copies.in_file().is_some()
            || self.entry.origin.is_some();
        state.usage.is_awaited &= resident.is_none();
        drop(state);
        let Some((memory, _listing)) = resident.and_then(Resident::take_apart) else {
            return Vec::new();
        };
        if self.entry.footprint.is_none() {
            let extents = memory.extents();
            self.entry.state.lock().extents = extents;
        }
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
        let mut state = self.entry.state.lock();
        let host = state.copies.host.take_if(|_| tier == Tier::Host);
        let file = state.copies.file.take_if(|_| tier == Tier::File);
        drop(state);
        drop((host, file));
    }

    /// Makes sure of a copy in a tier below the device, if it needs one.
    pub fn copy_down(&self) -> Result<(), Error> {
        self.copy_down_among(&mut Refusals::default())
    }

    /// As [`Claim::copy_down`], for one of many. The owners that the host tier has `refused` go to the file first.
    pub fn copy_down_among(&self, refused: &mut Refusals) -> Result<(), Error> {
        let tiers = &self.entry.tiers;
        let copies = self.copies();
        if copies.borrowed.is_none() && copies.can_spare(Tier::Device) {
            return Ok(());
        }
        drop(copies);
        if tiers.host.is_none() {
            return self.copy_to_file();
        }
        let owner = &self.entry.owner;
        if refused.cover(owner, 0) {
            return self
                .copy_to_file()
                .or_else(|error| self.copy_to_host().or(Err(error)));
        }
        match self.copy_to_host() {
            Err(error) if error.is_out_of_memory() && tiers.file.is_some() => {
                refused.add(owner, 0);
                self.copy_to_file()
            }
            outcome => outcome,
        }
    }

    fn copy_to_host(&self) -> Result<(), Error> {
        let entry = &self.entry;
        let host = (entry.tiers.host.as_ref())
            .ok_or(Error::InvalidArgument("the device has no host tier"))?;
        if self.copies().has(Tier::Host) {
            return Ok(());
        }
        let (extents, bytes) = self.extents();
        let request = Request::new(bytes).budget(entry.owner.host_budget());
        // If the pool is full, the error doesn't blame the device.
        let mut buffer = (host.default_stream().alloc(request)).map_err(|error| match error {
            Error::DeviceFull { .. } | Error::NeverFits { .. } | Error::Fragmented { .. } => {
                spill_full("host memory", bytes)
            }
            _ => error,
        })?;
        let to = (&mut buffer).into();
        (entry.copy_streams)
            .lend(|it| self.fill(it, to, &extents, Shelf::Host, host.default_stream()))?;
        let _listing = entry.list(Shelf::Host, bytes, Some(buffer.address()));
        entry.state.lock().copies.host = Some(Arc::new(InHost { buffer, _listing }));
        Ok(())
    }

    /// Makes sure that a file has the contents, unless they are all zeros.
    pub fn copy_to_file(&self) -> Result<(), Error> {
        let (entry, copies, bytes) = (&self.entry, self.copies(), self.extents().1);
        if !copies.modified || copies.has(Tier::File) || bytes == 0 {
            return Ok(());
        }
        let tiers = &entry.tiers;
        let space =
            (tiers.file.as_ref()).ok_or(Error::InvalidArgument("the device has no file tier"))?;
        let (_charge, mut slot) = tiers.in_file(entry, bytes, || {
            let charge =
                (entry.owner.file_budget()).try_reserve(bytes.next_multiple_of(FILE_GRANULE))?;
            tiers.file_frees.finish();
            Ok((charge, space.allocate(bytes)?))
        })?;
        self.stop_if_unwanted()?;
        self.save(&mut *slot, Shelf::File)?;
        let _listing = entry.list(Shelf::File, bytes, None);
        entry.state.lock().copies.file = Some(Arc::new(InFile {
            slot: Some(slot),
            frees: tiers.file_frees.clone(),
            _charge,
            _listing,
        }));
        Ok(())
    }

    /// Writes the contents, which have been modified, to a slot on `shelf`.
    pub fn save(&self, to: &mut dyn Slot, shelf: Shelf) -> Result<(), Error> {
        let (entry, copies, (extents, bytes)) = (&self.entry, self.copies(), self.extents());
        let registry = &entry.tiers.registry;
        match (copies.in_memory(), copies.in_file()) {
            (Some((source, from)), _) => registry.copying((source, shelf), bytes, || {
                from.tracker.wait_for_writes()?;
                (entry.copy_streams).lend(|it| file_io::save(it, from, &extents.pieces(source), to))
            }),
            (None, Some((source, from))) => registry.copying((source, shelf), bytes, || {
                file_io::pass_on(from, &extents.pieces(source), to)
            }),
            (None, None) => unreachable!("X1"),
        }
    }
}
