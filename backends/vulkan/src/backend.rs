//! The backend that users hold, and their way to its handles.

use crate::allocation::Allocator;
use crate::context::Context;
use crate::copies::Scratch;
use crate::memory::{GRANULE, Memory};
use crate::memory_types::coherent;
use crate::pages::SparsePages;
use crate::stream::Work;
use crate::streams::Scheduler;
use crate::timeline::Timeline;
use crate::{Handles, Place, Use, VulkanBuilder};
use ash::vk;
use std::fmt;
use std::sync::{Arc, Mutex};
use stowmem_core::backend::{Copies, HostAccess, Pages, RawStream, Region, Streams};
use stowmem_core::{Backend, Error, Request};

/// A Vulkan device's memory of one [`Use`], as a [`Backend`]. Clones are cheap, and are the same backend.
///
/// Dropping the last handle to the device waits for all its work, and frees all its memory.
#[derive(Clone)]
pub struct Vulkan {
    pub(crate) device: Arc<Device>,
    pub(crate) purpose: Use,
}

pub(crate) struct Device {
    /// First, so that its drop has waited for all work before any memory goes.
    pub scheduler: Scheduler,
    pages: Option<SparsePages>,
    local: Arc<Memory>,
    upload: Memory,
    download: Memory,
    pub staging: Memory,
    pub scratch: Mutex<Scratch>,
    pub context: Arc<Context>,
}

impl Vulkan {
    /// Opens a device with the default settings. Number 0 is the most capable kind that there is.
    ///
    /// # Errors
    /// An [`Error::Backend`] of kind `Unavailable` if there is no loader, no driver or no such device.
    pub fn open(index: usize) -> Result<Self, Error> {
        Self::builder().open(index)
    }

    /// Starts to open or join a device with other settings.
    pub fn builder() -> VulkanBuilder {
        VulkanBuilder::default()
    }

    pub(crate) fn new(context: Context, settings: &VulkanBuilder) -> Result<Self, Error> {
        let context = Arc::new(context);
        let (allocator, addresses) = (Allocator::new(&context, settings), Arc::default());
        // All buffers of one usage allow the same types.
        let probe = allocator.create_buffer(GRANULE, vk::BufferCreateFlags::empty())?;
        let allowed = probe.requirements().memory_type_bits;
        let memory = |allowed, purpose, capacity| {
            Memory::new(&allocator, &addresses, allowed, purpose, capacity)
        };
        let local = Arc::new(memory(allowed, Use::Device, settings.capacity)?);
        let coherent = coherent(&context.memory, allowed);
        // A flush covers whole atoms, which must not reach into a neighbouring block.
        let limits = &context.limits;
        let atoms_tile_blocks =
            limits.non_coherent_atom_size <= limits.min_memory_map_alignment as u64;
        let readable = if atoms_tile_blocks { allowed } else { coherent };
        let binds = Timeline::new(&context)?;
        let device = Device {
            scheduler: Scheduler::new(&binds)?,
            pages: SparsePages::new(&local, &binds, settings)?,
            local,
            upload: memory(allowed, Use::Upload, None)?,
            download: memory(readable, Use::Download, None)?,
            staging: memory(coherent, Use::Download, None)?,
            scratch: Mutex::default(),
            context,
        };
        Ok(Self {
            device: Arc::new(device),
            purpose: Use::Device,
        })
    }

    /// The same device's memory for another use, as a backend of its own. The two share their
    /// streams and events, and copy to and from each other.
    #[must_use]
    pub fn for_use(&self, purpose: Use) -> Self {
        Self {
            device: self.device.clone(),
            purpose,
        }
    }

    pub(crate) fn memory(&self) -> &Memory {
        match self.purpose {
            Use::Device => &self.device.local,
            Use::Upload => &self.device.upload,
            Use::Download => &self.device.download,
        }
    }

    /// The device's product name.
    pub fn name(&self) -> &str {
        &self.device.context.name
    }

    /// The index of the memory type that was chosen for its use.
    pub fn memory_type(&self) -> u32 {
        self.memory().memory_type
    }

    /// The instance, device and queues. Destroy what you make from them before the backend goes.
    pub fn handles(&self) -> &Handles {
        &self.device.context.handles
    }

    /// Where an address lies, in memory of any use or in `host_memory`.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] unless this device has memory behind it.
    pub fn locate(&self, address: u64) -> Result<Place, Error> {
        self.device.local.addresses.locate(address)
    }

    /// Queues the commands that `record` records. They run after the stream's earlier work and see
    /// its writes, and its later work and the host see theirs, with no barrier from you.
    ///
    /// # Safety
    /// The commands are valid on the backend's queues, and all that they use outlives them.
    /// `record` leaves the buffer recording, and queues nothing on this stream.
    ///
    /// # Errors
    /// The driver's. Then nothing is queued.
    pub unsafe fn record(
        &self,
        stream: RawStream,
        record: impl FnOnce(vk::CommandBuffer),
    ) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.device.scheduler.stream(stream)?.record(record) }.map(drop)
    }

    /// A timeline semaphore and the value that it has once the stream's work so far has ended, for
    /// a submission of your own to wait for. The semaphore lives as long as the stream.
    ///
    /// While a host task holds the stream back, this blocks until that work has ended: on a queue,
    /// your wait would keep the rest of it from ever running.
    ///
    /// # Errors
    /// The driver's.
    pub fn signal(&self, stream: RawStream) -> Result<(vk::Semaphore, u64), Error> {
        let end = self.device.scheduler.stream(stream)?.push(Work::Nothing)?;
        end.wait_if_held_back()?;
        Ok((end.timeline.semaphore, end.value))
    }

    /// Makes the stream's later work wait for a value of a timeline semaphore of yours.
    ///
    /// # Safety
    /// The semaphore is this device's and outlives the wait, and what signals it is already submitted.
    ///
    /// # Errors
    /// The driver's.
    pub unsafe fn wait(
        &self,
        stream: RawStream,
        semaphore: vk::Semaphore,
        value: u64,
    ) -> Result<(), Error> {
        let stream = self.device.scheduler.stream(stream)?;
        stream.push(Work::ForeignWait(semaphore, value)).map(drop)
    }

    /// Runs `call` while the backend keeps off its queues, so that you can submit or present on
    /// them. Until it returns, it must not use the backend or anything that is built on it.
    pub fn with_queues<T>(&self, call: impl FnOnce(&[vk::Queue]) -> T) -> T {
        let _queues = self.device.context.lock_queues();
        call(&self.handles().queues)
    }
}

impl fmt::Debug for Vulkan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Vulkan")
            .field("name", &self.name())
            .field("use", &self.purpose)
            .field("memory_type", &self.memory_type())
            .field("pages", &self.pages().is_some())
            .finish_non_exhaustive()
    }
}

// SAFETY: its `Memory` keeps the promises, and all the traits share one table of addresses.
unsafe impl Backend for Vulkan {
    fn acquire(&self, request: Request<'_>) -> Result<Region, Error> {
        self.memory().acquire(request)
    }

    unsafe fn release(&self, region: Region) -> Result<(), Error> {
        // SAFETY: the region came from there, and the caller's promise holds for it.
        unsafe { self.memory().release(region) }
    }

    fn capacity(&self) -> Option<u64> {
        self.memory().capacity()
    }

    fn available_bytes(&self) -> Option<u64> {
        self.memory().available_bytes()
    }

    fn granule(&self) -> u64 {
        GRANULE
    }

    fn pages(&self) -> Option<&dyn Pages> {
        let pages = self.device.pages.as_ref()?;
        (self.purpose == Use::Device).then_some(pages)
    }

    fn streams(&self) -> Option<&dyn Streams> {
        Some(&self.device.scheduler)
    }

    fn copies(&self) -> Option<&dyn Copies> {
        Some(&*self.device)
    }

    fn host_access(&self) -> Option<&dyn HostAccess> {
        self.memory().host_access()
    }

    fn host_memory(&self) -> Option<&dyn Backend> {
        Some(&self.device.staging)
    }
}
