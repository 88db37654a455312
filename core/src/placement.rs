//! The seam between a placement and the pool that feeds it.

use crate::block::TagId;
use crate::supply::Supply;
use crate::{Block, BlockInfo, Corruption, Error, Mark, Progress, Request};

/// A way of placing blocks that a pool can join to a backend.
///
/// It is sealed. What it inherits is for this crate alone, and may change in any release.
pub trait Placement: Place {}

/// What a pool needs of a placement. Not nameable outside the crate, which
/// seals [`Placement`].
pub trait Place {
    /// Where the pool keeps its tags.
    type Storage: crate::Storage;

    /// Checks a request, and gives the size of the block that would serve it.
    fn size_for(&self, request: &Request<'_>) -> Result<u64, Error>;

    /// A power of two that every block's size is a multiple of.
    fn least_size(&self) -> u64 {
        self.size_for(&Request::new(1))
            .ok()
            .filter(|size| size.is_power_of_two())
            .unwrap_or(1)
    }

    /// The size of memory that it has from elsewhere than its supply.
    fn borrowed_bytes(&self) -> u64 {
        0
    }

    /// The fast path: serves a checked request of `size` bytes from memory that
    /// its timeline can use at once, or gives up.
    fn take(&mut self, request: &Request<'_>, size: u64, tag: TagId) -> Option<Block>;

    /// Tries everything else, short of blocking.
    fn take_slowly(
        &mut self,
        request: &Request<'_>,
        size: u64,
        tag: TagId,
        supply: &mut dyn Supply,
        progress: &mut dyn Progress,
    ) -> Result<Block, Error>;

    /// The fast path of [`Place::put`], for a block that needs no supply. On `None` nothing has changed.
    fn put_fast(&mut self, block: &Block, mark: Mark) -> Option<Freed>;

    /// Takes a block back, once the caller has given up its handle for good if
    /// this succeeds. Fails only for a stale or foreign block.
    fn put(&mut self, block: &Block, mark: Mark, supply: &mut dyn Supply) -> Result<Freed, Error>;

    /// Gives idle memory back until the pool holds at most `target_bytes`, or none is left.
    fn trim(
        &mut self,
        target_bytes: u64,
        supply: &mut dyn Supply,
        progress: &mut dyn Progress,
    ) -> Result<(), Error>;

    /// Gives all memory back, live or not. The pool is being dropped.
    fn release_all(&mut self, supply: &mut dyn Supply);

    /// Visits every block, with its tag's index in place of the tag.
    fn walk_blocks(&self, visit: &mut dyn FnMut(BlockInfo, TagId));

    /// Checks every invariant, and gives the bytes held from the supply.
    fn check_held(&self) -> Result<u64, Corruption>;

    /// The bytes that the bookkeeping occupies.
    fn bookkeeping_bytes(&self) -> usize;
}

/// What the accounts need to know of a block that came back.
#[derive(Clone, Copy, Debug)]
pub struct Freed {
    pub requested_bytes: u64,
    pub tag: TagId,
}
