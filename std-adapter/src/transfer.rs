//! Fills and copies. Each is ordered after conflicting work on other streams.

use crate::graph::Access;
use crate::host_memory::pointer_to;
use crate::line::Fence;
use crate::request::Flags;
use crate::uses::Uses;
use crate::view::Span;
use crate::{Error, MIB, Plain, Stream, View, ViewMut};
use std::ops::RangeBounds;
use stowmem_core::Mark;
use stowmem_core::backend::Copies;

/// The most that a blocking copy moves at a time.
const STAGING_BYTES: usize = 8 * MIB as usize;

fn same_length(to_bytes: u64, from_bytes: u64) -> Result<(), Error> {
    if to_bytes == from_bytes {
        Ok(())
    } else {
        Err(Error::LengthMismatch {
            to_bytes,
            from_bytes,
        })
    }
}

/// On a backend with no copies the host does the work. If it can't, copies are what is lacking.
fn for_want_of_copies(error: Error) -> Error {
    match error {
        Error::Unsupported(_) => Error::Unsupported("copies"),
        error => error,
    }
}

impl Stream {
    /// Readies this stream for work of your own that reads `memory`, and gives its
    /// address. The work will come after earlier writes on other streams, and
    /// the memory will outlive it.
    ///
    /// # Errors
    /// The backend's.
    pub fn reads<'a>(&self, memory: impl Into<View<'a>>) -> Result<u64, Error> {
        let memory = memory.into();
        if self.is_for_capture() {
            return self.use_in_capture(memory, Access::Read);
        }
        self.enter()?;
        memory.uses.read_on(self)?;
        Ok(memory.address())
    }

    /// As [`Stream::reads`], for work that writes. It will come after earlier reads too.
    ///
    /// # Errors
    /// The backend's.
    pub fn writes<'a>(&self, memory: impl Into<ViewMut<'a>>) -> Result<u64, Error> {
        let memory = memory.into();
        if self.is_for_capture() {
            return self.use_in_capture(View::from(&memory), Access::Write);
        }
        self.enter()?;
        memory.uses.write_on(self)?;
        Ok(memory.address())
    }

    /// Queues the setting of every byte to `byte`.
    ///
    /// # Errors
    /// [`Error::ForeignHandle`] for another device's memory, or the backend's.
    pub fn fill<'a>(&self, to: impl Into<ViewMut<'a>>, byte: u8) -> Result<(), Error> {
        let mut to = to.into();
        self.require_own(to.uses)?;
        let Ok(copies) = self.copies() else {
            return to
                .into_mut_slice()
                .map(|bytes| bytes.fill(byte))
                .map_err(for_want_of_copies);
        };
        let address = self.writes(&mut to)?;
        if to.is_empty() {
            return Ok(());
        }
        // SAFETY: the range is this device's and live, and its uses are ordered and outlived.
        unsafe { copies.fill(self.raw(), address, byte, to.len()) }
    }

    /// Fails if a request may never block, and [`Stream::fill`] could wait on the host.
    pub(crate) fn refuse_blocking_fill(&self, flags: Flags, uses: &Uses) -> Result<(), Error> {
        let would_block = || match self.copies() {
            Ok(_) => uses.would_block(self),
            Err(_) => !uses.fences().iter().all(Fence::is_finished),
        };
        if flags.contains(Flags::NEVER_BLOCK) && would_block() {
            return Err(Error::WouldBlock { mark: Mark::IDLE });
        }
        Ok(())
    }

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
        let (Ok(copies), near_to, near_from) = (
            self.copies(),
            self.reaches(to.uses),
            self.reaches(from.uses),
        ) else {
            let from = from.as_slice::<u8>().map_err(for_want_of_copies)?;
            let to = to.into_mut_slice().map_err(for_want_of_copies)?;
            to.copy_from_slice(from);
            return Ok(());
        };
        let on_host = |uses: &Uses, span: Span, near: bool| match pointer_to::<u8>(uses, span) {
            _ if near => Ok(None),
            Ok(bytes) if near_to || near_from => Ok(Some(bytes.cast::<u8>().as_ptr())),
            _ => Err(Error::Unsupported("copies between these devices")),
        };
        let ends = (
            on_host(to.uses, to.span, near_to)?,
            on_host(from.uses, from.span, near_from)?,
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
        self.require_own(memory.uses)?;
        let offsets = Span {
            address: 0,
            len: memory.len(),
        };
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
        self.require_own(to.uses)?;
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
        self.require_own(from.uses)?;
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

    fn copies(&self) -> Result<&dyn Copies, Error> {
        self.backend().copies().ok_or(Error::Unsupported("copies"))
    }

    pub(crate) fn require_own(&self, uses: &Uses) -> Result<(), Error> {
        if self.is_on_device_of(&uses.home) {
            Ok(())
        } else {
            Err(Error::ForeignHandle)
        }
    }

    /// Whether this stream's device-to-device copies reach the memory.
    fn reaches(&self, uses: &Uses) -> bool {
        let family = |stream: &Stream| stream.backend().copies()?.copy_family();
        self.is_on_device_of(&uses.home)
            || family(self).is_some_and(|ours| Some(ours) == family(&uses.home))
    }
}
