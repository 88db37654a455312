//! Lazily committed memory under a capacity.
//!
//! H1. `held` is the sum of the regions and chunks that are out, and within the capacity.
//! H2. Only addresses in a region or under a chunk have memory committed.
//! H3. Regions are carved from large arenas, and chunks are only a charge, so the
//!     kernel's mappings stay few however scattered the holes are.
//! H4. An arena's last page is never free, so free ranges of two arenas never merge.

use crate::extents::Extents;
use crate::lock;
use crate::os::{self, Mapping};
use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::Mutex;
use stowmem_core::backend::{Capabilities, Chunk, HostAccess, Pages, Region};
use stowmem_core::{Backend, Error, MIB, Request};

/// Where memory goes back only with its whole arena, an arena is made for one region.
const ARENA_BYTES: u64 = if os::CAN_DECOMMIT { 64 * MIB } else { 0 };

/// Checks that `size` more bytes stay within a capacity.
pub(crate) fn admit(size: u64, held: u64, capacity: Option<u64>) -> Result<(), Error> {
    match capacity.unwrap_or(u64::MAX) {
        capacity_bytes if size > capacity_bytes => Err(Error::NeverFits {
            requested_bytes: size,
            capacity_bytes,
        }),
        limit if size > limit - held => Err(Error::DeviceFull {
            requested_bytes: size,
            free_bytes: limit - held,
        }),
        _ => Ok(()),
    }
}

#[derive(Default)]
struct Ledger {
    held: u64,
    peak: u64,
    last_chunk: u64,
    free: Extents,
    arenas: BTreeMap<u64, Mapping>,
    reservations: BTreeMap<u64, Mapping>,
}

impl Ledger {
    fn charge(&mut self, size: u64) {
        self.held += size;
        self.peak = self.peak.max(self.held);
    }
}

pub(crate) struct Memory {
    capacity: Option<u64>,
    page_size: u64,
    huge_pages: bool,
    ledger: Mutex<Ledger>,
}

impl Memory {
    pub(crate) fn new(capacity: Option<u64>, page_size: u64, huge_pages: bool) -> Self {
        Self {
            capacity,
            page_size,
            huge_pages,
            ledger: Mutex::default(),
        }
    }

    pub(crate) fn held_bytes(&self) -> u64 {
        lock(&self.ledger).held
    }

    pub(crate) fn peak_bytes(&self) -> u64 {
        lock(&self.ledger).peak
    }

    /// At least `least` addresses, with room for `size` bytes at `align` and a page after them.
    fn addresses(&self, size: u64, align: u64, least: u64) -> Result<Mapping, Error> {
        let len = size.saturating_add(align).max(least);
        Mapping::lazy(len, self.huge_pages).map_err(|error| match error.kind() {
            std::io::ErrorKind::OutOfMemory => Error::DeviceFull {
                requested_bytes: size,
                free_bytes: 0,
            },
            _ => os::failure("mmap", &error),
        })
    }

    fn check_pages(&self, size: u64) -> Result<(), Error> {
        match Request::new(size).rounded_size(self.page_size)? {
            rounded if rounded == size => Ok(()),
            _ => Err(Error::InvalidArgument(
                "the size is not a multiple of the page size",
            )),
        }
    }
}

/// The part of an arena that regions come from (H4).
fn usable(arena: &Mapping) -> std::ops::Range<u64> {
    arena.address()..arena.address() + arena.len() - os::page_size()
}

// SAFETY: regions are disjoint parts of arenas, and an arena stays mapped until it is all free.
unsafe impl Backend for Memory {
    fn acquire(&self, request: Request<'_>) -> Result<Region, Error> {
        let size = request.rounded_size(os::page_size())?;
        let align = request.alignment().max(os::page_size());
        let mut ledger = lock(&self.ledger);
        admit(size, ledger.held, self.capacity)?;
        loop {
            if let Some(address) = ledger.free.take(size, align) {
                ledger.charge(size);
                return Ok(Region::new(address, size));
            }
            // This makes room, so the next round is the last.
            let arena = self.addresses(size, align, ARENA_BYTES)?;
            ledger.free.give(usable(&arena));
            ledger.arenas.insert(arena.address(), arena);
        }
    }

    unsafe fn release(&self, region: Region) -> Result<(), Error> {
        // SAFETY: a region is whole pages of an arena, and the caller has finished with it.
        unsafe { os::decommit(region.address, region.size)? };
        let mut ledger = lock(&self.ledger);
        ledger.held -= region.size;
        let free = ledger
            .free
            .give(region.address..region.address + region.size);
        if ledger
            .arenas
            .get(&free.start)
            .is_some_and(|arena| usable(arena) == free)
        {
            ledger.free.remove(&free);
            ledger.arenas.remove(&free.start);
        }
        Ok(())
    }

    fn capacity(&self) -> Option<u64> {
        self.capacity
    }

    fn granule(&self) -> u64 {
        os::page_size()
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::CHEAP_PAGES
    }

    fn host_access(&self) -> Option<&dyn HostAccess> {
        Some(self)
    }
}

// SAFETY: an address is the host's own, in anonymous memory that starts as zeros.
unsafe impl HostAccess for Memory {
    fn pointer(&self, address: u64) -> NonNull<u8> {
        os::pointer(address)
    }
}

// SAFETY: each reservation is its own mapping, usable throughout until it is given back.
unsafe impl Pages for Memory {
    fn page_size(&self) -> u64 {
        self.page_size
    }

    fn reserve(&self, size: u64) -> Result<u64, Error> {
        self.check_pages(size)?;
        let mapping = self.addresses(size, self.page_size, 0)?;
        let address = mapping.address().next_multiple_of(self.page_size);
        lock(&self.ledger).reservations.insert(address, mapping);
        Ok(address)
    }

    fn reservation_hint(&self) -> Option<u64> {
        os::modest_reservation()
    }

    unsafe fn unreserve(&self, address: u64, _size: u64) -> Result<(), Error> {
        let mapping = lock(&self.ledger).reservations.remove(&address);
        mapping.map(drop).ok_or(Error::StaleHandle)
    }

    fn create(&self, size: u64) -> Result<Chunk, Error> {
        self.check_pages(size)?;
        let mut ledger = lock(&self.ledger);
        admit(size, ledger.held, self.capacity)?;
        ledger.charge(size);
        ledger.last_chunk += 1;
        Ok(Chunk::new(ledger.last_chunk, size))
    }

    unsafe fn destroy(&self, chunk: Chunk) -> Result<(), Error> {
        lock(&self.ledger).held -= chunk.size;
        Ok(())
    }

    /// The kernel backs each page when it is first touched.
    unsafe fn map(&self, _address: u64, _chunk: Chunk) -> Result<(), Error> {
        Ok(())
    }

    unsafe fn unmap(&self, address: u64, chunk: Chunk) -> Result<(), Error> {
        // SAFETY: the chunk covers whole pages of a reservation, and their use has ended.
        unsafe { os::decommit(address, chunk.size) }
    }
}
