//! Captures that the caller begins, ends and launches, as a framework does.
//!
//! G5. While such a capture is announced, its stream is treated as a pool's own is (G1, G2), on
//!     any thread. Its timeline has no handle, so nobody records an event in the capture.
//! G6. Its launches are unseen, so the pool's memory then leaves only after a wait for the device.

use super::{GraphPool, Open};
use crate::device::{Origin, SlowPathReasons};
use crate::{Error, Stream};
use std::sync::Arc;

/// A pool's part in a capture of your own: see [`GraphPool::announce`].
///
/// The capture's temporaries are kept from everyone but the pool's other graphs until this is
/// dropped, and the work that is queued on the device by then has ended.
#[must_use = "dropping it ends the announcement"]
pub struct AnnouncedCapture {
    pool: GraphPool,
    state: Phase,
}

enum Phase {
    Open(Stream),
    Ended { reach: u64 },
}

impl GraphPool {
    /// Says that you are about to capture `stream` yourself. Until [`AnnouncedCapture::end`], it
    /// is as the stream inside [`GraphPool::capture`], but any thread may use it.
    ///
    /// # Safety
    /// All work that is queued on the stream meanwhile is captured. The graph is launched only while
    /// the result and all other memory that it uses live, never beside another of this pool,
    /// and never from the start of a [sleep](crate::Device::sleep) of the pool's tag to the end of a wake.
    ///
    /// # Errors
    /// [`Error::Capturing`] if the stream's capture has begun or the pool has one open,
    /// [`Error::ForeignHandle`], [`Error::InvalidArgument`] for the default stream, or the backend's.
    pub unsafe fn announce(&self, stream: &Stream) -> Result<AnnouncedCapture, Error> {
        stream.require_same_device(&self.0.stream)?;
        if matches!(stream.0.origin, Origin::Default) {
            return Err(Error::InvalidArgument(
                "the default stream can't be captured",
            ));
        }
        stream.enter_uncaptured()?;
        let device = self.device();
        if device.announced_stream(stream.raw()).is_some() {
            return Err(Error::Capturing);
        }
        let unseen = device.unknown_stream()?;
        // After this event, whoever needs the stream's earlier work need not touch the stream.
        stream.timeline().close(Some(stream.raw()))?;
        self.0.open(Open::announced_on(stream))?;
        let mut pool = stream.0.capture.lock();
        if stream.is_for_capture() {
            drop(pool);
            self.0.close(false);
            return Err(Error::Capturing);
        }
        *pool = Some(Arc::downgrade(&self.0) as _);
        stream.toggle(SlowPathReasons::GRAPH);
        drop(pool);
        stream.timeline().set_handle(None);
        self.0.with_state(|state| state.arena.outlive(unseen));
        Ok(AnnouncedCapture {
            pool: self.clone(),
            state: Phase::Open(stream.clone()),
        })
    }
}

impl AnnouncedCapture {
    /// Says that you have ended the capture, so that the stream is as it was. Later calls do nothing.
    pub fn end(&mut self) {
        if let Phase::Open(stream) = &self.state {
            stream.toggle(SlowPathReasons::GRAPH);
            stream.resume_events();
            let reach = self.pool.0.close(true).reach;
            self.state = Phase::Ended { reach };
        }
    }
}

impl Drop for AnnouncedCapture {
    fn drop(&mut self) {
        self.end();
        if let Phase::Ended { reach } = self.state {
            self.pool.0.forget_graph(reach);
        }
    }
}

debug_as!(AnnouncedCapture, |it| "AnnouncedCapture({:?})", it.pool);
