//! Copies. Each is ordered after conflicting work on other streams.

use crate::device::{AccessTracker, Span, for_want_of_copies, pointer_to};
use crate::sys::refuse_in_task;
use crate::timeline::Fence;
use crate::{Error, MIB, Plain, Stream, View, ViewMut};
use std::mem::ManuallyDrop;
use std::ops::RangeBounds;

/// The most that a blocking copy moves at a time.
const STAGING_BYTES: usize = 8 * MIB as usize;

fn same_length(to_bytes: u64, from_bytes: u64) -> Result<(), Error> {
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
        let (near_to, near_from) = (self.reaches(to.tracker), self.reaches(from.tracker));
        let Ok(copies) = self.copies() else {
            let from = from.as_slice::<u8>().map_err(for_want_of_copies)?;
            let to = to.into_mut_slice().map_err(for_want_of_copies)?;
            to.copy_from_slice(from);
            return Ok(());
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
        let (target, source, len) = (self.writes(&mut to)?, self.reads(from)?, from.len());
        // SAFETY: both ranges are live, of this length and reachable as said. They are
        // borrowed apart, so they don't overlap, and their uses are ordered and outlived.
        unsafe {
            match ends {
                _ if len == 0 => Ok(()),
                (Some(host), _) => copies.download(self.raw(), host, source, len),
                (_, Some(host)) => copies.upload(self.raw(), target, host, len),
                _ => copies.copy(self.raw(), target, source, len),
            }
        }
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
            let bytes = memory.into_mut_slice::<u8>().map_err(for_want_of_copies)?;
            bytes.copy_within(from as usize..(from + len) as usize, to as usize);
            return Ok(());
        };
        let address = self.writes(&mut memory)?;
        if len == 0 {
            return Ok(());
        }
        // SAFETY: both ranges are this device's, live and apart, and their uses are ordered and outlived.
        unsafe { copies.copy(self.raw(), address + to, address + from, len) }
    }

    /// Copies `from` to the device after this stream's queued work, and blocks until it is there.
    ///
    /// # Errors
    /// [`Error::LengthMismatch`], [`Error::ForeignHandle`] for another device's
    /// memory, or the backend's.
    pub fn upload<'a, T: Plain>(
        &self,
        to: impl Into<ViewMut<'a>>,
        from: &[T],
    ) -> Result<(), Error> {
        let mut to = to.into();
        // SAFETY: plain data has no padding, so all its bytes are initialised.
        let from =
            unsafe { std::slice::from_raw_parts(from.as_ptr().cast::<u8>(), size_of_val(from)) };
        same_length(to.len(), from.len() as u64)?;
        self.require_same_device(&to.tracker.home)?;
        self.enter()?;
        let mut address = self.writes(&mut to)?;
        if self.backend().host_access().is_some() {
            return to.into_mut_slice().map(|bytes| bytes.copy_from_slice(from));
        }
        for piece in from.chunks(STAGING_BYTES) {
            let len = piece.len() as u64;
            // SAFETY: the range is live and its uses ordered, and the staging outlives the copy.
            self.staged(piece.to_vec(), |staging| unsafe {
                self.copies()?.upload(self.raw(), address, staging, len)
            })?;
            address += len;
        }
        Ok(())
    }

    /// Copies from the device into `to` after this stream's queued work, and blocks until it is there.
    ///
    /// # Errors
    /// As [`Stream::upload`].
    pub fn download<'a, T: Plain>(
        &self,
        to: &mut [T],
        from: impl Into<View<'a>>,
    ) -> Result<(), Error> {
        let from = from.into();
        // SAFETY: plain data has no padding, and any bytes written to it make valid values.
        let to = unsafe {
            std::slice::from_raw_parts_mut(to.as_mut_ptr().cast::<u8>(), size_of_val(to))
        };
        same_length(to.len() as u64, from.len())?;
        self.require_same_device(&from.tracker.home)?;
        self.enter()?;
        let mut address = self.reads(from)?;
        if self.backend().host_access().is_some() {
            self.wait_until_idle()?;
            return from.as_slice().map(|bytes| to.copy_from_slice(bytes));
        }
        for piece in to.chunks_mut(STAGING_BYTES) {
            let len = piece.len() as u64;
            // SAFETY: the range is live and its uses ordered, and the staging outlives the copy.
            let download =
                |staging| unsafe { self.copies()?.download(self.raw(), staging, address, len) };
            piece.copy_from_slice(&self.staged(vec![0; piece.len()], download)?);
            address += len;
        }
        Ok(())
    }

    /// Has `copy` queue a copy to or from `staging`, and waits for it. If that wait fails
    /// the copy may yet run, which is why it never touches the caller's own memory.
    fn staged(
        &self,
        mut staging: Vec<u8>,
        copy: impl FnOnce(*mut u8) -> Result<(), Error>,
    ) -> Result<Vec<u8>, Error> {
        // Nothing is queued that could not be waited for.
        refuse_in_task()?;
        self.enter_uncaptured()?;
        copy(staging.as_mut_ptr())?;
        let staging = ManuallyDrop::new(staging);
        if let Err(error) = self.wait_until_idle() {
            (self.pool()).keep_staging(staging, Fence::now(self.timeline()));
            return Err(error);
        }
        Ok(ManuallyDrop::into_inner(staging))
    }

    /// Whether this stream's device-to-device copies reach the memory.
    fn reaches(&self, tracker: &AccessTracker) -> bool {
        let family = |stream: &Stream| stream.backend().copies()?.copy_family();
        self.is_on_device_of(&tracker.home)
            || family(self).is_some_and(|ours| Some(ours) == family(&tracker.home))
    }
}
