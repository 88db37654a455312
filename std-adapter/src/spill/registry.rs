//! Which buffers have a copy in each tier, and the figures that follow from that.

use super::TierStats;
use super::entry::Entry;
use super::forecast::Trend;
use super::policy::Preference;
use super::queues::{Card, Queues};
use crate::Name;
use crate::sys::{AtomicU64, Mutex, Ordering, StallClock, is_worker};
use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

/// A place where a [`Spillable`](crate::Spillable) can be, fastest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Tier {
    /// The device's own memory.
    Device,
    /// Host memory: pinned, on CUDA.
    Host,
    /// The scratch file, or the weight file that the buffer was made from.
    File,
}

pub(super) const TIERS: [Tier; 3] = [Tier::Device, Tier::Host, Tier::File];

/// A [`Tier`], or one of the two places that nothing is evicted from.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Shelf {
    Device,
    Host,
    File,
    Weights,
    Borrowed,
}

#[derive(Default)]
pub(super) struct Lists {
    /// By [`Shelf`]. That of the weights stays empty.
    pub queues: [Queues; 5],
    stats: [TierStats; 5],
    /// Those with a tag, wherever they are.
    tagged: BTreeMap<(Name, u64), Weak<Entry>>,
    pub trend: Trend,
    /// All the bytes ever evicted, by [`Tier`].
    pub evicted_bytes: [u64; 3],
}

impl Lists {
    /// How many buffers are on the device.
    pub fn resident(&self) -> u64 {
        self.stats[Shelf::Device as usize].buffers
    }

    pub fn resident_bytes(&self) -> u64 {
        self.stats[Shelf::Device as usize].stored_bytes
    }
}

/// An entry may be dropped with the last handle that is taken from here, so none
/// is dropped under the lock.
pub(super) struct Registry {
    pub lists: Mutex<Lists>,
    /// The device's count.
    departures: Arc<AtomicU64>,
}

impl StallClock for Registry {
    fn note_stall(&self, time: Duration) {
        self.add_stall(Shelf::Device, time);
    }
}

/// Keeps a copy on its shelf until it is dropped.
pub(super) struct Listing {
    registry: Arc<Registry>,
    shelf: Shelf,
    id: u64,
    /// `None` once it is out of the figures.
    counted_bytes: Option<u64>,
}

impl Registry {
    pub fn new(departures: Arc<AtomicU64>) -> Self {
        let lists = Mutex::default();
        Self { lists, departures }
    }

    /// Lists a copy of `bytes`, which is at `address` if it is in memory.
    pub fn list(
        self: &Arc<Self>,
        card: &Arc<Card>,
        shelf: Shelf,
        bytes: u64,
        address: Option<u64>,
    ) -> Listing {
        let mut lists = self.lists.lock();
        lists.stats[shelf as usize].count(1, bytes);
        if shelf != Shelf::Weights {
            lists.queues[shelf as usize].insert(card, Preference::Normal, bytes, address);
        }
        Listing {
            registry: self.clone(),
            shelf,
            id: card.id,
            counted_bytes: Some(bytes),
        }
    }

    /// How many buffers have left the device, by eviction or otherwise.
    #[inline]
    pub fn departures(&self) -> u64 {
        self.departures.load(Ordering::Acquire)
    }

    pub fn add_tagged(&self, tag: Name, card: &Card) {
        (self.lists.lock().tagged).insert((tag, card.id), card.entry.clone());
    }

    pub fn remove_tagged(&self, tag: Name, card: &Card) {
        self.lists.lock().tagged.remove(&(tag, card.id));
    }

    /// Oldest first.
    pub fn tagged(&self, tag: Name) -> Vec<Arc<Entry>> {
        let lists = self.lists.lock();
        (lists.tagged.range((tag, 0)..=(tag, u64::MAX)))
            .filter_map(|it| it.1.upgrade())
            .collect()
    }

    pub fn stats(&self) -> [TierStats; 5] {
        self.lists.lock().stats
    }

    /// Runs a copy of `len` bytes, and counts it.
    pub fn copying<T, E>(
        &self,
        (from, to): (Shelf, Shelf),
        len: u64,
        copy: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        let copied = self.stalling(from.max(to), copy)?;
        let stats = &mut self.lists.lock().stats;
        stats[from as usize].read_bytes += len;
        stats[to as usize].written_bytes += len;
        Ok(copied)
    }

    /// Runs something that blocks, and counts the time unless a worker spends it.
    pub fn stalling<T>(&self, shelf: Shelf, wait: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let outcome = wait();
        self.add_stall(shelf, start.elapsed());
        outcome
    }

    fn add_stall(&self, shelf: Shelf, time: Duration) {
        if !is_worker() {
            self.lists.lock().stats[shelf as usize].stalled += time;
        }
    }
}

impl TierStats {
    fn count(&mut self, buffers: u64, bytes: u64) {
        self.buffers += buffers;
        self.stored_bytes += bytes;
        self.peak_stored_bytes = self.peak_stored_bytes.max(self.stored_bytes);
    }
}

impl Listing {
    /// For a sparse buffer, whose backed bytes change.
    pub fn resize(&mut self, bytes: u64) {
        let (mut lists, shelf) = (self.registry.lists.lock(), self.shelf as usize);
        lists.stats[shelf].stored_bytes -= self.counted_bytes.replace(bytes).unwrap_or(0);
        lists.stats[shelf].count(0, bytes);
        lists.queues[shelf].resize(self.id, bytes);
    }

    /// Takes it out of the figures, and leaves it on its list.
    pub fn stop_counting(&mut self) {
        if let Some(bytes) = self.counted_bytes.take() {
            let stats = &mut self.registry.lists.lock().stats[self.shelf as usize];
            stats.buffers -= 1;
            stats.stored_bytes -= bytes;
        }
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        self.stop_counting();
        let mut lists = self.registry.lists.lock();
        lists.queues[self.shelf as usize].remove(self.id);
        if self.shelf == Shelf::Device {
            self.registry.departures.fetch_add(1, Ordering::Release);
        }
    }
}
