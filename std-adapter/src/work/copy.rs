//! Copies. Each is ordered after conflicting work on other streams.

use crate::device::{AccessTracker, Span, for_want_of_copies, pointer_to};
use crate::{Error, Stream, View, ViewMut};
use std::ops::RangeBounds;

pub(super) fn same_length(to_bytes: u64, from_bytes: u64) -> Result<(), Error> {
    let mismatch = Error::LengthMismatch {
        to_bytes,
        from_bytes,
    };
    (to_bytes == from_bytes).then_some(()).ok_or(mismatch)
}

impl Stream {
    /// Queues a copy: within this device, between it and a peer, or between it
    /// and memory that the host can touch, such as [`Device::host_memory`](crate::Device::host_memory)'s.
    ///
    /// # Errors
    /// [`Error::LengthMismatch`], [`Error::Unsupported`] for two devices with no
    /// way between them, or the backend's.
    pub fn copy<'a, 'b>(
        &self,
        to: impl Into<ViewMut<'a>>,
        from: impl Into<View<'b>>,
    ) -> Result<(), Error> {
        let (mut to, from) = (to.into(), from.into());
        same_length(to.len(), from.len())?;
        let _awake = (self.keep_awake(to.tracker)?, self.keep_awake(from.tracker)?);
        let (near_to, near_from) = (self.reaches(to.tracker), self.reaches(from.tracker));
        let Ok(copies) = self.copies() else {
            let from = from.slice_while_awake::<u8>().map_err(for_want_of_copies)?;
            return (to.write_on_host(|to| to.copy_from_slice(from))).map_err(for_want_of_copies);
        };
        let on_host =
            |tracker: &AccessTracker, span: Span, near: bool| match pointer_to::<u8>(tracker, span)
            {
                _ if near => Ok(None),
                Ok(bytes) if near_to || near_from => Ok(Some(bytes.cast::<u8>().as_ptr())),
                _ => Err(Error::Unsupported("copies between these devices")),
            };
        let ends = (
            on_host(to.tracker, to.span, near_to)?,
            on_host(from.tracker, from.span, near_from)?,
        );
        let (source, len) = (self.ready_to_read(from)?, from.len());
        // SAFETY: both ranges are live, of this length and reachable as said. They are
        // borrowed apart, so they don't overlap, and their uses are ordered and outlived.
        self.write(&mut to, |target| unsafe {
            match ends {
                _ if len == 0 => Ok(()),
                (Some(host), _) => copies.download(self.raw(), host, source, len),
                (_, Some(host)) => copies.upload(self.raw(), target, host, len),
                _ => copies.copy(self.raw(), target, source, len),
            }
        })
    }

    /// Queues a copy of the range `from` of `memory` to the offset `to` of the same.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`], [`Error::InvalidArgument`] if the two ranges overlap,
    /// or as [`Stream::fill`].
    pub fn copy_within<'a>(
        &self,
        memory: impl Into<ViewMut<'a>>,
        from: impl RangeBounds<u64>,
        to: u64,
    ) -> Result<(), Error> {
        let mut memory = memory.into();
        self.require_same_device(&memory.tracker.home)?;
        let offsets = Span::new(0, memory.len());
        let Span { address: from, len } = offsets.narrow(from)?;
        offsets.narrow(to..to.saturating_add(len))?;
        if from.abs_diff(to) < len {
            return Err(Error::InvalidArgument("the two ranges of a copy overlap"));
        }
        let Ok(copies) = self.copies() else {
            let from = from as usize..(from + len) as usize;
            let copied = memory.write_on_host(|bytes| bytes.copy_within(from, to as usize));
            return copied.map_err(for_want_of_copies);
        };
        self.write(&mut memory, |address| match len {
            0 => Ok(()),
            // SAFETY: both ranges are this device's, live and apart, and their uses are ordered and outlived.
            _ => unsafe { copies.copy(self.raw(), address + to, address + from, len) },
        })
    }

    /// Whether this stream's device-to-device copies reach the memory.
    fn reaches(&self, tracker: &AccessTracker) -> bool {
        let family = |stream: &Stream| stream.backend().copies()?.copy_family();
        self.is_on_device_of(&tracker.home)
            || family(self).is_some_and(|ours| Some(ours) == family(&tracker.home))
    }
}
