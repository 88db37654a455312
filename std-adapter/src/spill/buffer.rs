//! The owner's handle to a spillable buffer.

use super::entry::Entry;
use super::forecast::History;
use super::group::{PinSet, Pins};
use super::pin::{PinMut, PinRef};
use super::policy::Eviction;
use super::registry::{Shelf, TIERS, Tier};
use super::resident::{Memory, Resident};
use crate::device::{Flags, Step, reclaiming};
use crate::{Buffer, Device, Error, Pending, Rejected, Request, Stream};
use std::sync::Arc;
use stowmem_core::internal::{Neighbours, TagOf};

/// A buffer that may leave the device while it is not pinned.
///
/// ```
/// use stowmem::{Device, MIB, Tier, host::Host};
/// let device = Device::builder(Host::new())
///     .limit(8 * MIB)
///     .spill_to_dir(std::env::temp_dir())
///     .build()?;
/// let stream = device.new_stream()?;
///
/// let table = stream.alloc_spillable(6 * MIB)?;
/// stream.fill(&mut table.pin_mut(&stream)?, 7)?;
/// drop(stream.alloc(6 * MIB)?);
/// assert_eq!(table.tier(), Some(Tier::File));
/// assert_eq!(table.pin(&stream)?.as_slice::<u8>()?[0], 7);
/// # Ok::<(), stowmem::Error>(())
/// ```
pub struct Spillable(pub(super) Arc<Entry>);

impl Request<'_> {
    /// Makes a spillable buffer come back to the same address every time, for captured
    /// graphs, raw pointers and [`Device::sleep`]. It needs a backend with pages.
    /// Small ones of one tag and budget share pages. The budget is charged for whole pages.
    #[inline]
    pub const fn keep_address(mut self) -> Self {
        self.flags = self.flags.union(Flags::KEEP_ADDRESS);
        self
    }
}

impl Stream {
    /// Allocates a buffer that starts on the device, and may leave it while it is not pinned.
    ///
    /// # Errors
    /// As [`Stream::alloc`], and [`Error::Unsupported`] for
    /// [`Request::keep_address`] on a backend with no pages.
    pub fn alloc_spillable<'r>(&self, request: impl Into<Request<'r>>) -> Result<Spillable, Error> {
        let request = request.into();
        let entry = Entry::new(self, &request, None)?;
        if !request.flags.contains(Flags::NEVER_BLOCK) {
            entry.repay_before(true)?;
        } else if entry.must_repay(true) {
            return Err(Error::WouldBlock {
                mark: stowmem_core::Mark::IDLE,
            });
        }
        let vacant = entry.state.lock().vacant.take();
        let memory = match vacant {
            None => Memory::Block(self.alloc(request)?),
            Some(mut range) => {
                range.back_with(request.flags | Flags::UNATTACHED, self, [..])?;
                Memory::Range(range)
            }
        };
        Ok(Spillable::around(entry, memory))
    }

    /// A spillable buffer of zeros, which takes no memory until it is first pinned. It never blocks.
    ///
    /// # Errors
    /// Says what is wrong with the request.
    pub fn spillable_zeros<'r>(&self, request: impl Into<Request<'r>>) -> Result<Spillable, Error> {
        Entry::new(self, &request.into(), None).map(Spillable::new)
    }

    /// A buffer whose contents are `weights`, a file or a slice of one. It takes no
    /// memory until it is pinned, and is evicted with no write unless it was pinned
    /// for writing. The file is never changed.
    ///
    /// It has the alignment, tag and budget of `like`, whose own length is ignored.
    ///
    /// # Errors
    /// As [`Stream::spillable_zeros`].
    #[cfg(feature = "files")]
    pub fn spillable_from(
        &self,
        weights: stowmem_host::WeightFile,
        like: Request<'_>,
    ) -> Result<Spillable, Error> {
        let request = like.with_len(weights.len());
        Entry::new(self, &request, Some(Box::new(weights))).map(Spillable::new)
    }
}

impl Buffer {
    /// Makes the buffer spillable where it is, with no copy. It keeps its budget, its tag,
    /// its alignment and the rest of its request.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if its budget is nested 64 deep, or a
    /// shortage while the tiers can't hold the spillable buffers that there are.
    #[allow(clippy::result_large_err, reason = "it hands the buffer back")]
    pub fn into_spillable(self) -> Result<Spillable, Rejected<Self>> {
        let (mut request, mut tag) = (Request::new(self.len()), None);
        if let Some(memory) = &self.memory {
            let like = self.tracker.home.pool().with_pool(|pool| {
                tag = pool.tag_of(&memory.block);
                pool.placement().request_like(&memory.block)
            });
            request.block = like.with_size(self.len()).align(1 << memory.align_log2);
        }
        request = tag
            .as_ref()
            .map_or(request, |tag| request.tag(tag.as_str()));
        request.flags = Flags::UNATTACHED;
        request.budget = self.charge.as_ref().map(|charge| charge.budget());
        match Entry::new(&self.tracker.home, &request, None).and_then(Entry::repaid) {
            Ok(entry) => Ok(Spillable::around(entry, Memory::Block(self))),
            Err(error) => Err(Rejected::new(self, error)),
        }
    }
}

impl Spillable {
    /// Hands out an entry that is whole, which from now on can be found by its tag.
    pub(super) fn new(entry: Arc<Entry>) -> Self {
        if entry.origin.is_some() {
            entry
                .in_weights
                .get_or_init(|| entry.list(Shelf::Weights, entry.len, None));
        }
        if let Some(tag) = entry.request.tag {
            entry.tiers.registry.add_tagged(tag, &entry.card);
        }
        Self(entry)
    }

    pub(super) fn around(entry: Arc<Entry>, memory: Memory) -> Self {
        let (now, sizes) = (
            entry.tiers.tick(),
            (memory.stored_bytes(), memory.held_bytes()),
        );
        // The caller may have queued writes of their own there, which the first copy must wait for.
        memory.tracker().record(&entry.home);
        entry.card.stamp(now);
        let mut state = entry.state.lock();
        state.usage.history = History::born(now);
        (state.stored_bytes, state.device_bytes) = sizes;
        state.copies.modified = sizes.0 > 0;
        let listing = entry.list(Shelf::Device, sizes.0, memory.place().address());
        state.copies.device = Some(Arc::new(Resident { memory, listing }));
        drop(state);
        entry.note_loosened();
        Self::new(entry)
    }

    /// The length in bytes.
    pub fn len(&self) -> u64 {
        self.0.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    /// The device that it belongs to.
    pub fn device(&self) -> Device {
        self.0.home.device()
    }

    /// The address that every pin of it has, if it [keeps one](Request::keep_address).
    pub fn kept_address(&self) -> Option<u64> {
        self.0.address
    }

    /// The fastest tier that has its contents now, or `None` if it is all zeros and takes no memory.
    pub fn tier(&self) -> Option<Tier> {
        let state = self.0.state.lock();
        let has = |&tier: &Tier| match tier {
            Tier::Device if state.lent => true,
            Tier::Host if state.copies.borrowed.is_some() => true,
            Tier::File if self.0.origin.is_some() => true,
            tier => state.copies.has(tier),
        };
        TIERS.into_iter().find(has)
    }

    /// Keeps it on the device, for work on `stream` that reads it. If it is away, this
    /// blocks until it is back, and evicts others to make room.
    ///
    /// # Errors
    /// [`Error::Pinned`] while it is pinned for writing, [`Error::ForeignHandle`] for
    /// another device's stream, the cause of a failed move, or as [`Stream::alloc`].
    #[inline]
    pub fn pin(&self, stream: &Stream) -> Result<PinRef, Error> {
        self.0.pin(stream, false).map(PinRef)
    }

    /// As [`Spillable::pin`], for work that writes. Its copies in lower tiers are freed.
    ///
    /// # Errors
    /// As [`Spillable::pin`], and [`Error::Pinned`] while it has any other pin.
    #[inline]
    pub fn pin_mut(&self, stream: &Stream) -> Result<PinMut, Error> {
        self.0
            .pin(stream, true)
            .map(|hold| PinMut(hold.into_writer()))
    }

    /// As [`Spillable::pin`], but it never waits for a stream or a disk.
    ///
    /// # Errors
    /// As [`PinSet::try_pin`].
    pub fn try_pin(&self, stream: &Stream) -> Result<PinRef, Error> {
        let Pins { mut reads, .. } = PinSet::new().read(self).try_pin(stream)?;
        Ok(reads.remove(0))
    }

    /// As [`Spillable::pin_mut`], but it never waits for a stream or a disk.
    ///
    /// # Errors
    /// As [`PinSet::try_pin`].
    pub fn try_pin_mut(&self, stream: &Stream) -> Result<PinMut, Error> {
        let Pins { mut writes, .. } = PinSet::new().write(self).try_pin(stream)?;
        Ok(writes.remove(0))
    }

    /// Moves it to `tier` and out of faster ones, and blocks until that is done. Copies
    /// in slower tiers are kept. A move to where it is does nothing.
    ///
    /// # Errors
    /// [`Error::Pinned`] for a move off the device, [`Error::InvalidArgument`] for a tier
    /// that the device was not given, or the cause of the failure. It is still whole.
    pub fn move_to(&self, tier: Tier) -> Result<(), Error> {
        let request = Request::new(self.len());
        match tier {
            Tier::Device => reclaiming(Step::Handler, &self.0.home, &request, || {
                self.0.move_to(tier, false)
            }),
            _ => self.0.move_to(tier, false),
        }
    }

    /// As [`Spillable::move_to`], on a worker thread. One buffer's moves run in order.
    /// Dropping the buffer cancels them.
    pub fn start_move_to(&self, tier: Tier) -> Pending {
        self.0.start(false, move |entry| entry.move_to(tier, true))
    }

    /// Starts to bring it to the device, beside whatever else runs, for a later pin on `stream`.
    /// Until that pin, it is evicted only if no other buffer can be.
    ///
    /// A pin that comes first, a discard or dropping the buffer cancels it; dropping the result doesn't.
    /// As for a pin, a stream that is being captured gives [`Error::Capturing`].
    pub fn prefetch(&self, stream: &Stream) -> Pending {
        let is_own = stream.require_same_device(&self.0.home);
        match is_own.and_then(|()| stream.enter()) {
            Ok(()) => self.0.prefetch(stream),
            Err(error) => Pending::ready(Err(error)),
        }
    }

    /// Frees every copy with no write. It then reads as zeros, or as its weight file.
    /// It never blocks: a move that is under way frees them as it ends.
    ///
    /// # Errors
    /// [`Error::Pinned`].
    pub fn discard(&self) -> Result<(), Error> {
        self.0.discard()
    }

    /// Says how readily it is to be evicted.
    pub fn hint(&self, eviction: Eviction) {
        let mut state = self.0.state.lock();
        state.usage.hint = eviction;
        self.0.refile(&state);
    }
}

impl Drop for Spillable {
    fn drop(&mut self) {
        self.0.state.lock().is_orphan = true;
    }
}

debug_as!(
    Spillable,
    |it| "Spillable({} bytes in {:?})",
    it.len(),
    it.tier()
);
