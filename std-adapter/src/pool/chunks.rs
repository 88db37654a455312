//! Reserved addresses, and the chunks that back them and leave them in stream order.
//!
//! K1. A released chunk stays mapped, and live in the pool, until the work
//!     before its release has ended. Until then its range can take it back.
//! K2. Addresses stay reserved for as long as anything is mapped in them.
//! K3. A chunk that the backend would not unmap or destroy stays listed and
//!     counted, and is tried again.

use super::{Session, SharedPool};
use crate::sys::AnyBackend;
use crate::timeline::{Deferred, Fence, Key};
use crate::{Backend, Error};
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Arc;
use stowmem_core::Request;
use stowmem_core::backend::Pages;
use stowmem_core::internal::{LentChunk, PoolLock, SharedCalls, Turn};

/// Mapped chunks, by offset.
pub(crate) type Chunks = BTreeMap<u64, LentChunk>;

/// One reservation of addresses.
pub(crate) struct AddressRange {
    backend: AnyBackend,
    pub address: u64,
    pub size: u64,
}

pub(crate) fn pages_of(backend: &dyn Backend) -> Result<&dyn Pages, Error> {
    backend.pages().ok_or(Error::Unsupported("pages"))
}

impl AddressRange {
    /// `size` is a multiple of the page size.
    pub fn reserve(backend: &AnyBackend, size: u64) -> Result<Self, Error> {
        Ok(Self {
            address: pages_of(backend)?.reserve(size)?,
            backend: backend.clone(),
            size,
        })
    }
}

impl Drop for AddressRange {
    fn drop(&mut self) {
        // SAFETY: by K2 nothing is mapped here. A drop has nobody to report to.
        let _ = pages_of(&self.backend)
            .and_then(|pages| unsafe { pages.unreserve(self.address, self.size) });
    }
}

/// Where a released chunk is mapped. If it stays so, its range is kept for good (K2).
type Place = (u64, ManuallyDrop<Arc<AddressRange>>);

/// A device's released chunks that are not yet back with the backend.
#[derive(Default)]
pub(crate) struct Released {
    pub(super) chunks: Deferred<(LentChunk, Option<Place>)>,
    /// The mapped ones, by address. `None` is one that a thread is unmapping now.
    mapped: BTreeMap<u64, Option<Key>>,
    pub(super) bytes: u64,
}

impl Released {
    fn list(&mut self, lent: LentChunk, place: Option<Place>, fences: Vec<Fence>) {
        let address = place.as_ref().map(|place| place.0);
        let key = self.chunks.push((lent, place), fences);
        self.mapped.extend(address.map(|it| (it, Some(key))));
    }

    fn add(&mut self, range: &Arc<AddressRange>, chunks: Chunks, fences: &[Fence]) {
        for (offset, lent) in chunks {
            self.bytes += lent.chunk().size;
            let place = (range.address + offset, ManuallyDrop::new(range.clone()));
            self.list(lent, Some(place), fences.to_vec());
        }
    }
}

impl SharedPool {
    /// Lists chunks to leave `range` after `fences`. The next reap may give them back.
    pub fn release_chunks(&self, range: &Arc<AddressRange>, chunks: Chunks, fences: &[Fence]) {
        self.lock().released.add(range, chunks, fences);
    }
}

impl Session<'_> {
    /// Takes back the released chunks at `offsets` that are still mapped.
    pub fn revive(
        &mut self,
        range: &AddressRange,
        offsets: &Range<u64>,
        revived: &mut Chunks,
    ) -> Result<(), Error> {
        let addresses = range.address + offsets.start..range.address + offsets.end;
        while let Some((&address, &key)) = self.released.mapped.range(addresses.clone()).next() {
            let Some(((lent, place), _)) = key.and_then(|key| self.released.chunks.remove(key))
            else {
                // Whoever is unmapping it has a turn, so this makes the attempt wait for them.
                return self.take_turn(Turn::Alone);
            };
            self.released.mapped.remove(&address);
            self.released.bytes -= lent.chunk().size;
            drop(place.map(|place| ManuallyDrop::into_inner(place.1)));
            revived.insert(address - range.address, lent);
        }
        Ok(())
    }

    /// Maps a new chunk at each of `places`, where nothing is mapped, or else at none. They come to `bytes`.
    pub fn back(
        &mut self,
        range: &Arc<AddressRange>,
        bytes: u64,
        places: impl Iterator<Item = Range<u64>>,
        request: Request<'_>,
    ) -> Result<Chunks, Error> {
        self.make_room(bytes)?;
        let mut chunks = Chunks::new();
        let (mut places, mut row) = (places.peekable(), Vec::new());
        while let Some(Range { start, end }) = places.next() {
            let lent = self.lend_chunk(request.with_size(end - start));
            let mut outcome = lent.map(|lent| row.push((start, lent)));
            if places.peek().is_none_or(|next| next.start != end) {
                outcome = outcome.and_then(|()| self.map_row(range.address, &mut row, &mut chunks));
            }
            if let Err(error) = outcome {
                for (_, lent) in row {
                    self.released.bytes += lent.chunk().size;
                    self.released.list(lent, None, Vec::new());
                }
                self.released.add(range, chunks, &[]);
                self.released.chunks.advance(|_| false);
                self.give_back_chunks();
                return Err(error);
            }
        }
        Ok(chunks)
    }

    /// Maps new chunks that lie side by side at offsets from `base`, and moves them from `row` to `mapped`.
    fn map_row(
        &mut self,
        base: u64,
        row: &mut Vec<(u64, LentChunk)>,
        mapped: &mut Chunks,
    ) -> Result<(), Error> {
        let chunks: Vec<_> = row.iter().map(|it| it.1.chunk()).collect();
        let (mut done, mut outcome) = (0, Ok(()));
        while let (Some(&(offset, _)), Ok(())) = (row.get(done), outcome) {
            // SAFETY: the chunks are new, and the addresses are the caller's and vacant.
            let count = self.unlocked(|backend, _| unsafe {
                pages_of(backend)?.map_row(base + offset, &chunks[done..])
            });
            outcome = count.map(|count| done += count);
        }
        mapped.extend(row.drain(..done));
        outcome
    }

    /// Gives back the released chunks that were last found to be due.
    pub(super) fn give_back_chunks(&mut self) {
        self.has_swept = true;
        while let Some(((lent, place), _)) = self.released.chunks.pop_due() {
            self.joining(|session| session.give_back(lent, place));
        }
    }

    fn give_back(&mut self, lent: LentChunk, mut place: Option<Place>) {
        let chunk = lent.chunk();
        if let Some((address, _)) = place {
            self.released.mapped.insert(address, None);
            // SAFETY: by K1 the chunk is mapped there, and its work has ended.
            let unmapped =
                self.unlocked(|backend, _| unsafe { pages_of(backend)?.unmap(address, chunk) });
            self.released.mapped.remove(&address);
            let Some((_, range)) = place.take_if(|_| unmapped.is_ok()) else {
                return self.released.list(lent, place, Vec::new());
            };
            if let Some(last) = Arc::into_inner(ManuallyDrop::into_inner(range)) {
                self.away(|| drop(last));
            }
        }
        // SAFETY: it is mapped nowhere.
        match unsafe { self.return_chunk(lent) } {
            Ok(()) => self.released.bytes -= chunk.size,
            Err(refused) => self.released.list(refused.value, None, Vec::new()),
        }
    }
}
