//! What a stream that is captured into a graph does in place of allocating and ordering.

use crate::pool::Memory;
use crate::timeline::Fence;
use crate::{Buffer, Device, Error, RawStream, Request, Stream, View};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// The pool that captures on a stream.
pub(crate) trait Capture: Send + Sync {
    fn alloc(&self, stream: &Stream, request: &Request<'_>) -> Result<Buffer, Error>;

    /// Takes a temporary back from the streams that used it.
    fn free(&self, memory: Memory, users: &[Fence]);

    /// Notes that captured work uses `view`, and gives its address.
    fn note_use(&self, stream: &Stream, view: View<'_>, access: Access) -> Result<u64, Error>;
}

pub(crate) const OUTSIDE_CAPTURE: Error = Error::InvalidArgument(
    "a capture's stream can be used only inside the capture, and on its thread",
);

/// The pool that captures on `stream`, unless it is gone.
pub(crate) fn capture_of(stream: &Stream) -> Result<std::sync::Arc<dyn Capture>, Error> {
    let pool = stream.0.capture.lock().clone();
    pool.and_then(|pool| pool.upgrade()).ok_or(OUTSIDE_CAPTURE)
}

impl Device {
    /// The stream with this handle whose capture has been announced. The backend can't
    /// identify a stream while it is captured.
    pub(crate) fn announced_stream(&self, raw: RawStream) -> Option<Stream> {
        let is_announced = |it: &Stream| it.is_for_capture() && !it.is_a_pools_own();
        (self.live_streams().into_iter()).find(|it| it.raw() == raw && is_announced(it))
    }
}
