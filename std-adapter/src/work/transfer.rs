//! Copies between the device and the caller's own slices.
//!
//! The device never touches such a slice, since a copy may yet run after its wait has failed.
//! It is given staging: the backend's host memory, or a vector if that can't be had.

use super::copy::same_length;
use crate::sys::refuse_in_task;
use crate::timeline::Fence;
use crate::{Buffer, Error, MIB, Plain, Stream, View, ViewMut};
use std::mem::ManuallyDrop;

/// The most that a blocking copy moves at a time.
const STAGING_BYTES: usize = 8 * MIB as usize;

fn bytes_of<T: Plain>(values: &[T]) -> &[u8] {
    // SAFETY: plain data has no padding, so all its bytes are initialised.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}

impl Stream {
    /// Queues a copy of `from` to the device, and returns without waiting for the stream.
    ///
    /// The values wait in [host memory](crate::Device::host_memory), whose limit bounds how much
    /// can be queued. On a backend that has none, this is [`Stream::upload`].
    ///
    /// # Errors
    /// As [`Stream::upload`], or as [`Stream::alloc`] for the host memory.
    pub fn queue_upload<'a, T: Plain>(
        &self,
        to: impl Into<ViewMut<'a>>,
        from: &[T],
    ) -> Result<(), Error> {
        let (to, from) = (to.into(), bytes_of(from));
        same_length(to.len(), from.len() as u64)?;
        self.require_same_device(&to.tracker.home)?;
        self.enter_uncaptured()?;
        let Ok(host) = self.device().host_memory() else {
            return self.upload(to, from);
        };
        let mut staging = host.default_stream().alloc(to.len())?;
        staging.as_mut_slice()?.copy_from_slice(from);
        self.copy(to, &staging)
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
        let (mut to, from) = (to.into(), bytes_of(from));
        same_length(to.len(), from.len() as u64)?;
        self.require_same_device(&to.tracker.home)?;
        self.enter()?;
        if self.backend().host_access().is_some() {
            self.write(&mut to, |_| Ok(()))?;
            return to.write_on_host(|bytes| bytes.copy_from_slice(from));
        }
        self.write(&mut to, |mut address| {
            for piece in from.chunks(STAGING_BYTES) {
                let (mut staging, len) = (self.staging(piece.len())?, piece.len() as u64);
                staging.bytes()?.copy_from_slice(piece);
                // SAFETY: the range is live and its uses ordered, and the staging outlives the copy.
                self.through(staging, |from| unsafe {
                    self.copies()?.upload(self.raw(), address, from, len)
                })?;
                address += len;
            }
            Ok(())
        })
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
        let _awake = self.keep_awake(from.tracker)?;
        let mut address = self.ready_to_read(from)?;
        if self.backend().host_access().is_some() {
            self.wait_until_idle()?;
            return from
                .slice_while_awake()
                .map(|bytes| to.copy_from_slice(bytes));
        }
        for piece in to.chunks_mut(STAGING_BYTES) {
            let (staging, len) = (self.staging(piece.len())?, piece.len() as u64);
            // SAFETY: the range is live and its uses ordered, and the staging outlives the copy.
            let download = |to| unsafe { self.copies()?.download(self.raw(), to, address, len) };
            piece.copy_from_slice(self.through(staging, download)?.bytes()?);
            address += len;
        }
        Ok(())
    }

    fn staging(&self, len: usize) -> Result<Staging, Error> {
        // Nothing is queued that could not be waited for.
        refuse_in_task()?;
        self.enter_uncaptured()?;
        let request = crate::Request::new(len as u64).never_block();
        match (self.device().host_memory()).and_then(|host| host.default_stream().alloc(request)) {
            Ok(buffer) => Ok(Staging::Host(buffer)),
            Err(error) if error.is_shortage() || error.is_out_of_memory() => {
                Ok(Staging::Plain(vec![0; len]))
            }
            Err(Error::Unsupported(_)) => Ok(Staging::Plain(vec![0; len])),
            Err(error) => Err(error),
        }
    }

    /// Has `copy` queue a copy to or from `staging`, and waits for it. If that wait
    /// fails, the staging is kept until the copy has run after all.
    fn through(
        &self,
        mut staging: Staging,
        copy: impl FnOnce(*mut u8) -> Result<(), Error>,
    ) -> Result<Staging, Error> {
        copy(staging.bytes()?.as_mut_ptr())?;
        let mut staging = ManuallyDrop::new(staging);
        let outcome = self.wait_until_idle();
        match (outcome, &mut *staging) {
            (Ok(()), _) => {}
            (Err(_), Staging::Host(buffer)) => buffer.record_use(self),
            (Err(_), Staging::Plain(bytes)) => {
                let bytes = ManuallyDrop::new(std::mem::take(bytes));
                (self.pool()).keep_staging(bytes, Fence::now(self.timeline()));
            }
        }
        let staging = ManuallyDrop::into_inner(staging);
        outcome.map(|()| staging)
    }
}

enum Staging {
    Host(Buffer),
    Plain(Vec<u8>),
}

impl Staging {
    fn bytes(&mut self) -> Result<&mut [u8], Error> {
        match self {
            Self::Host(buffer) => buffer.as_mut_slice(),
            Self::Plain(bytes) => Ok(bytes),
        }
    }
}
