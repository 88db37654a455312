//! The streams that moves are queued on.

use crate::sync::Mutex;
use crate::{Device, Error, Stream};
use std::ops::Deref;
use std::sync::Arc;

/// Lives for as long as a device has spillable buffers.
pub(super) struct Lanes {
    device: Device,
    idle: Mutex<Vec<Stream>>,
}

/// A stream that one move has to itself, so that no move waits behind another.
pub(super) struct Lane<'a> {
    lanes: &'a Lanes,
    stream: Stream,
}

impl Lanes {
    pub fn of(stream: &Stream) -> Arc<Self> {
        let mut known = stream.shared().tiers.lanes.lock();
        known.upgrade().unwrap_or_else(|| {
            let lanes = Arc::new(Self {
                device: stream.device(),
                idle: Mutex::default(),
            });
            *known = Arc::downgrade(&lanes);
            lanes
        })
    }

    pub fn take(&self) -> Result<Lane<'_>, Error> {
        let idle = self.idle.lock().pop();
        Ok(Lane {
            lanes: self,
            stream: idle.map_or_else(|| self.device.new_stream(), Ok)?,
        })
    }
}

impl Deref for Lane<'_> {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        &self.stream
    }
}

impl Drop for Lane<'_> {
    fn drop(&mut self) {
        self.lanes.idle.lock().push(self.stream.clone());
    }
}
