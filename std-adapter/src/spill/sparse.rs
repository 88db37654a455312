//! Sparse buffers that spill and sleep.

use super::entry::{Entry, Phase};
use super::pin::Hold;
use super::resident::{Memory, Resident};
use super::{Eviction, Spillable, Tier};
use crate::device::Flags;
use crate::sparse::Ranges;
use crate::{Device, Error, Pending, Rejected, SparseBuffer, Stream, ViewMut};
use std::ops::{Deref, RangeBounds};
use std::sync::Arc;

/// A [`SparseBuffer`] that may leave the device while it is not pinned, and sleeps with its tag. It
/// comes back to the same addresses, with the same ranges backed. Only those take room below the device.
///
/// ```
/// use stowmem::{Contents, Device, GIB, MIB, Request, host::Host};
/// let device = Device::builder(Host::new()).spill_to_host(8 * MIB).build()?;
/// let stream = device.new_stream()?;
/// let cache = stream.alloc_sparse(Request::new(64 * GIB).tag("kv"))?.into_spillable()?;
///
/// let mut pin = cache.pin_mut(&stream)?;
/// pin.back(&stream, ..3 * MIB)?;
/// stream.fill(pin.view_mut(..3 * MIB)?, 7)?;
/// drop(pin);
///
/// assert_eq!(device.sleep("kv", Contents::Keep)?, 3 * MIB);
/// assert_eq!(cache.pin(&stream)?.view(..MIB)?.as_slice::<u8>()?[0], 7);
/// # Ok::<(), stowmem::Error>(())
/// ```
#[derive(Debug)]
pub struct SpillableSparse(Spillable);

/// Keeps a [`SpillableSparse`] on the device, for reading. It is as a [`PinRef`](crate::PinRef),
/// and has the methods of a shared [`SparseBuffer`].
pub struct SparsePinRef(Hold);

/// As a [`SparsePinRef`], for writing, backing and releasing. No other pin of the buffer exists meanwhile.
pub struct SparsePinMut(Hold);

impl SparseBuffer {
    /// Makes the buffer spillable where it is, with no copy.
    ///
    /// # Errors
    /// As [`Buffer::into_spillable`](crate::Buffer::into_spillable), or as [`Device::wake`] if it sleeps.
    #[allow(clippy::result_large_err, reason = "it hands the buffer back")]
    pub fn into_spillable(mut self) -> Result<SpillableSparse, Rejected<Self>> {
        let entry = self.new_entry().and_then(Entry::repaid);
        match entry.and_then(|entry| Ok((entry, self.tracker.keep_awake(None)?))) {
            Ok((entry, awake)) => {
                // For good, so that a sleep which has found the buffer already passes it over.
                awake.lend();
                self.tracker.wakefulness = None;
                Ok(self.inside(entry))
            }
            Err(error) => Err(Rejected::new(self, error)),
        }
    }

    /// As [`SparseBuffer::into_spillable`], for the length of a sleep. It never blocks.
    #[allow(clippy::result_large_err, reason = "it hands the buffer back")]
    pub(crate) fn into_sleeper(self) -> Result<SpillableSparse, Rejected<Self>> {
        match self.new_entry() {
            Ok(entry) => {
                entry.state.lock().is_never_evicted = true;
                Ok(self.inside(entry))
            }
            Err(error) => Err(Rejected::new(self, error)),
        }
    }

    fn new_entry(&self) -> Result<Arc<Entry>, Error> {
        let request = self.request.get().with_flags(Flags::UNATTACHED);
        Entry::sparse(&self.tracker.home, &request, self.address())
    }

    fn inside(self, entry: Arc<Entry>) -> SpillableSparse {
        SpillableSparse(Spillable::around(entry, Memory::Range(self)))
    }
}

impl SpillableSparse {
    /// The device address of the first byte, wherever the contents are.
    pub fn address(&self) -> u64 {
        self.0.kept_address().unwrap_or_default()
    }

    /// The length of its addresses, which is never 0.
    #[allow(clippy::len_without_is_empty, reason = "it is never empty")]
    pub fn len(&self) -> u64 {
        self.0.len()
    }

    /// The device that it belongs to.
    pub fn device(&self) -> Device {
        self.0.device()
    }

    /// As [`Spillable::tier`].
    pub fn tier(&self) -> Option<Tier> {
        self.0.tier()
    }

    /// As [`Spillable::pin`].
    ///
    /// # Errors
    /// As [`Spillable::pin`].
    pub fn pin(&self, stream: &Stream) -> Result<SparsePinRef, Error> {
        self.0.0.pin(stream, false).map(SparsePinRef)
    }

    /// As [`Spillable::pin_mut`].
    ///
    /// # Errors
    /// As [`Spillable::pin_mut`].
    pub fn pin_mut(&self, stream: &Stream) -> Result<SparsePinMut, Error> {
        (self.0.0.pin(stream, true)).map(|hold| SparsePinMut(hold.into_writer()))
    }

    /// As [`Spillable::move_to`].
    ///
    /// # Errors
    /// As [`Spillable::move_to`].
    pub fn move_to(&self, tier: Tier) -> Result<(), Error> {
        self.0.move_to(tier)
    }

    /// As [`Spillable::start_move_to`].
    pub fn start_move_to(&self, tier: Tier) -> Pending {
        self.0.start_move_to(tier)
    }

    /// As [`Spillable::prefetch`].
    pub fn prefetch(&self, stream: &Stream) -> Pending {
        self.0.prefetch(stream)
    }

    /// As [`Spillable::discard`]. The same ranges are backed at the next pin, and read as zeros.
    ///
    /// # Errors
    /// [`Error::Pinned`].
    pub fn discard(&self) -> Result<(), Error> {
        self.0.discard()
    }

    /// As [`Spillable::hint`].
    pub fn hint(&self, eviction: Eviction) {
        self.0.hint(eviction);
    }

    /// Says that its contents need not be kept, with no effect on where it is.
    pub(crate) fn forget_contents(&self) {
        self.0.0.state.lock().copies.modified = false;
    }

    /// Says that only `wanted` need come back to the device, or little more.
    pub(crate) fn want_only(&self, wanted: Ranges) {
        let mut state = self.0.0.state.lock();
        if wanted.bytes < state.stored_bytes {
            if state.phase == Phase::Still && state.copies.device.is_none() {
                state.device_bytes = wanted.bytes;
            }
            state.wanted = Some(wanted);
        }
    }

    /// What it takes of the device now.
    pub(crate) fn held_bytes(&self) -> u64 {
        let state = self.0.0.state.lock();
        state
            .copies
            .device
            .as_ref()
            .map_or(0, |_| state.device_bytes)
    }

    /// Takes the sparse buffer back, if it is on the device and at rest. This is then to be dropped.
    pub(crate) fn take_back(&self) -> Option<SparseBuffer> {
        let entry = &self.0.0;
        let mut state = entry.state.lock();
        if !state.is_ready() || state.is_pinned() {
            return None;
        }
        let copies = std::mem::take(&mut state.copies);
        state.is_retired = true;
        let _claim = entry.claim(state, Phase::Moving);
        match copies.device.and_then(Resident::take_apart)?.0 {
            Memory::Range(buffer) => Some(buffer),
            Memory::Block(_) => None,
        }
    }
}

impl SparsePinMut {
    /// As [`SparseBuffer::back`].
    ///
    /// # Errors
    /// As [`SparseBuffer::back`].
    pub fn back(&mut self, stream: &Stream, range: impl RangeBounds<u64>) -> Result<(), Error> {
        self.reshape(|buffer| buffer.back(stream, range))
    }

    /// As [`SparseBuffer::try_back`].
    ///
    /// # Errors
    /// As [`SparseBuffer::try_back`].
    pub fn try_back(&mut self, stream: &Stream, range: impl RangeBounds<u64>) -> Result<(), Error> {
        self.reshape(|buffer| buffer.try_back(stream, range))
    }

    /// As [`SparseBuffer::release`].
    ///
    /// # Errors
    /// As [`SparseBuffer::release`].
    pub fn release(&mut self, stream: &Stream, range: impl RangeBounds<u64>) -> Result<(), Error> {
        self.reshape(|buffer| buffer.release(stream, range))
    }

    /// As [`SparseBuffer::view_mut`].
    ///
    /// # Errors
    /// As [`SparseBuffer::view_mut`].
    pub fn view_mut(&mut self, range: impl RangeBounds<u64>) -> Result<ViewMut<'_>, Error> {
        self.0.resident_mut().memory.sparse_mut().view_mut(range)
    }

    fn reshape(
        &mut self,
        change: impl FnOnce(&mut SparseBuffer) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Resident { memory, listing } = self.0.resident_mut();
        change(memory.sparse_mut())?;
        let sizes = (memory.stored_bytes(), memory.held_bytes());
        listing.resize(sizes.0);
        let mut state = self.0.entry.state.lock();
        (state.stored_bytes, state.device_bytes) = sizes;
        Ok(())
    }
}

macro_rules! pin_of_sparse {
    ($pin:ident) => {
        impl Deref for $pin {
            type Target = SparseBuffer;

            fn deref(&self) -> &SparseBuffer {
                self.0.resident().memory.sparse()
            }
        }

        debug_as!($pin, |it| "{}({:?})", stringify!($pin), **it);
    };
}

pin_of_sparse!(SparsePinRef);
pin_of_sparse!(SparsePinMut);
