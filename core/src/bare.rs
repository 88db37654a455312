//! A placement with no budgets, tags or accounts of what it hands out.

use crate::backend::Window;
use crate::pool::{Source, dismantle};
use crate::{Backend, Block, BlockInfo, Corruption, Error, Mark, Placement, Rejected, Request};

/// A [`Placement`] on its own: what the benchmark and the tests of placements
/// run. It has no timelines, budgets, tags or statistics; [`Pool`](crate::Pool) adds those.
///
/// ```
/// use stowmem_core::backend::Window;
/// use stowmem_core::{Buddy, Fixed, internal::Bare};
///
/// let mut buddy = Bare::new(Buddy::<Fixed<64>>::new(), Window::new(0, 1 << 20));
/// let block = buddy.alloc(3000)?;
/// assert_eq!((block.address(), block.size()), (0, 4096));
/// buddy.free(block)?;
/// # Ok::<(), stowmem_core::Error>(())
/// ```
pub struct Bare<P: Placement, B: Backend = Window> {
    placement: P,
    source: Source<B, ()>,
}

impl<P: Placement, B: Backend> Bare<P, B> {
    /// Places blocks in the memory of `backend`, which gets it all back when this is dropped.
    pub const fn new(placement: P, backend: B) -> Self {
        Self {
            placement,
            source: Source::new(backend, ()),
        }
    }

    /// The placement, for figures of its own.
    pub fn placement(&self) -> &P {
        &self.placement
    }

    /// Places a block.
    ///
    /// # Errors
    /// Says what is wrong with the request, or what there is too little of.
    #[inline(always)]
    pub fn alloc<'r>(&mut self, request: impl Into<Request<'r>>) -> Result<Block, Error> {
        let request = request.into();
        let size = self.placement.size_for(&request)?;
        match self.placement.take(&request, size, 0) {
            Some(block) => Ok(block),
            None => Ok(self
                .alloc_slowly(request.size(), request.alignment(), size)?
                .rebuilt()),
        }
    }

    #[cold]
    #[inline(never)]
    fn alloc_slowly(
        &mut self,
        requested_bytes: u64,
        align: u64,
        size: u64,
    ) -> Result<Block, Error> {
        self.placement.take_slowly(
            &Request::new(requested_bytes).align(align),
            size,
            0,
            &mut self.source,
            &mut (),
        )
    }

    /// Frees a block. This never needs bookkeeping.
    ///
    /// # Errors
    /// [`Error::StaleHandle`] or [`Error::ForeignHandle`], with the block.
    #[inline(always)]
    pub fn free(&mut self, block: Block) -> Result<(), Rejected<Block>> {
        match self.placement.put_fast(&block, Mark::IDLE) {
            Some(_) => Ok(()),
            None => self.free_slowly(block.rebuilt()),
        }
    }

    #[cold]
    #[inline(never)]
    fn free_slowly(&mut self, block: Block) -> Result<(), Rejected<Block>> {
        match self.placement.put(&block, Mark::IDLE, &mut self.source) {
            Ok(_) => Ok(()),
            Err(error) => Err(Rejected::new(block, error)),
        }
    }

    /// Visits every block, live or free.
    pub fn walk(&self, mut visit: impl FnMut(BlockInfo)) {
        self.placement.walk_blocks(&mut |block, _| visit(block));
    }

    /// Checks every invariant, in time that grows with the number of blocks.
    ///
    /// # Errors
    /// The first that is broken.
    pub fn check(&self) -> Result<(), Corruption> {
        self.placement.check_held().map(drop)
    }

    /// The host bytes that the tables of blocks and regions occupy.
    pub fn bookkeeping_bytes(&self) -> usize {
        self.placement.bookkeeping_bytes()
    }
}

impl<P: Placement, B: Backend> Drop for Bare<P, B> {
    fn drop(&mut self) {
        dismantle(&mut self.placement, &mut self.source);
    }
}
