//! Physical memory, and the addresses that lead to it.
//!
//! M1. Device addresses are made up and never reused, so the host faults on them.
//!     Pinned addresses are real.
//! M2. Physical memory is charged until its handle is released and its last mapping gone.
//! M3. Queued work holds the bytes that it touches, so a caller's mistake is reported
//!     and never corrupts the stand-in.

use super::clock::Clock;
use super::{Answer, OUT_OF_MEMORY, State, require};
use crate::Rule;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

pub(super) const PAGE: u64 = 2 << 20;
/// The owner of pinned memory, after the two devices.
pub(super) const HOST: usize = 2;
const FIRST_ADDRESS: u64 = 1 << 47;

/// Host pages that cost nothing until they are touched.
pub(super) struct Bytes {
    pub start: usize,
    len: usize,
}

impl Bytes {
    pub fn new(len: u64) -> Answer<Arc<Self>> {
        let len = len as usize;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new anonymous mapping disturbs nothing.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), len, access, flags, -1, 0) };
        require(start != libc::MAP_FAILED, OUT_OF_MEMORY)?;
        // Fresh device memory isn't zeroed, and nobody may come to rely on that.
        // SAFETY: the range is within the mapping.
        unsafe { start.write_bytes(0xa5, len.min(4096)) };
        let start = start.expose_provenance();
        Ok(Arc::new(Self { start, len }))
    }
}

impl Drop for Bytes {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and no work holds it (M3).
        unsafe { libc::munmap(self.start as *mut libc::c_void, self.len) };
    }
}

/// Which call made the memory, and so which must free it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Plain,
    Pooled,
    Virtual,
    Pinned,
}

/// A stream's use of some physical bytes.
pub(super) struct Touch {
    pub range: Range<u64>,
    pub stream: usize,
    pub tick: u64,
    pub writes: bool,
}

pub(super) struct Physical {
    pub bytes: Arc<Bytes>,
    pub owner: usize,
    pub kind: Kind,
    /// Uses that later ones could race with.
    pub touches: Vec<Touch>,
    charge: u64,
    has_handle: bool,
    mappings: usize,
}

pub(super) struct Mapping {
    pub len: u64,
    pub physical: u64,
    /// For virtual memory, the devices that have been given access.
    pub open_to: [bool; 2],
    pub used: Clock,
}

#[derive(Default)]
pub(super) struct Memory {
    pub limits: [u64; 3],
    pub held: [u64; 3],
    pub physicals: HashMap<u64, Physical>,
    pub mappings: BTreeMap<u64, Mapping>,
    pub reservations: BTreeMap<u64, u64>,
    addresses_used: u64,
}

impl Memory {
    fn new_addresses(&mut self, len: u64, align: u64) -> Answer<u64> {
        require(len.max(align) <= FIRST_ADDRESS, OUT_OF_MEMORY)?;
        let start = (FIRST_ADDRESS + self.addresses_used + PAGE).next_multiple_of(align.max(PAGE));
        self.addresses_used = start + len - FIRST_ADDRESS;
        Ok(start)
    }

    pub fn reserve(&mut self, len: u64, align: u64) -> Answer<u64> {
        require(len > 0 && len.is_multiple_of(PAGE), Rule::BadArgument)?;
        require(align == 0 || align.is_power_of_two(), Rule::BadArgument)?;
        let start = self.new_addresses(len, align)?;
        self.reservations.insert(start, len);
        Ok(start)
    }

    pub fn unreserve(&mut self, start: u64, len: u64) -> Answer {
        require(
            self.reservations.get(&start) == Some(&len),
            Rule::BadMapping,
        )?;
        require(self.is_unmapped(start, start + len), Rule::BadMapping)?;
        self.reservations.remove(&start);
        Ok(())
    }

    fn is_unmapped(&self, start: u64, end: u64) -> bool {
        let last = self.mappings.range(..end).next_back();
        last.is_none_or(|(at, mapping)| at + mapping.len <= start)
    }

    /// The mapping that holds an address, its start, and what is behind it.
    pub fn find(&self, address: u64) -> Option<(u64, &Mapping, &Physical)> {
        let (&start, mapping) = self.mappings.range(..=address).next_back()?;
        (address - start < mapping.len)
            .then(|| (start, mapping, &self.physicals[&mapping.physical]))
    }

    /// The starts of the virtual mappings that make up a range exactly.
    fn tiling(&self, start: u64, len: u64) -> Answer<Vec<u64>> {
        let (mut starts, mut covered) = (Vec::new(), 0);
        while covered < len {
            let (at, mapping, physical) = self.find(start + covered).ok_or(Rule::BadMapping)?;
            require(
                at == start + covered && physical.kind == Kind::Virtual,
                Rule::BadMapping,
            )?;
            starts.push(at);
            covered += mapping.len;
        }
        require(covered == len && len > 0, Rule::BadMapping).map(|()| starts)
    }

    fn live_handle(&mut self, handle: u64) -> Answer<&mut Physical> {
        let physical = self.physicals.get_mut(&handle).filter(|it| it.has_handle);
        Ok(physical.ok_or(Rule::DeadHandle)?)
    }

    pub fn map(&mut self, start: u64, len: u64, offset: u64, handle: u64) -> Answer {
        let is_whole = offset == 0 && len == self.live_handle(handle)?.charge;
        let reservation = self.reservations.range(..=start).next_back();
        let end = start.saturating_add(len);
        let is_reserved = reservation.is_some_and(|(at, len)| end <= at + len);
        let is_placed = is_reserved && start.is_multiple_of(PAGE) && self.is_unmapped(start, end);
        require(is_whole && is_placed, Rule::BadMapping)?;
        self.add_mapping(start, len, handle);
        Ok(())
    }

    fn add_mapping(&mut self, start: u64, len: u64, physical: u64) {
        self.physicals
            .entry(physical)
            .and_modify(|it| it.mappings += 1);
        let mapping = Mapping {
            len,
            physical,
            open_to: [false; 2],
            used: Clock::default(),
        };
        self.mappings.insert(start, mapping);
    }

    pub fn set_access(&mut self, start: u64, len: u64, device: usize, is_open: bool) -> Answer {
        for at in self.tiling(start, len)? {
            self.mappings
                .entry(at)
                .and_modify(|it| it.open_to[device] = is_open);
        }
        Ok(())
    }

    pub fn release(&mut self, handle: u64) -> Answer {
        self.live_handle(handle)?.has_handle = false;
        self.collect(handle);
        Ok(())
    }

    fn collect(&mut self, key: u64) {
        let physical = &self.physicals[&key];
        if !physical.has_handle && physical.mappings == 0 {
            self.held[physical.owner] -= physical.charge;
            self.physicals.remove(&key);
        }
    }
}

impl State {
    /// Takes physical memory, and gives its handle.
    pub fn create(&mut self, owner: usize, charge: u64, kind: Kind) -> Answer<u64> {
        require(charge > 0, Rule::BadArgument)?;
        let room = self.memory.limits[owner].saturating_sub(self.memory.held[owner]);
        require(charge <= room, OUT_OF_MEMORY)?;
        let physical = Physical {
            bytes: Bytes::new(charge)?,
            owner,
            kind,
            touches: Vec::new(),
            charge,
            has_handle: kind == Kind::Virtual,
            mappings: 0,
        };
        let handle = self.new_handle();
        self.memory.held[owner] += charge;
        self.memory.physicals.insert(handle, physical);
        Ok(handle)
    }

    /// Takes memory that comes with an address. Small blocks are aligned to 512 bytes only.
    pub fn allocate(&mut self, owner: usize, len: u64, kind: Kind) -> Answer<u64> {
        let (unit, skew) = match kind {
            Kind::Pinned => (4096, 0),
            _ if len > PAGE / 2 => (PAGE, 0),
            _ => (512, 512),
        };
        let made_up = self.memory.new_addresses(len, 0)? + skew;
        let physical = self.create(owner, len.next_multiple_of(unit), kind)?;
        let start = match kind {
            Kind::Pinned => self.memory.physicals[&physical].bytes.start as u64,
            _ => made_up,
        };
        self.memory.add_mapping(start, len, physical);
        Ok(start)
    }

    /// Frees what `allocate` gave, once the work of `after` has ended.
    pub fn free(&mut self, start: u64, kinds: &[Kind], after: &Clock) -> Answer {
        let (at, _, physical) = self.memory.find(start).ok_or(Rule::DeadHandle)?;
        require(
            at == start && kinds.contains(&physical.kind),
            Rule::DeadHandle,
        )?;
        self.remove_mapping(start, after);
        Ok(())
    }

    pub fn unmap(&mut self, start: u64, len: u64) -> Answer {
        for at in self.memory.tiling(start, len)? {
            self.remove_mapping(at, &Clock::default());
        }
        Ok(())
    }

    fn remove_mapping(&mut self, start: u64, after: &Clock) {
        let mapping = self.memory.mappings.remove(&start).expect("a mapping");
        let is_over = |(stream, tick)| tick <= self.known.of(stream).max(after.of(stream));
        if !mapping.used.ticks().all(is_over) {
            self.report(Rule::FreedInUse);
        }
        let physical = self.memory.physicals.entry(mapping.physical);
        physical.and_modify(|it| it.mappings -= 1);
        self.memory.collect(mapping.physical);
    }
}
