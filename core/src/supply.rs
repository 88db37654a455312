//! How a placement gets memory and gives it back, so that all of it is counted.
//!
//! S1. Bytes are charged before the backend is asked for them, and refunded after it has taken
//!     them back. So a limit holds even while several threads are in the backend.
//! S2. A placement keeps the backend's safety rules: it gives back only what it got here,
//!     once, with no live block in it.

#![allow(unsafe_code, reason = "memory goes back to the backend here")]

use crate::backend::{Backend, Chunk, Pages, Region};
use crate::{Error, Mark, Progress, Request};

/// A backend with a pool's limit and accounts.
pub trait Supply {
    fn backend(&self) -> &dyn Backend;

    /// The bytes held from the backend now, with those that are expected from it.
    fn held_bytes(&self) -> u64;

    /// The most bytes that the limits on held memory would allow on top of
    /// those held now; `u64::MAX` with no limit.
    fn headroom_bytes(&self) -> u64;

    /// What the limits on held memory would say to `bytes` more, if that is no.
    fn refusal(&self, bytes: u64) -> Option<Error>;

    /// The most bytes that were handed out at once, or the bytes held after a later trim if that is less.
    fn live_peak_bytes(&self) -> u64;

    /// The bytes handed out now.
    fn live_bytes(&self) -> u64;

    /// Charges bytes that the backend is about to be asked for. One of the next two follows.
    fn expect(&mut self, bytes: u64) -> Result<(), Error>;

    fn note_refused(&mut self, bytes: u64);

    /// Counts a region or a chunk as held. `mark` is the work that came with it.
    fn note_got(&mut self, bytes: u64, mark: Mark);

    fn note_returned(&mut self, bytes: u64);
}

/// A way to call the backend of a [`Supply`]. What fails to go back is still held.
pub(crate) trait BackendCalls {
    fn supply_mut(&mut self) -> &mut dyn Supply;

    /// Runs `call`, which gets, maps or gives back memory.
    fn call_backend<T>(
        &mut self,
        call: impl FnOnce(&dyn Backend, &mut dyn Progress) -> Result<T, Error>,
    ) -> Result<T, Error>;

    fn call_pages<T>(
        &mut self,
        call: impl FnOnce(&dyn Pages) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.call_backend(|backend, _| call(backend.pages().ok_or(Error::Unsupported("pages"))?))
    }

    fn acquire(&mut self, request: Request<'_>) -> Result<Region, Error> {
        let expected = request.rounded_size(self.supply_mut().backend().granule())?;
        self.supply_mut().expect(expected)?;
        let region = self.call_backend(|backend, progress| backend.acquire_with(request, progress));
        // A backend may give more than it was asked for, and that is charged too.
        let region = region.and_then(|region| {
            let charged = self.supply_mut().expect(region.size - expected);
            charged.map(|()| region).inspect_err(|_| {
                // SAFETY: the region is just as the backend gave it, and was never used.
                // If the backend won't have it back, there is nothing more to try.
                let _ = self.call_backend(|backend, _| unsafe { backend.release(region) });
            })
        });
        match region {
            Ok(region) => self.supply_mut().note_got(region.size, region.mark),
            Err(_) => self.supply_mut().note_refused(expected),
        }
        region
    }

    fn release(&mut self, region: Region) -> Result<(), Error> {
        // SAFETY: S2.
        self.call_backend(|backend, _| unsafe { backend.release(region) })?;
        self.supply_mut().note_returned(region.size);
        Ok(())
    }

    fn create_chunk(&mut self, size: u64) -> Result<Chunk, Error> {
        self.supply_mut().expect(size)?;
        let chunk = self.call_pages(|pages| pages.create(size));
        match chunk {
            Ok(_) => self.supply_mut().note_got(size, Mark::IDLE),
            Err(_) => self.supply_mut().note_refused(size),
        }
        chunk
    }

    fn destroy_chunk(&mut self, chunk: Chunk) -> Result<(), Error> {
        // SAFETY: S2.
        self.call_pages(|pages| unsafe { pages.destroy(chunk) })?;
        self.supply_mut().note_returned(chunk.size);
        Ok(())
    }
}

/// The calls of a placement that has its pool to itself.
struct Direct<'a>(&'a mut dyn Supply, &'a mut dyn Progress);

impl BackendCalls for Direct<'_> {
    fn supply_mut(&mut self) -> &mut dyn Supply {
        self.0
    }

    fn call_backend<T>(
        &mut self,
        call: impl FnOnce(&dyn Backend, &mut dyn Progress) -> Result<T, Error>,
    ) -> Result<T, Error> {
        call(self.0.backend(), self.1)
    }
}

impl dyn Supply + '_ {
    pub(crate) fn acquire(
        &mut self,
        request: Request<'_>,
        progress: &mut dyn Progress,
    ) -> Result<Region, Error> {
        Direct(self, progress).acquire(request)
    }

    pub(crate) fn release(&mut self, region: Region) -> Result<(), Error> {
        Direct(self, &mut ()).release(region)
    }
}
