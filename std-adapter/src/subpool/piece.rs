//! What a stack or a class pool hands out.

use super::child::{Child, Lender};
use crate::device::{AccessTracker, Flags, Span, writable};
use crate::{Error, Request, Stream, View, ViewMut};
use std::sync::Arc;
use stowmem_core::{Block, Placement};

/// Memory of a [`ScratchStack`](crate::ScratchStack) or a [`ClassPool`](crate::ClassPool),
/// which it goes back to, in stream order, when this is dropped.
/// References to it convert to views, as a buffer's do.
pub struct Piece {
    tracker: AccessTracker,
    span: Span,
    /// `None` only during the drop.
    block: Option<Block>,
    lender: Arc<dyn Lender>,
}

impl Piece {
    pub(super) fn of<P: Placement + 'static>(
        child: &Arc<Child<P>>,
        stream: &Stream,
        request: &Request<'_>,
    ) -> Result<Self, Error>
    where
        Child<P>: Lender,
    {
        stream.require_same_device(&child.device.0)?;
        if request.budget.is_some() {
            let why = "a pool's memory is charged to the budget that it was made with";
            return Err(Error::InvalidArgument(why));
        }
        // A stream that is being captured is never on the fast path.
        if !stream.slow_path_reasons().is_empty() {
            stream.enter_uncaptured()?;
        }
        let block = child.alloc(stream, request)?;
        let mut piece = Self {
            tracker: AccessTracker::new(stream.clone()),
            span: Span::new(block.address(), request.len()),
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
        self.tracker.record(stream);
    }
}

writable!(Piece);

impl Drop for Piece {
    fn drop(&mut self) {
        if let Some(block) = self.block.take() {
            self.lender
                .take_back(block, self.span.len, &mut self.tracker);
        }
    }
}

debug_as!(
    Piece,
    |it| "Piece({} bytes at {:#x})",
    it.len(),
    it.address()
);

impl<'a> From<&'a Piece> for View<'a> {
    fn from(Piece { tracker, span, .. }: &'a Piece) -> Self {
        Self::new(tracker, *span)
    }
}

impl<'a> From<&'a mut Piece> for ViewMut<'a> {
    fn from(Piece { tracker, span, .. }: &'a mut Piece) -> Self {
        Self::new(tracker, *span)
    }
}
