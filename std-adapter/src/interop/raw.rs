//! Memory that is known by its address alone, as C callers know it.
//!
//! An address that is out is in exactly one table: its stream's cache's if it is
//! small, the device's if it is large, or, as a whole buffer, among the parked.
//! The first two are under the lock that the allocation takes anyway.
//!
//! Each fast path takes one lock, and changes nothing if it gives up. They take and
//! return only numbers, so that blocks stay in registers and no error is ever built.

use crate::device::SlowPathReasons;
use crate::pool::{Class, Memory};
use crate::timeline::Fence;
use crate::{Buffer, Device, Error, Request, Stream};
use std::sync::Arc;

impl Buffer {
    /// Gives up the buffer for its address. The memory, its charge and its device
    /// stay until [`Device::buffer_from_raw`] or [`Stream::free_raw`].
    ///
    /// An empty buffer gives 0, so raw addresses don't suit a backend whose memory starts there.
    pub fn into_raw(self) -> u64 {
        let (address, home) = (self.address(), self.tracker.home.clone());
        if !self.is_empty() {
            home.device_state().parked.lock().insert(address, self);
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
        let mut parked = self.device_state().parked.lock();
        parked
            .remove(&address)
            .map_or_else(|| self.0.buffer_at(address), Ok)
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
        let reasons = self.slow_path_reasons();
        if !request.is_bare()
            || !request.takes_any_block()
            || !SlowPathReasons::BORROWED.contains(reasons)
        {
            return self.alloc_parked(request);
        }
        if !reasons.is_empty() {
            self.enter()?;
        }
        let address = match Class::of(request.len()) {
            Some(class) => self.try_alloc_small(class, request.len()),
            None => self.pool().try_alloc_raw(request.len(), self.timeline_id()),
        };
        match address {
            Some(address) => Ok(address),
            None => self.alloc_raw_slowly(request),
        }
    }

    #[inline(always)]
    fn try_alloc_small(&self, class: Class, len: u64) -> Option<u64> {
        let cache = &mut *self.0.cache.lock();
        let memory = cache.take(class, len)?;
        Some(cache.raw.insert(memory, self.timeline_id()))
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
            Some(_) => self.0.cache.lock().raw.insert(memory, self.timeline_id()),
            None => self.pool().insert_raw(memory, self.timeline_id()),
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
    /// [`Error::UnknownAddress`] if it is not out, or [`Error::StaleHandle`] if another
    /// stream allocated it and this one's handle names another by now. Nothing is changed.
    #[inline(always)]
    pub unsafe fn free_raw(&self, address: u64, len: u64) -> Result<(), Error> {
        if Class::of(len).is_some() {
            if self.try_free_small(address) {
                return Ok(());
            }
        } else if let Some(is_due_an_event) = self.pool().try_free_raw(address, self.timeline()) {
            if is_due_an_event {
                self.record_event(true);
            }
            return Ok(());
        }
        self.free_raw_slowly(address, true)
    }

    /// What is in a cache's table was allocated on its stream.
    #[inline(always)]
    fn try_free_small(&self, address: u64) -> bool {
        let epoch = self.timeline().open_epoch();
        let mut cache = self.0.cache.lock();
        let entry = cache.raw.remove_if(address, |it| it.class.is_some());
        let Some(Memory {
            block,
            len,
            class: Some(class),
            ..
        }) = entry.map(|it| it.into_memory())
        else {
            return false;
        };
        if let Err(block) = cache.put(class, block, len, epoch) {
            drop(cache);
            self.overflow(block, true);
        }
        true
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn free_raw_slowly(&self, address: u64, passed: bool) -> Result<(), Error> {
        if address == 0 {
            return Ok(());
        }
        // The fast path needs no such question: the work of a stream that is gone ends only with the device's.
        if passed && self.enter() == Err(Error::StaleHandle) {
            return Err(Error::StaleHandle);
        }
        let mut parked = self.device_state().parked.lock();
        if let Some(buffer) = parked.remove(&address) {
            drop(parked);
            self.free(buffer);
            return Ok(());
        }
        let (memory, timeline) = self.pool().remove_raw(address)?;
        drop(parked);
        if Arc::ptr_eq(&timeline, self.timeline()) {
            self.put(memory, passed);
        } else {
            let fences = vec![Fence::now(&timeline), Fence::now(self.timeline())];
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
        let mut parked = self.device_state().parked.lock();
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
        let (memory, timeline) = self.pool().remove_raw(address)?;
        match self.device().stream_of(&timeline) {
            Ok(home) => Ok(Buffer::new(home, Some(memory), None)),
            Err(error) => {
                self.pool().insert_raw(memory, timeline.id);
                Err(error)
            }
        }
    }
}
