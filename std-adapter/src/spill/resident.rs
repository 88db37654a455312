//! A spillable buffer's device memory.

use super::extents::Extents;
use super::registry::Listing;
use crate::device::{AccessTracker, Span};
use crate::{Buffer, SparseBuffer, View, ViewMut};
use std::sync::Arc;
use stowmem_core::RawBlock;
use stowmem_core::internal::handle_of;

pub(super) enum Memory {
    /// From the heap, wherever there is room.
    Block(Buffer),
    /// At addresses of its own. Only its extents are backed, and so only they may be touched.
    Range(SparseBuffer),
}

/// How a copy lies among others.
#[derive(Clone, Copy)]
pub(super) enum Place {
    /// In a heap, at this address.
    Block(RawBlock, u64),
    /// At this address, in pages that its neighbours use too.
    SharedPages(u64),
    /// All its room is freed with it.
    Apart,
}

impl Place {
    pub fn of(buffer: &Buffer) -> Self {
        (buffer.memory.as_ref()).map_or(Self::Apart, |it| {
            Self::Block(handle_of(&it.block), it.block.address())
        })
    }

    pub fn address(self) -> Option<u64> {
        match self {
            Self::Block(_, address) | Self::SharedPages(address) => Some(address),
            Self::Apart => None,
        }
    }
}

pub(super) struct Resident {
    pub memory: Memory,
    /// Dropped after the memory is freed.
    pub listing: Listing,
}

impl Resident {
    /// For the last handle, whose memory is about to be freed: the figures never count it twice.
    pub fn take_apart(self: Arc<Self>) -> Option<(Memory, Listing)> {
        let Self {
            memory,
            mut listing,
        } = Arc::into_inner(self)?;
        listing.stop_counting();
        Some((memory, listing))
    }
}

impl Memory {
    #[inline]
    pub fn view(&self) -> View<'_> {
        match self {
            Self::Block(buffer) => buffer.into(),
            Self::Range(range) => View::new(&range.tracker, span_of(range)),
        }
    }

    #[inline]
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        match self {
            Self::Block(buffer) => buffer.into(),
            Self::Range(range) => {
                let span = span_of(range);
                ViewMut::new(&mut range.tracker, span)
            }
        }
    }

    pub fn sparse(&self) -> &SparseBuffer {
        match self {
            Self::Range(range) => range,
            Self::Block(_) => unreachable!("a sparse buffer keeps its address"),
        }
    }

    pub fn sparse_mut(&mut self) -> &mut SparseBuffer {
        match self {
            Self::Range(range) => range,
            Self::Block(_) => unreachable!("a sparse buffer keeps its address"),
        }
    }

    /// The sparse buffer, unless its pages are shared: such a one is backed whole.
    fn apart(&self) -> Option<&SparseBuffer> {
        match self {
            Self::Range(range) if !range.shares_pages => Some(range),
            _ => None,
        }
    }

    pub fn extents(&self) -> Extents {
        (self.apart()).map_or_else(
            || Extents::whole(self.view().len()),
            |it| it.backed_ranges().collect(),
        )
    }

    /// The sum of its extents' lengths.
    pub fn stored_bytes(&self) -> u64 {
        (self.apart()).map_or_else(|| self.view().len(), SparseBuffer::backed_bytes)
    }

    /// What it takes of the device.
    pub fn held_bytes(&self) -> u64 {
        match self {
            Self::Block(buffer) => buffer.memory.as_ref().map_or(0, |held| held.block.size()),
            Self::Range(range) => self.apart().map_or(range.len(), SparseBuffer::held_bytes),
        }
    }

    pub fn place(&self) -> Place {
        match self {
            Self::Block(buffer) => Place::of(buffer),
            Self::Range(range) if range.shares_pages => Place::SharedPages(range.address()),
            Self::Range(_) => Place::Apart,
        }
    }

    #[inline]
    pub fn tracker(&self) -> &AccessTracker {
        self.view().tracker
    }
}

fn span_of(range: &SparseBuffer) -> Span {
    Span::new(range.address(), range.len())
}
