//! What a device says about its memory.

use crate::Device;
use std::fmt;
use stowmem_core::{BlockInfo, Corruption, TagStats};

/// A device's figures at one moment.
///
/// The bytes held are those handed out, plus those cached, plus those waiting,
/// plus those idle. The peaks of requested and handed-out bytes count cached
/// blocks and those that several streams have yet to finish with, at their full size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceStats {
    /// The live buffers, but for empty ones.
    pub buffers: u64,
    /// The sum of their lengths.
    pub requested_bytes: u64,
    /// The sum of their blocks' sizes: their lengths, rounded up.
    pub handed_out_bytes: u64,
    /// Freed small blocks that streams keep for themselves.
    pub cached_bytes: u64,
    /// Freed bytes that queued work may still be using.
    pub waiting_bytes: u64,
    /// Free bytes that any stream could use now.
    pub idle_bytes: u64,
    /// The bytes held from the backend.
    pub held_bytes: u64,
    /// The largest free block.
    pub largest_free_bytes: u64,
    /// The most requested bytes since peaks were reset.
    pub peak_requested_bytes: u64,
    /// The most handed-out bytes since peaks were reset.
    pub peak_handed_out_bytes: u64,
    /// The most held bytes since peaks were reset.
    pub peak_held_bytes: u64,
    /// How many buffers were ever allocated, but for empty ones.
    pub allocations: u64,
    /// All the bytes ever given back to the backend.
    pub given_back_bytes: u64,
    /// The host memory that the pool's tables occupy, and that of failed copies which may yet run.
    pub bookkeeping_bytes: u64,
}

impl Device {
    /// The device's figures. This walks every block and polls the streams, so it is
    /// for reports: [`Device::held_budget`] gives the bytes held in constant time.
    pub fn stats(&self) -> DeviceStats {
        let central = &mut *self.shared().central.lock();
        central.reap();
        let pool = central.pool.stats();
        let survey = central.pool.survey(&mut central.lines.progress(None));
        // All are locked together, so that a block on its way between two is not counted twice.
        let caches: Vec<_> = central
            .lines
            .slots
            .iter()
            .map(|slot| slot.cache.lock())
            .collect();
        let over_caches = |figure: fn(&crate::cache::Cache) -> u64| {
            caches
                .iter()
                .fold(0u64, |sum, cache| sum.wrapping_add(figure(cache)))
        };
        let cached_bytes = over_caches(|cache| cache.idle_bytes());
        let deferred_bytes: u64 = central
            .deferred
            .iter()
            .map(|deferred| deferred.block.size())
            .sum();
        let deferred_requested: u64 = central
            .deferred
            .iter()
            .map(|deferred| deferred.requested_bytes)
            .sum();
        let leaving_bytes = central.leaving.bytes();
        let deferred_bytes = deferred_bytes + leaving_bytes;
        let deferred_requested = deferred_requested + leaving_bytes;
        // Free addresses whose pages have moved elsewhere hold nothing.
        let waiting_bytes = survey.waiting_bytes.min(pool.idle_bytes());
        DeviceStats {
            buffers: pool.blocks.current
                - over_caches(|cache| cache.idle_blocks())
                - central.deferred.iter().len() as u64,
            requested_bytes: pool.requested_bytes.current
                - cached_bytes
                - deferred_requested
                - over_caches(|cache| cache.padding_bytes),
            handed_out_bytes: pool.handed_out_bytes.current - cached_bytes - deferred_bytes,
            cached_bytes,
            waiting_bytes: waiting_bytes + deferred_bytes,
            idle_bytes: pool.idle_bytes() - waiting_bytes,
            held_bytes: pool.held_bytes.current,
            largest_free_bytes: survey.largest_free_bytes,
            peak_requested_bytes: pool.requested_bytes.peak,
            peak_handed_out_bytes: pool.handed_out_bytes.peak,
            peak_held_bytes: pool.held_bytes.peak,
            allocations: pool.blocks.total + over_caches(|cache| cache.hits),
            given_back_bytes: pool.given_back_bytes,
            bookkeeping_bytes: (central.pool.bookkeeping_bytes() + central.stranded.bytes()) as u64,
        }
    }

    /// Lowers every peak, those of tags too, to the current value.
    pub fn reset_peaks(&self) {
        let mut central = self.shared().central.lock();
        central.drain_caches();
        central.reap();
        central.pool.reset_peaks();
    }

    /// The figures of each tag, in order of name.
    pub fn tags(&self) -> Vec<TagStats> {
        let mut central = self.shared().central.lock();
        central.reap();
        central.pool.tags().collect()
    }

    /// Every block, live or free. Caches are emptied first.
    pub fn blocks(&self) -> Vec<BlockInfo> {
        let mut central = self.shared().central.lock();
        central.drain_caches();
        central.reap();
        let mut blocks = Vec::new();
        central.pool.walk(|block| blocks.push(block));
        blocks
    }

    /// Checks every invariant of the pool, in time linear in the number of blocks.
    ///
    /// # Errors
    /// The first that is broken, which is a bug in stowmem.
    pub fn check(&self) -> Result<(), Corruption> {
        self.shared().central.lock().pool.check()
    }
}

impl fmt::Display for DeviceStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{} buffers, of {} allocated in all",
            self.buffers, self.allocations
        )?;
        for (label, now, peak) in [
            ("requested", self.requested_bytes, self.peak_requested_bytes),
            (
                "handed out",
                self.handed_out_bytes,
                self.peak_handed_out_bytes,
            ),
            ("held", self.held_bytes, self.peak_held_bytes),
        ] {
            writeln!(f, "{label:12} {now:14} bytes, peak {peak}")?;
        }
        for (label, bytes) in [
            ("cached", self.cached_bytes),
            ("waiting", self.waiting_bytes),
            ("idle", self.idle_bytes),
            ("largest free", self.largest_free_bytes),
        ] {
            writeln!(f, "{label:12} {bytes:14} bytes")?;
        }
        write!(f, "{:12} {:14} bytes", "given back", self.given_back_bytes)
    }
}
