//! Which buffers have a copy in each tier, and the figures that follow from that.

use super::entry::Entry;
use crate::Device;
use crate::sys::{AtomicU64, Mutex, Ordering, StallClock, is_worker};
use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

/// The most buffers that one look for victims weighs.
const SAMPLE: usize = 1024;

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

/// The spillable buffers' use of one tier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TierStats {
    /// How many have a copy here. One buffer can have a copy in several tiers.
    pub buffers: u64,
    /// The sum of their lengths.
    pub stored_bytes: u64,
    /// The most that has ever been.
    pub peak_stored_bytes: u64,
    /// All the bytes ever copied into the tier.
    pub written_bytes: u64,
    /// All the bytes ever copied out of it.
    pub read_bytes: u64,
    /// How long callers have blocked on copies for which this was the slower tier.
    /// For the device, how long they have waited for moves that others began.
    pub stalled: Duration,
}

/// A device's figures for spilling.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SpillStats {
    /// Of the device's memory.
    pub device: TierStats,
    /// Of host memory.
    pub host: TierStats,
    /// Of the scratch file.
    pub file: TierStats,
    /// Of weight files, which are only read.
    pub weights: TierStats,
}

impl fmt::Display for SpillStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let columns = [
            "buffers",
            "stored bytes",
            "peak",
            "written bytes",
            "read bytes",
        ];
        let cell = |text: &dyn fmt::Display| format!(" {text:>14}");
        let heads = columns.map(|name| cell(&name)).concat();
        write!(f, "{:8}{heads} {:>10}", "", "stalled")?;
        let tiers = [self.device, self.host, self.file, self.weights];
        for (name, tier) in ["device", "host", "file", "weights"].into_iter().zip(tiers) {
            let stored = [tier.buffers, tier.stored_bytes, tier.peak_stored_bytes];
            let figures = stored.iter().chain([&tier.written_bytes, &tier.read_bytes]);
            let cells: String = figures.map(|figure| cell(figure)).collect();
            write!(f, "\n{name:8}{cells} {:>10.1?}", tier.stalled)?;
        }
        Ok(())
    }
}

/// A [`Tier`], with weight files apart from the scratch file.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Shelf {
    Device,
    Host,
    File,
    Weights,
}

#[derive(Default)]
struct List {
    entries: BTreeMap<u64, Weak<Entry>>,
    /// Where the next sample starts.
    hand: u64,
    stats: TierStats,
}

#[derive(Default)]
struct Lists {
    shelves: [List; 4],
    /// Those with a tag, wherever they are.
    tagged: BTreeMap<u64, Weak<Entry>>,
    last_key: u64,
}

/// An entry may be dropped with the last handle that is taken from here, so none
/// is dropped under the lock.
pub(super) struct Registry {
    lists: Mutex<Lists>,
    /// The device's count.
    departures: Arc<AtomicU64>,
}

impl StallClock for Registry {
    fn note_stall(&self, time: Duration) {
        self.add_stall(Shelf::Device, time);
    }
}

/// Keeps a buffer on a list until it is dropped.
pub(super) struct Listing {
    registry: Arc<Registry>,
    shelf: Option<Shelf>,
    key: u64,
    /// `None` once it is out of the figures.
    counted_bytes: Option<u64>,
}

impl Registry {
    pub fn new(departures: Arc<AtomicU64>) -> Self {
        let lists = Mutex::default();
        Self { lists, departures }
    }

    /// Lists a copy of `entry` on `shelf`; with `None`, lists it among the tagged.
    pub(super) fn list(
        self: &Arc<Self>,
        entry: Weak<Entry>,
        len: u64,
        shelf: Option<Shelf>,
    ) -> Listing {
        let lists = &mut *self.lists.lock();
        lists.last_key += 1;
        let entries = match shelf {
            None => &mut lists.tagged,
            Some(shelf) => {
                let List { entries, stats, .. } = &mut lists.shelves[shelf as usize];
                stats.buffers += 1;
                stats.stored_bytes += len;
                stats.peak_stored_bytes = stats.peak_stored_bytes.max(stats.stored_bytes);
                entries
            }
        };
        entries.insert(lists.last_key, entry);
        Listing {
            registry: self.clone(),
            shelf,
            key: lists.last_key,
            counted_bytes: Some(len),
        }
    }

    /// How many buffers have left the device, by eviction or otherwise.
    #[inline]
    pub fn departures(&self) -> u64 {
        self.departures.load(Ordering::Acquire)
    }

    pub(super) fn tagged(&self) -> Vec<Arc<Entry>> {
        let lists = self.lists.lock();
        lists.tagged.values().filter_map(Weak::upgrade).collect()
    }

    /// The next buffers on `shelf`, in turn, or `all` of them. Says whether any were left out.
    pub(super) fn sample(&self, shelf: Shelf, all: bool) -> (Vec<Arc<Entry>>, bool) {
        let List { entries, hand, .. } = &mut self.lists.lock().shelves[shelf as usize];
        let most = if all { usize::MAX } else { SAMPLE };
        let in_turn = entries.range(*hand..).chain(entries.range(..*hand));
        let mut sample = Vec::with_capacity(entries.len().min(most));
        for (key, entry) in in_turn.take(most) {
            sample.extend(entry.upgrade());
            *hand = key + 1;
        }
        (sample, entries.len() > most)
    }

    /// Runs a copy of `len` bytes, and counts it.
    pub fn copying<T, E>(
        &self,
        (from, to): (Shelf, Shelf),
        len: u64,
        copy: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        let copied = self.stalling(from.max(to), copy)?;
        let shelves = &mut self.lists.lock().shelves;
        shelves[from as usize].stats.read_bytes += len;
        shelves[to as usize].stats.written_bytes += len;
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
            self.lists.lock().shelves[shelf as usize].stats.stalled += time;
        }
    }
}

impl Listing {
    /// Takes it out of the figures, and leaves it on its list.
    pub fn stop_counting(&mut self) {
        if let Some((shelf, bytes)) = self.shelf.zip(self.counted_bytes.take()) {
            let stats = &mut self.registry.lists.lock().shelves[shelf as usize].stats;
            stats.buffers -= 1;
            stats.stored_bytes -= bytes;
        }
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        self.stop_counting();
        let lists = &mut *self.registry.lists.lock();
        let Some(shelf) = self.shelf else {
            lists.tagged.remove(&self.key);
            return;
        };
        lists.shelves[shelf as usize].entries.remove(&self.key);
        if shelf == Shelf::Device {
            self.registry.departures.fetch_add(1, Ordering::Release);
        }
    }
}

impl Device {
    /// The figures of each tier, all read at one moment.
    pub fn spill_stats(&self) -> SpillStats {
        let Ok(tiers) = super::Tiers::of(self.device_state()) else {
            return SpillStats::default();
        };
        let lists = tiers.registry.lists.lock();
        let [device, host, file, weights] = lists.shelves.each_ref().map(|list| list.stats);
        SpillStats {
            device,
            host,
            file,
            weights,
        }
    }
}
