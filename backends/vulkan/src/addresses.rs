//! The backend's addresses, and the handles behind them.
//!
//! D1. Each region and reservation is a span, alone in a slot of 2⁴¹ addresses. Slots are
//!     dealt out in turn across the process, so a stale or foreign address is seldom in one.
//! D2. A span starts where its slot does, so an offset is aligned as its address is. In mapped
//!     memory an address has the low 40 bits of its pointer instead, and so that alignment.

use crate::allocation::{Allocation, Buffer};
use ash::vk;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use stowmem_core::Error;

/// The most bytes in a span, and the largest alignment.
pub(crate) const LARGEST_SPAN: u64 = 1 << 40;
const SLOT_BYTES: u64 = 2 * LARGEST_SPAN;
const SLOTS: u64 = 1 << 22;

const NOT_OURS: Error = Error::InvalidArgument("the address is not in this Vulkan device's memory");

/// Where a byte lies, in Vulkan's terms. The handles live for as long as its block does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Place {
    /// A buffer that holds the byte's whole block, and its neighbours. It is null in memory that
    /// is one resource's alone.
    pub buffer: vk::Buffer,
    /// The byte's offset in `buffer`.
    pub offset: u64,
    /// The memory behind the byte. With pages, the rest of its block may lie in others.
    pub memory: vk::DeviceMemory,
    /// The byte's offset in `memory`.
    pub memory_offset: u64,
    /// What a shader reaches the byte by, if the device has `bufferDeviceAddress`.
    pub device_address: Option<u64>,
}

/// Its buffer is dropped before its memory.
pub(crate) struct Span {
    pub size: u64,
    pub buffer: Option<Buffer>,
    pub device_address: Option<u64>,
    pub backing: Backing,
}

pub(crate) enum Backing {
    Whole {
        allocation: Allocation,
        mapping: Option<Mapping>,
    },
    /// The memory and size of each chunk, by its offset.
    Sparse(BTreeMap<u64, (vk::DeviceMemory, u64)>),
}

#[derive(Clone, Copy)]
pub(crate) struct Mapping {
    pub pointer: usize,
    pub is_coherent: bool,
}

impl Span {
    pub fn mapping(&self) -> Option<Mapping> {
        match self.backing {
            Backing::Whole { mapping, .. } => mapping,
            Backing::Sparse(_) => None,
        }
    }

    fn place(&self, offset: u64) -> Result<Place, Error> {
        let (memory, memory_offset) = match &self.backing {
            Backing::Whole { allocation, .. } => (allocation.memory, offset),
            Backing::Sparse(chunks) => (chunks.range(..=offset).next_back())
                .filter(|&(start, (_, size))| offset - start < *size)
                .map(|(start, &(memory, _))| (memory, offset - start))
                .ok_or(Error::InvalidArgument(
                    "the address has no memory behind it",
                ))?,
        };
        Ok(Place {
            buffer: (self.buffer.as_ref()).map_or(vk::Buffer::null(), |buffer| buffer.handle),
            offset,
            memory,
            memory_offset,
            device_address: self.device_address.map(|start| start + offset),
        })
    }
}

#[derive(Default)]
struct Table {
    /// Each span and its first address, by its slot.
    spans: BTreeMap<u64, (u64, Span)>,
    /// The slots of coherent spans, by their pointers.
    mapped: BTreeMap<usize, u64>,
}

#[derive(Default)]
pub(crate) struct Addresses(RwLock<Table>);

impl Addresses {
    fn read(&self) -> RwLockReadGuard<'_, Table> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Table> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives the span its addresses, and returns the first.
    pub fn insert(&self, span: Span) -> Result<u64, Error> {
        // Relaxed: only the table's own check keeps slots apart.
        static TURN: AtomicU64 = AtomicU64::new(0);
        let mut table = self.write();
        let slot = (0..SLOTS)
            .map(|_| TURN.fetch_add(1, Ordering::Relaxed) % (SLOTS - 1) + 1)
            .find(|slot| !table.spans.contains_key(slot))
            .ok_or(Error::BookkeepingFull { what: "regions" })?;
        let mut start = slot * SLOT_BYTES;
        if let Some(mapping) = span.mapping() {
            start += mapping.pointer as u64 % LARGEST_SPAN;
            if mapping.is_coherent {
                table.mapped.insert(mapping.pointer, slot);
            }
        }
        table.spans.insert(slot, (start, span));
        Ok(start)
    }

    /// Takes out the span that `address` is in, to be dropped with the table unlocked.
    pub fn remove(&self, address: u64) -> Result<Span, Error> {
        let mut table = self.write();
        let (_, span) = (table.spans.remove(&(address / SLOT_BYTES))).ok_or(NOT_OURS)?;
        if let Some(mapping) = span.mapping() {
            table.mapped.remove(&mapping.pointer);
        }
        Ok(span)
    }

    /// Calls `read` with the span that `address` is in, and its offset there.
    pub fn with<T>(&self, address: u64, read: impl FnOnce(&Span, u64) -> T) -> Result<T, Error> {
        let table = self.read();
        let (start, span) = table.spans.get(&(address / SLOT_BYTES)).ok_or(NOT_OURS)?;
        let offset = address.checked_sub(*start).filter(|&it| it < span.size);
        Ok(read(span, offset.ok_or(NOT_OURS)?))
    }

    pub fn locate(&self, address: u64) -> Result<Place, Error> {
        self.with(address, Span::place)?
    }

    /// Notes the chunk that is now behind a reserved address, or that none is.
    pub fn note_chunk(&self, address: u64, chunk: Option<(vk::DeviceMemory, u64)>) {
        if let Some((start, span)) = self.write().spans.get_mut(&(address / SLOT_BYTES))
            && let Backing::Sparse(chunks) = &mut span.backing
        {
            match chunk {
                Some(chunk) => chunks.insert(address - *start, chunk),
                None => chunks.remove(&(address - *start)),
            };
        }
    }

    /// The address of the host's bytes, if they are all in coherent memory of ours.
    pub fn of_pointer(&self, pointer: usize, size: u64) -> Option<u64> {
        let table = self.read();
        let (first, slot) = table.mapped.range(..=pointer).next_back()?;
        let ((start, span), offset) = (&table.spans[slot], (pointer - first) as u64);
        (size <= span.size.checked_sub(offset)?).then(|| start + offset)
    }
}
