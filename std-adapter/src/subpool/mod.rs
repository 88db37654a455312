//! Scratch stacks and size-class caches, on a device's memory and for any of its streams.

mod child;
mod parent;

pub(crate) use child::Lenders;

use crate::request::Flags;
use crate::uses::Uses;
use crate::view::Span;
use crate::{Device, Error, Limit, Request, Stream, View, ViewMut};
use child::{Child, Lender};
use std::fmt;
use std::sync::Arc;
use stowmem_core::{Block, Growing, Placement, SizeClasses, Stack, StackStats, TagStats};

/// Scratch memory that is handed out by moving a pointer: see [`Device::scratch_stack`].
#[derive(Clone)]
pub struct ScratchStack(Arc<Child<Stack<Growing>>>);

/// A cache of freed memory by size, newest first: see [`Device::class_pool`].
#[derive(Clone)]
pub struct ClassPool(Arc<Child<SizeClasses<Growing>>>);

impl Device {
    /// Makes a stack whose region is what `region` asks for. The region is taken at
    /// first use, and given back if it is empty when memory runs short.
    ///
    /// Pieces may be dropped in any order, and one's memory is reused once those above
    /// it have gone too. A piece that doesn't fit overflows to the device, with the
    /// region's tag and budget; with a region of 0 bytes they all do.
    ///
    /// # Errors
    /// A tag that is too long, or a budget outside the device's.
    pub fn scratch_stack<'r>(&self, region: impl Into<Request<'r>>) -> Result<ScratchStack, Error> {
        let region = region.into();
        Child::new(self, Stack::new(region.len()), region).map(ScratchStack)
    }

    /// Makes a cache that keeps up to `idle_limit` bytes of freed pieces, and gives them
    /// back when memory runs short. Its memory has the tag and budget of `like`.
    ///
    /// Sizes are rounded up to one of `per_doubling` steps between powers of two,
    /// or with `None` just to a multiple of 256.
    ///
    /// # Errors
    /// As [`Device::scratch_stack`], or [`Error::InvalidArgument`] unless
    /// `per_doubling` is a power of two.
    pub fn class_pool(
        &self,
        per_doubling: Option<u32>,
        idle_limit: impl Into<Limit>,
        like: Request<'_>,
    ) -> Result<ClassPool, Error> {
        if per_doubling.is_some_and(|classes| !classes.is_power_of_two()) {
            let why = "the classes per doubling must be a power of two";
            return Err(Error::InvalidArgument(why));
        }
        let classes = per_doubling.map_or(SizeClasses::exact(), SizeClasses::per_doubling);
        Child::new(self, classes.idle_limit(idle_limit.into()), like).map(ClassPool)
    }
}

impl ScratchStack {
    /// The bytes left, and the high-water marks of the stack and of its overflow.
    pub fn usage(&self) -> StackStats {
        self.0.look(|pool| pool.placement().stats())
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
            pub fn stats(&self) -> stowmem_core::Stats {
                self.0.look(|pool| pool.stats())
            }

            /// The figures of its pieces' tags, in order of name.
            pub fn tags(&self) -> Vec<TagStats> {
                self.0.look(|pool| pool.tags().collect())
            }

            /// The device whose memory it is.
            pub fn device(&self) -> &Device {
                &self.0.device
            }
        }

        /// Prints the accounts, and a line for each piece, live or free.
        impl fmt::Display for $pool {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0.look(|pool| format!("{pool:#}")))
            }
        }

        impl fmt::Debug for $pool {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                (f.debug_tuple(stringify!($pool)).field(&self.stats())).finish()
            }
        }
    };
}

pool_methods!(ScratchStack);
pool_methods!(ClassPool);

/// Memory of a [`ScratchStack`] or a [`ClassPool`], which it goes back to, in stream
/// order, when this is dropped. References to it convert to views, as a buffer's do.
pub struct Piece {
    uses: Uses,
    span: Span,
    /// `None` only during the drop.
    block: Option<Block>,
    lender: Arc<dyn Lender>,
}

impl Piece {
    fn of<P: Placement + 'static>(
        child: &Arc<Child<P>>,
        stream: &Stream,
        request: &Request<'_>,
    ) -> Result<Self, Error>
    where
        Child<P>: Lender,
    {
        if !stream.is_on_device_of(&child.device.0) {
            return Err(Error::ForeignHandle);
        }
        if request.budget.is_some() {
            let why = "a pool's memory is charged to the budget that it was made with";
            return Err(Error::InvalidArgument(why));
        }
        // A stream that is being captured is never on the fast path.
        if !stream.0.detours.get().is_empty() {
            stream.enter_uncaptured()?;
        }
        let block = child.alloc(stream, request)?;
        let mut piece = Self {
            uses: Uses::new(stream.clone()),
            span: Span {
                address: block.address(),
                len: request.len(),
            },
            block: Some(block),
            lender: child.clone(),
        };
        if request.flags.contains(Flags::ZEROED) {
            stream.fill(&mut piece, 0)?;
        }
        Ok(piece)
    }

    /// The device address of the first byte: a multiple of 256.
    pub fn address(&self) -> u64 {
        self.span.address
    }

    /// The bytes that were asked for.
    #[allow(clippy::len_without_is_empty, reason = "a piece is never empty")]
    pub fn len(&self) -> u64 {
        self.span.len
    }

    /// As [`Buffer::record_use`](crate::Buffer::record_use).
    pub fn record_use(&self, stream: &Stream) {
        self.uses.record(stream);
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        if let Some(block) = self.block.take() {
            self.lender.take_back(block, &mut self.uses);
        }
    }
}

impl fmt::Debug for Piece {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Piece({} bytes at {:#x})", self.len(), self.address())
    }
}

impl<'a> From<&'a Piece> for View<'a> {
    fn from(Piece { uses, span, .. }: &'a Piece) -> Self {
        Self { uses, span: *span }
    }
}

impl<'a> From<&'a mut Piece> for ViewMut<'a> {
    fn from(Piece { uses, span, .. }: &'a mut Piece) -> Self {
        Self { uses, span: *span }
    }
}
