//! Readying a stream to read or write memory, and filling it: with a byte of the caller's,
//! with zeros, or with poison.

use super::{Access, AccessTracker, Flags, SlowPathReasons, capture_of};
use crate::timeline::Fence;
use crate::{Buffer, Error, Stream, View, ViewMut};
use stowmem_core::Mark;
use stowmem_core::backend::Copies;

pub(crate) const NEW_POISON: u8 = 0xff;
pub(crate) const FREED_POISON: u8 = 0xfe;

/// On a backend with no copies the host does the work. If it can't, copies are what is lacking.
pub(crate) fn for_want_of_copies(error: Error) -> Error {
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
        let _awake = self.keep_awake(memory.tracker)?;
        memory.tracker.expose();
        self.ready_to_read(memory)
    }

    /// As [`Stream::reads`], for work of ours on memory that is being kept awake.
    pub(crate) fn ready_to_read(&self, memory: View<'_>) -> Result<u64, Error> {
        if self.is_for_capture() {
            return capture_of(self)?.note_use(self, memory, Access::Read);
        }
        self.enter()?;
        memory.tracker.read_on(self)?;
        Ok(memory.span.address)
    }

    /// As [`Stream::reads`], for work that writes. It will come after earlier reads too.
    ///
    /// # Errors
    /// The backend's.
    pub fn writes<'a>(&self, memory: impl Into<ViewMut<'a>>) -> Result<u64, Error> {
        let mut memory = memory.into();
        let _awake = self.keep_awake(memory.tracker)?;
        memory.tracker.expose();
        self.ready_to_write(&mut memory)
    }

    /// Has `queue` queue a write of ours to `memory`, at the address that it is given.
    pub(crate) fn write(
        &self,
        memory: &mut ViewMut<'_>,
        queue: impl FnOnce(u64) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let _awake = self.keep_awake(memory.tracker)?;
        queue(self.ready_to_write(memory)?)?;
        if !self.is_for_capture() {
            memory.tracker.note_written();
        }
        Ok(())
    }

    fn ready_to_write(&self, memory: &mut ViewMut<'_>) -> Result<u64, Error> {
        if self.is_for_capture() {
            memory.tracker.expose();
            return capture_of(self)?.note_use(self, View::from(&*memory), Access::Write);
        }
        self.enter()?;
        memory.tracker.write_on(self)?;
        Ok(memory.span.address)
    }

    /// Queues the setting of every byte to `byte`.
    ///
    /// # Errors
    /// [`Error::ForeignHandle`] for another device's memory, or the backend's.
    pub fn fill<'a>(&self, to: impl Into<ViewMut<'a>>, byte: u8) -> Result<(), Error> {
        let mut to = to.into();
        self.require_same_device(&to.tracker.home)?;
        let Ok(copies) = self.copies() else {
            return (to.write_on_host(|bytes| bytes.fill(byte))).map_err(for_want_of_copies);
        };
        let len = to.len();
        self.write(&mut to, |address| match len {
            0 => Ok(()),
            // SAFETY: the range is this device's and live, and its uses are ordered and outlived.
            _ => unsafe { copies.fill(self.raw(), address, byte, len) },
        })
    }

    /// Fails if a request may never block, and [`Stream::fill`] could wait on the host.
    pub(crate) fn refuse_blocking_fill(
        &self,
        flags: Flags,
        tracker: &AccessTracker,
    ) -> Result<(), Error> {
        let would_block = || match self.copies() {
            Ok(_) => tracker.would_block(self),
            Err(_) => !tracker.fences().iter().all(Fence::is_finished),
        };
        if flags.contains(Flags::NEVER_BLOCK) && would_block() {
            return Err(Error::WouldBlock { mark: Mark::IDLE });
        }
        Ok(())
    }

    pub(crate) fn copies(&self) -> Result<&dyn Copies, Error> {
        self.backend().copies().ok_or(Error::Unsupported("copies"))
    }

    fn poisons(&self) -> bool {
        self.slow_path_reasons().contains(SlowPathReasons::POISON)
    }

    /// What to fill a request's new memory with, if anything.
    pub(crate) fn first_byte(&self, flags: Flags) -> Option<u8> {
        if flags.contains(Flags::ZEROED) {
            return Some(0);
        }
        // A fill may have to wait for a borrowed stream, which a capture also forbids.
        let may_wait = !flags.contains(Flags::NEVER_BLOCK);
        (may_wait && self.poisons()).then_some(NEW_POISON)
    }
}

impl Buffer {
    /// Fills memory that is about to be freed. `passed` is as for `release`.
    pub(crate) fn poison(&mut self, passed: bool) {
        if !self.tracker.home.poisons() {
            return;
        }
        // Its owner may have destroyed a borrowed stream by now.
        let may_touch =
            |stream: &&Stream| (passed || !stream.is_borrowed()) && stream.enter().is_ok();
        let stream = self.tracker.only().filter(may_touch).cloned();
        let stream = stream.unwrap_or_else(|| self.device().0);
        // A free can't fail, so on an error the memory just keeps its bytes.
        let _ = stream.fill(self, FREED_POISON);
    }
}
