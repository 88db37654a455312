//! The traits that a source of memory implements.
//!
//! Only [`Backend`] is required, and only two of its methods. The others add
//! [`Pages`], [`Streams`], [`Copies`], [`Graphs`] and [`HostAccess`].
//!
//! Every method takes `&self`. One that fails changes nothing. A full device is
//! [`Error::DeviceFull`], [`Error::NeverFits`] or [`Error::OutOfHandles`]; anything else
//! that the driver refuses is [`Error::Backend`]. A backend never calls into the pool above it.

#![allow(
    unsafe_code,
    reason = "these traits carry the promises that make memory usable"
)]

mod access;
mod pages;
mod streams;
mod window;

pub use access::{Copies, HostAccess};
pub use pages::{Chunk, Pages};
pub use streams::{
    EventKind, Graphs, RawEvent, RawGraph, RawStream, StreamStatus, Streams, TaskFn,
};

pub use window::Window;

use crate::{Error, Mark, Progress, Request};
use core::ptr::NonNull;

/// A contiguous piece of a backend's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Region {
    /// The first byte's address.
    pub address: u64,
    /// Its length in bytes, and what the holder is charged.
    pub size: u64,
    /// The backend's own note, handed back to it on release.
    pub token: [u64; 2],
    /// The work that may still use it: see [`Capabilities::MARKS`].
    pub mark: Mark,
}

impl Region {
    /// An idle region with a zero token.
    pub const fn new(address: u64, size: u64) -> Self {
        Self {
            address,
            size,
            token: [0; 2],
            mark: Mark::IDLE,
        }
    }
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    struct Bits: u32 {
        const MARKS = 1;
        const RELEASE_WAITS = 2;
        const CHEAP_PAGES = 4;
    }
}

/// What a backend can do, beyond the traits that it offers. Join them with `|`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capabilities(Bits);

impl Capabilities {
    /// Nothing special.
    pub const NONE: Self = Self(Bits::empty());
    /// It takes back regions whose work is unfinished, and keeps them from other
    /// timelines; it may hand out a region marked with the request's timeline.
    /// Pools do this. Other backends give and get idle regions only.
    pub const MARKS: Self = Self(Bits::MARKS);
    /// Releasing a region may wait for all the device's work, as `cuMemFree` does.
    /// A heap then releases none in order to grow, while the device has room.
    pub const RELEASE_WAITS: Self = Self(Bits::RELEASE_WAITS);
    /// A call on pages costs next to nothing beside touching them, as on the host.
    /// A heap then takes them in small chunks, so that it can give more of them back.
    pub const CHEAP_PAGES: Self = Self(Bits::CHEAP_PAGES);

    /// Whether all of `other` are present.
    pub const fn contains(self, other: Self) -> bool {
        self.0.contains(other.0)
    }
}

impl core::ops::BitOr for Capabilities {
    type Output = Self;
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// A source of memory.
///
/// # Safety
/// A region that [`Backend::acquire`] returns is aligned as asked, is the
/// request's size rounded up to [`Backend::granule`] or more, doesn't wrap
/// around, and overlaps nothing else that is out. It stays usable, even if the
/// backend is moved, until it is released or the backend is dropped. The
/// optional traits describe the same memory, and each accessor gives the same
/// answer every time.
pub unsafe trait Backend {
    /// Gets a region. Any size and alignment must give a region or an error. An alignment above
    /// both 256 and the granule may be refused, with [`Error::BadAlignment`].
    fn acquire(&self, request: Request<'_>) -> Result<Region, Error>;

    /// As [`Backend::acquire`], for a backend with [`Capabilities::MARKS`] to
    /// learn from `progress` which of its memory is no longer in use.
    fn acquire_with(
        &self,
        request: Request<'_>,
        progress: &mut dyn Progress,
    ) -> Result<Region, Error> {
        let _ = progress;
        self.acquire(request)
    }

    /// Returns a region. On failure the caller still holds it.
    ///
    /// # Safety
    /// The region came from this backend's `acquire`, with only its mark
    /// changed, and is not used again. Its work has finished, or the backend has
    /// [`Capabilities::MARKS`] and the mark covers that work.
    unsafe fn release(&self, region: Region) -> Result<(), Error>;

    /// The size of the whole device, if that is known.
    fn capacity(&self) -> Option<u64> {
        None
    }

    /// The bytes that the device could give now, if that is known. Others may hold a part
    /// of it, and take more later. A pool asks only when it is about to grow.
    fn available_bytes(&self) -> Option<u64> {
        None
    }

    /// The power of two that `acquire` rounds sizes up to.
    fn granule(&self) -> u64 {
        1
    }

    /// What else it can do.
    fn capabilities(&self) -> Capabilities {
        Capabilities::NONE
    }

    /// Addresses that are reserved first and backed later.
    fn pages(&self) -> Option<&dyn Pages> {
        None
    }

    /// Queues of work. Without them, all work ends before its call returns.
    fn streams(&self) -> Option<&dyn Streams> {
        None
    }

    /// Fills and copies.
    fn copies(&self) -> Option<&dyn Copies> {
        None
    }

    /// Capture and replay of a stream's work.
    fn graphs(&self) -> Option<&dyn Graphs> {
        None
    }

    /// Loads and stores from the host.
    fn host_access(&self) -> Option<&dyn HostAccess> {
        None
    }

    /// Host memory that this device copies to and from without blocking: pinned
    /// memory, on CUDA. It has coherent [`HostAccess`], and is as thread-safe as `self`.
    fn host_memory(&self) -> Option<&dyn Backend> {
        None
    }
}

macro_rules! forward_backend {
    ($pointer:ty) => {
        // SAFETY: every call goes to one backend, which keeps the promises itself.
        unsafe impl<B: Backend + ?Sized> Backend for $pointer {
            fn acquire(&self, request: Request<'_>) -> Result<Region, Error> {
                (**self).acquire(request)
            }
            fn acquire_with(
                &self,
                request: Request<'_>,
                progress: &mut dyn Progress,
            ) -> Result<Region, Error> {
                (**self).acquire_with(request, progress)
            }
            unsafe fn release(&self, region: Region) -> Result<(), Error> {
                // SAFETY: the caller's promise is about this same backend.
                unsafe { (**self).release(region) }
            }
            fn capacity(&self) -> Option<u64> {
                (**self).capacity()
            }
            fn available_bytes(&self) -> Option<u64> {
                (**self).available_bytes()
            }
            fn granule(&self) -> u64 {
                (**self).granule()
            }
            fn capabilities(&self) -> Capabilities {
                (**self).capabilities()
            }
            fn pages(&self) -> Option<&dyn Pages> {
                (**self).pages()
            }
            fn streams(&self) -> Option<&dyn Streams> {
                (**self).streams()
            }
            fn copies(&self) -> Option<&dyn Copies> {
                (**self).copies()
            }
            fn graphs(&self) -> Option<&dyn Graphs> {
                (**self).graphs()
            }
            fn host_access(&self) -> Option<&dyn HostAccess> {
                (**self).host_access()
            }
            fn host_memory(&self) -> Option<&dyn Backend> {
                (**self).host_memory()
            }
        }
    };
}

/// A backend that its owner lends for one call at a time, and may move between calls.
pub(crate) struct Lent<B: ?Sized>(Option<NonNull<B>>);

// SAFETY: the pointer is used only by the thread that last set it from a reference.
unsafe impl<B: ?Sized> Send for Lent<B> {}

impl<B: ?Sized> Lent<B> {
    pub const UNSET: Self = Self(None);

    /// # Safety
    /// Until the next such call, `self` is used only on this thread, and while `backend` is borrowed.
    #[inline]
    pub unsafe fn point_at(&mut self, backend: &B) {
        self.0 = Some(NonNull::from(backend));
    }
}

impl<B: ?Sized> core::ops::Deref for Lent<B> {
    type Target = B;

    fn deref(&self) -> &B {
        // SAFETY: the caller of `point_at` promised that the reference is still borrowed.
        unsafe {
            self.0
                .expect("a backend is lent before it is used")
                .as_ref()
        }
    }
}

forward_backend!(Lent<B>);
forward_backend!(&B);
#[cfg(feature = "alloc")]
forward_backend!(alloc::boxed::Box<B>);
#[cfg(feature = "alloc")]
forward_backend!(alloc::sync::Arc<B>);
