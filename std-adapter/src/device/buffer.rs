//! Owned device memory.

use super::{AccessTracker, SlowPathReasons, record_free};
use crate::pool::Memory;
use crate::{Device, Reservation, Stream};

/// Device memory that is freed, in stream order, when this is dropped.
///
/// The methods of [`Stream`] keep track of the work that they queue on it. Work
/// that you queue yourself on the stream that allocated it is outlived too. For
/// another stream, or to come after work on another, call
/// [`Stream::reads`], [`Stream::writes`] or [`Buffer::record_use`].
pub struct Buffer {
    pub(crate) tracker: AccessTracker,
    /// `None` if the buffer is empty.
    pub(crate) memory: Option<Memory>,
    pub(crate) charge: Option<Reservation>,
}

impl Buffer {
    #[inline]
    pub(crate) fn new(home: Stream, memory: Option<Memory>, charge: Option<Reservation>) -> Self {
        Self {
            tracker: AccessTracker::unexposed(home),
            memory,
            charge,
        }
    }

    /// The device address of the first byte: a multiple of 256, and 0 if the buffer is empty.
    #[inline]
    pub fn address(&self) -> u64 {
        self.tracker.expose();
        self.own_address()
    }

    /// The address, for work that is tracked.
    #[inline]
    pub(crate) fn own_address(&self) -> u64 {
        self.memory
            .as_ref()
            .map_or(0, |memory| memory.block.address())
    }

    /// The bytes that were asked for.
    #[inline]
    pub fn len(&self) -> u64 {
        self.memory.as_ref().map_or(0, |memory| memory.len)
    }

    /// Whether it has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.memory.is_none()
    }

    /// The bytes charged to its budget; 0 if it has none.
    pub fn charged_bytes(&self) -> u64 {
        self.charge.as_ref().map_or(0, Reservation::bytes)
    }

    /// The device whose memory it is.
    pub fn device(&self) -> Device {
        self.tracker.home.device()
    }

    /// Keeps the memory from reuse until the work queued on `stream` before the
    /// buffer is dropped has ended. It orders nothing: that is left to you.
    pub fn record_use(&self, stream: &Stream) {
        self.tracker.record(stream);
    }

    /// Frees the memory. `passed` says that the one stream that used it may be touched.
    #[inline]
    pub(crate) fn release(&mut self, passed: bool) {
        if (self.tracker.home.slow_path_reasons())
            .intersects(SlowPathReasons::RECORD | SlowPathReasons::POISON)
        {
            self.take_leave(passed);
        }
        let Some(memory) = self.memory.take() else {
            return;
        };
        match self.tracker.only() {
            Some(stream) => stream.put(memory, passed),
            None => (self.tracker.home).put_after(memory, self.tracker.last_fences()),
        }
    }

    /// What some devices do before a free.
    #[cold]
    #[inline(never)]
    fn take_leave(&mut self, passed: bool) {
        if let Some(memory) = &self.memory {
            record_free(&self.tracker.home, memory);
            self.poison(passed);
        }
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        self.release(false);
    }
}

debug_as!(
    Buffer,
    |it| "Buffer({} bytes at {:#x})",
    it.len(),
    it.own_address()
);
