//! The handle to allocated memory, and what a walk says of each block.

use crate::owner::Owner;
use crate::{Error, Mark, Name};
use core::fmt;

/// Allocated memory. It can't be copied, and is given back once.
#[derive(Debug, PartialEq, Eq)]
#[must_use = "a dropped block stays allocated"]
pub struct Block {
    pub(crate) address: u64,
    pub(crate) size: u64,
    pub(crate) ticket: Ticket,
}

impl Block {
    /// The first byte's address.
    #[inline]
    pub const fn address(&self) -> u64 {
        self.address
    }

    /// The bytes handed out: those requested, rounded up.
    #[inline]
    pub const fn size(&self) -> u64 {
        self.size
    }

    /// A copy made field by field, for passing to or from a slow path. A plain
    /// move would put the fast path's block in memory too, where wider loads of it stall.
    #[inline(always)]
    pub(crate) fn rebuilt(self) -> Self {
        let Self {
            address,
            size,
            ticket:
                Ticket {
                    owner,
                    slot,
                    serial,
                },
        } = self;
        Self {
            address,
            size,
            ticket: Ticket {
                owner,
                slot,
                serial,
            },
        }
    }

    /// A form that can be copied, for tables and queues that need that.
    #[inline]
    pub const fn into_raw(self) -> RawBlock {
        RawBlock(self.address, self.size, self.ticket)
    }

    /// Undoes [`Block::into_raw`]. Once one copy has been freed, the others are stale.
    #[inline]
    pub const fn from_raw(RawBlock(address, size, ticket): RawBlock) -> Self {
        Self {
            address,
            size,
            ticket,
        }
    }
}

/// A [`Block`] in a form that can be copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawBlock(u64, u64, Ticket);

/// Finds a block in its allocator's bookkeeping, and proves that it is the one meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ticket {
    pub owner: Owner,
    pub slot: u32,
    /// Differs each time that the slot is handed out.
    pub serial: u64,
}

impl Ticket {
    /// Whether it is `owner`'s, and for the block that now has `serial`.
    #[inline(always)]
    pub fn matches(&self, owner: Owner, serial: u64) -> bool {
        self.owner == owner && self.serial == serial
    }

    /// Why `owner` has no block for it.
    pub fn fault(&self, owner: Owner) -> Error {
        if self.owner == owner {
            Error::StaleHandle
        } else {
            Error::ForeignHandle
        }
    }
}

/// Why neither of two allocators has a block, given what each said.
pub(crate) fn either_fault(first: Error, second: Error) -> Error {
    if first == Error::ForeignHandle {
        second
    } else {
        first
    }
}

/// An index into a pool's table of tags; 0 is untagged.
pub(crate) type TagId = u32;

/// One block, as a walk reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockInfo {
    /// The first byte's address.
    pub address: u64,
    /// Its length in bytes.
    pub size: u64,
    /// What it is used for.
    pub state: BlockState,
}

/// Whether a block is handed out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BlockState {
    /// Handed out.
    #[non_exhaustive]
    Live {
        /// The bytes that were asked for.
        requested_bytes: u64,
        /// The request's tag. Only pools keep tags.
        tag: Option<Name>,
    },
    /// Held, and not handed out.
    #[non_exhaustive]
    Free {
        /// The work that used it last.
        mark: Mark,
    },
}

impl BlockInfo {
    pub(crate) const fn free(address: u64, size: u64, mark: Mark) -> Self {
        Self {
            address,
            size,
            state: BlockState::Free { mark },
        }
    }

    pub(crate) const fn live(address: u64, size: u64, requested_bytes: u64) -> Self {
        Self {
            address,
            size,
            state: BlockState::Live {
                requested_bytes,
                tag: None,
            },
        }
    }
}

impl fmt::Display for BlockInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#018x} {:14} ", self.address, self.size)?;
        match self.state {
            BlockState::Live { tag: None, .. } => f.write_str("live"),
            BlockState::Live { tag: Some(tag), .. } => write!(f, "live {tag:?}"),
            BlockState::Free { mark } if mark.is_idle() => f.write_str("free"),
            BlockState::Free { mark } => write!(
                f,
                "free after epoch {} of timeline {}",
                mark.epoch(),
                mark.timeline().index()
            ),
        }
    }
}
