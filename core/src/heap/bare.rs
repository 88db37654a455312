//! The heap's arithmetic alone, over addresses that the caller names.

use super::layout::{Layout, Tenant};
use super::node::{Id, Word, Zone};
use super::search::{Effort, Want};
use crate::storage::Table;
use crate::{Block, BlockInfo, Corruption, Error, Mark, Rejected, Request, Storage, Timeline};
use core::ops::Range;

/// A heap over plain numbers: offsets into a buffer, or addresses in a window.
/// It has no backend, timelines, tags or statistics, and is the fastest form.
///
/// ```
/// use stowmem_core::{BareHeap, Fixed};
///
/// let mut heap = BareHeap::<Fixed<64>>::new();
/// heap.add_range(0, 1 << 20)?;
/// let block = heap.alloc(1000)?;
/// assert_eq!((block.address(), block.size()), (0, 1024));
/// heap.free(block)?;
/// # Ok::<(), stowmem_core::Error>(())
/// ```
pub struct BareHeap<S: Storage> {
    layout: Layout<S>,
    sentinels: S::Regions<Id>,
}

impl<S: Storage> BareHeap<S> {
    /// An empty heap whose sizes and addresses are multiples of 256.
    pub const fn new() -> Self {
        Self {
            layout: Layout::new(),
            sentinels: Table::EMPTY,
        }
    }

    /// An empty heap whose sizes and addresses are multiples of `granule`.
    /// [`BareHeap::add_range`] refuses one that is not a power of two, up to 1 GiB.
    pub const fn with_granule(granule: u64) -> Self {
        let mut heap = Self::new();
        heap.layout.set_granule(granule);
        heap
    }

    /// Adds the whole granules in `size` bytes at `address`. No block spans two ranges.
    ///
    /// # Errors
    /// The range must hold a granule, end below 2⁶⁴ and overlap no other.
    pub fn add_range(&mut self, address: u64, size: u64) -> Result<(), Error> {
        self.layout.open(Timeline::DEFAULT)?;
        let granule = self.layout.granule();
        let end = address.checked_add(size).ok_or(Error::SizeOverflow {
            requested_bytes: size,
        })? & !(granule - 1);
        let start = address
            .checked_next_multiple_of(granule)
            .filter(|&start| start < end);
        let start = start.ok_or(Error::InvalidArgument(
            "the range is too small to hold one block",
        ))?;
        let mut ranges = self
            .sentinels
            .iter()
            .map(|&sentinel| self.layout.node(sentinel));
        if ranges.any(|range| start < range.end() && range.address < end) {
            return Err(Error::InvalidArgument(
                "the range overlaps one that the heap has",
            ));
        }
        self.layout.secure_nodes(2)?;
        self.sentinels.ensure_room(1, "ranges")?;
        let sentinel =
            self.layout
                .add_range(start, end - start, Word::free(Zone::Main, Mark::IDLE));
        self.sentinels.insert_at(self.sentinels.len(), sentinel);
        Ok(())
    }

    /// Places a block. Long-lived ones are packed from the top.
    ///
    /// # Errors
    /// A bad request, full bookkeeping, or no hole that could hold the block.
    #[inline]
    pub fn alloc<'a>(&mut self, request: impl Into<Request<'a>>) -> Result<Block, Error> {
        let request = request.into();
        let size = request.rounded_size(self.layout.granule())?;
        let tenant = Tenant {
            requested_bytes: request.size(),
            tag: 0,
        };
        if request.alignment() <= self.layout.granule()
            && !request.is_long_lived()
            && let Some(block) = self
                .layout
                .take(Zone::Main, Timeline::DEFAULT, size, tenant)
        {
            return Ok(block);
        }
        Ok(self
            .alloc_slowly(
                size,
                request.alignment(),
                request.is_long_lived(),
                request.size(),
            )?
            .rebuilt())
    }

    #[cold]
    #[inline(never)]
    fn alloc_slowly(
        &mut self,
        size: u64,
        align: u64,
        long_lived: bool,
        requested_bytes: u64,
    ) -> Result<Block, Error> {
        let want = self.want(size, align, requested_bytes);
        let capacity_bytes = self
            .sentinels
            .iter()
            .map(|&sentinel| self.layout.node(sentinel).size)
            .max()
            .unwrap_or(0);
        if size > capacity_bytes {
            return Err(Error::NeverFits {
                requested_bytes,
                capacity_bytes,
            });
        }
        self.layout.restock();
        let place = if long_lived {
            self.highest_place(&want)
        } else {
            let search = |effort| self.layout.search(&want, effort, &mut ()).ready;
            search(Effort::Brief)
                .or_else(|| search(Effort::Thorough))
                .map(|window| (window.first, window.start))
        };
        let (first, start) = place.ok_or_else(|| self.layout.shortage(&want, 0))?;
        self.layout.claim(first, start, &want, &mut ())
    }

    fn want(&self, size: u64, align: u64, requested_bytes: u64) -> Want {
        let (align, tenant) = (
            align.max(self.layout.granule()),
            Tenant {
                requested_bytes,
                tag: 0,
            },
        );
        Want {
            size,
            align,
            zone: Zone::Main,
            timeline: Timeline::DEFAULT,
            tenant,
            page_size: 1,
        }
    }

    fn highest_place(&self, want: &Want) -> Option<(Id, u64)> {
        let places = self.layout.vacant(want.size).filter_map(|id| {
            let hole = self.layout.node(id);
            let start = hole.end().checked_sub(want.size)? & !(want.align - 1);
            (start >= hole.address).then_some((id, start))
        });
        places.max_by_key(|&(_, start)| start)
    }

    /// Frees a block. This never needs bookkeeping.
    ///
    /// # Errors
    /// Another heap's block is handed back.
    #[inline]
    pub fn free(&mut self, block: Block) -> Result<(), Rejected<Block>> {
        match self.layout.put(&block, Mark::IDLE) {
            Ok(_) => Ok(()),
            Err(error) => Err(Rejected::new(block, error)),
        }
    }

    /// Grows or shrinks a block where it is.
    ///
    /// # Errors
    /// To grow, enough bytes after it must be free.
    pub fn resize(&mut self, block: &mut Block, size: u64) -> Result<(), Error> {
        let want = self.want(
            Request::new(size).rounded_size(self.layout.granule())?,
            1,
            size,
        );
        self.layout.growth(block, &want, &mut ())?;
        self.layout.resize(block, &want, Mark::IDLE, &mut ())
    }

    /// Frees a block but for the given ranges of it, which `kept` gets as blocks.
    ///
    /// # Errors
    /// The ranges are offsets that start at multiples of the granule, rise, and
    /// neither overlap nor are empty. On an error the block is handed back whole.
    pub fn keep(
        &mut self,
        block: Block,
        ranges: &[Range<u64>],
        mut kept: impl FnMut(Block),
    ) -> Result<(), Rejected<Block>> {
        let outcome = self.layout.keep(
            &block,
            ranges.iter().cloned(),
            Mark::IDLE,
            &mut |piece, _| kept(piece),
        );
        outcome
            .map(|_| ())
            .map_err(|error| Rejected::new(block, error))
    }

    /// Visits every block, live or free.
    pub fn walk(&self, mut visit: impl FnMut(BlockInfo)) {
        self.sentinels
            .iter()
            .for_each(|&sentinel| self.layout.walk(sentinel, &mut |block, _| visit(block)));
    }

    /// Checks every invariant, in time linear in the number of blocks.
    ///
    /// # Errors
    /// The first that is broken.
    pub fn check(&self) -> Result<(), Corruption> {
        self.layout.check(self.sentinels.iter().copied())
    }

    /// The bytes that the bookkeeping occupies.
    pub fn bookkeeping_bytes(&self) -> usize {
        self.layout.bookkeeping_bytes() + self.sentinels.bytes()
    }
}

impl<S: Storage> Default for BareHeap<S> {
    fn default() -> Self {
        Self::new()
    }
}

impl<S: Storage> core::fmt::Debug for BareHeap<S> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("BareHeap")
            .field("ranges", &self.sentinels.len())
            .finish_non_exhaustive()
    }
}
