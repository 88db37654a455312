//! Addresses, physical memory, and which stands behind which.
//!
//! M1. Reservations and regions are disjoint, and never start at 0.
//! M2. Each mapping lies in one reservation and shows one whole live `Physical`.
//!     A region is a reservation, a `Physical` and a mapping made together.
//! M3. `Meter::held` is the sum of the live `Physical` sizes.

use crate::contents::Run;
use crate::queues::{Clock, Point, Queues};
use crate::spans::Spans;
use crate::violation::{Log, Rule};
use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Range;
use stowmem_core::Error;
use stowmem_core::backend::{Chunk, Region};

/// Above 32 bits, so that a caller that truncates addresses is caught.
const FIRST_ADDRESS: u64 = 1 << 40;

/// Bytes held against a capacity.
#[derive(Default)]
pub(crate) struct Meter {
    pub(crate) held: u64,
    pub(crate) peak: u64,
}

impl Meter {
    pub(crate) fn admit(&self, size: u64, capacity: Option<u64>) -> Result<(), Error> {
        let capacity_bytes = capacity.unwrap_or(u64::MAX);
        let free_bytes = capacity_bytes - self.held;
        if size > capacity_bytes {
            Err(Error::NeverFits {
                requested_bytes: size,
                capacity_bytes,
            })
        } else if size > free_bytes {
            Err(Error::DeviceFull {
                requested_bytes: size,
                free_bytes,
            })
        } else {
            Ok(())
        }
    }

    pub(crate) fn add(&mut self, size: u64) {
        self.held += size;
        self.peak = self.peak.max(self.held);
    }
}

/// The last work on some physical bytes.
#[derive(Clone, Default)]
struct Users {
    writer: Option<Point>,
    readers: Clock,
}

pub(crate) struct Physical {
    size: u64,
    is_region: bool,
    mappings: u32,
    users: Spans<Users>,
    pub(crate) bytes: Spans<Run>,
}

struct Mapping {
    size: u64,
    physical: u64,
    /// The work that went through these addresses.
    used: Clock,
}

struct Reservation {
    size: u64,
    is_region: bool,
}

/// The part of an address range that lies in one mapping.
pub(crate) struct Piece {
    pub(crate) mapping: u64,
    pub(crate) physical: u64,
    /// Offsets into both the mapping and the physical memory.
    pub(crate) offsets: Range<u64>,
}

#[derive(Default)]
pub(crate) struct Memory {
    pub(crate) meter: Meter,
    reservations: BTreeMap<u64, Reservation>,
    mappings: BTreeMap<u64, Mapping>,
    pub(crate) physicals: BTreeMap<u64, Physical>,
    last_handle: u64,
    /// Addresses are reused as late as possible, so that stale ones stay unbacked.
    next_address: u64,
}

impl Memory {
    /// How many regions, reservations and chunks are out.
    pub(crate) fn census(&self) -> (usize, usize, usize) {
        let regions = self.reservations.values().filter(|r| r.is_region).count();
        (
            regions,
            self.reservations.len() - regions,
            self.physicals.len() - regions,
        )
    }

    /// The first gap at or after `from`, with an unused byte on each side.
    fn gap_from(&self, from: u64, size: u64, align: u64) -> Option<u64> {
        let after = |end: u64| end.checked_add(1)?.checked_next_multiple_of(align);
        let before = self.reservations.range(..from).next_back();
        let mut start = after(from)?;
        for (&taken, reservation) in before.into_iter().chain(self.reservations.range(from..)) {
            if start.checked_add(size)? < taken {
                break;
            }
            start = start.max(after(taken + reservation.size)?);
        }
        start.checked_add(size).map(|_| start)
    }

    pub(crate) fn reserve(&mut self, size: u64, align: u64, is_region: bool) -> Result<u64, Error> {
        let address = self
            .gap_from(self.next_address.max(FIRST_ADDRESS), size, align)
            .or_else(|| self.gap_from(FIRST_ADDRESS, size, align))
            .ok_or(Error::DeviceFull {
                requested_bytes: size,
                free_bytes: 0,
            })?;
        self.next_address = address + size;
        self.reservations
            .insert(address, Reservation { size, is_region });
        Ok(address)
    }

    fn is_reserved(&self, address: u64, size: u64, is_region: bool) -> bool {
        let found = self.reservations.get(&address);
        found.is_some_and(|r| r.size == size && r.is_region == is_region)
    }

    pub(crate) fn unreserve(
        &mut self,
        address: u64,
        size: u64,
        log: &mut Log,
    ) -> Result<(), Error> {
        if !self.is_reserved(address, size, false) {
            return Err(log.refuse(Rule::DeadHandle, address, "not one whole reservation"));
        }
        if self
            .mappings
            .range(address..address + size)
            .next()
            .is_some()
        {
            return Err(log.refuse(Rule::BadMapping, address, "the reservation is still mapped"));
        }
        self.reservations.remove(&address);
        Ok(())
    }

    /// The caller has had the size admitted.
    pub(crate) fn create(&mut self, size: u64, is_region: bool) -> Chunk {
        self.meter.add(size);
        self.last_handle += 1;
        let physical = Physical {
            size,
            is_region,
            mappings: 0,
            users: Spans::new(),
            bytes: Spans::new(),
        };
        self.physicals.insert(self.last_handle, physical);
        Chunk::new(self.last_handle, size)
    }

    fn live_chunk(&self, chunk: Chunk, log: &mut Log) -> Result<&Physical, Error> {
        self.physicals
            .get(&chunk.handle)
            .filter(|physical| physical.size == chunk.size && !physical.is_region)
            .ok_or_else(|| log.refuse(Rule::DeadHandle, chunk.handle, "not a live chunk"))
    }

    pub(crate) fn destroy(&mut self, chunk: Chunk, log: &mut Log) -> Result<(), Error> {
        if self.live_chunk(chunk, log)?.mappings > 0 {
            return Err(log.refuse(Rule::BadMapping, chunk.handle, "the chunk is still mapped"));
        }
        self.forget(chunk);
        Ok(())
    }

    fn forget(&mut self, chunk: Chunk) {
        self.physicals.remove(&chunk.handle);
        self.meter.held -= chunk.size;
    }

    pub(crate) fn map(
        &mut self,
        address: u64,
        chunk: Chunk,
        page_size: u64,
        log: &mut Log,
    ) -> Result<(), Error> {
        let is_mapped = self.live_chunk(chunk, log)?.mappings > 0;
        let end = address.checked_add(chunk.size);
        let reserved = self.reservations.range(..=address).next_back();
        let last_before_end = end.and_then(|end| self.mappings.range(..end).next_back());
        let mistake = if !address.is_multiple_of(page_size) {
            "the address is not aligned to a page"
        } else if !reserved
            .zip(end)
            .is_some_and(|((start, r), end)| !r.is_region && end <= start + r.size)
        {
            "the addresses are not in one reservation"
        } else if last_before_end.is_some_and(|(start, mapping)| start + mapping.size > address) {
            "the addresses are mapped already"
        } else if is_mapped {
            "the chunk is mapped elsewhere"
        } else {
            self.attach(address, chunk);
            return Ok(());
        };
        Err(log.refuse(Rule::BadMapping, address, mistake))
    }

    fn attach(&mut self, address: u64, chunk: Chunk) {
        let mapping = Mapping {
            size: chunk.size,
            physical: chunk.handle,
            used: Clock::default(),
        };
        self.mappings.insert(address, mapping);
        self.physical(chunk.handle).mappings += 1;
    }

    pub(crate) fn physical(&mut self, handle: u64) -> &mut Physical {
        self.physicals
            .get_mut(&handle)
            .expect("M2: mapped memory is live")
    }

    fn shows(&self, address: u64, handle: u64) -> bool {
        self.mappings
            .get(&address)
            .is_some_and(|mapping| mapping.physical == handle)
    }

    pub(crate) fn unmap(
        &mut self,
        address: u64,
        chunk: Chunk,
        queues: &Queues,
        log: &mut Log,
    ) -> Result<(), Error> {
        self.live_chunk(chunk, log)?;
        if !self.shows(address, chunk.handle) {
            return Err(log.refuse(Rule::BadMapping, address, "the chunk is not mapped there"));
        }
        self.detach(address, queues, log);
        Ok(())
    }

    fn detach(&mut self, address: u64, queues: &Queues, log: &mut Log) {
        let Some(mapping) = self.mappings.remove(&address) else {
            return;
        };
        if !mapping.used.points().all(|point| queues.is_finished(point)) {
            log.note(
                Rule::RemovedUnderWork,
                address,
                "queued work still uses the memory",
            );
        }
        let physical = self.physical(mapping.physical);
        physical.mappings -= 1;
        if physical.mappings == 0 {
            physical.bytes = Spans::new();
        }
    }

    /// The caller has had the size admitted.
    pub(crate) fn acquire(&mut self, size: u64, align: u64) -> Result<Region, Error> {
        let mut region = Region::new(self.reserve(size, align, true)?, size);
        let chunk = self.create(size, true);
        self.attach(region.address, chunk);
        region.token[0] = chunk.handle;
        Ok(region)
    }

    pub(crate) fn release(
        &mut self,
        region: Region,
        queues: &Queues,
        log: &mut Log,
    ) -> Result<(), Error> {
        let Region {
            address,
            size,
            token: [handle, _],
            ..
        } = region;
        if !self.is_reserved(address, size, true) || !self.shows(address, handle) {
            return Err(log.refuse(Rule::DeadHandle, address, "not a live region"));
        }
        self.detach(address, queues, log);
        self.forget(Chunk::new(handle, size));
        self.reservations.remove(&address);
        Ok(())
    }

    /// What stands behind a range, or its first address with nothing behind it.
    pub(crate) fn resolve(&self, address: u64, size: u64) -> Result<Vec<Piece>, u64> {
        let end = address.checked_add(size).ok_or(address)?;
        let mut pieces = Vec::new();
        let mut at = address;
        while at < end {
            let (&start, mapping) = self.mappings.range(..=at).next_back().ok_or(at)?;
            let offsets = at - start..mapping.size.min(end - start);
            if offsets.is_empty() {
                return Err(at);
            }
            at = start + offsets.end;
            pieces.push(Piece {
                mapping: start,
                physical: mapping.physical,
                offsets,
            });
        }
        Ok(pieces)
    }

    /// Notes that the work at `by`, the last on its stream, uses the pieces.
    pub(crate) fn touch(
        &mut self,
        pieces: Vec<Piece>,
        writes: bool,
        by: Point,
        queues: &Queues,
        log: &mut Log,
    ) {
        let mut race = None;
        for piece in pieces {
            if let Some(mapping) = self.mappings.get_mut(&piece.mapping) {
                queues.prune(&mut mapping.used);
                mapping.used.raise(by);
            }
            let users = &mut self.physical(piece.physical).users;
            for (part, last) in users.within(piece.offsets.clone()) {
                let readers = last.readers.points().filter(|_| writes);
                if readers
                    .chain(last.writer)
                    .any(|point| !queues.precedes(point, by.stream))
                {
                    race.get_or_insert(piece.mapping + part.start);
                }
            }
            if writes {
                users.set(
                    piece.offsets,
                    Users {
                        writer: Some(by),
                        readers: Clock::default(),
                    },
                );
                continue;
            }
            for (part, mut last) in users.tiling(piece.offsets, Users::default()) {
                queues.prune(&mut last.readers);
                last.readers.raise(by);
                users.set(part, last);
            }
        }
        if let Some(address) = race {
            log.note(
                Rule::Race,
                address,
                "another stream has not finished with the memory",
            );
        }
    }
}
