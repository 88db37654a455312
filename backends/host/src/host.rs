//! The host device and its settings.

use crate::memory::Memory;
use crate::os;
use crate::streams::Scheduler;
use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;
use stowmem_core::backend::{Capabilities, Copies, Graphs, HostAccess, Pages, Region, Streams};
use stowmem_core::{Backend, Error, MIB, Request};

/// Settings for a [`Host`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct HostBuilder {
    capacity: Option<u64>,
    page_size: u64,
    pages: bool,
    huge_pages: bool,
}

impl HostBuilder {
    /// The most that it gives out. By default it has no limit, and gives out
    /// more than the machine has: memory is committed only when it is touched.
    pub const fn capacity(mut self, bytes: u64) -> Self {
        self.capacity = Some(bytes);
        self
    }

    /// The smallest chunk: a power of two, no less than the system's page, and 2 MiB by default.
    pub const fn page_size(mut self, bytes: u64) -> Self {
        self.page_size = bytes;
        self
    }

    /// Whether it offers `Pages`. It does by default, but only on Linux.
    pub const fn pages(mut self, offered: bool) -> Self {
        self.pages = offered;
        self
    }

    /// Whether to ask for transparent huge pages. They make memory faster to
    /// fill, but touching one byte may commit 2 MiB. It doesn't by default.
    pub const fn huge_pages(mut self, wanted: bool) -> Self {
        self.huge_pages = wanted;
        self
    }

    /// Makes the device.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] for a bad page size.
    pub fn build(self) -> Result<Host, Error> {
        if !self.page_size.is_power_of_two() || self.page_size < os::page_size() {
            return Err(Error::InvalidArgument(
                "the page size must be a power of two, and no less than the system's",
            ));
        }
        Ok(Host::with(self))
    }
}

/// Worker threads share these, so that no memory goes from under queued work.
pub(crate) struct Memories {
    device: Memory,
    staging: Memory,
}

/// The host as a device. Clones are handles to the same one.
///
/// Dropping the last handle waits for all queued work, and frees all the memory.
#[derive(Clone)]
pub struct Host {
    settings: HostBuilder,
    scheduler: Arc<Scheduler>,
    memories: Arc<Memories>,
}

impl Host {
    /// A device with the default settings of [`HostBuilder`].
    pub fn new() -> Self {
        Self::with(Self::builder())
    }

    /// Starts from the default settings.
    pub const fn builder() -> HostBuilder {
        HostBuilder {
            capacity: None,
            page_size: 2 * MIB,
            pages: true,
            huge_pages: false,
        }
    }

    fn with(settings: HostBuilder) -> Self {
        let memory = |capacity| Memory::new(capacity, settings.page_size, settings.huge_pages);
        let memories = Arc::new(Memories {
            device: memory(settings.capacity),
            staging: memory(None),
        });
        Self {
            settings,
            scheduler: Arc::new(Scheduler::new(memories.clone())),
            memories,
        }
    }

    /// The bytes in regions and chunks now, touched or not. Its `host_memory` is not counted.
    pub fn held_bytes(&self) -> u64 {
        self.memories.device.held_bytes()
    }

    /// The most that [`Host::held_bytes`] has been.
    pub fn peak_held_bytes(&self) -> u64 {
        self.memories.device.peak_bytes()
    }
}

impl Default for Host {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Host").field(&self.settings).finish()
    }
}

// SAFETY: the device's `Memory` keeps the promises, and the scheduler works on plain addresses.
unsafe impl Backend for Host {
    fn acquire(&self, request: Request<'_>) -> Result<Region, Error> {
        self.memories.device.acquire(request)
    }

    unsafe fn release(&self, region: Region) -> Result<(), Error> {
        // SAFETY: the region came from there, and the caller's promise holds for it.
        unsafe { self.memories.device.release(region) }
    }

    fn capacity(&self) -> Option<u64> {
        self.settings.capacity
    }

    fn granule(&self) -> u64 {
        os::page_size()
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::CHEAP_PAGES
    }

    fn pages(&self) -> Option<&dyn Pages> {
        (self.settings.pages && os::CAN_DECOMMIT).then_some(&self.memories.device)
    }

    fn streams(&self) -> Option<&dyn Streams> {
        Some(&*self.scheduler)
    }

    fn copies(&self) -> Option<&dyn Copies> {
        Some(&*self.scheduler)
    }

    fn graphs(&self) -> Option<&dyn Graphs> {
        Some(&*self.scheduler)
    }

    fn host_access(&self) -> Option<&dyn HostAccess> {
        Some(self)
    }

    fn host_memory(&self) -> Option<&dyn Backend> {
        Some(&self.memories.staging)
    }
}

// SAFETY: the device's `Memory` keeps the promise.
unsafe impl HostAccess for Host {
    fn pointer(&self, address: u64) -> NonNull<u8> {
        self.memories.device.pointer(address)
    }
}
