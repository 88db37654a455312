//! A spillable buffer's device memory.

use super::registry::Listing;
use crate::device::{AccessTracker, Span};
use crate::{Buffer, SparseBuffer, View, ViewMut};
use std::sync::Arc;

pub(super) enum Memory {
    /// From the heap, wherever there is room.
    Block(Buffer),
    /// At addresses of its own, all backed.
    Range(SparseBuffer),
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

    /// What it takes of the device.
    pub fn held_bytes(&self) -> u64 {
        match self {
            Self::Block(buffer) => buffer.memory.as_ref().map_or(0, |held| held.block.size()),
            Self::Range(range) => range.held_bytes(),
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
