//! Memory for the user's own images and buffers.
//!
//! R1. A resource shares a region only if that is safe for it: the driver doesn't ask for dedicated
//!     memory, the region's type suits it, and the region is not sparse.
//! R2. Otherwise its request carries a note, which is a key to its needs. No key is used twice.

use crate::memory_types::choose;
use crate::{Use, Vulkan, lock};
use ash::vk;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use stowmem_core::{Backend, Error, Request};

/// What one resource's own memory must be.
#[derive(Clone, Copy)]
pub(crate) struct OwnMemory {
    pub size: u64,
    pub memory_type: u32,
    /// If the driver asks for dedicated memory, one of these is not null.
    pub dedicated_to: Option<(vk::Image, vk::Buffer)>,
}

/// R2.
#[derive(Default)]
pub(crate) struct Notes(Mutex<BTreeMap<u32, OwnMemory>>);

impl Notes {
    /// Calls `allocate` while the resource is sure to be alive.
    pub fn with<T>(
        &self,
        note: u32,
        allocate: impl FnOnce(OwnMemory) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let notes = lock(&self.0);
        let unknown = Error::InvalidArgument("the note is not from this memory's live `Needs`");
        allocate(*notes.get(&note).ok_or(unknown)?)
    }
}

/// What an image or a buffer of yours needs of memory. Allocate [`Needs::request`], and bind
/// the resource at the `memory` and `memory_offset` that [`Vulkan::locate`] gives for that.
///
/// Don't fill, copy or spill that memory through stowmem, and destroy the resource when you free it.
#[derive(Debug)]
pub struct Needs {
    vulkan: Vulkan,
    request: Request<'static>,
}

impl Needs {
    /// The request, for a heap on this backend. It is good for as long as `self` lives.
    pub fn request(&self) -> Request<'static> {
        self.request
    }
}

impl Drop for Needs {
    fn drop(&mut self) {
        if let Some(note) = self.request.noted() {
            lock(&self.vulkan.memory().notes.0).remove(&note);
        }
    }
}

impl Vulkan {
    /// What an image needs, so that it has dedicated memory if the driver asks for that, and shares no
    /// page of `bufferImageGranularity` with a neighbour.
    ///
    /// # Safety
    /// The image is this device's, is neither sparse nor disjoint, and outlives the result.
    ///
    /// # Errors
    /// [`Error::Unsupported`] unless this is memory of [`Use::Device`], and an ordinary type can hold it.
    pub unsafe fn needs_of_image(&self, image: vk::Image) -> Result<Needs, Error> {
        let info = vk::ImageMemoryRequirementsInfo2::default().image(image);
        // SAFETY: the caller's promise.
        let ask = |out: &mut vk::MemoryRequirements2<'_>| unsafe {
            (self.handles().device).get_image_memory_requirements2(&info, out)
        };
        self.needs((image, vk::Buffer::null()), ask)
    }

    /// As [`Vulkan::needs_of_image`], for a buffer.
    ///
    /// # Safety
    /// The buffer is this device's, is not sparse, and outlives the result.
    ///
    /// # Errors
    /// As [`Vulkan::needs_of_image`].
    pub unsafe fn needs_of_buffer(&self, buffer: vk::Buffer) -> Result<Needs, Error> {
        let info = vk::BufferMemoryRequirementsInfo2::default().buffer(buffer);
        // SAFETY: the caller's promise.
        let ask = |out: &mut vk::MemoryRequirements2<'_>| unsafe {
            (self.handles().device).get_buffer_memory_requirements2(&info, out)
        };
        self.needs((vk::Image::null(), buffer), ask)
    }

    fn needs(
        &self,
        resource: (vk::Image, vk::Buffer),
        ask: impl FnOnce(&mut vk::MemoryRequirements2<'_>),
    ) -> Result<Needs, Error> {
        // Dedicated memory is shorter than its region, so the host must not be given that.
        if self.purpose != Use::Device {
            return Err(Error::Unsupported(
                "resources of your own in the host's memory",
            ));
        }
        let mut dedication = vk::MemoryDedicatedRequirements::default();
        let mut answer = vk::MemoryRequirements2::default().push_next(&mut dedication);
        ask(&mut answer);
        let vk::MemoryRequirements {
            size,
            alignment,
            memory_type_bits,
        } = answer.memory_requirements;
        // A driver that requires it prefers it too.
        let is_dedicated = dedication.prefers_dedicated_allocation == vk::TRUE;
        let (memory, context) = (self.memory(), &self.device.context);
        let suits_type = memory_type_bits >> memory.memory_type & 1 == 1;
        let vulkan = self.clone();
        if suits_type && !is_dedicated && self.pages().is_none() {
            let is_image = resource.0 != vk::Image::null();
            let page = if is_image {
                context.limits.buffer_image_granularity
            } else {
                1
            };
            let request = Request::new(size.next_multiple_of(page)).align(alignment.max(page));
            return Ok(Needs { vulkan, request });
        }
        let memory_type = choose(&context.memory, memory_type_bits, Use::Device);
        let own = OwnMemory {
            size,
            memory_type: memory_type
                .ok_or(Error::Unsupported("a memory type for that resource"))?,
            dedicated_to: is_dedicated.then_some(resource),
        };
        // Relaxed: it orders nothing.
        static LAST_NOTE: AtomicU32 = AtomicU32::new(0);
        let last =
            LAST_NOTE.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |it| it.checked_add(1));
        let note = last.map_err(|_| Error::BookkeepingFull { what: "notes" })? + 1;
        lock(&memory.notes.0).insert(note, own);
        Ok(Needs {
            vulkan,
            request: Request::new(size).note(note),
        })
    }
}
