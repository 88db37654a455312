//! What a device says about its memory.

use crate::{BlockInfo, Corruption, Device, DeviceStats, ScopeStats, TagStats};

/// Measures a device from when it was made until it is dropped: see [`Device::begin_scope`].
#[derive(Debug)]
pub struct StatsScope {
    device: Device,
    place: usize,
}

impl StatsScope {
    /// The figures so far.
    pub fn stats(&self) -> ScopeStats {
        self.device
            .pool()
            .with_scopes(|open| open[self.place].unwrap_or_default())
    }
}

impl Drop for StatsScope {
    fn drop(&mut self) {
        self.device
            .pool()
            .with_scopes(|open| open[self.place] = None);
    }
}

impl Device {
    /// The device's figures. This walks every block and polls the streams, so it is
    /// for reports: [`Device::held_budget`] gives the bytes held in constant time.
    pub fn stats(&self) -> DeviceStats {
        self.pool().stats()
    }

    /// Lowers every peak, those of tags too, to the current value.
    pub fn reset_peaks(&self) {
        self.pool().drain_caches();
        self.pool().with_reaped_pool(|pool| pool.reset_peaks());
    }

    /// The figures of each tag, in order of name.
    pub fn tags(&self) -> Vec<TagStats> {
        self.pool().with_reaped_pool(|pool| pool.tags().collect())
    }

    /// Every block, live or free. Caches are emptied first.
    pub fn blocks(&self) -> Vec<BlockInfo> {
        self.pool().drain_caches();
        let mut blocks = Vec::new();
        (self.pool()).with_reaped_pool(|pool| pool.walk(|block| blocks.push(block)));
        blocks
    }

    /// Checks every invariant of the pool, in time linear in the number of blocks.
    ///
    /// # Errors
    /// The first that is broken, which is a bug in stowmem.
    pub fn check(&self) -> Result<(), Corruption> {
        self.pool().with_pool(|pool| pool.check())
    }

    /// Starts to measure peaks and totals afresh, for all threads, without disturbing
    /// [`Device::stats`]. Scopes may nest and overlap. While one is open, small
    /// buffers skip their streams' caches, which is slower.
    #[must_use = "the scope ends when it is dropped"]
    pub fn begin_scope(&self) -> StatsScope {
        let place = self.pool().with_scopes(|open| {
            let place = open.iter().position(Option::is_none).unwrap_or(open.len());
            open.resize(open.len().max(place + 1), None);
            open[place] = Some(ScopeStats::default());
            place
        });
        let device = self.clone();
        StatsScope { device, place }
    }

    /// The blocks of the buffers that have not been freed, with their tags. Each prints
    /// as a line. A small untagged buffer's length is given as its block's size.
    pub fn leaks(&self) -> Vec<BlockInfo> {
        self.pool().live_blocks()
    }
}
