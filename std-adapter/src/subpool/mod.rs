//! Scratch stacks and size-class caches, on a device's memory and for any of its streams.

mod child;
mod idle;
mod parent;
mod piece;

use crate::{Budget, Device, Error, Limit, Request, Stream};
use child::Child;
pub use piece::Piece;
use std::fmt;
use std::sync::Arc;
use stowmem_core::{Growing, PoolStats, SizeClasses, Stack, StackStats, TagStats};

/// Scratch memory that is handed out by moving a pointer. Clones are handles to the same stack.
#[derive(Clone)]
pub struct ScratchStack(Arc<Child<Stack<Growing>>>);

/// A cache of freed memory by size, newest first. It gives its idle memory back when the
/// device runs short. Clones are handles to the same pool.
///
/// ```
/// use stowmem::{ClassPool, Device, MIB, host::Host};
/// let device = Device::new(Host::new())?;
/// let pool = ClassPool::builder(&device).per_doubling(4).idle_limit(8 * MIB).build()?;
///
/// let address = pool.alloc(device.default_stream(), 5000)?.address();
/// assert_eq!(pool.alloc(device.default_stream(), 5100)?.address(), address);
/// # Ok::<(), stowmem::Error>(())
/// ```
#[derive(Clone)]
pub struct ClassPool(Arc<Child<SizeClasses<Growing>>>);

impl ScratchStack {
    /// Makes a stack whose region is what `region` asks for. The region is taken at
    /// first use, and given back if it is empty when memory runs short.
    ///
    /// Pieces may be dropped in any order, and one's memory is reused once those above
    /// it have gone too. A piece that doesn't fit overflows to the device, with the
    /// region's tag and budget; with a region of 0 bytes they all do.
    ///
    /// # Errors
    /// A tag that is too long, or a budget outside the device's.
    pub fn new<'r>(device: &Device, region: impl Into<Request<'r>>) -> Result<Self, Error> {
        let region = region.into();
        Child::new(device, Stack::new(region.len()), region).map(Self)
    }

    /// The bytes left, and the high-water marks of the stack and of its overflow.
    pub fn usage(&self) -> StackStats {
        self.0.look(|pool| pool.placement().stats())
    }
}

impl ClassPool {
    /// Starts on a pool that keeps every freed piece, with a class for each multiple of 256.
    pub fn builder(device: &Device) -> ClassPoolBuilder<'_> {
        ClassPoolBuilder {
            device,
            per_doubling: None,
            idle_limit: Limit::Unlimited,
            like: Request::default(),
        }
    }
}

/// The settings of a [`ClassPool`] that is yet to be built.
#[derive(Clone, Debug)]
#[must_use]
pub struct ClassPoolBuilder<'a> {
    device: &'a Device,
    per_doubling: Option<u32>,
    idle_limit: Limit,
    like: Request<'a>,
}

impl<'a> ClassPoolBuilder<'a> {
    /// Rounds sizes up to one of `classes` even steps between each power of two and the next.
    pub fn per_doubling(mut self, classes: u32) -> Self {
        self.per_doubling = Some(classes);
        self
    }

    /// Bounds the bytes of freed pieces that it keeps. It never refuses a request.
    pub fn idle_limit(mut self, limit: impl Into<Limit>) -> Self {
        self.idle_limit = limit.into();
        self
    }

    /// Counts the memory that it has from the device under `tag`.
    pub fn tag(mut self, tag: &'a str) -> Self {
        self.like = self.like.tag(tag);
        self
    }

    /// Charges that memory to `budget`, whether or not it is handed out.
    pub fn budget(mut self, budget: &'a Budget) -> Self {
        self.like = self.like.budget(budget);
        self
    }

    /// Makes the pool. It takes no memory until the first request.
    ///
    /// # Errors
    /// As [`ScratchStack::new`], or [`Error::InvalidArgument`] unless the classes per
    /// doubling are a power of two.
    pub fn build(self) -> Result<ClassPool, Error> {
        if self
            .per_doubling
            .is_some_and(|classes| !classes.is_power_of_two())
        {
            let why = "the classes per doubling must be a power of two";
            return Err(Error::InvalidArgument(why));
        }
        let classes = self
            .per_doubling
            .map_or(SizeClasses::exact(), SizeClasses::per_doubling);
        Child::new(self.device, classes.idle_limit(self.idle_limit), self.like).map(ClassPool)
    }
}

macro_rules! pool_methods {
    ($pool:ident) => {
        impl $pool {
            /// Gives a piece that work on `stream` can use at once. If another stream
            /// used the memory last, `stream` is made to wait for it.
            ///
            /// # Errors
            /// As [`Stream::alloc`]; [`Error::ZeroSize`]; [`Error::ForeignHandle`] for
            /// another device's stream; or [`Error::InvalidArgument`] if the request
            /// names a budget, since the pool's memory is charged already.
            pub fn alloc<'r>(
                &self,
                stream: &Stream,
                request: impl Into<Request<'r>>,
            ) -> Result<Piece, Error> {
                Piece::of(&self.0, stream, &request.into())
            }

            /// Gives its idle memory back to the device, and returns how many bytes that was.
            ///
            /// # Errors
            /// The backend's, from a wait for pieces that several streams used.
            pub fn trim(&self) -> Result<u64, Error> {
                self.0.trim(true)
            }

            /// Its accounts. The bytes held are those that it has from the device.
            pub fn stats(&self) -> PoolStats {
                self.0.look(|pool| pool.stats())
            }

            /// The figures of its pieces' tags, in order of name.
            pub fn tags(&self) -> Vec<TagStats> {
                self.0.look(|pool| pool.tags().collect())
            }

            /// The device whose memory it is.
            pub fn device(&self) -> Device {
                self.0.device.clone()
            }
        }

        /// Prints the accounts, and a line for each piece, live or free.
        impl fmt::Display for $pool {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0.look(|pool| format!("{pool:#}")))
            }
        }

        debug_as!($pool, |it| "{}({:?})", stringify!($pool), it.stats());
    };
}

pool_methods!(ScratchStack);
pool_methods!(ClassPool);
