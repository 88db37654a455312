//! A device's figures for spilling.

use super::Tiers;
use crate::Device;
use std::fmt;
use std::time::Duration;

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
    /// The memory or disk space that the tier takes, idle room included. For the device that is
    /// all that it holds, for plain buffers too, and for weight files it is 0.
    pub held_bytes: u64,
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
    /// Of the process's own memory, in which buffers wait while a pin exchanges them with every tier full.
    pub borrowed: TierStats,
}

impl fmt::Display for SpillStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let columns = [
            "buffers",
            "stored bytes",
            "peak",
            "held bytes",
            "written bytes",
            "read bytes",
        ];
        let cell = |text: &dyn fmt::Display| format!(" {text:>14}");
        let heads = columns.map(|name| cell(&name)).concat();
        write!(f, "{:8}{heads} {:>10}", "", "stalled")?;
        let tiers = [
            self.device,
            self.host,
            self.file,
            self.weights,
            self.borrowed,
        ];
        for (name, tier) in ["device", "host", "file", "weights", "borrowed"]
            .into_iter()
            .zip(tiers)
        {
            let stored = [
                tier.buffers,
                tier.stored_bytes,
                tier.peak_stored_bytes,
                tier.held_bytes,
            ];
            let figures = stored.iter().chain([&tier.written_bytes, &tier.read_bytes]);
            let cells: String = figures.map(|figure| cell(figure)).collect();
            write!(f, "\n{name:8}{cells} {:>10.1?}", tier.stalled)?;
        }
        Ok(())
    }
}

impl Device {
    /// The figures of each tier.
    pub fn spill_stats(&self) -> SpillStats {
        let Ok(tiers) = Tiers::of(self.device_state()) else {
            return SpillStats::default();
        };
        let [mut device, mut host, mut file, weights, mut borrowed] = tiers.registry.stats();
        device.held_bytes = self.held_budget().used_bytes();
        host.held_bytes = (tiers.host.as_ref()).map_or(0, |host| host.held_budget().used_bytes());
        file.held_bytes = tiers.everyone.file_budget().used_bytes();
        borrowed.held_bytes = borrowed.stored_bytes;
        SpillStats {
            device,
            host,
            file,
            weights,
            borrowed,
        }
    }
}
