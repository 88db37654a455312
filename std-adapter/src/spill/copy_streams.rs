//! The streams that moves are queued on.

use crate::sys::Mutex;
use crate::{Device, Error, Stream};
use std::sync::Arc;

/// Lives for as long as a device has spillable buffers.
pub(super) struct CopyStreams {
    device: Device,
    idle: Mutex<Vec<Stream>>,
}

impl CopyStreams {
    pub fn of(stream: &Stream, tiers: &super::Tiers) -> Arc<Self> {
        let mut known = tiers.copy_streams.lock();
        known.upgrade().unwrap_or_else(|| {
            let copy_streams = Arc::new(Self {
                device: stream.device(),
                idle: Mutex::default(),
            });
            *known = Arc::downgrade(&copy_streams);
            copy_streams
        })
    }

    /// Lends `copy` a stream to itself, so that no move waits behind another.
    pub fn lend<T>(&self, copy: impl FnOnce(&Stream) -> Result<T, Error>) -> Result<T, Error> {
        let idle = self.idle.lock().pop();
        let stream = idle.map_or_else(|| self.device.new_stream(), Ok)?;
        let outcome = copy(&stream);
        self.idle.lock().push(stream);
        outcome
    }
}
