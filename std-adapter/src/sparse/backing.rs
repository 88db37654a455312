//! Reserved addresses, and the chunks that leave them in stream order.
//!
//! K1. A released chunk stays mapped, and live in the pool, until the work
//!     before its release has ended. Until then its range can take it back.
//! K2. Addresses stay reserved for as long as anything is mapped in them.
//! K3. A chunk that the backend would not unmap or destroy stays listed and
//!     counted, and is tried again.

use crate::Error;
use crate::central::{Central, DevicePool};
use crate::device::AnyBackend;
use crate::line::Fence;
use crate::uses::Uses;
use std::collections::BTreeMap;
use std::mem::take;
use std::ops::Range;
use std::sync::Arc;
use stowmem_core::backend::Pages;
use stowmem_core::internal::{LentChunk, PoolInternals};
use stowmem_core::{Progress, Request};

/// Mapped chunks, by offset.
pub(crate) type Chunks = BTreeMap<u64, LentChunk>;

/// One reservation of addresses.
pub(crate) struct Space {
    backend: AnyBackend,
    pub address: u64,
    pub size: u64,
}

pub(crate) fn pages_of(backend: &AnyBackend) -> Result<&dyn Pages, Error> {
    backend.pages().ok_or(Error::Unsupported("pages"))
}

impl Space {
    /// `size` is a multiple of the page size.
    pub fn reserve(backend: &AnyBackend, size: u64) -> Result<Self, Error> {
        Ok(Self {
            address: pages_of(backend)?.reserve(size)?,
            backend: backend.clone(),
            size,
        })
    }

    /// Maps a new chunk at `offset`, where nothing is mapped.
    pub fn back(
        &self,
        offset: u64,
        request: Request<'_>,
        pool: &mut DevicePool,
        progress: &mut dyn Progress,
        loose: &mut Vec<LentChunk>,
    ) -> Result<LentChunk, Error> {
        let pages = pages_of(&self.backend)?;
        let lent = pool.lend_chunk(request, progress)?;
        // SAFETY: the chunk is new, and the addresses are ours and vacant.
        match unsafe { pages.map(self.address + offset, lent.chunk()) } {
            Ok(()) => Ok(lent),
            Err(error) => {
                loose.push(lent);
                Err(error)
            }
        }
    }
}

impl Drop for Space {
    fn drop(&mut self) {
        // SAFETY: by K2 nothing is mapped here. A drop has nobody to report to.
        let _ = pages_of(&self.backend)
            .and_then(|pages| unsafe { pages.unreserve(self.address, self.size) });
    }
}

/// The chunks that one call has taken so far. Unless it keeps them, they leave again: after
/// an error, or a panic in the user's handler.
pub(crate) struct Taken<'a> {
    space: &'a Arc<Space>,
    uses: &'a Uses,
    /// Those that were leaving, and may still have work on them.
    pub revived: Chunks,
    pub new: Chunks,
    /// Those that the backend would not map.
    pub loose: Vec<LentChunk>,
}

impl<'a> Taken<'a> {
    /// Starts with the chunks in `range` that have yet to leave.
    pub fn new(space: &'a Arc<Space>, uses: &'a Uses, range: &Range<u64>) -> Self {
        Self {
            space,
            uses,
            revived: (uses.home.shared().central.lock().leaving).revive(space, range),
            new: Chunks::new(),
            loose: Vec::new(),
        }
    }

    pub fn keep(mut self) -> Chunks {
        self.new.append(&mut self.revived);
        take(&mut self.new)
    }
}

impl Drop for Taken<'_> {
    fn drop(&mut self) {
        if self.revived.is_empty() && self.new.is_empty() && self.loose.is_empty() {
            return;
        }
        let fences = self.uses.fences();
        let mut central = self.uses.home.shared().central.lock();
        let leaving = &mut central.leaving;
        leaving.add(self.space, take(&mut self.revived), fences);
        leaving.add(self.space, take(&mut self.new), Vec::new());
        leaving.loose.append(&mut self.loose);
        central.reap_chunks();
    }
}

/// The chunks of one release.
struct Release {
    space: Arc<Space>,
    chunks: Chunks,
    fences: Vec<Fence>,
}

/// A device's released chunks that are not yet back with the backend.
#[derive(Default)]
pub(crate) struct Leaving {
    releases: Vec<Release>,
    /// Mapped nowhere.
    loose: Vec<LentChunk>,
}

impl Leaving {
    pub fn add(&mut self, space: &Arc<Space>, chunks: Chunks, fences: Vec<Fence>) {
        if !chunks.is_empty() {
            self.releases.push(Release {
                space: space.clone(),
                chunks,
                fences,
            });
        }
    }

    /// Takes back the chunks in `range` that are still mapped.
    fn revive(&mut self, space: &Arc<Space>, range: &Range<u64>) -> Chunks {
        let mut revived = Chunks::new();
        self.releases.retain_mut(|release| {
            if Arc::ptr_eq(&release.space, space) {
                let mut within = release.chunks.split_off(&range.start);
                release.chunks.append(&mut within.split_off(&range.end));
                revived.append(&mut within);
            }
            !release.chunks.is_empty()
        });
        revived
    }

    /// The work that keeps chunks mapped, oldest first.
    pub fn fences(&self) -> impl Iterator<Item = &Fence> {
        self.releases.iter().flat_map(|release| &release.fences)
    }

    pub fn bytes(&self) -> u64 {
        let mapped = (self.releases.iter()).flat_map(|release| release.chunks.values());
        mapped
            .chain(&self.loose)
            .map(|lent| lent.chunk().size)
            .sum()
    }

    /// Gives back the chunks whose fences `is_over` says have all finished.
    fn give_back(&mut self, pool: &mut DevicePool, mut is_over: impl FnMut(&Fence) -> bool) {
        self.releases.retain_mut(|release| {
            release.fences.retain(|fence| !is_over(fence));
            while release.fences.is_empty()
                && let Some(entry) = release.chunks.last_entry()
            {
                let address = release.space.address + entry.key();
                // SAFETY: by K1 the chunk is mapped there, and its work has ended.
                let unmap =
                    |pages: &dyn Pages| unsafe { pages.unmap(address, entry.get().chunk()) };
                if pages_of(&release.space.backend).and_then(unmap).is_err() {
                    break;
                }
                self.loose.push(entry.remove());
            }
            !release.chunks.is_empty()
        });
        for lent in take(&mut self.loose) {
            // SAFETY: a loose chunk is mapped nowhere.
            if let Err(refused) = unsafe { pool.return_chunk(lent) } {
                self.loose.push(refused.value);
            }
        }
    }

    /// Gives everything back, as the device is dropped with all its work ended.
    pub fn give_back_all(&mut self, pool: &mut DevicePool) {
        self.give_back(pool, |_| true);
    }
}

impl Drop for Leaving {
    fn drop(&mut self) {
        // K2: what is still mapped keeps its addresses for good.
        (self.releases.drain(..)).for_each(|release| std::mem::forget(release.space));
    }
}

impl Central {
    /// Gives back the released chunks whose work has ended.
    pub fn reap_chunks(&mut self) {
        let mut round = self.lines.progress(None);
        (self.leaving).give_back(&mut self.pool, |fence| round.fence_is_finished(fence));
    }
}
