//! Memory that the host can touch, as an allocator for Rust's collections.
//!
//! K1. Each live allocation is a buffer in `live`, under the pointer that was handed out.
//! K2. A collection may leave uninitialised bytes, such as padding, which a later
//!     buffer's slice would expose. So memory is zeroed before it goes back.

use crate::sys::{AddressMap, Mutex};
use crate::{Budget, Buffer, Device, Error, Request, Stream};
use allocator_api2::alloc::{AllocError, Allocator, Layout};
use std::ptr::NonNull;
use std::sync::Arc;
use stowmem_core::Name;

/// An [`Allocator`] on a host device, or on a GPU's pinned pool ([`Device::host_memory`]).
/// Clones can free each other's memory.
///
/// ```
/// use allocator_api2::vec::Vec;
/// use stowmem::{Budget, Device, HostAllocator, MIB, host::Host};
///
/// let query = Budget::new("query", MIB)?;
/// let allocator = HostAllocator::new(&Device::new(Host::new())?)?.budget(&query);
///
/// let mut rows = Vec::<u64, _>::new_in(allocator.clone());
/// rows.extend(0..1000);
/// assert!(rows.try_reserve(1_000_000).is_err());
/// assert!(allocator.last_refusal().unwrap().to_string().contains("query"));
/// # Ok::<(), stowmem::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct HostAllocator {
    shared: Arc<Shared>,
    budget: Option<Budget>,
    tag: Option<Name>,
}

struct Shared {
    stream: Stream,
    live: Mutex<AddressMap<Lent>>,
    last_refusal: Mutex<Option<Error>>,
}

/// A buffer whose bytes a collection has.
struct Lent {
    bytes: NonNull<[u8]>,
    _buffer: Buffer,
}

// SAFETY: the pointer is to the buffer's own memory, and a buffer may move between threads.
unsafe impl Send for Lent {}

impl Drop for Lent {
    fn drop(&mut self) {
        // SAFETY: the buffer is still alive, and the collection has given its bytes up (K2).
        unsafe { self.bytes.cast::<u8>().write_bytes(0, self.bytes.len()) };
    }
}

impl HostAllocator {
    /// An allocator on `device`, within its limit and its budget.
    ///
    /// # Errors
    /// [`Error::Unsupported`] unless the host can touch the device's memory.
    pub fn new(device: &Device) -> Result<Self, Error> {
        let stream = device.default_stream().clone();
        if !stream.has_coherent_memory() {
            return Err(Error::Unsupported("access from the host"));
        }
        Ok(Self {
            shared: Arc::new(Shared {
                stream,
                live: Mutex::default(),
                last_refusal: Mutex::default(),
            }),
            budget: None,
            tag: None,
        })
    }

    /// Charges each allocation, rounded up to 256 bytes, to `budget`.
    pub fn budget(mut self, budget: &Budget) -> Self {
        self.budget = Some(budget.clone());
        self
    }

    /// Counts each allocation under `tag`.
    ///
    /// # Errors
    /// [`Error::NameTooLong`].
    pub fn tag(mut self, tag: &str) -> Result<Self, Error> {
        self.tag = Some(Name::new(tag)?);
        Ok(self)
    }

    /// Why this allocator or a clone last failed, which an [`AllocError`] can't say.
    pub fn last_refusal(&self) -> Option<Error> {
        *self.shared.last_refusal.lock()
    }

    fn lend(&self, layout: Layout) -> Result<NonNull<[u8]>, Error> {
        let request = Request::new(layout.size() as u64).align(layout.align() as u64);
        let request = request.or_budget(self.budget.as_ref());
        let request = (self.tag.as_ref()).map_or(request, |tag| request.tag(tag.as_str()));
        let mut buffer = self.shared.stream.alloc(request)?;
        // This waits for the work of the memory's last tenant.
        let bytes = NonNull::from(buffer.as_mut_slice::<u8>()?);
        if !bytes.addr().get().is_multiple_of(layout.align()) {
            return Err(Error::Unsupported("that alignment in the host's view"));
        }
        let lent = Lent {
            bytes,
            _buffer: buffer,
        };
        (self.shared.live.lock()).insert(bytes.addr().get() as u64, lent);
        Ok(bytes)
    }
}

// SAFETY: by K1 memory stays valid until it is deallocated or the last clone is gone,
// and buffers never overlap or move.
unsafe impl Allocator for HostAllocator {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        if layout.size() == 0 {
            let aligned = NonNull::new(std::ptr::without_provenance_mut(layout.align()));
            return Ok(NonNull::slice_from_raw_parts(aligned.ok_or(AllocError)?, 0));
        }
        self.lend(layout).map_err(|error| {
            *self.shared.last_refusal.lock() = Some(error);
            AllocError
        })
    }

    unsafe fn deallocate(&self, pointer: NonNull<u8>, layout: Layout) {
        if layout.size() > 0 {
            let lent = (self.shared.live.lock()).remove(&(pointer.addr().get() as u64));
            // Zeroed and freed here, with the lock released.
            drop(lent);
        }
    }
}

debug_as!(
    HostAllocator,
    |it| "HostAllocator({:?}, {:?})",
    it.budget,
    it.tag
);
