//! Memory that is known by its address alone, as C callers know it.
//!
//! An address that is out is in exactly one table: its stream's cache's if it is
//! small, the device's if it is large, or, as a whole buffer, among the parked.
//! The first two are under the lock that the allocation takes anyway.

use crate::address_map::AddressMap;
use crate::buffer::Memory;
use crate::detour::Detour;
use crate::device::Shared;
use crate::line::{Fence, Line};
use crate::{Buffer, Device, Error, Request, Stream};
use std::sync::Arc;

/// Buffers in raw form. Each keeps its device alive until it is taken back.
pub(crate) type Parked = AddressMap<Buffer>;

impl Buffer {
    /// Gives up the buffer for its address. The memory, its charge and its device
    /// stay until [`Device::buffer_from_raw`] or [`Stream::free_raw`].
    ///
    /// An empty buffer gives 0, so raw addresses don't suit a backend whose memory starts there.
    pub fn into_raw(self) -> u64 {
        let (address, home) = (self.address(), self.uses.home.clone());
        if !self.is_empty() {
            home.shared().parked.lock().insert(address, self);
        }
        address
    }
}

impl Device {
    /// Takes back an address from [`Buffer::into_raw`] or [`Stream::alloc_raw`].
    ///
    /// # Safety
    /// If the address is out, it is the caller's to take.
    ///
    /// # Errors
    /// [`Error::UnknownAddress`] if it is not out.
    pub unsafe fn buffer_from_raw(&self, address: u64) -> Result<Buffer, Error> {
        if address == 0 {
            return self.0.alloc(0);
        }
        let mut parked = self.shared().parked.lock();
        parked
            .remove(&address)
            .map_or_else(|| self.0.buffer_at(address), Ok)
    }
}

impl Shared {
    /// Takes an address from whichever table has it, with the line that allocated it.
    fn take_entry(&self, address: u64) -> Result<(Memory, Arc<Line>), Error> {
        let central = &mut *self.central.lock();
        let slots = &central.lines.slots;
        let entry = central.raw.remove(address).or_else(|| {
            slots
                .iter()
                .find_map(|slot| slot.cache.lock().raw.remove(address))
        });
        let entry = entry.ok_or(Error::UnknownAddress { address })?;
        let line = slots[entry.timeline.index()].line.clone();
        Ok((entry.into_memory(), line))
    }
}

impl Stream {
    /// Allocates as [`Stream::alloc`] does, and gives just the address. This is the
    /// fastest way to allocate for a caller who frees by address. The memory is
    /// valid until [`Stream::free_raw`], or until the device is gone.
    ///
    /// # Errors
    /// As [`Stream::alloc`].
    #[inline(always)]
    pub fn alloc_raw<'r>(&self, request: impl Into<Request<'r>>) -> Result<u64, Error> {
        let request = request.into();
        let detours = self.0.detours.get();
        if !request.is_bare() || !request.takes_any_block() || !Detour::FOREIGN.contains(detours) {
            return self.alloc_parked(request);
        }
        if !detours.is_empty() {
            self.enter()?;
        }
        match self.alloc_quickly(request.len()) {
            Some(address) => Ok(address),
            None => self.alloc_raw_slowly(request),
        }
    }

    #[cold]
    #[inline(never)]
    fn alloc_parked(&self, request: Request<'_>) -> Result<u64, Error> {
        self.alloc(request).map(Buffer::into_raw)
    }

    #[cold]
    #[inline(never)]
    fn alloc_raw_slowly(&self, request: Request<'_>) -> Result<u64, Error> {
        let memory = self.take(&request)?;
        Ok(match memory.class {
            Some(_) => self.0.cache.lock().raw.insert(memory, self.timeline()),
            None => self
                .shared()
                .central
                .lock_quickly()
                .raw
                .insert(memory, self.timeline()),
        })
    }

    /// Frees an address after the work queued on this stream, on the one that
    /// allocated it and on any that its use was recorded on. Address 0 is ignored.
    /// `len` only says where to look first: a wrong one costs time, and nothing else.
    ///
    /// # Safety
    /// If the address is out, it is the caller's to free.
    ///
    /// # Errors
    /// [`Error::UnknownAddress`] if it is not out, or [`Error::StaleHandle`] if this
    /// stream's handle names another by now. Nothing is changed.
    #[inline(always)]
    pub unsafe fn free_raw(&self, address: u64, len: u64) -> Result<(), Error> {
        let passed = self.0.detours.get().is_empty() || self.may_touch()?;
        if self.free_quickly(address, len, passed) {
            return Ok(());
        }
        self.free_raw_slowly(address, passed)
    }

    /// Whether a free may record an event on the stream. If not, it frees all the same.
    #[inline]
    fn may_touch(&self) -> Result<bool, Error> {
        match self.enter() {
            Err(Error::StaleHandle) => Err(Error::StaleHandle),
            entered => Ok(entered.is_ok()),
        }
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn free_raw_slowly(&self, address: u64, passed: bool) -> Result<(), Error> {
        if address == 0 {
            return Ok(());
        }
        let mut parked = self.shared().parked.lock();
        if let Some(buffer) = parked.remove(&address) {
            drop(parked);
            self.free(buffer);
            return Ok(());
        }
        let (memory, line) = self.shared().take_entry(address)?;
        drop(parked);
        if Arc::ptr_eq(&line, self.line()) {
            self.put(memory, passed);
        } else {
            let fences = vec![Fence::now(&line), Fence::now(self.line())];
            self.record_event(passed);
            self.put_after(memory, fences);
        }
        Ok(())
    }

    /// As [`Buffer::record_use`], for an address that is out.
    ///
    /// # Errors
    /// [`Error::UnknownAddress`].
    pub fn record_raw_use(&self, address: u64) -> Result<(), Error> {
        if address == 0 {
            return Ok(());
        }
        let mut parked = self.shared().parked.lock();
        match parked.entry(address) {
            hashbrown::hash_map::Entry::Occupied(entry) => entry.get().record_use(self),
            hashbrown::hash_map::Entry::Vacant(entry) => {
                entry.insert(self.buffer_at(address)?).record_use(self)
            }
        }
        Ok(())
    }

    /// Makes a buffer of an address in the fast tables.
    fn buffer_at(&self, address: u64) -> Result<Buffer, Error> {
        let (memory, line) = self.shared().take_entry(address)?;
        match self.device().stream_of(&line) {
            Ok(home) => Ok(Buffer::new(home, Some(memory), None)),
            Err(error) => {
                self.shared()
                    .central
                    .lock()
                    .raw
                    .insert(memory, line.timeline);
                Err(error)
            }
        }
    }
}
