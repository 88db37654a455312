//! What a stream that is captured into a graph does in place of allocating and ordering.

use crate::pool::Memory;
use crate::{Buffer, Error, Request, Stream, View};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// The pool that captures on a stream.
pub(crate) trait Capture: Send + Sync {
    fn alloc(&self, request: &Request<'_>) -> Result<Buffer, Error>;

    /// Takes a temporary back.
    fn free(&self, memory: Memory);

    /// Notes that captured work uses `view`, and gives its address.
    fn note_use(&self, view: View<'_>, access: Access) -> Result<u64, Error>;
}

pub(crate) const OUTSIDE_CAPTURE: Error = Error::InvalidArgument(
    "a capture's stream can be used only inside the capture, and on its thread",
);

/// The pool that captures on `stream`, unless it is gone.
pub(crate) fn capture_of(stream: &Stream) -> Result<std::sync::Arc<dyn Capture>, Error> {
    (stream.0.capture.get().and_then(|pool| pool.upgrade())).ok_or(OUTSIDE_CAPTURE)
}
