//! Pages: a reservation is a sparse buffer, and a chunk is a `VkDeviceMemory`.
//!
//! P1. Binds are queued, and run in order on a timeline of their own, so mapping never blocks.
//!     All work that is submitted later waits for them.
//! P2. Memory and buffers are destroyed only once the binds so far have run.

use crate::addresses::{Backing, LARGEST_SPAN, Span};
use crate::allocation::{Allocation, refuse_over};
use crate::memory::Memory;
use crate::timeline::Timeline;
use crate::{VulkanBuilder, lock};
use ash::vk::{self, Handle};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use stowmem_core::backend::{Chunk, Pages};
use stowmem_core::{Error, MIB, Request};

const SPARSE: vk::BufferCreateFlags = vk::BufferCreateFlags::from_raw(
    vk::BufferCreateFlags::SPARSE_BINDING.as_raw()
        | vk::BufferCreateFlags::SPARSE_RESIDENCY.as_raw(),
);
const USUAL_PAGE: u64 = 2 * MIB;
/// How many times the capacity a heap's reservations may come to.
const SPREAD: u64 = 8;

pub(crate) struct SparsePages {
    memory: Arc<Memory>,
    binds: Arc<Timeline>,
    page_bytes: u64,
    chunks: Mutex<BTreeMap<u64, Allocation>>,
    reserved_bytes: Mutex<u64>,
}

impl SparsePages {
    /// `None` if pages are not wanted, or by default where they would not serve.
    pub fn new(
        memory: &Arc<Memory>,
        binds: &Arc<Timeline>,
        settings: &VulkanBuilder,
    ) -> Result<Option<Self>, Error> {
        let (allocator, context) = (&memory.allocator, &memory.allocator.context);
        let has_addresses =
            context.limits.sparse_address_space_size / SPREAD >= memory.capacity_bytes;
        if !settings.pages.unwrap_or(has_addresses) {
            return Ok(None);
        }
        let probe = || allocator.create_buffer(USUAL_PAGE, SPARSE);
        let probe = context.handles.has_sparse_buffers.then(probe).transpose()?;
        let largest_page = (memory.capacity_bytes.min(memory.largest_region()))
            .min(context.limits.sparse_address_space_size / SPREAD);
        let needs = (probe.map(|buffer| buffer.requirements()))
            .filter(|needs| needs.alignment <= largest_page)
            .filter(|needs| needs.memory_type_bits >> memory.memory_type & 1 == 1);
        let Some(needs) = needs else {
            return match settings.pages {
                Some(_) => Err(Error::Unsupported(
                    "sparse buffers on this device, at this capacity",
                )),
                None => Ok(None),
            };
        };
        // Even in chunks of one page, the memory runs out before the allocations do.
        let share = memory.capacity_bytes / u64::from(allocator.max_allocations.max(1));
        let wanted = share.max(needs.alignment).max(USUAL_PAGE);
        Ok(Some(Self {
            memory: memory.clone(),
            binds: binds.clone(),
            page_bytes: wanted.next_power_of_two().min(1 << largest_page.ilog2()),
            chunks: Mutex::default(),
            reserved_bytes: Mutex::default(),
        }))
    }

    fn check_size(&self, size: u64) -> Result<(), Error> {
        if Request::new(size).rounded_size(self.page_bytes)? != size {
            return Err(Error::InvalidArgument(
                "the size is not a whole number of pages",
            ));
        }
        Ok(())
    }

    /// Queues the binding of chunks side by side from `address`. A null one unbinds its range (P1).
    fn bind(&self, address: u64, chunks: &[Chunk]) -> Result<(), Error> {
        let find = |span: &Span, offset| Some((span.buffer.as_ref()?.handle, offset));
        let (buffer, offset) =
            (self.memory.addresses.with(address, find)?).ok_or(Error::StaleHandle)?;
        let (mut ranges, mut size) = (Vec::new(), 0);
        for chunk in chunks {
            let range = vk::SparseMemoryBind::default().memory(Handle::from_raw(chunk.handle));
            ranges.push(range.resource_offset(offset + size).size(chunk.size));
            size += chunk.size;
        }
        let buffers = [vk::SparseBufferMemoryBindInfo::default()
            .buffer(buffer)
            .binds(&ranges)];
        let context = &self.memory.allocator.context;
        context.refuse_if_ruined()?;
        let _queues = context.lock_queues();
        let (semaphore, last) = ([self.binds.semaphore], [self.binds.tail().value]);
        let next = [last[0] + 1];
        let mut values = vk::TimelineSemaphoreSubmitInfo::default()
            .wait_semaphore_values(&last)
            .signal_semaphore_values(&next);
        let info = vk::BindSparseInfo::default()
            .wait_semaphores(&semaphore)
            .buffer_binds(&buffers)
            .signal_semaphores(&semaphore)
            .push_next(&mut values);
        // The last queue has the fewest streams.
        let queue = context.handles.queues[context.handles.queues.len() - 1];
        // SAFETY: the queue can bind and is locked, and the ranges are whole pages of the buffer.
        let queued =
            unsafe { (context.device()).queue_bind_sparse(queue, &[info], vk::Fence::null()) };
        self.memory
            .allocator
            .check("vkQueueBindSparse", size, queued)?;
        self.binds.note_issued(next[0]);
        self.binds.note_queued(next[0]);
        for range in ranges {
            let chunk = (!range.memory.is_null()).then_some((range.memory, range.size));
            (self.memory.addresses).note_chunk(address + (range.resource_offset - offset), chunk);
        }
        Ok(())
    }

    /// P2. After ruin, C3 does the waiting.
    fn settle(&self) -> Result<(), Error> {
        (self.binds.tail().wait())
            .or_else(|error| if error.is_ruin() { Ok(()) } else { Err(error) })
    }
}

// SAFETY: each reservation is a span of its own, and by P1 work finds its chunks bound.
unsafe impl Pages for SparsePages {
    fn page_size(&self) -> u64 {
        self.page_bytes
    }

    fn reservation_hint(&self) -> Option<u64> {
        let context = &self.memory.allocator.context;
        let share = context.limits.sparse_address_space_size / 4;
        let most = share.min(context.largest_buffer).min(LARGEST_SPAN);
        Some(most.min(self.memory.capacity_bytes.saturating_mul(2)) & !(self.page_bytes - 1))
    }

    fn reserve(&self, size: u64) -> Result<u64, Error> {
        self.check_size(size)?;
        refuse_over(size, LARGEST_SPAN)?;
        let allocator = &self.memory.allocator;
        let mut reserved_bytes = lock(&self.reserved_bytes);
        let free_bytes = allocator.context.limits.sparse_address_space_size - *reserved_bytes;
        if size > free_bytes {
            return Err(Error::DeviceFull {
                requested_bytes: size,
                free_bytes,
            });
        }
        let buffer = allocator.create_buffer(size, SPARSE)?;
        let address = self.memory.addresses.insert(Span {
            size,
            // SAFETY: it is sparse.
            device_address: unsafe { buffer.device_address() },
            buffer: Some(buffer),
            backing: Backing::Sparse(BTreeMap::new()),
        })?;
        *reserved_bytes += size;
        Ok(address)
    }

    unsafe fn unreserve(&self, address: u64, size: u64) -> Result<(), Error> {
        self.settle()?;
        self.memory.addresses.remove(address)?;
        *lock(&self.reserved_bytes) -= size;
        Ok(())
    }

    fn create(&self, size: u64) -> Result<Chunk, Error> {
        self.check_size(size)?;
        let memory = &self.memory;
        let allocate = || memory.allocator.allocate(memory.memory_type, size, None);
        let allocation = memory.charged(size, allocate)?;
        let handle = allocation.memory.as_raw();
        lock(&self.chunks).insert(handle, allocation);
        Ok(Chunk::new(handle, size))
    }

    unsafe fn destroy(&self, chunk: Chunk) -> Result<(), Error> {
        self.settle()?;
        let allocation = lock(&self.chunks).remove(&chunk.handle);
        drop(allocation.ok_or(Error::StaleHandle)?);
        self.memory.refund(chunk.size);
        Ok(())
    }

    unsafe fn map(&self, address: u64, chunk: Chunk) -> Result<(), Error> {
        self.bind(address, &[chunk])
    }

    unsafe fn map_row(&self, address: u64, chunks: &[Chunk]) -> Result<usize, Error> {
        if chunks.is_empty() {
            return Err(Error::ZeroSize);
        }
        self.bind(address, chunks).map(|()| chunks.len())
    }

    unsafe fn unmap(&self, address: u64, chunk: Chunk) -> Result<(), Error> {
        let nothing = vk::DeviceMemory::null().as_raw();
        self.bind(address, &[Chunk::new(nothing, chunk.size)])
    }
}
