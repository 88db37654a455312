//! Regions of one memory type: each a `VkDeviceMemory`, and a `VkBuffer` over all of it.

use crate::addresses::{Addresses, Backing, LARGEST_SPAN, Mapping, Span};
use crate::allocation::{Allocator, refuse_over};
use crate::memory_types::{Use, choose};
use crate::resources::{Notes, OwnMemory};
use ash::vk;
use std::ptr::{NonNull, with_exposed_provenance_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use stowmem_core::backend::{HostAccess, Region};
use stowmem_core::{Backend, Error, Request};

/// Vulkan caps `nonCoherentAtomSize` and the alignments of descriptors' offsets at this.
pub(crate) const GRANULE: u64 = 256;

pub(crate) struct Memory {
    pub allocator: Arc<Allocator>,
    pub addresses: Arc<Addresses>,
    pub memory_type: u32,
    pub capacity_bytes: u64,
    pub notes: Notes,
    is_mapped: bool,
    /// The bytes in regions and chunks. Relaxed: it orders nothing.
    held_bytes: AtomicU64,
}

impl Memory {
    /// Memory of the best of the `allowed` types.
    pub fn new(
        allocator: &Arc<Allocator>,
        addresses: &Arc<Addresses>,
        allowed: u32,
        purpose: Use,
        capacity: Option<u64>,
    ) -> Result<Self, Error> {
        let table = &allocator.context.memory;
        let memory_type = choose(table, allowed, purpose)
            .ok_or(Error::Unsupported("buffers in memory of every use"))?;
        let heap_bytes = table.memory_heaps[allocator.heap_of(memory_type)].size;
        Ok(Self {
            allocator: allocator.clone(),
            addresses: addresses.clone(),
            memory_type,
            capacity_bytes: capacity.map_or(heap_bytes, |bytes| bytes.min(heap_bytes)),
            notes: Notes::default(),
            is_mapped: purpose != Use::Device,
            held_bytes: AtomicU64::new(0),
        })
    }

    /// Counts `size` bytes against the capacity, unless `get` then fails.
    pub fn charged<T>(
        &self,
        size: u64,
        get: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        refuse_over(size, self.capacity_bytes)?;
        let add = |held| (size <= self.capacity_bytes - held).then(|| held + size);
        (self
            .held_bytes
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, add))
        .map_err(|held| Error::DeviceFull {
            requested_bytes: size,
            free_bytes: self.capacity_bytes - held,
        })?;
        get().inspect_err(|_| self.refund(size))
    }

    pub fn refund(&self, size: u64) {
        self.held_bytes.fetch_sub(size, Ordering::Relaxed);
    }

    fn room(&self) -> u64 {
        let unheld = self.capacity_bytes - self.held_bytes.load(Ordering::Relaxed);
        unheld.min(self.allocator.room(self.memory_type))
    }

    pub fn largest_region(&self) -> u64 {
        let context = &self.allocator.context;
        (context.largest_allocation.min(context.largest_buffer)).min(LARGEST_SPAN)
    }

    /// Once half of the allocations are gone, each takes its share of the memory that is left,
    /// so that the memory runs out before they do.
    fn least_region(&self) -> u64 {
        match self.allocator.allocations_left() {
            left if left == 0 || left > self.allocator.max_allocations / 2 => 0,
            left => (self.room() / u64::from(left)).min(self.largest_region()) & !(GRANULE - 1),
        }
    }

    /// Makes a span, and gives its first address.
    fn span(&self, size: u64) -> Result<u64, Error> {
        refuse_over(size, self.largest_region())?;
        let (allocator, device) = (&self.allocator, self.allocator.context.device());
        let buffer = allocator.create_buffer(size, vk::BufferCreateFlags::empty())?;
        let allocation = allocator.allocate(self.memory_type, buffer.requirements().size, None)?;
        // SAFETY: both are new, and the memory is of a type and size that suit the buffer.
        let bound = unsafe { device.bind_buffer_memory(buffer.handle, allocation.memory, 0) };
        allocator.check("vkBindBufferMemory", size, bound)?;
        let map = || {
            let flags = vk::MemoryMapFlags::empty();
            // SAFETY: the memory is new, and of a type that the host can see.
            let pointer = unsafe { device.map_memory(allocation.memory, 0, vk::WHOLE_SIZE, flags) };
            Ok::<_, Error>(Mapping {
                pointer: (allocator.check("vkMapMemory", size, pointer)?).expose_provenance(),
                is_coherent: self.has_coherent_type(),
            })
        };
        let mapping = self.is_mapped.then(map).transpose()?;
        self.addresses.insert(Span {
            size,
            // SAFETY: it is bound.
            device_address: unsafe { buffer.device_address() },
            buffer: Some(buffer),
            backing: Backing::Whole {
                allocation,
                mapping,
            },
        })
    }

    /// Makes a span for one resource of the user's. Dedicated memory is exactly its size, and can hold no buffer of ours.
    fn own_span(&self, size: u64, own: OwnMemory) -> Result<u64, Error> {
        if size != own.size.next_multiple_of(GRANULE) {
            return Err(Error::InvalidArgument("the size is not the resource's"));
        }
        let dedicated = (own.dedicated_to).map(|(image, buffer)| {
            vk::MemoryDedicatedAllocateInfo::default()
                .image(image)
                .buffer(buffer)
        });
        let bytes = if dedicated.is_some() { own.size } else { size };
        let allocation = self.allocator.allocate(own.memory_type, bytes, dedicated)?;
        self.addresses.insert(Span {
            size,
            buffer: None,
            device_address: None,
            backing: Backing::Whole {
                allocation,
                mapping: None,
            },
        })
    }

    fn aligned_span(&self, size: u64, align: u64) -> Result<u64, Error> {
        let start = self.span(size)?;
        if start.is_multiple_of(align) {
            return Ok(start);
        }
        // Vulkan takes no alignment for a mapping.
        self.addresses.remove(start)?;
        Ok(self
            .span(size + align.max(GRANULE))?
            .next_multiple_of(align))
    }

    /// The whole atoms that a range lies in, unless there is nothing to flush or invalidate.
    fn atoms(
        &self,
        address: u64,
        size: u64,
    ) -> Result<Option<vk::MappedMemoryRange<'static>>, Error> {
        if size == 0 || self.has_coherent_type() {
            return Ok(None);
        }
        let place = self.addresses.locate(address)?;
        let atom = self.allocator.context.limits.non_coherent_atom_size;
        let start = place.memory_offset / atom * atom;
        let end = (place.memory_offset + size).next_multiple_of(atom);
        let range = vk::MappedMemoryRange::default().memory(place.memory);
        Ok(Some(range.offset(start).size(end - start)))
    }

    fn has_coherent_type(&self) -> bool {
        let kind = self.allocator.context.memory.memory_types[self.memory_type as usize];
        (kind.property_flags).contains(vk::MemoryPropertyFlags::HOST_COHERENT)
    }
}

// SAFETY: each region lies in a span of its own, which lives until it is released.
unsafe impl Backend for Memory {
    fn acquire(&self, request: Request<'_>) -> Result<Region, Error> {
        let (size, align) = (request.rounded_size(GRANULE)?, request.alignment());
        if align > LARGEST_SPAN {
            return Err(Error::BadAlignment { align });
        }
        let size = if request.has_own_region() {
            size
        } else {
            size.max(self.least_region())
        };
        let address = self.charged(size, || match request.noted() {
            None | Some(0) => self.aligned_span(size, align),
            Some(note) => self.notes.with(note, |own| self.own_span(size, own)),
        })?;
        Ok(Region::new(address, size))
    }

    unsafe fn release(&self, region: Region) -> Result<(), Error> {
        self.addresses.remove(region.address)?;
        self.refund(region.size);
        Ok(())
    }

    fn capacity(&self) -> Option<u64> {
        Some(self.capacity_bytes)
    }

    fn available_bytes(&self) -> Option<u64> {
        Some(self.room())
    }

    fn granule(&self) -> u64 {
        GRANULE
    }

    fn host_access(&self) -> Option<&dyn HostAccess> {
        self.is_mapped.then_some(self)
    }
}

// SAFETY: it is offered only where every span is mapped whole, and D2 gives the alignment.
unsafe impl HostAccess for Memory {
    fn pointer(&self, address: u64) -> NonNull<u8> {
        let find = |span: &Span, offset| Some(span.mapping()?.pointer + offset as usize);
        let pointer = self.addresses.with(address, find).ok().flatten();
        NonNull::new(with_exposed_provenance_mut(pointer.unwrap_or(0)))
            .unwrap_or(NonNull::dangling())
    }

    fn is_coherent(&self) -> bool {
        self.has_coherent_type()
    }

    unsafe fn flush(&self, address: u64, size: u64) -> Result<(), Error> {
        let context = &self.allocator.context;
        self.atoms(address, size)?.map_or(Ok(()), |range| {
            // SAFETY: the range is whole atoms of mapped memory.
            let flushed = unsafe { context.device().flush_mapped_memory_ranges(&[range]) };
            context.check("vkFlushMappedMemoryRanges", flushed)
        })
    }

    unsafe fn invalidate(&self, address: u64, size: u64) -> Result<(), Error> {
        let context = &self.allocator.context;
        self.atoms(address, size)?.map_or(Ok(()), |range| {
            // SAFETY: the range is whole atoms of mapped memory.
            let invalidated = unsafe { context.device().invalidate_mapped_memory_ranges(&[range]) };
            context.check("vkInvalidateMappedMemoryRanges", invalidated)
        })
    }
}
